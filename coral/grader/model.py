"""Asks a model through the host's gateway."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

from coral.sandbox import paths


class ModelError(Exception):
    pass


def ask(provider: str, model: str, prompt: str, system: str, max_tokens: int) -> str:
    user = {"role": "user", "content": prompt}
    if provider == "anthropic":
        body = {
            "model": model,
            "max_tokens": max_tokens,
            "messages": [user],
            **({"system": system} if system else {}),
        }
        return "".join(block.get("text", "") for block in _post("/v1/messages", body)["content"])
    messages = [*([{"role": "system", "content": system}] if system else []), user]
    answer = _post(
        "/v1/chat/completions", {"model": model, "max_completion_tokens": max_tokens, "messages": messages}
    )
    return str(answer["choices"][0]["message"].get("content") or "")


def _post(path: str, body: dict[str, Any]) -> Any:
    import http.client

    for pause in (0, 1, 4, 15):
        time.sleep(pause)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", paths.GATEWAY_PORT)) as connection:
            connection.request("POST", path, json.dumps(body).encode())
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
        if response.status < 500:
            break
    if response.status != 200:
        raise ModelError(f"{body['model']} answered {response.status}: {text[:1000]}")
    return json.loads(text)
