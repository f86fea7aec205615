"""The current schema. A change here needs a migration, and a new VERSION."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

from dejarun.store.columns import AnyText, Moment

VERSION = "0002"
VERSION_TABLE = "dejarun_version"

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

# Apart from `runs`, so that a history of statuses reads small rows only.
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
