"""An agent's folders and its sandbox, which lives across turns and is replaced when it stops."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from coral.blueprint.definition import Definition
from coral.blueprint.team import login_of, secrets_of
from coral.context import Handler, RunContext
from coral.engine import disk
from coral.engine.sandbox import Sandbox, Stop
from coral.engine.spec import Image, Mount, Spec, sandbox_user
from coral.errors import CoralError, Refused
from coral.harnesses.base import DUMMY_KEY, GATEWAY_VARIABLES, Harness
from coral.sandbox import files, paths
from coral.text import format_size, one_line

_LINKED = ("notes", "skills", "attempts", "eval_logs", "roles")
_PREPARE_SECONDS = 600


def make_writable_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True)
    if os.getuid() == 0:
        os.chown(folder, *sandbox_user())


def granted_secrets(definition: Definition, harness: Harness) -> dict[str, str]:
    names, login = secrets_of(definition, harness), login_of(harness)
    for name in names:
        if name not in os.environ:
            raise CoralError(f"Agents are to be given {name}, which is not set. Export it, and try again.")
    found = {name: os.environ[name] for name in names}
    return {**found, login.secret: login.prepare(found[login.secret])} if login else found


class Quarters:
    def __init__(
        self,
        context: RunContext,
        images: Mapping[str, Image],
        watch: disk.DiskWatch,
        agent_id: str,
        harness: Harness,
        handlers: Mapping[str, Handler],
    ) -> None:
        self.sandbox: Sandbox | None = None
        self.began_over_disk_limit = False
        self._context = context
        self._images = images
        self._watch = watch
        self._agent_id = agent_id
        self._harness = harness
        self._handlers = handlers
        self._folder = context.folder.agents / agent_id
        self._open = contextlib.ExitStack()

    def open(self) -> Sandbox:
        """Starts a sandbox if there is none. One that could not be prepared comes back stopped."""
        if self.sandbox is None:
            self.sandbox = sandbox = self._start()
            try:
                with sandbox.deadline(_PREPARE_SECONDS, "its worktree took too long to prepare"):
                    self._prepare(sandbox)
            except Refused as refusal:
                sandbox.stop(
                    Stop("worktree", f"its worktree could not be prepared: {one_line(str(refusal), 300)}")
                )
            except ConnectionError as error:
                sandbox.explain(error)
        return self.sandbox

    def detach(self) -> None:
        """Closes the sandbox, once the clone has its own copy of what it borrowed from its scope's store."""
        sandbox = self.open()
        with (
            contextlib.suppress(Refused, ConnectionError),
            sandbox.deadline(_PREPARE_SECONDS, "it took too long"),
        ):
            sandbox.channel.ask("detach")
        self.close()

    def close(self) -> None:
        self._open.close()
        self.sandbox = None

    def _start(self) -> Sandbox:
        context, limit = self._context, self._context.limits.disk
        own = {paths.WORKSPACE: self._folder / "work", paths.HOME: self._folder / "home"}
        for folder in own.values():
            make_writable_folder(folder)
        used, shared = disk.usage([self._folder]), self._shared_folders()
        shared_used = disk.usage(list(shared))
        self.began_over_disk_limit = used > limit
        # Full shared folders are nobody's own to clear, so they turn read-only and the run goes on.
        may_share = shared_used <= limit
        public = context.scopes.public(self._agent_id)
        inner = {**dict.fromkeys((context.folder.data, context.folder.packages), False), **shared}
        mounts = [Mount(folder, target, writable=True) for target, folder in own.items()]
        mounts.append(Mount(public.path, paths.PUBLIC))
        mounts += [
            Mount(folder, f"{paths.PUBLIC}/{folder.name}", writable=is_shared and may_share)
            for folder, is_shared in inner.items()
            if is_shared or folder.parent != public.path
        ]
        identity = {"NAME": self._agent_id, "EMAIL": f"{self._agent_id}@coral.invalid"}
        env = {
            f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in identity.items()
        }
        env |= {"CORAL_AGENT_ID": self._agent_id, "CORAL_PUBLIC": paths.PUBLIC}
        command = paths.python_command("supervisor", "agent")
        spec = Spec(
            "agent",
            self._images[self._harness.name],
            command,
            context.limits,
            run_id=context.run_id,
            mounts=mounts,
            scratch=[paths.TEMP, *[paths.PLUGIN_STATE] * bool(self._commands())],
            env=env,
        )
        sandbox = Sandbox(context.engine, spec, self._handlers)
        self._open.callback(sandbox.close)

        self._open.enter_context(
            self._watch.quota([self._folder], used, limit, lambda: sandbox.stop_at_limit("disk"))
        )
        if may_share:
            full = Stop(
                "disk", f"notes/ and skills/ hold more than {format_size(limit)}, and are now read-only"
            )
            self._open.enter_context(
                self._watch.quota(list(shared), shared_used, limit, lambda: sandbox.stop(full))
            )
        return sandbox

    def _commands(self) -> list[str]:
        swarm = self._context.definition.swarm
        return (
            [plugin.command for plugin in swarm.plugins if self._agent_id in plugin.exposed_to]
            if swarm
            else []
        )

    def _shared_folders(self) -> dict[Path, bool]:
        """Its island's notes and skills, and whether it may write them."""
        island = self._context.folder.scope(self._context.state.agent(self._agent_id).island)
        sharing = self._context.definition.sharing
        return {island.notes: sharing.notes, island.skills: sharing.skills}

    def _prepare(self, sandbox: Sandbox) -> None:
        context, harness, agent = self._context, self._harness, self._context.state.agent(self._agent_id)
        gateway, own_key = "gateway" in self._handlers, context.definition.agents.gateway.api_key
        variables = {
            name: own_key or value if value == DUMMY_KEY else value
            for name, value in GATEWAY_VARIABLES.items()
        }
        mounts: dict[str, str] = harness.setup.options.get("mounts", {})
        # A task written for CORAL may tell agents to look for these in their CLI's folder.
        links = {f"{harness.folder}/{name}": f"{paths.PUBLIC}/{name}" for name in _LINKED}
        swarm = bool(context.definition.swarm)
        stream = sandbox.channel.open(
            "prepare",
            head=agent.head,
            branch="main" if swarm else f"coral/{self._agent_id}",
            swarm=swarm,
            commands=self._commands(),
            restored_by=agent.restored_by,
            packages=agent.packages,
            skills_folder=harness.skills_folder,
            links=links if harness.folder and not swarm else {},
            mounted=list(mounts.values()),
            # Sent over the channel, so that they are in no container's recorded configuration.
            env={**(variables if gateway else {}), **granted_secrets(context.definition, harness)},
            gateway=gateway,
            proxy="proxy" in self._handlers,
            approval="approval" in self._handlers,
        )
        with stream:
            sender = files.FileSender(stream.write)
            for source, target in mounts.items():
                for path, _ in files.walk(root := str(context.folder.extra(source))):
                    sender.add_file(target + path.removeprefix(root), path)
            sender.finish()
            stream.receive()
