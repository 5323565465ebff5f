"""docs/limits.md is true, and the real command refuses what is past a limit without the memory to hold it."""

import hashlib
import importlib
import json
import os
import re
import resource
import struct
import zlib

import pytest

from coral.blueprint.definition import Definition, all_keys
from coral.sandbox.builtin.options import Options
from coral.settings import Settings
from tests.lab import CORAL, ROOT, git, write_files
from tests.swarms import definition, snapshot
from tests.unit.test_evidence import attested, own_config  # noqa: F401
from tests.unit.test_store import BLOB, Pack

CAP = 200 * 1024**2
TASK = "task: {name: a, description: b}\n"
UNITS = {"": 1, "KiB": 1024, "MiB": 1024**2, "GiB": 1024**3}


def test_the_pages_numbers_are_those_of_the_constants_and_the_defaults():
    blank, module, checked = Definition(task={"name": "a", "description": "b"}).model_dump(), None, set()
    defaults = {**Options._field_defaults, **Settings.model_construct().model_dump()}
    defaults |= {key: blank[key.split(".")[0]].get(key.split(".")[1]) for key in all_keys() if "." in key}
    for bound, names in re.findall(r"(?m)^\|.*?\|(.*?)\|(.*?)\|", (ROOT / "docs/limits.md").read_text()):
        written = re.findall(r"(\d[\d,]*)(?: (.iB))?", bound)
        stated = {int(digits.replace(",", "")) * UNITS[unit] for digits, unit in written}
        for name in re.findall(r"`([\w.]+)`", names):
            place, _, last = name.rpartition(".")
            if last.isupper():
                module = importlib.import_module(f"coral.{place}") if place else module
            value = getattr(module, last) if last.isupper() else defaults.get(name)
            if isinstance(value, (int, float, tuple)) and value:
                assert {*(value if isinstance(value, tuple) else [value])} <= stated, name
                checked.add(name)
    assert len(checked) > 130 and Settings.model_fields.keys() - checked == {"base_image", "runtime"}


@pytest.fixture
def refusal(lab):
    """The cap holds for Git too, and is below what coral would allow that."""
    lab.command = ["sh", "-c", f'ulimit -d {CAP // 1024}; exec "$@"', "sh", *CORAL]

    def refusal(*arguments):
        before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
        said = lab.coral(*arguments, code=1)
        assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 15
        assert "Traceback" not in said.errors and len(said.errors) < 1000, said.errors
        return said.text + said.errors

    return refusal


def doubling(first, each):
    return first + "".join(each.format(n + 1, n) for n in range(40))


ALIASES = doubling("a0: &a0 [x, x]\n", "a{0}: &a{0} [*a{1}, *a{1}]\n")
REFERENCES = doubling("grader:\n args:\n  a0: xx\n", "  a{0}: ${{grader.args.a{1}}}${{grader.args.a{1}}}\n")
SETTINGS, BINDINGS = "home/.config/coral/settings.toml", "home/.config/coral/agents.yaml"


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("task.yaml", None, "over the limit of 1 MiB"),
        ("task.yaml", TASK + ALIASES, "with its aliases expanded"),
        ("task.yaml", TASK + REFERENCES, "over 4 MiB"),
        ("task.yaml", TASK + "a: [" + "a," * 500_000 + "]", "limit of 100,000 values"),
        ("task.yaml", TASK + "a: " + "[" * 500_000, "nested more than 50"),
        ("task.yaml", TASK + "agents: {assignments: [&a {count: 1000}" + ", *a" * 1000 + "]}", "1000 agents"),
        ("snapshot.json", None, "over the limit of 512 KiB"),
        ("snapshot.json", "[" * 500_000, "nested more than 50"),
        ("suite.yaml", ALIASES, "with its aliases expanded"),
        ("suite.yaml", "tasks: [a, b]\nrepeats: 1000000000", "more than 10,000 runs"),
        (BINDINGS, ALIASES, "with its aliases expanded"),
        (SETTINGS, "a = " + "[" * 500_000, "nested too deep"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_file_past_a_limit_is_refused(lab, refusal, name, text, words):
    write_files(
        lab.folder, {**({"task.yaml": TASK, "eval/grader.py": ""} if "/" in name else {}), name: text or ""}
    )
    if text is None:
        os.truncate(lab.folder / name, 10 * CAP)
    assert words in refusal(*(["bench", name] if name == "suite.yaml" else ["inspect", "."]))


def test_an_override_past_a_limit_is_refused(lab, refusal):
    assert "nested more than 50" in refusal("inspect", snapshot(lab.folder), "sandbox" + ".a" * 5000 + "=1")


def test_a_seed_past_its_limit_is_refused(lab, refusal):
    folder = lab.task(files={"seed/a": "", "seed/b": ""})
    os.truncate(folder / "seed/a", CAP), os.truncate(folder / "seed/b", 1024**3 - CAP + 1)
    assert "The seed is over the limit of 1G" in refusal("validate", folder)


def expanding_pack(copies):
    """Under a kilobyte: a blob of 64 KiB, and a delta that repeats it."""
    pack, size, stated = Pack(), copies * 65536, b""
    base = pack.add(BLOB, bytes(65536))
    while size:
        stated, size = stated + bytes([size & 127 | 128 * (size > 127)]), size >> 7
    pack.add(7, delta := b"\x80\x80\4" + stated + b"\x80" * copies)
    header = pack.objects.pop().removesuffix(zlib.compress(delta))
    body = struct.pack(">4sII", b"PACK", 2, 2) + pack.objects[0] + header + base + zlib.compress(delta)
    return body + hashlib.sha1(body).digest()


def with_bundle(lab, bundle, commit):
    swarm = definition(plugins=[{"id": "p", "command": "p", "commit": commit}])
    return snapshot(lab.folder, swarm, {"p.bundle": bundle}, pluginBundles={"p": "p.bundle"})


def test_a_bundle_that_expands_is_refused_and_one_with_ordinary_deltas_is_not(lab, refusal):
    bundle = b"# v2 git bundle\n\n" + expanding_pack(30_000)
    assert "expands to more than 256M" in refusal("inspect", with_bundle(lab, bundle, "1" * 40))
    write_files(plugin := lab.folder / "plugin", {"runtime.py": "", "bin/p.py": ""}), git(plugin, "init")
    for count in (1000, 1001):
        write_files(plugin, {"prompt.md": json.dumps([*range(count)])})
        git(plugin, "add", "."), git(plugin, "commit", "-m", "m")
    bundle, pin = git(plugin, "bundle", "create", "-", "HEAD"), git(plugin, "rev-parse", "HEAD")
    lab.coral("inspect", with_bundle(lab, bundle, pin.decode().strip()))


def test_an_archive_that_expands_is_refused(refusal, attested):  # noqa: F811
    assert "expands past the limit" in refusal("verify", attested.changed({"ledger.jsonl": bytes(CAP)}))
    changed = attested.changed({"commits.pack": expanding_pack(30_000)}, signed={})
    assert "a file of more than 1G" in refusal("verify", changed)
