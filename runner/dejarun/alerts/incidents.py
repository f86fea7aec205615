"""Incidents and the outbox, kept in step with results, time and the configuration."""

import logging
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial

from msgspec.structs import replace

from dejarun.alerts.announcing import Audience, announce
from dejarun.alerts.routing import Route, routes_to
from dejarun.alerts.transitions import advance, ended, ripened
from dejarun.config import Deployment
from dejarun.config.specs.fields import AlertPolicy
from dejarun.results import JobResult
from dejarun.store import Acceptance, Incident, Message, Store
from dejarun.store.alert_tables import AlertTables
from dejarun.store.records import Activity

log = logging.getLogger("dejarun.alerts.desk")  # an `event` in the daemon's logs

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
        """Move a job's incidents by its result, within the transaction that stores that result."""
        # First, so that a receiver whose entry was edited hears of a recovery in this result.
        for write in self._overdue(tables, now, remind=False):
            write()
        before = tables.incidents("pending", "firing", job=result.job)
        policy = self.policy(result.job)
        after = advance(before, result, policy, now, new_id, cut_short=cut_short, run=run)
        self._move(tables, result.job, before, after, now)

    def review(self, store: Store, now: datetime) -> None:
        """Queue what time or an edit has made due. With nothing due it only reads."""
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
                if (one := after.get((was.topic, was.case))) is None:
                    # Receivers were told that the old one is over, so this is a new alert.
                    one = replace(was, id=new_id(), last_sent={}, acked=None, acked_by=None)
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
        """The writes that set messages aside when their receiver is removed, or bring them back."""
        for name in sorted(tables.receivers_with("orphaned") & self.routes.keys()):
            for message in tables.messages("orphaned", receiver=name):
                yield partial(tables.update_message, replace(message, state="waiting"))
        if gone := sorted(tables.receivers_with("waiting") - self.routes.keys()):
            unused = [one for one in self.routes.values() if not tables.has_messages(one.name)]
            for name in gone:
                yield partial(_hand_over, tables, name, unused)


def _hand_over(tables: AlertTables, name: str, unused: list[Route]) -> None:
    """Give a removed receiver's messages to its successor, or set them aside.

    A new receiver of the same type is taken for the old one, with its address corrected.
    """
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
        if heirs:
            tables.forget_message(message)
        else:
            error = "its receiver is no longer in the configuration"
            tables.update_message(replace(message, state="orphaned", error=error))
            log.warning("Message %s to %s is set aside: %s.", message.id, name, error)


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
