//! For tests that speak the bytes themselves.

use std::io;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::{TcpListener, TcpStream};

use super::within;

/// Reads up to and including `end`, and no further.
pub async fn read_until(socket: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(end.as_bytes()) {
        match within(&format!("{end:?} arrives"), socket.read_u8()).await {
            Ok(byte) => bytes.push(byte),
            Err(error) => panic!("{error} before {end:?}, after {:?}", String::from_utf8_lossy(&bytes)),
        }
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Reads the head of a request or a response.
pub async fn read_head(socket: &mut (impl AsyncRead + Unpin)) -> String {
    read_until(socket, "\r\n\r\n").await
}

/// Everything up to a clean end. A reset is an error.
pub async fn read_to_end(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<String> {
    let mut bytes = Vec::new();
    within("the other end closes", socket.read_to_end(&mut bytes)).await?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Waits until the other end closes or resets.
pub async fn closed(socket: &mut (impl AsyncRead + Unpin)) {
    let _ = read_to_end(socket).await;
}

/// The next connection that brings a request, and that request's head. Mere probes are passed over.
pub async fn next_request(listener: &TcpListener) -> (TcpStream, String) {
    loop {
        let (mut socket, _) = within("a connection reaches the origin", listener.accept()).await.unwrap();
        if within("a request arrives", socket.peek(&mut [0])).await.is_ok_and(|count| count > 0) {
            socket.set_nodelay(true).unwrap();
            let head = read_head(&mut socket).await;
            return (socket, head);
        }
    }
}
