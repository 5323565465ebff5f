"""Commands about the host itself."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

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


def skill(
    folder: Annotated[
        Path | None, Argument(help="Where to put it. Default: for Claude Code and Codex, in your home.")
    ] = None,
) -> None:
    """Install a skill that teaches your own coding assistant to use coral."""
    from coral.bundled import SKILL

    for skills in [folder] if folder else [Path.home() / name / "skills" for name in (".claude", ".agents")]:
        (skills / "coral").mkdir(parents=True, exist_ok=True)
        (skills / "coral" / SKILL.name).write_bytes(SKILL.read_bytes())
        print(f"Installed {skills / 'coral' / SKILL.name}")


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
