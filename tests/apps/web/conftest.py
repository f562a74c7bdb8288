"""Headless Chromium, on the page of the real program."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.serving import Workbench

PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs Chromium")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser, gesso):
    """open_page(model, *flags, at="#/jobs") serves the model in `gesso`'s home, and gives the page and the server.

    The test fails on an error in the console, unless it holds the text `tolerated`, and on a request to elsewhere.
    """
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_MS)
    servers, faults = [], []

    def start(model=None, *flags, at="", tolerated=None):
        servers.append(server := Workbench(gesso, model, *flags))
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda m: m.type != "error" or (tolerated and tolerated in m.text) or faults.append(m.text))
        page.on("request", lambda r: r.url.startswith((server.url, "data:", "blob:")) or faults.append(r.url))
        page.goto(f"{server.url}/{at}")
        return page, server

    yield start
    context.close()
    for server in servers:
        server.__exit__()
    assert not faults
