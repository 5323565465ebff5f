"""Where on the host a blueprint's files really are, with every link resolved."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from coral.blueprint.loader import Blueprint
from coral.blueprint.presets import PRESETS
from coral.blueprint.team import extras_of
from coral.runs.folder import is_run_folder


@dataclass(frozen=True)
class Places:
    folder: Path
    file: Path
    repo: Path | None
    seed: Path | None
    eval: Path | None
    grader_source: list[Path]
    private: dict[str, Path]
    holdout: dict[str, Path]
    data: dict[str, Path]
    """All three by the name under which a sandbox finds them."""
    skills: dict[str, Path]
    extras: dict[str, Path]
    """Role files and the sources of `mounts`, by their paths as written."""
    preset: Path | None
    results: Path
    run_dir: Path | None

    @classmethod
    def of(cls, blueprint: Blueprint) -> Places:
        folder, workspace = blueprint.folder, blueprint.definition.workspace
        # The format makes repo_path relative to the current folder, but authors often mean the task's.
        repos = [_real(base, workspace.repo_path) for base in (Path.cwd(), folder) if workspace.repo_path]
        preset = blueprint.definition.preset
        places = cls(
            folder=folder,
            file=blueprint.file.resolve(),
            repo=next((path for path in repos if path.is_dir()), None),
            seed=_real(folder, "seed") if (folder / "seed").is_dir() else None,
            eval=_real(folder, "eval") if (folder / "eval").is_dir() else None,
            grader_source=_grader_source(blueprint),
            private=_by_name(blueprint, "grader.private", blueprint.definition.grader.private),
            holdout=_by_name(
                blueprint, "grader.holdout.private", blueprint.definition.grader.holdout.private
            ),
            data=_by_name(blueprint, "workspace.data", workspace.data),
            skills=_by_name(blueprint, "agents.skills", blueprint.definition.agents.skills),
            extras={source: _real(folder, source) for _, source in extras_of(blueprint.definition.agents)},
            preset=_real(folder, preset) if preset and preset.lower() not in PRESETS else None,
            results=_real(Path.cwd(), workspace.results_dir),
            run_dir=_real(Path.cwd(), workspace.run_dir) if workspace.run_dir else None,
        )
        places._check(blueprint)
        return places

    def without_results(self) -> Places:
        """For work that keeps no run where the blueprint says, and so needs no grant for that."""
        return replace(self, run_dir=None, results=self.folder)

    def for_grading(self) -> Places:
        return replace(self.without_results(), repo=None, seed=None, skills={})

    def withheld(self, root: Path, also: Iterable[Path] = ()) -> Callable[[Path], bool]:
        """A test for what must stay behind when the folder `root` is copied for agents."""
        secrets = {
            self.file,
            self.folder / "task.yaml",
            self.eval,
            self.run_dir,
            self.results,
            self.preset,
            *also,
        }
        # With the task's folder here, a task inside a larger repository is left out whole.
        secrets |= {self.folder, *self.grader_source, *self.private.values(), *self.holdout.values()}

        @functools.cache
        def is_withheld_folder(folder: Path) -> bool:
            return folder != root and (is_withheld(folder) or is_run_folder(folder))

        def is_withheld(path: Path) -> bool:
            return path != root and (path in secrets or is_withheld_folder(path.parent))

        return is_withheld

    def _check(self, blueprint: Blueprint) -> None:
        grader = blueprint.definition.grader
        if not grader.entrypoint and not (self.eval and (self.eval / "grader.py").is_file()):
            problem = f"there is no grader. Write {self.folder}/eval/grader.py, or set grader.entrypoint."
            raise blueprint.fault(("grader",), problem)
        if self.eval and self.private.get("eval", self.eval) != self.eval:
            raise blueprint.fault(("grader", "private"), "the name eval is taken by the task's eval/ folder.")
        if blueprint.definition.workspace.repo_path and not self.repo and not self.seed:
            problem = (
                "workspace.repo_path is not a folder, and there is no seed/. Fix the path, or remove it."
            )
            raise blueprint.fault(("workspace", "repo_path"), problem)
        for index, skill in enumerate(self.skills.values()):
            if not (skill / "SKILL.md").is_file():
                raise blueprint.fault(("agents", "skills", index), f"{skill} is no folder with a SKILL.md.")
        for key, source in extras_of(blueprint.definition.agents):
            if not (
                self.extras[source].is_file() or (self.extras[source].is_dir() and key[-1] != "role_file")
            ):
                raise blueprint.fault(key, f"there is no file {source}. Its path starts from {self.folder}.")
        for path in self.holdout.values():
            if any(each.is_relative_to(path) for each in filter(None, (self.eval, *self.private.values()))):
                raise blueprint.fault(
                    ("grader", "holdout"), f"{path} is held out, but every grading gets it."
                )
        private = [*self.private.values(), *self.holdout.values()]
        given = (self.repo, self.seed, *self.data.values(), *self.skills.values(), *self.extras.values())
        for shared in filter(None, given):
            for secret in filter(None, (self.file, self.eval, *self.grader_source, *private)):
                if shared.is_relative_to(secret):
                    problem = f"agents would be given {shared}, but {secret} is private. Move one of them."
                    raise blueprint.fault(("grader", "private"), problem)


def _real(base: Path, path: str) -> Path:
    return Path(os.path.realpath(base / os.path.expanduser(path)))


def _by_name(blueprint: Blueprint, key: str, entries: list[str]) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for index, entry in enumerate(entries):
        path = _real(blueprint.folder, entry)
        name = Path(os.path.normpath(blueprint.folder / entry)).name
        if not (path.is_file() or path.is_dir()):
            problem = f"there is no file or folder {entry}. Paths in {key} start from {blueprint.folder}."
            raise blueprint.fault((*key.split("."), index), problem)
        if found.setdefault(name, path) != path:
            problem = f"two paths in {key} end in {name}, and each is known by its last name. Rename one."
            raise blueprint.fault((*key.split("."), index), problem)
    return found


def _grader_source(blueprint: Blueprint) -> list[Path]:
    """Where the grader's code may lie in the task's folder: by convention, by its module, or as installed."""
    grader, folder = blueprint.definition.grader, blueprint.folder
    if not grader.entrypoint and not grader.setup:
        return []
    module = re.split("[.:]", grader.entrypoint)[0]
    named = [_real(folder, word) for line in grader.setup for word in re.findall(r"[^\s\"'=;&|\[\]]+", line)]
    packages = [
        path for path in named if any(os.path.isfile(path / n) for n in ("pyproject.toml", "setup.py"))
    ]
    by_module = [module, f"{module}.py", f"src/{module}"] if module not in ("", "coral") else []
    candidates = [*(_real(folder, name) for name in ("grader", *by_module)), *packages]
    return [path for path in candidates if os.path.exists(path) and path not in (folder, folder / "seed")]
