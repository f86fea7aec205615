"""Connections and transactions. All that differs between SQLite and PostgreSQL is here."""

import hashlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from json import JSONDecodeError
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING, Any

import msgspec
import sqlalchemy as sa
from sqlalchemy import BigInteger, Engine, func, literal, select, text
from sqlalchemy.dialects import sqlite
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from dejarun.common.files import try_lock
from dejarun.errors import ConfigError, StoreError
from dejarun.store.tables import VERSION, VERSION_TABLE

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


_HAS_A_LOCK = text(
    "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
)


@dataclass(frozen=True)
class Held:
    """A lock that has been taken."""

    release: Callable[[], None]
    lasts: Callable[[], bool] = lambda: True  # a lock on a server goes with its connection


def lock_number(name: str) -> int:
    digest = hashlib.sha256(f"dejarun {name}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8]) >> 1


class FileLocks:
    """A locked file for each name, beside a SQLite database."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def acquire(self, name: str) -> Held | None:
        """Take the named lock, or return None if it is held already."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        path = self._path(name)
        while True:
            with ExitStack() as held:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                held.callback(os.close, descriptor)
                if not try_lock(descriptor):
                    return None
                # The last holder may have unlinked this file after it was opened here.
                if os.fstat(descriptor).st_nlink:
                    held.callback(path.unlink, missing_ok=True)
                    return Held(held.pop_all().close)

    def is_held(self, name: str) -> bool:
        try:
            with self._path(name).open("rb") as file:
                return not try_lock(file.fileno(), shared=True)
        except FileNotFoundError:
            return False

    def _path(self, name: str) -> Path:
        return self._folder / f"{lock_number(name):016x}"


class AdvisoryLocks:
    """PostgreSQL's session locks, each on a connection of its own."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def acquire(self, name: str) -> Held | None:
        number = literal(lock_number(name), BigInteger)
        with ExitStack() as held:
            connection = held.enter_context(self._engine.connect())
            taken = connection.scalar(select(func.pg_try_advisory_lock(number)))
            connection.commit()
            if not taken:
                return None

            def release() -> None:
                # Closing alone would free it too, but only some time after this returns.
                with suppress(SQLAlchemyError):
                    connection.execute(select(func.pg_advisory_unlock(number)))
                connection.invalidate()

            def lasts() -> bool:
                try:
                    with connection.begin():
                        return bool(connection.scalar(_HAS_A_LOCK))
                except SQLAlchemyError:
                    return False

            held.callback(release)
            return Held(held.pop_all().close, lasts)

    def is_held(self, name: str) -> bool:
        number = literal(lock_number(name), BigInteger)
        with self._engine.begin() as connection:
            return not connection.scalar(select(func.pg_try_advisory_xact_lock_shared(number)))


class Database:
    """An open, migrated SQLite or PostgreSQL database."""

    def __init__(self, location: str | Path, timeout: float) -> None:
        url = _url(location)
        self._timeout, self._writing = timeout, RLock()
        self._sqlite = url.get_backend_name() == "sqlite"
        self.shared = not self._sqlite
        self._locks: FileLocks | AdvisoryLocks
        if self._sqlite:
            path = Path(url.database or "").resolve()
            self.name = str(path)
            with self._explained():
                _create_private(path)
            self.engine = _sqlite_engine(path, timeout)
            self._locks = FileLocks(path.with_name(f"{path.name}-locks"))
        else:
            self.name = f"{url.database} on {url.host or 'this host'}"
            self.engine = _postgresql_engine(url, timeout)
            self._locks = AdvisoryLocks(self.engine)
        try:
            self._migrate()
        except BaseException:
            self.engine.dispose()
            raise

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        with self._explained(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self, *, minor: bool = False) -> Iterator[sa.Connection]:
        """A transaction that runs alone, so it may read and then write on what it read.

        A minor one is a single statement. It outlives a killed process, if not a power cut.
        """
        with self._turn(), self._explained(), self.engine.begin() as connection:
            if self._sqlite:
                driver: Any = connection.connection.driver_connection
                driver.execute(f"PRAGMA synchronous = {'NORMAL' if minor else 'FULL'}")
                driver.execute("BEGIN IMMEDIATE")
            elif not minor:
                number = sa.literal(lock_number("write"), sa.BigInteger)
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(number)))
            yield connection

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Wait for this thread's turn to write.

        SQLite's own waiting is by sleeping, which starves some of many threads.
        """
        with ExitStack() as held:
            if self._sqlite:
                if not self._writing.acquire(timeout=self._timeout):
                    raise StoreError(f"The database {self.name} {_LOCKED}.")
                held.callback(self._writing.release)
            yield

    def insert(self, table: sa.Table) -> "sqlite.Insert | postgresql.Insert":
        """An INSERT that takes ON CONFLICT."""
        if self._sqlite:
            return sqlite.insert(table)
        from sqlalchemy.dialects.postgresql import insert  # slow to import

        return insert(table)

    def acquire(self, name: str) -> Held | None:
        with self._explained():
            return self._locks.acquire(name)

    def is_held(self, name: str) -> bool:
        with self._explained():
            return self._locks.is_held(name)

    def _migrate(self) -> None:
        with self.read() as connection:
            version = _version(connection)
        if version != VERSION:
            from dejarun.store import migrations  # Alembic is slow to import

            if version is not None and version not in migrations.known_versions():
                raise StoreError(
                    f'The database {self.name} has schema version "{version}", from a newer '
                    f'dejarun; this one knows up to "{VERSION}". It was left untouched. '
                    "Upgrade dejarun."
                )
        if self._sqlite:
            self._use_wal()
        if version != VERSION:
            with self.write() as connection:
                migrations.upgrade(connection)

    def _use_wal(self) -> None:
        # SQLite does not wait its turn for this one statement.
        deadline = time.monotonic() + self._timeout
        with self.read() as connection:
            while time.monotonic() < deadline:
                try:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                    return
                except DBAPIError as error:
                    if _code(error.orig) != "SQLITE_BUSY":
                        raise
                    time.sleep(0.01)
        raise StoreError(f"The database {self.name} {_LOCKED}.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (DBAPIError, sqlite3.Error) as error:
            cause = getattr(error, "orig", error)
            said = str(cause).strip().partition("\n")[0]
            problem = _PROBLEMS.get(_code(cause), f"cannot be used: {said}")
            raise StoreError(f"The database {self.name} {problem}.") from error
        except (JSONDecodeError, msgspec.DecodeError) as error:
            raise StoreError(f"The database {self.name} {_DAMAGED}.") from error
        except OSError as error:
            raise StoreError(f"The database {self.name} cannot be used: {error}.") from error


def _code(error: object) -> str:
    name = getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None) or ""
    return "_".join(name.split("_")[:2])


def _url(location: str | Path) -> sa.URL:
    if isinstance(location, Path) or "://" not in location:
        return sa.URL.create("sqlite", database=str(location))
    with suppress(ArgumentError, ValueError):
        url = sa.make_url(location)
        if url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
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


def _create_private(path: Path) -> None:
    private_folder(path.parent)
    # SQLite gives its side files the mode of this one. Never open it once it exists: closing
    # any descriptor drops the locks that SQLite holds on it in this process.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def _sqlite_engine(path: Path, timeout: float) -> sa.Engine:
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": timeout, "isolation_level": None},
        max_overflow=-1,
    )

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: sqlite3.Connection, record: object) -> None:
        connection.execute("PRAGMA foreign_keys = ON")
        connection.execute("PRAGMA secure_delete = ON")  # what is redacted leaves the file too
        connection.execute("PRAGMA journal_size_limit = 16777216")

    return engine


def _postgresql_engine(url: sa.URL, timeout: float) -> sa.Engine:
    # When the network between them fails, this end gives up after 10 s and the server after 25.
    # So a leader has stopped before its locks are free, and they are not held for hours.
    server = {
        "lock_timeout": f"{timeout * 1000:.0f}",
        "tcp_keepalives_idle": 10,
        "tcp_keepalives_interval": 5,
        "tcp_keepalives_count": 3,
        "tcp_user_timeout": 25_000,
    }
    options = [f"-c {name}={value}" for name, value in server.items()]
    query = {
        "connect_timeout": "10",
        "keepalives_idle": "5",
        "keepalives_interval": "5",
        "tcp_user_timeout": "10000",
        **url.query,
        "options": " ".join([*options, *url.normalized_query.get("options", ())]),
    }
    try:
        return sa.create_engine(url.set(query=query), pool_pre_ping=True, max_overflow=-1)
    except ImportError:
        raise ConfigError(
            "PostgreSQL needs a driver. Install dejarun with its cluster extra. "
            'In its checkout: pip install ".[cluster]"'
        ) from None


def _version(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return version
