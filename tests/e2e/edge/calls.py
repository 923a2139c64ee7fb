"""A gRPC server, and a client that checks it in all four call kinds.

    calls.py serve ADDRESS
    calls.py call ADDRESS HOST CA_FILE

Messages are plain bytes, so nothing needs generating. The client keeps a call of
each kind open until its standard input ends, and makes short ones meanwhile.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

TOKEN = (("authorization", "Bearer secret"),)
LARGE = bytes(range(256)) * 8192
BINARY = b"\x00\xff"


def serve(address: str) -> None:
    released = threading.Event()

    def note(message: bytes, context: grpc.ServicerContext) -> bytes:
        """Set the trailers, and do as the message says."""
        metadata = dict(context.invocation_metadata())
        assert "authorization" not in metadata
        colour = metadata["x-tealway-colour"]
        context.set_trailing_metadata((("colour", colour), ("mark-bin", BINARY)))
        if message == b"fail":
            context.abort(grpc.StatusCode.NOT_FOUND, "no such thé")
        elif message == b"release":
            released.set()
        elif message == b"wait":
            print("a unary call waits")
            released.wait()
        return message

    def download(message: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        yield b"first"
        if message == b"wait":
            released.wait()
        yield note(b"last" if message == b"wait" else message, context)

    def upload(messages: Iterator[bytes], context: grpc.ServicerContext) -> bytes:
        context.send_initial_metadata(())
        return note(b"".join(messages), context)

    def chat(
        messages: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        return (note(message, context) for message in messages)

    methods: dict[str, Any] = {
        "Unary": grpc.unary_unary_rpc_method_handler(note),
        "Download": grpc.unary_stream_rpc_method_handler(download),
        "Upload": grpc.stream_unary_rpc_method_handler(upload),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
    }
    server = grpc.server(ThreadPoolExecutor(16))
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("Test", methods)]
    )
    server.add_insecure_port(address)
    server.start()
    print("serving")
    server.wait_for_termination()


def colour_of(call: Any) -> str:
    """Check how a finished call ended, and say which colour it went through."""
    trailers = dict(call.trailing_metadata())
    assert call.code() == grpc.StatusCode.OK and trailers["mark-bin"] == BINARY
    return str(trailers["colour"])


class Client:
    def __init__(self, channel: grpc.Channel) -> None:
        self.unary: Any = channel.unary_unary("/Test/Unary")
        self.download: Any = channel.unary_stream("/Test/Download")
        self.upload: Any = channel.stream_unary("/Test/Upload")
        self.chat: Any = channel.stream_stream("/Test/Chat")

    def four_kinds(self, message: bytes) -> set[str]:
        unary = self.unary.future(message, metadata=TOKEN)
        assert unary.result() == message
        download = self.download(message, metadata=TOKEN)
        assert list(download) == [b"first", message]
        upload = self.upload.future(iter([b"a", message]), metadata=TOKEN)
        assert upload.result() == b"a" + message
        chat = self.chat(iter([b"a", message]), metadata=TOKEN)
        assert list(chat) == [b"a", message]
        return {colour_of(call) for call in (unary, download, upload, chat)}

    def check(self, colour: str) -> None:
        """Call until all goes through this colour. No call may fail on the way."""
        while self.four_kinds(b"small") != {colour}:
            time.sleep(0.05)
        assert self.four_kinds(LARGE) == {colour}
        failed = self.unary.future(b"fail", metadata=TOKEN)
        assert (failed.code(), failed.details()) == (
            grpc.StatusCode.NOT_FOUND,
            "no such thé",
        )
        assert self.download(b"fail").code() == grpc.StatusCode.UNAUTHENTICATED
        late = self.download(b"fail", metadata=TOKEN)
        assert next(late) == b"first"
        with contextlib.suppress(grpc.RpcError):
            next(late)
        assert late.code() == grpc.StatusCode.NOT_FOUND
        print("four kinds on", colour)


def call(address: str, host: str, authority: str) -> None:
    credentials = grpc.ssl_channel_credentials(Path(authority).read_bytes())
    options = [
        ("grpc.ssl_target_name_override", host),
        ("grpc.default_authority", host),
    ]
    client = Client(grpc.secure_channel(address, credentials, options))
    client.check("blue")

    ending = threading.Event()

    def slowly() -> Iterator[bytes]:
        yield b"first"
        ending.wait()
        yield b"last"

    unary = client.unary.future(b"wait", metadata=TOKEN)
    upload = client.upload.future(slowly(), metadata=TOKEN)
    download = client.download(b"wait", metadata=TOKEN)
    chat = client.chat(slowly(), metadata=TOKEN)
    upload.initial_metadata()
    assert next(download) == next(chat) == b"first"
    print("long calls begun")

    client.check("green")
    sys.stdin.read()
    ending.set()
    client.unary(b"release", metadata=TOKEN)
    assert (unary.result(), upload.result()) == (b"wait", b"firstlast")
    assert list(download) == list(chat) == [b"last"]
    print(
        "long calls ended on",
        *{colour_of(it) for it in (unary, upload, download, chat)},
    )


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2])
    else:
        call(*sys.argv[2:])
