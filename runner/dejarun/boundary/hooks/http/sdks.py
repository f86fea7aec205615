"""What providers' SDKs need in a replay or trial: a key, a token, the time, and no back-off."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from threading import Lock
from typing import Any
from urllib.parse import urljoin

from dejarun.boundary.core.call import Scope
from dejarun.boundary.hooks.policy import Method, intercept

_PLACEHOLDER = "unused-in-a-replay"
# Each API key's variable maps to the other variables with which its SDK can sign in instead.
_KEYS = {
    "OPENAI_API_KEY": (),
    "AZURE_OPENAI_API_KEY": ("AZURE_OPENAI_AD_TOKEN", "AZURE_CLIENT_ID"),
    "ANTHROPIC_API_KEY": ("ANTHROPIC_AUTH_TOKEN",),
    "GOOGLE_API_KEY": ("GEMINI_API_KEY", "GOOGLE_CLOUD_PROJECT", "GOOGLE_GENAI_USE_VERTEXAI"),
    **dict.fromkeys(("CO_API_KEY", "COHERE_API_KEY", "DEEPSEEK_API_KEY", "GROQ_API_KEY"), ()),
    **dict.fromkeys(("MISTRAL_API_KEY", "OPENROUTER_API_KEY", "XAI_API_KEY"), ()),
}
_AWS_KEYS = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), ("AWS_PROFILE",))
_TOKEN = "made-up-for-a-replay"
_LIFE = 20  # seconds that a made-up token lasts: too short for an SDK to reuse it in a live call
_STS_ACTION = re.compile(rb"\bAction=(\w+)")
_lock = Lock()
_placed: Counter[str] = Counter()  # how many open replays use each placeholder


@contextmanager
def placeholder_keys(*, strict: bool) -> Iterator[None]:
    """Set the keys that SDKs insist on, where neither the environment nor `.env` has them.

    AWS keys are set only if `strict`: they would hide the role that a loose replay's reads may use.
    """
    dotenv = ""
    for folder in (Path.cwd(), *Path.cwd().parents):
        with suppress(OSError):
            dotenv += (folder / ".env").read_text("utf-8-sig", "replace") + "\n"
    in_dotenv = re.findall(r"""(?m)^\s*(?:export +)?(\w+) *= *["']?[^\s"'#]""", dotenv)

    def is_given(name: str) -> bool:
        return os.environ.get(name, "") not in ("", _PLACEHOLDER) or name in in_dotenv

    with _lock:
        keys = _KEYS | (_AWS_KEYS if strict else {})
        names = [name for name, others in keys.items() if not any(map(is_given, (name, *others)))]
        _placed.update(names)
        os.environ.update(dict.fromkeys(names, _PLACEHOLDER))
    try:
        yield
    finally:
        with _lock:
            _placed.subtract(names)
            for name in names:
                if not _placed[name] and os.environ.get(name) == _PLACEHOLDER:
                    del os.environ[name]


def made_up_token(url: str, sent: bytes) -> tuple[str, str]:
    """The content type and body of a token response, with the fields that each SDK reads."""
    ends = datetime.now(UTC) + timedelta(seconds=_LIFE)
    date, timestamp = f"{ends:%Y-%m-%dT%H:%M:%SZ}", int(ends.timestamp())
    aws = dict.fromkeys(("AccessKeyId", "SecretAccessKey", "SessionToken", "Token"), _TOKEN)
    aws["Expiration"] = date
    if found := _STS_ACTION.search(sent):
        action, fields = found[1].decode(), "".join(f"<{k}>{v}</{k}>" for k, v in aws.items())
        result = f"<{action}Result><Credentials>{fields}</Credentials></{action}Result>"
        return "text/xml", f"<{action}Response>{result}</{action}Response>"
    if url.endswith("/openid-configuration"):
        names = {"token_endpoint": "token", "authorization_endpoint": "authorize", "issuer": ""}
        return "application/json", json.dumps(
            {k: urljoin(url, f"../{v}") for k, v in names.items()}
        )
    oauth = {"access_token": _TOKEN, "token_type": "Bearer", "expires_in": _LIFE}
    others = {"expires_on": timestamp, "accessToken": _TOKEN, "expireTime": date}
    return "application/json", json.dumps(oauth | others | aws)


def patch_retries(module: Any) -> None:
    """Skip the sleep before a replayed retry. Without this hook a replay is only slower."""

    def no_wait(scope: Scope, calculate: Method, /, *args: Any, **kwargs: Any) -> Any:
        # `calculate` is still called, since it draws from the global `random`.
        return None if scope.run.may.ask_model else lambda: 0 * calculate(*args, **kwargs)

    with suppress(AttributeError):
        intercept(module.BaseClient, "_calculate_retry_timeout", no_wait)


def patch_botocore(module: Any) -> None:
    """Have botocore sign with the real time.

    AWS refuses a signature that is minutes old, and a trial's clock is at its trace's time.
    """

    def in_real_time(scope: Scope, _: Method, signer: Any, request: Any) -> None:
        if now := _real_time(scope):
            request.context["timestamp"] = now.strftime(module.SIGV4_TIMESTAMP)

    with suppress(AttributeError):  # without this hook, AWS may refuse a live request
        intercept(module.SigV4Auth, "_modify_request_before_signing", in_real_time)


def patch_google(module: Any) -> None:
    def in_real_time(scope: Scope, _: Method) -> Any:
        return (now := _real_time(scope)) and (lambda: now)

    with suppress(AttributeError):
        intercept(module, "utcnow", in_real_time)


def _real_time(scope: Scope) -> datetime | None:
    """The real UTC time, with no zone, if a sealed run has set the clock, and otherwise None."""
    clock = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
    if scope.run.may.go_live or not (clock and clock.is_travelling()):
        return None
    return datetime.fromtimestamp(clock.time.time(), UTC).replace(tzinfo=None)
