"""What a person on call can do: acknowledge an incident, or silence a job for a while."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from dejarun.alerts.incidents import IncidentTracker, new_id
from dejarun.alerts.routing import covers, fits
from dejarun.alerts.wording import subject
from dejarun.config import Deployment
from dejarun.config.secrets import DeploymentRedactor
from dejarun.errors import ConfigError
from dejarun.store import Incident, Silence, Store
from dejarun.store.records import Activity

_SHORTEST_ID = 4


def acknowledge(
    store: Store, deployment: Deployment, target: str, now: datetime, by: str | None = None
) -> list[Incident]:
    """Whoever came first keeps it."""
    tracker, acked = IncidentTracker(deployment), []
    with store.alert_tables(write=True) as tables:
        chosen = named(target, tables.incidents("firing"))
        if not chosen:
            raise ConfigError(f'No open alert fits "{target}". See: dejarun alerts list')
        for one in chosen:
            if not one.acked:
                tables.save_incident(one := replace(one, acked=now, acked_by=by))
                activity = Activity("acknowledged", one.job, one.case, by, one.id)
                tracker.queue_activity(tables, activity, now, one)
            acked.append(one)
    return acked


def silence(
    store: Store,
    deployment: Deployment,
    target: str,
    now: datetime,
    length: timedelta,
    reason: str | None,
    by: str | None = None,
) -> Silence:
    job, case = scope(store, target)
    if not any(fits(name, job) for name in deployment.jobs):
        deployment.job(job)  # raises, and suggests a name
    reason = reason and DeploymentRedactor(deployment).text(reason)
    added = Silence(new_id(), job, case, now + length, reason, by)
    with store.alert_tables(write=True) as tables:
        tables.add_silence(added)
        activity = Activity("silenced", job, case, by, None, added.until, reason)
        IncidentTracker(deployment).queue_activity(tables, activity, now)
    return added


def fits_no_case(store: Store, silence: Silence) -> bool:
    """No error, since a case may be silenced before its first run."""
    if silence.case is None:
        return False
    runs = [
        run
        for job in store.jobs()
        if fits(job, silence.job)
        for run in store.history(job, limit=1, finished=True)
    ]
    names = [case.name for run in runs if run.result for case in run.result.cases]
    return bool(names) and not any(fits(name, silence.case) for name in names)


def end_silence(
    store: Store, deployment: Deployment, target: str, now: datetime, by: str | None = None
) -> list[Silence]:
    place = scope(store, target)
    with store.alert_tables(write=True) as tables:
        chosen = [one for one in tables.silences(now) if (one.job, one.case) == place]
        if not chosen:
            raise ConfigError(f'There is no silence on "{target}". See: dejarun alerts list')
        for one in chosen:
            tables.end_silence(one)
        IncidentTracker(deployment).queue_activity(tables, Activity("unsilenced", *place, by), now)
    return chosen


def scope(store: Store, target: str) -> tuple[str, str | None]:
    incidents = store.open_incidents()
    by_id = _by_id(target, incidents)
    if by_id and target not in store.jobs():
        return by_id[0].job, by_id[0].case
    job, _, case = target.partition("/")
    return job, case or None


def named(target: str, incidents: Sequence[Incident]) -> list[Incident]:
    job, _, case = target.partition("/")
    by_name = [incident for incident in incidents if covers(job, case or None, incident)]
    return by_name or _by_id(target, incidents)


def _by_id(prefix: str, incidents: Sequence[Incident]) -> list[Incident]:
    found = [one for one in incidents if len(prefix) >= _SHORTEST_ID and one.id.startswith(prefix)]
    if len(found) > 1:
        names = ", ".join(map(subject, found))
        raise ConfigError(f'"{prefix}" fits several alerts ({names}). Give more of the id.')
    return found
