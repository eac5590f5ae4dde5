"""The server's configuration and listening socket. It imports neither Paddle nor FastAPI."""

import ipaddress
import socket
from dataclasses import dataclass

API_KEY_VARIABLE = "PADDLE_MOE_API_KEY"
# The time that a client has to send its body, and the longest that it may stop reading a response.
STALL_SECONDS = 60
HEADER_SECONDS = 10


@dataclass(frozen=True)
class ServerConfig:
    model_name: str
    api_keys: tuple[str, ...] = ()
    max_body_bytes: int = 8 << 20
    max_choices: int = 128
    max_queue: int = 1024
    max_queue_tokens: int = 1 << 24
    # Kubernetes kills a process 30 s after SIGTERM.
    shutdown_seconds: int = 25


def open_listener(host: str, port: int, *, may_be_public: bool) -> socket.socket:
    if not 0 <= port < 1 << 16:
        raise ValueError(f"--port must be 0 to 65535, got {port}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not (may_be_public or ipaddress.ip_address(address[0]).is_loopback):
            raise ValueError(
                f"--host {host} is open to other machines, so it needs {API_KEY_VARIABLE} or "
                "--api_key; --allow_no_api_key waives that"
            )
        listener = socket.create_server(address[:2], family=family, backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Connections inherit these. asyncio sets TCP_NODELAY only on sockets that name their protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
    return listener
