"""Snapshots with plugins: those of plugins/, and ones made on the spot."""

import os
import re
import subprocess
import tempfile
from pathlib import Path

from tests.lab import eventually, write_files
from tests.swarms import LiveSwarm, definition, snapshot

SOURCES = Path(__file__).parent.parent / "plugins"
IDLE = {"runtime.py": "def start(context):\n    return {}\n", "prompt.md": "Use it well."}


def files_in(folder):
    found = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in found.items() if not re.search(r"(^|/)\.|\.pyc$", name)}


def bundle(files):
    """Its one commit, and its bytes."""
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), files)
        script = "git init -qb main; git add -A; git -c user.name=t -c user.email=t@t commit -qm First"
        script += "; git bundle create -q .git/made main; git rev-parse HEAD"
        commit = subprocess.check_output(["sh", "-ec", script], cwd=folder, env={"PATH": os.environ["PATH"]})
        return commit.decode().strip(), Path(folder, ".git/made").read_bytes()


def plugin(id, files=None, to="a", ingress="a", **entry):
    """With no files, the one of that name in plugins/."""
    commit, made = bundle(files or files_in(SOURCES / id))
    entry = {"id": id, "command": id, "commit": commit, "exposedTo": list(to), "mode": "live", **entry}
    return entry, made, [{"plugin": id, "ingressTo": agent} for agent in ingress]


def snapshot_with(parent, *plugins, files=None, **swarm):
    edges = [edge for *_, edges in plugins for edge in edges]
    return snapshot(
        parent,
        definition(plugins=[entry for entry, *_ in plugins], pluginIngress=edges, **swarm),
        {**{f"{entry['id']}.bundle": made for entry, made, _ in plugins}, **(files or {})},
        pluginBundles={entry["id"]: f"{entry['id']}.bundle" for entry, *_ in plugins},
    )


def deploy(lab, *plugins, arguments=(), env=None, **swarm):
    """Returns once every runtime is going."""
    folder = snapshot_with(lab.folder, *plugins, **swarm)
    live = LiveSwarm(lab, None, None, *arguments, env=env, folder=folder)
    eventually(lambda: all(each["state"] == "running" for each in live.api.plugins()), 300)
    return live


def sent_by(live, id):
    return [event for event in live.events("communication.sent") if event["actor"] == f"plugin/{id}"]
