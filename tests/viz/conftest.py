import shutil

import pytest
from tests.viz.screen import DESKTOP, NO_SMOOTHING, SPY, settle

FLAGS = [
    *("--disable-gpu", "--enable-unsafe-swiftshader", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if that raised an error or asked for anything else."""
    events, opened, contexts = set(), set(), []

    def visit(path, device=DESKTOP, motion="reduce"):
        contexts.append(browser.new_context(**device, offline=True, reduced_motion=motion))
        page = contexts[-1].new_page()
        page.add_init_script(SPY + NO_SMOOTHING)
        page.on("request", lambda request: events.add(request.url))
        page.on("pageerror", events.add)
        page.on("console", lambda message: message.type == "error" and events.add(message.text))  # CSP too
        opened.add(path.as_uri())
        page.goto(path.as_uri())
        settle(page.frames[-1])
        return page

    yield visit
    for context in contexts:
        context.close()
    assert events == opened
