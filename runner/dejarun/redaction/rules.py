"""What counts as a secret. Patterns run on RE2, so their time is linear in any text."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import re2

from dejarun.errors import ConfigError

VERSION = 1

# Matched whole: as substrings, these would make `max_tokens` a secret.
_NAMES = (
    "token authorization proxy_authorization cookie cookies set_cookie credentials secrets "
    "api_keys passwords pwd pin cvv cvc jwt bearer"
)
# Matched at the end of a name, as in `db_password` or `OPENAI_API_KEY`.
_ENDINGS = (
    "password passwd passphrase secret api_key access_key secret_key private_key signing_key "
    "access_token refresh_token auth_token id_token session_token api_token bot_token "
    "bearer_token security_token private_token csrf_token subscription_key card_number"
)
_OWN_HEADER = r"x-(?:[a-z0-9]+-){0,4}[a-z]{0,12}(?:token|auth)"  # also where it is a dict's key
_IN_QUERY = "key|sig|signature|auth|x-(?:amz|goog)-(?:signature|credential)"
_KEY_FORMS = "|".join(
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
_PEM = r"-----BEGIN [A-Z ]*PRIVATE KEY(?: BLOCK)?-----"
_CARD = r"[2-6]\d{3}(?:\d{11,12}|[ -]\d{4}[ -]\d{4}[ -]\d{4}|[ -]\d{6}[ -]\d{5})"
# With "#", "," or "/" left unescaped in it, it must not start as a port or a placeholder does.
_URL_PASSWORD = r'[^\s"\x00/?#,]+|[^\d\s"\x00/?][^\s"\x00/?]*|[A-Za-z+][\w+=/-]*'
_SECRET_HEADER = re.compile(r"(?:token|secret|password|auth|authorization|api-?key)$")
_CREDENTIAL = re.compile(
    r"(?i)(?:auth|authorization|key|token|secret|cookie|password|session)$"
    r"|(?:^|[-_])(?:pass|(?:key|secret|credential|webhook)s?)$"
)


def is_credential_name(name: str) -> bool:
    """For a header, a URL's parameter or a variable: a secret's name, or a vaguer one like "key".

    These are where credentials are put. In other data, see `Rules.is_secret_name`.
    """
    return bool(_CREDENTIAL.search(name)) or rules_from().is_secret_name(name)


def environment_secrets() -> list[str]:
    """The values of this process's variables that are named like credentials."""
    return [
        value
        for name, value in os.environ.items()
        if len(value) >= 12 and is_credential_name(name) and not os.path.isabs(value)
    ]


def _compile(pattern: str, *, utf8: bool = False) -> Any:
    options = re2.Options()
    options.log_errors = False
    if not utf8:
        options.encoding = re2.Options.Encoding.LATIN1
    return re2.compile(pattern.encode(), options)


def _spellings(names: Iterable[str]) -> str:
    """Each name in snake, kebab and camel case."""
    words = (re.split(r"[-_ ]|(?<=[a-z])(?=[A-Z])", name) for name in names)
    return "|".join("[-_ ]?".join(map(re2.escape, parts)) for parts in words)


class Rules:
    """The default rules, with the user's fields, patterns and allow-list."""

    def __init__(
        self, fields: Iterable[str] = (), patterns: Iterable[str] = (), allow: Iterable[str] = ()
    ) -> None:
        self.fields, self.patterns, self.allow = tuple(fields), tuple(patterns), tuple(allow)
        self._allowed = {entry.lower().encode() for entry in self.allow}
        self._whole = f"{_spellings([*_NAMES.split(), *self.fields])}|{_OWN_HEADER}"
        self._endings = _spellings(_ENDINGS.split())
        self._name = rf"(?i:{self._whole}|[\w.-]{{0,40}}(?:{self._endings}))"
        self.custom = [_compile_custom(pattern) for pattern in self.patterns]
        self.is_secret_header = lru_cache(maxsize=512)(self._is_secret_header)

    @cached_property
    def hint(self) -> Any:
        """One pass over encoded JSON. Where it finds nothing, only an address can be hiding."""
        return _compile(
            rf"""(?i:{self._whole}|{self._endings})"""
            r"""(?:\\*["']?(?:\s|\\+[nrt])*[:=]|\\*["'](?:[,}]|\\+r)|[\]>])"""
            rf"|[?&;](?i:{_IN_QUERY})=|(?i:bearer|basic) [\w.~+/=\\-]{{8}}|{_KEY_FORMS}|{_PEM}"
            rf'|{_CARD}|:\\*/\\*/[^\s"/]*(?::[^\d\s"][^\s"]*)?@|hooks\.slack'
            r"|%[0-9a-fA-F]{2}|\\u00[2-7]|&#"
        )

    @cached_property
    def field(self) -> Any:
        """A secret's name, up to where its value starts."""
        return _compile(
            rf"""["']{self._name}["']\s*:\s*"""
            rf"|(?:^|[^\w.-]|--|\.){self._name}\]?[ \t]*[:=][ \t]*"
            rf'|\\"{self._name}\\"\}}":'  # a key that is bytes
            rf"|(?:[?&]|&amp;)(?i:{_IN_QUERY})="
        )

    @cached_property
    def beside_name(self) -> Any:
        """Groups: a name and its value, for a form's part, an element, a pair and a record.

        The last two values are with their quotes.
        """
        name = f"({self._name})"
        quoted = r"""b?("(?:[^"\\\x00]|\\[^\x00])+"|'(?:[^'\\\x00]|\\[^\x00])+')"""
        return _compile(
            rf'; name="{name}"\r\n(?:[^\r\n\x00]+\r\n){{0,8}}\r\n([^\r\n\x00]+)'
            rf'|<(?:\w+:)?{name}>([^<"\x00]+)</(?:\w+:)?{self._name}>'
            rf"""|[\[(]b?["']{name}["'], ?{quoted}[\])]"""
            rf"""|["'](?i:name|key)["']: ?["']{name}["'],\s*["'](?i:value)["']: ?{quoted}"""
        )

    @cached_property
    def form(self) -> Any:
        """Groups: a key, a private key, a token after its scheme, a URL's password, a hook."""
        return _compile(
            rf"(?:^|[^\w-])({_KEY_FORMS})"
            rf"|({_PEM}(?:[\w\s+/=:,]|[.-]\w)*(?:-----END [A-Z ]+-----)?)"
            r"|\b(?i:bearer|basic) ([\w.~+/=-]{8,})"
            rf'|://[^\s"\x00/:@\[]*:({_URL_PASSWORD})@'
            r"|hooks\.slack\.com/services/([\w/]{20,})"
        )

    @cached_property
    def in_binary(self) -> Any:
        """Signs of a secret or a stand-in that random bytes hardly ever show."""
        return _compile(
            rf"(?i:{self._endings}|authorization|bearer )|{_KEY_FORMS}|{_PEM}|{_CARD}"
            r"|\w\w@[a-zA-Z0-9.-]{2,}\.[a-z]{2}|redacted-|98900989"
        )

    @cached_property
    def card(self) -> Any:
        return _compile(rf"\b{_CARD}\b")

    @cached_property
    def _is_name(self) -> Any:
        return _compile(self._name).fullmatch

    def is_secret_name(self, name: str) -> bool:
        return bool(self._is_name(name.encode(errors="replace"))) and not self._allows_name(name)

    def _is_secret_header(self, name: str) -> bool:
        by_ending = _SECRET_HEADER.search(name)
        return not self._allows_name(name) if by_ending else self.is_secret_name(name)

    def _allows_name(self, name: str) -> bool:
        return self.allows(name.encode(errors="replace"))

    def allows(self, value: bytes) -> bool:
        """An entry is a value, a field's name, or `@domain` for all of its addresses."""
        if not self._allowed:
            return False
        value = value.lower()
        domain = b"@" + value.rpartition(b"@")[2] if b"@" in value else value
        return value in self._allowed or domain in self._allowed

    def describe(self) -> dict[str, Any]:
        """For the header, so that a replay redacts as the recording did."""
        # A pattern that spells out a secret would put that secret in the file.
        patterns = [
            pattern
            for pattern, compiled in zip(self.patterns, self.custom, strict=True)
            if not compiled.search(pattern.replace("\\b", "").replace("\\", "").encode())
        ]
        lists = {"fields": list(self.fields), "patterns": patterns, "allow": list(self.allow)}
        return {"rules": VERSION} | {key: value for key, value in lists.items() if value}


def _compile_custom(pattern: str) -> Any:
    try:
        return _compile(pattern, utf8=True)
    except re2.error as error:
        reason = error.args[0].decode() if isinstance(error.args[0], bytes) else error
        raise ConfigError(
            f'redact: "{pattern}" is not a valid pattern ({reason}). '
            "Patterns use RE2 syntax, which has no look-around or back-references."
        ) from None


_cached_rules = lru_cache(maxsize=32)(Rules)


def rules_from(*sources: Mapping[str, Any] | None) -> Rules:
    """The defaults, with the `fields`, `patterns` and `allow` of each source."""
    if not any(sources):
        return _cached_rules((), (), ())
    merged: dict[str, dict[str, None]] = {"fields": {}, "patterns": {}, "allow": {}}
    for source in sources:
        for key, entries in merged.items():
            given = (source or {}).get(key) or ()
            for entry in [given] if isinstance(given, str) else given:
                entries[str(getattr(entry, "pattern", entry))] = None
    return _cached_rules(*map(tuple, merged.values()))
