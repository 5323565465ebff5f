"""A loopback port whose connections travel over the channel. It is a sandbox's only way out."""

from __future__ import annotations

import os
import socket

from coral.sandbox import paths
from coral.sandbox.channel import splice, start_thread
from coral.sandbox.wire import Wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral.sandbox.channel import Channel
    from coral.sandbox.wire import Message


def forward_port(channel: Channel, port: int, op: str, *, half_close: bool) -> None:
    """Turns each connection to `port` into a request `op` to the host.

    Without `half_close`, a client that has no more to send is taken to be gone.
    """
    listener = socket.create_server(("127.0.0.1", port), backlog=128)

    def carry(connection: socket.socket) -> None:
        with connection, channel.open(op) as stream:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            splice(
                Wire(connection.recv, connection.sendall), stream, stream.end if half_close else stream.close
            )
            try:
                connection.shutdown(socket.SHUT_RDWR)
            except OSError:
                pass

    def accept_forever() -> None:
        while True:
            start_thread(carry, listener.accept()[0])

    start_thread(accept_forever)


def start_proxy(channel: Channel) -> dict[str, str]:
    """Opens the port of the host's proxy, and returns the variables that point programs at it."""
    forward_port(channel, paths.PROXY_PORT, "proxy", half_close=True)
    address = f"http://127.0.0.1:{paths.PROXY_PORT}"
    return dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), address)


def connect(channel: Channel, request: Message) -> None:
    """Gives later processes the variables, and the ways out, that the host has chosen."""
    os.environ.update(request["env"])
    if request["proxy"]:
        local = "localhost,127.0.0.1,::1"
        os.environ.update(start_proxy(channel), no_proxy=local, NO_PROXY=local)
    if request["gateway"]:
        forward_port(channel, paths.GATEWAY_PORT, "gateway", half_close=False)
    if request.get("approval"):
        forward_port(channel, paths.APPROVAL_PORT, "approval", half_close=False)
        os.environ[paths.ASKS_APPROVAL] = "1"
