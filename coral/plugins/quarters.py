"""A plugin's sandbox: its pinned code, its state, and on Main alone what the operator has granted it."""

from __future__ import annotations

import contextlib
import os

from coral.agents.quarters import make_writable_folder
from coral.agents.refusals import Refusals
from coral.blueprint.swarm import Plugin
from coral.context import Handler, RunContext
from coral.engine import disk
from coral.engine.sandbox import Sandbox
from coral.engine.spec import Image, Mount, Spec
from coral.harnesses.base import GATEWAY
from coral.network.policy import Policy, granted_routes
from coral.sandbox import paths

_START_SECONDS = 60
_OPERATORS_VARIABLES = {
    "scheduler": ("CORAL_SCHEDULER_TICK_MS",),
    "screen": ("CORAL_SCREEN_DISABLED",),
    "composio": ("CORAL_COMPOSIO_EXECUTABLE", "CORAL_COMPOSIO_USER_ID"),
}


def mode_of(context: RunContext, plugin: Plugin) -> str:
    return "mock" if context.state.scope else plugin.mode or "live"


def variables_of(context: RunContext, plugin: Plugin) -> dict[str, str]:
    if context.state.scope:
        return dict(plugin.env)
    grants = context.state.grants()
    secrets = [name for name in plugin.secrets if plugin.grant("secret", name) in grants]
    own = {
        name: os.environ[name]
        for name in (*_OPERATORS_VARIABLES.get(plugin.id, ()), *secrets)
        if name in os.environ
    }
    services = {
        f"{name.upper()}_BASE_URL": GATEWAY
        for name in plugin.services
        if plugin.grant("service", name) in grants
    }
    return {**plugin.env, **own, **services}


def open_sandbox(
    context: RunContext, plugin: Plugin, image: Image, watch: disk.DiskWatch, stack: contextlib.ExitStack
) -> Sandbox:
    """`stack` closes it. One that broke while it was prepared comes back stopped."""
    code, state = context.folder.plugins / plugin.id / "code", context.folder.plugin_state / plugin.id
    code.parent.mkdir(parents=True, exist_ok=True)
    context.store.show_head(code, plugin.commit)
    make_writable_folder(state)
    public = context.folder.public
    mounts = [
        Mount(code, paths.PLUGIN_CODE),
        Mount(state, f"{paths.PLUGIN_STATE}/{plugin.id}", writable=True),
    ]
    # Not the public folder itself, which holds the agents' heads and their Git objects.
    mounts += [
        Mount(folder, f"{paths.PUBLIC}/{folder.name}")
        for folder in (public.notes, public.skills, public.data)
    ]
    spec = Spec(
        "plugin",
        image,
        paths.python_command("supervisor", "plugin"),
        context.default_limits,
        run_id=context.run_id,
        mounts=mounts,
        scratch=[paths.TEMP],
        env={"HOME": paths.TEMP, "CORAL_PUBLIC": paths.PUBLIC, "PYTHONDONTWRITEBYTECODE": "1"},
    )
    handlers = {} if context.state.scope else _ways_out(context, plugin)
    sandbox = Sandbox(context.engine, spec, handlers)
    stack.callback(sandbox.close)
    stack.enter_context(
        watch.quota(
            [state], disk.usage([state]), context.settings.disk, lambda: sandbox.stop_at_limit("disk")
        )
    )
    try:
        with sandbox.deadline(_START_SECONDS, "it took too long to start"):
            sandbox.channel.ask(
                "prepare",
                env=variables_of(context, plugin),
                proxy="proxy" in handlers,
                gateway="gateway" in handlers,
            )
    except ConnectionError as error:
        sandbox.explain(error)
    return sandbox


def _ways_out(context: RunContext, plugin: Plugin) -> dict[str, Handler]:
    grants = context.state.grants()
    handlers: dict[str, Handler] = {}
    if hosts := {
        host: grants[name] for host in plugin.allow_hosts if (name := plugin.grant("host", host)) in grants
    }:
        from coral.network.proxy import Proxy

        policy = Policy(granted_routes(hosts, {f"host:{host}": how for host, how in hosts.items()}))
        handlers["proxy"] = Proxy(policy, Refusals(context, f"plugin/{plugin.id}").record)
    if "composio" in plugin.services and plugin.grant("service", "composio") in grants:
        from coral.gateway.composio import serve_composio

        handlers["gateway"] = serve_composio
    return {op: context.guarded(handler) for op, handler in handlers.items()}
