"""References that keep the configuration's secrets out of the broker, which may write to disk.

A secret travels as the name of its variable, and the other end puts in its own value. So
`never_says: ${KEY}` is checked on a cluster as it is locally.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from hashlib import sha256
from typing import Any
from urllib.parse import quote, unquote

from dejarun.config import Deployment, Job
from dejarun.config.variables import references
from dejarun.errors import ConfigError

_LABEL = re.compile(r"\0secret (\w+) \d+ \d\0")


class SecretReferences:
    """Swaps a job's secrets for references to their variables, and back."""

    def __init__(self, deployment: Deployment, job: Job[Any], *, in_worker: bool) -> None:
        self._in_worker = in_worker
        of_job, of_settings = set(references(job.written())), set(references(deployment.written))
        self._values: dict[str, str] = {}
        self._labels: dict[str, str] = {}
        rules = deployment.settings.redact
        in_rules = "\n".join([*rules.fields, *rules.patterns, *rules.allow])
        for name in [*sorted(of_job), *sorted(of_settings - of_job)]:
            for label, secret in _labelled(name, deployment.secrets):
                self._values[label] = secret
                # A task is made of the job's file, the redaction rules and a stored trace. The
                # worker need not have any other variable, such as the database's.
                if in_worker or name in of_job or secret in in_rules:
                    self._labels.setdefault(secret, label)
        longest_first = sorted(self._labels, key=len, reverse=True)
        self._secret = re.compile("|".join(map(re.escape, longest_first)))

    def hide(self, value: Any) -> Any:
        if not self._labels:
            return value
        return each_text(value, lambda text: self._secret.sub(lambda m: self._labels[m[0]], text))

    def restore(self, value: Any) -> Any:
        """Put the secrets back in place of their references.

        In a worker, it raises ConfigError for a variable that the worker lacks.
        """
        return each_text(value, lambda text: _LABEL.sub(self._value, text))

    def _value(self, label: re.Match[str]) -> str:
        if self._in_worker and label[0] not in self._values:
            raise ConfigError(f"it uses ${{{label[1]}}}. Set that variable for the worker too")
        return self._values.get(label[0], "[redacted]")


def env_digest(job: Job[Any]) -> str:
    """A hash of the job's "env" as it is written, which reveals no variable's value."""
    written = json.dumps(job.written("env") or {}, sort_keys=True, default=str)
    return sha256(written.encode()).hexdigest()


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {each_text(key, change): each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _labelled(name: str, secrets: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield a reference for each spelling of each secret in a variable.

    A URL may hold several secrets, and a trace may hold each in several spellings.
    """
    value = os.environ.get(name, "")
    both = f"{value}\n{unquote(value)}"
    parts = sorted((secret for secret in secrets if secret in both), key=both.index)
    for part, secret in enumerate(parts):
        escaped = [_in_json(secret), json.dumps(secret)[1:-1]]
        in_url = quote(secret, safe="", errors="surrogatepass")
        for form, spelling in enumerate([secret, *escaped, *map(_in_json, escaped), in_url]):
            yield f"\0secret {name} {part} {form}\0", spelling


def _in_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
