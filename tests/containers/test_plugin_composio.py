"""The composio plugin and its gateway, against a loopback server."""

import json
import shlex

import pytest

from tests.composio_server import KEY, TOOLS, ComposioServer, delivery, trigger
from tests.dashboards import Dashboard
from tests.plugins import SOURCES, deploy, files_in, plugin, sent_by
from tests.swarms import definition

SECRET = "dummy-webhook-secret"
SERVICE = ["--grant", "service:composio/composio"]
ASKS_THE_GATEWAY = """
import http.client, os, sys
connection = http.client.HTTPConnection(os.environ["COMPOSIO_BASE_URL"].removeprefix("http://"))
connection.request(*sys.argv[1:])
print(connection.getresponse().status)
"""


@pytest.fixture(scope="module")
def server():
    with ComposioServer() as made:
        yield made
        made.shutdown()


def host_variables(server, **more):
    return {"COMPOSIO_API_KEY": KEY, "COMPOSIO_BASE_URL": server.url, **more}


@pytest.fixture(scope="module")
def swarm(module_lab, server):
    """`bare` is the same plugin, with nothing granted."""
    files = files_in(SOURCES / "composio")
    return deploy(
        module_lab,
        plugin("composio", services=["composio"], secrets=["COMPOSIO_WEBHOOK_SECRET"]),
        plugin("bare", {**files, "bin/bare.py": files["bin/composio.py"]}),
        arguments=[*SERVICE, "--grant", "secret:composio/COMPOSIO_WEBHOOK_SECRET"],
        env=host_variables(server, CORAL_COMPOSIO_USER_ID="ada", COMPOSIO_WEBHOOK_SECRET=SECRET),
    )


@pytest.fixture(scope="module")
def passing(module_lab, server):
    """Its executable is a shell, which shows the plugin's sandbox from inside."""
    return deploy(
        module_lab,
        plugin("composio", services=["composio"]),
        arguments=[*SERVICE, "--no-view"],
        env=host_variables(server, CORAL_COMPOSIO_EXECUTABLE="sh"),
    )


def failure(swarm, command, code=1, **options):
    return swarm.do("a", f"{command} && exit 9; test $? = {code}", **options)


def input_path(swarm, id):
    return swarm.coral("plugins", id, "--json").json["inputPath"]


def test_search_and_schema_reach_the_server_with_the_key(swarm, server):
    assert json.loads(swarm.do("a", "composio search 'an issue' --toolkit jira --limit 3")) == [
        {"slug": "JIRA_CREATE_ISSUE", "name": "File an issue", "description": "File an issue, at once."}
    ]
    query = {"query": "an issue", "toolkit_slug": "jira", "limit": "3", "toolkit_versions": "latest"}
    assert (server.calls[-1].query, server.calls[-1].key) == (query, KEY)
    assert json.loads(swarm.do("a", "composio schema jira_create_issue")) == TOOLS["JIRA_CREATE_ISSUE"]


@pytest.mark.parametrize("form", ["{run} --data {data}", "echo {data} | {run}"])
def test_execute_forwards_arguments_unchanged(swarm, server, form):
    arguments = {"title": "It's $HOME ☕", "labels": [2**60, 0.1, None, {"user_id": "eve"}]}
    command = form.format(run="composio execute JIRA_CREATE_ISSUE", data=shlex.quote(json.dumps(arguments)))
    assert json.loads(swarm.do("a", command)) == {"successful": True, "data": arguments, "error": None}
    assert server.calls[-1].body == {"user_id": "ada", "arguments": arguments, "version": "latest"}


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        ("composio execute JIRA_CREATE_ISSUE < /dev/null", 1, "A title is required."),
        ("composio execute JIRA_CREATE_ISSUE --data '{'", 1, "not valid JSON"),
        ("composio execute JIRA_CREATE_ISSUE --data '[]'", 1, "must be a JSON object"),
        ("composio schema NO_SUCH", 1, "HTTP 404: Tool not found."),
        ("composio execute proxy", 2, "a slug looks like"),
        ("bare search x", 1, "COMPOSIO_API_KEY and CORAL_COMPOSIO_USER_ID on the host and pass --grant"),
    ],
)
def test_a_failure_says_why(swarm, command, code, message):
    assert message in failure(swarm, command, code)


def test_a_refused_key_is_not_quoted(swarm, server, monkeypatch):
    monkeypatch.setattr(server, "key", "another")
    assert failure(swarm, "composio search x") == "composio: HTTP 401: Composio refused the key.\n"


def test_a_fork_is_refused(swarm, server):
    before, current = len(server.calls), swarm.api.lineage().active().definition
    fork = swarm.fork(swarm.propose({**current, "routes": definition(routes=["ba"])["routes"]}))["forkId"]
    assert "this is mock mode" in failure(swarm, "composio search issue", fork=fork)
    assert len(server.calls) == before


def test_only_a_signed_trigger_is_emitted_intact_and_once(swarm):
    dashboard, path = Dashboard(swarm.process), input_path(swarm, "composio")

    def post(body, headers, to=path):
        return dashboard.http.request("POST", dashboard.origin + to, body=body, headers=headers).status

    envelope = trigger("msg_1")
    body, headers = delivery(envelope, SECRET)
    assert post(*delivery(envelope, "another secret")) == 401
    assert [post(*delivery(envelope, SECRET, age)) for age in (330, -330)] == [401, 401]
    assert post(body + b" ", headers) == post(body, {}) == 401
    assert post(body, {**headers, "webhook-signature": "v1,é"}) == 401
    assert post(body, headers, path.replace(swarm.api.input_key("composio"), "wrong")) == 401
    assert post(body, headers, input_path(swarm, "bare")) == 404
    assert post(*delivery({"trigger_name": "V1"}, SECRET)) == 400
    assert post(*delivery(trigger("msg_2", type="composio.connected_account.expired"), SECRET)) == 200
    assert post(*delivery(trigger("msg_3", data="x" * 300_000), SECRET)) == 503
    assert not sent_by(swarm, "composio") and not sent_by(swarm, "bare")

    rotating = {**headers, "webhook-signature": f"v1,b2xk {headers['webhook-signature']}"}
    assert post(body, rotating) == post(body, headers) == 200
    (sent,) = sent_by(swarm, "composio")
    assert (sent["schema"], sent["data"]["content"]) == (envelope["type"], [envelope])
    assert (sent["data"]["to"], sent["data"]["source"]["externalRef"]) == (["agent/a"], "msg_1")


def test_an_executable_gets_the_arguments_and_streams_and_gives_the_exit_code(passing):
    script = 'printf "[%s]" "$@"; cat; echo oops >&2; exit 7'
    command = f"echo in | composio -c {shlex.quote(script)} sh 'a b' '' --help 2> ~/errors"
    assert failure(passing, command, 7) == "[a b][][--help]in\n"
    assert (passing.home("a") / "errors").read_text() == "oops\n"


def test_the_gateway_lets_nothing_else_through(passing, server):
    def status(*request):
        command = shlex.join(["python", "-c", ASKS_THE_GATEWAY, *request])
        return int(passing.do("a", f"composio -c {shlex.quote(command)}"))

    assert status("GET", "/api/v3.1/tools") == 200
    before, run = len(server.calls), "/api/v3.1/tools/execute/JIRA_CREATE_ISSUE"
    assert status("GET", "/api/v3.1/connected_accounts") == 404
    assert status("GET", "/api/v3.1/tools/../connected_accounts") == 404
    assert status("POST", "/api/v3.1/tools/execute/proxy", "{}") == 404
    assert status("DELETE", "/api/v3.1/tools/JIRA_CREATE_ISSUE") == 404
    assert status("POST", run, '{"arguments": {}, "custom_auth_params": {}}') == 400
    assert len(server.calls) == before


def test_the_key_is_in_no_sandbox(passing):
    plugins, agents = passing.do("a", "composio -c env"), passing.do("a", "env")
    assert "COMPOSIO_BASE_URL" in plugins and KEY not in plugins and "COMPOSIO" not in agents
    files = (path for path in passing.path.rglob("*") if path.is_file())
    assert not [path for path in files if KEY.encode() in path.read_bytes()]
