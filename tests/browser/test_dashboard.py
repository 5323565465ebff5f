"""The dashboard in Chromium, on real runs."""

import http.server
import json
import re
import threading
import time

from playwright.sync_api import expect

from coral import api
from coral.api import Run
from tests.dashboards import Dashboard, pages_of
from tests.lab import eventually
from tests.rest import Server, reply
from tests.swarms import BLOCK, LiveSwarm, commits, definition, job, member, sends, trial, writes

HOSTILE = (
    "<script>alert(1)</script><img src=/stolen onerror=alert(2) "
    "id=planted>\"'></title></textarea></pre></svg>"
    "{{7*7}} [link](javascript:alert(3)) ![x](/stolen) <a href=/stolen id=planted>\u202e"
)


def press(page, name):
    """By keyboard alone: Tab until the control with that text has the focus, and then Enter."""
    for _ in range(200):
        page.keyboard.press("Tab")
        if (
            page.evaluate("document.activeElement.matches('a, button') && document.activeElement.textContent")
            == name
        ):
            return page.keyboard.press("Enter")
    raise AssertionError(f"Tab never reaches {name}")


def check_every_page(page, dashboard, path):
    """Each loads, fits a phone, and holds nothing of an agent's but text. Returns how many show that text."""
    showing = 0
    page.set_viewport_size({"width": 380, "height": 700})
    with Run(path) as run:
        for where, query in pages_of(run):
            assert page.goto(dashboard.link(where, **query)).status == 200, where
            assert page.evaluate("document.documentElement.scrollWidth") <= 380, where
            assert (
                page.locator("#planted, main script, a[href^='/stolen'], a[href^=javascript]").count() == 0
            ), where
            text = page.locator("body").text_content()
            assert "\u202e" not in text
            showing += "<script>alert(1)" in text
    assert [url for url in page.requested if "/stolen" in url or not url.startswith(dashboard.origin)] == []
    return showing


def test_a_live_demo_is_watched_and_its_best_attempt_opened(lab, page):
    demo = lab.spawn("demo", "--run", lab.folder / "demo", "run.ui=true", "run.stop.score_threshold=3")
    dashboard = Dashboard(demo)
    page.goto(dashboard.url)
    page.evaluate("window.neverReloaded = true")
    attempts = page.locator(".figure", has_text="ranked").locator("b")
    expect(attempts).not_to_have_text(attempts.text_content())
    expect(page.locator("#best")).to_have_text(re.compile(r"^2\.[56]"))
    expect(page.locator(".series path")).to_have_count(1)
    assert page.evaluate("window.neverReloaded")

    page.locator("#best").click()
    shown = dashboard.api(f"attempts/{page.url.partition('?')[0].rpartition('/')[2]}")
    expect(page.get_by_role("heading", level=1)).to_have_text(shown["title"])
    expect(page.locator(".diff .add").first).to_be_visible()
    eventually(lambda: page.locator("img").evaluate("picture => picture.naturalWidth"))

    press(page, "Lineage")
    expect(graph := page.locator("svg.graph")).to_be_visible()
    width = graph.bounding_box()["width"]
    page.locator(".viewport").focus()
    for _ in range(5):
        page.keyboard.press("+")
    assert graph.bounding_box()["width"] > 2.5 * width
    page.get_by_role("button", name="Stop run").click()
    assert demo.wait(60) == 0
    expect(page.get_by_role("status")).to_contain_text("no longer updates")
    page.goto("about:blank")
    page.requested.clear()
    check_every_page(page, Dashboard(lab.spawn("ui", "--run", lab.folder / "demo")), lab.folder / "demo")


def test_an_agent_is_messaged_stopped_and_restarted(lab, page):
    run = lab.start(lab.task(), "--view")
    dashboard = Dashboard(run.process)
    check_every_page(page, dashboard, run.path)
    page.goto(dashboard.link("agents/agent-1"))
    page.get_by_label("Message").fill("half-writ")
    run.submit({"value.txt": "2"})
    expect(page.locator(".figure", has_text="Its best is 2")).to_be_visible()
    expect(page.locator(".figure", has_text="Memory")).to_contain_text("of 4G")
    page.keyboard.type("ten")  # The page has been redrawn meanwhile.
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("Sent")
    press(page, "Stop agent")
    expect(page.get_by_role("heading", level=1)).to_contain_text("held")
    assert not run.containers("agent")
    press(page, "Restart agent")
    eventually(lambda: "half-written" in run.prompts()[-1])
    expect(page.locator(".steps")).to_contain_text("half-written")


def test_a_proposal_is_forked_and_approved_by_keyboard(lab, page):
    swarm = LiveSwarm(lab, None, None, "--view-port", "0", env={"TOKEN": "x"})
    dashboard = Dashboard(swarm.process)
    check_every_page(page, dashboard, swarm.path)
    page.goto(dashboard.url)
    tests = [trial("learns", commits("AGENTS.md", "Check your sums."))]
    proposal = swarm.propose(definition(routes=["ab", "ba"], tests=tests, sandbox={"secrets": ["TOKEN"]}))
    page.get_by_role("link", name=f"Proposal {proposal[9:17]}").press("Enter")
    expect(page.locator("section").first).to_contain_text("secret:TOKEN")
    press(page, "Fork and run its tests")
    expect(page.get_by_label("Grant")).to_be_focused()
    page.keyboard.press("Space")
    press(page, "Fork and run its tests")
    expect(page.locator("main[data-hold]")).to_contain_text("passed learns")
    expect(page.locator(".diff .add", has_text="Check your sums.")).to_be_visible()

    (fork,) = swarm.api.evolution()["forks"]
    swarm.do("a", commits("unseen"), fork=fork["forkId"])
    expect(page.get_by_role("status")).to_contain_text("has changed since you opened it")
    press(page, "Approve")
    expect(page.get_by_role("status")).to_contain_text(f"is not {fork['frontier']}")
    page.reload()
    expect(page.locator("summary", has_text="unseen")).to_be_visible()
    page.get_by_label("Reason").fill("It learns.")
    press(page, "Approve")
    expect(page.locator("#decision")).to_contain_text(f"It became {swarm.api.lineage().active().id[:9]}")
    assert swarm.data("swarm.decision.recorded")[-1]["reason"] == "It learns."
    assert swarm.do("b", f"{sends('a')}; cat /coral/public/heads/a/AGENTS.md") == "Check your sums."


def test_a_stopped_swarm_is_forked_denied_and_overridden(lab, page):
    swarm = LiveSwarm(lab)
    proposal = swarm.propose(definition(tests=[trial(script="false")]))
    swarm.stop()
    dashboard = Dashboard(lab.spawn("ui", "--run", swarm.path))
    for button, verdict in (("Deny", "Denied"), ("Approve", "Approved")):
        page.goto(dashboard.link(f"reviews/{proposal}"))
        page.get_by_role("button", name="Fork and run").click()
        expect(page.locator("main[data-hold]")).to_contain_text("It failed these tests")
        page.get_by_label("all the same").check()
        page.get_by_role("button", name=button).click()
        expect(page.locator("#decision")).to_contain_text(f"{verdict} by human/")
    assert swarm.data("swarm.decision.recorded")[-1]["override"] and swarm.status()["state"] == "stopped"


PICTURE = """<svg xmlns="http://www.w3.org/2000/svg" width="9" height="9" onload="alert(4)">
<script>alert(5)</script><image href="/stolen" width="9" height="9"/></svg>"""


def test_what_a_tasks_agent_wrote_stays_inert(lab, page):
    grader = """
        def evaluate(self):
            said = Path(self.codebase_path, "value.txt").read_text()
            for name in ("picture.svg", "page.html", "code.js", said[:25].replace("/", "")):
                (self.eval_logs_dir / name).write_text(Path(self.codebase_path, "picture").read_text())
            return ScoreBundle({said: Score(1, said, said)}, len(said), feedback=said, metadata={said: said})
    """
    run = lab.start(lab.task(grader, {"seed/picture": ""}), "--view")
    dashboard = Dashboard(run.process)
    run.sh(
        f"{writes('$CORAL_PUBLIC/notes/a.md', HOSTILE)}; {writes('$CORAL_PUBLIC/skills/x/SKILL.md', HOSTILE)}"
    )
    run.sh(f"{writes('value.txt', HOSTILE)}; {writes('picture', PICTURE)}; touch '<img id=planted>'")
    attempt = run.sh('coral eval -m "$(cat value.txt)" --json').json
    run.coral("send", "--to", "agent-1", "--text", HOSTILE)
    run.hand("exit 1")
    eventually(lambda: len(run.prompts()) > 1)
    assert check_every_page(page, dashboard, run.path) >= 10

    page.goto(dashboard.link(f"attempts/{attempt['commit_hash']}"))
    assert page.locator("img").evaluate("picture => picture.naturalWidth") == 9
    with page.expect_download():
        page.get_by_role("link", name="picture.svg").click()
    page.get_by_role("link", name="page.html").click()
    expect(page.locator("pre")).to_contain_text("<script>alert(5)")
    assert not [url for url in page.requested if "/stolen" in url]


def test_what_a_swarms_agent_wrote_stays_inert(lab, page):
    swarm = LiveSwarm(lab, None, None, "--view")
    said = f"{writes('/tmp/said', HOSTILE)}; {commits('AGENTS.md', HOSTILE + 'x', HOSTILE)}"
    test = trial(
        HOSTILE[:150],
        f'{writes("/tmp/said", HOSTILE)}; coral send --to b --text "$(cat /tmp/said)"; cat /tmp/said; false',
    )
    agents = ["a", "b", member("c", options={"command": ["echo", HOSTILE]})]
    proposal = {
        "definition": definition(agents, tests=[test]),
        "reason": HOSTILE,
        "addedAgents": {"c": "/workspace"},
    }
    swarm.fork(swarm.propose(proposal, before=said))
    swarm.api.send(["a"], f"{HOSTILE} {job('cat /tmp/said; false')}")
    swarm.settle()
    assert check_every_page(page, Dashboard(swarm.process), swarm.path) >= 10


def test_another_origin_can_neither_read_nor_steer_nor_frame_it_even_with_the_token(lab, page):
    run = lab.start(lab.task(), "--view")
    dashboard = Dashboard(run.process)
    stop, status = (dashboard.link(f"/api{dashboard.run}{path}") for path in ("/stop", ""))

    class Elsewhere(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(
                f'<iframe src="{dashboard.url}"></iframe><form method=post action="{stop}">'.encode()
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Elsewhere) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}")
        assert "Trial" not in page.frames[1].content()
        assert page.evaluate("url => fetch(url).then(r => r.text(), () => 'blocked')", status) == "blocked"
        page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors'}).catch(() => {})", stop)
        page.locator("form").evaluate("form => form.submit()")
        expect(page.locator("pre")).to_contain_text("no requests from other origins")
        server.shutdown()
    assert (
        page.goto(f"{dashboard.origin}{dashboard.run}").status == 401
        and run.sh("echo alive").text == "alive\n"
    )
    page.faults.clear()  # The refusal to be framed.


def test_an_untested_fork_is_held_and_one_being_tested_cannot_be_approved(lab, page):
    swarm = LiveSwarm(lab, None, None, "--view")
    fork = swarm.api.fork(swarm.propose(definition(tests=[trial(script=BLOCK)])), tests=False)["forkId"]
    page.goto(Dashboard(swarm.process).link(f"reviews/{fork}"))
    page.get_by_label("all the same").check()
    swarm.do("a", commits("unseen"), fork=fork)
    expect(page.get_by_role("status")).to_contain_text("has changed since you opened it")
    page.get_by_role("button", name="Run its tests").click()
    expect(page.locator("#decision")).to_contain_text("Its tests are running")
    expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    eventually((swarm.home("a", fork) / "blocked").exists)
    swarm.unblock("a", fork)
    expect(page.locator("main[data-hold]")).to_contain_text("passed works")
    expect(page.get_by_role("button", name="Approve")).to_be_visible()


def test_a_message_never_goes_to_an_agent_that_was_not_chosen(lab, page):
    swarm = LiveSwarm(lab, definition("abc", routes=[]), None, "--view")
    page.goto(Dashboard(swarm.process).url)
    to = page.get_by_label("To", exact=True)
    to.select_option("c")
    page.get_by_label("Message").fill("For c alone")
    for agents, chosen in (("ac", "c"), ("a", "")):
        fork = swarm.api.fork(swarm.propose(definition(agents, routes=[])))
        swarm.approve(fork)
        expect(page.locator(".figure", has_text="Active Revision")).to_contain_text(swarm.revision[9:17])
        assert to.input_value() == chosen
    page.get_by_role("button", name="Send").click()
    assert not [url for url in page.requested if "/messages" in url]

    badge = page.locator("header .badge")
    swarm.kill()
    expect(badge).to_have_css("color", page.locator("small").first.evaluate("e => getComputedStyle(e).color"))


def test_an_opened_step_stays_itself_as_earlier_ones_leave_the_page(lab, page):
    swarm = LiveSwarm(lab, None, None, "--view")

    def log(numbers):
        with swarm.api.folder.trajectory("a").open("a") as file:
            for n in numbers:
                step = {"time": time.time() + n, "turn": "t", "kind": "result", "text": f"step {n} " * 200}
                print(json.dumps(step), file=file)

    log(range(30))
    page.goto(Dashboard(swarm.process).link("agents/a"))
    page.locator("summary", has_text="step 25 ").click()
    log(range(30, 35))
    expect(page.locator(".steps")).to_contain_text("step 34 ")
    assert page.locator("details[open] summary").text_content().startswith("step 25 ")


def test_a_served_harness_is_listed_and_its_tool_calls_are_decided(lab, page):
    rest = Server(lab)
    calls = [reply("write_file", path=path, content=HOSTILE) for path in ("denied", "allowed")]
    one = rest.create(approval_mode="interactive", mock_replies=[*calls, HOSTILE])
    rest(f"{one}/run", {"task": "Write twice", "async": True})
    rest.waiting(one)
    page.goto(rest.url)
    expect(page.locator("tr", has_text="Write twice")).to_contain_text("waits for approval")
    press(page, "Harness")
    expect(page.locator("#calls")).to_contain_text("<script>alert(1)")
    page.get_by_label("Why it is denied").fill("Not that")
    page.get_by_role("button", name="Deny").click()
    expect(page.locator("#calls")).to_contain_text('"allowed"')
    page.get_by_role("button", name="Allow").click()
    expect(page.locator(".file summary")).to_have_text(re.compile("^allowed"))
    assert page.locator("#planted, #calls, main script").count() == 0
    assert rest(one)["messages"][2]["content"] == "This call was denied: Not that"
    press(page, "Trajectory")
    expect(page.locator(".steps")).to_contain_text("Wrote")


def test_a_benchmark_and_an_archive_are_shown(lab, page):
    climb = 'for n in 2 $((RANDOM + 3)); do echo $n > value.txt; coral eval -m "$(cat title)"; done'
    lab.task(
        files={"seed/title": HOSTILE},
        agent=climb,
        run={"stop": {"max_real_attempts": 2}},
        at=lab.folder / "t",
    )
    name = HOSTILE[:58]
    suite = {
        "tasks": [{"path": "t", "threshold": 3}],
        "repeats": 2,
        "concurrency": 2,
        "configurations": {name: {}, "two": {}},
    }
    (lab.folder / "suite.yaml").write_text(json.dumps(suite))
    lab.coral("bench", "suite.yaml", "--out", "elsewhere")
    page.goto(Dashboard(lab.spawn("ui", "elsewhere")).url)
    expect(page.locator(".series .band")).to_have_count(2)
    expect(page.locator("tbody tr").first).to_contain_text(name)
    press(page, "Attempts")
    expect(page.locator(".chart text").last).to_have_text("2")
    with page.expect_download() as download:
        press(page, "Download as CSV")
    assert download.value.path().read_text().count("\n") == 3
    page.locator("summary").click()
    page.locator("a.chip").last.click()
    expect(page.locator("#best")).to_be_visible()

    lab.coral("attest", "--run", "elsewhere/t--two--1", "-o", "one.coral")
    page.goto("about:blank"), page.requested.clear()
    dashboard = Dashboard(server := lab.spawn("ui", "one.coral", env={"TMPDIR": str(lab.folder)}))
    with api.open_run(lab.folder / "one.coral") as run:
        assert check_every_page(page, dashboard, run.folder.path) > 2
    expect(page.locator("header .badge")).to_have_text("archived")
    server.terminate(), server.wait()
    eventually(lambda: not list(lab.folder.glob("coral-*")))
