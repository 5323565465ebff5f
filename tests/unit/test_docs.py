import re

from coral.blueprint.definition import all_keys
from coral.cli import make_app
from coral.settings import Settings
from tests.lab import ROOT


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_every_key_setting_and_command_is_documented():
    builtin = re.sub(r"`(\w+)`", r"`agents.runtime_options.\1`", page("builtin.md"))
    assert [
        key for key in all_keys() if f"`{key}`" not in page("tasks.md") + page("from-coral.md") + builtin
    ] == []
    names = [*Settings.model_fields, *(c.name for c in make_app().registered_commands if not c.hidden)]
    assert [name for name in names if not re.search(rf"`{name}\b", page("commands.md"))] == []


def test_every_test_that_the_security_page_names_exists():
    cells = [row.split("|")[-2] for row in page("security.md").splitlines() if row.startswith("|")]
    named = {name for cell in cells for name in re.findall(r"`(\w+)`", cell)}
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert len(named) > 20 and named <= set(re.findall(r"def test_(\w+)", sources))


def test_every_link_between_pages_leads_somewhere():
    def anchors(path):
        titles = re.findall(r"(?m)^#+ (.+)", path.read_text())
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [
        (source.name, source.parent / (target or source.name), anchor)
        for source in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", source.read_text())
    ]
    broken = [link for link in links if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))]
    assert len(links) > 50 and broken == []
