"""The final grading, with what `grader.holdout` holds back. No agent hears of it."""

from __future__ import annotations

import contextlib
import copy
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from coral.context import RunContext
from coral.gateway.server import Gateway
from coral.grading.grader import Grader
from coral.grading.queue import ACTOR
from coral.host.images import Images
from coral.ledger import events


@contextlib.contextmanager
def held_out(context: RunContext) -> Iterator[RunContext]:
    """The held-out arguments and files take the place of those with the same names."""
    folder, grader = copy.copy(context.folder), context.definition.grader
    with tempfile.TemporaryDirectory(dir=folder.scratch) as scratch:
        (merged := Path(scratch, "private")).mkdir()
        for source in {
            path.name: path for inner in (folder.private, folder.holdout) for path in inner.iterdir()
        }.values():
            if source.is_dir() and not source.is_symlink():
                shutil.copytree(source, merged / source.name, symlinks=True, copy_function=_link_or_copy)
            else:
                _link_or_copy(str(source), str(merged / source.name))
        folder.private = merged
        grader = grader.model_copy(update={"args": grader.args | grader.holdout.args})
        yield replace(
            context, folder=folder, definition=context.definition.model_copy(update={"grader": grader})
        )


@contextlib.contextmanager
def holdout_grader(context: RunContext, images: Images, gateway: Gateway) -> Iterator[Grader]:
    with held_out(context) as own, contextlib.closing(images.make_grader(gateway, context=own)) as grader:
        grader.keeps_logs = False
        yield grader


def grade_held_out(context: RunContext, grader: Grader, commit: str) -> events.Result:
    result = grader.grade(context.state.as_submitted(commit), grader.new_seeds()).result
    with context.ledger.transaction():
        graded = context.ledger.append(events.HoldoutGraded(result=result), ACTOR)
        context.ledger.append(events.HoldoutFinished(), ACTOR, [graded["id"]])
    return result


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # Another file system, or someone else's file.
        shutil.copy(source, target, follow_symlinks=False)
