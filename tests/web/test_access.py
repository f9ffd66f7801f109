import socket

import pytest

from boxwright_client import InvalidInputError
from boxwright_tools.web.settings import checked_origin
from tests.support.commands import parse_command
from tests.web.gateways import photo, running_gateway

FRIEND = "https://app.example"
KEY = {"Authorization": "Bearer s3cret"}


@pytest.fixture(scope="module")
def guarded(web_server):
    with running_gateway(
        web_server.grpc_url, api_key="s3cret", origins=(FRIEND,), hosts=("gpu-box",)
    ) as running:
        yield running


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "LOCALHOST:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "192.0.2.7"}, 200),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": "[:"}, 403),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "localhost:8080", "Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": FRIEND}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_by_default_only_its_own_page_may_call(gateway, headers, status):
    reply = gateway.post("detect/masks", photo(), "text/plain", headers)
    assert reply.status == status
    assert "Access-Control-Allow-Origin" not in reply.headers
    assert status == 200 or "--allow-" in reply.json()["error"]


def test_flags_let_a_name_and_an_origin_in(guarded):
    assert guarded.get("models", headers=KEY | {"Host": "gpu-box:8080"}).status == 200
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for method, headers, status in (("OPTIONS", asking, 200), ("POST", {}, 401), ("POST", KEY, 400)):
        reply = guarded.get("detect/masks", method, headers={"Origin": FRIEND} | headers)
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, FRIEND)
    assert guarded.get("models", headers=KEY | {"Origin": f"{FRIEND}.example"}).status == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (KEY, 200),
        ({"X-API-Key": "s3cret"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer s3cre"}, 401),
        ({"Authorization": "Bearer é"}, 401),
    ],
)
def test_the_key_guards_all_but_the_page(guarded, headers, status):
    assert guarded.post("detect/masks", photo(), headers=headers).status == status
    assert {guarded.get(path, headers=headers).status for path in ("models", "page/setup.json")} == {status}
    assert guarded.get("page/samples/0", headers=headers).status == (404 if status == 200 else 401)
    assert "default-src 'none'" in guarded.get("", headers=headers).headers["Content-Security-Policy"]


def test_it_listens_on_loopback_by_default():
    assert parse_command(["web"])["host"] == "127.0.0.1"


@pytest.mark.parametrize(
    ("typed", "origin"),
    [("HTTPS://App.example:443/", FRIEND), ("http://localhost:3000", "http://localhost:3000"), ("*", "*")],
)
def test_an_origin_is_read_as_a_browser_writes_it(typed, origin):
    assert checked_origin(typed) == origin


@pytest.mark.parametrize(
    "typed", ["app.example", "localhost:3000", f"{FRIEND}/page", "https://*.example", "null"]
)
def test_what_could_never_match_an_origin_is_refused(typed):
    with pytest.raises(InvalidInputError, match="SCHEME://HOST"):
        checked_origin(typed)


def test_the_command_says_why_it_cannot_start(boxwright, web_server, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = ["web", f"--url={web_server.grpc_url}", f"--port={taken.getsockname()[1]}"]
        assert "choose another --port" in boxwright(*command).err
        assert "no scheme or port" in boxwright(*command, "--allow-host=gpu-box:8080").err
        monkeypatch.setenv("BOXWRIGHT_API_KEY", "")
        assert "BOXWRIGHT_API_KEY is empty" in boxwright(*command).err
