"""The page of `watch`, in Chromium, against real Triton and a real camera."""

import csv
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.cameras.shop import AT_THE_TILL, Watching
from tests.support.browser import checked_page, chromium
from tests.support.waiting import wait_until
from tests.video.cameras import PASSWORD

NAME = "<img src=x onerror=alert(1)> till #1?"
WIDTH, HEIGHT = 128, 96


@pytest.fixture
def watch(tmp_path, clients_server):
    with Watching(tmp_path, clients_server.grpc_url) as running:
        yield running


@pytest.fixture
def page():
    with chromium() as browser, checked_page(browser) as opened:
        yield opened


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def go_to(page, screen):
    page.get_by_role("link", name=screen, exact=True).click()


def test_an_owner_adds_a_camera_draws_on_it_and_sees_what_happens(page, camera, watch):
    unlock(page, watch)
    add_camera(page, camera)
    draw_places(page, watch)

    door = page.locator("#camera-places li", has_text="door")
    expect(door).to_contain_text("0 forward0 backward")
    expect(page.locator("#live-canvas")).to_be_visible()
    wait_until(lambda: watch.events("event=appear"))
    camera.scene.goal = AT_THE_TILL
    expect(door).to_contain_text("1 forward0 backward")

    check_events(page)
    check_chart(page)
    page.set_viewport_size({"width": 360, "height": 640})
    for screen in ("Events", "Counts", "Cameras"):
        go_to(page, screen)
        expect(page.get_by_role("heading", name=screen, exact=True)).to_be_focused()
        assert page.evaluate("() => document.documentElement.scrollWidth") == 360
    check_outages(page, watch, camera)


def unlock(page, watch):
    page.goto(f"{watch.url}/watch/")
    page.get_by_label("API key").fill("wrong")
    button(page, "Unlock").click()
    expect(page.get_by_text("That key was refused")).to_be_visible()
    page.goto(watch.link)
    expect(page.get_by_text("Add your first camera")).to_be_visible()
    assert watch.key not in page.url


def add_camera(page, camera):
    button(page, "Add a camera").click()
    form = page.get_by_role("dialog")
    form.get_by_label("Name", exact=True).fill(NAME)
    form.get_by_label("Model").select_option("blobs")
    form.get_by_label("Address").fill("camera-1")
    button(page, "Add").click()
    expect(form.get_by_role("alert")).to_contain_text("needs a url that starts with")
    form.get_by_label("Address").fill(camera.url)
    form.get_by_label("Address").blur()
    assert PASSWORD not in form.get_by_label("Address").input_value()
    button(page, "Add").click()
    expect(page.get_by_role("heading", name=NAME)).to_be_visible()
    expect(page.locator("#camera-health")).to_contain_text("Online")
    assert PASSWORD not in page.content()


def draw_places(page, watch):
    go_to(page, "Lines and zones")
    button(page, "Line").click()
    board = page.locator("#board").bounding_box()
    x = board["x"] + board["width"] * 48 / WIDTH
    page.mouse.move(x, board["y"] + 2)
    page.mouse.down()
    page.mouse.move(x, board["y"] + board["height"] + 5)
    page.mouse.up()
    page.keyboard.type("door")
    assert (
        page.locator("#shapes").get_by_text("forward").bounding_box()["x"] > x
    )  # the way that the visitor walks

    # By keyboard alone, from the middle of the picture, in steps of 3 pixels.
    button(page, "Zone").press("Enter")
    for arrow, steps in [("Right", 6), ("Right", 14), ("Down", 14), ("Left", 14), ("Left", 0)]:
        for key in [f"Arrow{arrow}"] * steps + ["Enter"]:
            page.keyboard.press(key)
    page.keyboard.type("door")
    page.get_by_label("Alert after a stay").fill("1")
    page.get_by_label("Point 1 of").press("Shift+ArrowUp")
    button(page, "Save").click()
    expect(page.locator("#editor-fault")).to_contain_text("a name of its own")
    page.keyboard.type("queue")
    button(page, "Save").click()
    expect(page.get_by_role("heading", name=NAME)).to_be_visible()
    saved = watch.get("/cameras")["cameras"][0]
    assert saved["lines"] == {"door": {"points": [48, 0, 48, HEIGHT]}}
    assert saved["zones"] == {"queue": {"points": [82, 47, 124, 48, 124, 90, 82, 90], "linger_seconds": 1}}


def check_events(page):
    go_to(page, "Events")
    rows = page.locator("#event-list button")
    expect(rows).to_contain_text(["stayed in", "entered", "crossed", "came online"])
    page.get_by_label("Line or zone").select_option("queue")
    expect(rows).to_have_count(2)
    rows.first.click()
    event = page.get_by_role("dialog", name=re.compile("stayed in .queue"))
    expect(event.get_by_role("link", name=NAME)).to_be_visible()
    expect(event.get_by_role("img", name="Snapshot")).to_have_js_property("naturalWidth", WIDTH)
    event.get_by_label("Clip").check()
    expect(event.locator("video")).to_have_js_property("videoWidth", WIDTH)
    page.keyboard.press("Escape")
    page.get_by_label("Find a text").fill("AB123")
    expect(page.get_by_text("No event matches")).to_be_visible()


def check_chart(page):
    go_to(page, "Counts")
    page.get_by_label("By day").check()
    door = page.locator(".chart", has_text="door")
    expect(door.locator(".bars > div")).to_have_count(30)
    expect(door.locator(".legend")).to_have_text("1 forward0 backwardnot watched")
    door.get_by_role("slider").press("Home")
    expect(door.locator(".facts")).to_contain_text(": not watched.")
    with page.expect_download() as started:
        page.get_by_label("Download as CSV").click()
    rows = csv.DictReader(Path(started.value.path()).read_text().splitlines())
    assert [(row["place"], row["direction"]) for row in rows if row["count"] == "1"] == [
        ("door", "forward"),
        ("queue", "enter"),
    ]


def check_outages(page, watch, camera):
    tile = page.locator(".tile")
    expect(tile).to_have_class(re.compile("painted"))
    camera.is_off = True
    expect(tile).to_contain_text("Offline since")
    tile.click()
    button(page, "Settings").click()
    button(page, "Remove").click()
    button(page, "Remove").click()
    expect(page.get_by_text("Add your first camera")).to_be_visible()
    watch.stop()
    expect(page.get_by_text("Boxwright is not answering", exact=True)).to_be_visible()
