"""Commands that let someone else check a run, and that keep one safe."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from coral.api import Run, verify_archive
from coral.cli.checks_text import differences_text
from coral.cli.options import Grant, Json, RunOption, TaskOption, Yes, finite
from coral.errors import CoralError
from coral.runs import report
from coral.text import count, format_size, inert, one_line, table

if TYPE_CHECKING:
    from coral.runs.shapes import Verdict

_LISTED = 20


def verify(
    path: Annotated[str | None, Argument(metavar="[PATH]", help="An archive, or a run's folder.")] = None,
    key: Annotated[
        str | None,
        Option("--key", "--public-key", help="It must be signed by this key, or the one in this file."),
    ] = None,
    head: Annotated[str | None, Option(metavar="HASH", help="Its last event must have this hash.")] = None,
    extends: Annotated[str | None, Option(metavar="HASH", help="Some event must have this hash.")] = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Check a run or an archive: the chain, the replayed state, every commit, and the signature."""
    if (named := path or run) and os.path.isfile(named):
        result = verify_archive(named, key=key, head=head, extends=extends)
    else:
        with Run.find(named, task) as found:
            result = found.verify(key=key, head=head, extends=extends)
    print(report.as_json(result) if json else inert(_verdict_text(result, bool(key or head))))
    raise Exit(0 if result["ok"] else 1)


def key() -> None:
    """Print your public key, for others to give to `coral verify --key`."""
    from coral import signing

    print(signing.own_key())


def attest(
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The archive to write.")],
    include: Annotated[
        list[str] | None,
        Option(metavar="WHAT", help="private, chat or secrets. It may be given more than once."),
    ] = None,
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Write a run as one signed archive, which anyone can verify, browse and reproduce."""
    with Run.find(run, task) as found:
        manifest = found.attest(output, [word.lower() for word in include or ()])
    summary = {
        "Archive": f"{output}, {format_size(output.stat().st_size)}, {count(manifest['events'], 'event')}",
        "Head": manifest["head"],
        "Key": manifest["key"],
        "Left out": ", ".join(
            what
            for name, what in (("private", "private files and tracebacks"), ("chat", "messages"))
            if name not in manifest["includes"]
        ),
    }
    print(report.as_json({**manifest, "archive": str(output)}) if json else report.fields(summary))


def reproduce(
    words: Annotated[
        list[str] | None,
        Argument(
            metavar="[PATH] [HASH]...", help="An archive or a run's folder, and attempts. Default: the best."
        ),
    ] = None,
    every: Annotated[bool, Option("--all", help="Every attempt, and the seed.")] = False,
    task: Annotated[
        Path | None, Option(metavar="PATH", help="The task that supplies the private files.")
    ] = None,
    tolerance: Annotated[
        float, Option(callback=finite, min=0, max=1, help="The relative difference that still agrees.")
    ] = 0,
    run: RunOption = None,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Rebuild the environment from its lock, and grade again. Exits 0 only if the scores agree."""
    from coral.cli import terminal

    hashes = list(words or ())
    if run is None and hashes and (os.path.exists(hashes[0]) or hashes[0].lower().strip("0123456789abcdef")):
        run = hashes.pop(0)
    with terminal.session(yes, grant) as (consent, progress), Run.find(run) as found:
        result = found.reproduce(
            hashes,
            every=every,
            task=task,
            tolerance=tolerance,
            yes=yes,
            grants=grant or (),
            ask=consent.ask,
            progress=progress,
        )
    rows = (
        (
            each["commit_hash"][: report.SHORT] + " (held out)" * each["held_out"],
            *(report.result_text(each[side], exact=True) for side in ("recorded", "now")),
            "same" if each["same"] else "DIFFERENT",
        )
        for each in result["results"]
    )
    parts = [table(("COMMIT", "RECORDED", "NOW", ""), rows), differences_text(result["differences"])]
    parts.append("The scores agree." if result["ok"] else "The scores do not agree.")
    print(report.as_json(result) if json else "\n\n".join(parts))
    raise Exit(0 if result["ok"] else 1)


def backup(
    target: Annotated[Path, Argument(metavar="DIR", help="A new folder.")],
    run: RunOption = None,
    task: TaskOption = None,
    json: Json = False,
) -> None:
    """Copy a run, live or stopped, so that the copy can be resumed."""
    with Run.find(run, task) as found:
        if found.folder.manifest.exists():
            raise CoralError("An archive is one file, so just copy it.")
        unread = found.back_up(target)
    said = f"Copied it to {target}." + f" These could not be read: {one_line(', '.join(unread), 500)}" * bool(
        unread
    )
    print(report.as_json({"backup": str(target), "unread": unread}) if json else said)


def _verdict_text(result: "Verdict", is_pinned: bool) -> str:
    if not result["ok"]:
        return "\n".join(
            ["The run does not verify:", *(f"  {fault}" for fault in result["faults"][:_LISTED])]
        )
    unsigned = result["events"] - result["signed_events"]
    lines = [
        f"Verified {count(result['events'], 'event')} and {count(result['commits'], 'commit')}. "
        f"The last hash is {result['head']}.",
        f"It is signed by {'your key, ' * result['is_own_key']}{result['key']}"
        + (f", all but the last {count(unsigned, 'event')}." if unsigned else "."),
        f"The words of {count(result['withheld_events'], 'event')} are withheld."
        * bool(result["withheld_events"]),
        "Anyone can sign. Hold it to its publisher with --key or --head."
        * (not (is_pinned or result["is_own_key"])),
    ]
    return "\n".join(filter(None, lines))
