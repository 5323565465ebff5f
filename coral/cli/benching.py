"""Commands that run a benchmark, and compare runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from coral import api
from coral.cli.options import Grant, Json, Yes, finite
from coral.errors import CoralError
from coral.runs import report
from coral.runs.finding import benches_nearby


def bench(
    suite: Annotated[Path, Argument(help="A suite's YAML file.")],
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="DIR", help="Where its runs go. Default: results/NAME.")
    ] = None,
    yes: Yes = False,
    grant: Grant = None,
    json: Json = False,
) -> None:
    """Run tasks x configurations x repeats under one budget. Run it again to go on."""
    from coral.cli import terminal
    from coral.runs.comparison_text import as_table

    with terminal.session(yes, grant) as (consent, progress):
        folder = api.bench(suite, out, yes=yes, grants=grant or (), ask=consent.ask, progress=progress)
    rows = api.compare([folder])
    print(report.as_json({"folder": str(folder), "results": rows}) if json else as_table(rows))
    raise Exit(int(any(row["unfinished"] for row in rows)))


def compare(
    paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="[PATH]...", help="Benchmarks' folders, runs or archives. Default: the newest benchmark."
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        Option(
            callback=finite, help="The score to reach. Default: the suite's, or run.stop.score_threshold."
        ),
    ] = None,
    csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    json: Json = False,
) -> None:
    """Compare best scores, and attempts, time and cost to a threshold, with 95% intervals."""
    from coral.runs.comparison_text import as_csv, as_table

    if not (paths := paths or benches_nearby()[:1]):
        raise CoralError(
            "There is no benchmark under a results/ folder here or above. Name one, or some runs."
        )
    rows = api.compare(paths, threshold)
    print(
        report.as_json(rows) if json else as_csv(rows) if csv else as_table(rows),
        end="\n" * (json or not csv),
    )
