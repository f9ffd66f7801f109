"""Keeps other sites' pages, and callers without the key, away from the gateway.

Loopback is not enough: any page in the user's browser can post to it, or point a name of its own at it.
"""

import hmac
import ipaddress
from functools import lru_cache
from typing import Annotated
from urllib.parse import urlsplit

from fastapi import Depends, HTTPException, params
from fastapi.security import APIKeyHeader, HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from boxwright_tools.web.replies import error_response
from boxwright_tools.web.settings import ANY, API_KEY_VARIABLE, GatewaySettings

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; media-src blob:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_SAFETY_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    # Or an upgrade would leave a browser with a mix of old and new modules.
    (b"cache-control", b"no-cache"),
]
_BEARER = HTTPBearer(scheme_name="bearer", auto_error=False)
_KEY_HEADER = APIKeyHeader(name="X-API-Key", scheme_name="header", auto_error=False)


class SiteGuard:
    """Middleware that checks each request's Host and Origin, and tells browsers what a response may do."""

    def __init__(self, app: ASGIApp, settings: GatewaySettings) -> None:
        self._app = app
        self._settings = settings
        self._objection = lru_cache(maxsize=16)(self._find_objection)  # few hosts and origins ever call

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_safely(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_SAFETY_HEADERS]
            await send(message)

        objection = None
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            origin = headers.get("origin")
            objection = self._objection(
                headers.get("host", ""), origin, origin and headers.get("sec-fetch-site")
            )
        respond = self._app if objection is None else error_response(403, objection)
        await respond(scope, receive, send_safely)

    def _find_objection(self, host: str, origin: str | None, fetch_site: str | None) -> str | None:
        name = _host_name(host)
        if not (_cannot_be_rebound(name) or {ANY, name} & set(self._settings.hosts)):
            return f"the gateway does not answer to the name {name!r:.100}: start it with --allow-host NAME"
        if origin is None or {ANY, origin} & set(self._settings.origins):
            return None
        # Behind a proxy that rewrites Host, only the browser knows that the page is the gateway's own.
        if origin.partition("://")[2] == host or fetch_site == "same-origin":
            return None
        return f"pages from {origin!r:.100} may not use the gateway: start it with --allow-origin ORIGIN"


def key_check(key: str) -> params.Depends:
    """A dependency for the routes that only callers with `key` may use."""

    async def check(
        bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)],
        header: Annotated[str | None, Depends(_KEY_HEADER)],
    ) -> None:
        given = bearer.credentials if bearer else header or ""
        if not hmac.compare_digest(given.encode(), key.encode()):
            fault = "the API key is wrong" if given else "the gateway needs its API key"
            cause = f"{fault}: send its {API_KEY_VARIABLE} in the header 'Authorization: Bearer KEY'"
            raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})

    return params.Depends(check)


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
