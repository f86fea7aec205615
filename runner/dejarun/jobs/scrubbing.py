"""Results with their secrets taken out, fit to store, print and send."""

from threading import Lock

from msgspec.structs import replace

from dejarun.config import Deployment
from dejarun.redaction.redactor import Redactor
from dejarun.results import Finding, JobResult, TrialResult

_TELLING = 4  # characters of a secret


def less_half_secrets(text: str, secrets: tuple[str, ...]) -> str:
    """A task shortens what it quotes, and is not told which values are secret."""

    def trimmed(part: str) -> str:
        starts = (secret[:n] for secret in secrets for n in range(_TELLING, len(secret)))
        return part.removesuffix(max(filter(part.endswith, starts), key=len, default=""))

    *cut, last = text.split("…")
    return "…".join([*map(trimmed, cut), last])


class Scrubber:
    """One for each run: stand-ins are numbered as they appear."""

    def __init__(self, deployment: Deployment) -> None:
        self._lock = Lock()
        self._redactor = Redactor(deployment.settings.redact.model_dump())
        self._secrets = deployment.secrets
        for secret in deployment.secrets:
            self._redactor.learn(secret)

    def text(self, text: str) -> str:
        with self._lock:
            text = self._redactor.text(text)
        return less_half_secrets(text, self._secrets)

    def trial(self, trial: TrialResult) -> TrialResult:
        return replace(trial, findings=self._findings(trial.findings))

    def result(self, result: JobResult) -> JobResult:
        cases = [replace(case, findings=self._findings(case.findings)) for case in result.cases]
        summary = result.summary
        if summary:
            versions = {key: self.text(value) for key, value in summary.versions.items()}
            summary = replace(summary, versions=versions)
        findings = self._findings(result.findings)
        return replace(result, findings=findings, cases=cases, summary=summary)

    def _findings(self, findings: list[Finding]) -> list[Finding]:
        with self._lock:
            # A new stand-in must not take the number of one that a trace put there.
            for finding in findings:
                self._redactor.reserve(finding.describe().encode(errors="replace"))
        return [
            replace(
                finding,
                message=self.text(finding.message),
                path=finding.path and self.text(finding.path),
                detail=finding.detail and self.text(finding.detail),
                remedy=finding.remedy and self.text(finding.remedy),
            )
            for finding in findings
        ]
