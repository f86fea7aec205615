"""Connections, transactions and locks, and the copy of a SQLite history into PostgreSQL.

All that differs between those two databases is here.
"""

import hashlib
import os
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from json import JSONDecodeError
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from dejarun.common.files import is_locked, locked
from dejarun.errors import ConfigError, StoreError
from dejarun.store.tables import VERSION, VERSION_TABLE, messages, metadata, runs, versions

if TYPE_CHECKING:
    from sqlalchemy.dialects import postgresql

_DAMAGED = (
    "is damaged, or is not dejarun's. Restore it from a backup, or move it away to start anew"
)
_LOCKED = "is locked by another program. End that program's transaction, then try again"
_FULL = "cannot be written: the disk is full. Free some space, then try again"
_DENIED = "cannot be opened for writing. Check its owner and mode, and its folder's"
_PROBLEMS = {
    "SQLITE_CORRUPT": _DAMAGED,
    "SQLITE_NOTADB": _DAMAGED,
    "SQLITE_BUSY": _LOCKED,
    "SQLITE_LOCKED": _LOCKED,
    "SQLITE_FULL": _FULL,
    "SQLITE_IOERR": "cannot be written or read. Check whether the disk is full or failing",
    "SQLITE_READONLY": _DENIED,
    "SQLITE_CANTOPEN": _DENIED,
    "55P03": _LOCKED,
    "53100": _FULL,
}
_COPIED_AT_ONCE = 1000  # rows
_HAS_A_LOCK = sa.text(
    "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
)


class Held(NamedTuple):
    """A named lock that has been taken. It ends when its holder dies."""

    release: Callable[[], None]
    lasts: Callable[[], bool] = lambda: True  # false once a server's connection is lost


def connect(location: str | Path, timeout: float = 30) -> "Database":
    """Open a SQLite file or a database URL, creating or migrating it."""
    url = _url(location)
    database = (_SQLite if url.get_backend_name() == "sqlite" else _PostgreSQL)(url, timeout)
    try:
        database.migrate()
    except BaseException:
        database.engine.dispose()
        raise
    return database


class Database(ABC):
    """An open database. Its methods raise StoreError, with a remedy."""

    name: str  # for messages
    engine: sa.Engine
    shared: bool  # whether other hosts can open it

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with self._explained(), self.engine.connect() as connection:
            yield connection

    @abstractmethod
    def write(self, *, minor: bool = False) -> AbstractContextManager[sa.Connection]:
        """Begin a transaction that excludes other writers, so that what it reads stays true.

        A `minor` write is one statement that survives a killed process, but maybe not a power cut.
        """

    @abstractmethod
    def insert(self, table: sa.Table) -> "sqlite.Insert | postgresql.Insert":
        """An INSERT that takes ON CONFLICT."""

    @abstractmethod
    def acquire(self, name: str) -> Held | None:
        """Take a named lock, or return None if any thread or process holds it."""

    @abstractmethod
    def is_held(self, name: str) -> bool: ...

    def erase_old_rows(self) -> None:
        """Overwrite the earlier versions of rows. A server does that in its own time."""
        if not self.shared:
            with self.read() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()

    def migrate(self) -> None:
        """Make the tables of a new database, or bring an older one up to this release's."""
        with self.read() as connection:
            version = _version(connection)
        if version is None:
            with self.write() as connection:  # another process may have made them meanwhile
                version = _version(connection) or _create_tables(connection)
        if version == VERSION:
            return
        from dejarun.store import migrations  # Alembic is slow to import

        if version not in migrations.known_versions():
            raise StoreError(
                f'The database {self.name} has schema version "{version}", from a newer dejarun; '
                f'this one knows up to "{VERSION}". It was left untouched. Upgrade dejarun.'
            )
        with self.write() as connection:
            migrations.upgrade(connection)

    def _error(self, problem: str) -> StoreError:
        return StoreError(f"The database {self.name} {problem}.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            cause = getattr(error, "orig", error)
            said = str(cause).strip().partition("\n")[0]
            raise self._error(_PROBLEMS.get(_code(cause), f"cannot be used: {said}")) from error
        except (JSONDecodeError, msgspec.DecodeError) as error:
            raise self._error(_DAMAGED) from error
        except OSError as error:
            raise self._error(f"cannot be used: {error}") from error


class _SQLite(Database):
    """A private file, with a folder beside it that holds a locked file for each named lock."""

    shared = False

    def __init__(self, url: sa.URL, timeout: float) -> None:
        path = Path(url.database or "").resolve()
        self.name, self._locks = str(path), path.with_name(f"{path.name}-locks")
        self._timeout, self._writing = timeout, RLock()
        with self._explained():
            private_folder(path.parent)
            # SQLite gives its side files the mode of this one. Never open it once it exists:
            # closing any descriptor drops the locks that SQLite holds on it in this process.
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self.engine = sa.create_engine(
            sa.URL.create("sqlite", database=self.name),
            connect_args={"timeout": timeout, "isolation_level": None},
            max_overflow=-1,
        )

        @sa.event.listens_for(self.engine, "connect")
        def prepare(connection: sqlite3.Connection, record: object) -> None:
            connection.execute("PRAGMA foreign_keys = ON")
            connection.execute("PRAGMA secure_delete = ON")  # overwrite redacted data on disk
            connection.execute("PRAGMA journal_size_limit = 16777216")

    def migrate(self) -> None:
        super().migrate()
        deadline = time.monotonic() + self._timeout
        with self.read() as connection:
            while True:
                try:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                    return
                except DBAPIError as error:  # SQLite's busy timeout skips this statement
                    if _code(error.orig) != "SQLITE_BUSY" or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    @contextmanager
    def write(self, *, minor: bool = False) -> Iterator[sa.Connection]:
        # Queue on a lock, since SQLite waits by sleeping, which can starve a thread.
        if not self._writing.acquire(timeout=self._timeout):
            raise self._error(_LOCKED)
        try:
            with self._explained(), self.engine.begin() as connection:
                driver: Any = connection.connection.driver_connection
                driver.execute(f"PRAGMA synchronous = {'NORMAL' if minor else 'FULL'}")
                driver.execute("BEGIN IMMEDIATE")
                yield connection
        finally:
            self._writing.release()

    def insert(self, table: sa.Table) -> sqlite.Insert:
        return sqlite.insert(table)

    def acquire(self, name: str) -> Held | None:
        path = self._locks / f"{lock_number(name):016x}"
        while True:
            with self._explained(), ExitStack() as held:
                self._locks.mkdir(mode=0o700, exist_ok=True)
                if (descriptor := held.enter_context(locked(path, os.O_RDWR | os.O_CREAT))) is None:
                    return None
                # The last holder may have unlinked this file after it was opened here.
                if os.fstat(descriptor).st_nlink:
                    held.callback(path.unlink, missing_ok=True)
                    return Held(held.pop_all().close)

    def is_held(self, name: str) -> bool:
        with self._explained():
            return is_locked(self._locks / f"{lock_number(name):016x}")


class _PostgreSQL(Database):
    """A server's database. Each named lock is a session lock, on a connection of its own."""

    shared = True

    def __init__(self, url: sa.URL, timeout: float) -> None:
        self.name = f"{url.database} on {url.host or 'this host'}"
        # When the network between them fails, this end gives up after 10 s and the server after 25.
        # So a leader has stopped before its locks are free, and they are not held for hours.
        server = (
            f"-c lock_timeout={timeout * 1000:.0f} -c tcp_user_timeout=25000 "
            "-c tcp_keepalives_idle=10 -c tcp_keepalives_interval=5 -c tcp_keepalives_count=3"
        )
        query = {
            "connect_timeout": "10",
            "keepalives_idle": "5",
            "keepalives_interval": "5",
            "tcp_user_timeout": "10000",
            **url.query,
            "options": " ".join([server, *url.normalized_query.get("options", ())]),
        }
        url = url.set(drivername="postgresql+psycopg", query=query)
        try:
            self.engine = sa.create_engine(url, pool_pre_ping=True, max_overflow=-1)
        except ImportError:
            raise ConfigError(
                "PostgreSQL needs a driver. Install dejarun with its cluster extra. "
                'In its checkout: pip install ".[cluster]"'
            ) from None

    @contextmanager
    def write(self, *, minor: bool = False) -> Iterator[sa.Connection]:
        with self._explained(), self.engine.begin() as connection:
            if not minor:
                _call(connection, "pg_advisory_xact_lock", "write")
            yield connection

    def insert(self, table: sa.Table) -> "postgresql.Insert":
        from sqlalchemy.dialects.postgresql import insert  # slow to import

        return insert(table)

    def acquire(self, name: str) -> Held | None:
        def release() -> None:
            # Closing alone would free it too, but only some time after this returns.
            with suppress(SQLAlchemyError):
                _call(connection, "pg_advisory_unlock", name)
            connection.invalidate()

        def lasts() -> bool:
            with suppress(SQLAlchemyError), connection.begin():
                return bool(connection.scalar(_HAS_A_LOCK))
            return False

        with self._explained(), ExitStack() as held:
            connection = held.enter_context(self.engine.connect())
            is_taken = _call(connection, "pg_try_advisory_lock", name)
            connection.commit()
            if not is_taken:
                return None
            held.callback(release)
            return Held(held.pop_all().close, lasts)

    def is_held(self, name: str) -> bool:
        with self._explained(), self.engine.begin() as connection:
            return not _call(connection, "pg_try_advisory_xact_lock_shared", name)


def _version(connection: sa.Connection) -> str | None:
    exists = sa.inspect(connection).has_table(VERSION_TABLE)
    return connection.scalar(sa.select(versions.c.version_num)) if exists else None


def _create_tables(connection: sa.Connection) -> str:
    metadata.create_all(connection, checkfirst=False)
    versions.create(connection)
    connection.execute(versions.insert(), {"version_num": VERSION})
    return VERSION


def lock_number(name: str) -> int:
    digest = hashlib.sha256(f"dejarun {name}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8]) >> 1


def _call(connection: sa.Connection, function: str, lock: str) -> Any:
    number = sa.literal(lock_number(lock), sa.BigInteger)
    return connection.scalar(sa.select(getattr(sa.func, function)(number)))


def _code(error: object) -> str:
    name = getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None) or ""
    return "_".join(name.split("_")[:2])


def _url(location: str | Path) -> sa.URL:
    if isinstance(location, Path) or "://" not in location:
        return sa.URL.create("sqlite", database=str(location))
    with suppress(ArgumentError, ValueError):
        backend = (url := sa.make_url(location)).get_backend_name()
        is_file = backend == "sqlite" and url.database not in (None, "", ":memory:")
        if is_file or backend in ("postgres", "postgresql"):
            return url
    raise ConfigError(
        '"database" is not a URL that dejarun takes. Write it like postgresql://user@host/name.'
    )


def private_folder(folder: Path) -> None:
    """Make a folder that only its owner reads and that git ignores.

    One that already holds other things is left as it is: it may be the project itself.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    ignore = folder / ".gitignore"
    if ignore.exists() or (folder.name != ".dejarun" and any(folder.iterdir())):
        return
    ignore.write_text("*\n")
    with suppress(PermissionError):  # a mounted volume that belongs to another user
        folder.chmod(0o700)


def copy_history(file: Path, url: str) -> dict[str, int]:
    """Copy a history, whole or not at all, and return how many rows each table had."""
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
        # A write transaction, so that nothing is added to the file meanwhile.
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
            _continue_ids(column, reading, writing)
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
    for rows in reading.execute(table.select()).mappings().partitions(_COPIED_AT_ONCE):
        writing.execute(table.insert(), [dict(row) for row in rows])
        count += len(rows)
    return count


def _continue_ids(column: sa.Column[int], reading: sa.Connection, writing: sa.Connection) -> None:
    """Continue the ids after the last one issued, even if pruned, since links use them."""
    last = sa.text("SELECT seq FROM sqlite_sequence WHERE name = :table")
    if number := reading.scalar(last, {"table": column.table.name}):
        sequence = sa.func.pg_get_serial_sequence(column.table.name, column.name)
        writing.execute(sa.select(sa.func.setval(sequence, sa.literal(number, sa.BigInteger))))
