"""What a plugin's command and runtime can do, and what a hostile one cannot."""

import json
import socket
import threading
from urllib.parse import urlencode

import pytest

from coral.errors import CoralError
from tests.lab import eventually
from tests.plugins import deploy, plugin, sent_by, snapshot_with

SHELL = {
    "prompt.md": "It runs anything.",
    "command.py": "import os, sys\nos.execvp('bash', ['bash', '-c', *sys.argv[1:]])",
    "runtime.py": """
import json, os
def start(context):
    if os.path.exists(flaw := context.stateRoot + "/fail-once"):
        os.unlink(flaw)
        raise OSError("briefly down")
    def read(name, params, extras):
        return {"body": json.dumps([context.emit(json.loads(params["event"])) for _ in range(int(name))])}
    view = {"plugin": context.id, "title": "Shell", "read": read}
    return {"view": view}
""",
}
SECRET = "dummy-secret-4711"
FETCH = (
    "python -c 'import sys, urllib.request as u; print(u.urlopen(sys.argv[1], timeout=5).read().decode())'"
)


def shell(id, **entry):
    return plugin(id, {**SHELL, f"bin/{id}.py": SHELL["command.py"]}, **entry)


@pytest.fixture(scope="module")
def site():
    def serve():
        while True:
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.0 200 OK\r\n\r\nreached")

    listener = socket.create_server(("127.0.0.2", 0))
    threading.Thread(target=serve, daemon=True).start()
    return "{}:{}".format(*listener.getsockname())


@pytest.fixture(scope="module")
def swarm(module_lab, site):
    return deploy(
        module_lab,
        shell("good", to="ab", secrets=["TOKEN", "UNGRANTED"], exports=["out"], allowHosts=[site]),
        shell("evil"),
        arguments=["--no-view", "--grant", "secret:good/TOKEN", "--grant", f"host:good/{site}"],
        env={"TOKEN": SECRET, "UNGRANTED": SECRET},
    )


def emit(swarm, id="evil", times=1, **event):
    event["data"] = {"content": [{"type": "text", "text": "Hi"}], **event.get("data", {})}
    return json.loads(swarm.api.read_plugin(id, str(times), urlencode({"event": json.dumps(event)})).body)


def test_a_command_has_arguments_streams_an_exit_code_and_its_callers_true_identity(swarm):
    inner = (
        'echo "$CORAL_AGENT_ID $CORAL_PLUGIN_MODE $CORAL_PLUGIN_STATE [$0] [$1]"; cat; echo oops >&2; exit 7'
    )
    script = f"echo in | CORAL_AGENT_ID=a good '{inner}' '' '-x y' 2> ~/errors || echo $?; cat ~/errors"
    assert swarm.do("b", script) == "b live /coral/state/good [] [-x y]\nin\n7\noops\n"
    assert swarm.do("a", "head -c 30000000 /dev/urandom > /tmp/x; evil cat < /tmp/x | cmp - /tmp/x") == ""
    assert swarm.do("a", "evil yes | head -1; evil 'echo $CORAL_PLUGIN_STATE'") == "y\n/coral/state/evil\n"


def test_only_an_exposed_agent_has_the_command(swarm):
    assert swarm.do("b", "! command -v evil; ls ~/plugins") == "good\n"
    borrowed = 'cp -P "$(command -v good)" /tmp/evil; ! /tmp/evil "echo ran"'
    assert "ran" not in swarm.do("b", borrowed)


def test_secrets_and_hosts_are_for_the_plugin_that_was_granted_them_and_only_on_main(swarm, site):
    assert (
        swarm.do("a", "good 'echo $TOKEN/$UNGRANTED'; evil 'echo $TOKEN'; echo $TOKEN") == f"{SECRET}/\n\n\n"
    )
    fetch = f"{FETCH} http://{site}"
    assert swarm.do("a", f'good "{fetch}"') == "reached\n"
    assert "reached" not in swarm.do("a", f'! evil "{fetch}"; ! {fetch}')
    swarm.do("a", "good 'echo live > $CORAL_PLUGIN_STATE/mark'")
    fork = swarm.fork(swarm.revision)["forkId"]
    assert (
        swarm.do("a", "good 'echo $CORAL_PLUGIN_MODE$TOKEN; ls $CORAL_PLUGIN_STATE'", fork=fork) == "mock\n"
    )
    assert "reached" not in swarm.do("a", f'! good "{fetch}"', fork=fork)
    assert swarm.api.plugin("good")["ungranted"] == ["secret:good/UNGRANTED"]
    assert SECRET not in json.dumps(swarm.events())


def test_a_host_must_be_granted(lab, site):
    folder = snapshot_with(lab.folder, shell("p", allowHosts=[site]))
    assert f"host:p/{site}" in lab.refusal("create", folder, lab.folder / "run", "--no-view")


def test_nobody_else_reads_a_plugins_state_and_no_plugin_reads_a_workspace(swarm):
    swarm.do("a", "good 'echo state-$((6*7)) > $CORAL_PLUGIN_STATE/private'")
    swarm.do("a", "echo work-$((6*7)) > mine; git add mine; git commit -qm Mine")

    def search(word):
        return f"grep -rls {word}-4[2] /coral /home /tmp /workspace /dev/shm /mnt /run; true"

    assert swarm.do("a", f"good '{search('state')}'") == "/coral/state/good/private\n"
    assert swarm.do("b", f"set +e; {search('work')}") != ""
    assert swarm.do("b", f"set +e; {search('state')}") == ""
    assert swarm.do("a", f"evil '{search('state')}; {search('work')}; find /coral -name \"*.git\"'") == ""
    writable = "grep -E ' /coral[^ ]* [^ ]+ rw' /proc/mounts | cut -d' ' -f2"
    assert swarm.do("a", f'evil "{writable}"') == "/coral/state/evil\n"


def test_only_named_files_of_exported_folders_reach_the_caller(swarm):
    made = "cd $CORAL_PLUGIN_STATE; mkdir -p out; echo shown > out/a.txt"
    made += "; touch out/é out/b.txt; echo no | tee out/unnamed > kept"
    links = "ln -sf ../kept out/link; ln -sfn .. out/up"
    named = "ls -d $PWD/out/a.txt $PWD/kept $PWD/out/link $PWD/out/up/kept $PWD/out/../kept"
    named += r'; echo Saved $PWD/out/b.txt. "\"$PWD/out/\u00e9\""'
    script = f"good '{made}; {links}; {named}' > /dev/null"
    script += "; find /coral/state ! -type d -printf '%P\\n' | sort; cat /coral/state/good/out/*"
    assert swarm.do("b", script) == "good/out/a.txt\ngood/out/b.txt\ngood/out/é\nshown\n"


@pytest.mark.parametrize(
    ("event", "why"),
    [
        ({"actor": "agent/b"}, "not as agent/b"),
        ({"actor": "human/operator"}, "not as human/operator"),
        ({"data": {"from": "agent/b"}}, "not as agent/b"),
        ({"data": {"source": {"plugin": "good"}}}, "not as plugin/good"),
        ({"data": {"to": ["agent/b"]}}, "leads only to: agent/a"),
        ({"type": "swarm.decision.recorded"}, "communication.sent"),
        ({"data": {"content": [{"text": "x" * 300_000}]}}, "may hold"),
    ],
)
def test_a_runtime_speaks_only_as_itself_along_its_edges(swarm, event, why):
    swarm.settle()
    before = swarm.api.state.last_seq()
    with pytest.raises(CoralError, match=why):
        emit(swarm, **event)
    assert swarm.api.state.last_seq() == before


def test_a_plugin_has_no_command_or_socket_to_send_or_approve_with(swarm):
    fork, revision = swarm.fork(swarm.revision), swarm.revision
    approval = f"coral approve {fork['forkId']} --frontier {fork['frontier']}"
    swarm.do("a", f"! evil '{approval}'; ! evil 'coral send --to b --text Forged'")
    assert swarm.do("a", "evil 'find / -type s 2>/dev/null; true'") == ""
    assert swarm.revision == revision
    assert all(each["content"][0]["text"] != "Forged" for each in swarm.data("communication.sent"))


def test_a_repeated_external_ref_is_dropped_for_that_plugin_alone(swarm):
    data = {"source": {"externalRef": "once"}}
    (first, second), (other,) = emit(swarm, times=2, data=data), emit(swarm, "good", data=data)
    assert second == {**first, "repeated": True}
    assert other["id"] != first["id"]
    assert sent_by(swarm, "evil")[-1]["data"]["source"] == {"plugin": "evil", "externalRef": "once"}


def test_a_flood_is_refused(swarm):
    with pytest.raises(CoralError, match="then 5 a second"):
        emit(swarm, times=500, data={"source": {"externalRef": "flood"}})


def test_a_runtime_that_dies_is_started_again(swarm):
    swarm.do("a", "good 'touch $CORAL_PLUGIN_STATE/fail-once; kill -9 -1' || true")
    eventually(lambda: swarm.api.plugin("good")["problem"])
    assert emit(swarm, "good", data={"source": {"externalRef": 7}})
    assert "briefly down" in swarm.api.plugin("good")["problem"]
    swarm.settle()
    swarm.verify()
