"""The chat and scheduler plugins."""

import json
import time

import pytest

from coral.errors import CoralError
from tests.lab import eventually
from tests.plugins import deploy, plugin, sent_by
from tests.swarms import job


@pytest.fixture(scope="module")
def swarm(module_lab):
    plugins = plugin("chat"), plugin("scheduler", to="ab", ingress="ab")
    return deploy(module_lab, *plugins, env={"CORAL_SCHEDULER_TICK_MS": "50"})


def conversation(swarm):
    return json.loads(swarm.api.read_plugin("chat", "messages").body)


def test_chat_input_is_emitted_and_a_reply_is_saved_with_its_cause(swarm):
    swarm.api.act_on_plugin("chat", "send", "conversationId=c1&text=H%C3%A9llo%0D%0Athere")
    event = swarm.events("communication.sent")[-1]
    assert event["actor"] == event["data"]["from"] == "external/user/local"
    assert (event["data"]["to"], event["data"]["conversationId"]) == (["agent/a"], "c1")
    assert event["data"]["source"]["plugin"] == "chat"
    reply = f"chat reply --conversation c1 --to external/user/local --caused-by {event['id']}"
    assert json.loads(swarm.do("a", f"printf ' One.\\n\\nTwo.\\n\\n' | {reply}"))["queued"]
    asked, answered = conversation(swarm)[-2:]
    assert (asked["direction"], asked["text"]) == ("in", "Héllo\nthere")
    assert (answered["direction"], answered["text"], answered["causedBy"]) == (
        "out",
        " One.\n\nTwo.",
        event["id"],
    )
    assert "blank" in swarm.do("a", "! echo | chat reply")
    with pytest.raises(CoralError, match="blank"):
        swarm.api.act_on_plugin("chat", "send", "text=+")
    assert conversation(swarm)[-1] == answered


def test_coral_chat_sends_lines_and_prints_the_answers_as_text(swarm):
    typed = job("printf 'Hi \\033[31mthere' | chat reply") + "\n"
    printed = swarm.coral("chat", typed=typed).text
    assert printed.startswith("swarm: Hi ")
    assert printed.endswith("[31mthere\n")
    assert "\x1b" not in printed


def test_coral_chat_says_what_was_not_sent_and_which_turn_failed(swarm):
    said = swarm.coral("chat", typed="x" * 40_001 + "\n", code=1)
    assert "Not sent" in said.errors and "40,000 characters" in said.errors
    assert "A turn of a failed" in swarm.coral("chat", typed=job("false") + "\n", code=1).errors
    swarm.settle()


def test_nothing_from_a_fork_reaches_the_user_or_the_clock(swarm):
    before, fork = conversation(swarm), swarm.fork(swarm.revision)["forkId"]
    assert json.loads(swarm.do("a", "echo Boo | chat reply", fork=fork))["queued"]
    assert "only in live mode" in swarm.do("a", "! scheduler list", fork=fork)
    assert conversation(swarm) == before


def test_a_due_schedule_fires_once_to_its_owner_even_after_a_crash(swarm):
    made = json.loads(swarm.do("b", "scheduler set --name tea --every 1d --note 'Boil it'"))
    assert made == {"agentId": "b", "name": "tea", "every": "1d", "note": "Boil it", "nextAt": made["nextAt"]}
    assert json.loads(swarm.do("a", "scheduler remove --name tea >/dev/null; scheduler list")) == []
    assert "whole number" in swarm.do("b", "! scheduler set --name x --every 0s --note n")
    assert "letters" in swarm.do("b", "! scheduler set --name ../x --every 1s --note n")
    swarm.kill()
    (file,) = swarm.path.rglob("schedules.json")
    overdue = json.dumps({"b/tea": {**made, "nextAt": (missed := "2020-01-01T00:00:00+00:00")}})
    file.write_text(overdue)
    unsent = {"id": "9", "direction": "in", "conversationId": "main", "text": "Saved, not emitted"}
    (swarm.path / "state/chat/inbox/9.json").write_text(json.dumps(unsent))
    swarm.start("--no-view")
    eventually(lambda: unsent["text"] in swarm.prompts("a")[-1])
    eventually(lambda: missed not in file.read_text())
    file.write_text("{")
    assert "JSONDecodeError" in eventually(lambda: swarm.api.plugin("scheduler")["problem"])
    file.write_text(overdue)  # As if it had died between emitting and saving.
    eventually(lambda: missed not in file.read_text())
    time.sleep(0.2)
    (fired,) = sent_by(swarm, "scheduler")
    part = {"type": "schedule.fired", "name": "tea", "schedule": {"every": "1d"}, "note": "Boil it"}
    assert (fired["data"]["to"], fired["data"]["content"]) == (["agent/b"], [{**part, "scheduledAt": missed}])
    assert json.loads(swarm.do("b", "scheduler remove --name tea >/dev/null; scheduler list")) == []
    swarm.verify()
