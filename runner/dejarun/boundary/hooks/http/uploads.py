"""A request's body, read before it is sent, and no further than a trace could hold."""

from collections.abc import AsyncIterator, Iterator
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
        """None if it is over the limit."""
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
        """Sent again, as after a redirect, the body is whatever its source gives a second time."""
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
    """For http.client: the body unless it is over the limit, and what to send now."""
    if given is None:
        return b"", None
    if not hasattr(given, "read"):
        try:
            size = len(given) if isinstance(given, str) else memoryview(given).nbytes
        except TypeError:
            pass
        else:
            return None if size > limit else _as_bytes(given, text_encoding), given
    elif getattr(given, "seekable", bool)():
        start, content = given.tell(), given.read(limit + 1)
        given.seek(start)
        return _as_bytes(content, text_encoding), given
    upload = Upload(_Pieces(given, text_encoding))
    body = upload.read_ahead(limit)
    return body, upload if body is None else body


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
