"""Incidents, the outbox, silences and acceptances, within one transaction."""

from datetime import UTC, datetime
from typing import Any, TypeVar

import sqlalchemy as sa
from msgspec.structs import replace

from dejarun.store.database import Database
from dejarun.store.records import (
    Acceptance,
    Incident,
    IncidentState,
    Message,
    MessageState,
    Silence,
)
from dejarun.store.tables import acceptances, from_json, incidents, messages, silences, to_json

T = TypeVar("T")

_LONG_AGO = datetime(2000, 1, 1, tzinfo=UTC)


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
        row = _row(incident, "job", "state", "since", "resolved")
        insert = self._database.insert(incidents).values(id=incident.id, **row)
        self._connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=row))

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
        row = _row(acceptance, "job", "at")
        insert = self._database.insert(acceptances).values(id=acceptance.id, **row)
        self._connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=row))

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

    def _load(self, query: sa.Select[Any], shape: type[T]) -> list[T]:
        return [from_json(body, shape) for body in self._connection.scalars(query).all()]


def _row(record: object, *columns: str) -> dict[str, Any]:
    return {"body": to_json(record), **{name: getattr(record, name) for name in columns}}


def _is(message: Message) -> sa.ColumnElement[bool]:
    return sa.and_(messages.c.receiver == message.receiver, messages.c.id == message.id)
