"""The gateway's service for Composio: it finds and runs tools with the operator's key, and does no more."""

from __future__ import annotations

import json
import re

from urllib3.exceptions import HTTPError

from coral.gateway.http import Client
from coral.gateway.screening import Rejection
from coral.gateway.upstreams import Upstream
from coral.sandbox.channel import Stream

MAX_BYTES = 8 * 1024**2
_SECONDS = 300
# A tool's slug is in capitals, which leaves out the endpoint that proxies any request.
_ALLOWED = re.compile(r"GET /api/v3\.1/tools(/[A-Z0-9_]+)?|POST /api/v3\.1/tools/execute/[A-Z0-9_]+")
# Its other fields can send a connected account's requests to an address of the caller's choice.
_FIELDS = ("user_id", "arguments", "version")


def _is_plain_call(body: bytes) -> bool:
    try:
        call = json.loads(body)
    except (ValueError, RecursionError):
        return False
    return isinstance(call, dict) and call.keys() <= set(_FIELDS)


def serve_composio(stream: Stream, _request: object) -> None:
    client, upstream, room = Client(stream), Upstream("composio"), MAX_BYTES

    def take(size: int) -> None:
        nonlocal room
        if (room := room - size) < 0:
            raise Rejection(413, f"The request is over the limit of {MAX_BYTES >> 20} MiB.")

    try:
        if not (request := client.next_request(take)):
            return
        if not _ALLOWED.fullmatch(f"{request.method} {request.path}"):
            raise Rejection(404, "Through the gateway, Composio only lists, describes and executes tools.")
        if request.method == "POST" and not _is_plain_call(request.body):
            raise Rejection(400, f"A tool's call is a JSON object with only: {', '.join(_FIELDS)}.")
        if fault := upstream.fault():
            raise Rejection(403, fault)
        target = f"{request.path}?{request.query}".removesuffix("?")
        try:
            with upstream.post(target, {}, request.body, _SECONDS, method=request.method) as response:
                body = response.read(MAX_BYTES + 1)
        except HTTPError as error:
            raise Rejection(502, f"Composio did not answer: {type(error).__name__}.") from error
        if len(body) > MAX_BYTES:
            raise Rejection(502, f"Composio's answer is over {MAX_BYTES >> 20} MiB.")
        # Its answer to a bad key quotes a part of that key.
        body = (
            b'{"error": {"message": "Composio refused the key."}}'
            if response.status == 401
            else upstream.redact(body)
        )
        client.answer(response.status, {"content-type": "application/json", "connection": "close"}, body)
    except Rejection as rejection:
        client.reject(rejection)
