"""Incidents: how a job's results open, change and resolve them, and the messages that follow."""

import logging
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from dejarun.alerts.routing import Audience, Route, announce, resolutions, routes_to
from dejarun.alerts.wording import NO_AGENT
from dejarun.common.results import DRIFT, KINDS, CaseResult, Finding, Impact, JobResult, Status
from dejarun.config import Deployment
from dejarun.config.specs.fields import AlertPolicy
from dejarun.store import Acceptance, Message, Store
from dejarun.store.history import AlertTables
from dejarun.store.records import Activity, Incident, Reason, Topic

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
    """Return the job's pending and firing incidents as this result leaves them.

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
            # A run with no verdict may be chance, so wait for another, unless drift is open.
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
    """Update a firing notice, so that it is sent again a week before its deadline."""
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
    """Identify a fault across runs, in which its message and its list index may vary."""
    path = re.sub(r"\[\d+\]", "[*]", finding.path or "")
    return f"{finding.code} {finding.cause or ''} {finding.source or ''}{path}"


def _breaking(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "breaking"]


def _job_faults(result: JobResult) -> list[Finding]:
    return [one for one in _breaking(result.findings) if one.code not in (*DRIFT, _NO_VERDICT)]


def _lists_every_case(result: JobResult) -> bool:
    if result.cases:
        return not _job_faults(result)
    return result.status == "inconclusive"  # it ran, but had nothing to check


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
    if case.saw_nothing:
        return _UNKNOWN  # a quiet agent is no failure, and no recovery
    if case.status == "pass":
        return _PASSED
    return _Evidence(case.status, case.findings, case.old_evidence, case.impact, case.impact_detail)


def _notices(result: JobResult, codes: list[str]) -> dict[_Subject, _Evidence]:
    """Collect the evidence on notices. Only a pass clears one, as a failure may hide it."""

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


log = logging.getLogger("dejarun.alerts.desk")  # the daemon logs this name as `event`

_Write = Callable[[], None]


def new_id() -> str:
    return secrets.token_hex(8)


class IncidentTracker:
    """Opens and resolves incidents, and queues the messages about them."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.routes = routes_to(deployment.receivers)

    def record(
        self,
        tables: AlertTables,
        result: JobResult,
        now: datetime,
        *,
        cut_short: bool = False,
        run: int | None = None,
    ) -> None:
        """Update a job's incidents, in the transaction that stores its result."""
        # First, so that a receiver whose entry was edited hears of a recovery in this result.
        for write in self._overdue(tables, now, remind=False):
            write()
        before = tables.incidents("pending", "firing", job=result.job)
        policy = self.policy(result.job)
        after = advance(before, result, policy, now, new_id, cut_short=cut_short, run=run)
        self._move(tables, result.job, before, after, now)

    def review(self, store: Store, now: datetime) -> None:
        """Queue the messages that time or a config edit has made due. If none is, only read."""
        with store.alert_tables() as tables:
            if not any(self._overdue(tables, now)):
                return
        with store.alert_tables(write=True) as tables:
            for write in self._overdue(tables, now):
                write()

    def queue_summary(self, store: Store, summary: str, now: datetime) -> None:
        message_id = f"report-{new_id()}"
        with store.alert_tables(write=True) as tables:
            for route in self.routes.values():
                if route.report:
                    tables.queue(
                        Message(message_id, route.name, route.spec.type, now, summary=summary)
                    )

    def queue_activity(
        self, tables: AlertTables, activity: Activity, now: datetime, about: Incident | None = None
    ) -> None:
        message_id = f"{activity.state}-{new_id()}"
        for route in self.routes.values():
            if route.activity and (route.wants(about) if about else route.follows(activity.job)):
                tables.queue(
                    Message(message_id, route.name, route.spec.type, now, activity=activity)
                )

    def accept(self, store: Store, acceptance: Acceptance) -> Acceptance:
        """Store an acceptance and close its alerts.

        An alert that shows more than was accepted stays open.
        """
        with store.alert_tables(write=True) as tables:
            before = tables.incidents("pending", "firing", job=acceptance.job)
            touched: list[Incident] = []
            after: list[Incident | None] = []
            for one in before:
                left = acceptance.leaves(one.findings)
                if one.case != acceptance.case or left == one.findings:
                    after.append(one)
                    continue
                touched.append(one)
                closed = ended(one, "accepted", acceptance.at)
                after.append(replace(one, findings=left) if left else closed)
            tables.save_acceptance(acceptance := replace(acceptance, incidents=touched))
            self._move(tables, acceptance.job, before, filter(None, after), acceptance.at)
        return acceptance

    def undo(self, store: Store, acceptance: Acceptance, now: datetime) -> None:
        """Store an acceptance as undone, and open its alerts again."""
        with store.alert_tables(write=True) as tables:
            tables.save_acceptance(acceptance)
            before = tables.incidents("pending", "firing", job=acceptance.job)
            after = {(one.topic, one.case): one for one in before}
            for was in acceptance.incidents:
                if was.topic == "drift":  # its other drops may have ended since
                    others = acceptance.leaves(was.findings)
                    was = replace(was, findings=[f for f in was.findings if f not in others])
                if (one := after.get((was.topic, was.case))) is None:
                    # Receivers were told that the old one is over, so this is a new alert.
                    one = replace(was, id=new_id(), last_sent={}, acked=None, acked_by=None)
                elif was.topic == "drift":
                    one = replace(one, findings=was.findings + one.findings, passes=0)
                    one = _with_symptoms(one, one.findings, now) if was.state == "firing" else one
                elif one.run == was.run:
                    back = [each for each in was.findings if each not in one.findings]
                    one = replace(one, findings=back + one.findings)
                after[was.topic, was.case] = one
            self._move(tables, acceptance.job, before, after.values(), now)

    def _move(
        self,
        tables: AlertTables,
        job: str,
        before: list[Incident],
        after: Iterable[Incident],
        now: datetime,
    ) -> None:
        told = announce(after, self.policy(job), self._audience(tables, now), now)
        for write in _writes(tables, before, *told):
            write()

    def policy(self, job: str) -> AlertPolicy:
        jobs = self.deployment.jobs
        return jobs[job].spec.alert if job in jobs else AlertPolicy()

    def _audience(self, tables: AlertTables, now: datetime, remind: bool = True) -> Audience:
        behind = tables.receivers_with("waiting") if remind else self.routes.keys()
        return Audience(self.routes.values(), tables.silences(now), behind)

    def _overdue(self, tables: AlertTables, now: datetime, remind: bool = True) -> Iterator[_Write]:
        """Yield the writes that time or an edit has made due. Run each before taking the next."""
        yield from self._readdressed(tables)
        by_job: dict[str, list[Incident]] = defaultdict(list)
        for incident in tables.incidents("pending", "firing"):
            by_job[incident.job].append(incident)
        audience = self._audience(tables, now, remind)
        for job, before in by_job.items():
            if job in self.deployment.jobs:
                after = [ripened(one, now) for one in before]
            elif self._was_just_added(job):
                continue
            else:
                after = [gone for one in before if (gone := ended(one, "removed", now))]
            yield from _writes(tables, before, *announce(after, self.policy(job), audience, now))

    def _was_just_added(self, job: str) -> bool:
        """Whether a job that this process does not know has a file.

        Another process may have read the configuration later than this one did.
        """
        settings = self.deployment.settings
        return any(
            (folder / f"{job}{suffix}").exists()
            for folder in (settings.suites, settings.canaries)
            for suffix in (".yaml", ".yml")
        )

    def _readdressed(self, tables: AlertTables) -> Iterator[_Write]:
        """Yield the writes that set aside a removed receiver's messages, or bring them back."""
        for name in sorted(tables.receivers_with("orphaned") & self.routes.keys()):
            yield partial(self._bring_back, tables, self.routes[name])
        if gone := sorted(tables.receivers_with("waiting") - self.routes.keys()):
            unused = [one for one in self.routes.values() if not tables.has_messages(one.name)]
            for name in gone:
                yield partial(_hand_over, tables, name, unused)

    def _bring_back(self, tables: AlertTables, route: Route) -> None:
        """Queue a returning receiver's messages again, then the resolutions that it missed."""
        kept = tables.messages("orphaned", receiver=route.name)
        for message in kept:
            tables.update_message(replace(message, state="waiting"))
        told = {(one.incident, one.reason) for message in kept for one in message.alerts}
        firing = tables.incidents("firing")
        for one in tables.incidents("resolved", resolved_since=kept[0].created):
            if one.resolved and (one.id, one.resolution) not in told:
                for message in resolutions(
                    route, [one], firing, self.policy(one.job), one.resolved
                ):
                    tables.queue(message)


def _hand_over(tables: AlertTables, name: str, unused: list[Route]) -> None:
    """Give a removed receiver's messages to its successor, or set them aside.

    A new receiver of the same type is taken for the old one, with its address corrected.
    """
    inherited: dict[str, set[str]] = defaultdict(set)  # the successors, by thread
    for message in tables.messages("waiting", receiver=name):
        heirs = [
            route
            for route in unused
            if route.spec.type == message.receiver_type
            and (
                any(map(route.wants, message.alerts))
                if message.alerts
                else _asks_for(message, route)
            )
        ]
        for heir in heirs:
            tables.queue(replace(message, receiver=heir.name, attempts=0, refusals=0, due=None))
            inherited[message.thread].add(heir.name)
        if heirs:
            tables.forget_message(message)
        else:
            error = "its receiver is no longer in the configuration"
            tables.update_message(replace(message, state="orphaned", error=error))
            log.warning("Message %s to %s is set aside: %s.", message.id, name, error)
    for one in tables.incidents("firing"):  # or a successor would get these twice
        if sent := one.last_sent.get(name):
            told = one.last_sent | dict.fromkeys(inherited[sent.thread], sent)
            tables.save_incident(replace(one, last_sent=told))


def _asks_for(message: Message, route: Route) -> bool:
    return route.activity if message.activity else route.report


def _writes(
    tables: AlertTables, before: list[Incident], after: list[Incident], messages: list[Message]
) -> Iterator[_Write]:
    stored = {incident.id: incident for incident in before}
    for incident in after:
        if stored.pop(incident.id, None) != incident:
            yield partial(tables.save_incident, incident)
    for incident in stored.values():
        yield partial(tables.forget_incident, incident)
    for message in messages:
        yield partial(tables.queue, message)
