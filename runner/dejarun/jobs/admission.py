"""What a cluster worker agrees to run, and the references that keep secrets out of the broker.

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

from msgspec.structs import replace

from dejarun.config import Deployment, Job
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.variables import references
from dejarun.errors import ConfigError
from dejarun.workers import interface
from dejarun.workers.cluster import Admitted, Ticket
from dejarun.workers.interface import Outcome, Task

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
                # A task holds only the job's file, the redaction rules and a stored trace. So the
                # worker need not have any other variable, such as the database's.
                if in_worker or name in of_job or secret in in_rules:
                    self._labels.setdefault(secret, label)
        longest_first = sorted(self._labels, key=len, reverse=True)
        self._secret = re.compile("|".join(map(re.escape, longest_first)))

    def hide(self, value: Any) -> Any:
        if not self._labels:
            return value
        return _each_text(value, lambda text: self._secret.sub(lambda m: self._labels[m[0]], text))

    def restore(self, value: Any) -> Any:
        """Put the secrets back in place of their references.

        In a worker, it raises ConfigError for a variable that the worker lacks.
        """
        return _each_text(value, lambda text: _LABEL.sub(self._value, text))

    def _value(self, label: re.Match[str]) -> str:
        if self._in_worker and label[0] not in self._values:
            raise ConfigError(f"it uses ${{{label[1]}}}. Set that variable for the worker too")
        return self._values.get(label[0], "[redacted]")


def env_digest(job: Job[Any]) -> str:
    """A hash of the job's "env" as it is written, which reveals no variable's value."""
    written = json.dumps(job.written("env") or {}, sort_keys=True, default=str)
    return sha256(written.encode()).hexdigest()


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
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


_FUNCTIONS = {
    "replay": ("dejarun.regression.case:replay_case",),
    "eval": ("dejarun.evals.task:agent_name", "dejarun.evals.task:run_trial"),
}
# "judge" is left out, since the job asks the judge and the worker does not.
_KEYS_USED = (
    "agent",
    "setup",
    "fakes",
    "env",
    "cases",
    "allow_commands",
    "sandbox",
    "sandbox_paths",
    "sandbox_hosts",
)
_QUOTING_CODE = ("problem", "findings")  # the fields of a result that are not redacted yet
_REMEDY = "Give the worker the same suite"


def suites_of(deployment: Deployment) -> dict[str, Job[Any]]:
    return {name: job for name, job in deployment.jobs.items() if job.is_suite}


def unset_for_worker(job: Job[Any]) -> list[str]:
    """The messages about unset variables that a worker cannot do without."""
    used = references([job.written(key) for key in _KEYS_USED])
    return [message for message in job.unset if any(f"${{{name}:-" in message for name in used)]


def admit(deployment: Deployment, ticket: Ticket) -> Admitted:
    """Check a ticket against this worker's own configuration. Raises ConfigError to refuse it."""
    task = ticket.task
    name = task.payload.get("job")
    if not isinstance(name, str) or not (job := suites_of(deployment).get(name)):
        raise ConfigError(f'its configuration has no suite "{name}". {_REMEDY}')
    if unset := unset_for_worker(job):
        raise ConfigError(" ".join(unset))
    if task.function not in _FUNCTIONS[job.kind]:
        raise ConfigError(f"{task.function} is no part of a {job.kind} job. {_REMEDY}")
    # Without this check, a new model or prompt named in "env" would pass on the old one's results.
    if ticket.env != env_digest(job):
        raise ConfigError(f'its {job.file.name} has another "env". {_REMEDY}')
    sandbox = job.spec.confinement()
    if ticket.sandbox != sandbox.mode:
        raise ConfigError(f'its {job.file.name} has another "sandbox". {_REMEDY}')
    secrets = SecretReferences(deployment, job, in_worker=True)
    payload = secrets.restore(task.payload)
    if (unknown := _unknown_code(job, payload)) is not None:
        raise ConfigError(secrets.hide(f"its {job.file.name} does not name {unknown}. {_REMEDY}"))

    def fit_to_send(outcome: Outcome) -> Outcome:
        redactor = DeploymentRedactor(deployment)
        result = outcome.value if isinstance(outcome.value, dict) else {}
        quoting = {key: result[key] for key in _QUOTING_CODE if key in result}
        redactor.reserve(interface.encode([quoting, result.get("trace")]))
        cleaned = _each_text(quoting, redactor.text)
        if trace := result.get("trace"):
            cleaned["trace"] = redactor.trace(trace)
        value = result | cleaned if result else outcome.value
        message = secrets.hide(redactor.text(outcome.message))
        return replace(outcome, value=secrets.hide(value), message=message)

    task = Task(task.function, payload, task.timeout)
    return Admitted(task, deployment.root, job.spec.env, sandbox, fit_to_send)


def _unknown_code(job: Job[Any], payload: dict[str, Any]) -> str | None:
    suite = job.spec
    for key in ("agent", "setup"):
        if (asked := payload.get(key)) != getattr(suite, key):
            return f"the {key} {asked}" if asked else f"the same {key}"
    fakes = {payload.get("fakes"), payload.get("fallbacks", {}).get("fakes")} - {None, suite.fakes}
    if fakes:
        return f"the fakes {fakes.pop()}"
    for kind in payload.get("allow_hosted_tools", []):
        if kind not in suite.allow_hosted_tools:
            return f"{kind} under allow_hosted_tools"
    for command in payload.get("allow_commands", []):
        if command not in suite.allow_commands:
            return f"{command} under allow_commands"
    expected = [*payload.get("expect", []), *payload.get("plan", {}).get("expect", [])]
    checks = [*payload.get("checks", []), *(each["check"] for each in expected if "check" in each)]
    named = [each.check for case in suite.cases for each in case.expect if each.check]
    return next((f"the check {check}" for check in checks if check not in named), None)
