"""What coral says to a task's agents."""

from coral.blueprint.definition import Definition
from coral.sandbox.paths import PUBLIC, WORKSPACE

SENDER = "external/coral"
BRIEF_FILE = "CORAL.md"

CARRY_ON = (
    "Carry on. See what the team has done with `coral log`, make one improvement, and submit it with "
    f"`coral eval -m`. The task is in {PUBLIC}/{BRIEF_FILE}."
)


def brief(definition: Definition) -> str:
    task, better = definition.task, "Higher" if definition.grader.direction == "maximize" else "Lower"
    tips = f"\n## Tips\n\n{task.tips.strip()}\n" if task.tips.strip() else ""
    data = "- `data/`: the task's inputs.\n" if definition.workspace.data else ""
    protected = ", ".join(definition.grader.protected)
    restored = (
        f"These are put back before each grading, so changing them does nothing: {protected}.\n"
        if protected
        else ""
    )
    return f"""\
# {task.name}

{task.description.strip()}
{tips}
## How to work

Your worktree is {WORKSPACE}. Change it, submit it, read the result, and repeat. {better} scores are better.
{restored}
- `coral eval -m "what you changed"` commits everything, has it graded and prints the result.
- `coral log` lists the team's attempts, best first; `coral show HASH --diff` shows one.
- `coral checkout HASH` builds on anyone's attempt; `coral revert` drops your last commit.

{PUBLIC} is shared by the team:

- `notes/` and `skills/`: write down what worked and what did not, and read what others wrote.
- `heads/`, `attempts/` and `eval_logs/`: each agent's latest files, every result and the grader's logs.
{data}"""


def sandbox_stopped(detail: str) -> str:
    return (
        f"Your sandbox was stopped, because {detail}. Your worktree and home are as you left them; running "
        "processes and /tmp are gone. Remove the cause, and carry on."
    )
