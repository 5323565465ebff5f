"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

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
