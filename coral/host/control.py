"""The socket through which the operator steers a live run. Only the run's owner can open it."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator, Mapping

from coral.context import Handler, RunContext
from coral.sandbox.wire import Wire, serve


@contextlib.contextmanager
def control_socket(context: RunContext, handlers: Mapping[str, Handler]) -> Iterator[None]:
    path = context.folder.socket
    guarded = {op: context.guarded(handler) for op, handler in handlers.items()}

    def answer(connection: socket.socket) -> None:
        with connection:
            serve(Wire(connection.recv, connection.sendall), guarded)

    def accept_until_closed() -> None:
        with contextlib.suppress(OSError):
            while True:
                context.spawn(answer, listener.accept()[0])

    with socket.socket(socket.AF_UNIX) as listener:
        path.unlink(missing_ok=True)
        with context.folder.socket_address() as address:
            listener.bind(address)
        path.chmod(0o600)
        listener.listen()
        thread = context.spawn(accept_until_closed)
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            path.unlink(missing_ok=True)
