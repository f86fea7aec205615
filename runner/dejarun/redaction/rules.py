"""The rules of one redaction: a version of the default ones, and the user's own."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any

import re2

from dejarun.errors import ConfigError
from dejarun.redaction import names
from dejarun.redaction.names import Secrecy
from dejarun.redaction.names import is_credential_name as is_credential_name
from dejarun.redaction.patterns import compiled, spellings
from dejarun.redaction.version1 import FirstRules

VERSION = 2

Settings = Mapping[str, Any] | None  # `redact`, from configure(), config.yaml or a header

_SECRET_HEADER = re.compile(r"(?:token|secret|password|auth|authorization|api-?key)$")


class Rules:
    """The default rules, with the user's fields, patterns and allow-list."""

    def __init__(
        self,
        fields: tuple[str, ...] = (),
        patterns: tuple[str, ...] = (),
        allow: tuple[str, ...] = (),
        personal: bool = False,
        version: int = VERSION,
    ) -> None:
        self.fields, self.patterns, self.allow = fields, patterns, allow
        self.personal, self.version = personal, version
        self.custom = [_compile_custom(pattern) for pattern in patterns]
        self.first = FirstRules(fields, self.allows)
        self._allowed = {entry.lower().encode() for entry in allow}
        self.is_secret_header = lru_cache(maxsize=512)(self._is_secret_header)
        self.secrecy = lru_cache(maxsize=4096)(self._secrecy)

    @cached_property
    def stems(self) -> str:
        """A pattern that finds a part of each name that `secrecy` knows."""
        own = [f"(?i:{spellings(self.fields)})"] if self.fields else []
        return "|".join([*own, names.STEMS, *[names.PERSONAL_STEMS] * self.personal])

    @property
    def in_binary(self) -> Any:
        """It decides how bytes are encoded, so it is the same in all versions."""
        return self.first.in_binary

    def is_own_field(self, name: str) -> bool:
        pattern = rf"(?i)(?:.*\.)?(?:{spellings(self.fields)})"
        return bool(self.fields and compiled(pattern).fullmatch(name.encode(errors="replace")))

    def _secrecy(self, name: str) -> Secrecy:
        if self._allows_name(name) or self._allows_name(name.rpartition(".")[2]):
            return Secrecy.NONE
        if self.version == 1:
            return Secrecy.ALWAYS if self.first.is_name(name) else Secrecy.NONE
        if self.is_own_field(name):
            return Secrecy.ALWAYS
        is_personal = self.personal and names.is_personal(name)
        return names.secrecy(name) or (Secrecy.IF_DIGITS if is_personal else Secrecy.NONE)

    def is_secret_name(self, name: str) -> bool:
        """Whatever its value looks like."""
        return self.secrecy(name) >= Secrecy.IF_SETTING

    def _is_secret_header(self, name: str) -> bool:
        by_ending = _SECRET_HEADER.search(name)
        if by_ending or (name.endswith("-key") and self.secrecy(name)):
            return not self._allows_name(name)
        return self.is_secret_name(name) and name != "access-control-allow-credentials"

    def _allows_name(self, name: str) -> bool:
        return self.allows(name.encode(errors="replace"))

    def allows(self, value: bytes) -> bool:
        """An entry is a value, a field's name, or `@domain` for all of its addresses."""
        if not self._allowed:
            return False
        value = value.lower()
        domain = b"@" + value.rpartition(b"@")[2] if b"@" in value else value
        return value in self._allowed or domain in self._allowed

    @cached_property
    def telling_patterns(self) -> list[str]:
        """Those that spell out a secret, and so are kept out of a trace's header."""
        return [
            pattern
            for pattern, regex in zip(self.patterns, self.custom, strict=True)
            if regex.search(pattern.replace("\\b", "").replace("\\", "").encode())
        ]

    def describe(self) -> dict[str, Any]:
        """For the header, so that a replay redacts as the recording did."""
        own = {
            "fields": list(self.fields),
            "patterns": [each for each in self.patterns if each not in self.telling_patterns],
            "allow": list(self.allow),
            "personal": self.personal,
        }
        return {"rules": self.version} | {key: value for key, value in own.items() if value}


def _compile_custom(pattern: str) -> Any:
    try:
        return compiled(pattern, utf8=True)
    except re2.error as error:
        reason = error.args[0].decode() if isinstance(error.args[0], bytes) else error
        raise ConfigError(
            f'redact: "{pattern}" is not a valid pattern ({reason}). '
            "Patterns use RE2 syntax, which has no look-around or back-references."
        ) from None


_cached_rules = lru_cache(maxsize=32)(Rules)


def rules_from(*sources: Settings, version: int = VERSION) -> Rules:
    """The defaults, with the `fields`, `patterns`, `allow` and `personal` of each source."""
    merged: dict[str, dict[str, None]] = {"fields": {}, "patterns": {}, "allow": {}}
    personal = False
    for source in filter(None, sources):
        personal = personal or bool(source.get("personal"))
        for key, entries in merged.items():
            given = source.get(key) or ()
            for entry in [given] if isinstance(given, str) else given:
                entries[str(getattr(entry, "pattern", entry))] = None
    return _cached_rules(*map(tuple, merged.values()), personal and version > 1, version)


def rules_as_recorded(header: Mapping[str, Any], today: Rules) -> Rules:
    """The rules that a trace's header describes, with the patterns that it could not hold."""
    version = 1 if header.get("rules") == 1 else VERSION
    return rules_from(header, {"patterns": today.telling_patterns}, version=version)
