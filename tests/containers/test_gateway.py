"""Rule 4: keys stay on the host, and every call is screened, metered and capped."""

import json
import signal
import threading
import time

import pytest

from tests.lab import DUMMY_KEY, eventually
from tests.models import Fail, Say, model_server

MODEL = "claude-sonnet-4-5"
PATHS = {"messages": "/v1/messages", "responses": "/v1/responses", "chat": "/v1/chat/completions"}
CLIENT = f"""
import http.client, json, os, time
from concurrent.futures import ThreadPoolExecutor
def post(path="/v1/messages", method="POST", headers={{}}, raw=None, **fields):
    connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    body = raw or json.dumps({{"model": "{MODEL}", "max_tokens": 1000, "messages": [], **fields}})
    connection.request(method, path, body, headers)
    return connection, connection.getresponse()
def call(*arguments, **fields):
    _, response = post(*arguments, **fields)
    return {{"status": response.status, "headers": dict(response.headers), "text": response.read().decode()}}
"""


@pytest.fixture(scope="module")
def shared(module_lab):
    with model_server() as server:
        yield module_lab.start(module_lab.task(agents={"model": MODEL}), env=server.env), server


@pytest.fixture
def gateway(shared):
    shared[1].script = lambda seen: Say()
    shared[1].seen.clear()
    return shared


def call(run, *arguments, **fields):
    return run.python(f"{CLIENT}print(json.dumps(call(*{arguments!r}, **{fields!r})))").json


def hand(run, source):
    run.hand(f"python - <<'END'\n{CLIENT}{source}\nEND")


def charges(run):
    return [event["data"] for event in run.events("model.called")]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", PATHS)
def test_the_key_is_added_and_cached_tokens_are_priced_as_such(gateway, api, stream):
    run, server = gateway
    server.script = lambda seen: Say("ANSWER", tokens=(2000, 50_000, 300))
    sent = {
        "Authorization": "Bearer mine",
        "X-Api-Key": "mine",
        "OpenAI-Project": "other",
        "Host": "other.test",
    }
    answer = call(run, PATHS[api], headers=sent, stream=stream)
    assert answer["status"] == 200 and "ANSWER" in answer["text"] and "set-cookie" not in str(answer).lower()
    (seen,) = server.seen
    assert DUMMY_KEY in seen.headers["x-api-key" if api == "messages" else "authorization"]
    assert not {"Bearer mine", "mine", "other", "other.test"} & set(seen.headers.values())
    charge = charges(run)[-1]
    assert (charge["inputTokens"], charge["cacheReadTokens"], charge["outputTokens"]) == (52_000, 50_000, 300)
    assert charge["costUsd"] == pytest.approx((2000 * 3 + 50_000 * 0.3 + 300 * 15) / 1e6)
    assert not charge["estimated"] and charge["caller"] == "agent/agent-1"
    assert not (api == "chat" and stream and "prompt_tokens" in answer["text"])


def test_only_listed_paths_and_the_agents_models_pass(gateway):
    run, server = gateway
    for path in (
        "/v1/files",
        "/v1/messages/batches",
        "/v1/messages/../files",
        "http://other.test/v1/messages",
    ):
        assert call(run, path)["status"] == 404
    assert call(run, method="DELETE")["status"] == 404
    refused = call(run, model="claude-opus-4-1")
    assert refused["status"] == 403 and f"Use {MODEL}" in refused["text"]
    assert call(run, raw=f'{{"model": "{MODEL}", "model": "claude-opus-4-1"}}')["status"] == 403
    assert call(run, raw="not json")["status"] == 400
    assert run.python(CLIENT + "print(call(raw=' ' * (33 << 20))['status'])", code=None).text != "200\n"
    assert not server.seen
    assert [model["id"] for model in json.loads(call(run, "/v1/models", "GET")["text"])["data"]] == [MODEL]
    assert "claude-opus-4-1 for agent-1" in run.coral("status").text


def test_provider_side_tools_are_withheld_and_that_is_shown(gateway):
    run, server = gateway
    own = {"name": "edit", "input_schema": {"url": "http://docs.test"}}
    call(run, tools=[{"type": "web_search_20250305", "name": "web_search"}, own], mcp_servers=[{"url": "x"}])
    assert server.seen[0].body["tools"] == [own] and "mcp_servers" not in server.seen[0].body
    assert {"web_search_20250305", "mcp_servers"} <= {
        refusal["target"] for refusal in run.status()["refused"]
    }


def test_a_key_that_the_upstream_quotes_and_its_redirects_go_nowhere(gateway):
    run, server = gateway
    server.script = lambda seen: Fail(500, {"error": seen.headers})
    assert "[key]" in (text := call(run)["text"]) and DUMMY_KEY not in text
    with model_server() as elsewhere:
        server.script = lambda seen: Fail(307, {}, {"Location": elsewhere.env["ANTHROPIC_BASE_URL"]})
        assert "location" not in call(run)["headers"] and not elsewhere.seen


def test_an_answer_is_streamed_and_hanging_up_stops_the_model_and_is_charged(gateway):
    run, server = gateway
    cut, before = threading.Event(), len(charges(run))
    server.script = lambda seen: Say(
        tokens=(5000, 0, 9), midway=lambda seen: eventually(seen.hung_up) and cut.set()
    )
    source = "_, response = post(stream=True); print(response.readline()); time.sleep(1)"
    assert "message_start" in run.python(CLIENT + source).text
    assert cut.wait(10)
    (charge,) = eventually(lambda: charges(run)[before:])
    assert charge["estimated"] and charge["inputTokens"] == 5000 and 200 <= charge["outputTokens"] <= 1000


def test_a_stream_that_the_upstream_cuts_is_charged_and_looks_cut(gateway):
    run, server = gateway
    before = len(charges(run))
    server.script = lambda seen: Say(midway=lambda seen: 1 / 0)
    assert "IncompleteRead" in run.python(CLIENT + "call(stream=True)", code=1).text
    assert [charge["estimated"] for charge in charges(run)[before:]] == [True]


def test_a_rate_limit_is_a_wait_and_no_stall(lab):
    with model_server(lambda seen: Fail(429, headers={"Retry-After": 1})) as server:
        run = lab.start(lab.task(agents={"model": MODEL, "timeout": 2}), env=server.env)
        hand(run, "open('/home/coral/status', 'w').write(str(call()['status']))")
        eventually(lambda: len(server.seen) >= 5)
        assert run.status()["agents"][0]["state"] == "rate limited" and not run.events(
            "agent.sandbox.stopped"
        )
        server.script = lambda seen: Say()
        assert eventually(lambda: (run.home() / "status").read_text()) == "200" and len(charges(run)) == 1


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (Fail(401, {"error": f"bad key {DUMMY_KEY}"}), "rejected ANTHROPIC_API_KEY (401)"),
        (Fail(429, {"error": {"code": "insufficient_quota"}}), "has no credit left"),
        (None, "cannot be reached"),
    ],
)
def test_a_fault_that_waiting_cannot_mend_stops_the_run_with_its_reason(lab, answer, reason):
    with model_server(lambda seen: answer) as server:
        run = lab.start(lab.task(agents={"model": MODEL}), env=server.env if answer else {})
        hand(run, "call()")
        run.wait(code=1)
    assert reason in run.console and reason in run.status()["stop_detail"] and len(server.seen) <= 1
    assert DUMMY_KEY not in run.console + (run.path / "coral.log").read_text() and not charges(run)


@pytest.mark.parametrize(
    ("model", "env", "reason"),
    [
        (MODEL, {"CORAL_MAX_COST_USD": "0.1"}, "max_cost_usd"),
        ("local", {"CORAL_MAX_TOKENS": "7000"}, "max_tokens"),
    ],
)
def test_parallel_calls_pass_a_cap_by_one_call_at_most(lab, model, env, reason):
    with model_server(lambda seen: time.sleep(0.3) or Say(tokens=(10, 0, 1000))) as server:
        run = lab.start(lab.task(agents={"model": model}), env={**server.env, **env})
        hand(run, f"list(ThreadPoolExecutor(32).map(lambda _: call(model='{model}'), range(64)))")
        run.wait()
        assert len(server.seen) == len(charges(run)) == 7 and run.status()["stop_reason"] == reason
        run.coral("resume", env={**server.env, **env})
        assert len(server.seen) == 7 and run.status()["stop_reason"] == reason


def test_a_call_that_was_open_at_a_kill_is_charged_once(lab):
    with model_server() as server:
        run = lab.start(lab.task(agents={"model": MODEL}), env=server.env)
        call(run)
        server.script = lambda seen: Say(midway=lambda seen: eventually(seen.hung_up))
        hand(run, "call(stream=True, system='x' * 30_000)")
        eventually(lambda: len(server.seen) == 2)
        for _ in range(2):
            run.process.send_signal(signal.SIGKILL)
            run.process.wait()
            run.resume(env=server.env)
    settled, lost = charges(run)
    assert not settled["estimated"] and lost["estimated"] and lost["inputTokens"] >= 10_000
    assert run.status()["spent"]["cost_usd"] == pytest.approx(settled["costUsd"] + lost["costUsd"])
    run.coral("verify")


def test_what_the_upstream_did_not_serve_costs_nothing_and_is_waited_out(gateway):
    run, server = gateway
    before = len(charges(run))
    limited = {"type": "response.failed", "response": {"error": {"code": "rate_limit_exceeded"}}}

    def refuse_in_band(seen):
        seen.write(b"data: %s\n\n" % json.dumps(limited).encode())
        seen.write(b"")
        raise EOFError

    answers = iter([None, Say(midway=refuse_in_band), Say()])
    server.script = lambda seen: next(answers)
    assert "rate_limit_exceeded" in call(run, "/v1/responses", stream=True)["text"]
    assert len(server.seen) == 2 and len(charges(run)) == before
    hand(run, "call('/v1/responses', stream=True)")
    eventually(lambda: run.status()["agents"][0]["state"] == "rate limited")
    eventually(lambda: len(charges(run)) == before + 1)


def test_a_call_that_is_given_up_before_its_answer_begins_is_cut_off(gateway):
    run, server = gateway
    cut = threading.Event()
    server.script = lambda seen: eventually(seen.hung_up) and cut.set()
    run.python(CLIENT + "import signal; signal.alarm(1); call(stream=True)", code=None)
    assert cut.wait(10)
