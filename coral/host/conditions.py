"""The stop conditions. They are read from the ledger, so they hold across resumes."""

from __future__ import annotations

from coral.context import RunContext
from coral.runs.report import score_text
from coral.text import count, format_score

SPARE_FAULTS = 20
SHARED_BUDGET = "shared_budget"


def met_condition(context: RunContext, seconds: float) -> tuple[str, str] | None:
    """The key under `run.stop` that is met, and how."""
    stop, state = context.definition.run.stop, context.state
    if stop.score_threshold is not None and (best := state.best()) and best.score is not None:
        sign = context.definition.grader.sign
        if sign * best.score >= sign * stop.score_threshold:
            return (
                "score_threshold",
                f"the score {score_text(best)} reached {format_score(stop.score_threshold)}",
            )
    if stop.max_real_attempts and state.total("real") >= stop.max_real_attempts:
        return "max_real_attempts", f"it reached its limit of {count(stop.max_real_attempts, 'attempt')}"
    # These use none of the limit, so without this they could go on for ever.
    if stop.max_real_attempts and (faults := state.total("faulted")) >= stop.max_real_attempts + SPARE_FAULTS:
        return "max_real_attempts", f"{faults} attempts ended in a timeout or a grader error"
    if stop.max_seconds and seconds >= stop.max_seconds:
        return "max_seconds", f"it reached its limit of {stop.max_seconds:g} s"
    if own := context.caps.reached(state.spending("run")):
        return own
    shared = context.ties.purse
    return (SHARED_BUDGET, "the budget that it shares was spent") if shared and shared.reached() else None
