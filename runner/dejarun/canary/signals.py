"""What a response says about itself: failures, challenges, warnings and terms of use."""

import html
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from dejarun.canary.findings import breaking, notice
from dejarun.canary.page import visible_lines
from dejarun.canary.response import LiveResponse
from dejarun.common.codes import Code
from dejarun.common.diff import brief
from dejarun.common.results import Finding

CERTIFICATE_WARNING = 14 * 86400

_CREDENTIALS = "Check that the credentials are current and still allowed this."
_GONE = "The endpoint moved, or the record that the case asks for is gone."
_STATUSES: dict[int, tuple[Code, str | None]] = {
    401: ("access_denied", _CREDENTIALS),
    402: ("payment_required", "The service now wants payment. Check your plan and its terms."),
    403: ("access_denied", _CREDENTIALS),
    404: ("not_found", _GONE),
    410: ("not_found", _GONE),
    429: ("rate_limited", "Run this job less often, or ask for a higher quota."),
}
_TITLE = re.compile(rb"<title[^<>]{0,200}>([^<]{0,300})", re.IGNORECASE)
_CHALLENGE_TITLE = re.compile(
    r"just a moment\W*|attention required!.*|pardon our interruption|human verification"
    r"|are you a (robot|human)\W*|making sure you.re not a bot\W*|vercel security checkpoint"
    r"|client challenge|robot check|ddos-guard|access to this page has been denied\W*",
    re.IGNORECASE,
)
_CHALLENGE_WORDS = re.compile(
    r"verify(ing)? (that )?you( are|.re) (a )?human|checking (if the site connection|your browser)"
    r"|enable javascript and cookies to continue|(you are|you.re) not a (ro)?bot|unusual traffic",
    re.IGNORECASE,
)
_CHALLENGE_CODE = (b"_cf_chl_opt", b"captcha-delivery.com", b'id="px-captcha"')
_LONGEST_CHALLENGE = 600  # characters; a longer page is an article, not a bot challenge
_ERROR_TITLE = re.compile(
    r"([45]\d\d\W*)?(error( [45]\d\d)?|(page )?not found|(internal )?server error|bad gateway"
    r"|service (temporarily )?unavailable|forbidden|access denied|something went wrong"
    r"|((down for|under) )?maintenance)\W*([-|:].*)?|[45]\d\d",
    re.IGNORECASE,
)
_SIGN_IN = (
    r"(?:sign|log)[ _-]?[io]n|sso|anmeld\w+|connexion|se connecter|iniciar sesi[oó]n|inloggen"
    r"|accedi|entrar"
)
_SIGN_IN_TITLE = re.compile(rf"\b(?:{_SIGN_IN})\b", re.IGNORECASE)
SIGN_IN_PATH = re.compile(rf"(?:.*/)?(?:{_SIGN_IN}|authorize|saml2?)(?:\.\w+|/)?", re.IGNORECASE)
_ERROR_KEYS = frozenset(["error", "errors", "error_description", "error_code", "errormessage"])
_NO_AI = re.compile(r"\bno(?:image)?ai\b")
_USAGE_HEADERS = ("content-signal", "content-usage", "tdm-reservation")
FAILURE_KEYS = ("error", "errors", "ok", "success")
# The keys under which services put an error's message, the most informative first.
_WORDS = (
    *("error_description", "message", "errormessage", "faultstring", "detail", "error", "errors"),
    *("title", "msg", "description", "reason"),
)
_LONGEST = 4000  # far more than is shown, so that redaction sees each secret whole
_RETIRED = re.compile(
    r"model_not_found|model_decommissioned|^model: |\bmodels?\b.{0,120}"
    r"(deprecated|retired|decommissioned|end of (its )?life|does not exist|not found|no longer)",
    re.IGNORECASE,
)


def status_finding(response: LiveResponse, expected: int | None = None) -> Finding:
    code, remedy = _STATUSES.get(response.status or 0, ("status_changed", None))
    message = f"{response.host} answered {response.status}"
    if expected:
        message += f"; the baseline has {expected}"
    if retry := response.headers.get("retry-after"):
        message += f" (Retry-After: {retry})"
    if (response.status or 0) >= 500:
        remedy = "The service is failing. Check its status page."
    if re.search(r"(?i)(client|ssl) certificate", said := _own_message(response)):
        remedy = "Give a client certificate that it trusts, as the job's cert_file and key_file."
    texts = said, response.body[:_LONGEST].decode(errors="replace")
    if response.status in (400, 404, 410) and any(map(_RETIRED.search, texts)):
        message = f"the model is retired or unknown: {message}"
        remedy = "Move to another. To try one first: dejarun compare EVAL --b model=NAME"
    if said:
        message += f'. It said: "{said}"'
    return breaking(code, message, remedy)


def refusal(response: LiveResponse) -> Finding | None:
    """Report what makes a response a failure under any baseline, such as an error status."""
    is_refused = (response.status or 0) >= 300
    return challenge(response) or (status_finding(response) if is_refused else response.flaw)


def challenge(response: LiveResponse) -> Finding | None:
    headers = response.headers
    action = headers.get("cf-mitigated") or headers.get("x-amzn-waf-action") or ""
    if action.lower() not in ("challenge", "captcha") and not _is_challenge_page(response):
        return None
    message = f"{response.host} answered {response.status} with a bot challenge"
    remedy = "The site turns automated clients away. Ask its owner for access, or use its API."
    return breaking("bot_challenge", message, remedy)


def _is_challenge_page(response: LiveResponse) -> bool:
    if not response.is_html:
        return False
    if _CHALLENGE_TITLE.fullmatch(_title(response)):
        return True
    has_code = any(code in response.body for code in _CHALLENGE_CODE)
    if not has_code and len(response.body) > 50_000:
        return False
    text = " ".join(visible_lines(response.page()) or [])
    return len(text) < _LONGEST_CHALLENGE and (has_code or bool(_CHALLENGE_WORDS.search(text)))


def sign_in_page(response: LiveResponse) -> Finding | None:
    """Report a sign-in page. An article with a sign-in box in its corner does not count."""
    if not (response.status and response.is_html):
        return None
    path = response.redirected_path
    if not (path and SIGN_IN_PATH.fullmatch(path)) and not _is_sign_in_form(response):
        return None
    how = f"redirects to a sign-in page, {path}" if path else "answers with a sign-in page"
    remedy = 'Give the job a "login", or check that its credentials are current.'
    return breaking("access_denied", f"{response.host} {how}", remedy)


def _is_sign_in_form(response: LiveResponse) -> bool:
    if b"<input" not in response.body.lower():
        return False
    page = response.page()
    says_so = any(map(_SIGN_IN_TITLE.search, visible_lines(page, "title, h1") or []))
    # A form with a new password, or with two, changes the password of someone who is signed in.
    passwords = page.css("input[type=password i]")
    asks = len(passwords) == 1 and passwords[0].attributes.get("autocomplete") != "new-password"
    if (asks and says_so) or page.css("input[name=SAMLRequest]"):
        return True
    return (asks or says_so) and len(" ".join(visible_lines(page) or [])) < _LONGEST_CHALLENGE


def looks_like_error(response: LiveResponse) -> bool:
    """Whether the body reads like an error, whatever the status says."""
    if not isinstance(value := response.value, dict):
        is_page = response.status and response.is_html
        return bool(is_page and _ERROR_TITLE.fullmatch(_title(response)))
    complains = any(value[key] for key in value if key.lower() in _ERROR_KEYS)
    return (complains and not value.get("data") and len(value) <= 6) or (
        value.get("ok") is False or value.get("success") is False or value.get("status") == "error"
    )


def warnings(response: LiveResponse, now: float) -> Iterator[Finding]:
    if response.certificate_ends and response.certificate_ends - now < CERTIFICATE_WARNING:
        ends = datetime.fromtimestamp(response.certificate_ends, UTC)
        message = f"the certificate of {response.host} expires on {ends.date()}"
        remedy = "Tell the host's owner before then."
        yield notice("certificate_expiring", message, remedy, date=ends)
    remedy = "Plan the move to its successor."
    if (when := response.headers.get("deprecation")) and when.lower() != "false":
        date = _date(when)
        day = date.date() if date and when.startswith("@") else when
        message = f"{response.host} marks this endpoint deprecated (Deprecation: {day})"
        yield notice("deprecated", message, remedy, date=date)
    if when := response.headers.get("sunset"):
        message = f"{response.host} will withdraw this endpoint (Sunset: {when})"
        yield notice("sunset", message, remedy, date=_date(when))


def usage_signals(response: LiveResponse) -> Iterator[str]:
    stated = [(name, response.headers[name]) for name in _USAGE_HEADERS if name in response.headers]
    directives = response.headers.get("x-robots-tag", "")
    if (b"noai" in response.body or b"tdm-reservation" in response.body) and response.is_html:
        for tag in response.page().css("meta[name][content]"):
            name, content = ((tag.attributes[key] or "").lower() for key in ("name", "content"))
            directives += f" {content}" if name == "robots" else ""
            stated += [(name, content)] if name == "tdm-reservation" else []
    for name, value in stated:
        if name != "tdm-reservation":
            yield f"{name.title()}: {value}"
        elif value != "0":
            yield f"{name}: {value}"
    for directive in _NO_AI.findall(directives.lower()):
        yield f"X-Robots-Tag: {directive}"


def _date(when: str) -> datetime | None:
    """Parse a header's date.

    RFC 9745 has @seconds, RFC 8594 an HTTP date, and many services ISO 8601.
    """
    for parse in (
        lambda text: datetime.fromtimestamp(int(text.removeprefix("@")), UTC),
        parsedate_to_datetime,
        datetime.fromisoformat,
    ):
        with suppress(ValueError, OverflowError, OSError):
            date: datetime = parse(when.strip('" '))
            return date.replace(tzinfo=date.tzinfo or UTC).astimezone(UTC)
    return None


def _title(response: LiveResponse) -> str:
    found = _TITLE.search(response.body)
    return html.unescape(found[1].decode(errors="replace")).strip() if found else ""


def failures_in(value: Any) -> dict[str, str]:
    """The top-level keys of a JSON answer that say it failed, and what each says."""
    found = {}
    for key, item in value.items() if isinstance(value, dict) else ():
        # A fraction under "error", or a number under "errors", is a measurement.
        kinds = {"error": (str, dict, list, bool, int), "errors": (str, dict, list)}.get(key, ())
        if (item and type(item) in kinds) or (key in ("ok", "success") and item is False):
            said = _words(item) or _words(value)
            what = f'reports a failure: "{said}"' if said else f"is {brief(item)}"
            found[key] = f"$.{key} {what}"
    return found


def _own_message(response: LiveResponse) -> str:
    """Extract the service's own error message. It is not yet redacted."""
    if response.kind in ("json", "xml"):
        return _words(response.value)
    if response.is_html:
        return " ".join((visible_lines(response.page(), "title, h1") or [])[:1])[:_LONGEST]
    return " ".join(" ".join(response.value)[:_LONGEST].split()) if response.kind == "text" else ""


def _words(value: Any) -> str:
    if isinstance(value, list):
        return _words(value[0]) if value else ""
    if not isinstance(value, dict):
        return " ".join(value[:_LONGEST].split()) if isinstance(value, str) else ""
    named = {key.lower(): item for key, item in value.items()}
    inner = [item for item in value.values() if len(value) == 1 and isinstance(item, dict)]
    return next(filter(None, map(_words, [*(named.get(key) for key in _WORDS), *inner])), "")
