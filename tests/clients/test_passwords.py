"""A password in a server's address goes to that server, and nowhere else."""

import base64
import traceback

import pytest

from boxwright_client import BoxwrightError, Client, Tls
from boxwright_client.server_urls import without_login
from tests.clients.relay import relay
from tests.clients.scenes import free_port, numbered_file
from tests.web.gateways import running_gateway

SECRET = "s3cret"


@pytest.mark.parametrize("scheme", ["", "http://", "HTTPS://", "grpc://", "htp://"])
@pytest.mark.parametrize(
    "login", ["", "u:p@", "token@", ":p@", "u:a@b@", "a@b.c:p/q@", "u:1/?#[@", "u:a://b@"]
)
def test_a_login_is_taken_out_however_it_is_typed(scheme, login):
    for place in ("host:8000", "[::1]:8000/prefix", "host"):
        assert without_login(f" {scheme}{login}{place}\n") == scheme + place


@pytest.mark.parametrize("start", ["", "grpcs://", "http://", "https://", "ftp://", "http:/"])
@pytest.mark.parametrize("password", [SECRET, f"{SECRET}/a@{SECRET}#", f"[{SECRET}"])
@pytest.mark.parametrize("tls", [None, Tls()])
def test_no_error_or_its_causes_shows_the_password(start, password, tls):
    url = f"{start}user:{password}@127.0.0.1:{free_port()}"
    with (
        pytest.raises(BoxwrightError, match=r"127\.0\.0\.1") as caught,
        Client(url, retries=0, tls=tls) as client,
    ):
        client.models()
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("scheme", ["", "http://", "https://"])
@pytest.mark.parametrize(
    "words", ["detect m a.png", "eval m --images .", "list", "probe", "bench m --images ."]
)
def test_no_command_prints_the_password(boxwright, tmp_path, monkeypatch, scheme, words):
    monkeypatch.setattr("boxwright_client.session._FIRST_CONTACT_RETRIES", 0)
    (tmp_path / "a.png").write_bytes(numbered_file(0))
    ended = boxwright(*words.split(), "--url", f"{scheme}user:{SECRET}@127.0.0.1:{free_port()}")
    assert "127.0.0.1" in ended.stderr
    assert SECRET not in ended.stdout + ended.stderr


def test_the_gateway_does_not_tell_its_callers():
    with running_gateway(f"http://user:{SECRET}@127.0.0.1:{free_port()}") as gateway:
        reply = gateway.get("models")
    assert reply.status == 503
    assert SECRET not in reply.json()["error"]


def test_a_proxy_gets_the_login(server):
    seen = []
    with (
        relay(server, lambda request: seen.append(request.headers["Authorization"])) as address,
        Client(f"http://user:a%2Fb@c@{address}") as client,
    ):
        assert client.detect("blobs", numbered_file(0)).labels == ["red"]
    assert seen == ["Basic " + base64.b64encode(b"user:a/b@c").decode()]
