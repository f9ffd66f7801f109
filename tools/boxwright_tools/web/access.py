"""Keeps other sites' pages, and callers without the key, away from the gateway.

Loopback is not enough: any page in the user's browser can post to it, or point a name of its own at it.
"""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from boxwright_tools.web.replies import error_response
from boxwright_tools.web.settings import ANY, API_KEY_VARIABLE, Settings

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_SAFETY_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    # Or an upgrade would leave a browser with a mix of old and new modules.
    (b"cache-control", b"no-cache"),
]


class SiteGuard:
    """Middleware that checks each request's Host and Origin, and tells browsers what a response may do."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SAFETY_HEADERS]
            await send(message)

        objection = self._objection(Headers(scope=scope)) if scope["type"] == "http" else None
        respond = self._app if objection is None else error_response(403, objection)
        await respond(scope, receive, send_safely)

    def _objection(self, headers: Headers) -> str | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        name = _host_name(host)
        if not (_cannot_be_rebound(name) or {ANY, name} & set(self._settings.hosts)):
            return f"the gateway does not answer to the name {name!r:.100}: start it with --allow-host NAME"
        if origin is None or {ANY, origin} & set(self._settings.origins):
            return None
        # Behind a proxy that rewrites Host, only the browser knows that the page is the gateway's own.
        if origin.partition("://")[2] == host or headers.get("sec-fetch-site") == "same-origin":
            return None
        return f"pages from {origin!r:.100} may not use the gateway: start it with --allow-origin ORIGIN"


def check_key(request: Request, key: str | None) -> None:
    if key is None:
        return
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = token.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")
    if not hmac.compare_digest(given.encode(), key.encode()):
        fault = "the API key is wrong" if given else "the gateway needs its API key"
        cause = f"{fault}: send its {API_KEY_VARIABLE} in the header 'Authorization: Bearer KEY'"
        raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})


def _host_name(host: str) -> str:
    try:
        return (urlsplit(f"//{host}").hostname or "").rstrip(".")
    except ValueError:
        return host


def _cannot_be_rebound(name: str) -> bool:
    """Whether no DNS server has a say in where it leads."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
    return True
