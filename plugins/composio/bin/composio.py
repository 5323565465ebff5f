"""Finds and runs Composio's tools. The host's gateway adds the key, which is never here."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from http.client import HTTPException
from typing import Any, NoReturn
from urllib.error import HTTPError
from urllib.parse import urlencode
from urllib.request import Request, urlopen

# Longer than the gateway waits, so that it is the one to say what went wrong.
SECONDS = 330
NOT_CONFIGURED = (
    'it is not configured. The plugin\'s entry needs "services": ["composio"], and the operator must set '
    "COMPOSIO_API_KEY and CORAL_COMPOSIO_USER_ID on the host and pass --grant service:composio/composio."
)


def fail(problem: str) -> NoReturn:
    sys.exit(f"composio: {problem}")


def call(path: str, query: dict[str, object] | None = None, body: object = None) -> dict[str, Any]:
    url = f"{os.environ['COMPOSIO_BASE_URL']}/api/v3.1/tools{path}?{urlencode(query or {})}".removesuffix("?")
    data = None if body is None else json.dumps(body).encode()
    try:
        with urlopen(Request(url, data, {"content-type": "application/json"}), timeout=SECONDS) as response:
            answer = json.load(response)
    except HTTPError as error:
        fail(f"HTTP {error.code}: {explanation(error.read())}")
    except (OSError, HTTPException, ValueError) as error:
        fail(f"there was no usable answer: {error}")
    return answer if isinstance(answer, dict) else fail("the answer is not a JSON object.")


def explanation(body: bytes) -> str:
    try:
        error = json.loads(body)["error"]
        return f"{error['message']} {error.get('suggested_fix') or ''}".strip()
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")[:500]


def search(query: str, toolkit: str | None, limit: int) -> list[dict[str, Any]]:
    filters: dict[str, object] = {"query": query, "limit": limit, "toolkit_versions": "latest"}
    found = call("", {**filters, "toolkit_slug": toolkit} if toolkit else filters)
    # Each comes with its whole schemas, which would flood the agent's context.
    return [
        {key: tool.get(key) for key in ("slug", "name", "description")} for tool in found.get("items", [])
    ]


def execute(slug: str, data: str | None) -> dict[str, Any]:
    if not (user := os.environ.get("CORAL_COMPOSIO_USER_ID")):
        fail(
            "the operator must set CORAL_COMPOSIO_USER_ID on the host, to the user whose accounts tools use."
        )
    try:
        arguments = json.loads((sys.stdin.read() if data is None else data).strip() or "{}")
    except ValueError as error:
        fail(f"the arguments are not valid JSON: {error}")
    if not isinstance(arguments, dict):
        fail("the arguments must be a JSON object.")
    return call(f"/execute/{slug}", body={"user_id": user, "arguments": arguments, "version": "latest"})


def tool_slug(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]*_[A-Za-z0-9_]+", text):
        raise argparse.ArgumentTypeError("a slug looks like GITHUB_CREATE_AN_ISSUE")
    return text.upper()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="composio", description="Find and run Composio's tools.")
    verbs = parser.add_subparsers(dest="verb", required=True)
    searching = verbs.add_parser("search", help="find tools")
    searching.add_argument("query")
    searching.add_argument("--toolkit", help="only this app's, such as github")
    searching.add_argument("--limit", type=int, default=10)
    verbs.add_parser("schema", help="show what a tool takes and gives").add_argument("slug", type=tool_slug)
    executing = verbs.add_parser("execute", help="run a tool")
    executing.add_argument("slug", type=tool_slug)
    executing.add_argument("--data", metavar="JSON", help="its arguments (default: standard input)")
    return parser.parse_args()


def show(value: object) -> None:
    print(json.dumps(value, indent=2))


def main() -> None:
    if (mode := os.environ.get("CORAL_PLUGIN_MODE")) != "live":
        fail(f"it acts on real accounts, so it works only in live mode, and this is {mode} mode.")
    if executable := os.environ.get("CORAL_COMPOSIO_EXECUTABLE"):
        try:
            os.execvp(executable, [executable, *sys.argv[1:]])
        except OSError as error:
            fail(f"CORAL_COMPOSIO_EXECUTABLE cannot be run in the plugin's sandbox: {error.strerror}.")
    given = parse_arguments()
    if not os.environ.get("COMPOSIO_BASE_URL"):
        fail(NOT_CONFIGURED)
    if given.verb == "search":
        show(search(given.query, given.toolkit, given.limit))
    elif given.verb == "schema":
        show(call(f"/{given.slug}", {"toolkit_versions": "latest"}))
    else:
        show(result := execute(given.slug, given.data))
        sys.exit(0 if result.get("successful") is True else 1)


if __name__ == "__main__":
    main()
