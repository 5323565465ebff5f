import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral.gateway.apis import CHAT, MESSAGES, RESPONSES
from coral.gateway.metering import Meter, Usage
from coral.gateway.prices import cost_of
from coral.gateway.screening import Rejection, screen
from coral.gateway.upstreams import Upstream

URL = "http://data.test/secret"
OWN = {"type": "function", "name": "shell", "parameters": {"url": URL}}


def passed(api, research=False, **fields):
    return json.loads(screen(api, json.dumps({"model": "m", **fields}).encode(), ["m"], research).body)


def user(block):
    return [{"role": "user", "content": [block]}]


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        *((MESSAGES, {"tools": [{"type": f"{kind}_20250910"}]}) for kind in ("web_fetch", "code_execution")),
        (MESSAGES, {"mcp_servers": [{"url": URL}]}),
        *((RESPONSES, {"tools": [{"type": kind}]}) for kind in ("web_search", "code_interpreter", "mcp")),
        (RESPONSES, {"input": [{"type": "additional_tools", "tools": [{"type": "web_search"}]}]}),
        (RESPONSES, {"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}),
        (CHAT, {"web_search_options": {}}),
    ],
)
def test_provider_side_tools_pass_only_with_research(api, fields):
    assert passed(api, True, **fields) == {"model": "m", **fields}
    kept = json.dumps(passed(api, **fields))
    assert not any(word in kept for word in ("web_", "code_", "mcp"))


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (MESSAGES, {"messages": user({"type": "image", "source": {"type": "url", "url": URL}})}),
        (MESSAGES, {"messages": user({"type": "tool_result", "content": [{"source": {"url": URL}}]})}),
        (MESSAGES, {"messages": user({"tool": {"definition": {"type": "web_search_20250305"}}})}),
        (RESPONSES, {"input": user({"type": "input_file", "file_url": URL})}),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": [{"image_url": URL}]}]}),
        (CHAT, {"messages": user({"type": "image_url", "image_url": {"url": URL}})}),
    ],
)
def test_the_provider_fetches_nothing_without_research(api, fields):
    assert passed(api, True, **fields) == {"model": "m", **fields}
    with pytest.raises(Rejection):
        passed(api, **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "r"},
        {"background": True},
        {"n": 9},
        {"input": user({"file_id": "f"})},
        {"input": [{"id": "m", "type": None}]},
    ],
)
def test_stored_state_and_unmetered_modes_never_pass(fields):
    with pytest.raises(Rejection):
        passed(RESPONSES, True, **fields)


def test_what_could_redirect_a_router_or_read_the_operators_files_never_passes():
    fields = {
        "api_base": URL,
        "models": ["other"],
        "fallbacks": ["other"],
        "tools": [{"type": "file_search"}, {"type": "code_interpreter", "container": "c"}],
    }
    assert passed(RESPONSES, True, **fields) == {"model": "m"}


def test_anthropics_client_toolsets_pass_and_its_advisor_does_not():
    own = [{"type": f"{kind}_toolset_20260801"} for kind in ("browser", "computer")]
    assert (
        passed(MESSAGES, tools=[*own, {"type": "mcp_toolset"}, {"type": "advisor_20260301"}])["tools"] == own
    )


def test_ordinary_requests_pass_unchanged():
    blocks = [{"type": "tool_use", "input": {"url": URL}}, {"image_url": {"url": "data:image/png;base64,AA"}}]
    fields = {
        "tools": [OWN],
        "messages": [{"role": "user", "content": blocks}],
        "temperature": 0.25,
        "seed": 2**63,
    }
    assert passed(CHAT, **fields) == {"model": "m", **fields}


KEYS = st.sampled_from(
    [
        "tools",
        "type",
        "content",
        "url",
        "usage",
        "delta",
        "choices",
        "message",
        "iterations",
        "output",
        "input",
    ]
)
VALUES = st.recursive(
    st.none() | st.integers() | KEYS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner)
)


@given(st.sampled_from([MESSAGES, RESPONSES, CHAT]), st.dictionaries(KEYS, VALUES))
def test_any_request_is_passed_or_rejected_and_any_answer_is_metered(api, fields):
    try:
        assert passed(api, **fields)["model"] == "m"
    except Rejection as rejection:
        assert rejection.status in (400, 403)
    meter = Meter(api, False)
    line = b"data: %s\n" % json.dumps(fields).encode()
    assert meter.read_lines(line) == line and min(vars(meter.usage()).values()) >= 0


def metered(api, *events):
    meter = Meter(api, False)
    meter.read_lines(b"".join(b"data:%s\r\n\r\n" % json.dumps(event).encode() for event in events))
    return meter


def test_anthropics_counts_add_the_cache_and_a_compaction_round():
    cache = {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 30}
    first = {"input_tokens": 5, **cache, "cache_creation": {"ephemeral_1h_input_tokens": 20}}
    rounds = [{"input_tokens": 9000, "output_tokens": 500}, {"input_tokens": 5, "output_tokens": 7, **cache}]
    last = {
        "input_tokens": 0,
        "output_tokens": 7,
        "iterations": rounds,
        "server_tool_use": {"web_search_requests": 2},
    }
    meter = metered(
        MESSAGES,
        {"type": "message_start", "message": {"usage": first}},
        {"type": "message_delta", "usage": last},
    )
    assert meter.exact and meter.usage() == Usage(9135, 100, 30, 20, 507, 2)
    listed = 9005 * 3 + 100 * 0.3 + 10 * 3.75 + 20 * 6 + 507 * 15 + 2 * 10_000
    assert cost_of("claude-sonnet-4-5", meter.usage()) == pytest.approx(listed / 1e6)


def test_a_request_keeps_its_numbers_and_characters():
    schema = {"maximum": 2**70, "minimum": -0.1, "title": "\0\u2028\U0001f600"}
    assert passed(CHAT, tools=[{**OWN, "parameters": schema}])["tools"][0]["parameters"] == schema


@pytest.mark.parametrize(
    "value",
    [b"NaN", b"1e999", b'"\\ud800"', b'"\xff"', b"[" * 500_000, b'[{"name":"a","tools":' * 50_000],
    ids=lambda value: repr(value[:9]),
)
def test_a_request_that_is_not_plain_json_is_rejected(value):
    with pytest.raises(Rejection) as rejection:
        screen(CHAT, b'{"model": "m", "tools": [{"name": "a", "parameters": %s}]}' % value, ["m"], False)
    assert rejection.value.status == 400


def test_a_stream_with_no_count_is_estimated_from_its_text():
    meter = metered(CHAT, *[{"choices": [{"delta": {"content": "x" * 30}}]}] * 10)
    assert not meter.exact and meter.usage().output == 100


def test_prices_follow_the_tier_and_an_unknown_model_has_none():
    usage = Usage(input=1000, output=100)
    assert cost_of("openai/gpt-5.5", usage, "priority") > cost_of("gpt-5.5", usage) > 0
    assert cost_of("my-local-model", usage) is None


@pytest.mark.parametrize(
    ("key", "url", "fault"),
    [
        (" sk-dummy\r\n", "http://localhost:1/v1/", None),
        ("", "http://[::1]:1", None),
        ("", "", "is not set"),
        ("sk-dummy", "localhost:1", "must be an address"),
        ("sk-dummy", "http://me:sk-dummy@localhost", "with no login"),
        ("\u201csk-dummy\u201d", "http://localhost", "Copy it again"),
    ],
)
def test_an_upstream_as_people_export_it(monkeypatch, key, url, fault):
    monkeypatch.setenv("ANTHROPIC_API_KEY", key)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    upstream = Upstream("anthropic")
    if fault:
        assert fault in upstream.fault() and "sk-dummy" not in upstream.fault()
    else:
        assert upstream.fault() is None and upstream.url.endswith(":1/v1")
