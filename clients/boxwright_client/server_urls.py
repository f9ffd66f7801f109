"""From a URL to the transport that it names."""

import re
import ssl
from urllib.parse import unquote_to_bytes, urlsplit

from boxwright_client.errors import InvalidInputError
from boxwright_client.transport import Tls, Transport

_SECURE_BY_SCHEME = {"grpc": False, "grpcs": True, "http": False, "https": True}
# People type passwords that hold @, /, ? or # without escaping them, so a login ends at the last @.
_ADDRESS = re.compile(r"(?P<scheme>[\w+.-]*://)?(?:(?P<login>[^/:]*(?::.*)?)@)?(?P<place>.*)", re.DOTALL)
_UNIX_SOCKET = "unix:/"  # gRPC's own form, which a private server has
_THIS_MACHINE = re.compile(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1?")


def without_login(url: str) -> str:
    """A server's address with no `user:password@`. Every message names a server by this."""
    return _take_login(url)[0]


def is_this_machine(url: str) -> bool:
    """Of an address that `open_transport` takes."""
    url = without_login(url)
    if url.startswith(_UNIX_SOCKET):
        return True
    return bool(_THIS_MACHINE.fullmatch(urlsplit(url if "://" in url else f"//{url}").hostname or ""))


def open_transport(url: str, tls: Tls | None) -> Transport:
    url, login = _take_login(url)
    if url.startswith(_UNIX_SOCKET) and not tls:
        return _grpc_transport(url, None)
    if "://" not in url:
        url = f"grpcs://{url}" if tls else f"grpc://{url}"
    scheme, address = _split(url)
    if tls and not _SECURE_BY_SCHEME[scheme]:
        raise InvalidInputError(f"{url} is not encrypted, but TLS was asked for: write {scheme}s://{address}")
    if _SECURE_BY_SCHEME[scheme]:
        tls = tls or Tls()
    # Made for gRPC too, which would report a wrong file only as a failure to connect.
    context = _tls_context(tls) if tls else None
    if scheme.startswith("http"):
        from boxwright_client.http_transport import HttpTransport

        return HttpTransport(url, context, login)
    if login:
        raise InvalidInputError(f"{url} is a gRPC address, which takes no user name or password")
    return _grpc_transport(address, tls)


def _grpc_transport(address: str, tls: Tls | None) -> Transport:
    from boxwright_client.grpc_transport import GrpcTransport

    return GrpcTransport(address, tls)


def _take_login(url: str) -> tuple[str, bytes]:
    parts = _ADDRESS.fullmatch(url.strip())
    assert parts
    login = unquote_to_bytes((parts["login"] or "").encode(errors="surrogateescape"))
    return (parts["scheme"] or "") + parts["place"], login


def _split(url: str) -> tuple[str, str]:
    expected = "write HOST:PORT for gRPC, or put grpcs://, http:// or https:// before it"
    try:
        parts = urlsplit(url)
        usable = parts.scheme in _SECURE_BY_SCHEME and parts.hostname and parts.port != 0
    except ValueError as error:
        raise InvalidInputError(f"{url!r} is not a server's address ({error}): {expected}") from error
    if not usable:
        raise InvalidInputError(f"{url!r} is not a server's address: {expected}")
    return parts.scheme, parts.netloc


def _tls_context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
    except OSError as error:
        raise InvalidInputError(f"cannot use {tls.ca} as a PEM certificate: {error.strerror}") from error
    if tls.certificate is not None:
        try:
            # An empty password refuses an encrypted key, where OpenSSL would prompt for one.
            context.load_cert_chain(tls.certificate, tls.key, password="")
        except OSError as error:
            files = f"{tls.certificate} and {tls.key}"
            raise InvalidInputError(
                f"cannot use {files} as a PEM certificate and its unencrypted key: {error.strerror}"
            ) from error
    return context
