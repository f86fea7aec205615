"""The rules of one redaction: the default ones, and the user's own."""

import re
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import re2

from dejarun.errors import ConfigError
from dejarun.redaction import names, personal
from dejarun.redaction.names import Secrecy
from dejarun.redaction.patterns import compiled, which_match
from dejarun.redaction.personal import Field

VERSION = 3

Settings = Mapping[str, Any] | None  # `redact`, from configure(), config.yaml or a header

_SECRET_HEADER = re.compile(r"(?:token|secret|password|auth|authorization|api-?key|signature)$")
# What tools put beside a value to say that it is secret.
_FLAGS = dict.fromkeys(["sensitive", "masked", "securestring", "concealed"], Secrecy.ALWAYS)
_FLAGS |= dict.fromkeys(["httponly", "keyname", "secure"], Secrecy.IF_RANDOM)
_IN_A_NAME = r"(?:[\w.-]|[\xc3-\xd1][\x80-\xbf])*"


class Name(NamedTuple):
    """A field's name, and what it says of the value."""

    text: str
    secrecy: Secrecy = Secrecy.NONE
    personal: Field | None = None
    is_flag: bool = False  # it marks the value beside it, as in "sensitive": true


class Rules:
    """The default rules, with the user's fields, patterns and allow-list."""

    def __init__(
        self,
        fields: tuple[str, ...] = (),
        patterns: tuple[str, ...] = (),
        allow: tuple[str, ...] = (),
        personal: bool = True,
        people: bool = True,
    ) -> None:
        """Compile the rules. Without `people`, names and addresses are not personal data."""
        self.fields, self.patterns, self.allow = fields, patterns, allow
        self.personal, self.people = personal, personal and people
        self.custom = [_compile_custom(pattern) for pattern in patterns]
        self._allowed = {entry.lower().encode() for entry in allow}
        spelled = (re.split(r"[-_ ]|(?<=[a-z])(?=[A-Z])", name) for name in fields)
        self._own = "|".join("[-_ ]?".join(map(re2.escape, parts)) for parts in spelled)
        self.is_secret_header = lru_cache(maxsize=512)(self._is_secret_header)
        self.name = lru_cache(maxsize=4096)(self._name)

    @cached_property
    def _secret_stems(self) -> str:
        return f"(?i:{'|'.join(filter(None, [self._own, *_FLAGS]))})|{names.STEMS}"

    @cached_property
    def signs(self) -> str:
        """A pattern for names in encoded JSON, except where they are plain words in prose."""
        stems = f"(?:{self._secret_stems})"
        leads = r"(?:^|[^ ]|[^A-Za-z] |\\[nt] |\b[ai]s (?:the|your|my) (?:\w+ )?)"
        odd = r"""[^A-Za-z ,.:;?"-]|[a-z][A-Z]|[A-Z]{2}|[A-Za-z]{20}"""
        follows = rf"""[^a-z :.,]|: ?[a-zA-Z.]*(?:"|$)|[ :.,][A-Za-z ,.:;?-]*(?:{odd})"""
        signs = rf"""{leads}{stems}(?:[^a-z]|$)|{stems}(?:{follows})|\bpass\\*["']?[:=]"""
        signs = f"{signs}|{personal.FIELD_SIGNS}" if self.personal else signs
        return signs.replace(r"\b", r"(?:\b|\\[nrt])")  # a word may follow an escape

    @cached_property
    def names(self) -> Any:
        """A pattern that finds, whole, each name that may say something of its value."""
        variant = rf"(?: (?i:{'|'.join(sorted(names.VARIANTS))}|\d)\b)?"  # as in "Password Prod:"
        secret = rf"(?:{self._secret_stems}|\bpass\b){_IN_A_NAME}{variant}"
        either = f"{secret}|{personal.NAMES}" if self.personal else secret
        return compiled(f"{_IN_A_NAME}(?:{either})", longest=True)

    def is_own_field(self, name: str) -> bool:
        pattern = rf"(?i)(?:.*\.)?(?:{self._own})"
        return bool(self.fields and compiled(pattern).fullmatch(name.encode(errors="replace")))

    def _name(self, written: bytes) -> Name | None:
        text = written.decode(errors="replace").strip("-._")
        if self._allows_name(text) or self._allows_name(text.rpartition(".")[2]):
            return None
        if self.is_own_field(text):
            return Name(text, Secrecy.ALWAYS)
        if flag := _FLAGS.get(text.lower()):
            return Name(text, flag, is_flag=True)
        if secrecy := names.secrecy(text):
            return None if "redacted-" in text else Name(text, secrecy)
        field = personal.field_named(text, self.people) if self.personal else None
        return Name(text, personal=field) if field else None

    def is_secret_name(self, name: str) -> bool:
        """Whether a value under this name need not look random to be a secret."""
        found = self.name(name.encode(errors="replace"))
        return bool(found and found.secrecy >= Secrecy.IF_ODD and not found.is_flag)

    def _is_secret_header(self, name: str) -> bool:
        if _SECRET_HEADER.search(name) or (name.endswith("-key") and names.secrecy(name)):
            return not self._allows_name(name)
        return self.is_secret_name(name) and name != "access-control-allow-credentials"

    def _allows_name(self, name: str) -> bool:
        return self.allows(name.encode(errors="replace"))

    def allows(self, value: bytes) -> bool:
        """Whether the allow-list covers a value.

        An entry is a value, a field's name, or `@domain` for all of its addresses.
        """
        if not self._allowed:
            return False
        value = value.lower()
        domain = b"@" + value.rpartition(b"@")[2] if b"@" in value else value
        return value in self._allowed or domain in self._allowed

    def describe(self) -> dict[str, Any]:
        """Return the rules for a trace's header, without any pattern that spells out a secret."""
        patterns = [
            pattern
            for pattern, regex in zip(self.patterns, self.custom, strict=True)
            if not regex.search(pattern.replace("\\b", "").replace("\\", "").encode())
        ]
        lists = {"fields": list(self.fields), "patterns": patterns, "allow": list(self.allow)}
        described = {"rules": VERSION} | {key: value for key, value in lists.items() if value}
        return described | {"personal": self.personal, "people": self.people}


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


def rules_from(*sources: Settings) -> Rules:
    """Merge the default rules with the `fields`, `patterns` and `allow` of each source.

    Personal data is hidden if any source says so, or none has the setting. A trace's header always
    has it, and so keeps what was in force when the trace was recorded.
    """
    if not any(sources):  # the usual case, which must be fast
        return _cached_rules((), (), (), True, True)
    merged: dict[str, dict[str, None]] = {"fields": {}, "patterns": {}, "allow": {}}
    said: dict[str, list[bool]] = {"personal": [], "people": []}
    for source in filter(None, sources):
        for switch, answers in said.items():
            if source.get(switch) is not None or "rules" in source:
                answers.append(bool(source.get(switch)))
        for key, entries in merged.items():
            given = source.get(key) or ()
            for entry in [given] if isinstance(given, str) else given:
                entries[str(getattr(entry, "pattern", entry))] = None
    switches = (any(answers) or not answers for answers in said.values())
    return _cached_rules(*map(tuple, merged.values()), *switches)


def forget_compiled() -> None:
    """Drop the compiled patterns in a forked child.

    A thread of its parent may have held a pattern's lock in RE2.
    """
    for cache in (_cached_rules, compiled, which_match):
        cache.cache_clear()
    re2.purge()
