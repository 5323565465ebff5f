"""Set-up steps: what they can reach and see, and that they are cached."""

import base64
import contextlib
import io
import json
import uuid
import zipfile

import docker
import pytest
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

from tests.lab import DUMMY_KEY, grader_source
from tests.servers import hello, web_server

testcontainers_config.ryuk_disabled = True


@pytest.fixture
def client():
    with contextlib.closing(docker.from_env()) as made:
        yield made


def images_of(run):
    return run.events("run.started")[-1]["data"]["images"]


def test_packages_and_setup_reach_agents_and_gradings_and_are_cached(lab):
    grader = """
        def evaluate(self):
            seen = subprocess.getoutput(
                "cd /workspace; echo 2 | jq .; python -c 'import six, iniconfig'; cat made/by-setup"
            )
            return self.score(1, feedback=seen)
    """
    setup = ["uv pip install iniconfig", "mkdir made && (id -u; cat value.txt) > made/by-setup"]
    task = lab.task(grader, sandbox={"packages": {"apt": ["jq"], "pip": ["six"]}}, workspace={"setup": setup})
    run = lab.start(task)
    assert run.submit({})["feedback"] == "2\n61000\n1"
    assert (
        run.sh("uv run --quiet python -c 'import six, iniconfig'; cat made/*; git ls-files").text
        == "61000\n1\nnonce\nvalue.txt\n"
    )
    assert lab.coral("validate", task, "--quick").errors == "Grading the seed...\n"


def test_a_failing_setup_shows_its_output_and_what_was_refused(lab):
    with web_server(hello) as server:
        command = f"env | grep -c KEY; grep -E 'CapEff|NoNewPrivs' /proc/self/status; touch /usr/x; curl -fs http://127.0.0.1:{server.port}"
        refusal = lab.refusal("start", lab.task(workspace={"setup": [command]}))
        assert not server.seen
    assert (
        "Running workspace.setup failed: exit code 22" in refusal
        and f"refused 127.0.0.1:{server.port}" in refusal
    )
    assert "\n0\nCapEff:\t0000000000000000\nNoNewPrivs:\t1\ntouch: cannot touch '/usr/x'" in refusal
    assert not list(lab.folder.glob("results/*/*"))


def test_a_setup_that_hangs_is_ended(lab):
    lab.validate(lab.task())
    assert "setup_timeout" in lab.refusal(
        "validate", lab.task(workspace={"setup": ["sleep 999"]}), env={"CORAL_SETUP_TIMEOUT": "2"}
    )


def wheel(name):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        files.writestr(f"{name}.py", "VALUE = 42")
        files.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        files.writestr(
            f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        files.writestr(f"{name}-1.dist-info/RECORD", "")
    return archive.getvalue()


def test_the_login_of_the_operators_index_stays_on_the_host(lab, client):
    name, login = f"private_{uuid.uuid4().hex}", base64.b64encode(b"me:index-password").decode()

    def index(request):
        if request.headers["Authorization"] != f"Basic {login}":
            return 401, {}, b""
        if request.path.endswith(".whl"):
            return 200, {}, wheel(name)
        return (
            200,
            {"Content-Type": "text/html"},
            f'<a href="/files/{name}-1-py3-none-any.whl">{name}-1-py3-none-any.whl</a>'.encode(),
        )

    grader = f"def evaluate(self):\n    import {name}\n"
    grader += f"    return self.score({name}.VALUE, feedback=open('/opt/env/seen').read())"
    task = lab.task(
        grader, workspace={"setup": [f"uv pip install {name}", "(env; cat /proc/1/cmdline) > /opt/env/seen"]}
    )
    lab.validate(lab.task())
    with web_server(index) as server:
        run = lab.start(
            task, env={"PIP_INDEX_URL": f"http://me:index-password@127.0.0.1:{server.port}/simple"}
        )
    seed, image = run.status()["seed"], images_of(run)["command"]
    run.coral("stop")
    everything = json.dumps([seed, client.api.inspect_image(image), client.api.history(image)])
    for tag in [tag for layer in client.api.history(image)[:2] for tag in layer["Tags"]]:
        client.api.remove_image(tag)
    assert seed["score"] == 42 and "PIP_INDEX_URL" in everything
    assert not any(secret in everything for secret in ("index-password", login, DUMMY_KEY))


def test_a_grader_package_is_in_the_graders_image_alone(lab):
    package = {
        "grader/pyproject.toml": "[project]\nname = 'judge'\nversion = '1'\n"
        "dependencies = ['coral>=0.5', 'six']\n",
        "grader/src/judge/__init__.py": grader_source("def evaluate(self):\n    import six\n    return 7"),
    }
    grading = {"entrypoint": "judge:Grader", "setup": ["uv pip install -e ./grader"]}
    run = lab.start(lab.task(None, package, grading=grading, workspace={"repo_path": "task-1"}))
    assert run.submit({})["score"] == 7
    run.sh(
        "test -z \"$(find / -path /proc -prune -o -name 'judge' -print -o -name 'judge[-_]*' -print "
        '2>/dev/null)"'
    )
    for role, expected in (("command", b""), ("grader", b"grader\n")):
        with DockerContainer(
            images_of(run)[role], command="60", entrypoint="sleep", network_mode="none"
        ) as container:
            assert container.exec(["ls", "/opt/task"]).output == expected


def test_a_tasks_own_image_is_a_grant_and_gets_the_same_sandbox(lab, client):
    base = lab.start(lab.task())
    container = client.api.create_container(images_of(base)["command"], "true")
    # Saved through an archive, which drops the labels of coral's own images.
    if not client.api.images("coral-cache:test-own-image"):
        changes = ["ENV FLAVOUR=own", "LABEL coral.image=test", "USER root", 'ENTRYPOINT ["false"]']
        client.api.import_image_from_data(
            client.api.export(container), "coral-cache", "test-own-image", changes=changes
        )
    client.api.remove_container(container)
    task = lab.task(sandbox={"image": "coral-cache:test-own-image"})
    assert "image:coral-cache:test-own-image" in lab.refusal("start", task)
    run = lab.start(task, "--yes")
    script = "echo $FLAVOUR $(whoami) $(grep -o -m 1 localhost /etc/hosts) "
    script += "$(tail -n +3 /proc/net/dev | cut -d: -f1)"
    assert run.sh(script).text == "own coral localhost lo\n"


def test_prune_lists_only_corals_unused_images_and_removes_stale_ones(lab, client):
    run = lab.start(lab.task())
    image, tag = images_of(run)["command"], f"runtime-{uuid.uuid4().hex}"
    container = client.api.create_container(image, "true")
    client.api.commit(container, "coral-cache", tag, conf={"Labels": {"coral.library": "another version"}})
    client.api.remove_container(container)
    listed = lab.coral("prune", "--all", "--dry-run", "--json").json["images"]
    in_use = {tag for layer in client.api.history(image) for tag in layer["Tags"] or ()}
    assert all(name.startswith("coral-cache:") for name in listed) and not in_use & set(listed)
    lab.coral("prune")
    assert not client.api.images(f"coral-cache:{tag}") and client.api.inspect_image(image)


def test_gathered_modules_show_their_source_and_hide_none_of_a_submissions(lab):
    grader = """
        def evaluate(self):
            import inspect
            found = [type(json.__loader__).__name__, inspect.getsource(json.loads)[:9]]
            return self.score(self.submission.call("s.py", "f"), feedback=" ".join(found))
    """
    seed = {"seed/s.py": "import random\ndef f(): return random.OWN", "seed/random.py": "OWN = 7"}
    result = lab.validate(lab.task(grader, seed))
    assert (result["score"], result["feedback"]) == (7, "_Gathered def loads")
