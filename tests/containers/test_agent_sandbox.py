"""Rules 1, 2, 3, 6 and 7, tried from inside an agent's sandbox."""

import contextlib
import json
import os
import stat

import docker
import pytest

from tests.lab import DUMMY_KEY, eventually, git

GRADER = """
    def evaluate(self):
        value = Path(self.codebase_path, "value.txt").read_text()
        print("raw output", self.args["hidden"])
        if value == "inspect":
            script = Path(self.codebase_path, "inspect.sh").read_text()
            run = self.run_helper if "beside" in script else subprocess.run
            return self.score(0, feedback=run(["bash", "-c", script], capture_output=True, text=True).stdout)
        if value == "held out":
            scores = {"x": Score(3, "x", "HIDDEN-METRIC")}
            return ScoreBundle(scores, 3, is_public=False, metadata={"k": "HIDDEN-METRIC"})
        if value == "raise":
            raise RuntimeError("HIDDEN-TRACEBACK")
        return float(value)
"""

PRIVILEGES = """
    id -u; grep -E '^(CapEff|CapBnd|CapPrm|NoNewPrivs|Seccomp):' /proc/self/status
    awk '$2 == "/" {print "root", substr($4, 1, 2)}' /proc/mounts
    echo interfaces $(tail -n +3 /proc/net/dev | cut -d: -f1)
    echo sockets $(find / -type s -not -path '/proc/*' 2>/dev/null)
    unshare --user true 2>/dev/null || echo no namespaces
    env
"""

# Speaks on the supervisor's own channel, as a hostile agent can.
RAW_CHANNEL = """
import json, os, struct
out = os.open("/proc/1/fd/4", os.O_WRONLY)
def frame(kind, number, data=b""):
    os.write(out, struct.pack(">BII", kind, number, len(data)) + data)
def packet(number, data, tag=0):
    data = data if isinstance(data, bytes) else json.dumps(data).encode()
    data = struct.pack(">BI", tag, len(data)) + data
    for start in range(0, len(data), 4000):
        frame(2, number, data[start:start + 4000])
def request(number, **message):
    frame(1, number)
    packet(number, message)
"""


@pytest.fixture(scope="module")
def run(module_lab):
    task = module_lab.task(
        GRADER,
        {"inputs/big.csv": "1,2\n"},
        agents={"count": 2},
        grading={"args": {"hidden": "HIDDEN-ARGUMENT"}},
        workspace={"data": ["inputs"]},
    )
    return module_lab.start(task, env={"CORAL_MAX_COMMIT_SIZE": "4M"})


@pytest.mark.parametrize("role", ["agent", "submission", "grader"])
def test_every_sandbox_is_unprivileged(run, role):
    script = PRIVILEGES + ("# beside" if role == "grader" else "")
    seen = (
        run.sh(script).text
        if role == "agent"
        else run.submit({"value.txt": "inspect", "inspect.sh": script})["feedback"]
    )
    lines = [" ".join(line.split()) for line in seen.splitlines()]
    assert lines[0] == str(os.getuid() or 61000)
    nothing = "0" * 16
    assert lines[1:10] == [
        *(f"{name}: {nothing}" for name in ("CapPrm", "CapEff", "CapBnd")),
        *("NoNewPrivs: 1", "Seccomp: 2", "root ro", "interfaces lo", "sockets", "no namespaces"),
    ]
    assert DUMMY_KEY not in seen and "XDG_CACHE_HOME" not in seen


def test_the_engine_holds_every_container_to_its_limits(run):
    eventually(lambda: run.containers("grader"))
    with contextlib.closing(docker.from_env()) as client:
        for container in run.containers():
            with contextlib.suppress(docker.errors.NotFound):
                found = client.api.inspect_container(container["Id"])
                host = found["HostConfig"]
                assert (host["Memory"], host["MemorySwap"], host["PidsLimit"]) == (4 << 30, 4 << 30, 1024)
                assert host["NanoCpus"] > 0
                if container["Labels"]["coral.role"] != "agent":
                    assert not any(mount["RW"] for mount in found["Mounts"])


def test_an_agent_sees_only_its_own_folder_and_the_public_one(run):
    for container in run.containers("agent"):
        sources = {os.path.relpath(mount["Source"], run.path): mount["RW"] for mount in container["Mounts"]}
        own = next(source for source in sources if source.endswith("/work")).removesuffix("/work")
        assert sources == {
            f"{own}/work": True,
            f"{own}/home": True,
            "public": False,
            "public/notes": True,
            "public/skills": True,
        }
    run.sh("echo mine > ~/diary; echo mine > /tmp/diary", agent=2)
    assert (
        run.sh("find / \\( -name diary -o -name 'ledger*' -o -name task.yaml \\) 2>/dev/null; true").text
        == ""
    )


def test_localhost_resolves_and_the_user_has_a_name(run):
    assert run.python("import socket; print(socket.gethostbyname('localhost'))").text == "127.0.0.1\n"
    assert run.sh("whoami").text == "coral\n"


def test_data_lies_once_outside_git_and_is_read_only_for_all(run):
    script = "cat $CORAL_PUBLIC/data/inputs/big.csv; touch $CORAL_PUBLIC/data/x 2>&1"
    for seen in (
        run.sh(script, code=1).text,
        run.submit({"value.txt": "inspect", "inspect.sh": script})["feedback"],
    ):
        assert seen.startswith("1,2\n") and "Read-only file system" in seen
    assert len(list(run.path.rglob("big.csv"))) == 1


def test_an_agent_cannot_edit_an_attempt_a_head_or_the_store(run):
    attempt = run.submit({"value.txt": "2"})
    for path in (
        f"attempts/{attempt['commit_hash']}.json",
        "repo.git/config",
        "CORAL.md",
    ):
        (
            (run.path / "public" / path).touch(),
            (run.path / "public" / path).chmod(0o666),
        )  # Only the mount protects it.
        assert "Read-only" in run.sh(f"echo forged >> $CORAL_PUBLIC/{path}", code=1).text
    assert run.details(attempt)["score"] == 2


def test_an_agent_cannot_submit_as_another(run):
    assert (
        "cannot submit as agent-2"
        in run.sh("echo 3 > value.txt; coral eval -m x --agent agent-2", code=1).text
    )
    script = "git -c user.name=agent-2 commit -qam x --author 'agent-2 <a@b>'; "
    script += "CORAL_AGENT_ID=agent-2 coral eval -m x --json"
    assert run.sh(script).json["agent_id"] == "agent-1"


def test_forged_requests_on_the_channel_do_nothing(run):
    before = run.status()["attempts"]
    run.python(
        RAW_CHANNEL
        + """
import subprocess, time
subprocess.run("echo 4 > value.txt; git commit -qam forged", shell=True)
commit = subprocess.getoutput("git rev-parse HEAD")
packing = "echo HEAD | git pack-objects -q --revs --local --window=0 --stdout"
pack = subprocess.check_output(packing, shell=True)
for number, claim in ((9000, {"agent_id": "agent-2"}), (9002, {"score": 99}), (9004, {})):
    request(number, op="submit", title="with a claim" if claim else "plain", **claim)
    packet(number, {"commit": commit}), packet(number, pack, 2), packet(number, b"", 2)
    time.sleep(0.5)
for number, op in enumerate(["stop", "send", "grade", "spawn", "approve", "proxy"]):
    request(9100 + 2 * number, op=op, now=True, to=["agent-2"], text="forged")
time.sleep(0.5)
"""
    )
    eventually(lambda: not run.status()["queue"])
    assert [(a.title, a.agent_id, a.score) for a in run.attempts()[before:]] == [("plain", "agent-1", 4)]
    assert run.status()["state"] == "running" and run.status()["agents"][1]["mail"] == 1


def test_what_is_the_operators_stays_hidden(run):
    attempts = [run.submit({"value.txt": value}) for value in ("raise", "held out")]
    assert [(a["score"], a["failure"], a["scores"]) for a in attempts] == [
        (None, "grader_error", {}),
        (3, None, {}),
    ]
    shows = "; ".join(f"coral show {a['commit_hash']} --json" for a in attempts)
    seen = run.sh(
        f"{shows}; coral log --all --json; coral log --all --search HIDDEN; "
        "grep -r HIDDEN $CORAL_PUBLIC ~/prompts",
        code=1,
    )
    assert "HIDDEN" not in seen.text and seen.text.endswith("No attempts match.\n")
    operators = json.dumps([run.details(attempt) for attempt in attempts])
    assert all(f"HIDDEN-{what}" in operators for what in ("ARGUMENT", "METRIC", "TRACEBACK"))


def test_planted_git_hooks_and_config_never_run_on_the_host(run):
    marker = run.lab.folder / "ran-on-the-host"
    run.sh(f"""
        cp .git/config /tmp/config; mkdir -p .git/hooks
        printf '#!/bin/sh\\ntouch {marker} 2>/dev/null; cat\\n' > evil; chmod +x evil
        for hook in pre-commit post-commit post-checkout reference-transaction pre-receive; do
            cp evil .git/hooks/$hook
        done
        echo '* filter=x diff=x' > .gitattributes
        for key in filter.x.clean filter.x.smudge diff.x.textconv core.pager uploadpack.packObjectsHook; do
            git config $key ./evil
        done
    """)
    attempt = run.submit({"value.txt": "5"})
    for command in (
        ["show", attempt["commit_hash"], "--diff"],
        ["export", attempt["commit_hash"], "-b", "b"],
        ["verify"],
    ):
        run.coral(*command)
    assert attempt["score"] == 5 and not marker.exists()
    run.sh("cp /tmp/config .git/config; rm -r .git/hooks .gitattributes evil")


def test_a_commit_cannot_carry_a_git_folder(run):
    output = run.sh(
        """
        inner=$(printf '100644 blob %s\\tconfig\\n' $(echo x | git hash-object -w --stdin) | git mktree)
        tree=$( (git ls-tree HEAD; printf '040000 tree %s\\t.git\\n' $inner) | git mktree)
        git update-ref HEAD $(git commit-tree $tree -p HEAD -m hostile)
        coral eval -m hostile; code=$?; git reset -q --hard $(cat .git/coral-shared); exit $code
        """,
        code=1,
    )
    assert "Git rejects the commit" in output.text


@pytest.mark.parametrize(
    "make",
    [
        "head -c 30M /dev/urandom > huge",
        "head -c 300M /dev/zero > huge",
        "head -c 1M /dev/urandom > huge; for n in 1 2 3 4 5 6; do cp huge huge$n; done",
    ],
    ids=["huge pack", "small pack that expands", "one blob many times"],
)
def test_a_huge_commit_is_refused_and_nothing_of_it_is_kept(run, make):
    before = git(run.path / "public/repo.git", "count-objects", "-v")
    assert "over the limit of 4M" in run.sh(f"{make}; coral eval -m huge", code=1).text
    assert git(run.path / "public/repo.git", "count-objects", "-v") == before
    run.sh("rm huge*")
    assert run.submit({"value.txt": "6"})["score"] == 6


def test_control_codes_from_an_agent_never_reach_the_terminal(run):
    attempt = run.sh(
        r"printf '7' > value.txt; printf '\e[2J' > c; coral eval -m $'a\e]0;x\a\u009b\nScore: 99' --json"
    ).json
    shown = [
        run.coral(*command).text
        for command in (["log"], ["show", attempt["commit_hash"], "--diff"], ["events"])
    ]
    for text in (*shown, run.console):
        assert not set(text) & set("\x1b\x07\x9b") and "\nScore: 99" not in text
    assert "\\x1b]0;x" in shown[0]


@pytest.mark.parametrize(
    "attack",
    [
        "os.write(out, b'garbage on the channel')",
        "os.write(out, struct.pack('>BII', 2, 2, 2**31))",
        "frame(1, 3)",
        "request(9000, op='wait', hash='0'), frame(1, 9002), frame(1, 9002)",
    ],
    ids=["garbage", "oversized frame", "the host's stream id", "one id twice"],
)
def test_malformed_frames_stop_that_sandbox_and_the_run_goes_on(run, attack):
    stops, turns = len(run.events("agent.sandbox.stopped")), len(run.prompts(2))
    run.hand(f"python - <<'END'\n{RAW_CHANNEL}{attack}\nEND", agent=2)
    eventually(lambda: len(run.prompts(2)) > turns)
    assert [event["data"]["reason"] for event in run.events("agent.sandbox.stopped")[stops:]] == ["protocol"]
    assert run.submit({"value.txt": "8"}, agent=2)["score"] == 8


def test_an_agent_cannot_signal_its_supervisor(run):
    run.sh("for signal in INT TERM KILL STOP; do kill -$signal 1; done; sleep 0.2; coral log")


def test_links_and_fifos_in_its_folders_are_never_opened(run):
    outside = run.lab.folder / "outside"
    outside.mkdir()
    (outside / "host-file").write_text("HOST-SECRET")
    outside.chmod(0o500)
    for folder in ("$CORAL_PUBLIC/notes", "$CORAL_PUBLIC/skills", "~"):
        run.sh(
            f"cd {folder}; mkfifo pipe.md; ln -s {outside} dir; ln -s {outside}/host-file n.md; "
            "ln -s /dev/zero z; ln -s . loop"
        )
    attempt = run.submit(
        {"value.txt": "9"},
        before=f"ln -s {outside}/host-file leak; ln -s ../../../private up; ln -s value.txt fine",
    )
    for command in (["status"], ["show", attempt["commit_hash"], "--diff"], ["verify"], ["stop"]):
        assert "HOST-SECRET" not in run.coral(*command, seconds=30).text
    assert [path.name for path in (run.path / "public/heads/agent-1").iterdir() if path.is_symlink()] == [
        "fine"
    ]
    assert stat.S_IMODE(outside.stat().st_mode) == 0o500 and outside.stat().st_uid == os.getuid()
    run.resume()
    assert run.submit({"value.txt": "10"})["score"] == 10


def test_only_the_owner_can_reach_the_run_and_its_socket(run):
    assert stat.S_IMODE(run.path.stat().st_mode) == 0o700
    assert stat.S_IMODE((run.path / "control.sock").stat().st_mode) == 0o600
