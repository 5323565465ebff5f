import ast
import sys
import tomllib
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
