"""A scripted model server that speaks Messages, Responses and Chat Completions on loopback."""

import contextlib
import http.server
import itertools
import json
import queue
import select
import threading
from dataclasses import dataclass, field

from tests.lab import DUMMY_KEY

_ids = itertools.count()


@dataclass
class Say:
    text: str = "done"
    tokens: tuple = (100, 0, 10)
    """Fresh input, input from the cache, and output."""
    midway: object = None
    """Called after the first event."""
    is_cut: bool = False


@dataclass
class Run(Say):
    """`text` is a shell command."""


@dataclass
class Calls(Say):
    """Each call is a tool's name, and its arguments as a dictionary or as raw text."""

    calls: tuple = ()

    def pieces(self):
        for name, arguments in self.calls:
            text = arguments if isinstance(arguments, str) else json.dumps(arguments)
            yield f"call_{next(_ids)}", name, (text[:3], text[3:])


@dataclass
class Fail:
    status: int
    body: dict = field(
        default_factory=lambda: {"error": {"type": "api_error", "message": "scripted failure"}}
    )
    headers: dict = field(default_factory=dict)


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict
    hung_up: object
    write: object

    @property
    def history(self):
        return self.body.get("messages") or self.body.get("input")

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)

    @property
    def user_texts(self):
        """What was said in the user's role, without tool results."""
        contents = [item["content"] for item in self.history if item.get("role") == "user"]
        blocks = [b for each in contents for b in (each if isinstance(each, list) else [{"text": each}])]
        return [block["text"] for block in blocks if "text" in block]


class Conversation:
    """A script that the test plays one call at a time. Until it answers, the model seems to be thinking."""

    def __init__(self):
        self._asked = queue.Queue()

    def __call__(self, seen):
        answers = queue.Queue()
        self._asked.put((seen, answers))
        while not seen.hung_up():
            with contextlib.suppress(queue.Empty):
                return answers.get(timeout=0.05)
        return None

    def hear(self, seconds=90):
        seen, self._answers = self._asked.get(timeout=seconds)
        return seen

    def tell(self, answer):
        self._answers.put(answer)

    def ask(self, answer, seconds=90):
        self.tell(answer)
        return self.hear(seconds)


def _messages(answer, model):
    fresh, cached, output = answer.tokens
    usage = {"input_tokens": fresh, "cache_read_input_tokens": cached, "output_tokens": 1}
    message = {
        "id": f"msg_{next(_ids)}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
    }
    block, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": answer.text}
    if isinstance(answer, Run):
        block = {"type": "tool_use", "id": f"toolu_{next(_ids)}", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": answer.text})}
    further = []
    for index, (id, name, halves) in enumerate(answer.pieces() if isinstance(answer, Calls) else (), 1):
        use = {"type": "tool_use", "id": id, "name": name, "input": {}}
        further.append({"type": "content_block_start", "index": index, "content_block": use})
        for half in halves:
            piece = {"type": "input_json_delta", "partial_json": half}
            further.append({"type": "content_block_delta", "index": index, "delta": piece})
        further.append({"type": "content_block_stop", "index": index})
    stop = {
        "stop_reason": "tool_use"
        if isinstance(answer, Run | Calls)
        else "max_tokens"
        if answer.is_cut
        else "end_turn"
    }
    whole = {**message, **stop, "content": [{"type": "text", "text": answer.text}]}
    return {**whole, "usage": {**usage, "output_tokens": output}}, [
        {"type": "message_start", "message": {**message, "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        *further,
        {"type": "message_delta", "delta": stop, "usage": {"output_tokens": output}},
        {"type": "message_stop"},
    ]


def _responses(answer, model):
    fresh, cached, output = answer.tokens
    usage = {"input_tokens": fresh + cached, "output_tokens": output, "total_tokens": sum(answer.tokens)}
    usage["input_tokens_details"] = {"cached_tokens": cached}
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": answer.text}]}
    if isinstance(answer, Run):
        item = {"type": "function_call", "call_id": f"call_{next(_ids)}", "name": "exec_command"}
        item["arguments"] = json.dumps({"cmd": answer.text})
    response = {"id": f"resp_{next(_ids)}", "model": model}
    whole = {**response, "output": [item], "usage": usage}
    return whole, [
        {"type": "response.created", "response": {**response, "usage": None}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": whole},
    ]


def _chat(answer, model, with_usage):
    fresh, cached, output = answer.tokens
    usage = {"prompt_tokens": fresh + cached, "completion_tokens": output}
    usage["prompt_tokens_details"] = {"cached_tokens": cached}
    message = {"role": "assistant", "content": answer.text}
    pieces = []
    for index, (id, name, halves) in enumerate(answer.pieces() if isinstance(answer, Calls) else ()):
        pieces.append({"index": index, "id": id, "type": "function", "function": {"name": name}})
        pieces += [{"index": index, "function": {"arguments": half}} for half in halves]
    return {"model": model, "choices": [{"message": message}], "usage": usage}, [
        {"choices": [{"index": 0, "delta": message}], "usage": None},
        *({"choices": [{"index": 0, "delta": {"tool_calls": [piece]}}]} for piece in pieces),
        {
            "choices": [
                {
                    "index": 0,
                    "delta": {},
                    "finish_reason": "tool_calls" if pieces else "length" if answer.is_cut else "stop",
                }
            ],
            "usage": None,
        },
        *([{"choices": [], "usage": usage}] if with_usage else []),
        "[DONE]",
    ]


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        seen = Seen(self.path, headers, body, self.hung_up, self.chunk)
        self.server.seen.append(seen)
        answer = self.server.script(seen)
        if answer is None:
            self.close_connection = True
        elif isinstance(answer, Fail):
            self.whole(answer.status, answer.body, answer.headers)
        else:
            path, model = self.path.partition("?")[0], body["model"]
            if path.endswith("/completions"):
                whole, stream = _chat(answer, model, body.get("stream_options", {}).get("include_usage"))
            else:
                whole, stream = (_responses if path.endswith("/responses") else _messages)(answer, model)
            self.stream(stream, answer, seen) if body.get("stream") else self.whole(200, whole, {})

    def hung_up(self):
        return self.server.closing or bool(select.select([self.connection], [], [], 0)[0])

    def whole(self, status, body, headers):
        data = json.dumps(body).encode()
        self.begin(status, {"Content-Type": "application/json", "Content-Length": len(data), **headers})
        self.wfile.write(data)

    def stream(self, events, answer, seen):
        self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for number, event in enumerate(events):
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode()
            self.chunk(data)
            if number == 0 and answer.midway:
                answer.midway(seen)
        self.chunk(b"")

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def begin(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Set-Cookie": "account=the-operators"}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    closing = False

    def handle_error(self, request, address):
        pass  # A client that hangs up is a part of many tests.


@contextlib.contextmanager
def model_server(script=lambda seen: Say()):
    """`script(seen)` gives a Say, a Run or a Fail. `env` points coral at the server."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.script, server.seen = script, []
        url = f"http://127.0.0.1:{server.server_address[1]}"
        server.env = {"ANTHROPIC_BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1"}
        server.env |= dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), DUMMY_KEY)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing = True
            server.shutdown()
