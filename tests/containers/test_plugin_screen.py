"""The screen plugin, from a real window on a virtual display to an agent's command."""

import contextlib
import hashlib
import importlib
import io
import json
import os
import random
import shutil
import subprocess
import sys
import time
from urllib.parse import quote, urlencode

import pytest
from PIL import Image, ImageDraw, ImageFont
from playwright.sync_api import expect, sync_playwright

from tests.dashboards import Dashboard
from tests.lab import eventually
from tests.plugins import SOURCES, deploy, plugin, sent_by

QUIET_SECONDS = 3
DAY = 24 * 3600
COMPOSER = """
def compose(context):
    return [{"role": "user", "content": str([event["data"]["content"] for event in context.inputEvents])}]
"""


@pytest.fixture(scope="module")
def swarm(module_lab):
    screen = plugin(
        "screen",
        packages={"apt": ["tesseract-ocr"], "pip": ["pillow"]},
        exports=["activities"],
        env={"CORAL_SCREEN_QUIET_SECONDS": str(QUIET_SECONDS), "CORAL_SCREEN_KEEP_MIB": "3"},
    )
    live = deploy(module_lab, screen, agents="a", routes=(), files={"agents/a/context.py": COMPOSER})
    assert live.do("a", "screen current") == "null\n"
    assert not announced(live) and not listing(live)["items"]
    return live


@pytest.fixture
def display():
    """The environment of a display on which a terminal shows some words."""
    env = {"PATH": os.environ["PATH"]}
    with contextlib.ExitStack() as stack:

        def launch(*command):
            process = stack.enter_context(subprocess.Popen(command, env=env, stdout=subprocess.PIPE))
            stack.callback(process.terminate)
            return process

        server = launch("Xvfb", "-displayfd", "1", "-screen", "0", "900x400x24", "-noreset", "-wr")
        env["DISPLAY"] = f":{int(server.stdout.readline())}"
        # Stands in for a window manager. The terminal's answer to a query shows that it has drawn the words.
        script = """
            printf '\\n  Invoice 4821 is overdue\\n\\n'; stty -echo; printf '\\033[6n'; read -rd R
            xprop -root -f _NET_ACTIVE_WINDOW 32x -set _NET_ACTIVE_WINDOW $WINDOWID; sleep 300
        """
        launch("xterm", "-fa", "DejaVu Sans Mono", "-fs", "12", "-e", "bash", "-c", script)
        eventually(
            lambda: b" = " in subprocess.check_output(["xprop", "-root", "_NET_ACTIVE_WINDOW"], env=env)
        )
        yield {"DISPLAY": env["DISPLAY"]}


@pytest.fixture
def module_of(monkeypatch):
    monkeypatch.syspath_prepend(SOURCES / "screen")
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    yield importlib.import_module
    for file in (SOURCES / "screen").glob("*.py"):  # Other plugins have modules of the same names.
        sys.modules.pop(file.stem, None)


def png(picture):
    picture.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def showing(text, caret=False):
    picture = Image.new("RGB", (400, 80), "white")
    ImageDraw.Draw(picture).text((20, 20), text, "black", ImageFont.load_default(24))
    if caret:
        picture.paste("black", (380, 20, 382, 40))
    return png(picture)


def feed(swarm, frame, app):
    answer = swarm.api.feed_plugin("screen", "frames", frame, {"x-app": quote(app)})
    assert answer.status == 202, answer.body


def capture(swarm, frame, app):
    before = listing(swarm)["items"][:1]
    feed(swarm, frame, app)
    return eventually(lambda: (now := listing(swarm)["items"][:1]) != before and now)[0]


def listing(swarm, **query):
    return json.loads(swarm.api.read_plugin("screen", "captures", urlencode(query)).body)


def announced(swarm):
    return [event["data"]["content"][0]["activityId"] for event in sent_by(swarm, "screen")]


def closed(swarm, captured):
    eventually(lambda: captured["activityId"] in announced(swarm))
    return json.loads(swarm.do("a", f"screen activity {captured['activityId']}"))


def picture_of(swarm, captured, name="capture"):
    query = {"activity": captured["activityId"], "capture": captured["id"]}
    return swarm.api.read_plugin("screen", name, urlencode(query))


def test_words_in_a_real_window_reach_the_agent_with_their_picture(swarm, display):
    swarm.coral("screen", "--frames", 3, "--every", 0.2, env=display)
    (seen,) = eventually(lambda: [each for each in listing(swarm)["items"] if each["app"] == "XTerm"])
    activity = closed(swarm, seen)
    assert list(activity) == ["id", "app", "startedAt", "endedAt", "captures"] and activity["endedAt"]
    (only,) = activity["captures"]
    assert "Invoice 4821 is overdue" in only["ocr"]
    sums = swarm.do("a", f"screen current > /dev/null; sha256sum {only['image']} {only['preview']}")
    image, preview = (picture_of(swarm, seen, name).body for name in ("capture", "preview"))
    assert sums.split()[::2] == [hashlib.sha256(each).hexdigest() for each in (image, preview)]
    assert Image.open(io.BytesIO(image)).size == (900, 400)
    assert "no monitor 7" in swarm.lab.refusal("screen", "--monitor", 7, "--run", swarm.path, env=display)


def test_capturing_without_a_display_says_so(swarm):
    assert "X display" in swarm.lab.refusal("screen", "--frames", 1, "--run", swarm.path)


def test_a_burst_makes_one_capture_and_an_unchanged_frame_makes_none(swarm):
    before, app = announced(swarm), "Café notes"
    for frame in [showing(text) for text in ("The", "The quick", "The quick brown")]:
        feed(swarm, frame, app)
    (id,) = eventually(lambda: announced(swarm)[len(before) :])
    activity = closed(swarm, {"activityId": id})
    assert (activity["app"], [each["ocr"] for each in activity["captures"]]) == (app, ["The quick brown"])
    assert sent_by(swarm, "screen")[-1]["data"]["content"] == [{"type": "screen.activity", "activityId": id}]
    feed(swarm, showing("The quick brown"), app)
    feed(swarm, showing("The quick brown", caret=True), app)
    time.sleep(QUIET_SECONDS + 1)
    assert announced(swarm) == [*before, id] and listing(swarm)["items"][0]["activityId"] == id


def test_another_app_begins_another_activity(swarm):
    first, second = (capture(swarm, showing("The same words"), app) for app in ("Mail", "Editor"))
    assert [closed(swarm, each)["app"] for each in (first, second)] == ["Mail", "Editor"]


@pytest.mark.parametrize("frame", ["empty", "text", "cut short", "large", "vast"])
def test_a_bad_frame_is_refused(swarm, frame):
    sides = {"large": 7000, "vast": 15000}
    small = {"empty": b"", "text": b"hello", "cut short": showing("Half")[:200]}
    body = png(Image.new("1", (sides[frame],) * 2)) if frame in sides else small[frame]
    answer = swarm.api.feed_plugin("screen", "frames", body)
    assert answer.status == 400 and (b"pixels" if frame in sides else b"PNG") in answer.body


def test_only_an_id_names_an_activity_or_a_picture(swarm):
    real = capture(swarm, showing("Paths"), "Files")
    closed(swarm, real)
    for id in ("", "..", f"../activities/{real['activityId']}", "activity_" + "0" * 16):
        assert "no such activity" in swarm.do("a", f"! screen activity '{id}'")
        assert picture_of(swarm, {**real, "activityId": id}).status == 404
    assert picture_of(swarm, {**real, "id": f"../{real['activityId']}/{real['id']}"}).status == 404
    assert swarm.api.read_plugin("screen", "captures", "before=x").status == 400


def test_the_oldest_activities_make_room(swarm):
    levels = bytes(level // 12 for level in random.Random(0).randbytes(800 * 800 * 3))
    noise = png(Image.frombytes("RGB", (800, 800), levels))  # About 1.2 MiB, of the 3 that are kept.
    made = [capture(swarm, noise, app) for app in ("One", "Two", "Three")]
    closed(swarm, made[-1])
    assert [each["app"] for each in listing(swarm)["items"]] == ["Three", "Two"]
    assert picture_of(swarm, made[0]).status == 404


def test_the_page_shows_captures_as_text_in_a_browser(swarm):
    app = "<img src=x onerror=alert(1)>"
    closed(swarm, capture(swarm, showing("Seen in a browser"), app))
    viewer = swarm.lab.spawn("ui", "--run", swarm.path)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(Dashboard(viewer).link("plugins/screen/page"))
        frame = page.frame_locator("iframe")
        expect(frame.locator("figcaption").first).to_contain_text(app)
        frame.locator("figure button").first.click()
        expect(frame.locator("dialog pre")).to_have_text("Seen in a browser")
        for picture in ("figure img", "dialog img"):
            expect(frame.locator(picture).first).to_have_js_property("naturalWidth", 400)
    viewer.terminate()


def test_an_open_activity_survives_a_crash_and_frames_can_be_turned_off(swarm):
    made = capture(swarm, showing("Before the crash"), "Crash")
    swarm.kill()
    assert made["activityId"] not in announced(swarm)
    swarm.env = {"CORAL_SCREEN_DISABLED": "1"}
    swarm.start("--no-view")
    assert closed(swarm, made)["captures"][0]["ocr"] == "Before the crash"
    assert len(set(announced(swarm))) == len(announced(swarm))
    answer = swarm.api.feed_plugin("screen", "frames", showing("Unseen"))
    assert answer.status == 403 and b"CORAL_SCREEN_DISABLED" in answer.body
    swarm.settle()
    swarm.verify()


@pytest.fixture
def offline(module_of, monkeypatch, tmp_path):
    """The plugin's own modules, with no sandbox and so no Tesseract, for what would take days."""

    class Offline:
        archive = module_of("archive").Archive(str(tmp_path))

        def recorder(self, emit):
            return module_of("recorder").Recorder(self.archive, module_of("settings").Settings({}), emit)

        def frame(self, text, ago, app="App"):
            frame = module_of("frames").Frame(showing(text), app)
            frame.taken_at -= ago
            return frame

        def sizes(self):
            return [len(each["captures"]) for each in self.archive.newest_first()]

    monkeypatch.setattr(module_of("recorder"), "read_text", lambda _: "")
    return Offline()


def test_21_captures_come_newest_first_as_20_and_1(lab):
    packages, env = {"apt": ["tesseract-ocr"], "pip": ["pillow"]}, {"CORAL_SCREEN_SETTLE_SECONDS": "0.05"}
    screen = plugin("screen", packages=packages, env=env)
    swarm = deploy(lab, screen, agents="a", routes=(), files={"agents/a/context.py": COMPOSER})
    for number in range(21):
        capture(swarm, showing(str(number) * 6), f"App {number // 4}")
    first = listing(swarm)
    second = listing(swarm, before=first["nextCursor"])
    assert (len(first["items"]), len(second["items"]), second["nextCursor"]) == (20, 1, None)
    times = [each["capturedAt"] for each in first["items"] + second["items"]]
    assert times == sorted(set(times), reverse=True)


def test_an_activity_lasts_ten_minutes_and_is_kept_seven_days(offline):
    emitted = []
    recorder = offline.recorder(emitted.append)
    for number, ago in enumerate([7.1 * DAY, 6.9 * DAY, 700, 101, 99]):
        recorder.record(offline.frame(str(number) * 6, ago))
    assert offline.sizes() == [1, 2, 1, 1]
    recorder.do_what_is_due(is_changing=True)
    assert offline.sizes() == [1, 2, 1] and len(emitted) == 2


def test_an_activity_is_saved_before_it_is_announced_and_outlives_a_refusal(offline):
    found = []

    def emit(event):
        found.append(offline.archive.find(event["data"]["content"][0]["activityId"]))
        if len(found) == 1:
            raise RuntimeError("The run is stopping.")

    offline.recorder(emit).record(offline.frame("Words", 11))
    for _ in range(3):
        recorder = offline.recorder(emit)
        recorder.record(offline.frame("Words", 0))
        recorder.do_what_is_due(is_changing=False)
    assert len(found) == 2 and found[0] == found[1] and found[0]["endedAt"] and offline.sizes() == [1]
