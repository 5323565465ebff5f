"""Writes a swarm as a snapshot: its definition and its agents' files, with no history, state or sessions."""

from __future__ import annotations

import json
import re
import shutil
import tempfile
from pathlib import Path

from coral.errors import CoralError
from coral.ledger.lineage import Lineage
from coral.runs.folder import RunFolder
from coral.sandbox import files
from coral.store.bundles import opened_bundle, write_bundle
from coral.store.repository import EMPTY_TREE, GitStore


def export_snapshot(folder: RunFolder, lineage: Lineage, target: Path, revision: str | None) -> list[str]:
    """Of a Revision as approved, or of the swarm as it is. Returns the links that were left out."""
    target = target.resolve()
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]*", target.name):
        raise CoralError(
            f"{target.name} becomes the snapshot's name, so use lowercase letters, digits and hyphens."
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise CoralError(f"{target} is not empty. Name a new folder.")
    with lineage.state.lock:
        source = lineage.source(lineage.find(revision, "revision")) if revision else lineage.active()
        heads = source.heads if revision else lineage.state.heads()
    if not all(re.fullmatch(r"[\w-][\w.-]*", each) for each in (*heads, *source.pins, *source.pins.values())):
        raise CoralError("The run has a name that no swarm can have. See `coral verify`.")
    if "grader" in source.definition and folder.manifest.exists() and not (folder.private / "eval").is_dir():
        raise CoralError("This archive leaves out the swarm's grader. It needs `attest --include private`.")
    manifest = {
        "formatVersion": 1,
        "name": target.name,
        "description": lineage.state.run().definition["task"]["description"],
        "definition": source.definition,
        "workspaces": {agent_id: f"agents/{agent_id}" for agent_id in heads},
        "pluginBundles": {plugin_id: f"plugins/{plugin_id}.bundle" for plugin_id in source.pins},
        "source": {"revisionId": source.id, "agentHeads": heads},
    }
    store, links = GitStore(folder.public.store), []
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        draft = Path(scratch, target.name)
        for agent_id, head in heads.items():
            (seed := draft / "agents" / agent_id).mkdir(parents=True)
            store.write_files(EMPTY_TREE, head, seed, files.no_link)
            links += [
                f"agents/{agent_id}/{c.path}" for c in store.changes(EMPTY_TREE, head) if c.kind == files.LINK
            ]
        if (
            "grader" in source.definition
            and (private := folder.private / "eval").is_dir()
            and not private.is_symlink()
        ):
            shutil.copytree(private, draft / "eval", symlinks=True)
        for plugin_id, pin in source.pins.items():
            (draft / "plugins").mkdir(exist_ok=True)
            write_bundle(store, pin, bundle := draft / f"plugins/{plugin_id}.bundle")
            with opened_bundle(bundle, pin):
                pass
        (draft / "snapshot.json").write_text(
            json.dumps(manifest, indent=2, ensure_ascii=False) + "\n", "utf-8"
        )
        draft.rename(target)
    return links
