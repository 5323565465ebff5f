import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=90_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium")


@pytest.fixture
def page(browser):
    """`page.faults` holds script errors and whatever the content policy had to block."""
    with browser.new_context() as context:
        page = context.new_page()
        page.faults, page.requested = [], []
        page.on("pageerror", lambda error: page.faults.append(str(error)))
        page.on(
            "console", lambda message: "Content Security" in message.text and page.faults.append(message.text)
        )
        page.on("request", lambda request: page.requested.append(request.url))
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if dialog.type == "confirm" else page.faults.append(dialog),
        )
        yield page
        assert page.faults == []
