"""The built-in harness's tools and permissions, in an agent's sandbox."""

import json
import queue

import pytest

from tests.models import Calls, Say, model_server
from tests.servers import web_server
from tests.swarms import LiveSwarm, definition, member

SECRET = 'dummy"secret'
PAGE = "<style>p {}</style><h1>Café</h1><script>no()</script><p>One &amp; two".encode("latin-1")
FOUND = {"results": [{"title": "Reefs", "url": "https://reefs.example/", "content": "All about them."}]}


def site(request):
    return {
        "/page": (200, {"Content-Type": "text/html; charset=latin-1"}, PAGE),
        "/moved": (302, {"Location": "/page"}, b""),
        "/inward": (302, {"Location": "http://127.0.0.1:3129/v1/models"}, b""),
        "/large": (200, {}, bytes(2000)),
        "/search?q=coral+%26+co&format=json": (200, {}, json.dumps(FOUND).encode()),
        "/adapter": (200, {}, b'{"content": "Said over HTTP"}'),
    }.get(request.path, (404, {}, b"Not here"))


class Bench:
    def __init__(self, lab):
        self.lab, self._calls = lab, queue.SimpleQueue()

    def answer(self, seen):
        last = seen.history[-1]
        if "<coral-turn" in last["content"]:
            return Calls("", calls=self._calls.get())
        if last["content"] == "WRITE":
            return Calls("", calls=[("write_file", {"path": "/tmp/by-helper", "content": "x"})])
        return Say(f"Heard {last['content']}")

    def __call__(self, agent, *calls):
        """Each call's result. That of a failed one starts with `!`."""
        self._calls.put(calls)
        self.swarm.api.send([agent], "Go")
        self.swarm.settle()
        steps = self.swarm.api.trajectory(agent, self.swarm.turns(agent)[-1]["turnId"])
        return ["!" * step.get("failed", 0) + step["text"] for step in steps if step["kind"] == "result"]


@pytest.fixture(scope="module")
def use(module_lab):
    bench = Bench(module_lab)
    with model_server(bench.answer) as models, web_server(site) as web:
        host = f"127.0.0.1:{web.port}"
        bench.url = url = f"http://{host}"
        online = {"allow_network": True, "web_search_backend": url, "max_download_bytes": 1000}
        options = {
            "free": {**online, "command_timeout": 2, "max_output_bytes": 1000, "secrets": ["TOKEN"]},
            "bound": {
                "allow_shell": False,
                "cwd": "src",
                "readable_paths": ["src", "/tmp"],
                "writable_paths": ["src/out", "/tmp"],
                "default_test_command": "echo usual",
                "subagent_allow_writes": True,
            },
            "plain": {
                **online,
                "allow_shell_string": False,
                "allowed_hosts": ["*.example"],
                "allowed_tools": ["shell", "web_get"],
                "instructions": "Be brief.",
                "extra_instructions": "And right.",
                "transcript": "/home/coral/said",
                "timeout": 2,
            },
            "posted": {"adapter": "http", "adapter_url": f"{url}/adapter"},
            "played": {
                "mock_replies": [{"tool_calls": [{"name": "git_log", "arguments": {}}]}, "One", "Two"]
            },
        }
        agents = [member(id, harness="builtin", model="local", options=each) for id, each in options.items()]
        swarm = definition(agents, [], [], sandbox={"allow_hosts": [host], "secrets": ["TOKEN"]})
        grants = ("--no-view", "--grant", f"host:{host}", "--grant", "secret:TOKEN")
        files = {"agents/bound/src/a.txt": "a\n"}
        bench.swarm = LiveSwarm(module_lab, swarm, files, *grants, env={**models.env, "TOKEN": SECRET})
        bench.seen = models.seen
        yield bench


def sh(line):
    return "shell", {"command": line}


def test_file_tools(use):
    wrote, read, made, info, listed, found, none, missing, own, _, long = use(
        "free",
        ("write_file", {"path": "-d/é.txt", "content": "one\r\n-two\nthree\n"}),
        ("read_file", {"path": "-d/é.txt", "offset": 0, "limit": 2}),
        ("make_directory", {"path": "x/y"}),
        ("file_info", {"path": "x/y"}),
        ("list_files", {"glob": "*.txt"}),
        ("search", {"pattern": "-tw.", "path": "-d"}),
        ("search", {"pattern": "absent"}),
        ("read_file", {"path": "x"}),
        ("write_file", {"path": ".git/config", "content": ""}),
        sh("seq 1000 > long"),
        ("read_file", {"path": "long", "offset": 100}),
    )
    assert (wrote, read, made) == ("Wrote 16 bytes.", "one\r\n-two\n", "Done.")
    assert json.loads(info)["type"] == "directory"
    assert (listed, found, none) == ("./-d/é.txt\n", "-d/é.txt:2:-two\n", "Nothing was found.")
    assert (missing, own) == ("!There is no file x.", "!.git/config is Git's own.")
    assert long.startswith("101\n") and long.endswith("350\n[There is more. Go on with offset 350.]")


def test_a_patch_renames_and_holds_binaries_and_one_that_fails_halfway_changes_nothing(use):
    make = "git mv AGENTS.md B.md; printf '\\0\\377' > bin; git add bin"
    make += "; git diff --cached --binary; git reset -q --hard"
    (patch,) = use("free", sh(make))
    broken = patch + "--- a/context.py\n+++ b/context.py\n@@ -1,2 +1,2 @@\n nowhere\n-old\n+new"
    failed, status, applied, after = use(
        "free",
        ("apply_patch", {"patch": broken}),
        sh("git status --porcelain"),
        ("apply_patch", {"patch": patch}),
        sh("cat B.md; od -An -tx1 bin; test ! -e AGENTS.md"),
    )
    assert failed.startswith("!") and "context.py" in failed and status == "(no output)"
    assert "rename" in applied and after == "You are free. 00 ff\n"


def test_git_tools(use):
    _, status, diff, log, shown, option = use(
        "free",
        sh("echo a > f; git add f; git commit -qm Made; echo b > f"),
        ("git_status", {}),
        ("git_diff", {"path": "f"}),
        ("git_log", {"limit": 1}),
        ("git_show", {"revision": "HEAD:f"}),
        ("git_diff", {"revision": "--output=/tmp/x"}),
    )
    assert status.endswith(" M f\n") and diff.endswith("-a\n+b\n") and log.endswith(": Made\n")
    assert (log.count("\n"), shown, option) == (1, "a\n", "!A revision cannot start with a dash.")


def test_programs_are_bounded_and_secrets_masked(use):
    failed, flood, late, left, absent, secret, none, _, tested, own = use(
        "free",
        sh("echo out; echo err >&2; cat; exit 3"),
        sh("seq 1000000"),
        sh("sleep 77 & echo begun; wait"),
        sh("sleep 78 & grep -las '7[7]' /proc/[0-9]*/cmdline | xargs -r grep -la '^sleep' | wc -l"),
        sh("nothing-like-it"),
        sh("echo $TOKEN"),
        ("run_tests", {}),
        sh("touch Makefile; mkdir -p /tmp/t"),
        ("run_tests", {}),
        ("run_tests", {"command": "echo", "args": ["mine"]}),
    )
    assert failed == "!out\nerr\n\n[Exit code 3]"
    assert flood.startswith("1\n2\n") and flood.endswith("1000000\n") and "6,887,896 bytes left out" in flood
    assert (late, left, secret) == ("!begun\n\n[Killed after 2 s]", "0\n", "[secret]\n")
    assert "No such file" in absent and "No tests" in none and "make" in tested and own == "mine\n"


def test_a_lone_test_file_at_the_root_is_run_with_pytest(use):
    _, tested, _ = use("free", sh("rm -f Makefile; touch test_a.py"), ("run_tests", {}), sh("rm test_a.py"))
    assert "pytest" in tested or "no tests ran" in tested


def test_a_secret_across_a_cut_is_masked_too(use):
    (cut,) = use("free", sh("printf '%490s%s%3000s%s%490s' '' $TOKEN '' $TOKEN ''"))
    assert cut.split() == ["[3,004", "bytes", "left", "out]"]


def test_web_tools_go_through_the_proxy(use):
    page, found, saved, large, outside, left, gone, inward, local = use(
        "free",
        ("web_get", {"url": f"{use.url}/moved"}),
        ("web_search", {"query": "coral & co"}),
        ("download", {"url": f"{use.url}/page", "path": "got/page"}),
        ("download", {"url": f"{use.url}/large", "path": "got/large"}),
        ("download", {"url": f"{use.url}/page", "path": "/tmp/page"}),
        sh("ls got"),
        ("web_get", {"url": f"{use.url}/gone"}),
        ("web_get", {"url": f"{use.url}/inward"}),
        ("web_get", {"url": "/v1/models"}),
    )
    assert (page, found) == ("Café\nOne & two", "Reefs\nhttps://reefs.example/\nAll about them.")
    assert (saved, left, gone) == (f"Saved {len(PAGE)} bytes.", "page\n", "!404 Not here")
    assert "max_download_bytes" in large and "stay under" in outside
    assert inward.startswith("!403") and "Only http" in local


def test_subagents_only_read_unless_they_may_write(use):
    (said,) = use("free", ("subagents", {"tasks": ["A riddle", "WRITE"]}))
    assert said == "Task 1: Heard A riddle\n\nTask 2: Heard write_file is not among the allowed tools."
    assert use("bound", ("subagents", {"tasks": ["WRITE"]})) == ["Task 1: Heard Wrote 1 bytes."]


def test_paths_the_shell_and_the_network_can_be_withheld(use):
    moving = "diff --git a/AGENTS.md b/src/out/x\nsimilarity index 100%\n"
    moving += "rename from AGENTS.md\nrename to src/out/x"
    link = "diff --git a/src/out/up b/src/out/up\nnew file mode 120000\n--- /dev/null\n+++ b/src/out/up\n"
    link += "@@ -0,0 +1 @@\n+../..\n\\ No newline at end of file\n"
    read, wrote, linked, usual, *refused = use(
        "bound",
        ("read_file", {"path": "a.txt"}),
        ("write_file", {"path": "out/b", "content": ""}),
        ("apply_patch", {"patch": link}),
        ("run_tests", {}),
        ("read_file", {"path": "../AGENTS.md"}),
        ("read_file", {"path": "out/up/AGENTS.md"}),
        ("git_show", {}),
        ("write_file", {"path": "outer", "content": ""}),
        ("apply_patch", {"patch": moving}),
        sh("true"),
        ("run_tests", {"command": "true"}),
        ("web_get", {"url": use.url}),
    )
    assert (read, wrote, usual) == ("a\n", "Wrote 0 bytes.", "usual\n") and "120000" in linked
    needed = [*["readable_paths"] * 3, *["writable_paths"] * 2, *["allow_shell"] * 2, "allow_network"]
    assert [why for why, text in zip(needed, refused, strict=True) if text[0] != "!" or why not in text] == []


def test_tools_hosts_lines_of_bash_and_time_can_be_withheld(use):
    line, host, tool = use("plain", sh("echo hi"), ("web_get", {"url": use.url}), ("git_status", {}))
    assert "allow_shell_string" in line and "allowed_hosts" in host and "allowed tools" in tool
    assert [each["function"]["name"] for each in use.seen[-1].body["tools"]] == ["shell", "web_get"]
    assert use.seen[-1].history[0]["content"] == "Be brief.\n\nAnd right."
    assert "allowed_hosts" in (use.swarm.home("plain") / "said").read_text()
    assert use("plain", ("shell", {"command": "sleep", "args": ["99"]})) == []
    assert "timeout of 2" in use.swarm.turns("plain")[-1]["failure"]


def test_the_http_and_scripted_adapters(use):
    for agent in ("posted", "played", "played"):
        use.swarm.api.send([agent], "Go")
    use.swarm.settle()

    def said(agent):
        return [step["text"] for step in use.swarm.api.trajectory(agent) if step["kind"] in ("text", "tool")]

    assert (said("posted"), said("played")) == (["Said over HTTP"], ["git_log {}", "One", "Two"])
