"""The grammar of the agent's `coral` command."""

from __future__ import annotations

import argparse

from coral.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

ALIASES = {"test-eval": "eval", "attempt": "show", "attempts": "log"}


class Help(Exception):
    pass


class Parser(argparse.ArgumentParser):
    """Raises instead of printing and exiting, since it runs inside the supervisor."""

    def error(self, message: str) -> NoReturn:
        raise Refused(f"{message}\n{self.format_usage().strip()}")

    def print_help(self, file: object = None) -> NoReturn:
        raise Help(self.format_help())


def _build_parser() -> Parser:
    parser = Parser(prog="coral", description="Submit your work and read the team's.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, takes_hash: bool = False, json: bool = True) -> Parser:
        added = commands.add_parser(name, help=summary, description=summary)
        if takes_hash:
            added.add_argument("hash", help="an attempt's commit hash, or the start of one")
        if json:
            added.add_argument("--json", action="store_true", help="print JSON")
        added.add_argument("--workdir", help="your worktree, which is also the default")
        return added

    submit = command("eval", "Commit every change, submit it for grading and print the result.")
    submit.add_argument("-m", "--message", required=True, help="what you changed and why")
    submit.add_argument("--agent", help="your own id, which is also the default")
    submit.add_argument("--wait", action=argparse.BooleanOptionalAction, default=True)
    submit.add_argument("--tune", action="store_true", help="a trial that does not rank")
    for waiting in (submit, command("wait", "Wait for an attempt's result.", takes_hash=True)):
        waiting.add_argument("--timeout", type=float, help="seconds to wait; exits 2 if still pending")
    log = command("log", "List the team's attempts, best first.")
    log.add_argument("-n", "--count", type=int, default=20)
    log.add_argument("--recent", action="store_true", help="newest first")
    log.add_argument("--agent", help="only this agent's")
    log.add_argument("--search", help="only those with this text in the title or feedback")
    log.add_argument("--all", dest="budget_class", action="store_const", const=None, help="every class")
    log.add_argument("--class", dest="budget_class", choices=("real", "tune", "grader_error"))
    log.set_defaults(budget_class="real")
    show = command("show", "Show one attempt.", takes_hash=True)
    show.add_argument("--diff", action="store_true", help="with its changes")
    command("diff", "Show your uncommitted changes.", json=False)
    command("revert", "Drop your last commit.", json=False)
    command("checkout", "Reset your worktree to anyone's attempt.", takes_hash=True, json=False)

    notes = command("notes", "List, search and read the team's notes.")
    notes.add_argument("-s", "--search", help="only those with this text")
    notes.add_argument("-n", "--recent", type=int, metavar="N", help="only the newest")
    notes.add_argument("-r", "--read", metavar="NOTE", help="print one, by its name or number")
    notes.add_argument("--status", help="only confirmed, refuted or untested ones")
    notes.add_argument("--audit", action="store_true", help="list claims that the results do not bear out")
    notes.add_argument("--history", action="store_true", help="list the checkpoints of notes and skills")
    notes.add_argument("--diff", metavar="HASH", help="show what a checkpoint changed")
    command("skills", "List the team's skills.").add_argument(
        "-r", "--read", metavar="NAME", help="print one"
    )

    heartbeat = command("heartbeat", "Show or change the prompts that follow your attempts.")
    heartbeat.add_argument("verb", nargs="?", choices=("set", "remove", "reset"))
    heartbeat.add_argument("name", nargs="?")
    heartbeat.add_argument("--every", type=int, help="attempts between two prompts")
    heartbeat.add_argument("--prompt")
    heartbeat.add_argument("--trigger", choices=("interval", "plateau"))
    heartbeat.add_argument("--epsilon", type=float, help="the least gain that ends a plateau")
    heartbeat.add_argument(
        "--global", action="store_const", const=True, help="for the team, by the run's count"
    )

    add = command("add", "Install Python packages, for you and your attempts.", json=False)
    add.add_argument("requirements", nargs="*", metavar="PACKAGE", help="as in numpy or 'numpy>=2'")
    add.add_argument("-r", "--requirement", dest="file", help="a file that lists them")
    add.add_argument("--remove", action="store_true", help="take them out again")
    habits = (
        "-U",
        "--upgrade",
        "--no-cache",
        "--no-cache-dir",
        "--system",
        "--user",
        "--break-system-packages",
    )
    add.add_argument(*habits, dest="habit", action="store_true", help=argparse.SUPPRESS)
    add.add_argument("-q", "--quiet", action="store_true")
    return parser


PARSER = _build_parser()


def parse(words: list[str]) -> dict[str, Any]:
    first, *rest = words or ["--help"]
    if first == "attempts":  # Its options took a count.
        rest = [
            new
            for word in rest
            for new in {"--top": ["-n"], "--recent": ["--recent", "-n"]}.get(word, [word])
        ]
    return vars(PARSER.parse_args([ALIASES.get(first, first), *rest]))
