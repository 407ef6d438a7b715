"""Headless Chromium for the tests of pages. SLUICEGATE_PICTURES names a folder for photographs."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

PICTURES = os.environ.get("SLUICEGATE_PICTURES")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    assert shutil.which("chromium"), "these tests need chromium on PATH"
    with sync_playwright() as playwright:
        # No name can be looked up, so Chromium's own requests go nowhere.
        flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    """A script's error, a refusal by the content policy or a request to another site fails the test."""
    page, mishaps, sites = browser.new_page(viewport={"width": 1280, "height": 800}, locale="en-US"), [], set()
    page.on("pageerror", lambda error: mishaps.append(error))
    expected = re.compile("net::|status of 401")
    page.on("console", lambda it: it.type == "error" and not expected.search(it.text) and mishaps.append(it.text))
    page.on("request", lambda request: sites.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert not mishaps and len(sites) == 1


def photograph(page, name, **options):
    if PICTURES:
        page.screenshot(path=f"{PICTURES}/{name}.png", full_page=True, **options)


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))
