"""Chromium, for the tests of pages."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import require

expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    program = require("chromium")
    with sync_playwright() as playwright:
        fake_webcam = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
        yield playwright.chromium.launch(executable_path=program, args=fake_webcam)


@contextmanager
def checked_page(browser):
    """A test fails if the page throws, opens a dialog, breaks its policy or calls another host."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: "//127.0.0.1:" in request.url or faults.append(request.url))
        yield page
    assert faults == []
