"""A loopback server that answers as Composio's API reference says, and the triggers that it would send."""

import base64
import hashlib
import hmac
import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

KEY = "ak_dummy-composio-key-for-the-host"
TOOLS = {
    slug: {
        "slug": slug,
        "name": name,
        "description": f"{name}, at once.",
        "toolkit": {"slug": slug.partition("_")[0].lower()},
        "input_parameters": {"type": "object", "required": ["title"]},
        "output_parameters": {"type": "object"},
        "version": "20260101_00",
    }
    for slug, name in (("GITHUB_CREATE_ISSUE", "Create an issue"), ("JIRA_CREATE_ISSUE", "File an issue"))
}


@dataclass
class Call:
    method: str
    path: str
    query: dict
    key: str
    body: object


class ComposioServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.key, self.calls = f"http://127.0.0.1:{self.server_port}", KEY, []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def answer(self, call):
        self.calls.append(call)
        if call.key != self.key:
            return _error(401, f"Invalid API key: {call.key[:8]}***")
        if (call.method, call.path) == ("GET", "/api/v3.1/tools"):
            found = [
                tool
                for tool in TOOLS.values()
                if call.query.get("query", "") in tool["description"]
                and call.query.get("toolkit_slug") in (None, tool["toolkit"]["slug"])
            ]
            return 200, {"items": found[: int(call.query.get("limit", 20))], "total_items": len(found)}
        prefix = "/api/v3.1/tools/execute/" if call.method == "POST" else "/api/v3.1/tools/"
        if not (tool := TOOLS.get(call.path.removeprefix(prefix))):
            return _error(404, "Tool not found.")
        if call.method == "GET":
            return 200, tool
        if "title" not in call.body["arguments"]:
            return 200, {"successful": False, "data": {}, "error": "A title is required."}
        return 200, {"successful": True, "data": call.body["arguments"], "error": None}


def _error(status, message):
    return status, {"error": {"message": message, "code": status, "slug": "Error", "status": status}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, sent = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
        query, key = dict(parse_qsl(url.query)), self.headers.get("x-api-key", "")
        status, answer = self.server.answer(
            Call(self.command, url.path, query, key, json.loads(sent or "null"))
        )
        self.send_response(status)
        self.send_header("content-length", str(len(body := json.dumps(answer).encode())))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def trigger(id, **more):
    return {
        "id": id,
        "type": "composio.trigger.message",
        "metadata": {"trigger_slug": "GITHUB_COMMIT_EVENT", "user_id": "ada"},
        "data": {"message": "Café ☕", "files": [1, None, {"deep": True}]},
        "timestamp": "2026-01-01T00:00:00Z",
        **more,
    }


def delivery(envelope, secret, age=0):
    """Its body and its headers."""
    body, timestamp = json.dumps(envelope, ensure_ascii=False), str(int(time.time()) - age)
    id = envelope.get("id", "msg_old")
    digest = hmac.new(secret.encode(), f"{id}.{timestamp}.{body}".encode(), hashlib.sha256).digest()
    return body.encode(), {
        "content-type": "application/json",
        "webhook-id": id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }
