"""Decompresses HTTP bodies up to a size limit, and compresses them again."""

import zlib
from contextlib import suppress
from importlib import import_module
from io import BytesIO
from typing import Any

_LIBRARIES = {
    "br": ("brotli", "brotlicffi"),
    "zstd": ("zstandard", "compression.zstd", "backports.zstd"),
}
_STEP = 2**13  # zlib copies all the input that follows a member, and there may be many


class NotDecompressed(ValueError):
    """A body is damaged, too large once decompressed, or in a coding that cannot be read here."""


def decompress(data: bytes, codings: str, limit: int) -> bytes:
    """Decompress a body, or as much as there is of one that was cut short."""
    plain = decompress_up_to(data, codings, limit, whole=False)
    if len(plain) > limit:
        raise NotDecompressed(f"a body passed max_bytes ({limit:,}) once decompressed")
    return plain


def decompress_up_to(data: bytes, codings: str, limit: int, *, whole: bool = True) -> bytes:
    """Decompress until just past the limit. With `whole`, data that was cut short is an error."""
    for coding in reversed(codings.lower().replace(",", " ").split()):
        if not data or len(data) > limit:
            break
        if coding in ("gzip", "x-gzip", "deflate"):
            data = _inflate(data, coding, limit, whole)
        elif coding in ("br", "zstd", "compress"):
            try:
                data = {"br": _brotli, "zstd": _zstd}[coding](data, limit)
            except Exception:  # no library for it, or that library's own error
                raise NotDecompressed(f"its {coding} stream cannot be read") from None
    return data


def compress(data: bytes, codings: str) -> bytes:
    for coding in codings.lower().replace(",", " ").split():
        if coding in ("gzip", "x-gzip", "deflate"):
            data = zlib.compress(data, wbits=15 if coding == "deflate" else 31)
        elif coding in _LIBRARIES:
            data = _library(coding).compress(data)
    return data


def _library(coding: str) -> Any:
    """The decompression library for a coding, whichever the agent's HTTP client brought."""
    for name in _LIBRARIES[coding]:
        with suppress(ImportError):
            return import_module(name)
    raise NotDecompressed(f"no library for {coding} is installed")


def _inflate(data: bytes, coding: str, limit: int, whole: bool) -> bytes:
    for window in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):  # with either header, then with none
        plain, at, member_end = bytearray(), 0, 0
        inflater = zlib.decompressobj(window)
        with suppress(zlib.error):
            while at < len(data) and len(plain) <= limit:
                step = data[at : at + _STEP]
                plain += inflater.decompress(step, limit + 1 - len(plain))
                at += len(step) - len(inflater.unused_data)
                if inflater.eof:
                    inflater, member_end = zlib.decompressobj(window), at
                    if not data.startswith(b"\x1f\x8b", at):
                        return bytes(plain)
            if len(plain) > limit or not whole:
                return bytes(plain)
        if member_end:
            break
    raise NotDecompressed(f"its {coding} stream is damaged")


def _brotli(data: bytes, limit: int) -> bytes:
    decompressor = _library("br").Decompressor()
    plain = bytearray()
    for start in range(0, len(data), 64):  # small steps, since a step's output has no cap
        plain += decompressor.process(data[start : start + 64])
        if len(plain) > limit:
            break
    return bytes(plain)


def _zstd(data: bytes, limit: int) -> bytes:
    library = _library("zstd")
    if library.__name__ == "zstandard":
        reader = library.ZstdDecompressor().stream_reader(BytesIO(data), read_across_frames=True)
        return bytes(reader.read(limit + 1))
    return bytes(library.ZstdDecompressor().decompress(data, limit + 1))
