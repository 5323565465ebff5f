import ast
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.lab import ROOT


def test_every_package_that_the_host_imports_is_declared_and_locked():
    imported = set()
    for path in (ROOT / "coral").rglob("*.py"):
        if not path.is_relative_to(ROOT / "coral/bundled"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.split(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module.split(".")[0])
    providers = packages_distributions()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {canonicalize_name(Requirement(line).name) for line in project["dependencies"]}
    outside = imported - sys.stdlib_module_names - {"coral"}
    assert [name for name in outside if declared.isdisjoint(map(canonicalize_name, providers[name]))] == []
    assert declared <= {line.split("==")[0] for line in (ROOT / "requirements.lock").read_text().splitlines()}


def test_a_wheel_holds_the_whole_package_whether_built_from_the_checkout_or_the_sdist(tmp_path):
    def build(source, kind, folder):
        command = [sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", tmp_path / folder]
        subprocess.run(command, cwd=source, check=True, capture_output=True)
        return next((tmp_path / folder).iterdir())

    wanted = {
        os.path.relpath(f"{folder}/{name}", ROOT)
        for folder, _, names in os.walk(ROOT / "coral", followlinks=True)
        for name in names
        if not folder.endswith(("/__pycache__", "/bundled/graders/reusable"))
    }
    subprocess.run(["tar", "-xf", build(ROOT, "sdist", "sdist")], cwd=tmp_path, check=True)
    for source, folder in ((ROOT, "direct"), (next(tmp_path.glob("coral-*")), "rebuilt")):
        with zipfile.ZipFile(build(source, "wheel", folder)) as wheel:
            assert sorted(name for name in wheel.namelist() if ".dist-info/" not in name) == sorted(wanted)
