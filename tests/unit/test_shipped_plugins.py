import json
import subprocess

import pytest

from tests.lab import ROOT
from tests.plugins import SOURCES, files_in

PINS = [
    pytest.param(file.parent / manifest["pluginBundles"][plugin["id"]], plugin, id=plugin["id"])
    for file in ROOT.glob("snapshots/*/snapshot.json")
    for manifest in [json.loads(file.read_text())]
    for plugin in manifest["definition"]["plugins"]
]


@pytest.mark.parametrize(("bundle", "plugin"), PINS)
def test_a_snapshots_pin_holds_exactly_the_plugins_sources(tmp_path, bundle, plugin):
    subprocess.run(["git", "clone", "-qn", bundle, tmp_path], check=True)
    subprocess.run(["git", "-C", tmp_path, "checkout", "-q", plugin["commit"]], check=True)
    assert files_in(tmp_path) == files_in(SOURCES / plugin["id"]), "Run scripts/bundle-plugins."
