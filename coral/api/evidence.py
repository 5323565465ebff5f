"""What lets someone else check a run, and what corrects one."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coral.api.reading import Reader
from coral.errors import CoralError
from coral.json_text import words_of
from coral.progress import Progress
from coral.runs.run import recipients

if TYPE_CHECKING:
    from coral.runs.shapes import Verdict

_QUIET = Progress()
Ask = Callable[[str], bool]


class Evidence(Reader):
    def attest(self, target: Path | str, include: Collection[str] = ()) -> dict[str, Any]:
        """Writes a signed archive, and returns its manifest. `include` may name private, chat and secrets."""
        from coral.runs.attesting import attest

        return attest(self, Path(target), include)

    def back_up(self, target: Path | str) -> list[str]:
        """Makes a copy that can be resumed. Returns the paths that could not be read."""
        from coral.runs.backup import back_up

        return back_up(self.folder, Path(target))

    def reproduce(
        self,
        hashes: str | Sequence[str] = (),
        *,
        every: bool = False,
        task: Path | str | None = None,
        tolerance: float = 0,
        yes: bool = False,
        grants: Sequence[str] = (),
        ask: Ask | None = None,
        progress: Progress = _QUIET,
    ) -> dict[str, Any]:
        """Grades the best attempt again, or those named, or every one. `task` supplies the private files."""
        from coral.blueprint.grants import Consent
        from coral.host.reproducing import Reproduction

        # An archive too, since any folder can pass for an unpacked one.
        for fault in self.verify()["faults"]:
            raise CoralError(f"The run does not verify: {fault}.")
        work = Reproduction(
            self, Path(task) if task else None, tolerance, Consent(yes, grants, ask), progress
        )
        return work.of(recipients(hashes), every)

    def regrade(
        self,
        hashes: str | Sequence[str] = (),
        *,
        task: Path | str | None = None,
        overrides: Mapping[str, object] | Sequence[str] = (),
        reason: str = "the grader was fixed.",
        yes: bool = False,
        grants: Sequence[str] = (),
        ask: Ask | None = None,
        progress: Progress = _QUIET,
    ) -> dict[str, Any]:
        """Every attempt with the task's grader as it is now, or those named with the run's own."""
        from coral.blueprint.grants import Consent
        from coral.host.regrading import regrade

        self._require_stopped()
        consent, file = Consent(yes, grants, ask), Path(task) if task else None
        return regrade(
            self.folder.path, file, recipients(hashes), words_of(overrides), reason, consent, progress
        )

    def grade_held_out(
        self,
        hashes: str | Sequence[str] = (),
        *,
        yes: bool = False,
        grants: Sequence[str] = (),
        ask: Ask | None = None,
        progress: Progress = _QUIET,
    ) -> list[dict[str, Any]]:
        """Grades the best attempt, or those named, with `grader.holdout`."""
        from coral.blueprint.grants import Consent
        from coral.host.regrading import grade_held_out

        self._require_stopped()
        return grade_held_out(self.folder.path, recipients(hashes), Consent(yes, grants, ask), progress)

    def invalidate(self, hashes: str | Sequence[str], reason: str) -> list[str]:
        """Takes attempts out of the ranking, and tells the agents. Returns their whole hashes."""
        if self.folder.is_live() and not self.is_swarm:
            return list(self._ask("invalidate", hashes=recipients(hashes), reason=reason)["commits"])
        from coral.host.regrading import invalidate

        return invalidate(self.folder.path, recipients(hashes), reason)

    def _require_stopped(self) -> None:
        if self.folder.is_live():
            raise CoralError(
                "The run is live. End it with `coral stop`; `coral resume` carries on afterwards."
            )


def verify_archive(
    path: Path | str, *, key: str | None = None, head: str | None = None, extends: str | None = None
) -> Verdict:
    from coral.runs import archives
    from coral.runs.verifying import Known

    return archives.verify(Path(path), Known.of(key, head, extends))
