"""Hosts a plugin's runtime.py."""

from __future__ import annotations

import base64
import importlib
import itertools
import json
import os
import queue
import sys
import threading
import traceback
from typing import Any
from urllib.parse import parse_qsl

from coral.errors import Refused
from coral.sandbox import paths
from coral.sandbox.agent.composer import Context
from coral.sandbox.channel import start_thread
from coral.sandbox.wire import CHUNK, Lines, take_stdio


class _Host:
    def __init__(self, mark: str) -> None:
        self._mark = mark
        self._wire = take_stdio()
        self._writing = threading.Lock()
        self._numbers = itertools.count()
        self._emitting: dict[int, queue.SimpleQueue[dict[str, Any]]] = {}
        self._runtime: Any = None

    def serve(self) -> None:
        lines = Lines()
        while data := self._wire.read(CHUNK):
            for message in map(json.loads, lines.add(data)):
                if "emitted" in message:
                    self._emitting.pop(message["emitted"]).put(message)
                else:
                    start_thread(self._answer, message)

    def _send(self, **message: object) -> None:
        line = f"\n{self._mark}{json.dumps(message, allow_nan=False)}\n".encode()
        with self._writing:
            self._wire.write(line)

    def _emit(self, event: object) -> dict[str, Any]:
        answer = self._emitting[number := next(self._numbers)] = queue.SimpleQueue()
        self._send(emit=number, event=event)
        if "error" in (message := answer.get()):
            raise Refused(message["error"])
        return dict(message["result"])

    def _answer(self, request: dict[str, Any]) -> None:
        try:
            self._send(id=request["id"], result=getattr(self, f"_do_{request['op']}")(**request["given"]))
        except BaseException as error:
            traceback.print_exc()
            self._send(id=request["id"], error=f"{type(error).__name__}: {error}")

    def _do_start(self, **facts: object) -> dict[str, Any]:
        sys.path.insert(0, paths.PLUGIN_CODE)
        self._runtime = importlib.import_module("runtime").start(Context(facts, emit=self._emit))
        view = _part(self._runtime, "view")
        return {"view": view and {name: _part(view, name) for name in ("plugin", "title")}}

    def _do_stop(self) -> None:
        if stop := _part(self._runtime, "stop"):
            stop()

    def _do_render(self) -> dict[str, Any]:
        return _encoded({"body": self._of_view("render")()})

    def _do_read(self, name: str, query: str, events: list[object]) -> dict[str, Any]:
        return _encoded(self._of_view("read")(name, dict(parse_qsl(query, True)), Context(events=events)))

    def _do_handle(self, name: str, query: str) -> dict[str, Any]:
        self._of_view("handle")(name, dict(parse_qsl(query, True)))
        return {}

    def _do_receive(self, body: str, **request: object) -> dict[str, Any]:
        if not (receive := _part(self._runtime, "receive")):
            return {"status": 404}
        return _encoded(receive(Context(request, body=base64.b64decode(body))) or {})

    def _of_view(self, name: str) -> Any:
        if not (found := _part(_part(self._runtime, "view"), name)):
            raise LookupError(f"its view has no {name}")
        return found


def _part(holder: object, name: str) -> Any:
    return holder.get(name) if isinstance(holder, dict) else getattr(holder, name, None)


def _encoded(response: dict[str, Any]) -> dict[str, Any]:
    body = response.get("body", b"")
    return {**response, "body": base64.b64encode(body.encode() if isinstance(body, str) else body).decode()}


def _end_with_thread(failure: threading.ExceptHookArgs) -> None:
    """As Node.js does. Otherwise it would seem to be running, with its clock or its listener dead."""
    if failure.exc_type is not SystemExit:
        traceback.print_exception(failure.exc_value)
        os._exit(1)


def main() -> None:
    threading.excepthook = _end_with_thread
    _Host(sys.argv[1]).serve()
