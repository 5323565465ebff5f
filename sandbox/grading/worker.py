"""The first process of a grader's container: loads the grader, grades one commit, and reports."""

from __future__ import annotations

import contextlib
import importlib
import json
import math
import numbers
import os
import queue
import random
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any

import coral
from coral.grader import GraderConfig, SubmissionError, TaskGrader
from coral.sandbox import files, paths
from coral.sandbox.channel import Channel, Stream, start_thread
from coral.sandbox.grading import guard, helpers, link, relay, verdicts
from coral.sandbox.grading.witness import Witness
from coral.sandbox.limits import LimitWatch, allow_open_files, usage
from coral.sandbox.supervisor import pump_then_exit
from coral.sandbox.tunnel import forward_port
from coral.sandbox.wire import MAX_MESSAGE, shorten, take_stdio
from coral.types import Score, ScoreBundle, Task

if TYPE_CHECKING:
    from coral.sandbox.wire import Message

_MAX_TEXT = 16_000


class _InvalidResult(Exception):
    pass


def main() -> None:
    allow_open_files()
    requests: queue.SimpleQueue[tuple[Stream, Message]] = queue.SimpleQueue()

    def hand_to_main_thread(stream: Stream, request: Message) -> None:
        """Graders expect the main thread, where alone they can set signal handlers."""
        done = threading.Event()
        stream.on_close(done.set)
        requests.put((stream, request))
        done.wait()

    channel = Channel(take_stdio(), {"grade": hand_to_main_thread}, host=False)
    start_thread(pump_then_exit, channel)
    stream, setup = requests.get()
    config = GraderConfig(**setup["config"])
    limits = LimitWatch(channel, [paths.TEMP, paths.WORKSPACE])
    this = link.Link(channel, config.protected, sealed=not config.trust_submission)
    link.connect(this)
    coral.__path__.append(f"{paths.LIBRARY}/coral/sandbox/compat")
    if setup["models"]:
        this.models = setup["models"]
        os.environ.update(setup["env"])
        forward_port(channel, paths.GATEWAY_PORT, "gateway", half_close=False)
    receive_checkout = this.mirror.checkout_handler(
        limits, files.inner_link if this.sealed else files.any_link
    )
    channel.handlers = {"checkout": guard.suspended()(receive_checkout)}
    if this.sealed:
        relay.install(this)
        sys.addaudithook(this.guard)
    stream.send()

    unseeded = random.getstate()
    # Loading happens while the container waits for a commit; a fault in it is reported with the grading.
    try:
        loaded: type[TaskGrader] | BaseException = _load(config.entrypoint, setup["preload"])
    except BaseException as error:
        loaded = error
    job = stream.receive()
    if random.getstate() == unseeded:  # A grader that has seeded it keeps its own seed.
        random.seed(job["task"]["metadata"]["random_seed"])
    if job["witness"] is not None:
        this.witness = Witness(config.direction == "maximize", job["witness"]["forge"])
    result = _grade(loaded, config, Task(**job["task"]))
    if this.witness and (score := result.get("score")) is not None:
        result["suspects"] = this.witness.suspects(score)
        result["followed"] = this.witness.followed(job["witness"]["honest_score"], score)
        result["moved"] = this.witness.moved(job["witness"]["honest_score"], score)
    limits.check()
    sys.stdout.flush()
    handouts = this.guard.handouts
    stream.send(
        **result,
        given=sorted(map(_shorten, handouts.given))[:100],
        given_data=_shorten(next(iter(handouts.data), "")),
        uses_numpy="numpy" in sys.modules,
        usages=[usage()],
    )
    with guard.suspended():
        _send_logs(stream, f"{paths.EVAL_LOGS}/{job['task']['metadata']['commit_hash']}")
    threading.Event().wait()


def _load(entrypoint: str, preload: list[str]) -> type[TaskGrader]:
    for library in preload:
        importlib.import_module(library)
    source = paths.GRADER_SOURCE
    sys.path += [source, f"{source}/grader", f"{source}/grader/src"] if entrypoint else []
    sys.path.insert(0, paths.PRIVATE + "/eval")
    module, _, name = (entrypoint or "grader:Grader").partition(":")
    found = getattr(importlib.import_module(module), name, None)
    if not (isinstance(found, type) and issubclass(found, TaskGrader)):
        where = module if entrypoint else "eval/grader.py"
        raise TypeError(f"{where} must define `class {name}(TaskGrader)`")
    return found


def _grade(loaded: type[TaskGrader] | BaseException, config: GraderConfig, task: Task) -> Message:
    try:
        if isinstance(loaded, BaseException):
            raise loaded
        TaskGrader.tasks = [task]
        grader = loaded(config=config)
        if type(grader).grade is TaskGrader.grade:
            result = _describe(grader.evaluate())
        else:
            import asyncio

            result = _describe(asyncio.run(grader.grade(grader.codebase_path, grader.tasks)))
        if grader.tune:
            result["feedback"] = f"{grader.describe_tune()}\n{result['feedback']}".strip()
    except _InvalidResult as error:
        result = {"failure": "invalid_result", "diagnostics": str(error)}
    except SubmissionError as error:
        result = {"failure": "submission_error", "feedback": str(error), "diagnostics": error.details}
    except BaseException as error:
        result = {"failure": "grader_error", "diagnostics": traceback.format_exc()}
        if isinstance(error, ModuleNotFoundError) and error.name == "docker":
            with contextlib.suppress(verdicts.GradingAborted):
                verdicts.refuse_docker()
    helpers.collect_verdict()
    if verdicts.first:
        result = {"failure": verdicts.first.failure, "diagnostics": str(verdicts.first)}
    for key in result.keys() & {"feedback", "diagnostics"}:
        result[key] = _shorten(result[key])
    if len(json.dumps(result)) > MAX_MESSAGE // 2:
        return {"failure": "invalid_result", "diagnostics": "The metrics and metadata are over 512 KiB."}
    return result


def _describe(outcome: object) -> Message:
    if not isinstance(outcome, ScoreBundle):
        score = _number(outcome, "evaluate()'s result")
        if score is None:
            raise _InvalidResult("evaluate() returned None. Return a number, self.score() or self.fail().")
        outcome = ScoreBundle({"eval": Score(score, "eval")}, score)
    explanations = [f"{name}: {s.explanation}" for name, s in outcome.scores.items() if s.explanation]
    return {
        "score": _number(outcome.aggregated, "The score"),
        "scores": {_shorten(name): _number(s.value, f"Metric {name}") for name, s in outcome.scores.items()},
        "feedback": "\n".join(str(line) for line in (outcome.feedback, *explanations) if line),
        "metadata": _as_json(dict(outcome.metadata or {})),
        "is_public": bool(outcome.is_public),
        "public_feedback": _shorten(outcome.public_feedback or ""),
    }


def _number(value: Any, what: str) -> float | None:
    value = value.item() if getattr(value, "shape", None) == () else value
    if value is None:
        return None
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise _InvalidResult(f"{what} is {value!r}, which is not a finite number.")
    return float(value)


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {_shorten(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_as_json(item) for item in value]
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return _shorten(value)


def _shorten(value: object) -> str:
    return shorten(str(value).encode(errors="replace").decode(), _MAX_TEXT)


def _send_logs(stream: Stream, folder: str) -> None:
    sender = files.FileSender(stream.write)
    for path, _ in files.walk(folder):
        sender.add_file(os.path.relpath(path, folder), path)
    sender.finish()
