"""Options that several commands share."""

import math
from typing import Annotated

from typer import Argument, BadParameter, Option


def finite(value: float | None) -> float | None:
    if not math.isfinite(value or 0):
        raise BadParameter("It must be a finite number.")
    return value


RunOption = Annotated[
    str | None,
    Option("--run", metavar="DIR", help="The run's folder or name. Default: the newest under results/."),
]
TaskOption = Annotated[
    str | None, Option("--task", "-t", help="Look only at the runs of the task with this name.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Hash = Annotated[str, Argument(metavar="HASH", help="An attempt's commit hash, or the start of one.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Overrides, as in agents.count=4.")
]
Yes = Annotated[
    bool, Option("--yes", "-y", help="Grant what the task asks for, except host paths and secrets.")
]
Grant = Annotated[
    list[str] | None,
    Option("--grant", metavar="REQUEST", help="Grant one request, such as path:/data or secret:NAME."),
]
Follow = Annotated[bool, Option("--follow", "-f", help="Go on until the run stops.")]
Model = Annotated[str | None, Option("--model", "-m", help="The agents' model: agents.model.")]
Runtime = Annotated[
    str | None,
    Option("--runtime", help="The agents' harness, such as claude or codex, with its default model."),
]
Detach = Annotated[
    bool, Option("--detach", "-d", help="Return once the run is going, and leave it in the background.")
]
View = Annotated[
    bool | None,
    Option(
        "--view/--no-view",
        help="Serve the dashboard. Default: for a swarm, or if run.ui is set.",
        show_default=False,
    ),
]
ViewPort = Annotated[
    int | None, Option("--view-port", min=0, max=65535, help="The dashboard's port. Default: any free one.")
]
DiffPath = Annotated[
    str | None, Option("--path", help="Only the diff of this file or folder, with up to 2 MiB of each file.")
]
