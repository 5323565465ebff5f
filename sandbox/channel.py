"""Many streams over one byte pipe, each with its own back-pressure. Both ends run this code.

A frame is a kind (1 byte), a stream id (4), a size (4) and that many bytes. The host opens odd ids and
the sandbox even ones. A sender may have WINDOW unread bytes on a stream, so the reader never blocks on
a slow stream and a peer can make it buffer at most WINDOW bytes for each of MAX_STREAMS.
"""

from __future__ import annotations

import struct
import threading

from coral.sandbox.wire import CHUNK, Disconnected, Malformed, Wire, serve

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from coral.sandbox.wire import Message

    Handlers = Mapping[str, Callable[["Stream", Message], None]]

OPEN, DATA, END, CLOSE, CREDIT = range(1, 6)
FRAME = struct.Struct(">BII")
WINDOW = 512 * 1024
MAX_STREAMS = 128


def start_thread(target: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


class Stream(Wire):
    """One conversation. One thread may read it while another writes."""

    def __init__(self, channel: Channel, number: int) -> None:
        super().__init__(self._read, self._write)
        self.number = number
        self.closed = False
        self._channel = channel
        self._changed = threading.Condition(threading.Lock())
        self._unread = bytearray()
        self._to_credit = 0
        self._credit = WINDOW
        self._ended = False
        self._on_close: list[Callable[[], object]] = []

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, size: int) -> bytes:
        with self._changed:
            while not self._unread and not self._ended:
                self._changed.wait()
            data = bytes(self._unread[:size])
            del self._unread[:size]
            self._to_credit += len(data)
            if self._to_credit < WINDOW // 2:
                return data
            credit, self._to_credit = self._to_credit, 0
        self._channel.notify(CREDIT, self.number, credit.to_bytes(4, "big"))
        return data

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            with self._changed:
                while not self._credit and not self.closed:
                    self._changed.wait()
                if self.closed:
                    raise Disconnected("the stream was closed")
                size = min(len(view), self._credit, CHUNK)
                self._credit -= size
            self._channel.send_frame(DATA, self.number, view[:size])
            view = view[size:]

    def end(self) -> None:
        """Says that nothing more will be written. Reading goes on."""
        self._channel.notify(END, self.number)

    def close(self) -> None:
        if self._channel.forget(self.number):
            self._channel.notify(CLOSE, self.number)

    def on_close(self, callback: Callable[[], object]) -> None:
        """Calls back once either side closes. The callback must not block."""
        with self._changed:
            if not self.closed:
                self._on_close.append(callback)
                return
        callback()

    def accept_frame(self, kind: int, payload: bytes) -> None:
        with self._changed:
            if kind == DATA:
                if len(self._unread) + len(payload) > WINDOW:
                    raise Malformed("a stream overran its window")
                self._unread += payload
            elif kind == CREDIT:
                self._credit = min(WINDOW, self._credit + int.from_bytes(payload[:4], "big"))
            else:
                self._ended = True
            self._changed.notify_all()

    def mark_closed(self) -> None:
        with self._changed:
            self.closed = self._ended = True
            callbacks, self._on_close = self._on_close, []
            self._changed.notify_all()
        for callback in callbacks:
            callback()


class Channel:
    def __init__(self, pipe: Wire, handlers: Handlers, *, host: bool) -> None:
        self.handlers = handlers
        self._pipe = pipe
        self._next_number = 1 if host else 2
        self._streams: dict[int, Stream] = {}
        self._free_handlers = threading.Semaphore(MAX_STREAMS)
        self._table_lock = threading.Lock()
        self._write_lock = threading.Lock()
        self._down = False

    def open(self, op: str, /, **request: object) -> Stream:
        with self._table_lock:
            if self._down:
                raise Disconnected("the channel is closed")
            stream = self._streams[self._next_number] = Stream(self, self._next_number)
            self._next_number += 2
        self.send_frame(OPEN, stream.number)
        stream.send(**{**request, "op": op})
        return stream

    def ask(self, op: str, /, **request: object) -> Message:
        with self.open(op, **request) as stream:
            return stream.receive()

    def pump(self) -> None:
        """Hands out incoming frames until the pipe ends. Raises Malformed at the first bad one."""
        while True:
            try:
                kind, number, size = FRAME.unpack(self._pipe.read_exactly(FRAME.size))
                if not OPEN <= kind <= CREDIT or size > CHUNK:
                    raise Malformed("a frame has an unknown kind or is too large")
                payload = self._pipe.read_exactly(size)
            except Malformed:
                raise
            except OSError:
                return
            if kind == OPEN:
                self._accept(number)
            elif kind == CLOSE:
                self.forget(number)
            elif stream := self._streams.get(number):
                stream.accept_frame(kind, payload)

    def shut_down(self) -> None:
        """Ends every stream, which wakes whoever waits on one."""
        with self._table_lock:
            self._down = True
            numbers = list(self._streams)
        for number in numbers:
            self.forget(number)

    def send_frame(self, kind: int, number: int, payload: bytes | memoryview = b"") -> None:
        try:
            with self._write_lock:
                self._pipe.write(FRAME.pack(kind, number, len(payload)) + payload)
        except OSError as error:
            raise Disconnected("the channel is closed") from error

    def notify(self, kind: int, number: int, payload: bytes = b"") -> None:
        """Sends a frame that no longer matters if the peer is gone."""
        try:
            self.send_frame(kind, number, payload)
        except Disconnected:
            pass

    def forget(self, number: int) -> bool:
        with self._table_lock:
            stream = self._streams.pop(number, None)
        if stream:
            stream.mark_closed()
        return stream is not None

    def _accept(self, number: int) -> None:
        with self._table_lock:
            if number % 2 == self._next_number % 2 or number in self._streams:
                raise Malformed("a stream was opened with an id that is not free")
            if self._down:
                return
            stream = self._streams[number] = Stream(self, number)
        if self._free_handlers.acquire(blocking=False):
            start_thread(self._serve, stream)
        else:
            with stream:
                try:
                    stream.refuse(f"More than {MAX_STREAMS} requests are open at once.")
                except Disconnected:
                    pass

    def _serve(self, stream: Stream) -> None:
        try:
            with stream:
                serve(stream, self.handlers)
        finally:
            self._free_handlers.release()


def splice(client: Wire, server: Wire, end_request: Callable[[], object]) -> None:
    """Copies bytes both ways until `server` has no more to say. The caller closes both."""

    def copy(source: Wire, target: Wire, at_end: Callable[[], object]) -> None:
        try:
            while data := source.read(CHUNK):
                target.write(data)
        except OSError:
            pass
        try:
            at_end()
        except OSError:
            pass

    start_thread(copy, client, server, end_request)
    copy(server, client, lambda: None)
