"""Asks the host whether a tool may be called."""

from __future__ import annotations

import os
import socket
from typing import Any

from coral.errors import Refused
from coral.sandbox import paths
from coral.sandbox.builtin.halting import Halt
from coral.sandbox.wire import Wire


def require_approval(call: dict[str, Any], halt: Halt) -> None:
    """Raises unless the host says yes. A broken connection is a no too."""
    if paths.ASKS_APPROVAL not in os.environ:
        return
    with (
        socket.create_connection(("127.0.0.1", paths.APPROVAL_PORT)) as line,
        halt.by(lambda: line.shutdown(socket.SHUT_RDWR)),
    ):
        wire = Wire(line.recv, line.sendall)
        wire.send(id=call["id"], tool=call["name"], arguments=call["arguments"])
        if not (answer := wire.receive())["allowed"]:
            raise Refused(f"This call was denied: {answer['reason']}")
