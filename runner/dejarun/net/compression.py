"""Undo an HTTP content coding, within a limit."""

import zlib
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO

_STEP = 2**13  # zlib copies all the input that follows a member, and there may be many


class NotDecompressed(ValueError):
    """A body is damaged, too large once decompressed, or in a coding that cannot be read here."""


def decompress(data: bytes, codings: str, limit: int) -> bytes:
    """Data that was cut short gives what it holds so far."""
    plain = decompress_up_to(data, codings, limit, whole=False)
    if len(plain) > limit:
        raise NotDecompressed(f"a body passed max_bytes ({limit:,}) once decompressed")
    return plain


def decompress_up_to(data: bytes, codings: str, limit: int, *, whole: bool = True) -> bytes:
    """Stops just past the limit. With `whole`, data that was cut short is an error."""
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
    decompressor = import_module("brotli" if find_spec("brotli") else "brotlicffi").Decompressor()
    plain = bytearray()
    for start in range(0, len(data), 64):  # small steps, since a step's output has no cap
        plain += decompressor.process(data[start : start + 64])
        if len(plain) > limit:
            break
    return bytes(plain)


def _zstd(data: bytes, limit: int) -> bytes:
    if find_spec("zstandard"):
        decompressor = import_module("zstandard").ZstdDecompressor()
        return bytes(
            decompressor.stream_reader(BytesIO(data), read_across_frames=True).read(limit + 1)
        )
    module = import_module("compression.zstd" if find_spec("compression") else "backports.zstd")
    return bytes(module.ZstdDecompressor().decompress(data, limit + 1))
