"""Named locks across threads and processes, which end when their holder dies."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import BigInteger, Engine, func, literal, select, text
from sqlalchemy.exc import SQLAlchemyError

from dejarun.common.files import try_lock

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
