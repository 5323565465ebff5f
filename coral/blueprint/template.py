"""The task that `coral init` writes."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

from coral.bundled import TASK_TEMPLATE
from coral.errors import CoralError


def write_template(folder: Path, name: str | None) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CoralError(f"{folder} is not empty. Name a new folder, so that nothing is overwritten.")
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(TASK_TEMPLATE, folder, ignore=skip, copy_function=shutil.copyfile, dirs_exist_ok=True)
    quoted = json.dumps((name or "").strip() or folder.resolve().name, ensure_ascii=False)
    task = folder / "task.yaml"
    task.write_text(task.read_text("utf-8").replace("name: NAME", f"name: {quoted}", 1), "utf-8", "replace")
