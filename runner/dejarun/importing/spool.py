"""Groups records by their trace, in any order and any number, within a fixed amount of memory."""

import hashlib
import os
import sqlite3
from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import msgspec

from dejarun.errors import TraceError
from dejarun.importing.records import Record, digest

_decode = msgspec.json.Decoder(Record).decode
_CACHE_KIB = 32 * 1024


class Spool:
    """A temporary SQLite database, which moves to a nameless file once it outgrows its cache.

    The records are not redacted yet, so they are encrypted, with a key that only memory holds.
    """

    def __init__(self) -> None:
        self._key, self._count = os.urandom(32), 0
        self._database = sqlite3.connect("")
        self._database.executescript(
            f"""PRAGMA cache_size = -{_CACHE_KIB}; PRAGMA journal_mode = OFF;
            CREATE TABLE records (n INTEGER PRIMARY KEY, trace TEXT, data BLOB);
            CREATE INDEX by_trace ON records (trace);"""
        )

    def add(self, record: Record) -> None:
        self._count += 1
        data = self._cipher(self._count, msgspec.json.encode(record))
        try:
            row = self._count, digest(record.trace), data
            self._database.execute("INSERT INTO records VALUES (?, ?, ?)", row)
        except sqlite3.Error as error:
            raise TraceError(
                f"The records cannot be sorted ({error}). Point TMPDIR at a disk with more room."
            ) from None

    def traces(self) -> int:
        return int(
            self._database.execute("SELECT count(DISTINCT trace) FROM records").fetchone()[0]
        )

    def groups(self) -> Iterator[list[Record]]:
        """Each trace's records, in the order that the traces first appeared."""
        rows = self._database.execute(
            """SELECT trace, n, data
            FROM (SELECT trace, min(n) AS first FROM records GROUP BY trace ORDER BY first LIMIT -1)
            CROSS JOIN records INDEXED BY by_trace USING (trace)"""
        )
        for _, group in groupby(rows, itemgetter(0)):
            yield [_decode(self._cipher(n, data)) for _, n, data in group]

    def close(self) -> None:
        self._database.close()

    def _cipher(self, n: int, data: bytes) -> bytes:
        """Encrypts or decrypts, with SHAKE-128 of the key and the row's number as the keystream."""
        stream = hashlib.shake_128(self._key + n.to_bytes(8)).digest(len(data))
        return (int.from_bytes(data) ^ int.from_bytes(stream)).to_bytes(len(data))
