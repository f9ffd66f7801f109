"""Fetches HLS playlists and segments for FFmpeg, which ignores our TLS options for all but the first."""

import base64
import errno
import io
import re
import ssl
from collections.abc import Mapping
from http import HTTPStatus
from http.client import HTTPException
from urllib.error import HTTPError, URLError
from urllib.parse import unquote_to_bytes, urljoin, urlsplit
from urllib.request import HTTPCookieProcessor, HTTPSHandler, Request, build_opener

import av

_MOST_BYTES = 256 << 20
_REFERENCE = re.compile(r'^[^#\s][^\r\n]*|(?<=URI=")[^"]+', re.MULTILINE)
_ERRORS: dict[int, type[av.FFmpegError]] = {
    HTTPStatus.UNAUTHORIZED: av.error.HTTPUnauthorizedError,
    HTTPStatus.FORBIDDEN: av.error.HTTPForbiddenError,
    HTTPStatus.NOT_FOUND: av.error.HTTPNotFoundError,
}


class PlaylistFetcher:
    """It fails with FFmpeg's errors, as other reading does. The login goes only to the address's own host."""

    def __init__(self, address: str, context: ssl.SSLContext, timeout_s: float) -> None:
        self._login, _, self._host = urlsplit(address).netloc.rpartition("@")
        self._opener = build_opener(HTTPSHandler(context=context), HTTPCookieProcessor())
        self._timeout_s = timeout_s

    def open(self, address: str, _flags: int, options: Mapping[str, str]) -> io.BytesIO:
        """PyAV's `io_open`."""
        try:
            return io.BytesIO(self._fetch(address, options))
        except HTTPError as error:
            error.close()
            kind, reason = _ERRORS.get(error.code, av.FFmpegError), f"Server returned {error.code}"
        except (OSError, HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, URLError) else error
            # Only the system's own words, since the others may quote the address.
            kind, reason = av.FFmpegError, getattr(cause, "strerror", None) or type(cause).__name__
        raise kind(errno.EIO, reason)

    def _fetch(self, address: str, options: Mapping[str, str]) -> bytes:
        url = urlsplit(address)
        if url.scheme not in ("http", "https"):
            raise OSError(errno.EIO, "its segments are encrypted, or not served over HTTP")
        host = url.netloc.rpartition("@")[2]
        request = Request(url._replace(netloc=host).geturl())
        if self._login and (url.scheme, host) == ("https", self._host):
            login = base64.b64encode(unquote_to_bytes(self._login)).decode()
            request.add_unredirected_header("Authorization", f"Basic {login}")
        if "end_offset" in options:
            request.add_header("Range", f"bytes={options.get('offset', 0)}-{int(options['end_offset']) - 1}")
        with self._opener.open(request, timeout=self._timeout_s) as response:
            content: bytes = response.read(_MOST_BYTES)
        if response.url != request.full_url and content.startswith(b"#EXTM3U"):
            # FFmpeg has not seen the redirection, so it would look for the segments beside the first address.
            return _REFERENCE.sub(lambda name: urljoin(response.url, name[0]), content.decode()).encode()
        return content
