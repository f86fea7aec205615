"""The store of runs, trials, notes and alerts.

Threads may share one, and any number may be open on one database.
"""

import json
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar

import sqlalchemy as sa
from msgspec.structs import replace

from dejarun.common.results import JobResult, Kind, TrialResult
from dejarun.store.database import Database, Held, connect
from dejarun.store.quotes import Revise, revise_json
from dejarun.store.records import (
    EVAL_NOTE,
    Acceptance,
    Incident,
    IncidentState,
    Message,
    MessageState,
    Silence,
    StoredRun,
)
from dejarun.store.tables import (
    acceptances,
    from_json,
    incidents,
    messages,
    notes,
    results,
    runs,
    silences,
    to_json,
    trials,
)

T = TypeVar("T")
Scrub = Callable[[TrialResult], TrialResult]

_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)
_PRUNE_BATCH = 500  # runs to a transaction, so that other writers get their turn
_WITH_RESULTS = sa.select(runs, results.c.body).select_from(runs.outerjoin(results))
_WITHOUT_RESULTS = sa.select(runs, sa.null())


class AlertTables:
    """The tables behind alerts, as one transaction sees them."""

    def __init__(self, database: Database, connection: sa.Connection) -> None:
        self._database = database
        self._connection = connection

    def incidents(
        self, *states: IncidentState, job: str | None = None, resolved_since: datetime | None = None
    ) -> list[Incident]:
        """The incidents in these states, oldest first."""
        query = sa.select(incidents.c.body).where(incidents.c.state.in_(states))
        if job is not None:
            query = query.where(incidents.c.job == job)
        if resolved_since is not None:
            query = query.where(incidents.c.resolved >= resolved_since)
        found = self._load(query, Incident)
        return sorted(found, key=lambda one: (one.since, one.job, one.case or "", one.id))

    def save_incident(self, incident: Incident) -> None:
        self._save(incidents, _row(incident, "id", "job", "state", "since", "resolved"))

    def forget_incident(self, incident: Incident) -> None:
        self._connection.execute(incidents.delete().where(incidents.c.id == incident.id))

    def messages(
        self, *states: MessageState, receiver: str | None = None, limit: int | None = None
    ) -> list[Message]:
        """The messages in these states, in the order of delivery."""
        query = sa.select(messages.c.body).where(messages.c.state.in_(states))
        if receiver is not None:
            query = query.where(messages.c.receiver == receiver)
        return self._load(query.order_by(messages.c.position).limit(limit), Message)

    def receivers_with(self, state: MessageState) -> set[str]:
        query = sa.select(messages.c.receiver).where(messages.c.state == state).distinct()
        return set(self._connection.scalars(query))

    def has_messages(self, receiver: str) -> bool:
        query = sa.select(messages.c.id).where(messages.c.receiver == receiver).limit(1)
        return self._connection.scalar(query) is not None

    def queue(self, message: Message) -> None:
        """Queue a message, unless its receiver already has one with that id."""
        row = _row(message, "receiver", "id", "state", "created")
        self._connection.execute(self._database.insert(messages).on_conflict_do_nothing(), row)

    def update_message(self, message: Message) -> None:
        self._connection.execute(messages.update().where(_is(message)), _row(message, "state"))

    def forget_message(self, message: Message) -> None:
        self._connection.execute(messages.delete().where(_is(message)))

    def silences(self, now: datetime | None) -> list[Silence]:
        """The silences that last past `now`. With None, the ended ones too."""
        query = sa.select(silences.c.body).where(silences.c.until > now if now else sa.true())
        return self._load(query.order_by(silences.c.until, silences.c.id), Silence)

    def add_silence(self, silence: Silence) -> None:
        self._connection.execute(silences.insert(), _row(silence, "id", "until"))

    def end_silence(self, silence: Silence) -> None:
        """End a silence by dating it to the far past, so that ending it again is not an error."""
        ended = _row(replace(silence, until=_LONG_AGO), "until")
        self._connection.execute(silences.update().where(silences.c.id == silence.id), ended)

    def acceptances(self, job: str | None = None) -> list[Acceptance]:
        """The accepted changes, undone ones included, oldest first."""
        query = sa.select(acceptances.c.body)
        found = self._load(query.where(acceptances.c.job == job) if job else query, Acceptance)
        return sorted(found, key=lambda one: (one.run, one.at))

    def save_acceptance(self, acceptance: Acceptance) -> None:
        self._save(acceptances, _row(acceptance, "id", "job", "at"))

    def rewind(self, now: datetime) -> None:
        for message in self.messages("waiting"):
            self.update_message(replace(message, due=None))
        for one in self.incidents("pending", "firing"):
            told = {to: replace(sent, at=min(sent.at, now)) for to, sent in one.last_sent.items()}
            self.save_incident(replace(one, since=min(one.since, now), last_sent=told))

    def prune(self, before: datetime) -> None:
        for delete in (
            incidents.delete().where(
                incidents.c.state == "resolved", incidents.c.resolved < before
            ),
            messages.delete().where(messages.c.state == "delivered", messages.c.created < before),
            silences.delete().where(silences.c.until < before),
            acceptances.delete().where(acceptances.c.at < before),
        ):
            self._connection.execute(delete)

    def _save(self, table: sa.Table, row: dict[str, Any]) -> None:
        insert = self._database.insert(table).values(row)
        self._connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=row))

    def _load(self, query: sa.Select[Any], shape: type[T]) -> list[T]:
        return [from_json(body, shape) for body in self._connection.scalars(query).all()]


def _row(record: object, *columns: str) -> dict[str, Any]:
    return {"body": to_json(record), **{name: getattr(record, name) for name in columns}}


def _is(message: Message) -> sa.ColumnElement[bool]:
    return sa.and_(messages.c.receiver == message.receiver, messages.c.id == message.id)


def open_store(location: str | Path, *, timeout: float = 30) -> "Store":
    """Open a SQLite file or a database URL, creating or migrating it. Raises StoreError.

    `timeout` is how many seconds a write waits for another program's.
    """
    return Store(connect(location, timeout))


class Store:
    """A deployment's history."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.shared = database.shared  # whether other hosts can open it
        self._running: dict[int, Held] = {}
        self._scrubs: dict[int, Scrub] = {}
        self._add_trial = database.insert(trials).on_conflict_do_nothing()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for run_id in list(self._running):
            self.abandon_run(run_id)
        self._database.engine.dispose()

    @contextmanager
    def lock(self, name: str) -> Iterator[bool]:
        """Hold a named lock for a block, and yield whether it was free."""
        held = self.hold(name)
        try:
            yield held is not None
        finally:
            if held:
                held.release()

    def job_lock(self, job: str) -> AbstractContextManager[bool]:
        """The lock that is held while a job runs, or while what it remembers is edited."""
        return self.lock(f"job {job}")

    def hold(self, name: str) -> Held | None:
        """Take a named lock for the caller to release, or return None if it is held already."""
        return self._database.acquire(name)

    def start_run(
        self,
        job: str,
        kind: Kind,
        started: datetime,
        *,
        ad_hoc: bool = False,
        scrub: Scrub | None = None,
    ) -> int:
        """Store the start of a run, and return its id.

        Each of the run's trials passes through `scrub` before it is stored.
        """
        row = {"job": job, "kind": kind, "started": started, "state": "running", "ad_hoc": ad_hoc}
        run_id = 0
        try:
            with self._database.write() as connection:
                self._record_interruptions(connection)
                inserted = connection.execute(runs.insert().returning(runs.c.id), row)
                run_id = int(inserted.scalar_one())
                # Held while the run lives, so that any reader can tell when it has died.
                if held := self.hold(f"run {run_id}"):
                    self._running[run_id] = held
        except BaseException:
            self.abandon_run(run_id)
            raise
        if scrub:
            self._scrubs[run_id] = scrub
        return run_id

    def finish_run(
        self,
        run_id: int,
        result: JobResult,
        finished: datetime,
        *,
        interrupted: bool = False,
        alerts: Callable[[AlertTables], None] | None = None,
    ) -> None:
        """Store a run's result and whatever `alerts` writes, in one transaction."""
        state = "interrupted" if interrupted else "finished"
        row = {"finished": finished, "state": state, "status": result.status}
        with self._database.write() as connection:
            connection.execute(runs.update().where(runs.c.id == run_id), row)
            connection.execute(results.insert(), {"run_id": run_id, "body": to_json(result)})
            if alerts:
                alerts(AlertTables(self._database, connection))
        self.abandon_run(run_id)

    def run_lasts(self, run_id: int) -> bool:
        """Whether the run still holds its lock.

        Once its connection is lost, other processes take the run for dead.
        """
        return (held := self._running.get(run_id)) is None or held.lasts()

    def abandon_run(self, run_id: int) -> None:
        """Release a run's lock. Unless it has finished, it shows as interrupted from now on."""
        self._scrubs.pop(run_id, None)
        if held := self._running.pop(run_id, None):
            held.release()

    def discard_run(self, run_id: int) -> None:
        with self._database.write() as connection:
            connection.execute(runs.delete().where(runs.c.id == run_id))
        self.abandon_run(run_id)

    def add_trials(self, run_id: int, *results: TrialResult) -> None:
        """Store trials. The first result for a case and number counts, and a repeat is ignored."""
        scrub = self._scrubs.get(run_id)
        rows = [
            {"run_id": run_id, "case_name": each.case, "number": each.number, "body": to_json(each)}
            for each in (map(scrub, results) if scrub else results)
        ]
        with self._database.write(minor=True) as connection:
            connection.execute(self._add_trial, rows)

    def trials(self, run_id: int) -> list[TrialResult]:
        """The trials of a run, sorted by case and then by number."""
        query = sa.select(trials.c.body).where(trials.c.run_id == run_id)
        with self._database.read() as connection:
            found = [from_json(body, TrialResult) for body in connection.scalars(query).all()]
        return sorted(found, key=lambda trial: (trial.case, trial.number))

    def run(self, run_id: int) -> StoredRun | None:
        if not 0 < run_id < 2**63:
            return None
        return next(iter(self._runs(_WITH_RESULTS.where(runs.c.id == run_id))), None)

    def history(
        self,
        job: str,
        *,
        limit: int | None = None,
        since: datetime | None = None,
        before: datetime | None = None,
        ad_hoc: bool = False,
        finished: bool = False,
        light: bool = False,
    ) -> list[StoredRun]:
        """List the runs that started in [since, before), newest first.

        `ad_hoc` includes runs of part of the job, `finished` leaves out running and interrupted
        ones, and `light` gives each one's status without reading its result.
        """
        query = (_WITHOUT_RESULTS if light else _WITH_RESULTS).where(runs.c.job == job)
        if since is not None:
            query = query.where(runs.c.started >= since)
        if before is not None:
            query = query.where(runs.c.started < before)
        if not ad_hoc:
            query = query.where(~runs.c.ad_hoc)
        if finished:
            query = query.where(runs.c.state.not_in(["running", "interrupted"]))
        return self._runs(query.order_by(runs.c.started.desc(), runs.c.id.desc()).limit(limit))

    def jobs(self) -> list[str]:
        """Every job that has a run."""
        names: list[str] = []
        first = sa.select(sa.func.min(runs.c.job))
        with self._database.read() as connection:
            # One index seek per job, where DISTINCT would read every run.
            name = connection.scalar(first)
            while name is not None:
                names.append(name)
                name = connection.scalar(first.where(runs.c.job > name))
        return sorted(names)

    def latest(self, *, finished: bool = False, light: bool = False) -> dict[str, StoredRun]:
        """Each job's newest run that is not ad hoc."""
        return {
            job: run
            for job in self.jobs()
            for run in self.history(job, limit=1, finished=finished, light=light)
        }

    def note(self, job: str, key: str, default: Any = None) -> Any:
        query = sa.select(notes.c.body).where(notes.c.job == job, notes.c.name == key)
        with self._database.read() as connection:
            body = connection.scalar(query)
            return default if body is None else from_json(body, object)

    def notes(self, key: str) -> dict[str, Any]:
        """Each job's note of this name, by job."""
        query = sa.select(notes.c.job, notes.c.body).where(notes.c.name == key)
        with self._database.read() as connection:
            return {job: from_json(body, object) for job, body in connection.execute(query)}

    def set_note(self, job: str, key: str, value: Any) -> None:
        """Keep a JSON value between runs. None forgets it."""
        with self._database.write() as connection:
            connection.execute(notes.delete().where(notes.c.job == job, notes.c.name == key))
            if value is not None:
                row = {"job": job, "name": key, "body": to_json(value)}
                connection.execute(notes.insert(), row)

    @contextmanager
    def alert_tables(self, *, write: bool = False) -> Iterator[AlertTables]:
        with self._database.write() if write else self._database.read() as connection:
            yield AlertTables(self._database, connection)

    def open_incidents(self, job: str | None = None) -> list[Incident]:
        with self.alert_tables() as tables:
            return tables.incidents("firing", job=job)

    def resolved_incidents(self, since: datetime | None = None) -> list[Incident]:
        with self.alert_tables() as tables:
            return tables.incidents("resolved", resolved_since=since)

    def waiting_messages(self, receiver: str | None = None) -> list[Message]:
        with self.alert_tables() as tables:
            return tables.messages("waiting", receiver=receiver)

    def undeliverable_messages(self) -> list[Message]:
        """The messages that a receiver rejected, or whose receiver is no longer configured."""
        with self.alert_tables() as tables:
            return tables.messages("rejected", "orphaned")

    def silences(self, now: datetime) -> list[Silence]:
        with self.alert_tables() as tables:
            return tables.silences(now)

    def acceptances(self, job: str | None = None) -> list[Acceptance]:
        with self.alert_tables() as tables:
            return tables.acceptances(job)

    def rewind(self, now: datetime) -> None:
        """Move future dates back to now, after the clock was set back.

        Otherwise a run dated ahead would stay the latest, and a message would have to wait.
        """
        with self._database.write() as connection:
            for column in (runs.c.started, runs.c.finished):
                connection.execute(runs.update().where(column > now), {column.name: now})
            AlertTables(self._database, connection).rewind(now)

    def prune(self, before: datetime, *, keep: Mapping[str, int] | None = None) -> int:
        """Delete old runs, resolved incidents and delivered messages. Return the number of runs.

        Each job's last finished run stays however old it is, or as many as `keep` gives it.
        """
        with self._database.write() as connection:
            self._record_interruptions(connection)
            AlertTables(self._database, connection).prune(before)
        deleted = 0
        for job in self.jobs():
            limit = (keep or {}).get(job, 1)
            kept = [run.id for run in self.history(job, limit=limit, finished=True, light=True)]
            old = sa.select(runs.c.id).where(
                runs.c.job == job,
                runs.c.started < before,
                runs.c.state != "running",
                runs.c.id.not_in(kept),
            )
            count = _PRUNE_BATCH
            while count == _PRUNE_BATCH:
                with self._database.write(minor=True) as connection:
                    delete = runs.delete().where(runs.c.id.in_(old.limit(_PRUNE_BATCH)))
                    count = connection.execute(delete).rowcount
                deleted += count
        return deleted

    def revise_quotes(
        self, revised: Revise, renamed: Revise = str, *, dry_run: bool = False
    ) -> int:
        """Change each stored text that may quote a trace, and count the rows that change."""
        changed = []
        for table in (results, trials, incidents, messages, acceptances, notes):
            bodies = sa.select(table.c.body, *table.primary_key)
            if table is notes:  # the others hold no quote, or are redacted in their own way
                bodies = bodies.where(notes.c.name == EVAL_NOTE)
            with self._database.read() as connection:
                rows = connection.execute(bodies.execution_options(yield_per=_PRUNE_BATCH))
                for body, *key in rows:
                    if revise_json(body, revised, renamed) != body:
                        changed.append((table, [*map(operator.eq, table.primary_key, key)]))
        if changed and not dry_run:
            with self._database.write() as connection:
                for table, same in changed:  # a daemon may have written the row since
                    if body := connection.scalar(sa.select(table.c.body).where(*same)):
                        new = revise_json(body, revised, renamed)
                        name = {"case_name": json.loads(new)["case"]} if table is trials else {}
                        connection.execute(table.update().where(*same).values(body=new, **name))
        return len(changed)

    def erase_old_rows(self) -> None:
        """Overwrite what changed rows once held, even while others have the database open."""
        self._database.erase_old_rows()

    def _runs(self, query: sa.Select[Any]) -> list[StoredRun]:
        with self._database.read() as connection:
            found = [_stored_run(*row) for row in connection.execute(query).all()]
            return [
                replace(run, state="interrupted")
                if run.state == "running" and self._has_died(connection, run.id)
                else run
                for run in found
            ]

    def _has_died(self, connection: sa.Connection, run_id: int) -> bool:
        if run_id in self._running or self._database.is_held(f"run {run_id}"):
            return False
        # Read again: it may have finished, and let go of its lock, since it was first read.
        return connection.scalar(sa.select(runs.c.finished).where(runs.c.id == run_id)) is None

    def _record_interruptions(self, connection: sa.Connection) -> None:
        running = connection.scalars(sa.select(runs.c.id).where(runs.c.state == "running")).all()
        for run_id in running:
            if run_id not in self._running and (held := self.hold(f"run {run_id}")):
                held.release()
                update = runs.update().where(runs.c.id == run_id)
                connection.execute(update, {"state": "interrupted"})


def _stored_run(*row: Any) -> StoredRun:
    run_id, job, kind, started, finished, state, ad_hoc, status, body = row
    result = None if body is None else from_json(body, JobResult)
    return StoredRun(run_id, job, kind, started, finished, state, ad_hoc, status, result)
