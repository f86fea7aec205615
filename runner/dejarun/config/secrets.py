"""The redactor of a deployment, for all that a job or a command stores, prints or sends."""

from collections.abc import Iterable
from threading import Lock

from msgspec.structs import replace

from dejarun.config.deployment import Deployment
from dejarun.redaction.redactor import Redactor
from dejarun.redaction.rules import rules_from
from dejarun.results import JobResult, TrialResult
from dejarun.trace.rewrite import remove_known

_TELLING = 4  # characters of a secret


class DeploymentRedactor(Redactor):
    """Knows a deployment's rules and secrets, and `also` these values. Threads may share `text`.

    Make one for each run or message: stand-ins are numbered as they appear.
    """

    def __init__(
        self, deployment: Deployment, also: Iterable[str] = (), *, personal: bool = True
    ) -> None:
        """Build a redactor that knows the deployment's secrets.

        Without `personal`, it hides no person's name, and other personal data only if told to.
        """
        own = deployment.settings.redact.model_dump()
        super().__init__(
            rules_from(own, None if personal else {"personal": False, "people": False})
        )
        self._lock = Lock()
        self._secrets = (*deployment.secrets, *also)
        for secret in self._secrets:
            self.learn(secret)

    def text(self, text: str) -> str:
        with self._lock:
            self.reserve(text.encode(errors="replace"))
            # A task shortens what it quotes, and is not told which values are secret.
            *cut, last = super().text(text).split("…")
        return "…".join([*map(self._less_half_a_secret, cut), last])

    def trace(self, text: str) -> str:
        """Remove the known secrets from a trace whose worker knew the rules but not the secrets."""
        self.reserve(data := text.encode())
        return remove_known(data, self).decode() if self._secrets else text

    def trial(self, trial: TrialResult) -> TrialResult:
        return replace(trial, findings=self.findings(trial.findings))

    def result(self, result: JobResult) -> JobResult:
        cases = [
            replace(
                case,
                findings=self.findings(case.findings),
                failure=case.failure and self.text(case.failure),
            )
            for case in result.cases
        ]
        summary = result.summary
        if summary:
            versions = {key: self.text(value) for key, value in summary.versions.items()}
            summary = replace(summary, versions=versions)
        findings = self.findings(result.findings)
        return replace(result, findings=findings, cases=cases, summary=summary)

    def _less_half_a_secret(self, text: str) -> str:
        starts = (secret[:n] for secret in self._secrets for n in range(_TELLING, len(secret)))
        return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))
