"""Times a model call's first byte, through the gateway from a sandbox, and directly from the host."""

import json
import subprocess
import sys
import time

from tests.models import Say, model_server

# Each client streams one answer after another, out of step with the rest, as a team's agents do.
CLIENTS = """
import http.client, json, os, random, statistics, time
from concurrent.futures import ThreadPoolExecutor
message = {"role": "user", "content": [{"type": "text", "text": "a line of code\\n" * 64}]}
request = {"model": "claude-sonnet-4-5", "max_tokens": 1000, "stream": True}
request["messages"] = [message] * (SIZE // 1080)
body = json.dumps(request).encode()
def client(number):
    connection = http.client.HTTPConnection(os.environ["ANTHROPIC_BASE_URL"].removeprefix("http://"))
    spent, chance = [], random.Random(number)
    for _ in range(8):
        time.sleep(chance.random() / 2)
        started = time.perf_counter()
        connection.request("POST", "/v1/messages", body)
        response = connection.getresponse()
        assert response.readline().startswith(b"event: message_start")
        spent.append((time.perf_counter() - started) * 1000)
        response.read()
    return spent[1:]
print(statistics.median(sum(ThreadPoolExecutor(STREAMS).map(client, range(STREAMS)), [])))
"""
EVENT = b'event: content_block_delta\ndata: {"type":"content_block_delta","delta":{"text":"some words"}}\n\n'


def _write_for_two_seconds(seen):
    for _ in range(50):
        time.sleep(0.04)
        seen.write(EVENT)


def time_first_byte(lab, size, streams):
    source = f"SIZE, STREAMS = {size}, {streams}\n{CLIENTS}"
    with model_server(lambda seen: Say(midway=_write_for_two_seconds)) as server:
        run = lab.start(
            lab.task(agents={"model": "claude-sonnet-4-5"}), "run.stop.max_cost_usd=999", env=server.env
        )
        through = run.python(source).json
        direct = json.loads(subprocess.check_output([sys.executable, "-c", source], env=server.env))
        assert run.status()["spent"]["calls"] == 8 * streams and not run.status()["spent"]["estimated_calls"]
        lab.close()
    return through, direct
