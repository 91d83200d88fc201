"""Who may use the server."""

import ipaddress
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from mobilize.server.errors import ApiError

KEY_VARIABLE = "MOBILIZE_API_KEY"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class Guard:
    """Middleware that refuses requests from web pages, and requests without the API key if one is set.

    A web page can make a browser send requests to this computer. Such a request has an Origin header, or the page's own
    name in Host. A server that listens beyond loopback can't know its names, so it needs a key in place of the Host
    check.
    """

    def __init__(self, app: ASGIApp, key: str | None, loopback: bool) -> None:
        self._app, self._key, self._loopback = app, key, loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if "origin" in headers:
            return ApiError(403, "This server takes no requests from web pages.", code="origin_refused")
        if self._loopback and not is_loopback(re.sub(r":\d*$", "", headers.get("host", ""))):
            message = "This server answers only to localhost and 127.0.0.1. To serve other hosts, give it --host."
            return ApiError(403, message, code="host_refused")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(given.strip().encode(), (self._key or "").encode())
        if self._key and not (scheme.lower() == "bearer" and matches):
            message = f"The API key is missing or wrong. Send the server's {KEY_VARIABLE} as a bearer token."
            return ApiError(401, message, code="invalid_api_key")
        return None
