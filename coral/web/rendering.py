"""Templates, and how they show text. All of it is escaped, and its control codes made visible."""

from __future__ import annotations

import json
import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse
from markdown_it import MarkdownIt
from markupsafe import Markup

from coral import text
from coral.api import Attempt, Run
from coral.ledger.chain import seq_of, text_of
from coral.runs import report
from coral.runs.naming import WORKSPACE_TITLES, short
from coral.sandbox.wire import shorten
from coral.spending import Spending, dollars
from coral.web import diffs
from coral.web.launch import key_of
from coral.web.streams import version

MAX_MARKDOWN = 40_000
_MAX_CELLS = 10_000

# No links or pictures: an agent's words must not lead the browser anywhere.
_LEADING_AWAY = ["image", "link", "autolink", "reference"]
_WITHOUT_TABLES = MarkdownIt("commonmark", {"html": False}).disable(_LEADING_AWAY)
_WITH_TABLES = MarkdownIt("commonmark", {"html": False}).disable(_LEADING_AWAY).enable("table")


def markdown(source: str) -> Markup:
    source = text.inert(clip(source, MAX_MARKDOWN))
    parser = _WITH_TABLES if _most_cells(source) <= min(len(source), _MAX_CELLS) else _WITHOUT_TABLES
    html = parser.render(source)
    return Markup(
        re.sub(r'(<t[hd]) style="text-align:(\w+)"', r'\1 align="\2"', html)
    )  # The policy bans styles.


def _most_cells(source: str) -> int:
    """A short row is padded to its table's width, so a small source can make millions of cells."""
    blocks = (block.split("\n") for block in source.split("\n\n") if "|" in block)
    return sum(len(lines) * (1 + max(line.count("|") for line in lines)) for lines in blocks)


def clip(value: str, limit: int) -> str:
    return value if len(value) <= limit else f"{value[:limit]}\n[{len(value) - limit:,} more characters]"


def _moment(value: str | float) -> Markup:
    """The page's script turns it into the reader's own time."""
    when = datetime.fromisoformat(value) if isinstance(value, str) else datetime.fromtimestamp(value, UTC)
    return Markup(f'<time datetime="{when:%FT%TZ}">{when:%b %d, %T} UTC</time>')


def _gist(data: dict[str, Any]) -> str:
    """An event's data on one line, with its hashes shortened and its empty fields left out."""
    values = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in data.items()
        if value or value == 0
    }
    line = "  ".join(
        f"{key}={value[:100]}" for key, value in sorted(values.items(), key=lambda item: len(item[1]) > 36)
    )
    return text.one_line(re.sub(r"\b([0-9a-f]{8})[0-9a-f-]{28,}", r"\1", line), 240)


def _finalize(value: object) -> object:
    return "" if value is None else text.inert(value) if type(value) is str else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    autoescape=True,
    finalize=_finalize,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "markdown": markdown,
    "clip": clip,
    "ends": shorten,
    "gist": _gist,
    "grader_words": report.grader_words,
    "line": lambda value, width=72: text.one_line(str(value), width),
    "moment": _moment,
    "score": text.format_score,
    "size": text.format_size,
    "duration": text.format_duration,
    "noun": text.count,
    "number": "{:,}".format,
    "dollars": dollars,
    "short": short,
    "seq": seq_of,
    "spending": lambda spent: Spending(**spent),
    "attempt": Attempt.from_dict,
    "result_text": report.result_text,
    "provenance": lambda details: report.fields(report.provenance(details)),
    "caveats": report.caveats,
    "status_text": report.status_text,
    "message_text": text_of,
    "json": lambda value, indent=2: json.dumps(value, indent=indent, ensure_ascii=False),
}
_TEMPLATES.globals |= {"WORKSPACE_TITLES": WORKSPACE_TITLES, "zip": zip}


class Links:
    def __init__(self, request: Request, run: Run | None) -> None:
        self._request = request
        self._key = key_of(run.folder.path) if run else ""

    def __call__(self, path: str = "", /, **query: object) -> str:
        """A path with no leading slash is within the run."""
        path = path if path.startswith("/") else f"/runs/{self._key}/{path}".rstrip("/")
        given = {name: value for name, value in query.items() if value not in (None, "")}
        given["token"] = self._request.app.state.token
        return f"{quote(text.inert(path))}?{urlencode(given, errors='backslashreplace')}"

    def api(self, path: str, /, **query: object) -> str:
        return self(f"/api/runs/{self._key}/{path}", **query)

    def here(self, **changes: object) -> str:
        return self(self._request.url.path, **{**self._request.query_params, **changes})


def compile_templates() -> None:
    for name in _TEMPLATES.list_templates():
        _TEMPLATES.get_template(name)


def page(request: Request, run: Run | None, template: str, /, **values: Any) -> HTMLResponse:
    if run:
        values = {"version": version(run), "is_swarm": run.is_swarm, **values}
        values["now"] = values.get("now") or run.status()
    common = {
        "url": Links(request, run),
        "token": request.app.state.token,
        "query": request.query_params,
        "diff_files": diffs.Budget().files,
    }
    return HTMLResponse(_TEMPLATES.get_template(template).render(**common, **values))
