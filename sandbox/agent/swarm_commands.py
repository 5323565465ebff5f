"""The commands of a swarm's agent. The host checks each at once, and acts when the turn ends."""

from __future__ import annotations

import os
import stat

from coral.errors import Refused
from coral.sandbox import files
from coral.sandbox.agent.commands import Commands
from coral.sandbox.agent.parser import Parser
from coral.sandbox.wire import BYTES, MAX_MAIL, MAX_MESSAGE


def _build_parser() -> Parser:
    parser = Parser(
        prog="coral", description="Talk to the swarm, look back at it, and propose changes to it."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> Parser:
        return commands.add_parser(name, help=summary, description=summary)

    send = command("send", "Send a message along your routes, when this turn ends.")
    send.add_argument(
        "--to", action="append", required=True, metavar="AGENT", help="may be given more than once"
    )
    send.add_argument("--text", required=True)
    propose = command("propose", "Propose the swarm's next Revision, for a human to try and approve.")
    propose.add_argument(
        "--file", required=True, help="a whole definition, or {definition, addedAgents, reason}"
    )
    propose.add_argument("--reason", help="why, for the human")
    command("definition", "Print the swarm's definition, as a start for a Proposal.")
    review = command("review", "Print events as JSON.")
    what = review.add_mutually_exclusive_group(required=True)
    what.add_argument("--agent", help="list those that concern self, an agent, or all")
    what.add_argument("--event", metavar="ID", help="print one, whole")
    what.add_argument("--turn", metavar="ID", help="print a turn's event, with what was said and run")
    where = review.add_mutually_exclusive_group()
    where.add_argument("--after", type=int, metavar="SEQ", help="the first ones after this event")
    where.add_argument("--recent", action="store_true", help="the latest ones, which is the default")
    review.add_argument("--number", type=int, default=30, help="how many, at most 30")
    return parser


_PARSER = _build_parser()


class SwarmCommands(Commands):
    def _dispatch(self, words: list[str]) -> int:
        if "--text" in words[:-1]:  # A message may begin with a hyphen, as a list does.
            at = words.index("--text")
            words[at : at + 2] = [f"--text={words[at + 1]}"]
        options = vars(_PARSER.parse_args(words or ["--help"]))
        command = options.pop("command")
        if command == "propose":
            return self._propose(**options)
        if command == "send":
            if len(options["text"]) > MAX_MAIL:
                raise Refused(f"A message holds at most {MAX_MAIL:,} characters. Commit the rest as a file.")
            self._channel.ask("send", **options)
            return 0
        return self._print_reply(self._channel.open(command, **options))

    def _propose(self, file: str, reason: str | None) -> int:
        """The host answers with each folder of seed files that it wants, and then with nothing."""
        if not os.path.isfile(path := os.path.join(self._cwd, file)):
            raise Refused(f"There is no file {file}.")
        with open(path, "rb") as opened, self._channel.open("propose", name=file, reason=reason) as stream:
            stream.send_packet(BYTES, opened.read(MAX_MESSAGE))
            while "folder" in (wanted := stream.receive()):
                seed = _seed_files(os.path.realpath(os.path.join(os.path.dirname(path), wanted["folder"])))
                try:
                    sender = files.FileSender(stream.write)
                    for name, source in seed.items():
                        sender.add_file(name, source)
                    sender.finish()
                except ConnectionError:
                    pass  # The host stopped reading, and its reply says why.
        return 0


def _seed_files(folder: str) -> dict[str, str]:
    if not os.path.isdir(folder):
        raise Refused(f"There is no folder {folder}. A seed's path starts from the Proposal's file.")
    found = {}
    for path, status in files.walk(folder):
        name = os.path.relpath(path, folder)
        if not stat.S_ISDIR(status.st_mode) and ".git" not in name.split("/"):
            if not stat.S_ISREG(status.st_mode):
                raise Refused(f"{path} is a link or a special file. A seed holds only files and folders.")
            found[name] = path
    return found
