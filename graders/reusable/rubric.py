"""Rubric judges. Each criterion is met or not, and gets a reason."""

from __future__ import annotations

from typing import Any

from coral.graders.judge import Criterion, Judge
from coral.types import ScoreBundle

_WRITE = """\
Write {count} new criteria for excellent work on "task". Each must be checkable from the text alone, and \
differ from those in "criteria". If there is a submission, it meets all of those, so ask for what it still \
lacks. Answer {{"criteria": [{{"name": "a few words", "description": "what must be true"}}, ...]}}.\
"""
_ADDED_AT_ONCE = 2


class FixedRubric(Judge):
    """`args.rubrics` lists {name, description, weight}. The score is the weighted share that is met."""

    def evaluate(self) -> ScoreBundle:
        criteria = [Criterion.of(item) for item in self.args.get("rubrics") or ()]
        total = sum(criterion.weight for criterion in criteria)
        if not total or len({criterion.name for criterion in criteria}) < len(criteria):
            raise ValueError("grader.args.rubrics must list criteria, each with a name of its own")
        return self.report(criteria, self.judge(criteria), total)


class EvolvingRubric(Judge):
    """The model writes `min_criteria`, and adds more, up to `max_criteria`, whenever a submission meets all.

    No criterion is ever dropped, and the score is the share of `max_criteria` that is met. So an early
    score is never inflated by its easier rubric.
    """

    def evaluate(self) -> ScoreBundle:
        least = int(self.args.get("min_criteria", 3))
        most = (
            int(self.args.get("max_criteria", max(least, 10)))
            if self.args.get("dynamic_rubric", True)
            else least
        )
        if not 1 <= least <= most:
            raise ValueError("grader.args must have 1 <= min_criteria <= max_criteria")
        submission = self.submitted()
        earlier = [attempt.metadata.get("rubric", []) for attempt in self.earlier_attempts()]
        criteria = [Criterion.of(item) for item in max(earlier, key=len, default=[])] or self._write(
            [], least
        )
        verdicts = self.judge(criteria)
        while all(passed for passed, _ in verdicts) and len(criteria) < most:
            added = self._write(criteria, min(_ADDED_AT_ONCE, most - len(criteria)), submission=submission)
            criteria, verdicts = criteria + added, verdicts + self.judge(added)
        return self.report(
            criteria, verdicts, max(most, len(criteria)), rubric=[vars(each) for each in criteria]
        )

    def _write(self, known: list[Criterion], count: int, **material: object) -> list[Criterion]:
        def read(answer: Any) -> list[Criterion]:
            new = [
                Criterion(str(c["name"])[:100], str(c["description"])[:1000])
                for c in answer["criteria"][:count]
            ]
            if len({criterion.name for criterion in (*known, *new)}) != len(known) + count:
                raise ValueError(f"it needs {count} criteria with new names")
            return new

        return self.consult(
            _WRITE.format(count=count), read, criteria=[vars(each) for each in known], **material
        )
