"""The first schema."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_TIME = sa.DateTime(timezone=True)


def _required(**columns: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name, kind in columns.items()]


def _of_a_run() -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(["run_id"], ["runs.id"], ondelete="CASCADE")


def upgrade() -> None:
    op.create_table(
        "runs",
        sa.Column("id", _SERIAL, primary_key=True),
        *_required(job=sa.Text, kind=sa.Text, started=_TIME, state=sa.Text, ad_hoc=sa.Boolean),
        sa.Column("finished", _TIME),
        sa.Column("status", sa.Text),
        sqlite_autoincrement=True,
    )
    op.create_index("runs_by_job", "runs", ["job", "started", "id"])
    op.create_index("runs_by_state", "runs", ["state"])
    op.create_table(
        "results",
        *_required(run_id=_SERIAL, body=sa.Text),
        sa.PrimaryKeyConstraint("run_id"),
        _of_a_run(),
    )
    op.create_table(
        "trials",
        *_required(run_id=_SERIAL, case_name=sa.Text, number=sa.Integer, body=sa.Text),
        sa.PrimaryKeyConstraint("run_id", "case_name", "number"),
        _of_a_run(),
    )
    op.create_table(
        "notes",
        *_required(job=sa.Text, name=sa.Text, body=sa.Text),
        sa.PrimaryKeyConstraint("job", "name"),
    )
    op.create_table(
        "incidents",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("resolved", _TIME),
        *_required(job=sa.Text, state=sa.Text, since=_TIME, body=sa.Text),
    )
    op.create_index("incidents_by_state", "incidents", ["state", "job"])
    op.create_table(
        "messages",
        sa.Column("position", _SERIAL, primary_key=True),
        *_required(receiver=sa.Text, id=sa.Text, state=sa.Text, created=_TIME, body=sa.Text),
        sa.UniqueConstraint("receiver", "id", name="messages_once"),
        sqlite_autoincrement=True,
    )
    op.create_index("messages_by_state", "messages", ["state", "receiver", "position"])
    op.create_table(
        "silences",
        sa.Column("id", sa.Text, primary_key=True),
        *_required(until=_TIME, body=sa.Text),
    )
