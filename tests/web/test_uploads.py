import base64
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openapi_spec_validator
import pytest
from PIL import Image

from boxwright_client import Client, draw
from boxwright_client.contract import PARAMETER_RULES
from boxwright_tools.web import uploads
from tests.web.gateways import HEIGHT, ODD_LABELS, WIDTH, photo, running_gateway

PHOTO = photo()
TEXT = base64.b64encode(PHOTO).decode()
TASKS = {"boxes": "detect", "classes": "classify", "masks": "segment", "oriented": "oriented", "pose": "pose"}


def as_json(content):
    return {"body": json.dumps(content), "content_type": "application/json"}


def check_schema(gateway, name, value):
    components = gateway.get("openapi.json").json()["components"]
    jsonschema.validate(value, {"$ref": f"#/components/schemas/{name}", "components": components})


@pytest.mark.parametrize(
    ("model", "query", "flags"),
    [
        *((model, "", "") for model in TASKS),
        ("masks", "score_threshold=0.7", "--score=0.7"),
        ("masks", "max_detections=1&iou_threshold=.5", "--max-detections=1 --iou=0.5"),
        ("masks", "classes=green=0.5&classes=blue", "--classes=green=0.5,blue"),
        ("masks", "tile_size=128", "--tile=128"),
    ],
)
def test_an_upload_gets_what_detect_prints(gateway, web_server, boxwright, tmp_path, model, query, flags):
    (tmp_path / "街 1.png").write_bytes(PHOTO)
    printed = boxwright(
        "detect", model, "街 1.png", "--json", "--url", web_server.grpc_url, *flags.split()
    ).out
    reply = gateway.post(f"detect/{model}?{query}", fields={"image": ("街 1.png", PHOTO)})
    assert reply.data.decode() == printed
    assert reply.json()["detections"]
    check_schema(gateway, "Answer", reply.json())


@pytest.mark.parametrize(
    "request_",
    [
        {"body": PHOTO},
        {"body": PHOTO, "content_type": "application/x-www-form-urlencoded"},
        {"body": [PHOTO[:99], PHOTO[99:]]},
        {"fields": {"file": ("upload", PHOTO)}},
        as_json({"image": TEXT}),
        as_json({"image": f"data:image/png;base64,{TEXT}", "source": "upload"}),
        as_json({"image": base64.encodebytes(PHOTO).decode().replace("\n", "\r\n")}),
        as_json({"image": base64.urlsafe_b64encode(PHOTO + b"\xff" * 4).decode().rstrip("=")}),
        {"body": json.dumps({"image": TEXT}).encode("utf-8-sig"), "content_type": "text/plain"},
    ],
)
def test_every_kind_of_body_gives_the_same(gateway, request_):
    expected = gateway.post("detect/masks", fields={"image": ("upload", PHOTO)}).json()
    assert len(expected["detections"]) == 2
    assert gateway.post("detect/masks", **request_).json() == expected


def test_a_form_may_come_in_any_pieces_and_name_its_file_in_a_code_page(gateway):
    head = b'--x\r\ncontent-DISPOSITION: form-data; name="image"; filename="caf\xe9.png"\r\n\r\n'
    body = head + PHOTO + b"\r\n--x--\r\n"
    pieces = [body[start : start + 7] for start in range(0, len(body), 7)]
    answer = gateway.post("detect/masks", pieces, "multipart/form-data; boundary=x").json()
    assert (answer["source"], len(answer["detections"])) == ("café.png", 2)
    cut_short = gateway.post("detect/masks", body[:-20], "multipart/form-data; boundary=x")
    assert "0 whole files" in cut_short.json()["error"]


@pytest.mark.parametrize(
    ("path", "request_", "status", "cause"),
    [
        ("masks", {}, 400, "no body"),
        ("masks", {"body": b"notes"}, 400, "not a JPEG"),
        ("masks", {"fields": {"image": ("a.jpg", b"")}}, 400, "0 bytes"),
        ("masks", {"fields": {"image": "street.jpg"}}, 400, "image=@street.jpg"),
        ("masks", {"fields": {"image": ("a", PHOTO), "score_threshold": "0.5"}}, 400, "in the query"),
        ("masks", {"fields": [("image", ("a", PHOTO))] * 2}, 400, "2 whole files"),
        ("masks", {"fields": [("image", ("a", PHOTO))] * 17}, 400, "over 16 parts"),
        ("masks", {"body": b"junk", "content_type": "multipart/form-data"}, 400, "boundary"),
        ("masks", {"body": b"junk", "content_type": "multipart/form-data; boundary=x"}, 400, "multipart"),
        (
            "masks",
            {"body": b"\xff\xd8", "content_type": "application/x-www-form-urlencoded"},
            400,
            "curl's -d",
        ),
        ("masks", {"body": '{"image": '}, 400, "not valid JSON"),
        ("masks", as_json([TEXT]), 400, "must be an object"),
        ("masks", as_json({"image": "street.jpg"}), 400, "neither Base64"),
        ("masks", as_json({"image": TEXT, "score_threshold": 0.5}), 400, "in the query"),
        ("masks", {"body": PHOTO, "headers": {"Content-Encoding": "gzip"}}, 415, "gzip"),
        ("masks?score=0.5", {"body": PHOTO}, 400, "the parameters are score_threshold"),
        ("masks?score_threshold=0,5", {"body": PHOTO}, 400, "from 0 to 1, not '0,5'"),
        ("masks?score_threshold=nan", {"body": PHOTO}, 400, "from 0 to 1"),
        ("masks?tile_size=64&tile_size=96", {"body": PHOTO}, 400, "2 times"),
        ("masks?classes=gren", {"body": PHOTO}, 400, "the nearest are green"),
        ("masks?format=gif", {"body": PHOTO}, 400, "json, jpeg, png"),
        ("masks?masks=some", {"body": PHOTO}, 400, "true or false"),
        ("absent", {"body": PHOTO}, 404, "it serves boxes, classes"),
        ("", {"body": PHOTO}, 404, "POST /detect/NAME"),
    ],
)
def test_a_bad_request_gets_its_status_and_cause(gateway, path, request_, status, cause):
    reply = gateway.post(f"detect/{path}", **request_)
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/json")
    assert cause in reply.json()["error"]


def test_the_wrong_method_is_told_the_right_one(gateway):
    reply = gateway.get("detect/masks")
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    assert "POST /detect/NAME" in reply.json()["error"]


def test_a_url_is_never_fetched(gateway):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/street.jpg"
        for request in (
            {"body": url},
            {"fields": {"image": url}},
            as_json({"image": url}),
            as_json({"url": url}),
        ):
            assert "never fetches" in gateway.post("detect/masks", **request).json()["error"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("query", "accept", "media_type"),
    [
        ("", "*/*", "application/json"),
        ("", "application/json, text/plain, */*", "application/json"),
        ("", "text/html,image/avif,image/webp,*/*;q=0.8", "application/json"),
        ("", "image/*", "image/jpeg"),
        ("", "*/*, image/png", "image/png"),
        ("", "application/json;q=0.5, image/jpeg", "image/jpeg"),
        ("", "image/png;q=0", "application/json"),
        ("format=jpg", "application/json", "image/jpeg"),
    ],
)
def test_the_answer_has_the_form_that_was_asked_for(gateway, query, accept, media_type):
    reply = gateway.post(f"detect/masks?{query}", PHOTO, headers={"Accept": accept})
    assert reply.headers["Content-Type"] == media_type
    if media_type.startswith("image"):
        assert Image.open(io.BytesIO(reply.data)).get_format_mimetype() == media_type


def test_the_drawn_picture_is_the_clients(gateway, web_server):
    with Client(web_server.grpc_url) as client:
        expected = draw(PHOTO, client.detect("masks", PHOTO))
    drawn = Image.open(io.BytesIO(gateway.post("detect/masks?format=png", PHOTO).data))
    assert drawn.size == (WIDTH, HEIGHT)
    np.testing.assert_array_equal(drawn, expected)


def test_masks_can_be_left_out(gateway):
    found = gateway.post("detect/masks?masks=False", PHOTO).json()["detections"]
    assert ["mask" in each for each in found] == [False, False]


def test_models_are_listed_with_tasks_and_labels(gateway):
    models = gateway.get("models").json()["models"]
    assert {model["name"]: model["task"] for model in models} == TASKS
    assert (models[0]["labels"], models[0]["second_labels"][0]) == (list(ODD_LABELS), "dark")
    check_schema(gateway, "Model", models[0])


def test_the_description_is_valid_and_has_every_parameter(gateway):
    description = gateway.get("openapi.json").json()
    openapi_spec_validator.validate(description)
    parameters = description["paths"]["/detect/{name}"]["post"]["parameters"]
    assert set(PARAMETER_RULES) <= {each["name"] for each in parameters}


def test_many_callers_each_get_their_own_answer(gateway):
    def call(number):
        file = (f"{number}.png", PHOTO)
        answer = gateway.post(f"detect/masks?max_detections={1 + number % 2}", fields={"image": file}).json()
        return answer["source"], len(answer["detections"])

    with ThreadPoolExecutor(80) as callers:
        assert list(callers.map(call, range(80))) == [(f"{n}.png", 1 + n % 2) for n in range(80)]


def exchange(gateway, sent):
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=20) as connection:
        connection.sendall(sent)
        return connection.recv(4096)


def test_bodies_are_limited_in_size_and_silence(web_server, monkeypatch):
    monkeypatch.setattr(uploads, "SILENCE_S", 0.5)
    head = b"POST /detect/masks HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with running_gateway(web_server.grpc_url, max_body_bytes=len(PHOTO)) as gateway:
        assert exchange(gateway, head % (len(PHOTO) + 1)).startswith(b"HTTP/1.1 413")
        assert exchange(gateway, head % len(PHOTO)).startswith(b"HTTP/1.1 408")
        chunked = gateway.post("detect/masks", [PHOTO, b"1"])
        assert (chunked.status, "--max-body-bytes" in chunked.json()["error"]) == (413, True)
        assert gateway.post("detect/masks", PHOTO).status == 200


def test_a_head_is_limited_but_a_body_is_not_taken_for_one(gateway):
    with pytest.raises(ConnectionError):
        exchange(gateway, b"GET / HTTP/1.1\r\nCookie: " + b"x" * 30_000_000)
    assert [gateway.post("detect/masks", PHOTO + bytes(2_000_000)).status for _ in range(2)] == [200, 200]


def test_a_server_that_never_answers_is_a_timeout():
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        running_gateway(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout_s=0.2) as gateway,
    ):
        assert gateway.post("detect/masks", PHOTO).status == 504
        assert gateway.get("health").status == 200
