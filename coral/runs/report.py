"""Attempts and status as text or JSON, for the operator's commands and the agents' alike."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from coral.spending import Caps, Spending, dollars
from coral.text import count, format_duration, format_score, format_size, inert, one_line, table
from coral.types import Attempt

SHORT = 12


def as_json(value: object) -> str:
    return json.dumps(value, indent=2, default=vars)


def caveats(attempt: Attempt) -> list[str]:
    marks = {"unsealed": not attempt.sealed, "self-reported": attempt.self_reported}
    return [mark for mark, applies in marks.items() if applies]


def score_text(attempt: Attempt) -> str:
    """A score is never shown without its caveats."""
    marks = caveats(attempt) if attempt.score is not None else []
    spread = f" ±{(attempt.interval[1] - attempt.interval[0]) / 2:.2g}" if attempt.interval else ""
    return format_score(attempt.score) + spread + (f" ({', '.join(marks)})" if marks else "")


def result_text(result: Mapping[str, Any], *, exact: bool = False) -> str:
    """Of a result as an event has it."""
    found = Attempt.from_dict({**result, "commit_hash": "", "agent_id": "", "title": ""})
    text = score_text(replace(found, self_reported=result["selfReported"]))
    if found.score is None:
        return f"{text} ({found.failure})"
    return text.replace(format_score(found.score), repr(found.score), 1) if exact else text


def provenance(more: Mapping[str, Any]) -> dict[str, str]:
    """The gist. With --json there is every hash and version."""
    if not (lock := more.get("lock")):
        return {}
    used, limits = more["used"], lock["limits"]
    spent = [
        f"{more['seconds']:g} s",
        *([f"{used['cpu_seconds']:.3g} s of CPU"] if "cpu_seconds" in used else ()),
    ]
    spent += [format_size(used["peak_memory"])] if "peak_memory" in used else []
    return {
        "Made by": " ".join(filter(None, map(more["harness"].get, ("name", "version", "model", "effort")))),
        "Grading": ", ".join(spent),
        "Limits": f"{limits['cpus']:g} CPUs, {format_size(limits['memory'])} of memory",
        "Seeds": " ".join(map(str, more["random_seeds"])),
        "Inputs": "\n".join(
            f"{digest.removeprefix('sha256:')[:SHORT]}  {name}"
            for name, digest in (
                *lock["files"].items(),
                *((f"the {r}'s image", i) for r, i in lock["images"].items()),
            )
        ),
    }


def status_text(attempt: Attempt) -> str:
    details = [
        attempt.failure if attempt.failure != attempt.status else None,
        attempt.budget_class == "tune" and "tune",
    ]
    shown = ", ".join(detail for detail in details if detail)
    return attempt.status + (f" ({shown})" if shown else "")


def grader_words(result: Mapping[str, Any]) -> str:
    """For the operator: the end of the grader's traceback, or else its feedback."""
    cause = result["diagnostics"].partition("The end of its output:")[0].strip().rpartition("\n")[2]
    feedback = (result["hidden"] or result)["feedback"]
    return str(
        (cause if result["failure"] in ("grader_error", "invalid_result") else feedback) or cause or feedback
    )


def attempt_table(attempts: Sequence[Attempt]) -> str:
    if not attempts:
        return "No attempts match."
    rows = (
        (
            a.commit_hash[:SHORT],
            score_text(a),
            status_text(a),
            a.agent_id,
            moment(a.timestamp),
            one_line(a.title),
        )
        for a in attempts
    )
    return table(("COMMIT", "SCORE", "STATUS", "AGENT", "TIME (UTC)", "TITLE"), rows)


def attempt_text(attempt: Attempt, more: dict[str, Any] | None = None) -> str:
    """`more` holds a diff, or what only the operator may see."""
    more = more or {}
    metadata = {key: value for key, value in attempt.metadata.items() if key != "budget_class"}
    metrics = {} if set(attempt.scores) == {"eval"} else attempt.scores
    values = {
        "Commit": attempt.commit_hash,
        "Agent": attempt.agent_id,
        "Title": attempt.title,
        "Score": score_text(attempt),
        "Samples": " ".join(map(format_score, attempt.samples)),
        "Held out": result_text(more["holdout"]) if more.get("holdout") else "",
        "Status": status_text(attempt),
        "Built on": (attempt.parent_hash or "")[:SHORT],
        "Time": moment(attempt.timestamp) + " UTC",
        "Metrics": "\n".join(f"{one_line(name)} = {format_score(value)}" for name, value in metrics.items()),
        "Metadata": json.dumps(metadata, ensure_ascii=False) if metadata else "",
        "Feedback": attempt.feedback,
        "Hidden": json.dumps(more["hidden"], ensure_ascii=False) if more.get("hidden") else "",
        "Spent": str(Spending(**more["spent"])) if more.get("spent", {}).get("calls") else "",
        "Packages": " ".join(more.get("installed", ())),
        "Logs": more.get("eval_logs", ""),
        **provenance(more),
        "Details": more.get("diagnostics", ""),
    }
    return fields(values) + (f"\n\n{inert(more['diff']).rstrip()}" if more.get("diff") else "")


def checks_text(checks: dict[str, Any]) -> str:
    def listed(names: Sequence[str]) -> str:
        return ", ".join(map(one_line, names[:12])) + (
            f" and {len(names) - 12:,} more" if len(names) > 12 else ""
        )

    def answer(name: str, yes: str, no: str) -> str:
        return "not checked" if checks[name] is None else yes if checks[name] else no

    seen = [f"{kind}: {listed(names)}" for kind, names in checks["agents_see"].items() if names]
    empty, second = format_score(checks["empty_score"]), format_score(checks["second_score"])
    return fields(
        {
            "Visible": "\n".join(["the task's description and tips, and each result's feedback", *seen]),
            "Private": listed(checks["private"]),
            "Given": checks["given_to_submissions"]
            and f"submitted code can read {listed(checks['given_to_submissions'])}",
            "Empty": answer(
                "empty_scores",
                f"WARNING: an empty submission scores {empty}",
                "an empty submission gets no score",
            ),
            "Repeat": answer(
                "repeatable", "two gradings of the seed agree", f"WARNING: a second grading gave {second}"
            ),
            "Held out": result_text(checks["holdout"]) if checks["holdout"] else "",
            "Forgery": answer(
                "self_reported",
                "WARNING: the score is what the submission's own process reports, so it can be forged",
                "altering the numbers that the submission reports did not steer the score",
            ),
        }
    )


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


def fields(values: dict[str, str]) -> str:
    """Later lines are indented, so that an agent's text cannot pass for another field."""
    return "\n".join(
        f"{name + ':':<10}{textwrap.indent(inert(text).strip(), ' ' * 10).lstrip()}"
        for name, text in values.items()
        if text
    )


def moment(timestamp: str) -> str:
    return timestamp[:19].replace("T", " ")
