"""What a cluster worker agrees to run: only code that its own configuration names."""

from typing import Any

from msgspec.structs import replace

from dejarun.config import Deployment, Job
from dejarun.config.secrets import DeploymentRedactor
from dejarun.config.variables import references
from dejarun.errors import ConfigError
from dejarun.jobs.secret_references import SecretReferences, each_text, env_digest
from dejarun.workers import encoding
from dejarun.workers.cluster.slots import Admitted
from dejarun.workers.cluster.tickets import Ticket
from dejarun.workers.interface import Outcome, Task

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
_QUOTING_CODE = ("problem", "findings")  # in a result; the rest comes from a redacted trace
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
        redactor.reserve(encoding.encode([quoting, result.get("trace")]))
        cleaned = each_text(quoting, redactor.text)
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
