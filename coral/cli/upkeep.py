"""Commands about the host itself."""

from typing import Annotated

from typer import Exit, Option

from coral.cli.options import Json
from coral.runs import report
from coral.text import inert, table


def doctor(json: Json = False) -> None:
    """Check this host, and probe from inside a sandbox which limits are really in force."""
    from coral.cli import terminal
    from coral.host.doctor import examine

    with terminal.session() as (_, progress):
        checks = list(examine(progress))
    healthy = all(check.ok for check in checks)
    rows = (("ok" if check.ok else "FAULT", check.name, inert(check.detail)) for check in checks)
    print(report.as_json({"ok": healthy, "checks": checks}) if json else table(("", "CHECK", "FOUND"), rows))
    raise Exit(0 if healthy else 1)


def prune(
    every: Annotated[
        bool, Option("--all", help="Every cached image too, unless a live run uses it.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list what would be removed.")] = False,
    json: Json = False,
) -> None:
    """Remove the containers of hosts that died, and images made by other versions of coral."""
    from coral.host.prune import prune

    removed = prune(every_image=every, dry_run=dry_run)
    verb = "Would remove" if dry_run else "Removed"
    lines = [f"{verb} the {kind[:-1]} {name}" for kind, names in removed.items() for name in names]
    print(report.as_json(removed) if json else "\n".join(lines) or "There is nothing to remove.")
