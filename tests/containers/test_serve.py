"""Served harnesses: the REST API, and the same calls in Python."""

import json
import os
import queue
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from coral import api
from coral.blueprint.served import Terms
from coral.sandbox.builtin.tools import CATALOGUE
from coral.settings import Settings
from tests.lab import ROOT, containers, eventually, git, write_files
from tests.models import Calls, Say, model_server
from tests.rest import Server, reply
from tests.servers import web_server

PAGE = "http://localhost:5173"
SHELL = {"allow_shell": True, "allow_shell_string": True}


@pytest.fixture(scope="module")
def project(module_lab):
    folder = module_lab.folder / "code/my project"
    write_files(folder, {"a.txt": "one\n", "old.txt": "old\n" * 20, ".gitignore": "ignored\n"})
    git(folder, "init"), git(folder, "add", "."), git(folder, "commit", "-m", "First")
    write_files(folder, {"new.txt": "uncommitted\n", "ignored": "x", ".env": "KEY=1"})
    write_files(
        module_lab.folder, {"outside/key": "key", "code/a-run/coral.lock": "", "code/a-run/private/k": "k"}
    )
    (folder.parent / "link").symlink_to(module_lab.folder / "outside")
    return folder


@pytest.fixture(scope="module")
def rest(module_lab, project):
    return Server(module_lab, "--root", project.parent, "--origin", PAGE + "/")


def folder_of(lab, harness):
    return lab.folder / "results" / harness[1:]


def sandboxes(lab, harness):
    with api.open_run(folder_of(lab, harness)) as run:
        return containers(f"coral.run={run.status()['id']}")


def test_a_harness_from_creation_to_closing(module_lab, rest, project):
    assert rest("/health")["ok"]
    assert {tool["name"]: tool["read_only"] for tool in rest("/tools")["tools"]} == {
        name: tool.only_reads for name, tool in CATALOGUE.items()
    }
    script = [reply("read_file", "c1", path="new.txt"), reply("shell", command="ls"), "Seen.", "Again."]
    one = rest.create(root=str(project), mock_replies=script)
    id = one.rpartition("/")[2]
    assert rest(f"{one}/run", {"task": "Look", "context": {"é": 1}}) == {
        "ok": True,
        "id": id,
        "answer": "Seen.",
    }
    status, listing = rest(one), rest("/harnesses")
    summary = listing["harnesses"][listing["ids"].index(id)]
    assert summary.items() <= status.items() and summary.pop("created_at")
    assert summary == {
        "id": id,
        "root": str(project),
        "current_task": None,
        "iteration": 3,
        "running": False,
        "cancelled": False,
        "closed": False,
        "last_answer": "Seen.",
        "last_error": None,
        "message_count": 6,
        "tool_call_count": 2,
    }
    assert [(each["tool"], each["ok"], each["result"]) for each in status["tool_activity"]] == [
        ("read_file", True, "uncommitted\n"),
        ("shell", False, "shell needs the option allow_shell."),
    ]
    messages = rest(f"{one}/messages")["messages"]
    assert messages == status["messages"] and messages[0] == {
        "role": "user",
        "content": 'Look\n\nContext:\n{"é": 1}',
    }
    assert rest(f"{one}/tools/list_files", {})["result"].split() == [
        "./.gitignore",
        "./a.txt",
        "./new.txt",
        "./old.txt",
    ]
    assert "outside readable_paths" in rest(f"{one}/tools/read_file", {"path": "/etc/passwd"})["error"]

    assert rest(f"{one}/run", {"task": "More", "async": True}) == {
        "ok": True,
        "id": id,
        "started": True,
        "async": True,
    }
    status = rest.settled(one)
    assert [status[key] for key in ("last_answer", "iteration", "message_count", "tool_call_count")] == [
        "Again.",
        1,
        8,
        4,
    ]
    assert "Again." in module_lab.coral("status", "--run", id).text
    assert b"Again." in rest.request("GET", "/runs").data

    rest(f"{one}/reset", {})
    assert not any(rest(one)[key] for key in ("messages", "tool_activity", "last_answer", "tool_call_count"))
    assert rest(f"{one}/run", {"task": "Look"})["answer"] == "Seen."
    assert len(sandboxes(module_lab, one)) == 1
    rest(one, method="DELETE")
    assert not sandboxes(module_lab, one) and id not in rest("/harnesses")["ids"]
    rest(one, status=404)
    module_lab.coral("verify", "--run", id)
    assert "coral serve" in module_lab.refusal("resume", "--run", id)


def test_what_is_not_there_is_a_404_and_a_bad_request_a_400(rest):
    one, none = rest.create(), "/harnesses/none"
    for path in ("", "/messages", "/diff"):
        rest(none + path, status=404)
    for path in ("run", "cancel", "reset", "tools/git_log", "approvals/c", "branch"):
        rest(f"{none}/{path}", {}, 404)
    rest(none, status=404, method="DELETE")
    rest(f"{one}/tools/__init__", {}, 404)
    rest(f"{one}/approvals/c1", {"allow": True}, 404)
    for body in (
        b"{",
        b"[]",
        {},
        {"task": " "},
        {"task": 1},
        {"task": "x", "asink": True},
        b'{"task": "\\ud800"}',
    ):
        rest(f"{one}/run", body, 400)
    for body, why in (
        ({}, "full name"),
        ({"approval": "os.system"}, "callback"),
        ({"command": ["sh"]}, "no option command"),
        ({"mounts": {"/etc": "etc"}}, "no option mounts"),
        ({"adapter": "mock", "max_steps": 0}, "The request: max_steps is 0"),
        ({"adapter": "mock", "root": "absent"}, "no folder"),
        ({"adapter": "mock", "root": ""}, "a folder's path"),
    ):
        assert why in rest("/harnesses", body, 400)["error"]
    assert rest(f"{one}/cancel", b"")["cancelled"] is False


def test_a_task_with_no_answer_is_an_error(rest):
    one = rest.create(mock_replies=[reply("git_log")] * 3, max_steps=2)
    assert (
        rest(f"{one}/run", {"task": "Go"}, 500)["error"]
        == rest(one)["last_error"]
        == "It stopped after 2 steps."
    )


def test_a_cancel_ends_a_long_command_and_a_busy_harness_is_a_409(module_lab, rest):
    one = rest.create(mock_replies=[reply("shell", command="echo 1 > began; sleep 600"), "Done."], **SHELL)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(rest, f"{one}/run", {"task": "Sleep"}, 500)
        eventually((folder_of(module_lab, one) / "agents/agent-1/work/began").exists)
        assert [rest(one)[key] for key in ("running", "current_task", "tool_call_count")] == [
            True,
            "Sleep",
            1,
        ]
        for path, body in (("run", {"task": "Too"}), ("reset", {}), ("tools/git_log", {})):
            rest(f"{one}/{path}", body, 409)
        assert rest(f"{one}/cancel", {})["cancelled"] and "cancelled" in waiting.result()["error"]
    assert [rest(one)[key] for key in ("running", "cancelled")] == [False, True]
    assert b"+++ b/began" in rest.request("GET", f"{one}/diff").data
    assert "sleep" not in rest(f"{one}/tools/shell", {"command": "ps -e"})["result"]
    assert rest(f"{one}/run", {"task": "Now"})["answer"] == "Done." and not rest(one)["cancelled"]
    for _ in range(5):  # Before, as and after its turn begins.
        rest(f"{one}/run", {"task": "Quick", "async": True})
        rest(f"{one}/cancel", {})
        assert rest(f"{one}/tools/shell", {"command": "echo well"})["result"] == "well\n"


def test_changes_come_back_as_a_diff_or_a_branch_and_the_root_is_untouched(module_lab, rest, project):
    one = rest.create(root="my project", writable_paths=[str(project)], **SHELL)
    rest(f"{one}/tools/write_file", {"path": "a.txt", "content": "two\n"})
    assert "+two" in rest(f"{one}/tools/git_diff", {})["result"]
    line = r"git mv old.txt é.txt; git commit -qm Mine; printf '\0\377' > bin; printf 'caf\351\n' > latin"
    assert rest(f"{one}/tools/shell", {"command": line})["ok"]
    assert (project / "a.txt").read_text() == "one\n"
    made = rest(f"{one}/branch", {"name": "mine"})
    for way in ("diff", "branch"):
        git(module_lab.folder, "clone", project, copy := module_lab.folder / way)
        if way == "diff":
            git(copy, "apply", input=rest.request("GET", f"{one}/diff").data)
        else:
            git(copy, "fetch", made["repository"], made["branch"])
            git(copy, "cherry-pick", f"{made['base']}..FETCH_HEAD")
        assert {path.name: path.read_bytes() for path in copy.glob("[!.]*")} == {
            "a.txt": b"two\n",
            "é.txt": b"old\n" * 20,
            "bin": b"\0\xff",
            "latin": b"caf\xe9\n",
        }
    rest(f"{one}/branch", {"name": "--bad name"}, 400)


def changed(rest, harness):
    return [
        line.split()[-1][2:] for line in rest.diff(harness).splitlines() if line.startswith(b"diff --git")
    ]


def test_gitattributes_convert_nothing_in_the_copy(rest, project):
    root, attributes = project.parent / "windows", "*.bat text eol=crlf\n*.c ident\n"
    write_files(root, {".gitattributes": attributes, "a.bat": b"a\r\n", "lf.bat": "a\n", "i.c": "$Id: 1 $\n"})
    git(root, "init"), git(root, "add", "."), git(root, "commit", "-m", "First")
    one = rest.create(root="windows", **SHELL)
    assert rest(f"{one}/tools/git_diff", {})["result"] == "(no output)" and not rest.diff(one)
    rest(f"{one}/tools/shell", {"command": r"printf 'b\r\n' >> a.bat; rm -rf .git"})
    assert changed(rest, one) == [b"a.bat"]
    git(root, "apply", input=rest.diff(one))
    assert (root / "a.bat").read_bytes() == b"a\r\nb\r\n"
    git(root, "checkout", "a.bat")
    made = rest(f"{one}/branch", {"name": "mine"})
    git(root, "fetch", made["repository"], "mine")
    git(root, "cherry-pick", "-Xrenormalize", f"{made['base']}..FETCH_HEAD")
    assert (root / "a.bat").read_bytes() == b"a\r\nb\r\n"


def test_the_diff_has_new_repositories_and_drops_what_is_ignored_later(rest):
    one = rest.create(root="my project", **SHELL)
    line = "for d in x y x/z; do git init -q $d; echo $d > $d/f; done"
    assert rest(f"{one}/tools/shell", {"command": line})["ok"]
    assert changed(rest, one) == [b"x/f", b"x/z/f", b"y/f"]
    rest(f"{one}/tools/write_file", {"path": ".gitignore", "content": "x\na.txt\n"})
    assert changed(rest, one) == [b".gitignore", b"y/f"]


def test_the_changes_of_a_task_whose_container_was_killed_are_in_the_diff(module_lab, rest):
    one = rest.create(mock_replies=[reply("shell", command="echo 1 > began; sleep 600"), "Done."], **SHELL)
    rest(f"{one}/run", {"task": "Sleep", "async": True})
    eventually((folder_of(module_lab, one) / "agents/agent-1/work/began").exists)
    subprocess.run(["docker", "kill", sandboxes(module_lab, one)[0]["Id"]], check=True)
    assert "sandbox was stopped" in rest.settled(one)["last_error"] and changed(rest, one) == [b"began"]
    assert rest(f"{one}/run", {"task": "Again"})["answer"] == "Done."
    module_lab.coral("verify", "--run", folder_of(module_lab, one))


def test_unchanged_files_are_not_stored_again(module_lab, rest):
    one = rest.create(root="my project", **SHELL)
    rest(f"{one}/tools/shell", {"command": "sleep 1.1"})  # Git distrusts the times of the last second.
    objects = folder_of(module_lab, one).glob("agents/*/work/.git/objects/??/*")
    assert len(list(objects)) <= 1


def test_a_transcript_gets_its_folder(rest):
    one = rest.create(transcript="logs/all.jsonl", mock_replies=["Said."])
    assert rest(f"{one}/run", {"task": "Go"})["answer"] == "Said." and b"Said." in rest.diff(one)


def test_a_link_does_not_move_a_writable_folder(rest):
    one = rest.create(writable_paths=["src"])
    link = "diff --git a/src b/src\nnew file mode 120000\n--- /dev/null\n+++ b/src\n@@ -0,0 +1 @@\n+.\n"
    assert rest(f"{one}/tools/apply_patch", {"patch": link + "\\ No newline at end of file\n"})["ok"]
    for path in ("a", "src/a"):
        assert "outside writable" in rest(f"{one}/tools/write_file", {"path": path, "content": ""})["error"]


def test_no_option_leads_round_the_operators_terms(scrubbed):
    def terms(*words):
        hosts = "sandbox.allow_hosts=[a.invalid, b.invalid]"
        return Terms([hosts, *(f"agents.runtime_options.{word}" for word in words)], Settings())

    def posting_to(host):
        return {"adapter": "http", "adapter_url": f"http://{host}/"}

    for word, asked in (
        ("allow_shell=false", {"adapter": "mock", "default_test_command": "sh -c id"}),
        ("writable_paths=[src]", {"adapter": "mock", "transcript": "setup.py"}),
        ("allow_network=false", posting_to("b.invalid")),
        ("allowed_hosts=[a.invalid]", posting_to("b.invalid")),
    ):
        terms().definition_for(asked, None)
        with pytest.raises(api.NotGranted, match="rules out"):
            terms(word).definition_for(asked, None)
    terms("allow_shell=false", "default_test_command=make").definition_for({"adapter": "mock"}, None)
    for host, why in (("c.invalid", "not granted"), ("[", "not a URL")):
        with pytest.raises(api.CoralError, match=why):
            terms().definition_for(posting_to(host), None)


def test_a_root_must_lie_under_a_named_folder(module_lab, rest, project):
    for root in (module_lab.folder, "../outside", "link", "/", "a-run/private"):
        rest("/harnesses", {"adapter": "mock", "root": str(root)}, 403)
    listed = rest(
        rest.create(root=".", **SHELL) + "/tools/shell", {"command": "find . -name 'k*'; cat link/key"}
    )
    assert listed["error"].startswith("cat: link/key: No such file")


def test_a_request_cannot_widen_what_the_operator_granted(lab):
    terms = {
        "allow_shell_string": False,
        "max_steps": 5,
        "approval_mode": "interactive",
        "writable_paths": ["src"],
        "allowed_tools": ["shell", "web_get"],
    }
    with web_server(lambda _: (200, {}, b"Reached")) as web:
        words = [f"agents.runtime_options.{name}={json.dumps(value)}" for name, value in terms.items()]
        words += [f"sandbox.allow_hosts=[127.0.0.1:{web.port}]", "sandbox.secrets=[TOKEN]"]
        words.append("sandbox.packages.pip=[]")  # Or each new port would need a new image.
        rest = Server(lab, "-m", "local", *words, env={"TOKEN": 'dummy"token', "CORAL_MAX_HARNESSES": "2"})
        for wider in (
            *({"allow_shell_string": True}, {"max_steps": 6}, {"approval_mode": "none"}, {"model": "other"}),
            *({"writable_paths": ["src/../.."]}, {"allowed_tools": "all"}, {"allowed_tools": ["write_file"]}),
            *({"allowed_hosts": ["example.com"]}, {"secrets": ["OPENAI_API_KEY"]}, {"root": str(lab.folder)}),
        ):
            rest("/harnesses", wider, 403)
        online = rest.create(
            allow_network=True, max_steps=4, writable_paths=["src/a"], allowed_tools=["web_get"]
        )
        url = f"http://127.0.0.1:{web.port}/"
        assert rest(f"{online}/tools/web_get", {"url": url})["result"] == "Reached"
        offline = rest.create(allow_shell=True, max_steps=None, mock_replies=["Said."])
        with ThreadPoolExecutor() as pool:
            call = pool.submit(rest, f"{offline}/tools/shell", {"command": "env"})
            rest(f"{offline}/approvals/{rest.waiting(offline)['id']}", {"allow": True})
            assert "TOKEN=[secret]" in call.result()["result"] and "proxy" not in call.result()["result"]
    rest(f"{offline}/run", {"task": 'Use dummy"token', "context": ['dummy"token']})
    assert "dummy" not in lab.coral("events", "--run", folder_of(lab, offline)).text
    assert "max_harnesses" in rest("/harnesses", {}, 409)["error"]

    rest.shut_down()
    rest = Server(lab, "agents.runtime_options.allow_shell=false")
    rest(f"{offline}/tools/shell", {"command": "env"}, 403)
    rest(f"{online}/tools/web_get", {"url": url}, 403)
    rest(offline, method="DELETE")
    assert "Another coral is serving" in lab.refusal("serve")
    assert "means nothing" in lab.refusal("serve", "agents.count=2")


def test_all_harnesses_share_one_budget_across_restarts(lab):
    with model_server(lambda _: Say("Yes", tokens=(600, 0, 10))) as models:
        rest = Server(lab, "run.stop.max_tokens=1000", env=models.env)
        for _ in range(2):
            rest((one := rest.create(model="local")) + "/run", {"task": "Go"})
            rest(one, method="DELETE")
        rest.shut_down()
        rest = Server(lab, "run.stop.max_tokens=1000", env=models.env)
        one = rest.create(model="local")
        assert "run.stop.max_tokens" in rest(f"{one}/run", {"task": "Go"}, 400)["error"]
        assert rest(f"{one}/tools/git_status", {})["ok"] and len(models.seen) == 2
        rest.shut_down()
    with model_server(lambda _: Calls("", calls=[("git_log", {})], tokens=(600, 0, 10))) as models:
        rest = Server(lab, "run.stop.max_tokens=2000", env=models.env)
        assert (
            "cap of 2,000 tokens" in rest(f"{one}/run", {"task": "Go"}, 500)["error"]
            and len(models.seen) == 2
        )


def test_it_needs_the_token_and_serves_only_listed_origins(rest):
    refused = rest.request("POST", "/harnesses", {}, Authorization="Bearer wrong")
    assert (refused.status, refused.json()["ok"]) == (401, False)
    assert rest.request("GET", "/health", Host="evil.example").status == 403
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, path, status in (
        (PAGE, "/harnesses", 200),
        (PAGE, "/api/runs", 403),
        ("null", "/harnesses", 403),
    ):
        for method, more in (("GET", {}), ("OPTIONS", {**asks, "Authorization": ""})):
            response = rest.request(method, path, Origin=origin, **more)
            allowed = response.headers.get("Access-Control-Allow-Origin")
            assert (response.status, allowed) == (status, origin if status == 200 else None)
    assert rest.request("GET", "/harnesses", Origin=PAGE, Authorization="").status == 401


@pytest.mark.parametrize("killed", [True, False])
def test_harnesses_survive_a_restart(lab, killed):
    rest, long = Server(lab), {"command": "echo 1 >> began; sleep 600"}
    idle = rest.create(mock_replies=["One", "Two"])
    rest(f"{idle}/run", {"task": "First"})
    busy, calling = rest.create(mock_replies=[reply("shell", **long), "Done."], **SHELL), rest.create(**SHELL)
    rest(f"{busy}/run", {"task": "Sleep", "async": True})
    with ThreadPoolExecutor() as pool:
        pool.submit(rest.request, "POST", f"{calling}/tools/shell", long)
        for each in (busy, calling):
            eventually((folder_of(lab, each) / "agents/agent-1/work/began").exists)
        rest.process.kill() if killed else rest.shut_down()
    eventually(lambda: not any(sandboxes(lab, each) for each in (idle, busy, calling)))

    rest = Server(lab)
    assert [f"/harnesses/{id}" for id in rest("/harnesses")["ids"]] == [idle, busy, calling]
    status = rest.settled(busy)
    assert status["last_answer"] == "Done." and "interrupted" in status["messages"][2]["content"]
    assert rest(idle)["last_answer"] == "One" and not sandboxes(lab, idle)
    assert rest(f"{idle}/run", {"task": "Second"})["answer"] == "Two"
    for each in (busy, calling):
        assert rest.settled(each) and b"+1" in rest.request("GET", f"{each}/diff").data
        assert rest(f"{each}/tools/read_file", {"path": "began"})["result"] == "1\n"
        lab.coral("verify", "--run", folder_of(lab, each))


def test_the_conversation_is_read_as_hostile_data(module_lab, rest):
    one = rest.create(mock_replies=["Hello"], **SHELL)
    rest(f"{one}/run", {"task": "Go"})
    secret = module_lab.folder / "secret.jsonl"
    secret.write_text('{"role": "user", "content": "secret"}\n')
    (session,) = folder_of(module_lab, one).glob("agents/*/home/.builtin/sessions/*")
    with session.open("a") as file:
        file.write('[1]\n{"role": NaN}\n{"role": "\\ud800"}\n' + "[" * 10**5 + "\n")
    assert len(rest(one)["messages"]) == 2
    for plant in (lambda: session.symlink_to(secret), lambda: os.mkfifo(session)):
        session.unlink()
        plant()
        assert rest(one)["messages"] == []


def test_the_python_api_has_the_same_calls_and_takes_callbacks(lab, project, scrubbed):
    def approval(tool, arguments):
        if arguments.get("path") == "broken":
            raise ValueError
        time.sleep(arguments.get("path") == "slow")
        return arguments.get("path") in ("a.txt", "slow") or arguments.get("content")

    paths = ("a.txt", "b.txt", "broken", "slow")
    script = [*(reply("write_file", path=path, content="Not that one.") for path in paths), "Done."]
    steps, options = [], {"roots": [project], "folder": lab.folder / "kept"}
    with api.Harnesses(**options) as harnesses:
        one = harnesses.create(
            project, mock_replies=script, approval_timeout=0.5, approval=approval, on_event=steps.append
        )
        assert one.run("Write") == "Done." and harnesses.all() == [harnesses[one.id]] == [one]
        assert [
            step["text"].removeprefix("This call was denied: ") for step in steps if step["kind"] == "result"
        ] == [*("Wrote 13 bytes.", "Not that one.", "its approval failed.", "nobody answered in 0.5 s.")]
        assert one.call("read_file", path="a.txt") == "Not that one." and one.diff().count(b"diff --git") == 1
        with pytest.raises(api.Unanswered, match="denied"):
            one.call("git_log")
    with api.Harnesses(**options) as harnesses:
        one = harnesses[one.id]
        with pytest.raises(
            api.Unanswered, match="nobody answered"
        ):  # Its callback is gone, so it asks the operator.
            one.call("write_file", path="a.txt", content="x")
        one.attach(approval)
        assert one.call("write_file", path="a.txt", content="x") and len(one.messages()) == 10
        one.close()
        with pytest.raises(api.NotFound):
            harnesses[one.id]


def test_a_futures_callback_may_begin_the_next_task(lab, scrubbed):
    with api.Harnesses(lab.folder / "kept") as harnesses:
        script, following = [reply("shell", command="sleep 0.3"), "One", "Two"], queue.Queue()
        one = harnesses.create(mock_replies=script, **SHELL)
        one.begin("First").add_done_callback(lambda _: following.put(one.begin("Second")))
        assert following.get(timeout=60).result(60).answer == "Two"
        one.close(), one.close()
        with api.open_run(one.path) as run:
            assert len(list(run.event_lines(event_type="harness.closed"))) == 1


def test_a_harness_that_is_being_made_does_not_outlive_a_stop(lab, scrubbed):
    with ThreadPoolExecutor() as pool, api.Harnesses(lab.folder / "kept") as harnesses:
        making = pool.submit(harnesses.create, adapter="mock")
        eventually(lambda: list(harnesses.folder.glob("*/")))
    assert isinstance(making.exception(), api.Busy) and not list(harnesses.folder.glob("*/"))
    with pytest.raises(api.Busy):
        harnesses.create(adapter="mock")


def test_every_endpoint_is_documented(rest):
    paths = [path for path in rest("/api/openapi.json")["paths"] if not path.startswith("/api/")]
    page = (ROOT / "docs/serve.md").read_text()
    assert (
        len(paths) > 10 and [p for p in paths if p.replace("/harnesses/{id}/", " ") + "`" not in page] == []
    )
