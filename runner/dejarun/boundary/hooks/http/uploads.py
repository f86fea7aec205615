"""A request's body, read before it is sent, and no further than a trace could hold."""

from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

_STEP = 2**16


class Upload:
    """A body that comes in pieces. Iterating gives all of it, with what was read ahead."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._start = bytearray()
        self._last = b""  # the piece that passed the limit
        self._rest: Any = None

    def read_ahead(self, limit: int) -> bytes | None:
        """Read the whole body before it is sent, or return None if it is over the limit."""
        for piece in (rest := iter(self._source)):
            if not self._keep(piece, rest, limit):
                return None
        return bytes(self._start)

    async def read_ahead_async(self, limit: int) -> bytes | None:
        async for piece in (rest := aiter(self._source)):
            if not self._keep(piece, rest, limit):
                return None
        return bytes(self._start)

    def _keep(self, piece: bytes, rest: Any, limit: int) -> bool:
        if len(self._start) + len(piece) > limit:
            self._last, self._rest = piece, rest
            return False
        self._start += piece
        return True

    def _take(self) -> tuple[Iterator[bytes], Any]:
        """What was read ahead, and the rest of the body.

        Sent again, as after a redirect, the body is whatever its source gives a second time.
        """
        start, last, rest = self._start, self._last, self._rest
        if rest is None:
            return iter(()), self._source
        self._start, self._last, self._rest = bytearray(), b"", None
        steps = (bytes(start[at : at + _STEP]) for at in range(0, len(start), _STEP))
        return chain(steps, [last]), rest

    def __iter__(self) -> Iterator[bytes]:
        return chain(*self._take())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        read, rest = self._take()
        for piece in read:
            yield piece
        async for piece in rest:
            yield piece


def body_of(given: Any, limit: int, text_encoding: str) -> tuple[bytes | None, Any]:
    """Read an http.client body, and return its bytes and what to send in its place.

    The bytes are None if the body is over the limit.

    A reader is read once, to its end, since it may count or hash what it gives.
    """
    if given is None:
        return b"", None
    if not hasattr(given, "read"):
        with suppress(TypeError):
            size = len(given) if isinstance(given, str) else memoryview(given).nbytes
            return None if size > limit else _as_bytes(given, text_encoding), given
    start = given.tell() if getattr(given, "seekable", bool)() else None
    upload = Upload(_Pieces(given, text_encoding))
    if (body := upload.read_ahead(limit)) is not None:
        return body, body
    if start is None:
        return None, upload
    given.seek(start)  # so that its client can rewind it for a retry
    return None, given


class _Pieces:
    def __init__(self, given: Any, text_encoding: str) -> None:
        self._given, self._text_encoding = given, text_encoding

    def __iter__(self) -> Iterator[bytes]:
        given = self._given
        pieces = iter(lambda: given.read(_STEP) or None, None) if hasattr(given, "read") else given
        return (_as_bytes(piece, self._text_encoding) for piece in pieces)


def _as_bytes(piece: Any, text_encoding: str) -> bytes:
    if isinstance(piece, str):
        return piece.encode(text_encoding)
    return piece if type(piece) is bytes else bytes(memoryview(piece))
