"""Where the dashboard listens, and how a live run serves one without slowing itself."""

from __future__ import annotations

import contextlib
import hashlib
import os
import secrets
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from coral.errors import CoralError

_NICENESS = 10


@dataclass(frozen=True)
class Address:
    listener: socket.socket
    token: str

    @classmethod
    def bind(cls, port: int) -> Address:
        try:
            return cls(socket.create_server(("127.0.0.1", port), backlog=128), secrets.token_urlsafe(18))
        except OSError as error:
            raise CoralError(
                f"The dashboard cannot use port {port}: {os.strerror(error.errno or 0)}."
            ) from error

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.listener.getsockname()[1]}/?token={self.token}"


def key_of(path: Path | str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:8]


def input_path(run: Path, plugin_id: str, key: str) -> str:
    return f"/inputs/{key_of(run)}/{plugin_id}/{key}/"


@contextlib.contextmanager
def served_beside(run: Path, port: int = 0) -> Iterator[str]:
    """Serves a run from a process of its own, which ends with this one. Gives its URL."""
    address = Address.bind(port)
    with address.listener as listener:
        url, descriptor = address.url, listener.fileno()
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(descriptor), str(run)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[descriptor],
            start_new_session=True,
        )
    with process:
        assert process.stdin
        os.write(process.stdin.fileno(), f"{address.token}\n".encode())  # Other users can read arguments.
        yield url


def _serve_for_parent() -> None:
    def exit_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    os.nice(_NICENESS)
    address = Address(socket.socket(fileno=int(sys.argv[1])), os.read(0, 100).decode().strip())
    threading.Thread(target=exit_with_parent, daemon=True).start()
    select.select([address.listener], [], [])  # The server is slow to import, and may never be wanted.
    from coral.web.server import serve

    serve(address, Path(sys.argv[2]))


if __name__ == "__main__":
    _serve_for_parent()
