"""The secrets that this process holds in its environment."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import unquote

from dejarun.redaction import looks
from dejarun.redaction.names import Secrecy, secrecy

_URL = re.compile(r"[\w+.:-]+://(?:[^:/@]*:(?P<password>[^/]+)@|(?P<user>[^:/@]{16,})@)?")


def environment_secrets() -> tuple[str, ...]:
    """Values of variables with credential-like names, and the passwords in any variable's URL."""
    # Decoding every variable would cost more than the rest of a short run.
    return _secrets_of(tuple(getattr(os.environ, "_data", os.environ).items()))


@lru_cache(maxsize=1)
def _secrets_of(snapshot: object) -> tuple[str, ...]:
    variables = list(os.environ.items())
    found = (secret for name, value in variables for secret in _secrets_in(name, value.strip()))
    return tuple(secret for secret in found if looks.is_distinctive(os.fsencode(secret)))


def _secrets_in(name: str, value: str) -> Iterator[str]:
    level, data = secrecy(name.upper()), os.fsencode(value)
    if url := _URL.match(value):
        yield unquote(url["password"] or url["user"] or "")
        if "WEBHOOK" in name.upper() and any(map(looks.is_generated, data.split(b"/")[3:])):
            yield value
    elif level and not _is_path(name, value):
        # Under a vague name, a short value is probably a setting that also appears in plain text.
        is_sure = level is Secrecy.ALWAYS or (level is Secrecy.IF_SETTING and len(value) >= 16)
        if is_sure or looks.is_generated(data):
            yield value


def _is_path(name: str, value: str) -> bool:
    return name in ("PWD", "OLDPWD") or (os.path.isabs(value) and os.path.exists(value))
