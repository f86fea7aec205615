"""What providers' SDKs need in a replay or trial: a key, the real time, and no back-off."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import Lock
from typing import Any

from dejarun.boundary.core.call import Scope
from dejarun.boundary.core.run import current_scope
from dejarun.boundary.hooks.policy import Method, intercept

_PLACEHOLDER = "unused-in-a-replay"
# Each key, and the other settings with which its SDK signs in, so that it needs none.
_KEYS = {
    "OPENAI_API_KEY": (),
    "AZURE_OPENAI_API_KEY": ("AZURE_OPENAI_AD_TOKEN", "AZURE_CLIENT_ID"),
    "ANTHROPIC_API_KEY": ("ANTHROPIC_AUTH_TOKEN",),
    "GOOGLE_API_KEY": ("GEMINI_API_KEY", "GOOGLE_CLOUD_PROJECT", "GOOGLE_GENAI_USE_VERTEXAI"),
    **dict.fromkeys(("CO_API_KEY", "COHERE_API_KEY", "DEEPSEEK_API_KEY", "GROQ_API_KEY"), ()),
    **dict.fromkeys(("MISTRAL_API_KEY", "OPENROUTER_API_KEY", "XAI_API_KEY"), ()),
}
_AWS_KEYS = dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), ("AWS_PROFILE",))
_lock = Lock()
_placed: Counter[str] = Counter()  # how many open replays use each placeholder


@contextmanager
def placeholder_keys(*, strict: bool) -> Iterator[None]:
    """Sets the keys that SDKs insist on, where neither the environment nor `.env` has them.

    A loose replay's live read may sign in to AWS with a role, which a placeholder would hide.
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


def patch_retries(module: Any) -> None:
    """Skips the sleep before a replayed retry. Without this hook a replay is only slower."""

    def no_wait(scope: Scope, calculate: Method, /, *args: Any, **kwargs: Any) -> Any:
        # It is still called, since it draws from the global `random`.
        return None if scope.run.may.ask_model else lambda: 0 * calculate(*args, **kwargs)

    with suppress(AttributeError):
        intercept(module.BaseClient, "_calculate_retry_timeout", no_wait)


def patch_botocore(module: Any) -> None:
    """Have botocore sign with the real time.

    AWS refuses a signature that is minutes old, and a trial's clock is at its trace's time.
    """

    def in_real_time(scope: Scope, _: Method, /, *args: Any, **kwargs: Any) -> None:
        if now := _real_time():
            args[1].context["timestamp"] = now.strftime(module.SIGV4_TIMESTAMP)

    with suppress(AttributeError):  # without it, only a live request is refused
        intercept(module.SigV4Auth, "_modify_request_before_signing", in_real_time)


def patch_google(module: Any) -> None:
    with suppress(AttributeError):
        intercept(module, "utcnow", lambda *_: _real_time if _real_time() else None)


def _real_time() -> datetime | None:
    """The time in UTC, with no zone. None unless a sealed run has set the clock."""
    scope, time_machine = current_scope(), sys.modules.get("time_machine")
    if (
        scope
        and not scope.run.may.go_live
        and time_machine
        and time_machine.escape_hatch.is_travelling()
    ):
        now = datetime.fromtimestamp(time_machine.escape_hatch.time.time(), UTC)
        return now.replace(tzinfo=None)
    return None
