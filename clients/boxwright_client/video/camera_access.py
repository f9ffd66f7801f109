"""How FFmpeg is told to reach a camera, and what to tell the user when it cannot."""

import re
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import av

from boxwright_client.errors import InvalidInputError, LoginRefusedError
from boxwright_client.video.logins import PAUSE_S
from boxwright_client.video.playlists import PlaylistFetcher
from boxwright_client.video.sources import Source

PYAV_VERSION = int(av.__version__.split(".")[0])

_OPEN_TIMEOUT_S = 6.0
SILENCE_S = 4.0
# HLS is silent between its segments.
_PLAYLIST_SILENCE_S = 12.0
_OPTIONS = {
    "rtsp_flags": "prefer_tcp",  # UDP loses packets when a hundred cameras share a link
    "allowed_media_types": "video",
    "live_start_index": "-1",
    # By default FFmpeg studies a stream for 5 s before it gives the first packet.
    "analyzeduration": "500000",
    "fpsprobesize": "0",
}
_USUAL_PORTS = {"rtsp": 554, "rtsps": 322, "rtmp": 1935, "rtmps": 443, "http": 80, "https": 443}
_MOST_HEADER_BYTES = 16_384
_SHA_DIGEST = re.compile(
    rb'^www-authenticate: *digest .*algorithm="?(sha-[\d-]*\d)', re.IGNORECASE | re.MULTILINE
)
# OpenSSL's numbers for what is wrong with a certificate.
_WRONG_TIME, _WRONG_NAME = (9, 10), (62, 64)


def network_settings(source: Source, options: Mapping[str, str], times_reads: bool) -> dict[str, Any]:
    """Keywords for `av.open`. Even a plain address gets the TLS options, since it may redirect."""
    is_playlist = ".m3u8" in source.address
    silence_s = _PLAYLIST_SILENCE_S if is_playlist else SILENCE_S
    chosen = {**_OPTIONS, "tls_verify": str(int(not source.insecure)), **options}
    if not source.insecure and (trusted := _trusted_file(source)):
        chosen["ca_file"] = str(trusted)
    settings: dict[str, Any] = {"options": chosen, "timeout": (max(_OPEN_TIMEOUT_S, silence_s), silence_s)}
    if not times_reads:
        chosen["timeout"] = str(round(_OPEN_TIMEOUT_S * 1e6))  # RTSP's own, for its socket
        settings["timeout"] = _OPEN_TIMEOUT_S, None
    # FFmpeg gives a playlist's segments its default TLS options, which before PyAV 19 trust anything.
    if is_playlist and source.uses_tls and not (source.insecure and PYAV_VERSION < 19):
        chosen |= {"http_persistent": "0", "http_multiple": "0"}
        settings["io_open"] = PlaylistFetcher(source.address, _tls_context(source), silence_s).open
    return settings


def explain_failure(source: Source, kind: type[av.FFmpegError], reason: str) -> InvalidInputError:
    """FFmpeg says little, so this may ask the camera again. It never sends the password."""
    is_forbidden = issubclass(kind, av.error.HTTPForbiddenError) and source.has_login
    if issubclass(kind, av.error.HTTPUnauthorizedError) or is_forbidden:
        return _explain_refusal(source, "403 Forbidden" if is_forbidden else "401 Unauthorized")
    if issubclass(kind, av.error.HTTPNotFoundError):
        remedy = "it has no stream at this path; look the path up in the camera's manual"
    elif source.uses_tls and not issubclass(kind, av.error.ExitError) and (problem := _tls_problem(source)):
        return InvalidInputError(f"cannot open it: {problem}")
    else:
        remedy = "check that it is on, and any password"
    return InvalidInputError(f"cannot open it: {remedy} ({reason})")


def _explain_refusal(source: Source, status: str) -> InvalidInputError:
    if not source.has_password:
        example = source.name.replace("://", "://USER:PASSWORD@", 1)
        return InvalidInputError(f"cannot open it: it needs a login, as in {example} ({status})")
    if PYAV_VERSION < 19 and (digest := _SHA_DIGEST.search(_challenge(source))):
        remedy = (
            f"it asks for a {digest[1].decode().upper()} digest, which PyAV {PYAV_VERSION} cannot give. "
            "Set the camera's digest algorithm to MD5 alone, or use Python 3.12 or later with PyAV 19"
        )
    else:
        remedy = "it refused the login. Check the user name, the password, and that this user may watch it"
        if "%" in source.address.split("/")[2]:
            remedy += ". If the password itself has a %, type that as %25"
    pause = f"So that the account is not locked, it is not tried again for {PAUSE_S // 60} minutes"
    return LoginRefusedError(f"cannot open it: {remedy} ({status}). {pause}")


def _challenge(source: Source) -> bytes:
    """The headers with which it answers a request that has no login. Empty if it gives none."""
    url, answer = urlsplit(source.name), b""
    target = url.path or "/"
    request = (
        f"DESCRIBE {source.name} RTSP/1.0\r\nCSeq: 1\r\n\r\n"
        if url.scheme.startswith("rtsp")
        else f"GET {target} HTTP/1.1\r\nHost: {url.netloc}\r\nConnection: close\r\n\r\n"
    )
    with suppress(OSError, ValueError), _connect(source) as connection:
        connection.sendall(request.encode())
        while b"\r\n\r\n" not in answer and len(answer) < _MOST_HEADER_BYTES:
            if not (more := connection.recv(_MOST_HEADER_BYTES)):
                break
            answer += more
    return answer


def _tls_problem(source: Source) -> str | None:
    try:
        _connect(source).close()
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in _WRONG_NAME:
            remedy = "Reach it by the name in its certificate, or give it a certificate for this one"
        elif error.verify_code in _WRONG_TIME:
            remedy = "Renew its certificate, or check this machine's clock"
        else:
            remedy = "Give the camera's certificate, or its authority's, as `ca`"
        problem = error.verify_message.rstrip(".")
        return f"its certificate is not trusted ({problem}). {remedy}. `insecure` turns this check off"
    except ssl.SSLError as error:
        return f"it does not speak TLS on this port ({error.reason}). Check the port and the scheme"
    except (OSError, ValueError):
        pass
    return None


def _connect(source: Source) -> socket.socket:
    url = urlsplit(source.name)
    connection = socket.create_connection((url.hostname, url.port or _USUAL_PORTS[url.scheme]), SILENCE_S)
    if source.uses_tls:
        return _tls_context(source).wrap_socket(connection, server_hostname=url.hostname)
    return connection


def _tls_context(source: Source) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=source.ca)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as FFmpeg, which takes cameras' home-made certificates
    if source.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _trusted_file(source: Source) -> Path | None:
    """PyAV's wheels look for the system's certificates where the system that built them had them."""
    paths = ssl.get_default_verify_paths()  # which heeds SSL_CERT_FILE
    candidates = (paths.cafile, paths.capath and f"{paths.capath}/ca-certificates.crt")
    return source.ca or next((Path(each) for each in candidates if each and Path(each).is_file()), None)
