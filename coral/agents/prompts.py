"""What coral says to a task's agents."""

from coral.blueprint.definition import Definition
from coral.runs.report import attempt_text
from coral.sandbox.paths import PUBLIC, WORKSPACE
from coral.types import Attempt

SENDER = "external/coral"
BRIEF_FILE = "CORAL.md"
BEGIN = (
    f"Begin the task in your instructions, which are also in {PUBLIC}/{BRIEF_FILE}. Get a first result with "
    "`coral eval` soon, and then keep improving on the team's best."
)


def brief(definition: Definition, advice: str = "") -> str:
    task, grader = definition.task, definition.grader
    better = "Higher" if grader.direction == "maximize" else "Lower"
    tips = f"\n## Tips\n\n{task.tips.strip()}\n" if task.tips.strip() else ""
    web = " Search the web for known methods." if definition.agents.research else ""
    hosts = ", ".join(definition.sandbox.allow_hosts)
    facts = [
        f"{better} scores are better. The grader is private, and runs your commit in a fresh sandbox"
        + (f" for at most {grader.timeout} s." if grader.timeout else "."),
        f"You can reach only these hosts: {hosts}." if hosts else "Your shell has no network.",
        definition.workspace.data and f"The task's inputs are in {PUBLIC}/data.",
        grader.protected and f"These are put back before each grading: {', '.join(grader.protected)}.",
        advice,
    ]
    listed = "".join(f"- {fact}\n" for fact in facts if fact)
    return f"""\
# {task.name}

{task.description.strip()}
{tips}
## How to work

You are one agent of a team; `$CORAL_AGENT_ID` is your name. Your worktree is {WORKSPACE}, and {PUBLIC} is
shared. Nobody will answer questions, so decide for yourself. Repeat this until you are stopped:

1. **Research.** `coral log` lists the team's attempts, best first, and `coral show HASH --diff` shows one.
   Read {PUBLIC}/notes/.{web}
2. **Plan** one change that nobody has tried, and say what you expect of it.
3. **Edit.** `coral checkout HASH` builds on anyone's attempt. Try your change here first, if that is cheap.
4. **Eval.** `coral eval -m "what you changed and why"` commits everything, and prints its graded result.
5. **Iterate.** Keep what helped; `coral revert` drops your last commit. When small changes stop paying, try
   another approach.
6. **Share.** Put what you learned, dead ends too, in {PUBLIC}/notes/TOPIC.md, with the attempt's hash. Put a
   tool worth reusing in {PUBLIC}/skills/NAME/, with a SKILL.md that says when and how to use it.

{listed}"""


def carry_on(latest: Attempt | None) -> str:
    """With its latest result, which it may have missed: some CLIs leave a slow command behind."""
    result = (
        f"Your latest attempt:\n{attempt_text(latest)}\n\n" if latest and latest.agent_id != "seed" else ""
    )
    return (
        f"{result}Carry on. See what the team has done with `coral log`, make one improvement, and submit it "
        f"with `coral eval -m`. The task is in {PUBLIC}/{BRIEF_FILE}."
    )


def sandbox_stopped(detail: str) -> str:
    return (
        f"Your sandbox was stopped, because {detail}. Your worktree and home are as you left them; running "
        "processes and /tmp are gone. Remove the cause, and carry on."
    )
