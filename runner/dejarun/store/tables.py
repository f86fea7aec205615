"""The current schema. A change here needs a migration, and a new VERSION."""

import json
import re
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

T = TypeVar("T")

# PostgreSQL refuses NUL, and no driver takes a lone surrogate (as in an undecodable file name).
_UNSTORABLE = re.compile("[\x00\x1b\ud800-\udfff]")
_ESCAPED = re.compile("\x1b([0-9a-f]{4})")


class AnyText(TypeDecorator[str]):
    """Text that may hold any code point."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and _UNSTORABLE.sub(lambda found: f"\x1b{ord(found[0]):04x}", value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        if not value or "\x1b" not in value:
            return value
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)


class Moment(TypeDecorator[datetime]):
    """A time, read back in UTC."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


def to_json(value: Any) -> str:
    """Encode a value as ASCII-only JSON, so that a plain text column holds any string."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


def from_json(text: str, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError:  # msgspec is faster, but refuses NaN and lone surrogates
        return msgspec.convert(json.loads(text), shape)


VERSION = "0002"
VERSION_TABLE = "dejarun_version"

# Alembic's own table, which is no part of a history.
versions = Table(VERSION_TABLE, MetaData(), Column("version_num", String(32), primary_key=True))

metadata = MetaData()
_Serial = BigInteger().with_variant(Integer, "sqlite")

runs = Table(
    "runs",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("job", AnyText, nullable=False),
    Column("kind", Text, nullable=False),
    Column("started", Moment, nullable=False),
    Column("finished", Moment),
    Column("state", Text, nullable=False),
    Column("ad_hoc", Boolean, nullable=False),
    Column("status", Text),
    Index("runs_by_job", "job", "started", "id"),
    Index("runs_by_state", "state"),
    sqlite_autoincrement=True,
)

# Kept apart from `runs`, so that listing statuses reads only small rows.
results = Table(
    "results",
    metadata,
    Column("run_id", _Serial, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("body", Text, nullable=False),
)

trials = Table(
    "trials",
    metadata,
    Column("run_id", _Serial, ForeignKey("runs.id", ondelete="CASCADE"), primary_key=True),
    Column("case_name", AnyText, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("body", Text, nullable=False),
)

notes = Table(
    "notes",
    metadata,
    Column("job", AnyText, primary_key=True),
    Column("name", AnyText, primary_key=True),
    Column("body", Text, nullable=False),
)

incidents = Table(
    "incidents",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job", AnyText, nullable=False),
    Column("state", Text, nullable=False),
    Column("since", Moment, nullable=False),
    Column("resolved", Moment),
    Column("body", Text, nullable=False),
    Index("incidents_by_state", "state", "job"),
)

messages = Table(
    "messages",
    metadata,
    Column("position", _Serial, primary_key=True),
    Column("receiver", AnyText, nullable=False),
    Column("id", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("created", Moment, nullable=False),
    Column("body", Text, nullable=False),
    UniqueConstraint("receiver", "id", name="messages_once"),
    Index("messages_by_state", "state", "receiver", "position"),
    sqlite_autoincrement=True,
)

silences = Table(
    "silences",
    metadata,
    Column("id", Text, primary_key=True),
    Column("until", Moment, nullable=False),
    Column("body", Text, nullable=False),
)

acceptances = Table(
    "acceptances",
    metadata,
    Column("id", Text, primary_key=True),
    Column("job", AnyText, nullable=False),
    Column("at", Moment, nullable=False),
    Column("body", Text, nullable=False),
)
