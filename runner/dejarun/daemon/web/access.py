"""Who may see the pages, and what a browser may do with them."""

import base64
import hmac
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dejarun.config.specs.service import WebSettings, is_loopback

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]*)?")
_HEADERS = {
    # Each page narrows style-src to its own stylesheet's hash, which a past report keeps.
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class AccessControl:
    """Middleware that checks a request's token and host, and adds the security headers."""

    app: ASGIApp
    settings: Callable[[], WebSettings]
    public: set[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self.app
        if scope["type"] == "http" and scope["path"] not in self.public:
            app = _refusal(self.settings(), Headers(scope=scope), scope.get("server")) or app
        await app(scope, receive, send_guarded)


def _refusal(web: WebSettings, headers: Headers, server: tuple[str, int] | None) -> Response | None:
    token = (web.token or "").strip()
    # The socket is asked too: a reload can drop the token while the old address stays bound.
    exposed = not is_loopback(web.host) or bool(server and not is_loopback(server[0]))
    if exposed and not token:
        return PlainTextResponse("This address needs web.token. Set it, or restart dejarun.\n", 403)
    # Behind the token, a foreign name gains nothing, and containers go by many names.
    if not exposed and not _is_ours(headers.get("host", ""), web):
        text = "These pages do not answer to that host name. Use localhost, or set web.url.\n"
        return PlainTextResponse(text, 400)
    if token and not hmac.compare_digest(_offered(headers), token.encode(errors="replace")):
        return PlainTextResponse(
            "Give web.token as the password (with any user name), or as a bearer token.\n",
            401,
            {"WWW-Authenticate": 'Basic realm="dejarun", charset="UTF-8"'},
        )
    return None


def _is_ours(header: str, web: WebSettings) -> bool:
    """Any other name could be a site that has pointed itself at this machine."""
    if not (found := _HOST.fullmatch(header.lower())):
        return False
    host = found[1] or found[2].removesuffix(".")
    return is_loopback(host) or host == urlsplit(web.url or "").hostname


def _offered(headers: Headers) -> bytes:
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode("latin-1")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(credentials).partition(b":")[2]
    return b""
