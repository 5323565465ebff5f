"""Commands about the built-in harness: its REST API, and decisions on its tool calls."""

import enum
import re
from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from coral.api import Run
from coral.cli.options import Json, Model, Overrides, RunOption, TaskOption
from coral.errors import CoralError
from coral.runs import report
from coral.runs.finding import all_runs
from coral.runs.folder import RunFolder
from coral.text import inert, one_line


class Verdict(enum.StrEnum):
    allow = "allow"
    deny = "deny"


def serve(
    overrides: Overrides = None,
    root: Annotated[
        list[Path] | None, Option(metavar="DIR", help="A folder that harnesses may be given copies from.")
    ] = None,
    origin: Annotated[
        list[str] | None,
        Option(metavar="URL", help="An origin whose pages may call the API, with the token."),
    ] = None,
    model: Model = None,
    folder: Annotated[Path, Option(metavar="DIR", help="Where harnesses are kept.")] = Path(
        "results/harnesses"
    ),
    port: Annotated[int, Option(min=0, max=65535, help="Default: any free one.", show_default=False)] = 0,
    json: Json = False,
) -> None:
    """Serve sandboxed built-in harnesses over REST, with the dashboard, until Ctrl-C."""
    from coral.api import Harnesses
    from coral.cli.terminal import LineProgress
    from coral.web.launch import Address
    from coral.web.server import serve

    origins = [each.lower().removesuffix("/") for each in origin or ()]
    for each in origins:
        if not re.fullmatch(r"https?://[\w.-]+(:\d+)?", each):
            raise CoralError(f"{one_line(each)} is not an origin. Write one as in http://localhost:5173.")
    address = Address.bind(port)
    words = [*([f"agents.model={dumps(model)}"] if model else ()), *(overrides or ())]
    with Harnesses(folder, roots=root or (), overrides=words, progress=LineProgress()) as harnesses:
        found = {"url": address.url, "api": address.url.partition("/?")[0], "token": address.token}
        said = "API:       {api}\nToken:     {token}\nDashboard: {url}".format_map(found)
        print(dumps(found) if json else said, flush=True)
        serve(address, None, harnesses, origins)


def calls(
    verdict: Annotated[Verdict | None, Argument(help="With none, they are listed.")] = None,
    call: Annotated[str | None, Argument(help="A waiting call's id.")] = None,
    reason: Annotated[str, Option(help="What the model is told of a denial.")] = "",
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """List the tool calls that wait for approval, in every live run near here, or decide on one."""
    nearby: list[Path | str | None] = (
        [] if run else [path for path in all_runs(task) if RunFolder(path).is_live()]
    )
    waiting = []
    for place in nearby or [run]:
        with Run.find(place, task) as found:
            waiting += [{"run": str(found.folder.path), **each} for each in found.waiting_calls()]
    if not verdict:
        texts = [
            report.fields(
                {
                    "Call": str(each["id"]),
                    "Run": str(each["run"]),
                    "Agent": " in ".join(map(str, filter(None, (each["agent_id"], each["fork_id"])))),
                    "Tool": f"{each['tool']} {dumps(each['arguments'], indent=2, ensure_ascii=False)}",
                }
            )
            for each in waiting
        ]
        print(report.as_json(waiting) if json else "\n\n".join(texts) or "No tool call is waiting.")
        return
    paths = [str(each["run"]) for each in waiting if each["id"] == call]
    if len(paths) != 1:
        problem = "Several runs have that call. Name one with --run." if paths else "No such call is waiting."
        raise CoralError(f"{problem} `coral calls` lists them.")
    with Run(paths[0]) as found:
        found.decide_call(str(call), allowed := verdict is Verdict.allow, reason)
    print(
        report.as_json({"id": call, "allowed": allowed})
        if json
        else inert(f"{'Allowed' if allowed else 'Denied'} {call}.")
    )
