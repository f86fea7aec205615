"""Which receiver hears of what, what is silenced, and what each receiver has yet to hear.

An incident remembers what every receiver was last sent. Comparing that with its state covers a
new failure, the end of a silence, a new receiver and a reminder alike. Nothing here has effects.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from datetime import datetime
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from dejarun.config import Receiver
from dejarun.config.specs.fields import AlertPolicy
from dejarun.receivers.base import BaseReceiver, Match
from dejarun.store.records import Alert, Incident, LastSent, Message, Reason, Silence


class Route(Struct, frozen=True):
    """One receiver, with the merged `match` rules of all its entries in the config."""

    name: str
    spec: BaseReceiver
    unset: tuple[str, ...]
    matches: tuple[Match, ...]
    report: bool
    activity: bool = False

    def wants(self, subject: Incident | Alert) -> bool:
        return any(_fits(match, subject) for match in self.matches)

    def follows(self, job: str) -> bool:
        """Whether this receiver could hear of a job. The job's name may be a glob."""
        patterns = [pattern for match in self.matches for pattern in match.job or ["*"]]
        return any(fits(job, pattern) or fits(pattern, job) for pattern in patterns)


def routes_to(receivers: Iterable[Receiver]) -> dict[str, Route]:
    """Build the route to each receiver, by name.

    Entries that differ only in what they ask for are one receiver, told each thing once.
    """
    routes: dict[str, Route] = {}
    for receiver in receivers:
        spec, name = receiver.spec, _name(receiver)
        route = routes.get(name) or Route(name, spec, receiver.unset, (), False)
        routes[name] = replace(
            route,
            matches=(*route.matches, spec.match),
            report=route.report or spec.report,
            activity=route.activity or spec.activity,
        )
    return routes


def _name(receiver: Receiver) -> str:
    """Name a receiver by its entry as written, so that no variable's value changes the name."""
    spec = receiver.spec
    if spec.name:
        return spec.name
    written = receiver.written or spec.model_dump(exclude_unset=True)
    target = {
        key: written[key]
        for key in written.keys() - {"match", "report", "activity", "secret", "timeout"}
    }
    # Leave out the password, which could be guessed from the hash.
    text = re.sub(r'(://[^/:@"]*):[^/"]*@', r"\1@", json.dumps(target, sort_keys=True, default=str))
    return f"{spec.type}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def fits(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _fits(match: Match, subject: Incident | Alert) -> bool:
    def allows(patterns: Sequence[str], *names: str) -> bool:
        return not patterns or any(fits(name, pattern) for name in names for pattern in patterns)

    return (
        allows(match.kind, subject.kind)
        and allows(match.job, subject.job)
        # A job that cannot run is not checking any case, so it concerns whoever follows one.
        and (subject.case is None or allows(match.case, subject.case))
        # A canary that could not be tried has no impact, so it is routed as "unknown".
        and allows(match.impact, subject.impact or ("unknown" if subject.kind == "canary" else ""))
        and allows(match.code, *(finding.code for finding in subject.findings))
    )


def covers(job: str, case: str | None, incident: Incident) -> bool:
    """Whether an incident fits the glob of a job and, if one is given, the glob of a case."""
    if not fits(incident.job, job):
        return False
    return case is None or (incident.case is not None and fits(incident.case, case))


def holds_back(silence: Silence, incident: Incident) -> bool:
    if silence.incident:
        return silence.incident == incident.id
    return covers(silence.job, silence.case, incident)


def silence_on(incident: Incident, silences: Iterable[Silence]) -> Silence | None:
    covering = [one for one in silences if holds_back(one, incident)]
    return max(covering, key=lambda silence: silence.until, default=None)


class Audience(Struct, frozen=True):
    """The receivers that may be notified, and what holds their messages back."""

    routes: Collection[Route]
    silences: Sequence[Silence] = ()
    behind: Collection[str] = ()  # receivers with a backlog, which get no reminders


def announce(
    incidents: Iterable[Incident], policy: AlertPolicy, audience: Audience, now: datetime
) -> tuple[list[Incident], list[Message]]:
    """Work out the messages that a job's open and just-resolved incidents call for."""
    current = {incident.id: incident for incident in incidents}
    messages: list[Message] = []
    for route in audience.routes:
        before = list(current.values())
        news = [
            alert_about(incident, reason, policy, now, incident.last_sent.get(route.name))
            for incident in before
            if (reason := _news(incident, route, policy, audience, now))
        ]
        for message in _messages(route, news, now):
            messages.append(message)
            for one in message.alerts:
                current[one.incident] = _after_sending(current[one.incident], message, one.reason)
        messages += resolutions(route, before, list(current.values()), policy, now)
    return list(current.values()), messages


def alert_about(
    incident: Incident,
    reason: Reason,
    policy: AlertPolicy,
    now: datetime,
    sent: LastSent | None = None,
) -> Alert:
    firing = reason in ("opened", "changed", "reminder")
    step = f"{incident.revision}" if firing else "resolved"
    if sent and reason == "reminder":
        step += f"-r{sent.reminders + 1}"
    elif sent and reason == "replaced":
        step = f"{sent.revision}-replaced"
    return Alert(
        id=f"{incident.id}-{step}",
        state="firing" if firing else "resolved",
        job=incident.job,
        case=incident.case,
        kind=incident.kind,
        since=incident.since,
        findings=incident.findings,
        incident=incident.id,
        reason=reason,
        status=incident.status,
        at=now,
        old_evidence=incident.old_evidence,
        runbook=policy.runbook,
        accept=next((one.accept for one in incident.findings if one.accept and firing), None),
        impact=incident.impact,
        impact_detail=incident.impact_detail,
        run=incident.run,
    )


def message_to(route: Route, alerts: list[Alert], now: datetime, thread: str = "") -> Message:
    message_id = alerts[0].id
    if len(alerts) > 1:
        ids = " ".join(sorted(alert.id for alert in alerts))
        message_id = hashlib.sha256(ids.encode()).hexdigest()[:24]
    return Message(message_id, route.name, route.spec.type, now, alerts, thread or message_id)


def _news(
    incident: Incident, route: Route, policy: AlertPolicy, audience: Audience, now: datetime
) -> Reason | None:
    if incident.state != "firing" or silence_on(incident, audience.silences):
        return None
    if not route.wants(incident):
        return None
    sent = incident.last_sent.get(route.name)
    if sent is None:
        return "opened"
    if sent.revision < incident.revision:
        return "changed"
    if incident.topic == "notice":  # it is sent again near its deadline
        return None
    if incident.acked or route.spec.keeps_state or route.name in audience.behind:
        return None
    return "reminder" if policy.remind and now - sent.at >= policy.remind else None


def _after_sending(incident: Incident, message: Message, reason: Reason) -> Incident:
    reminders = incident.last_sent[message.receiver].reminders + 1 if reason == "reminder" else 0
    sent = LastSent(incident.revision, message.thread, message.created, reminders)
    return replace(incident, last_sent={**incident.last_sent, message.receiver: sent})


def _messages(route: Route, alerts: Iterable[Alert], now: datetime) -> list[Message]:
    groups: dict[Hashable, list[Alert]] = defaultdict(list)
    for alert in alerts:
        groups[(alert.reason, _cause(alert)) if route.spec.groups else alert.id].append(alert)
    return [message_to(route, group, now) for group in groups.values()]


def _cause(alert: Alert) -> Hashable:
    if alert.state == "resolved":
        return alert.id if alert.case is None else alert.status == "pass"
    causes = frozenset(finding.cause or finding.code for finding in alert.findings)
    return alert.case is None, causes, alert.impact


def resolutions(
    route: Route, before: list[Incident], after: list[Incident], policy: AlertPolicy, now: datetime
) -> list[Message]:
    """Build the messages that close incidents, for all who were notified, even if silenced."""
    heard = [
        (incident, sent) for incident in before if (sent := incident.last_sent.get(route.name))
    ]
    if not route.spec.keeps_state:
        ended = [
            alert_about(one, one.resolution, policy, now) for one, _ in heard if one.resolution
        ]
        return _messages(route, ended, now)
    still_open = {
        incident.last_sent[route.name].thread
        for incident in after
        if incident.state == "firing" and route.name in incident.last_sent
    }
    closed: dict[str, list[Alert]] = defaultdict(list)
    for incident, sent in heard:
        if sent.thread not in still_open:
            reason = incident.resolution or "replaced"
            closed[sent.thread].append(alert_about(incident, reason, policy, now, sent))
    return [message_to(route, alerts, now, thread) for thread, alerts in closed.items()]
