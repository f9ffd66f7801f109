"""Logging in to cameras, and checking their certificates."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from boxwright_client.errors import InvalidInputError, LoginRefusedError
from boxwright_client.video import logins
from boxwright_client.video.camera_access import PYAV_VERSION
from boxwright_client.video.containers import open_container
from boxwright_client.video.sources import expand_variables, parse_source
from boxwright_tools.cli.app import make_app
from boxwright_tools.detecting import camera_check
from tests.support.certificates import self_signed
from tests.video import cameras
from tests.video.cameras import PASSWORD, USER
from tests.video.clips import RATE, write_clip

ODD_PASSWORDS = ["s3c#ret", "s3c?r=et", "12/s3cret", "s3c@r/et", "s3c%41ret", "s3c+ré t%"]
MD5 = 'Digest realm="camera", nonce="1", algorithm="MD5"'
SHA_256 = MD5.replace("MD5", "SHA-256")


def first_packet(url, **trust):
    with open_container(parse_source(url, **trust)) as container:
        return next(container.demux(video=0))


def refusal(url, **trust):
    with pytest.raises(InvalidInputError) as raised:
        first_packet(url, **trust)
    assert raised.value.__context__ is None
    return str(raised.value)


@pytest.fixture(autouse=True)
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(logins, "_ledger", logins.Ledger(tmp_path / "logins", b"key"))
    return logins.current_ledger()


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("certificate"), "camera")


@pytest.fixture(scope="module")
def camera_of(tmp_path_factory, certificate):
    users = [(f"user{number}", password) for number, password in enumerate(ODD_PASSWORDS)]
    with cameras.relay(tmp_path_factory.mktemp("relay"), users, certificate) as camera_of:
        yield camera_of


@pytest.fixture(scope="module")
def secure_url(camera_of):
    with camera_of("rtsps") as camera:
        cameras.wait_until_playing(camera.url)
        yield camera.url


def test_odd_passwords_work_typed_and_from_a_variable(secure_url, monkeypatch):
    urls = []
    for number, password in enumerate(ODD_PASSWORDS):
        monkeypatch.setenv("SECRET", password)
        for written in (password, "${SECRET}"):
            urls.append(expand_variables(secure_url.replace(f"{USER}:{PASSWORD}", f"user{number}:{written}")))
    with ThreadPoolExecutor(len(urls)) as pool:
        assert all(packet.size for packet in pool.map(lambda url: first_packet(url, insecure=True), urls))
    assert {parse_source(url).name for url in urls} == {secure_url.replace(f"{USER}:{PASSWORD}@", "")}


def test_a_wrong_password_is_tried_once_until_it_changes_or_time_passes(monkeypatch):
    with cameras.refusing_recorder(MD5) as (address, tried):
        messages = {refusal(f"rtsp://me:wr0ng@{address}/live") for _ in range(3)}
        assert len(tried) == 1
        refusal(f"rtsp://me:other@{address}/live")
        assert len(tried) == 2
        monkeypatch.setattr(logins, "PAUSE_S", 0)
        refusal(f"rtsp://me:wr0ng@{address}/live")
        assert len(tried) == 3
    (message,) = messages
    assert "refused the login" in message and "wr0ng" not in message


def test_another_worker_does_not_try_it_again(ledger):
    worker = (
        "import pickle, sys; from boxwright_client.video import containers, logins;"
        "ledger, source = pickle.load(sys.stdin.buffer); logins.adopt_ledger(ledger);"
        "containers.open_container(source)"
    )
    with cameras.refusing_recorder(MD5) as (address, tried):
        message = refusal(url := f"rtsp://me:wr0ng@{address}/live")
        given = pickle.dumps((ledger, parse_source(url)))
        ended = subprocess.run([sys.executable, "-c", worker], input=given, capture_output=True)
    assert message in ended.stderr.decode() and len(tried) == 1


def test_a_recorders_channels_do_not_each_try_it(monkeypatch):
    monkeypatch.setattr(logins, "_LONGEST_WAIT_S", 60)
    with cameras.refusing_recorder(MD5) as (address, tried), ThreadPoolExecutor(16) as pool:
        messages = set(pool.map(refusal, [f"rtsp://me:wr0ng@{address}/{number}" for number in range(16)]))
    assert len(tried) == 2 and len(messages) == 1


def test_forbidden_channels_do_not_stop_an_account_that_works():
    tried = []
    for channel in ("open", "forbidden1", "forbidden2", "forbidden3", "open", "forbidden1"):
        with (
            suppress(LoginRefusedError),
            logins.login_attempt(parse_source(f"rtsp://me:pw@camera/{channel}")),
        ):
            tried.append(channel)
            if channel != "open":
                raise LoginRefusedError("refused")
    assert tried == ["open", "forbidden1", "forbidden2", "forbidden3", "open"]


def test_an_address_without_a_login_is_told_to_have_one():
    with cameras.refusing_recorder(MD5) as (address, _):
        assert f"rtsp://USER:PASSWORD@{address}/live" in refusal(f"rtsp://{address}/live?channel=1")


@pytest.mark.parametrize("challenges", [[SHA_256], [MD5, SHA_256]])
def test_a_sha_256_digest_is_given_or_has_a_remedy(challenges):
    with cameras.refusing_recorder(*challenges) as (address, tried):
        message = refusal(f"rtsp://me:secret@{address}/live")
    if PYAV_VERSION < 19:
        assert "SHA-256 digest" in message and "MD5" in message and not tried
    else:
        assert len(tried) == 1 and "SHA-256" in tried[0]


def test_rtsps_is_verified(secure_url, certificate, tmp_path, monkeypatch):
    assert "certificate is not trusted" in refusal(secure_url)
    assert "as `ca`" in refusal(secure_url, ca=self_signed(tmp_path, "stranger")[0])
    assert "by the name in its certificate" in refusal(
        secure_url.replace("127.0.0.1", "localhost"), ca=certificate[0]
    )
    assert first_packet(secure_url, ca=certificate[0]).size
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate[0]))
    assert first_packet(secure_url).size


@pytest.mark.parametrize("name", ["clip.ts", "clip.m3u8"])
def test_https_is_verified(certificate, tmp_path, name):
    write_clip(tmp_path / name, 5)
    with cameras.file_server(tmp_path, certificate) as address:
        url = f"https://{address}/{name}"
        assert "certificate is not trusted" in refusal(url)
        assert first_packet(url, ca=certificate[0]).size and first_packet(url, insecure=True).size
        assert "no stream at this path" in refusal(url.replace("clip", "absent"), ca=certificate[0])


def test_a_playlists_segments_are_verified_too(certificate, tmp_path):
    write_clip(playlist := tmp_path / "clip.m3u8", 5)
    with (
        cameras.file_server(tmp_path, certificate) as address,
        cameras.file_server(tmp_path, self_signed(tmp_path, "stranger")) as stranger,
    ):
        playlist.write_text(playlist.read_text().replace("clip0.ts", f"https://{stranger}/clip0.ts"))
        assert "certificate verify failed" in refusal(f"https://{address}/clip.m3u8", ca=certificate[0])
        assert first_packet(f"https://{address}/clip.m3u8", insecure=True).size


def test_a_playlist_that_has_moved_finds_its_segments(certificate, tmp_path):
    # The server redirects a folder's name to that name with a slash, and then gives its index.
    (folder := tmp_path / "live.m3u8").mkdir()
    write_clip(folder / "clip.m3u8", 5)
    (folder / "clip.m3u8").rename(folder / "index.html")
    with cameras.file_server(tmp_path, certificate) as address:
        assert first_packet(f"https://{address}/live.m3u8", ca=certificate[0]).size


def doctor(*words):
    """Its exit status, and each subject's level and text."""
    result = CliRunner().invoke(make_app(), ["doctor", "--camera", *map(str, words)], catch_exceptions=False)
    assert PASSWORD not in result.output
    lines = [(line[:8].strip(), *line[8:].split(": ", 1)) for line in result.stdout.splitlines()]
    return result.exit_code, {subject: (level, text) for level, subject, text in lines}


def test_doctor_describes_a_camera(secure_url, certificate, monkeypatch):
    monkeypatch.setattr(camera_check, "_SHORTEST_WATCH_S", 0)
    status, found = doctor(secure_url, "--ca", certificate[0])
    assert status == 0 and list(found) == ["login", "TLS", "codec", "size", "rate", "key frames"]
    assert [found[subject][0] for subject in ("login", "TLS")] == ["ok", "ok"]
    assert found["codec"] == ("ok", "H.264") and found["size"][1].startswith("128x96")
    assert found["rate"][1].startswith(f"{RATE} frames/s") and found["key frames"][1].endswith("(10 frames)")


def test_doctor_logs_in_once():
    with cameras.refusing_recorder(MD5) as (address, tried):
        status, found = doctor(f"rtsp://me:{PASSWORD}@{address}/live")
    assert (status, found["login"][0], len(tried)) == (1, "error", 1)


@pytest.mark.parametrize(
    ("form", "subject", "remedy"),
    [
        ({"rate": 2, "group": 4}, "rate", "Set 10 or more"),
        ({"group": 300}, "key frames", "I-frame interval"),
        ({"b_frames": 2}, "codec", "Turn them off"),
        ({"pixel_format": "yuv444p"}, "codec", "Main profile"),
        ({"codec": "mpeg4"}, "codec", "H.264 or HEVC"),
    ],
)
def test_doctor_gives_a_remedy(tmp_path, form, subject, remedy):
    write_clip(tmp_path / "clip.mkv", 20, **form)
    with cameras.file_server(tmp_path) as address:
        status, found = doctor(f"http://{address}/clip.mkv")
    assert status == 0 and found[subject][0] != "ok" and remedy in found[subject][1]
