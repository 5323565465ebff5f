import contextlib
import io
import socket
import threading
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from coral.errors import Refused
from coral.sandbox import files, paths
from coral.sandbox.channel import DATA, FRAME, MAX_STREAMS, OPEN, WINDOW, Channel, start_thread
from coral.sandbox.grading.link import Link
from coral.sandbox.wire import CHUNK, Disconnected, Malformed, Wire
from coral.swarm import composing


@contextlib.contextmanager
def connected(**handlers):
    near, far = socket.socketpair()
    ours, theirs = (
        Channel(Wire(near.recv, near.sendall), {}, host=False),
        Channel(Wire(far.recv, far.sendall), handlers, host=True),
    )
    with near, far:
        start_thread(ours.pump), start_thread(theirs.pump)
        yield ours
        near.shutdown(socket.SHUT_RDWR), ours.shut_down(), theirs.shut_down()


def echo(stream, _request):
    while data := stream.read(CHUNK):
        stream.write(data)


def test_bytes_arrive_whole_and_in_order():
    data = bytes(range(256)) * (WINDOW // 50)
    with connected(echo=echo) as channel, channel.open("echo") as stream:
        start_thread(lambda: (stream.write(data), stream.end()))
        assert stream.read_exactly(len(data)) == data and stream.read(1) == b""


def test_no_turn_can_begin_while_its_composer_is_still_being_started():
    started = []

    def standby(stream, request):
        time.sleep(0.05)
        started.append(request["argv"])
        stream.send()

    with connected(standby=standby) as channel:
        sandbox = SimpleNamespace(channel=channel, deadline=lambda *_: contextlib.nullcontext())
        composing.stand_by(sandbox, "context.py")
        assert started == [paths.COMPOSERS["context.py"]]


def test_a_stream_that_nobody_reads_blocks_only_its_own_writer():
    release = threading.Event()
    with connected(
        stall=lambda stream, _: (release.wait(), stream.read_exactly(3 * WINDOW)),
        ping=lambda s, r: s.send(**r),
    ) as channel:
        writer = start_thread(channel.open("stall").write, bytes(3 * WINDOW))
        assert channel.ask("ping", n=1) == {"n": 1}
        writer.join(0.1)
        assert writer.is_alive()
        release.set(), writer.join(10)
        assert not writer.is_alive()


def test_too_many_open_requests_and_unknown_ones_are_refused():
    with connected(echo=echo) as channel:
        with pytest.raises(Refused, match="No such request"):
            channel.ask("other")
        streams = [channel.open("echo") for _ in range(MAX_STREAMS + 1)]
        with pytest.raises(Refused, match="open at once"):
            streams[-1].receive()


def test_shutting_down_wakes_a_reader():
    with connected(echo=echo) as channel:
        stream = channel.open("echo")
        threading.Timer(0.05, channel.shut_down).start()
        with pytest.raises(Disconnected):
            stream.receive()


def host_reading(data, **handlers):
    return Channel(Wire(io.BytesIO(data).read, len), handlers, host=True)


def test_a_peer_that_ignores_the_window_is_cut_off():
    channel = host_reading((FRAME.pack(DATA, 1, CHUNK) + bytes(CHUNK)) * (WINDOW // CHUNK + 1))
    channel.open("anything")
    with pytest.raises(Malformed, match="window"):
        channel.pump()


@given(
    st.lists(st.tuples(st.integers(0, 6), st.integers(0, 4), st.binary(max_size=12)), max_size=8),
    st.binary(max_size=12),
)
def test_any_frames_end_in_nothing_worse_than_malformed(frames, tail):
    called = []
    data = FRAME.pack(OPEN, 2, 0) + b"".join(
        FRAME.pack(kind, number, len(body)) + body for kind, number, body in frames
    )
    channel = host_reading(data + tail, op=lambda *_: called.append(True))
    with contextlib.suppress(Malformed):
        channel.pump()
    channel.shut_down()
    assert not called


@pytest.mark.parametrize("body", [b"[]", b"\xff", b"[" * 100_000, b'{"n": ' + b"9" * 5000 + b"}"])
def test_a_message_must_be_a_json_object(body):
    buffer = io.BytesIO()
    Wire(None, buffer.write).send_packet(0, body)
    with pytest.raises(Malformed):
        Wire(io.BytesIO(buffer.getvalue()).read, None).receive()


def test_an_oversized_packet_is_refused_before_it_is_read():
    with pytest.raises(Malformed, match="over the limit"):
        Wire(io.BytesIO(b"\0\xff\xff\xff\xff").read, None).receive()


def test_a_submissions_container_can_return_only_what_was_shared(tmp_path):
    shared, other = tmp_path / "shared", tmp_path / "other"

    def get(stream, _request):
        sender = files.FileSender(stream.write)
        for folder in (shared, other):
            sender.add(files.FILE, f"{folder}/made"[1:], 1)
        sender.finish()

    with connected(get=get) as channel:
        Link(channel, [], sealed=True).fetch_changes([str(shared)])
    assert (shared / "made").exists() and not other.exists()
