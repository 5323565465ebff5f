"""What coral says to a task's agents."""

from collections.abc import Sequence

from coral.blueprint.definition import Definition
from coral.blueprint.heartbeats import Action
from coral.runs.report import attempt_text, score_text
from coral.sandbox.paths import HOME, PUBLIC, WORKSPACE
from coral.types import Attempt

MAX_ROLE = 100_000
BRIEF_FILE = "CORAL.md"
BEGIN = (
    f"Begin the task in your instructions, which are also in {PUBLIC}/{BRIEF_FILE}. Get a first result with "
    "`coral eval` soon, and then keep improving on the team's best."
)


def _shelf(shared: bool) -> str:
    return PUBLIC if shared else HOME


def brief(definition: Definition, role: str = "", advice: str = "") -> str:
    task, grader = definition.task, definition.grader
    better = "Higher" if grader.direction == "maximize" else "Lower"
    tips = f"\n## Tips\n\n{task.tips.strip()}\n" if task.tips.strip() else ""
    tips += f"\n## Your role\n\n{role.strip()}\n" if role.strip() else ""
    notes, skills = (_shelf(shared) for shared in (definition.sharing.notes, definition.sharing.skills))
    web = " Search the web for known methods." if definition.agents.research else ""
    hosts = ", ".join(definition.sandbox.allow_hosts)
    facts = [
        f"{better} scores are better. The grader is private, and runs your commit in a fresh sandbox"
        + (f" for at most {grader.timeout} s." if grader.timeout else "."),
        f"You can reach only these hosts: {hosts}." if hosts else "Your shell has no network.",
        definition.workspace.data and f"The task's inputs are in {PUBLIC}/data.",
        grader.protected and f"These are put back before each grading: {', '.join(grader.protected)}.",
        definition.agents_add_packages
        and "`coral add PACKAGE` installs a Python package, for your attempts too.",
        not definition.sharing.attempts and "You see only your own attempts.",
        "`coral eval --tune` is a trial that does not rank. `coral heartbeat` shows the reminders that you "
        "get.",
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
   `coral notes` and `coral skills` list what has been learned.{web}
2. **Plan** one change that nobody has tried, and say what you expect of it.
3. **Edit.** `coral checkout HASH` builds on anyone's attempt. Try your change here first, if that is cheap.
4. **Eval.** `coral eval -m "what you changed and why"` commits everything, and prints its graded result.
5. **Iterate.** Keep what helped; `coral revert` drops your last commit. When small changes stop paying, try
   another approach.
6. **Share.** Put what you learned, dead ends too, in {notes}/notes/TOPIC.md, with the attempt's hash. Put a
   tool worth reusing in {skills}/skills/NAME/, with a SKILL.md whose front matter has its `name` and
   `description`. Start a note with front matter too: `creator`, and a one-line `claim`.

{listed}"""


def carry_on(latest: Attempt | None) -> str:
    """With its latest result, which it may have missed: some CLIs leave a slow command behind."""
    result = f"Your latest attempt:\n{attempt_text(latest)}\n\n" if latest else ""
    return (
        f"{result}Carry on. See what the team has done with `coral log`, make one improvement, and submit it "
        f"with `coral eval -m`. The task is in {PUBLIC}/{BRIEF_FILE}."
    )


def warm_start(definition: Definition) -> str:
    return (
        "This turn is for research alone, before anyone submits. Study the task and the seed, and write "
        "what you "
        f"find and which approaches look best in {_shelf(definition.sharing.notes)}/notes/. Then end your "
        "turn."
    )


def heartbeat(definition: Definition, attempt: Attempt, due: Sequence[Action]) -> str:
    def text_of(action: Action) -> str:
        text = action.prompt
        for name, shared in (
            ("/notes", definition.sharing.notes),
            ("/skills", definition.sharing.skills),
            ("", True),
        ):
            text = text.replace("{shared_dir}" + name, _shelf(shared) + name)
        author = f", set by {action.author}" if action.author else ""
        return f"Heartbeat ({action.name}{author}): {text.replace('{agent_id}', attempt.agent_id).strip()}"

    return "\n\n".join([f"Your attempt was graded:\n{attempt_text(attempt)}", *map(text_of, due)])


def migrated(origin: str, island: str) -> str:
    return (
        f"You have moved from the island {origin} to {island}, in a new sandbox. Your worktree, home and "
        "attempts came along. `coral log` and `coral notes` now show this island's work: read it, note "
        "down what you know that it does not, and combine the two."
    )


def arrival(agent_id: str, origin: str, best: Attempt | None) -> str:
    work = f"Its best attempt is {best.commit_hash[:12]}, scored {score_text(best)}.\n" if best else ""
    return f"---\ncreator: coral\n---\n# {agent_id} has arrived from {origin}\n\n{work}"


def restored(attempt: Attempt) -> str:
    return (
        f"The operator set your worktree back to {attempt.commit_hash[:12]}, scored {score_text(attempt)}. "
        "Go on from there. Uncommitted changes, if you had any, are in `git stash list`."
    )


def sandbox_stopped(detail: str) -> str:
    return (
        f"Your sandbox was stopped, because {detail}. Your worktree and home are as you left them; running "
        "processes and /tmp are gone. Remove the cause, and carry on."
    )


def invalidated(attempt: Attempt, reason: str) -> str:
    return (
        f"The operator has invalidated {attempt.agent_id}'s attempt {attempt.commit_hash[:12]}, which scored "
        f"{score_text(attempt)}: {reason}\nIt no longer ranks. If your work builds on it, take out "
        "what was wrong."
    )


def regraded(reason: str) -> str:
    return (
        f"Attempts have been graded again: {reason}\nScores that you remember, or read in notes, may "
        "be out of date. `coral log` has the new ranking."
    )
