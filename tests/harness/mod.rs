//! Real processes, sockets and DNS for the black-box tests.
