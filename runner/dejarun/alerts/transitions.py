"""How one result moves a job's incidents. Pure."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from msgspec.structs import replace

from dejarun.alerts.wording import NO_AGENT
from dejarun.config.specs.fields import AlertPolicy
from dejarun.kinds import KINDS
from dejarun.results import DRIFT, CaseResult, Finding, Impact, JobResult, Status
from dejarun.store.records import Incident, Reason, Topic

_NO_VERDICT = "no_verdict"
_MOST_FINDINGS = 50
_LAST_CALL = timedelta(days=7)
_MOST_PAST_SYMPTOMS = 200

_Subject = tuple[Topic, str | None]


@dataclass(frozen=True)
class _Evidence:
    status: Status | None  # None when this run says nothing either way
    findings: list[Finding] = field(default_factory=list)
    old_evidence: list[str] = field(default_factory=list)
    impact: Impact | None = None
    impact_detail: str | None = None


_PASSED = _Evidence("pass")
_UNKNOWN = _Evidence(None)


def advance(
    incidents: Iterable[Incident],
    result: JobResult,
    policy: AlertPolicy,
    now: datetime,
    new_id: Callable[[], str],
    *,
    cut_short: bool = False,
    run: int | None = None,
) -> list[Incident]:
    """The job's pending and firing incidents, after this result.

    One that ends comes back resolved, or is left out if it never fired.
    """
    known: dict[_Subject, Incident] = {(one.topic, one.case): one for one in incidents}
    evidence = _evidence(result, cut_short) | _notices(result, policy.notices)
    whole = not cut_short and _lists_every_case(result)
    moved: list[Incident | None] = []
    for subject in {**evidence, **known}:
        seen, incident = evidence.get(subject), known.get(subject)
        if seen and seen.status and seen != _PASSED:
            topic, case = subject
            incident = incident or Incident(
                new_id(), result.job, result.kind, topic, case, "pending", "fail", now, []
            )
            # One run without a verdict may be chance, but under open drift it would go unseen.
            waits = topic == "verdict" and not any(each.is_drift for each in result.findings)
            after = max(policy.after, 2) if waits else policy.after
            after = 1 if topic == "notice" else after
            moved.append(_failed(replace(incident, run=run), seen, after, now))
        elif incident and seen == _PASSED:
            moved.append(_passed(replace(incident, run=run), policy.resolve_after, now))
        elif incident and seen is None and whole:
            moved.append(ended(incident, "removed", now))
        else:
            moved.append(incident)
    return [incident for incident in moved if incident]


def ended(incident: Incident, reason: Reason, now: datetime) -> Incident | None:
    if incident.state == "pending":
        return None
    return replace(incident, state="resolved", resolved=now, resolution=reason)


def _passed(incident: Incident, resolve_after: int, now: datetime) -> Incident | None:
    if incident.state == "firing" and incident.passes + 1 < resolve_after:
        return replace(incident, passes=incident.passes + 1)
    return ended(incident, "recovered", now)


def _failed(incident: Incident, seen: _Evidence, after: int, now: datetime) -> Incident:
    findings = _breaking(seen.findings) or seen.findings
    incident = replace(
        incident,
        status=seen.status,
        findings=findings[:_MOST_FINDINGS],
        old_evidence=seen.old_evidence,
        impact=seen.impact,
        impact_detail=seen.impact_detail,
        failures=incident.failures + 1,
        passes=0,
    )
    if incident.state == "pending" and incident.failures < after:
        return incident
    return _with_symptoms(incident, findings, now)


def ripened(incident: Incident, now: datetime) -> Incident:
    """Bring a firing notice's symptoms up to date.

    A notice is news again a week before its date, whether or not its job has run since.
    """
    is_notice = (incident.topic, incident.state) == ("notice", "firing")
    return _with_symptoms(incident, incident.findings, now) if is_notice else incident


def _with_symptoms(incident: Incident, findings: list[Finding], now: datetime) -> Incident:
    symptoms = {_symptom(finding) for finding in findings} or {incident.status}
    symptoms |= {f"{f.code} is near" for f in findings if f.date and f.date - now <= _LAST_CALL}
    if incident.impact in ("breaks", "changes"):
        symptoms.add(f"impact {incident.impact}")
    if symptoms <= set(incident.symptoms):
        return incident
    past = [symptom for symptom in incident.symptoms if symptom not in symptoms]
    return replace(
        incident,
        state="firing",
        opened=incident.opened or now,
        revision=incident.revision + 1,
        symptoms=[*past[-_MOST_PAST_SYMPTOMS:], *sorted(symptoms)],
        acked=None,
        acked_by=None,
    )


def _symptom(finding: Finding) -> str:
    """What makes a fault the same fault. Its message and its place in a list may vary."""
    path = re.sub(r"\[\d+\]", "[*]", finding.path or "")
    return f"{finding.code} {finding.cause or ''} {finding.source or ''}{path}"


def _breaking(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "breaking"]


def _job_faults(result: JobResult) -> list[Finding]:
    return [one for one in _breaking(result.findings) if one.code not in (*DRIFT, _NO_VERDICT)]


def _lists_every_case(result: JobResult) -> bool:
    if result.cases:
        return not _job_faults(result)
    return result.status == "inconclusive"  # it ran, and found itself empty


def _evidence(result: JobResult, cut_short: bool) -> dict[_Subject, _Evidence]:
    evidence: dict[_Subject, _Evidence] = {}
    if not cut_short:
        faulty = not (result.cases or result.is_idle) or _job_faults(result)
        own = [finding for finding in result.findings if finding.code not in DRIFT]
        evidence["job", None] = _Evidence(result.status, own) if faulty else _PASSED
    if not KINDS[result.kind].has_trials:
        evidence.update({("case", case.name): _of_case(case, cut_short) for case in result.cases})
    elif result.cases and not cut_short:
        evidence.update(_of_eval(result))
    return evidence


def _of_case(case: CaseResult, cut_short: bool) -> _Evidence:
    if cut_short and case.status in ("error", "inconclusive"):  # stopping may be the cause
        return _UNKNOWN
    if any(one.code == "nothing_observed" for one in case.findings):
        return _UNKNOWN  # a quiet agent is no failure, and no recovery
    if case.status == "pass":
        return _PASSED
    return _Evidence(case.status, case.findings, case.old_evidence, case.impact, case.impact_detail)


def _notices(result: JobResult, codes: list[str]) -> dict[_Subject, _Evidence]:
    """The evidence on notices. Only a pass shows that one has gone, as a failure may hide it."""

    def of(status: Status, findings: list[Finding]) -> _Evidence:
        if found := [one for one in findings if one.severity == "notice" and one.code in codes]:
            return _Evidence("pass", found)
        return _PASSED if status == "pass" else _UNKNOWN

    cases: dict[_Subject, _Evidence] = {
        ("notice", case.name): of(case.status, case.findings) for case in result.cases
    }
    return cases | {("notice", None): of(result.status, result.findings)}


def _of_eval(result: JobResult) -> dict[_Subject, _Evidence]:
    drift = [finding for finding in _breaking(result.findings) if finding.code in DRIFT]
    if result.summary and result.summary.direct:
        drift = [replace(f, detail=f"{NO_AGENT}\n{f.detail or ''}".strip()) for f in drift]
    no_verdict = [finding for finding in result.findings if finding.code == _NO_VERDICT]
    judged = any(case.status in ("pass", "fail") for case in result.cases)
    no_drift = _UNKNOWN if (no_verdict and not judged) or _job_faults(result) else _PASSED
    return {
        ("drift", None): _Evidence("fail", drift) if drift else no_drift,
        ("verdict", None): _Evidence("inconclusive", no_verdict) if no_verdict else _PASSED,
    }
