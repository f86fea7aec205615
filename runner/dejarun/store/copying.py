"""Copy a SQLite history into PostgreSQL, whole or not at all."""

import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import sqlalchemy as sa

from dejarun.errors import ConfigError
from dejarun.store.database import connect
from dejarun.store.tables import VERSION_TABLE, messages, metadata, runs

_BATCH = 1000


def copy_history(file: Path, url: str) -> dict[str, int]:
    """Copy a history, and return how many rows each table had. Raises ConfigError or StoreError."""
    _require_history(file)
    with ExitStack() as held:
        source = connect(file)
        held.callback(source.engine.dispose)
        target = connect(url)
        held.callback(target.engine.dispose)
        for database in (source, target):
            if not (daemon := database.acquire("daemon")):
                raise ConfigError(f"A dejarun daemon is running on {database.name}. Stop it first.")
            held.callback(daemon.release)
        # As a write, so that nothing is added to the file meanwhile.
        reading = held.enter_context(source.write())
        writing = held.enter_context(target.write())
        running = sa.select(runs.c.id, runs.c.job).where(runs.c.state == "running")
        for run_id, job in reading.execute(running).all():
            if source.is_held(f"run {run_id}"):
                raise ConfigError(f"{job} is running on {source.name}. Wait for it to end.")
        tables = metadata.tables.values()  # as defined: each after those that it refers to
        if any(writing.execute(table.select().limit(1)).first() for table in tables):
            raise ConfigError(
                f"The database {target.name} already holds a history, and two cannot be mixed. "
                'Nothing was copied. Set "database" to a new, empty one.'
            )
        counts = {table.name: _copy(table, reading, writing) for table in tables}
        for column in (runs.c.id, messages.c.position):
            _go_on_counting(column, reading, writing)
        return counts


def _require_history(file: Path) -> None:
    """Raise ConfigError unless the file is a history.

    Opening it as a store would make a missing file, or add tables to another program's.
    """
    remedy = "Name the dejarun.db of the old state folder."
    if not file.is_file():
        raise ConfigError(f"There is no history at {file}. {remedy}")
    try:
        with closing(sqlite3.connect(file, timeout=30)) as connection:
            connection.execute(f"SELECT 1 FROM {VERSION_TABLE}")
    except sqlite3.Error as error:
        raise ConfigError(f"{file} cannot be read as a history ({error}). {remedy}") from None


def _copy(table: sa.Table, reading: sa.Connection, writing: sa.Connection) -> int:
    count = 0
    for rows in reading.execute(table.select()).mappings().partitions(_BATCH):
        writing.execute(table.insert(), [dict(row) for row in rows])
        count += len(rows)
    return count


def _go_on_counting(column: sa.Column[int], reading: sa.Connection, writing: sa.Connection) -> None:
    """Continue after the last id given out, even to a pruned row, since links name runs by it."""
    last = sa.text("SELECT seq FROM sqlite_sequence WHERE name = :table")
    if number := reading.scalar(last, {"table": column.table.name}):
        sequence = sa.func.pg_get_serial_sequence(column.table.name, column.name)
        writing.execute(sa.select(sa.func.setval(sequence, sa.literal(number, sa.BigInteger))))
