"""The patterns that all versions of the rules share. On RE2, their time is linear in any text."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import re2

KEY_FORMS = "|".join(
    [
        r"sk-[\w-]{16,}",
        r"[sr]k_(?:live|test)_\w{10,}",
        r"whsec_[\w+/=]{16,}",
        r"gh[pousr]_[A-Za-z0-9]{20,}",
        r"github_pat_\w{20,}",
        r"glpat-[\w-]{16,}",
        r"xox[abeprs]-[\w-]{10,}",
        r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",
        r"AIza[\w-]{30,}",
        r"ya29\.[\w-]{20,}",
        r"(?:hf|gsk|npm)_[A-Za-z0-9]{30,}",
        r"bot\d{6,}:[\w-]{30,}",
        r"SG\.[\w-]{16,}\.[\w-]{16,}",
        r"eyJ[\w-]{8,}\.[\w-]{2,}\.[\w-]*",
    ]
)
PEM = r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----"
CARD = r"[2-6]\d{3}(?:\d{11,12}|[ -]\d{4}[ -]\d{4}[ -]\d{4}|[ -]\d{6}[ -]\d{5})"
# With "#", "," or "/" left unescaped in it, it must not start as a port or a placeholder does.
URL_PASSWORD = r'[^\s"\x00/?#,]+|[^\d\s"\x00/?][^\s"\x00/?]*|[A-Za-z+][\w+=/-]*'


@lru_cache(maxsize=256)
def compiled(pattern: str, *, utf8: bool = False) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.max_mem = 32 * 2**20  # with less, random text makes the DFA start over again and again
    if not utf8:
        options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(pattern.encode(), options)


def spellings(names: Iterable[str]) -> str:
    """Each name in snake, kebab and camel case."""
    words = (re.split(r"[-_ ]|(?<=[a-z])(?=[A-Z])", name) for name in names)
    return "|".join("[-_ ]?".join(map(re2.escape, parts)) for parts in words)
