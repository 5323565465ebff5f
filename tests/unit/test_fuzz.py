"""Whatever one of our parsers is given, it gives a value or its own error, within its bounds."""

import contextlib
import copy
import io
import json
import os
import struct
import tempfile
import time
import zlib
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from coral import json_text, yaml_text
from coral.agents.turn import Turn
from coral.blueprint import snapshot
from coral.blueprint.definition import all_keys
from coral.blueprint.loader import load_blueprint
from coral.blueprint.swarm import Swarm
from coral.blueprint.team import check_team
from coral.errors import CoralError, Refused
from coral.gateway.apis import CHAT, MESSAGES, RESPONSES
from coral.gateway.metering import Meter
from coral.gateway.screening import Rejection, screen
from coral.harnesses import HARNESSES
from coral.harnesses.base import Setup
from coral.ledger.chain import canonical
from coral.network.policy import Policy
from coral.network.proxy import Proxy
from coral.sandbox import channel, files, wire
from coral.sandbox.agent import parser
from coral.sandbox.grading import values
from coral.sharing.documents import Document
from coral.store import packs, patches
from coral.text import format_size, parse_size
from coral.types import Attempt
from coral.web import diffs
from tests.swarms import definition
from tests.unit.test_channel import host_reading
from tests.unit.test_store import BLOB, Pack

APIS = st.sampled_from([MESSAGES, RESPONSES, CHAT])
PIECES = st.lists(st.integers(1, 40), min_size=1, max_size=4)
ODD = st.sampled_from(
    [
        None,
        True,
        0,
        -1,
        10**30,
        1e308,
        0.5,
        "",
        "\0",
        "é",
        "'",
        "~nobody-here/x",
        "a" * 300,
        [],
        {},
        [[]],
        {"": {}},
    ]
)


def joined(*words, most=12):
    """Text made of a grammar's own words, which gets further into a parser than noise does."""
    return st.lists(st.sampled_from(words), max_size=most).map(words[0][:0].join)


@st.composite
def damaged(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.sampled_from([0, 1, 1, 4, 999]))] = draw(st.binary(max_size=3))
    return bytes(data)


def places_in(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, each in inner for place in [(*path, key), *places_in(each, (*path, key))]]


@st.composite
def altered(draw, *samples):
    """One of these, with an odd value somewhere in it."""
    holder = value = copy.deepcopy(draw(st.sampled_from(samples)))
    *parents, last = draw(st.sampled_from(places_in(value)))
    for key in parents:
        holder = holder[key]
    holder[last] = copy.deepcopy(draw(ODD))
    return value


def trickle(data, sizes):
    """A `read` that gives the bytes in pieces of these sizes."""
    source = io.BytesIO(data)
    return lambda most: source.read(min(most, sizes[source.tell() % len(sizes)]))


FRAMES = st.tuples(
    st.sampled_from([channel.DATA] * 4 + [channel.END, channel.CLOSE, channel.CREDIT]),
    st.sampled_from([1, 3, 5]),
    st.binary(max_size=9),
)


@given(st.lists(FRAMES, max_size=12), PIECES, st.sampled_from([b"", b"\2\0\0\0\1\0\0\0\5cut"]))
def test_each_stream_gets_its_own_whole_frames_however_the_pipe_splits_them(frames, sizes, tail):
    data = b"".join(channel.FRAME.pack(kind, number, len(body)) + body for kind, number, body in frames)
    host = channel.Channel(wire.Wire(trickle(data + tail, sizes), len), {}, host=True)
    streams = [host.open("op"), host.open("op")]
    host.pump(), host.shut_down()
    for stream in streams:
        own = [(kind, body) for kind, number, body in frames if number == stream.number]
        kept = own[: [*(kind for kind, _ in own), channel.CLOSE].index(channel.CLOSE)]
        assert stream.read(1000) == b"".join(body for kind, body in kept if kind == channel.DATA)


@given(st.integers(0, 7), st.integers(0, 2**32 - 1) | st.integers(wire.CHUNK - 1, wire.CHUNK + 1))
def test_a_frame_is_judged_by_its_header_alone(kind, size):
    is_valid = 1 <= kind <= 5 and size <= 65536
    with contextlib.nullcontext() if is_valid else pytest.raises(wire.Malformed):
        (host := host_reading(channel.FRAME.pack(kind, 2, size))).pump()
        host.shut_down()


@given(damaged(b'\0\0\0\0\x14{"op": "op", "n": 1}'), PIECES)
def test_a_damaged_request_is_answered_refused_or_dropped(data, sizes):
    answer = io.BytesIO()
    wire.serve(wire.Wire(trickle(data, sizes), answer.write), {"op": lambda own, asked: own.send(**asked)})
    with contextlib.suppress(Refused) if answer.getvalue() else pytest.raises(wire.Disconnected):
        assert isinstance(wire.Wire(io.BytesIO(answer.getvalue()).read, None).receive(), dict)


@given(joined(b"\n", b"a", b"\r", b"bc", most=30), PIECES)
def test_lines_do_not_depend_on_how_their_bytes_arrive(data, sizes):
    lines, read = wire.Lines(), trickle(data, sizes)
    found = [line for piece in iter(lambda: read(99), b"") for line in lines.add(piece)]
    assert [*found, lines.unfinished] == data.split(b"\n")


def files_stream():
    sender = files.FileSender((spool := io.BytesIO()).write)
    sender.add_bytes("a/b", b"12345"), sender.add_bytes("l", b"../out", files.LINK)
    sender.add_bytes("l/c", b"678", files.EXECUTABLE), sender.add(files.FOLDER, "a/b/d")
    sender.add(files.REMOVE, "a"), sender.finish()
    return spool.getvalue()


@given(damaged(files_stream()))
def test_a_damaged_stream_of_files_stays_under_its_root_and_its_limits(data):
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(scratch, "root")).mkdir(), (outside := Path(scratch, "out")).mkdir()
        source, opened = wire.Wire(io.BytesIO(data).read, None), len(os.listdir("/proc/self/fd"))
        with contextlib.suppress(Refused, wire.Malformed, wire.Disconnected):
            files.receive_files(source, str(root), keep_link=files.any_link, max_bytes=20, max_files=5)
        assert sorted(os.listdir(scratch)) == ["out", "root"] and not os.listdir(outside)
        assert sum(status.st_size for path, status in files.walk(scratch) if os.path.isfile(path)) <= 20
        assert len(os.listdir("/proc/self/fd")) <= opened


def pack_of(*contents):
    pack = Pack()
    for content in contents:
        pack.add(BLOB, content)
    return struct.pack(">4sII", b"PACK", 2, len(contents)) + b"".join(pack.objects)


@given(st.lists(st.integers(0, 20_000), max_size=4), st.integers(-1, 1))
def test_a_pack_passes_exactly_when_its_content_fits(sizes, spare):
    pack, limit = io.BytesIO(pack_of(*map(bytes, sizes))), max(sum(sizes) + spare, 0)
    with contextlib.nullcontext() if sum(sizes) <= limit else pytest.raises(Refused, match="over the limit"):
        assert packs.count_objects(pack, limit) == len(sizes)


@given(damaged(pack_of(b"one", bytes(300)) + b"\x73" + bytes(20) + zlib.compress(b"\3\x80\1")), st.booleans())
def test_a_damaged_pack_is_measured_or_refused(data, with_delta):
    pack = io.BytesIO(data[:11] + b"\3" + data[12:] if with_delta else data)
    with contextlib.suppress(Refused):
        assert all(size >= 0 for _, size in packs.objects(pack))
        assert packs.count_objects(pack, 1000) <= 3


ARRAY = {"array": ["<f8", [1], [0, 8]]}
NO_BYTES = {"array": ["<f8", [10**5, 0], [0, 0]]}


@given(altered([ARRAY, {"tuple": [1]}, {"dict": [["a", {"bytes": [8, 9]}]]}]))
@example({"tuple": NO_BYTES})
def test_no_encoding_decodes_to_far_more_than_was_sent(tree):
    text = json.dumps(tree).encode()
    with contextlib.suppress(wire.Malformed):
        assert sum(map(len, values.encode(values.decode(text, bytes(9))))) < 2 * len(text) + 9


YAML_WORDS = (
    *(
        "a",
        ": ",
        "\n",
        "  ",
        "- ",
        "? ",
        "[",
        "]",
        "{",
        "}",
        ", ",
        "&x ",
        "*x",
        "<<: ",
        "|\n",
        "#",
        "---\n",
        "'",
    ),
    *(
        "!!int ",
        "!!float ",
        "!!bool ",
        "!!set ",
        "!!binary ",
        "!!null ",
        "0x",
        "0",
        "1",
        ":",
        "e9",
        ".nan",
        "=",
    ),
    *('"\\U00110000"', '"\\UFFFFFFFF"', '"\\ud800"', '"\\0"', "f" * 3600, "%YAML 1.", "9" * 5000, "\t", "é"),
)


@settings(max_examples=400)
@given(st.sampled_from(["", "a: ", "a: 0x", "[", '"\\ud800": ']), joined(*YAML_WORDS, most=6))
@example("a: 0x", "f" * 3600)
def test_any_yaml_gives_what_a_ledger_can_hold_or_a_message_with_its_place(start, rest):
    try:
        value, _ = yaml_text.parse((start + rest).encode(), "file")
    except CoralError as error:
        assert str(error).startswith("file")
    else:
        json_text.check(value, canonical(value))


TEXT = st.text(st.characters(codec="utf-8", min_codepoint=1), max_size=6) | joined(
    "0", "1", ":", "-", ".", "x"
)
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@given(PLAIN, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_other_programs_write_reads_back_as_it_was(value, encoding):
    assert repr(json_text.parse(json.dumps(value, ensure_ascii=False).encode(encoding), "f")) == repr(value)
    assert repr(yaml_text.parse(yaml.safe_dump(value, sort_keys=False).encode(encoding), "f")[0]) == repr(
        value
    )


@given(
    damaged(b'{"a": [1e308, "\\ud83d\\ude00", {"a": null, "b": -0}]}')
    | joined(b"[", b"]", b"NaN", b"9" * 3000)
)
def test_any_json_gives_what_a_ledger_can_hold_or_a_refusal(data):
    with contextlib.suppress(Refused):
        value = json_text.parse(data, "file")
        assert json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode()) == value


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    (folder / "task.yaml").write_text("task: {name: a, description: b}")
    with mock.patch.dict(os.environ, XDG_CONFIG_HOME=str(folder)):
        yield folder


OVERRIDES = st.builds(
    "{}{}={}".format,
    st.sampled_from([*all_keys(), "agents", "agents.runtime_options", "task"]),
    st.sampled_from(["", "", "", ".a", ".a" * 2000]),
    ODD.map(json.dumps)
    | st.sampled_from(["${task}", "${task.name}", "${agents.count}", "[a]", "[{}]", "1e-6"]),
)


@settings(max_examples=300)
@given(st.lists(OVERRIDES, min_size=1, max_size=2))
@example(["preset=~nobody-here/x"])
def test_any_overrides_give_a_definition_or_a_message(task, overrides):
    with contextlib.suppress(CoralError):
        blueprint = load_blueprint(task, overrides)
        check_team(blueprint.definition, blueprint.origins)
        canonical(blueprint.definition.model_dump())


PLUGIN = {"id": "p", "command": "p", "commit": "1" * 40, "exposedTo": ["a"], "env": {"A": "b"}, "other": 1}


@settings(max_examples=200)
@given(altered(definition(plugins=[PLUGIN], grader={"args": {"a": 1}}, sandbox={"memory": "1G", "gpus": 0})))
def test_any_definition_of_a_swarm_is_refused_or_stored_without_loss(data):
    with contextlib.suppress(Refused):
        swarm = snapshot.validate(Swarm, data, "file", [])
        assert list(swarm.problems()) or Swarm.model_validate(json.loads(canonical(swarm.stored()))) == swarm


FRONT_WORDS = (
    "claim: ",
    "status: ",
    "evidence: ",
    "{attempt: 1234e56, score_delta: ",
    "confirmed",
    *YAML_WORDS,
)


@given(joined(*FRONT_WORDS, most=6), st.sampled_from(["\n---\nBody", "}\n---", ""]))
@example("claim: 0x" + "f" * 3600, "\n---\n")
@example('claim: "\\UFFFFFFFF"', "\n---\n")
def test_no_note_stops_the_others_from_being_listed(front, end):
    note, attempt = Document("n.md", f"---\n{front}{end}", 0), Attempt("1" * 40, "a", "t", score=1.0)
    shown = [note.title, note.field("status"), note.front, *note.doubts(lambda _: attempt)]
    assert json.dumps(shown, ensure_ascii=False, allow_nan=False).encode() and note.text.endswith(note.body)


@given(joined("1", "0", ".", "5", " ", "k", "G", "i", "B", "e", "-", ",", "٣", "9" * 17, most=5))
def test_any_text_is_a_size_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert parse_size(text) >= 0 and "-" not in text and "," not in text and "e" not in text


@given(st.integers(0, 2**49))
def test_a_size_as_it_is_shown_reads_back(size):
    assert parse_size(format_size(size).lower()) == pytest.approx(size, rel=1e-3, abs=1)


@given(APIS, damaged(b'{"model": "m", "max_tokens": 9, "stream": true, "tools": [{"type": "web_search"}]}'))
def test_a_damaged_model_request_is_rejected_or_passes_without_its_search(api, raw):
    with contextlib.suppress(Rejection):
        screened = screen(api, raw, ["m"], False)
        assert 0 < screened.max_output <= 10**7 and json.loads(screened.body)["model"] == "m"
        assert {"type": "web_search"} not in (json.loads(screened.body).get("tools") or [])


USAGE = {"input_tokens": 9, "output_tokens": 4, "input_tokens_details": {"cached_tokens": 5}}
ANSWERS = (
    {"type": "message_delta", "delta": {"text": "a"}, "usage": {**USAGE, "iterations": [USAGE]}},
    {"type": "response.completed", "response": {"usage": USAGE, "output": [{"type": "web_search_call"}]}},
    {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}], "usage": USAGE, "service_tier": "x"},
)


@given(APIS, st.lists(altered(*ANSWERS), min_size=1, max_size=2), st.binary(max_size=9))
def test_any_answer_passes_unchanged_and_its_counts_add_up(api, events, noise):
    streamed, whole = Meter(api, False), Meter(api, False)
    lines = b"".join(b"data: %s\r\n\r\n" % json.dumps(event).encode() for event in events) + b"data:" + noise
    assert streamed.read_lines(lines) == lines
    whole.read_whole(json.dumps(events[0]).encode())
    for usage in (streamed.usage(), whole.usage()):
        assert all(type(count) is int and 0 <= count < 2**44 for count in vars(usage).values())
        assert usage.cache_read + usage.cache_write <= usage.input


def proxy_status(data, sizes=(65536,)):
    """No host is listed, so nothing is looked up or dialled."""
    answer, policy = io.BytesIO(), Policy([], lambda *_, **__: pytest.fail("it looked a name up"))
    Proxy(policy, lambda *_: None)(SimpleNamespace(read=trickle(data, sizes), write=answer.write), {})
    return int(answer.getvalue().split()[1])


@given(
    damaged(b"GET http://u:p@a.test:80/p?q HTTP/1.1\r\nA: b\r\n\r\n")
    | joined(b"a.test", b":", b"[", b"]", b"@", b"99999", b"/", b"%", b"-1").map(
        b"CONNECT %s HTTP/1.1\r\n\r\n".__mod__
    ),
    PIECES,
)
def test_any_proxy_request_is_answered_the_same_however_it_arrives(data, sizes):
    assert proxy_status(data, sizes) == proxy_status(data) in (400, 403)


@pytest.mark.parametrize(("spare", "status"), [(0, 403), (-1, 400)])
def test_a_proxy_requests_head_has_an_exact_limit(spare, status):
    assert (
        proxy_status(b"GET http://a.test/ HTTP/1.1\r\nA: ".ljust(65532 - spare, b"a") + b"\r\n\r\n") == status
    )


HEADS = [
    b"diff --git a/f b/g\n%s\n@@ -1 +1 @@\n" % fact for fact in (b"new file mode 1", b'rename to "g\\303"')
]
LINES = (b"@@ -1,2 +3 @@\n", b"+a\n", b"-<\n", b" c\n", b"\n", b"\xff", b"\0" * 600, b"+" + b"x" * 70_000)


@given(joined(*HEADS, *LINES, most=20).map(HEADS[0].__add__))
def test_any_patch_is_shown_within_a_page(patch):
    short = patches.abridge(io.BytesIO(patch), 1000)
    count = (b"\n" + patch).count(b"\ndiff --git ")
    assert len(short) < 4200 * count and f"\n{short}".count("\ndiff --git ") == count
    shown, named, more = diffs.Budget().files(patch.decode(errors="backslashreplace"))
    assert len(shown) + len(named) + more == count
    assert sum(len(row[3]) for file in shown for row in file.rows) < 150_000
    for file in shown:
        diffs.unquoted(file.path or "")


COMMAND_WORDS = (
    "eval",
    "log",
    "attempts",
    "show",
    "heartbeat",
    "add",
    "notes",
    "set",
    "-m",
    "-n",
    "-r",
    "-h",
    "--",
)


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from([*COMMAND_WORDS, "--top", "--re", "--all=", "-mx", "1", "-", "", "%s", "\udcff"]),
        max_size=5,
    )
)
def test_no_command_line_of_an_agents_ends_its_supervisor(words):
    with contextlib.suppress(Refused, parser.Help):
        assert json.dumps(parser.parse(words)["command"])


CALL = {"id": "1", "name": "shell", "input": {"command": "ls"}, "arguments": {"command": "ls", "args": ["a"]}}
OUTPUT = {
    "claude_code": (
        {"type": "system", "subtype": "init", "session_id": "s"},
        {
            "type": "assistant",
            "message": {"content": [{"type": "tool_use", **CALL}, {"type": "text", "text": "a"}]},
        },
        {
            "type": "user",
            "message": {"content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
        },
    ),
    "codex": (
        {
            "type": "item.completed",
            "item": {"type": "command_execution", "id": "1", "aggregated_output": "a"},
        },
        {"type": "item.completed", "item": {"type": "agent_message", "text": "a"}},
    ),
    "builtin": (
        {"role": "assistant", "content": "a", "thinking": [{"thinking": "b"}], "tool_calls": [CALL]},
        {"role": "tool", "content": "a", "tool_call_id": "1", "is_error": False},
    ),
    "opencode": (
        {"type": "tool_use", "sessionID": "s", "part": {"callID": "1", "tool": "t", "state": CALL}},
    ),
    "pi": (
        {"type": "message_end", "message": {"role": "assistant", "content": [{"type": "text", "text": "a"}]}},
    ),
    "cursor_agent": (
        {
            "type": "tool_call",
            "subtype": "completed",
            "call_id": "1",
            "tool_call": {"a": {"result": {"success": {}}}},
        },
    ),
    "kiro": (
        {
            "type": "sessionUpdate",
            "data": {"update": {"status": "failed", "toolCallId": "1", "content": "a"}},
        },
    ),
}


@pytest.mark.parametrize("name", OUTPUT)
@settings(max_examples=50)
@given(st.data())
def test_any_line_that_a_harness_prints_becomes_steps_of_text(name, data):
    harness, steps = HARNESSES[name](Setup()), []
    assert all(list(harness.read(sample)) for sample in OUTPUT[name])
    turn, line = Turn(None, harness, steps.append, bool), json.dumps(data.draw(altered(*OUTPUT[name])))
    read = trickle(line.encode() + b"\n" + b"[" * 2000 + b"\n", [7, 2000])
    for piece in iter(lambda: read(9999), b""):
        turn._read_output(wire.STDOUT, piece)
    assert all(type(text) is str for step in steps for text in (step.text, step.id, step.tool))
    assert steps[-1].kind == "output"


@pytest.mark.parametrize(
    "parse",
    [
        lambda task: yaml_text.parse(b"1" * 60_000 + b"x", "file"),
        lambda task: yaml_text.parse(b"1:" * 200_000 + b"1", "file"),
        lambda task: proxy_status(b"GET http://a.test/ HTTP/1.1\r\nA:" + b" " * 65_000 + b"\0\r\n\r\n"),
        lambda task: load_blueprint(
            task, ["agents.runtime_options.command=" + "${task.tips}" * 200, "task.tips=" + "a" * 10_000]
        ),
    ],
    ids=["digits", "base 60", "spaces in a header", "a long command"],
)
def test_no_input_takes_time_that_grows_with_its_square(task, parse):
    began = time.thread_time()
    with contextlib.suppress(CoralError):
        parse(task)
    assert time.thread_time() - began < 3
