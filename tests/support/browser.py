"""Opening the HTML reports in Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

MARKUP = '<img src=x onerror="document.title=1">&amp;'


@contextmanager
def launch_browser():
    """Yield a tab. In a session fixture, Playwright's event loop would break `asyncio.run`."""
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable).new_page()


def open_page(page, html, path):
    """Check that it fetches nothing, logs nothing, has no script, and fits a phone's width."""
    path.write_text(html, encoding="utf-8")
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    assert events == [page.url] and not page.locator("script, [onerror]").count()
    for width in (380, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
