"""Redaction for one canary case. Its rules are built only when first needed."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import Any
from urllib.parse import parse_qsl

import httpx
from msgspec.structs import replace

from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import CaseAborted
from dejarun.canary.response import Sent
from dejarun.common.paths import JsonPath, select
from dejarun.common.results import Finding
from dejarun.common.text import map_strings, printable, shorten
from dejarun.config import Deployment
from dejarun.config.deployment import DeploymentRedactor
from dejarun.net.client import basic_credentials
from dejarun.redaction.names import is_credential_name
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import Rules

_LONG_COOKIE = re.compile(r"=([^;]{12,})")  # short ones are settings, such as a locale
_SHORTEST_CREDENTIAL = 6
_WORD = re.compile(r"\w{2,}")


class CaseRedactor:
    """Redacts what one case, or a job's login, stores and shows.

    It knows the credentials that were sent, which a server may echo under any name.
    """

    def __init__(self, case: ProbeCase | None, deployment: Deployment) -> None:
        self._case = case
        self._deployment = deployment
        self._sent: list[Sent] = []
        self._last: tuple[list[Any], list[Any]] = [], []  # some answers, and their anonymous copy

    def learn_sent(self, sent: list[Sent]) -> None:
        if sent:
            self._sent += sent
            vars(self).pop("_shared", None)

    def request(self) -> Any:
        """Redact the case's request, in the same way before and after its tool has run."""
        return self._fresh([], personal=False).value(_sorted(self._case and self._case.request))

    def value(self, value: Any) -> Any:
        """Hide secrets. Equal values come out equal, whatever their key order.

        Personal data stays, since all names have the same stand-in and would compare equal.
        """
        return self._fresh(self._sent, personal=False).value(_sorted(value))

    def anonymous(self, value: Any) -> Any:
        """Hide secrets and personal data."""
        return self._fresh(self._sent).value(_sorted(value))

    def lines(self, lines: list[str], *, anonymous: bool = False) -> list[str]:
        """Redact lines as one text, since a private key runs over many of them."""
        hide = self.anonymous if anonymous else self.value
        return str(hide("\n".join(lines))).split("\n") if lines else []

    def anonymous_at(self, answers: list[Any], path: JsonPath) -> list[Any]:
        """Redact whole answers, since context identifies people, and return a path's values."""
        if [*map(id, self._last[0])] != [*map(id, answers)]:
            self._last = answers, self.anonymous(answers)
        return [value for _, value in select(self._last[1], (..., *path)) if value is not None]

    def private_keys(self, answers: list[Any]) -> Callable[[str], bool]:
        """Build a test for keys that are private, or that name a person in these answers."""

        @cache
        def hidden() -> set[str]:
            (redactor := self._fresh(self._sent)).value(answers)
            return set(_WORD.findall(" ".join(redactor.raws.values()).casefold()))

        def is_private(key: str) -> bool:
            # One word is not enough: a customer called Price must not hide the field.
            words = set(_WORD.findall(key.casefold())) if " " in key else set()
            return self.is_private(key) or (len(words) > 1 and len(words & hidden()) > 1)

        return is_private

    def strings(self, value: Any) -> Any:
        """Redact each string alone, since in a schema a key like "password" names no secret."""
        return map_strings(value, lambda text: self.value(text) if self.is_private(text) else text)

    def text(self, text: str) -> str:
        return self._shared.text(text)

    def is_private(self, key: str) -> bool:
        return self.text(key) != key

    def finding(self, finding: Finding) -> Finding:
        def clean(text: str | None, limit: int) -> str | None:
            return text and shorten(printable(self.text(text)), limit)

        return replace(
            finding,
            message=" ".join((clean(finding.message, 500) or "").split("\n")),
            path=clean(finding.path, 300),
            source=clean(finding.source, 300),
            detail=clean(finding.detail, 10_000),
        )

    @cached_property
    def _shared(self) -> Redactor:
        return self._fresh(self._sent)

    def _fresh(self, sent: list[Sent], personal: bool = True) -> Redactor:
        captured = [secret for request in sent for secret in request.secrets]
        redactor = DeploymentRedactor(self._deployment, captured, personal=personal)
        own = Sent()
        if case := self._case:
            spec = case.spec
            own.headers = list(case.headers.items())
            own.body = [spec.args, spec.body, spec.mcp and spec.mcp.env]
            with suppress(CaseAborted):
                own.url = str(case.url) if case.address else ""
        for request in (own, *sent):
            for credential in _credentials(request, redactor.rules):
                if len(credential) >= _SHORTEST_CREDENTIAL:
                    redactor.learn(credential)
        return redactor


def _credentials(sent: Sent, rules: Rules) -> Iterator[str]:
    url = httpx.URL(sent.url)
    for name, value in (*sent.headers, *url.params.multi_items()):
        if is_credential_name(name):
            yield value.strip().rpartition(" ")[2]
        if name.lower() == "cookie":
            yield from _LONG_COOKIE.findall(value)
    if url.userinfo:
        yield from (basic_credentials(url), url.password)
    yield from (value for name, value in _named_values(sent.body) if rules.is_secret_name(name))


def _named_values(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each name and value in a request, looking inside JSON and form text too."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _named_values(item, str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _named_values(item, name)
    elif isinstance(value, str | int) and name:
        yield name, str(value)
    elif isinstance(value, str):
        yield from parse_qsl(value)
        if value.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                yield from _named_values(json.loads(value))


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value
