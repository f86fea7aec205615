"""Who may read and who may change, and what a browser may do with them."""

import base64
import hmac
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dejarun.config.specs.service import WebSettings, is_loopback

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]*)?")
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="dejarun", charset="UTF-8"'}
_HOW = "Give {} as the password (with {}), or as a bearer token."
_HEADERS = {
    # Each page narrows style-src to its own stylesheet's hash, which a past report keeps.
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
        "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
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
            app = _refusal(self.settings(), scope) or app
        await app(scope, receive, send_guarded)


def _refusal(web: WebSettings, scope: Scope) -> Response | None:
    headers, server = Headers(scope=scope), scope.get("server")
    is_api = is_api_path(scope["path"])

    def refused(status: int, text: str) -> Response:
        asks = _CHALLENGE if status == 401 else None
        if is_api:
            return JSONResponse({"error": text}, status, asks)
        return PlainTextResponse(f"{text}\n", status, asks)

    token, admin_token = (web.token or "").strip(), (web.admin_token or "").strip()
    can_read, can_change = (_fits(credentials(headers)[1], each) for each in (token, admin_token))
    # The socket is asked too: a reload can drop the token while the old address stays bound.
    exposed = not is_loopback(web.host) or bool(server and not is_loopback(server[0]))
    if exposed and not (token or admin_token):
        return refused(403, "This address needs web.token. Set it, or restart dejarun.")
    # Behind the token, a foreign name gains nothing, and containers go by many names.
    if not exposed and not _is_ours(headers.get("host", ""), web):
        return refused(
            400, "These pages do not answer to that host name. Use localhost, or set web.url."
        )
    if (token or exposed) and not (can_read or can_change):
        return refused(401, _HOW.format("web.token", "any user name"))
    if scope["method"] != "POST" or scope["path"] == "/":
        return None
    if not admin_token:
        return refused(403, "Changes are off. To turn them on, set web.admin_token.")
    if _is_from_another_site(headers, web):
        return refused(403, "This request came from another site. Behind a proxy, set web.url.")
    if not can_change:
        # Only 401 makes a browser ask for another password.
        return refused(
            403 if can_read and is_api else 401, _HOW.format("web.admin_token", "your name")
        )
    return None


def is_api_path(path: str) -> bool:
    return f"{path}/".startswith("/api/")


def _fits(offered: bytes, token: str) -> bool:
    return bool(token) and hmac.compare_digest(offered, token.encode(errors="replace"))


def _is_from_another_site(headers: Headers, web: WebSettings) -> bool:
    """A browser sends its saved password with any site's form, but says whose form it was."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    if (origin := headers.get("origin")) is None:
        return False
    ours = {headers.get("host", "").lower(), urlsplit(web.site or "").netloc.lower()} - {""}
    return origin.lower().partition("://")[2] not in ours


def _is_ours(header: str, web: WebSettings) -> bool:
    """Any other name could be a site that has pointed itself at this machine."""
    if not (found := _HOST.fullmatch(header.lower())):
        return False
    host = found[1] or found[2].removesuffix(".")
    return is_loopback(host) or host == urlsplit(web.url or "").hostname


def credentials(headers: Headers) -> tuple[str, bytes]:
    """The user name, if one is given, and the token."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return "", given.strip().encode("latin-1")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            name, _, password = base64.b64decode(given).partition(b":")
            return name.decode(errors="replace"), password
    return "", b""
