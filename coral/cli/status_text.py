"""A run's status as text for a terminal."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from coral.runs.report import SHORT, caveats, fields, moment, result_text, score_text
from coral.spending import Caps, Spending, dollars
from coral.text import count, format_duration, format_score, inert, one_line, table
from coral.types import Attempt


def heading(status: Mapping[str, Any]) -> dict[str, str]:
    state = {
        "running": "running",
        "standby": "on standby: Main is stopped, while a Fork runs or a decision is made",
        "stopped": f"stopped: {status['stop_detail']}",
        "interrupted": "interrupted; `coral resume` carries on",
        "archived": "an archive, which can only be read",
        "past": f"as it was after event {status.get('at')}, at {moment(str(status['stop_detail']))} UTC",
    }[status["state"]]
    return {
        "Swarm" if "swarm" in status else "Task": one_line(status["task"]),
        "Run": status["run"],
        "State": state,
        "Time": "" if "at" in status else format_duration(status["seconds"]),
        "Waiting": waiting_text(status),
    }


def waiting_text(status: Mapping[str, Any]) -> str:
    calls = status.get("waiting_calls")
    return f"{count(len(calls), 'tool call')}, for your decision: see `coral calls`" if calls else ""


def refusals_text(status: Mapping[str, Any]) -> str:
    return "\n".join(f"{r['target']} for {r['agent_id']}: {r['reason']}" for r in status["refused"][:10])


def harness_report(status: Mapping[str, Any]) -> str:
    harness = status["harness"]
    own = {
        "State": "closed" if harness["closed"] else "at work" if harness["running"] else "idle",
        "Root": harness["root"],
        "Spent": spending_text(status),
        "Task": harness["current_task"],
        "Answer": harness["last_answer"],
        "Error": harness["last_error"],
    }
    return fields({**heading(status), **own})


def status_report(status: Mapping[str, Any]) -> str:
    if "harness" in status:
        return harness_report(status)
    best, seed = (Attempt(**status[key]) if status[key] else None for key in ("best", "seed"))
    pending = len(status["queue"])
    others = {"pending": pending, "not ranked": status["attempts"] - status["real_attempts"] - pending}
    summary = {
        **heading(status),
        "Attempts": ", ".join(
            [f"{status['attempts']:,}", *(f"{n:,} {what}" for what, n in others.items() if n)]
        ),
        "Spent": spending_text(status),
        "Seed": score_text(seed) if seed else "",
        "Best": f"{score_text(best)} by {best.agent_id} at {best.commit_hash[:SHORT]}"
        if best
        else "none yet",
        "Held out": result_text(status["holdout"]) if status.get("holdout") else "",
        "Regrade": f"{count(status['regrading'], 'attempt')} to do; `coral resume` goes on"
        * bool(status["regrading"]),
        "Refused": refusals_text(status),
    }
    return f"{fields(summary)}\n\n{agent_table(status['agents'], caveats(best) if best else [])}"


def spending_text(status: Mapping[str, Any]) -> str:
    spent = Spending(**status["spent"])
    if not status["caps"]:
        return str(spent) if spent.calls else ""
    caps = Caps(**status["caps"])
    tokens = f" or {count(caps.tokens, 'token')}" if spent.unpriced_tokens or not caps.unpriced_only else ""
    return f"{spent}; the cap is {dollars(caps.cost_usd)}{tokens}"


def agent_table(agents: Sequence[Mapping[str, Any]], marks: Sequence[str]) -> str:
    islands = any(agent["island"] for agent in agents)
    metered = any(agent["spent"]["calls"] for agent in agents)
    rows = (
        (
            agent["id"],
            *[agent["island"]] * islands,
            agent["state"],
            f"{agent['turns']:,}",
            f"{agent['attempts']:,}",
            format_score(agent["best_score"]),
            *[f"{Spending(**agent['spent']).tokens:,}", dollars(agent["spent"]["cost_usd"])] * metered,
            one_line(
                agent["last_problem"]
                or (count(agent["mail"], "message") + " waiting" if agent["mail"] > 1 else "")
            ),
        )
        for agent in agents
    )
    best = "BEST" + (f" ({', '.join(marks)})" if marks else "")
    return table(
        (
            "AGENT",
            *["ISLAND"] * islands,
            "STATE",
            "TURNS",
            "ATTEMPTS",
            best,
            *["TOKENS", "COST"] * metered,
            "NOTE",
        ),
        rows,
    )


def run_table(statuses: Sequence[Mapping[str, Any]], verbose: bool) -> str:
    if not statuses:
        return "There are no runs under a results/ folder here or above."
    rows = (
        (
            one_line(status["task"], 32),
            inert(status["run"] if verbose else status["run"].rpartition("/")[2]),
            status["state"]
            + (f": {one_line(status['stop_detail'])}" if verbose and status["stop_detail"] else ""),
            str(len(status["agents"])),
            f"{status['attempts']:,}",
            score_text(Attempt(**status["best"])) if status["best"] else "-",
            format_duration(status["seconds"]),
        )
        for status in statuses
    )
    return table(("TASK", "RUN", "STATE", "AGENTS", "ATTEMPTS", "BEST", "TIME"), rows)
