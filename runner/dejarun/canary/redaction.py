"""Redaction for one case. Nothing is built until something has to be hidden."""

import re
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from dejarun.canary.cases import Case
from dejarun.canary.fields import named_values
from dejarun.canary.findings import Stopped
from dejarun.canary.response.observation import Observation
from dejarun.config import Deployment
from dejarun.redaction.redactor import Redactor
from dejarun.results import Finding
from dejarun.text import printable, shorten

_CREDENTIAL = re.compile(r"(auth|authorization|key|token|secret|cookie|password|session)$", re.I)
_LONG_COOKIE = re.compile(r"=([^;]{12,})")  # short ones are settings, such as a locale
_SHORTEST_CREDENTIAL = 6


def names_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name))


class Hider:
    def __init__(self, case: Case, deployment: Deployment) -> None:
        self._case = case
        self._deployment = deployment
        self._headers = list(case.spec.headers.items())
        self._fields = list(named_values([case.spec.args, case.spec.body]))
        self._before_sending: Hider | None = None

    def learn_sent(self, seen: Observation) -> None:
        if not (seen.sent or seen.fields):
            return
        self._before_sending = self._before_sending or copy(self)
        self._headers = self._headers + seen.sent
        self._fields = self._fields + seen.fields
        vars(self).pop("_shared", None)

    def request(self) -> Any:
        """The same before a tool has run as after, since it is compared before."""
        return (self._before_sending or self).value(self._case.request)

    def value(self, value: Any) -> Any:
        """Equal values come out equal, whatever their key order and whatever came before."""
        return self._fresh().value(_sorted(value))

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
            detail=clean(finding.detail, 10_000),
        )

    @cached_property
    def _shared(self) -> Redactor:
        return self._fresh()

    def _fresh(self) -> Redactor:
        redactor = Redactor(self._deployment.settings.redact.model_dump())
        for secret in (*self._deployment.secrets, *self._credentials()):
            redactor.learn(secret)
        for name, value in self._fields:
            is_named = redactor.rules.is_secret_name(name)
            if is_named and len(value) >= _SHORTEST_CREDENTIAL:
                redactor.learn(value)
        return redactor

    def _credentials(self) -> Iterator[str]:
        """Those that were sent, which a server may echo under any name."""
        named = list(self._headers)
        for name, value in self._headers:
            if name.lower() == "cookie":
                named += [(name, found) for found in _LONG_COOKIE.findall(value)]
        with suppress(Stopped):
            if self._case.spec.url:
                named += self._case.url.params.multi_items()
                if self._case.url.userinfo:
                    named += [("auth", self._case.basic_credentials)]
                    named += [("password", self._case.url.password)]
        for name, value in named:
            credential = value.strip().rpartition(" ")[2]
            if names_credential(name) and len(credential) >= _SHORTEST_CREDENTIAL:
                yield credential


def _sorted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value
