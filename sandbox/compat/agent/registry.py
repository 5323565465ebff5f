from typing import NoReturn

from coral.sandbox.grading import verdicts


def get_runtime(*_: object, **__: object) -> NoReturn:
    raise verdicts.record(
        "seal_broken",
        "The grader starts a coding agent, which would read the submission beside the private files.\n"
        "List a model in grader.models and call `self.ask_model(prompt)`, or use the ready judge:\n"
        "    grader: {entrypoint: 'coral.graders.rubric:FixedRubric'}",
    )
