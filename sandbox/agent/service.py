"""Prepares an agent's sandbox, and answers its `coral` command."""

from __future__ import annotations

import marshal
import os
import socket

from coral.errors import Refused
from coral.sandbox import files, paths
from coral.sandbox.agent.turns import turn_handlers
from coral.sandbox.agent.worktree import Worktree
from coral.sandbox.channel import start_thread
from coral.sandbox.packages import use_packages
from coral.sandbox.tunnel import connect

TYPE_CHECKING = False
if TYPE_CHECKING:
    from coral.sandbox.channel import Channel, Handlers, Stream
    from coral.sandbox.processes import Processes
    from coral.sandbox.wire import Message


def agent_handlers(channel: Channel, processes: Processes) -> Handlers:
    worktree = Worktree(processes)

    def answer(connection: socket.socket, swarm: bool) -> None:
        if swarm:
            from coral.sandbox.agent.swarm_commands import SwarmCommands as Commands
        else:
            from coral.sandbox.agent.commands import Commands  # type: ignore[assignment]

        def reply(value: int | tuple[bool, bytes]) -> None:
            try:
                connection.sendall(marshal.dumps(value))
            except OSError:
                pass  # The command goes on: a submission outlives the client that sent it.

        with connection, connection.makefile("rb") as request:
            cwd, name, arguments = marshal.load(request)
            if name == "coral" or not swarm:
                reply(
                    Commands(channel, worktree, cwd, lambda error, data: reply((error, data))).run(arguments)
                )
            else:
                from coral.sandbox.agent.plugin_command import relay_command

                relay_command(channel, name, arguments, request, reply)

    def accept_forever(listener: socket.socket, swarm: bool) -> None:
        while True:
            start_thread(answer, listener.accept()[0], swarm)

    def prepare(stream: Stream, request: Message) -> None:
        connect(channel, request)
        for command in request["commands"]:
            _link(f"{paths.PLUGIN_COMMANDS}/{command}", "/opt/coral/bin/coral")
        worktree.prepare(request["head"], request["branch"], [*request["links"], *request["mounted"]])
        worktree.restore(request["restored_by"])
        use_packages(request["packages"])
        # A mount is copied once, so that the agent's changes to it last.
        files.receive_files(
            stream,
            paths.WORKSPACE,
            accept=lambda _, path: worktree.is_new or not os.path.lexists(f"{paths.WORKSPACE}/{path}"),
        )
        for path, target in request["links"].items():
            _link(f"{paths.WORKSPACE}/{path}", target)
        if request["skills_folder"]:
            _link(f"{paths.HOME}/{request['skills_folder']}", f"{paths.PUBLIC}/skills")
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(paths.AGENT_SOCKET)
        listener.listen(128)
        start_thread(accept_forever, listener, request["swarm"])
        stream.send()

    def furnish(stream: Stream, request: Message) -> None:
        """The host never writes in an agent's folders itself, since a link there could lead anywhere."""
        try:
            files.receive_files(stream, paths.HOME, keep_link=files.any_link)
        except PermissionError as error:
            raise Refused(f"its home cannot be written: {error}") from error
        stream.send()

    def detach(stream: Stream, request: Message) -> None:
        worktree.detach()
        stream.send()

    def snapshot(stream: Stream, request: Message) -> None:
        stream.send(commit=worktree.snapshot(request["parent"], request["message"]))

    own = {"prepare": prepare, "furnish": furnish, "detach": detach, "snapshot": snapshot}
    return {**own, **turn_handlers(worktree, processes)}


def _link(path: str, target: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(target, path)
    except OSError:
        pass  # What the seed or the agent put there stays.
