"""Access control for the pages and the API: tokens, host checks and security headers."""

import base64
import hmac
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, urlencode, urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dejarun.common.files import write_atomically
from dejarun.config import Deployment
from dejarun.config.specs.settings import WebSettings, is_loopback

TOKEN_FILE, LINK_FILE = "web-token", "web-link"  # in the state folder

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]*)?")
_SIGNED_IN_SECONDS = 30 * 86400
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


class Tokens:
    """The tokens that open the pages: the configuration's, or else the daemon's own.

    With `make_admin`, as in the demo, it also makes an admin token that lasts until it stops.
    """

    def __init__(self, deployment: Callable[[], Deployment], *, make_admin: bool = False) -> None:
        self._deployment = deployment
        self._own_admin = secrets.token_urlsafe(24) if make_admin else ""

    @property
    def web(self) -> WebSettings:
        return self._deployment().settings.web

    @property
    def is_configured(self) -> bool:
        return bool((self.web.token or "").strip())

    @property
    def reader(self) -> str:
        return (self.web.token or "").strip() or self._own_reader

    @property
    def admin(self) -> str:
        """The token that allows changes, which is empty while changes are off."""
        return (self.web.admin_token or "").strip() or self._own_admin

    @property
    def linked(self) -> str:
        """The token that the sign-in link carries. A configured token is never put in a link."""
        return self._own_admin or ("" if self.is_configured else self._own_reader)

    def harmless(self, name: str) -> str:
        """Return a person's name, or "" if a secret was typed in its place."""
        hidden = filter(None, (self.reader, self.admin, *self._deployment().secrets))
        return "" if any(each in name for each in hidden) else name

    def publish_link(self, address: str) -> str | None:
        """Keep the sign-in link where `dejarun serve --link` finds it, and return it."""
        file = self._deployment().settings.state / LINK_FILE
        link = f"{self.web.site or address}/?token={self.linked}" if self.linked else None
        with suppress(OSError):  # a full disk must not keep the daemon from saying so
            file.unlink(missing_ok=True)
            if link:
                write_atomically(file, f"{link}\n".encode())
        return link

    @cached_property
    def _own_reader(self) -> str:
        return _kept_token(self._deployment().settings.state / TOKEN_FILE)


def _kept_token(file: Path) -> str:
    """Read the file's token, or make a new one if others could have read it."""
    with suppress(OSError, ValueError):
        if not file.stat().st_mode & 0o077 and (token := file.read_text().strip()):
            return token
    token = secrets.token_urlsafe(24)
    with suppress(OSError):
        file.unlink(missing_ok=True)
        write_atomically(file, f"{token}\n".encode())
    return token


@dataclass(frozen=True)
class Visitor:
    """Who sent a request. It is in `request.state.visitor`."""

    name: str = ""  # as given with the token, if any was
    can_read: bool = False
    can_change: bool = False


@dataclass(frozen=True)
class AccessControl:
    """Middleware that checks a request's token and host, and adds the security headers."""

    app: ASGIApp
    tokens: Tokens
    public: set[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        app = self.app
        if scope["type"] == "http":
            request = Request(scope)
            request.state.visitor = self._visitor(request)
            if scope["path"] not in self.public:
                app = self._intercept(request) or app
        await app(scope, receive, send_guarded)

    def _visitor(self, request: Request) -> Visitor:
        name, offered = credentials(request.headers)
        cookie = request.cookies.get(_cookie_name(request), "").encode(errors="replace")
        both = self.tokens.reader, self.tokens.admin
        reads, changes = (_fits(offered, each) or _fits(cookie, _cookie_for(each)) for each in both)
        return Visitor(self.tokens.harmless(name), reads or changes, changes)

    def _intercept(self, request: Request) -> Response | None:
        """Return a refusal or a sign-in redirect, or None if the request may go on."""
        tokens, web, visitor = self.tokens, self.tokens.web, request.state.visitor
        path, server = request.scope["path"], request.scope.get("server")
        is_api = is_api_path(path)

        def refused(status: int, text: str) -> Response:
            # With Basic, a browser's password prompt would hide the page on how to get the link.
            scheme = "Basic" if web.token or web.admin_token else "Bearer"
            challenge = {"WWW-Authenticate": f'{scheme} realm="dejarun", charset="UTF-8"'}
            asks = challenge if status == 401 else None
            if is_api:
                return JSONResponse({"error": text}, status, asks)
            return PlainTextResponse(f"{text}\n", status, asks)

        # Check the socket too: a reload can change `web.host` while the old address stays bound.
        exposed = not is_loopback(web.host) or bool(server and not is_loopback(server[0]))
        # An exposed server relies on its token, since containers go by many host names.
        if not exposed and not _is_ours(request.headers.get("host", ""), web):
            return refused(
                400, "These pages do not answer to that host name. Use localhost, or set web.url."
            )
        offered = request.query_params.get("token", "").encode(errors="replace")
        if request.method == "GET" and not is_api and _fits(offered, tokens.linked):
            return _signed_in(request, tokens.linked, web)
        if path == "/metrics" and not (exposed or tokens.is_configured):
            return None
        if not visitor.can_read:
            return refused(401, _HOW_TO_READ[tokens.is_configured])
        if path != "/sign-in" and (request.method != "POST" or path == "/"):
            return None
        if not tokens.admin:
            return refused(403, "Changes are off. To turn them on, set web.admin_token.")
        if request.method == "POST" and _is_from_another_site(request.headers, web):
            return refused(403, "This request came from another site. Behind a proxy, set web.url.")
        if not visitor.can_change:
            # Only 401 makes a browser ask for another password.
            how = "Give web.admin_token as the password (with your name), or as a bearer token."
            return refused(403 if is_api else 401, how)
        return None


_HOW_TO_READ = {
    True: "Give web.token as the password (with any user name), or as a bearer token.",
    False: (
        'These pages need a token. For a link that signs in, run "dejarun serve --link" on the '
        f'daemon\'s host. A program sends the text of "{TOKEN_FILE}", in the state folder, as a '
        "bearer token."
    ),
}


def is_api_path(path: str) -> bool:
    return f"{path}/".startswith("/api/")


def _signed_in(request: Request, token: str, web: WebSettings) -> Response:
    """Move the token from the address bar into a cookie."""
    rest = urlencode([pair for pair in request.query_params.multi_items() if pair[0] != "token"])
    page = quote(request.scope["path"].rpartition("/")[2], errors="replace")
    response = RedirectResponse(f"./{page}?{rest}".removesuffix("?"), 303)
    secure = (web.site or "").startswith(f"https://{request.headers.get('host')}")
    name, value = _cookie_name(request), _cookie_for(token)
    response.set_cookie(name, value, _SIGNED_IN_SECONDS, secure=secure, httponly=True)
    return response


def _cookie_name(request: Request) -> str:
    """The cookie's name, which holds the port, since daemons on one host share its cookies."""
    return f"dejarun-{(request.scope.get('server') or ('', 0))[1]}"


def _cookie_for(token: str) -> str:
    return token and hmac.new(token.encode(errors="replace"), b"cookie", "sha256").hexdigest()


def _fits(offered: bytes, token: str) -> bool:
    return bool(token) and hmac.compare_digest(offered, token.encode(errors="replace"))


def _is_from_another_site(headers: Headers, web: WebSettings) -> bool:
    """Whether another site's page sent the request.

    A browser sends its saved password with any site's form, but says whose form it was.
    """
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    if (origin := headers.get("origin")) is None:
        return False
    ours = {headers.get("host", "").lower(), urlsplit(web.site or "").netloc.lower()} - {""}
    return origin.lower().partition("://")[2] not in ours


def _is_ours(header: str, web: WebSettings) -> bool:
    """Whether a Host header is loopback or the host of `web.url`.

    Any other name could be a site that has pointed itself at this machine.
    """
    if not (found := _HOST.fullmatch(header.lower())):
        return False
    host = found[1] or found[2].removesuffix(".")
    return is_loopback(host) or host == urlsplit(web.url or "").hostname


def credentials(headers: Headers) -> tuple[str, bytes]:
    """Read the user name, if any, and the token from the Authorization header."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return "", given.strip().encode("latin-1")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            name, _, password = base64.b64decode(given).partition(b":")
            return name.decode(errors="replace"), password
    return "", b""
