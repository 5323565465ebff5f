"""The server's side of one HTTP connection that a sandbox tunnelled to the host."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import h11

from coral.gateway.screening import Rejection
from coral.sandbox.channel import WINDOW, Stream

_ERROR_TYPES = {403: "permission_error", 404: "not_found_error", 429: "insufficient_quota", 502: "api_error"}


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    query: str
    headers: dict[str, str]
    body: bytes


class Client:
    def __init__(self, stream: Stream) -> None:
        self.gone = threading.Event()
        self.on_gone: Callable[[], object] = lambda: None
        self._stream = stream
        self._http = h11.Connection(h11.SERVER)
        stream.on_close(self._hang_up)

    def next_request(self, take: Callable[[int], None]) -> Request | None:
        """None once the connection is over. `take` is told of each piece of the body, and may reject it."""
        if self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._http.start_next_cycle()
        if self._http.our_state is not h11.IDLE or not isinstance(head := self._next_event(), h11.Request):
            return None
        if self._http.they_are_waiting_for_100_continue:
            self._send(h11.InformationalResponse(status_code=100, headers=[]))
        parts = []
        while isinstance(part := self._next_event(), h11.Data):
            take(len(part.data))
            parts.append(part.data)
        path, _, query = head.target.decode().partition("?")
        headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return Request(head.method.decode(), path, query, headers, b"".join(parts))

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        self._send(h11.Response(status_code=status, headers=list(headers.items())))

    def send(self, data: bytes) -> None:
        self._send(h11.Data(data))

    def finish(self) -> None:
        self._send(h11.EndOfMessage())

    def answer(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        sized = [*headers.items(), ("content-length", str(len(body)))]
        self._send(h11.Response(status_code=status, headers=sized), h11.Data(body), h11.EndOfMessage())

    def reject(self, rejection: Rejection) -> None:
        """In a form that both providers' clients read. A 429 in this form stops every known CLI at once."""
        kind = _ERROR_TYPES.get(rejection.status, "invalid_request_error")
        error = {"type": "error", "error": {"type": kind, "code": kind, "message": f"coral: {rejection}"}}
        final = {"x-should-retry": "false", "retry-after-ms": "1"} if rejection.status < 500 else {}
        self.answer(
            rejection.status, {"content-type": "application/json", **final}, json.dumps(error).encode()
        )

    def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(self._stream.read(WINDOW))
        except h11.RemoteProtocolError as error:
            raise Rejection(400, "This is not an HTTP/1.1 request.") from error
        return event

    def _send(self, *events: h11.Event) -> None:
        try:
            self._stream.write(b"".join(self._http.send(event) or b"" for event in events))
        except h11.LocalProtocolError as error:
            raise ConnectionAbortedError from error

    def _hang_up(self) -> None:
        self.gone.set()
        self.on_gone()
