"""The page, in Chromium, against real Triton."""

import io
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from boxwright_client.oriented import corners
from boxwright_tools.server.supervisor import free_ports, running_server
from tests.support.browser import checked_page, chromium
from tests.support.graphs import blob_detector
from tests.support.programs import require, run
from tests.support.prompted_graphs import word_detector
from tests.support.server import serving, with_serving
from tests.web.gateways import GREEN, HEIGHT, HTML_LABEL, ODD_LABELS, RED, WIDTH, photo, running_gateway

GREY, PURE_RED = (114, 114, 114), (255, 0, 0)
FIRST_CLASS = (255, 169, 89)  # the colour that it is drawn in


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    with checked_page(browser) as opened:
        yield opened


def visit(page, gateway, model):
    page.goto(f"{gateway.url}?model={model}")
    expect(page.locator("#snippet")).to_contain_text(f"detect/{model}")


def pick(page, data=None, name="blobs.png"):
    page.set_input_files("#file", {"name": name, "mimeType": "", "buffer": data or photo()})
    expect(page.locator("#picture-name")).to_have_text(name)
    settle(page)


def settle(page):
    expect(page.locator("#viewer")).to_have_attribute("aria-busy", "false")


def listed(page):
    return page.locator("#objects .name:not(.quiet)")


def shows(page, point, colour):
    """Whether the canvas has that colour at that point of the picture."""
    script = """(canvas, [x, y]) =>
        [...canvas.getContext("2d").getImageData(x * canvas.width, y * canvas.height, 1, 1).data]"""
    found = page.locator("#canvas").evaluate(script, [float(point[0]) / WIDTH, float(point[1]) / HEIGHT])
    return found[:3] == pytest.approx(colour, abs=30)


def download(page, what):
    with page.expect_download() as started:
        page.get_by_label(f"Download the {what}").click()
    return Path(started.value.path()).read_bytes()


def test_each_task_is_drawn(page, gateway):
    def switch(model):
        page.get_by_label("Model").select_option(model)
        settle(page)
        return json.loads(download(page, "JSON"))["detections"][0]

    visit(page, gateway, "boxes")
    expect(page.get_by_text("Drop, paste or choose a picture")).to_be_visible()
    pick(page)
    left_edge, inside, outside = (RED[0], 140), (48, 140), (128, 40)
    assert shows(page, left_edge, FIRST_CLASS) and shows(page, inside, PURE_RED)
    expect(page.locator("#objects .quiet")).to_contain_text(["bright, or white"])
    expect(page.locator("#timing")).to_contain_text("ms")

    switch("masks")
    assert shows(page, inside, np.add(PURE_RED, FIRST_CLASS) / 2) and shows(page, outside, GREY)

    points = np.array(switch("pose")["keypoints"])[:, :2]
    assert shows(page, points[8], (255, 255, 255))
    # The points lie along one line, and limbs join the later ones.
    assert shows(page, points[13:15].mean(axis=0), FIRST_CLASS) and shows(page, inside, PURE_RED)

    (turned,) = corners(np.float32([switch("oriented")["oriented_box"]]))
    assert shows(page, turned[:2].mean(axis=0), FIRST_CLASS) and not shows(page, (RED[0], 80), FIRST_CLASS)

    switch("classes")
    expect(page.get_by_role("heading", name="3 top classes")).to_be_visible()
    expect(listed(page)).to_have_text(["red", "green", "blue"])
    expect(page.get_by_label("Use tiles")).to_be_hidden()


def test_settings_change_the_answer_and_the_last_one_wins(page, gateway):
    visit(page, gateway, "masks")
    pick(page)
    expect(listed(page)).to_have_text(["red", "green"])
    slider, held = page.get_by_label("Score threshold", exact=True), []
    page.route("**/detect/**", lambda route: held.append(route), times=1)
    drag = "(it, value) => { it.value = value; it.dispatchEvent(new Event('input', { bubbles: true })) }"
    with page.expect_request("**/detect/**"):
        slider.evaluate(drag, "0.3")
    for score in ("0.4", "0.5", "0.7"):
        slider.evaluate(drag, score)
    expect(page.get_by_text("Detecting…")).to_be_visible()
    expect(page.get_by_label("Download the JSON")).to_be_disabled()
    asked = []
    page.on("request", lambda request: asked.append(request.url.partition("?")[2]))
    held[0].continue_()
    settle(page)
    assert asked == ["score_threshold=0.7"]
    expect(listed(page)).to_have_text(["red"])

    page.get_by_label("Maximum results").fill("1")
    expect(page.get_by_text("That is the maximum")).to_be_visible()
    slider.press("End")
    expect(page.get_by_role("heading", name="Nothing found")).to_be_visible()
    page.get_by_role("button", name="Reset").click()
    page.get_by_label("Use tiles").check()
    page.get_by_label("Tile size").fill("96")
    settle(page)
    assert asked[-1] == "score_threshold=0.25&tile_size=96"
    expect(page.locator("#capped")).to_be_hidden()
    answer = gateway.post(f"detect/masks?{asked[-1]}", fields={"image": ("blobs.png", photo())})
    assert download(page, "JSON") == answer.data
    saved = Image.open(io.BytesIO(download(page, "picture")))
    assert saved.size == (WIDTH, HEIGHT)
    assert saved.getpixel((48, 140)) != pytest.approx(PURE_RED, abs=30)


def test_a_typed_number_is_asked_for_once_and_a_wrong_one_is_explained(page, gateway):
    page.clock.install()
    visit(page, gateway, "masks")
    pick(page, photo("JPEG"), "blobs.jpg")
    page.clock.pause_at(time.time() + 600)
    asked, cancelled = [], []
    page.on("request", lambda request: asked.append(request.url.partition("&")[2]))
    page.on("requestfailed", lambda request: cancelled.append(request.url.partition("&")[2]))
    page.route("**/detect/*tile_size*", lambda route: None)  # as slow as tiles can be
    with page.expect_request("**/detect/**"):
        page.get_by_label("Use tiles").check()
    tile_size, alert = page.get_by_label("Tile size"), page.get_by_role("alert")
    tile_size.select_text()
    with page.expect_request("**/detect/*1280"):
        for digit in "1280":
            page.keyboard.press(digit)
            page.clock.run_for(500)
            expect(alert).to_be_hidden()
        page.clock.run_for(500)
    page.get_by_role("button", name="Reset").click()
    settle(page)
    assert asked[1:] == ["tile_size=1280", ""]
    assert cancelled == asked[:2]
    expect(listed(page)).to_have_count(2)

    page.get_by_label("Use tiles").check()
    for field, text, cause in (
        (tile_size, "12", "Tile size cannot be 12Give a whole number from 32 to 65,536."),
        (page.get_by_label("Maximum results"), "2.5", "results cannot be 2.5Give a whole number from 1 to"),
    ):
        field.fill(text)
        field.press("Tab")
        expect(alert).to_contain_text(cause)
    page.get_by_role("button", name="Reset").click()
    expect(alert).to_be_hidden()

    page.locator("#classes summary").click()
    page.get_by_role("checkbox", name="blue").check()
    expect(page.locator("#results-note")).to_contain_text("classes ticked")
    asked.clear()
    page.set_input_files("#file", {"name": "street.MOV", "mimeType": "", "buffer": bytes(99)})
    expect(alert).to_contain_text("For a video, run boxwright detect masks")
    assert asked == []


def test_in_a_crowd_rows_and_boxes_lead_to_each_other_and_the_download_is_whole(page, gateway):
    """The answer is made up, since the test's models find three objects at most."""
    size, side = (6000, 4000), 30
    places = [(150 + 280 * (number % 21), 100 + 195 * (number // 21)) for number in range(413)]
    found = [
        {"box": [x, y, x + side, y + side], "score": 0.9, "class_id": 0, "label": "red"} for x, y in places
    ]
    answer = {"source": "crowd.jpg", "width": size[0], "height": size[1], "detections": found}
    picture, file = Image.new("RGB", size, GREY), io.BytesIO()
    picture.paste(PURE_RED, found[400]["box"])
    picture.save(file, "JPEG")
    visit(page, gateway, "masks")
    page.route("**/detect/**", lambda route: route.fulfill(json=answer))
    pick(page, file.getvalue(), "crowd.jpg")
    rows, zoom, canvas = page.locator("#objects li"), page.locator("#zoom-fit"), page.locator("#canvas")
    expect(rows).to_have_count(413)
    whole, box = zoom.text_content(), canvas.bounding_box()

    def on_screen(number):
        return np.add(places[number], side / 2) * box["width"] / size[0] + (box["x"], box["y"])

    page.mouse.click(*on_screen(350))
    expect(rows.nth(350)).to_have_attribute("aria-selected", "true")
    expect(rows.nth(350)).to_be_in_viewport()

    # The wheel keeps the point under the mouse, and a drag carries it along.
    page.mouse.move(*on_screen(220))
    page.mouse.wheel(0, -500)
    expect(zoom).not_to_have_text(whole)
    page.mouse.down()
    page.mouse.move(*np.add(on_screen(220), (70, 40)), steps=3)
    page.mouse.up()
    expect(rows.nth(350)).to_have_attribute("aria-selected", "true")
    page.mouse.click(*np.add(on_screen(220), (70, 40)))
    expect(rows.nth(220)).to_have_attribute("aria-selected", "true")

    rows.nth(400).click()
    expect(zoom).to_have_text("213%")
    pixels = np.asarray(Image.open(io.BytesIO(canvas.screenshot())).convert("RGB"), int)
    assert (np.abs(pixels - PURE_RED).max(axis=2) < 40).sum() > 50 * 50
    canvas.press("0")
    expect(zoom).to_have_text(whole)

    saved = Image.open(io.BytesIO(download(page, "picture")))
    assert saved.size == size
    inside = np.asarray(saved.crop(np.add(found[400]["box"], (4, 4, -4, -4)).tolist()), int)
    assert np.abs(inside - PURE_RED).max() < 60
    assert saved.getpixel((places[0][0], places[0][1] + 15)) != pytest.approx(GREY, abs=30)


def test_a_detector_comes_first_and_choices_outlast_a_change_of_model_and_page(page, gateway):
    models = gateway.get("models").json()["models"]
    assert models[1]["task"] == "classify"
    page.route("**/models", lambda route: route.fulfill(json={"models": models[1:]}))
    page.goto(f"{gateway.url}?score_threshold=0.4")
    chooser, score = page.get_by_label("Model"), page.get_by_label("Score threshold", exact=True)
    expect(chooser).to_have_value("masks")
    pick(page)
    score.fill("0.5")
    page.locator("#classes summary").click()
    page.get_by_role("checkbox", name="green").check()
    for model in ("classes", "pose", "masks"):
        chooser.select_option(model)
    page.get_by_role("link", name="API").click()
    page.get_by_role("link", name="Try it").click()
    expect(listed(page)).to_have_text(["green"])
    expect(page.locator("#picture-name")).to_have_text("blobs.png")
    expect(page.locator("#snippet")).to_contain_text("detect/masks?score_threshold=0.5&classes=green")
    stored = page.evaluate("""() => new Promise((resolve) => {
        indexedDB.open("boxwright").onsuccess = ({ target }) => {
            const reading = target.result.transaction("pictures").objectStore("pictures").getAll();
            reading.onsuccess = async () =>
                resolve([...new Uint8Array(await new Blob(reading.result).arrayBuffer())]);
        };
    })""")
    assert len(stored) >= len(photo()) and photo()[:8] not in bytes(stored)


def test_odd_labels_and_names_stay_text_even_in_the_copied_code(page, gateway, tmp_path):
    name = "<b>it's, a; $(name) 猫.png"
    (tmp_path / name).write_bytes(photo())
    visit(page, gateway, "boxes")
    pick(page, name=name)
    expect(listed(page)).to_have_text([HTML_LABEL, ODD_LABELS[1]])
    page.locator("#classes summary").click()
    for label in ODD_LABELS[1:]:
        page.get_by_role("checkbox", name=label).check()
    page.get_by_label(f"Score threshold of {ODD_LABELS[1]}").fill("0.5")
    settle(page)
    expect(listed(page)).to_have_text([ODD_LABELS[1]])
    expect(page.locator("main img, main b")).to_have_count(0)
    shown = json.loads(download(page, "JSON"))

    def copied(language):
        page.get_by_label(language, exact=True).check()
        page.locator("#copy").click()
        return page.evaluate("navigator.clipboard.readText()")

    require("curl")
    assert json.loads(run("sh", "-c", copied("curl"), cwd=tmp_path)) == shown
    assert run(sys.executable, "-c", copied("Python"), cwd=tmp_path) == f"{shown}\n"


def test_a_bad_file_is_explained_and_a_drop_or_paste_follows(page, gateway):
    bring = """([kind, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], `${kind}.png`));
        const event = kind === "drop" ? new DragEvent(kind, { dataTransfer: data, bubbles: true })
            : new ClipboardEvent(kind, { clipboardData: data, bubbles: true });
        document.body.dispatchEvent(event);
    }"""
    visit(page, gateway, "masks")
    for kind in ("drop", "paste"):
        pick(page, b"only text", "notes.jpg")
        expect(page.get_by_role("alert")).to_contain_text("not a JPEG")
        expect(listed(page)).to_have_count(0)
        page.evaluate(bring, [kind, list(photo())])
        expect(listed(page)).to_have_count(2)
        expect(page.get_by_role("alert")).to_be_hidden()


def test_photos_are_shown_as_the_server_sees_them(page, gateway):
    def oriented(image_format, orientation, turn):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        return photo(image_format, turn, exif=exif, quality=95)

    pillow_heif.register_heif_opener()
    files = {
        "sideways.jpg": oriented("JPEG", 6, Image.Transpose.ROTATE_90),
        "upside-down.webp": oriented("WEBP", 3, Image.Transpose.ROTATE_180),
        "phone.heic": photo("HEIF", quality=95),
        "scan.tiff": photo("TIFF"),
    }
    visit(page, gateway, "boxes")
    for name, data in files.items():
        pick(page, data, name)
        expect(page.locator("#picture-size")).to_have_text(f"{WIDTH} \N{MULTIPLICATION SIGN} {HEIGHT}")
        assert shows(page, (48, 140), PURE_RED) and shows(page, np.add(GREEN[:2], 20), (0, 153, 0)), name


def test_a_stopped_server_is_reported_and_its_return_noticed(page, tmp_path):
    ports = tuple(free_ports(3))
    model = with_serving(blob_detector(), layout="fused", max_batch=1)
    with running_gateway(f"127.0.0.1:{ports[1]}") as gateway:
        with serving(tmp_path, {"blobs": model}, ports=ports, drain=False):
            visit(page, gateway, "blobs")
            pick(page)
            expect(listed(page)).to_have_count(2)
        page.get_by_label("Score threshold", exact=True).fill("0.7")
        expect(page.get_by_role("alert")).to_contain_text("boxwright serve")
        expect(listed(page)).to_have_count(0)
        reply = gateway.post("detect/blobs", photo())
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        with running_server(tmp_path, ports=ports, drain=False):
            expect(listed(page)).to_have_text(["red"])
            expect(page.get_by_role("alert")).to_be_hidden()
    page.get_by_label("Score threshold", exact=True).fill("0.5")
    expect(page.get_by_role("alert")).to_contain_text("boxwright web")


def test_the_page_asks_for_the_key_and_keeps_it_out_of_the_code(page, web_server, tmp_path):
    sample = tmp_path / "sample.png"
    sample.write_bytes(photo())
    settings = {"api_key": "s3cret", "samples": (sample,), "max_body_bytes": 10_000}
    with running_gateway(web_server.grpc_url, **settings) as gateway:
        page.goto(f"{gateway.url}?model=masks&score_threshold=0.7")
        for key, title in (("wrong", "needs its key"), ("s3cret", "was refused")):
            expect(page.get_by_role("alert")).to_contain_text(title)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect(listed(page)).to_have_text(["red"])
        code = page.locator("#snippet").inner_text()
        assert "s3cret" not in code + page.url
        require("curl")
        printed = run("sh", "-c", code, cwd=tmp_path, env=os.environ | {"BOXWRIGHT_API_KEY": "s3cret"})
        assert len(json.loads(printed)["detections"]) == 1
        page.set_input_files("#file", {"name": "large.png", "mimeType": "", "buffer": bytes(10_001)})
        expect(page.get_by_role("alert")).to_contain_text("too large")


def test_a_late_answer_leaves_a_newer_notice_standing(page, web_server):
    with running_gateway(web_server.grpc_url, max_body_bytes=10_000) as gateway:
        visit(page, gateway, "masks")
        held = []
        page.route(lambda url: "format=jpeg" in url, lambda route: held.append(route))
        with page.expect_request(lambda request: "format=jpeg" in request.url):
            page.set_input_files("#file", {"name": "blobs.png", "mimeType": "", "buffer": photo()})
        page.set_input_files("#file", {"name": "large.png", "mimeType": "", "buffer": bytes(10_001)})
        expect(page.get_by_role("alert")).to_contain_text("too large")
        held.pop().continue_()
        settle(page)
        assert page.locator("#problem-title").text_content() == "That file is too large"


def test_the_webcam_runs_until_stopped(page, gateway):
    visit(page, gateway, "masks")
    page.get_by_role("button", name="Webcam").click()
    for _ in range(3):
        page.wait_for_event("response", lambda response: "/detect/" in response.url and response.ok)
    page.get_by_role("button", name="Stop").click()
    answer = json.loads(download(page, "JSON"))
    # Chromium's stand-in for a camera is green.
    assert (answer["source"], answer["detections"][0]["label"]) == ("webcam.jpg", "green")


def test_it_works_by_keyboard_at_a_phones_width(page, gateway):
    def tab_to(target):
        for _ in range(15):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.id") == target:
                return
        pytest.fail(f"Tab never reached {target}")

    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, gateway, "boxes")
    with page.expect_file_chooser() as chooser:
        tab_to("pick")
        page.keyboard.press("Enter")
    chooser.value.set_files({"name": f"{'long ' * 30}.png", "mimeType": "", "buffer": photo()})
    expect(listed(page)).to_have_count(2)
    settle(page)
    tab_to("objects")
    page.keyboard.press("End")
    expect(page.get_by_role("option", selected=True).last).to_contain_text(ODD_LABELS[1])
    assert not shows(page, (RED[0], 140), FIRST_CLASS)
    page.set_viewport_size({"width": 320, "height": 480})
    page.locator("#classes summary").click()
    stops = []
    while len(stops) < 9 and page.evaluate("document.activeElement.id") != "save-json":
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.type"))
    assert stops.count("checkbox") == 1
    page.get_by_role("checkbox", name=HTML_LABEL).press("ArrowDown")
    page.keyboard.press("Space")
    expect(listed(page)).to_have_text([ODD_LABELS[1]])
    for control in (page.locator("#copy"), page.get_by_label("Maximum results"), page.locator("#objects")):
        control.click()  # which fails if the picture covers it
        expect(page.locator("#canvas")).to_be_in_viewport(ratio=0.95)
    rights = "(all) => all.map((each) => each.getBoundingClientRect().right)"
    assert max(page.locator("main, button, input, select, a, canvas, .figure").evaluate_all(rights)) <= 320


def test_the_reference_shows_the_description(page, gateway):
    page.goto(f"{gateway.url}docs")
    expect(page.get_by_role("heading", name="POST /detect/{name}")).to_be_visible()
    expect(page.get_by_role("term").filter(has_text="oriented_box")).to_be_visible()


@pytest.mark.slow
def test_a_model_that_reads_text_has_a_box_for_its_prompts(page, tmp_path):
    models = {"words": with_serving(word_detector(), layout="fused")}
    with serving(tmp_path, models) as server, running_gateway(server.grpc_url) as gateway:
        visit(page, gateway, "words")
        expect(page.locator("#classes")).to_be_hidden()
        expect(page.locator("#score_threshold-shown")).to_have_text("0.12")
        pick(page)
        page.fill("#prompts", "sky, 红色 <b>")
        expect(listed(page)).to_have_text(["红色 <b>"])
