"""`coral serve`, as a client sees it."""

import json
import re

import urllib3

from tests.lab import eventually


class Server:
    def __init__(self, lab, *arguments, env=None):
        self.process = process = lab.spawn("serve", "--json", *arguments, env=env)
        eventually(lambda: '"token"' in process.console.read_text() or process.poll() is not None)
        vars(self).update(json.loads(re.search("{.*}", process.console.read_text())[0]))
        self.http = urllib3.PoolManager(retries=False, timeout=600, maxsize=64)

    def request(self, method, path, body=None, **headers):
        headers = {"Authorization": f"Bearer {self.token}", **headers}
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        return self.http.request(method, self.api + path, body=data, headers=headers)

    def __call__(self, path, body=None, status=200, method=None):
        """A POST if there is a body."""
        response = self.request(method or ("GET" if body is None else "POST"), path, body)
        assert response.status == status, response.data
        answer = json.loads(response.data)
        assert status == 200 or (answer["ok"] is False and answer["error"])
        return answer

    def create(self, **options):
        """The new harness's path."""
        return (
            "/harnesses/"
            + self("/harnesses", options if "model" in options else {"adapter": "mock", **options})["id"]
        )

    def diff(self, harness):
        return self.request("GET", f"{harness}/diff").data

    def settled(self, harness):
        return eventually(lambda: not (found := self(harness))["running"] and found)

    def waiting(self, harness):
        return eventually(lambda: self(harness)["waiting_calls"])[0]

    def shut_down(self):
        assert self("/shutdown", {}) == {"ok": True} and self.process.wait(60) == 0


def reply(tool, id=None, **arguments):
    return {"tool_calls": [{"id": id, "name": tool, "arguments": arguments}]}
