"""The agent's commands. They state intents to the host, which decides and renders the answers."""

from __future__ import annotations

import os

from coral.errors import Refused
from coral.sandbox import paths
from coral.sandbox.agent.parser import Help, parse
from coral.sandbox.packages import use_packages
from coral.sandbox.wire import BYTES, STDOUT, parse_message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from coral.sandbox.agent.worktree import Worktree
    from coral.sandbox.channel import Channel, Stream


class Commands:
    def __init__(
        self, channel: Channel, worktree: Worktree, cwd: str, output: Callable[[bool, bytes], None]
    ) -> None:
        self._channel = channel
        self._worktree = worktree
        self._cwd = cwd
        self._output = output

    def run(self, arguments: list[str]) -> int:
        try:
            return self._dispatch([os.fsencode(word).decode(errors="replace") for word in arguments])
        except Help as text:
            self._say(str(text).rstrip())
            return 0
        except (Refused, OSError) as error:
            self._say(f"coral: {error}", error=True)
            return 1

    def _dispatch(self, words: list[str]) -> int:
        options = parse(words)
        workdir = options.pop("workdir") or paths.WORKSPACE
        if not paths.is_within(os.path.realpath(os.path.join(self._cwd, workdir)), paths.WORKSPACE):
            raise Refused(f"Your worktree is {paths.WORKSPACE}; --workdir cannot name another.")
        if not 0 <= (options.get("timeout") or 0) <= 10**9:
            raise Refused("--timeout takes a number of seconds.")
        self._worktree.mend()
        command: Callable[..., int] = getattr(self, "_" + options.pop("command"))
        return command(**options)

    def _eval(
        self, message: str, agent: str | None, wait: bool, tune: bool, timeout: float | None, json: bool
    ) -> int:
        if agent not in (None, os.environ["CORAL_AGENT_ID"]):
            raise Refused(f"You are {os.environ['CORAL_AGENT_ID']}, and cannot submit as {agent}.")
        with self._worktree.lock, self._channel.open("submit", title=message, tune=tune) as stream:
            stream.receive()  # A full queue is refused here, before anything is committed.
            commit, is_new = self._worktree.commit(message)
            stream.send(commit=commit)
            if stream.receive()["again"]:  # It may get another result now, and a hash has only one.
                commit, is_new = self._worktree.commit(message, even_if_empty=True)
                stream.send(commit=commit)
                stream.receive()
            try:
                self._worktree.pack(commit, lambda data: stream.send_packet(BYTES, data))
                stream.send_packet(BYTES, b"")
            except ConnectionError:
                pass  # The host stopped reading, and its reply says why.
            try:
                stream.receive()
            except Refused:
                if is_new:  # Left in the history, whatever was refused would be sent with every later commit.
                    self._worktree.git("reset", "--quiet", "HEAD~1", allow=128)
                raise
            self._worktree.mark_shared(commit)
        if not wait:
            return self._show(commit, diff=False, json=json)
        return self._wait(commit, timeout, json)

    def _wait(self, hash: str, timeout: float | None, json: bool) -> int:
        return self._print_reply(self._channel.open("wait", hash=hash, timeout=timeout, as_json=json))

    def _log(self, json: bool, **query: object) -> int:
        return self._print_reply(self._channel.open("log", as_json=json, **query))

    def _show(self, hash: str, diff: bool, json: bool) -> int:
        return self._print_reply(self._channel.open("show", hash=hash, diff=diff, as_json=json))

    def _notes(self, json: bool, **query: object) -> int:
        return self._print_reply(self._channel.open("notes", as_json=json, **query))

    def _skills(self, json: bool, read: str | None) -> int:
        return self._print_reply(self._channel.open("skills", as_json=json, read=read))

    def _heartbeat(self, json: bool, verb: str | None, epsilon: float | None, **given: object) -> int:
        given["options"] = {"epsilon": epsilon}
        return self._print_reply(self._channel.open("heartbeat", as_json=json, verb=verb, given=given))

    def _add(self, requirements: list[str], file: str | None, remove: bool, quiet: bool, habit: bool) -> int:
        if file:
            with open(os.path.join(self._cwd, file), encoding="utf-8-sig", errors="replace") as listing:
                requirements += filter(None, (line.partition("#")[0].strip() for line in listing))
        with self._worktree.lock:
            chosen = self._channel.ask("add", requirements=requirements, remove=remove)
            use_packages(chosen["packages"])
        if not quiet:
            self._say(f"Added to the task's own packages: {' '.join(chosen['installed']) or 'none'}")
        return 0

    def _diff(self) -> int:
        with self._worktree.lock:
            self._worktree.diff(lambda data: self._output(False, data))
        return 0

    def _revert(self) -> int:
        with self._worktree.lock:
            parent = self._worktree.git("rev-parse", "--quiet", "--verify", "HEAD~1", allow=1)
            if not parent:
                raise Refused("There is no commit to drop: you are at the seed.")
            return self._move_to(parent)

    def _checkout(self, hash: str) -> int:
        found = self._channel.ask("resolve", hash=hash)
        commit = found["commit"]
        use_packages(found["packages"])
        with self._worktree.lock:
            self._worktree.mark_shared(commit)
            return self._move_to(commit)

    def _move_to(self, commit: str) -> int:
        if self._worktree.reset(commit):
            self._say("Your uncommitted changes were set aside; `git stash pop` brings them back.")
        self._say(f"Your worktree is now at {commit[:12]}.")
        return 0

    def _print_reply(self, stream: Stream) -> int:
        with stream:
            while True:
                tag, data = stream.receive_packet()
                if tag != STDOUT:
                    return int(parse_message(data)["exit"])
                self._output(False, data)

    def _say(self, text: str, error: bool = False) -> None:
        self._output(error, text.encode(errors="replace") + b"\n")
