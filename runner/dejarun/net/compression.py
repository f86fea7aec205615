"""Undo an HTTP content coding, within a limit."""

import zlib
from importlib import import_module
from importlib.util import find_spec
from io import BytesIO

_STEP = 2**13  # zlib copies all the input that follows a member, and there may be many


class NotDecompressed(ValueError):
    pass


def decompress(data: bytes, codings: str, limit: int) -> bytes:
    """Data that was cut short gives what it holds so far."""
    for coding in reversed(codings.lower().replace(" ", "").split(",")):
        if not data:
            break
        if coding in ("gzip", "x-gzip", "deflate"):
            data = _inflate(data, limit)
        elif coding == "br":
            data = _brotli(data, limit)
        elif coding == "zstd":
            data = _zstd(data, limit)
        if len(data) > limit:
            raise NotDecompressed(f"a body passed max_bytes ({limit:,}) once decompressed")
    return data


def _inflate(data: bytes, limit: int) -> bytes:
    for window in (zlib.MAX_WBITS | 32, -zlib.MAX_WBITS):  # with either header, then with none
        plain, at, sound = bytearray(), 0, 0
        inflater = zlib.decompressobj(window)
        try:
            while at < len(data) and len(plain) <= limit:
                step = data[at : at + _STEP]
                plain += inflater.decompress(step, limit + 1 - len(plain))
                at += len(step) - len(inflater.unused_data)
                if inflater.eof:
                    inflater, sound = zlib.decompressobj(window), len(plain)
        except zlib.error:
            if not sound:
                continue
            del plain[sound:]
        return bytes(plain)
    raise NotDecompressed("a body is not compressed as its header says")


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
