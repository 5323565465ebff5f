"""Turns Composio's signed V3 triggers into messages."""

from __future__ import annotations

import base64
import hmac
import json
import sys
import time
from collections.abc import Mapping
from typing import Any

TRIGGER = "composio.trigger.message"
TOLERANCE_SECONDS = 300


def is_signed(secret: str, headers: Mapping[str, str], body: bytes) -> bool:
    timestamp = headers.get("webhook-timestamp", "")
    try:
        if abs(int(time.time()) - int(timestamp)) > TOLERANCE_SECONDS:
            return False
    except ValueError:
        return False
    signed = f"{headers.get('webhook-id', '')}.{timestamp}.".encode() + body
    # The key is the secret's own text, where Standard Webhooks would decode it first.
    expected = b"v1," + base64.b64encode(hmac.digest(secret.encode(), signed, "sha256"))
    offered = headers.get("webhook-signature", "").encode().split()
    return any(hmac.compare_digest(signature, expected) for signature in offered)


def start(context: Any) -> dict[str, object]:
    secret = context.env.get("COMPOSIO_WEBHOOK_SECRET", "").strip()
    if not secret or context.mode != "live":
        print("Triggers are off: they need live mode and COMPOSIO_WEBHOOK_SECRET.", file=sys.stderr)
        return {}

    def receive(request: Any) -> dict[str, object]:
        headers = {name.lower(): value for name, value in request.headers.items()}
        if not is_signed(secret, headers, request.body):
            return {"status": 401, "body": "The signature is wrong or too old."}
        try:
            envelope = json.loads(request.body)
            kind, ref = envelope["type"], envelope["id"]
        except (ValueError, LookupError, TypeError):
            kind = ref = None
        if not ref or not isinstance(ref, str):
            return {"status": 400, "body": "This is not a V3 payload."}
        if kind != TRIGGER:
            return {"status": 200, "body": "Ignored."}
        try:
            context.emit({"schema": kind, "data": {"content": [envelope], "source": {"externalRef": ref}}})
        except Exception as refusal:
            print(f"The trigger {ref} was refused: {refusal}", file=sys.stderr)
            # Composio then delivers it again.
            return {"status": 503, "body": "The swarm did not take it."}
        return {"status": 200, "body": "Accepted."}

    return {"receive": receive}
