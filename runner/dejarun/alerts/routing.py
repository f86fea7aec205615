"""Which receiver hears of what, and what is silenced."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from dejarun.config import Receiver
from dejarun.receivers.base import BaseReceiver, Match
from dejarun.store import Alert, Incident, Silence


@dataclass(frozen=True)
class Route:
    """One receiver, and all that its entries ask for."""

    name: str
    spec: BaseReceiver
    unset: tuple[str, ...]
    matches: tuple[Match, ...]
    report: bool
    activity: bool = False

    def wants(self, subject: Incident | Alert) -> bool:
        return any(_fits(match, subject) for match in self.matches)

    def follows(self, job: str) -> bool:
        """Whether it could hear of that job, which may be a glob."""
        patterns = [pattern for match in self.matches for pattern in match.job or ["*"]]
        return any(fits(job, pattern) or fits(pattern, job) for pattern in patterns)


def routes_to(receivers: Iterable[Receiver]) -> dict[str, Route]:
    """The route to each receiver, by name.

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
    """A receiver's name. It rests on the entry as written, so a variable's value cannot move it."""
    spec = receiver.spec
    if spec.name:
        return spec.name
    written = receiver.written or spec.model_dump(exclude_unset=True)
    target = {
        key: written[key]
        for key in written.keys() - {"match", "report", "activity", "secret", "timeout"}
    }
    # A password is short enough to be guessed from its hash.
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
        # A canary that could not be tried has no impact, and must not fall between the routes.
        and allows(match.impact, subject.impact or ("unknown" if subject.kind == "canary" else ""))
        and allows(match.code, *(finding.code for finding in subject.findings))
    )


def covers(job: str, case: str | None, incident: Incident) -> bool:
    """Whether a job's glob and, if given, a case's take in this incident."""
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
