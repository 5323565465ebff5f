"""A comparison as a table, and as CSV."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Sequence

from coral.runs.comparing import AXES
from coral.runs.shapes import Comparison, Estimate
from coral.text import format_score, inert, one_line, table

_FORMULA_STARTS = ("=", "+", "-", "@")


def cells(row: Comparison) -> dict[str, str]:
    """By heading. One that has nothing to say is empty."""
    share = row["reached_interval"]
    efforts = {
        name: _effort(row["to_threshold"][axis])
        for name, axis in zip(("Attempts", "Seconds", "Dollars"), AXES, strict=True)
    }
    return {
        "Configuration": one_line(row["configuration"]),
        "Runs": str(row["runs"]) + f" of {row['runs'] + row['unfinished']}" * bool(row["unfinished"]),
        "Best score": _score(row["best"], row["runs"]) or "-",
        "Held out": _score(row["held_out"], row["runs"]),
        "Reached": f"{row['reached']} ({share[0]:.0%}-{share[1]:.0%})" if share else "",
        **efforts,
        "Agent faults": str(sum(row["agent_faults"].values())),
        "Other faults": str(sum(row["infrastructure_faults"].values())),
    }


def by_task(rows: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    return {task: [row for row in rows if row["task"] == task] for task in (row["task"] for row in rows)}


def grid(rows: Sequence[Comparison]) -> tuple[list[str], list[list[str]]]:
    """Without the columns that are empty."""
    filled = list(map(cells, rows))
    names = [name for name in filled[0] if any(each[name] for each in filled)]
    return names, [[each[name] or "-" for name in names] for each in filled]


def remarks(rows: Sequence[Comparison]) -> list[str]:
    thresholds = " or ".join(
        dict.fromkeys(format_score(r["threshold"]) for r in rows if r["threshold"] is not None)
    )
    caveats = "; ".join(dict.fromkeys(caveat for row in rows for caveat in row["caveats"]))
    lines = [
        "Scores are means over finished runs. Intervals are 95%.",
        thresholds
        and f"Effort is to a score of {thresholds}: all that the runs spent, for each that reached it.",
        caveats and f"WARNING: {caveats}.",
    ]
    return list(filter(None, lines))


def as_table(rows: Sequence[Comparison]) -> str:
    parts = []
    for task, own in by_task(rows).items():
        names, lines = grid(own)
        parts.append(
            "\n".join([one_line(task), table([name.upper() for name in names], lines), *remarks(own)])
        )
    return "\n\n".join(parts)


def as_csv(rows: Sequence[Comparison]) -> str:
    flat = list(map(_flat, rows))
    writer = csv.DictWriter(text := io.StringIO(), list(flat[0]) if flat else [])
    writer.writeheader()
    writer.writerows(
        {name: _as_text(v) if isinstance(v, str) else v for name, v in each.items()} for each in flat
    )
    return text.getvalue()


def _flat(row: Comparison) -> dict[str, object]:
    estimates = {"best": row["best"], "held_out": row["held_out"]}
    estimates |= {f"{axis}_to_threshold": row["to_threshold"][axis] for axis in AXES}
    estimates |= {axis: row["spent"][axis] for axis in AXES}
    flat: dict[str, object] = {
        name: row.get(name)
        for name in ("task", "configuration", "runs", "unfinished", "threshold", "reached")
    }
    flat["reached_share_low"], flat["reached_share_high"] = row["reached_interval"] or (None, None)
    for name, found in estimates.items():
        flat[name] = found and found["value"]
        flat[f"{name}_low"], flat[f"{name}_high"] = (found["interval"] if found else None) or (None, None)
    flat["agent_faults"] = sum(row["agent_faults"].values())
    flat["infrastructure_faults"] = sum(row["infrastructure_faults"].values())
    return {**flat, "caveats": "; ".join(row["caveats"])}


def _as_text(value: str) -> str:
    """A spreadsheet would run it as a formula. Where `;` parts cells, it would run what follows one too."""
    parts = " ".join(inert(value).split()).split(";")
    return ";".join("'" * part.lstrip(' "').startswith(_FORMULA_STARTS) + part for part in parts)


def _score(found: Estimate | None, runs: int) -> str:
    """To the digits that its interval bears out."""
    if not found:
        return ""
    value, (low, high) = found["value"], found["interval"] or (0, 0)
    reach, text = ((high or 0) - (low or 0)) / 2, format_score(value)
    if reach and value:
        digits = min(max(math.floor(math.log10(abs(value))) - math.floor(math.log10(reach)) + 2, 2), 10)
        text = format_score(float(f"{value:.{digits}g}"))
    spread = f" ±{float(f'{reach:.2g}'):g}" * bool(found["interval"])
    return text + spread + f" (of {found['runs']})" * (found["runs"] < runs)


def _effort(found: Estimate | None) -> str:
    def rounded(number: float | None) -> str:
        return "∞" if number is None else f"{float(f'{number:.3g}'):,.10g}"

    if not found or not found["value"]:
        return ""
    return rounded(found["value"]) + (
        f" ({'-'.join(map(rounded, ends))})" if (ends := found["interval"]) else ""
    )
