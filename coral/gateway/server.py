"""One model call, from the sandbox's request to the last byte of the answer."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import socket
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import urllib3
from urllib3.exceptions import ConnectTimeoutError, HTTPError, ProtocolError, ProxyError, SSLError

from coral.context import Handler, RunContext
from coral.errors import CoralError
from coral.gateway import apis
from coral.gateway.budget import Budget, Call
from coral.gateway.caller import MAX_REQUEST, Caller
from coral.gateway.metering import Meter
from coral.gateway.screening import Rejection, Screened, screen
from coral.gateway.upstreams import Upstream
from coral.sandbox.channel import Stream
from coral.sandbox.wire import CHUNK
from coral.text import one_line

if TYPE_CHECKING:
    from coral.gateway.http import Client, Request

MAX_ANSWER = 32 * 1024**2
"""For an answer that is not streamed, and for one event of a stream."""
_LONGEST_WAIT = 60
_FIRST_TRIES = 3
_BUSY = re.compile(rb'"(rate_limit|overloaded|server_error|api_error|slow_down)')
_NO_CREDIT = re.compile(
    rb'"(insufficient_quota|billing_error|Your credit balance is too low|You have reached your specified)'
)


class _Busy(Exception):
    """The upstream did not take the call on, and may later."""

    def __init__(self, reason: str, seconds: float = 0) -> None:
        super().__init__(reason)
        self.seconds = seconds


class Gateway:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._budget = Budget(context)
        self._upstreams = {api.provider: Upstream(api.provider) for api in apis.APIS.values()}

    def handler(self, caller: Caller) -> Handler:
        def serve(stream: Stream, _request: object) -> None:
            from coral.gateway.http import Client

            client = Client(stream)
            while self._serve_one(caller, client):
                pass

        return self._context.guarded(serve)

    def close(self) -> None:
        self._budget.close()

    def _serve_one(self, caller: Caller, client: Client) -> bool:
        size = 0

        def take(more: int) -> None:
            nonlocal size
            size += more
            caller.hold(more)
            if size > MAX_REQUEST:
                raise Rejection(413, f"The request is over the limit of {MAX_REQUEST >> 20} MiB.")

        try:
            if not (request := client.next_request(take)):
                return False
            self._answer(caller, client, request)
        except Rejection as rejection:
            self._context.log.warning("call refused", caller=caller.id, reason=str(rejection))
            caller.last_status, caller.was_forwarded = rejection.status, False
            if rejection.status == 403:
                caller.on_refusal(rejection.subject, str(rejection).removesuffix("."))
            client.reject(rejection)
        finally:
            caller.hold(-size)
        return True

    def _answer(self, caller: Caller, client: Client, request: Request) -> None:
        if (request.method, request.path) == ("GET", "/v1/models"):
            listing = [{"id": model, "object": "model", "type": "model"} for model in sorted(caller.models)]
            body = json.dumps({"object": "list", "data": listing, "has_more": False})
            return client.answer(200, {"content-type": "application/json"}, body.encode())
        api = apis.APIS.get(request.path)
        if not api or request.method != "POST":
            raise Rejection(404, f"The gateway takes only a POST to {', '.join(apis.APIS)}.")
        screened = screen(api, request.body, caller.models, caller.research)
        for name in screened.withheld:
            caller.on_refusal(name, "it was withheld from a model call")
        upstream = self._upstreams[api.provider]
        if fault := upstream.fault():
            raise Rejection(403, f"On the host, {fault}")
        if api.metered and not caller.may_call(screened.model):
            client.gone.wait()
        if caller.delays:
            caller.note_wait("rate limited", seconds := min(2**caller.delays, _LONGEST_WAIT))
            client.gone.wait(seconds)
        for tries in itertools.count(1):
            if client.gone.is_set():
                raise ConnectionAbortedError
            try:
                return self._forward(caller, client, request, api, screened)
            except _Busy as busy:
                if not upstream.has_answered and tries >= _FIRST_TRIES:
                    problem = f"{upstream.url} cannot be reached: {busy.__cause__}."
                    raise self._end_run(f"{problem} Check {upstream.url_name} and the network.") from busy
                seconds = min(busy.seconds or 2 ** min(tries - 2, 6), _LONGEST_WAIT)
                self._context.log.warning("call delayed", caller=caller.id, reason=str(busy), seconds=seconds)
                caller.note_wait(str(busy), seconds)
                client.gone.wait(seconds)
        return None

    def _forward(
        self, caller: Caller, client: Client, request: Request, api: apis.Api, screened: Screened
    ) -> None:
        upstream, meter = self._upstreams[api.provider], Meter(api, screened.hide_usage)
        call = Call(
            caller.id,
            caller.turn_id,
            screened.model,
            len(screened.body),
            screened.max_output,
            screened.service_tier,
        )

        if api.metered:
            self._budget.admit(call, meter, caller, client.gone)
        caller.last_active = time.monotonic()
        try:
            response = self._send(upstream, client, request, screened, call)
            with contextlib.closing(response):
                client.on_gone = lambda: _cut(response.shutdown)
                caller.last_status, caller.was_forwarded = response.status, True
                upstream.has_answered = True
                headers = {n: response.headers[n] for n in apis.RETURNED_HEADERS if n in response.headers}
                if response.status != 200:
                    self._budget.release(call)
                    body = self._check_error(upstream, response)
                elif "event-stream" in headers.get("content-type", ""):
                    client.begin(200, headers)
                    return self._relay(caller, client, upstream, response, call, meter)
                else:
                    meter.read_whole(body := _read_whole(upstream, response))
        except HTTPError as error:
            raise Rejection(502, f"The upstream broke off: {one_line(str(error), 200)}") from error
        finally:
            client.on_gone = lambda: None
            self._budget.settle(call)
        return client.answer(response.status, headers, body)

    def _send(
        self, upstream: Upstream, client: Client, request: Request, screened: Screened, call: Call
    ) -> urllib3.BaseHTTPResponse:
        headers = {n: value for n, value in request.headers.items() if apis.PASSED_HEADERS.fullmatch(n)}
        if "anthropic-beta" in headers:
            # With this one the upstream would expect a subscription's token, and reject the key.
            betas = headers["anthropic-beta"].split(",")
            headers["anthropic-beta"] = ",".join(beta for beta in betas if "oauth" not in beta.lower())
        query = "?beta=true" if request.query == "beta=true" else ""

        def on_sent(connection: socket.socket) -> None:
            # An answer that is not streamed is paid for in any case, so it is worth waiting for its count.
            if screened.streamed:
                client.on_gone = lambda: _cut(connection.shutdown, socket.SHUT_RDWR)
                if client.gone.is_set():
                    client.on_gone()

        try:
            return upstream.post(request.path + query, headers, screened.body, on_sent=on_sent)
        except (ConnectTimeoutError, ProtocolError, ProxyError, SSLError) as error:
            if client.gone.is_set() and not isinstance(error, ConnectTimeoutError):
                raise ConnectionAbortedError from error
            self._budget.release(call)
            raise _Busy("upstream down") from (error.__cause__ or error)

    def _check_error(self, upstream: Upstream, response: urllib3.BaseHTTPResponse) -> bytes:
        """Returns the body of an error that is the caller's to deal with."""
        body = _read_whole(upstream, response)
        if response.status == 401:
            # Not its words, which may quote a part of the key.
            raise self._end_run(f"{upstream.url} rejected {upstream.key_name} (401). Export a valid key.")
        if response.status == 402 or (response.status in (400, 429) and _NO_CREDIT.search(body)):
            raise self._out_of_credit(upstream)
        if response.status in (429, 529):
            delay = response.headers.get("retry-after", "")
            raise _Busy("rate limited", float(delay) if re.fullmatch(r"\d{1,9}(\.\d+)?", delay) else 0)
        return body

    def _relay(
        self,
        caller: Caller,
        client: Client,
        upstream: Upstream,
        response: urllib3.BaseHTTPResponse,
        call: Call,
        meter: Meter,
    ) -> None:
        unfinished = b""
        try:
            while data := response.read1(CHUNK):
                caller.last_active = time.monotonic()
                lines, newline, unfinished = (unfinished + data).rpartition(b"\n")
                if len(unfinished) > MAX_ANSWER:
                    raise HTTPError("an event is too large")
                passed = meter.read_lines(lines + newline)
                if meter.ended:
                    # Before the caller can act on it, so that its cost goes to the right attempt.
                    self._budget.settle(call)
                    client.on_gone = lambda: None
                    self._check_streamed_error(caller, upstream, meter)
                client.send(upstream.redact(passed))
        except HTTPError as error:
            raise ConnectionAbortedError from error  # The caller must see a broken stream too.
        client.send(upstream.redact(meter.read_lines(unfinished)))
        self._budget.settle(call)
        client.finish()

    def _check_streamed_error(self, caller: Caller, upstream: Upstream, meter: Meter) -> None:
        """The caller has the answer's start already, so it is its next call that waits."""
        if _NO_CREDIT.search(meter.error):
            self._out_of_credit(upstream)
        busy = _BUSY.search(meter.error)
        caller.delays = min(caller.delays + 1, 6) if busy else 0
        caller.last_status = 429 if busy else 400 if meter.error else 200

    def _out_of_credit(self, upstream: Upstream) -> Rejection:
        return self._end_run(
            f"{upstream.url} says that the account of {upstream.key_name} has no credit left."
        )

    def _end_run(self, reason: str) -> Rejection:
        self._context.fail(CoralError(f"{reason} Then resume, or start again."))
        return Rejection(429, "This run is stopping.")


def _read_whole(upstream: Upstream, response: urllib3.BaseHTTPResponse) -> bytes:
    body = response.read(MAX_ANSWER + 1)
    if len(body) > MAX_ANSWER:
        raise HTTPError("its answer is too large")
    return upstream.redact(body)


def _cut(shutdown: Callable[..., object], *how: int) -> None:
    """Stops the model, and wakes the thread that is reading it. The answer may have just ended."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        shutdown(*how)
