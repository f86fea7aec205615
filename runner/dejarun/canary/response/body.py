"""A response's bytes as text or JSON, within limits."""

import codecs
import json
import math
import re
import zlib
from contextlib import suppress
from typing import Any

import msgspec

from dejarun.canary.findings import Stopped, breaking

MAX_BYTES = 10 * 1024 * 1024
MAX_DEPTH = 100

_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]{1,40})""", re.IGNORECASE)
_DECLARED = re.compile(
    rb"""<(?:meta\b[^<>]*?charset|\?xml\b[^<>]*?encoding)\s*=\s*["']?([\w.:-]{1,40})""",
    re.IGNORECASE,
)
# Browsers read these labels as a superset, and pages rely on it.
_SUPERSETS = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
}
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined")
_MOST_GZIP_MEMBERS = 100


def too_large() -> Stopped:
    message = f"the response is over the limit of {MAX_BYTES // 2**20} MiB, decompressed"
    remedy = "Ask for less, such as one page of results, or use method: HEAD."
    return Stopped(breaking("response_too_large", message, remedy))


def too_deep(limit: int = MAX_DEPTH) -> Stopped:
    message = f"the response is nested over the limit of {limit:,} levels"
    return Stopped(breaking("response_too_deep", message, "Watch a simpler response."))


def decompress(data: bytes, content_encoding: str, limit: int) -> bytes:
    """At most one byte over the limit is ever inflated. Raises ValueError."""
    for coding in reversed(content_encoding.lower().replace(",", " ").split()):
        if not data or len(data) > limit:
            break
        if coding in ("gzip", "x-gzip", "deflate"):
            data = _inflate(data, coding, limit)
        elif coding in ("br", "zstd", "compress"):
            raise ValueError(f"it is compressed with {coding}, which was not asked for")
    return data


def _inflate(data: bytes, coding: str, limit: int) -> bytes:
    # Some servers send deflate without the header that it should have.
    bare = coding == "deflate" and (data[0] & 0x0F != 8 or int.from_bytes(data[:2]) % 31)
    plain = b""
    for _ in range(_MOST_GZIP_MEMBERS):
        inflater = zlib.decompressobj(-zlib.MAX_WBITS if bare else zlib.MAX_WBITS | 32)
        try:
            plain += inflater.decompress(data, limit + 1 - len(plain))
        except zlib.error:
            break
        if len(plain) > limit:
            return plain
        if not inflater.eof:
            break
        data = inflater.unused_data
        if not data.startswith(b"\x1f\x8b"):
            return plain
    raise ValueError(f"its {coding} stream is damaged")


def decode_text(data: bytes, content_type: str = "") -> str:
    """By byte-order mark, else header, else meta tag; failing those, UTF-8 or Windows-1252."""
    if (marked := json.detect_encoding(data)) != "utf-8":
        return data.decode(marked, "replace")
    labels = _CHARSET.findall(content_type)
    if "json" not in content_type:
        declared = [label.decode() for label in _DECLARED.findall(data[:4096])]
        # A tag that could be read as ASCII is wrong to say UTF-16.
        labels += [label for label in declared if not label.lower().startswith("utf-16")]
    for label in labels:
        with suppress(LookupError):
            name = codecs.lookup(label).name
            if name not in _NOT_CHARSETS:
                return data.decode(_SUPERSETS.get(name, name), "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def parse_json(data: bytes, content_type: str = "") -> Any:
    """Raises ValueError."""
    try:
        value = _loads(data, content_type)
    except RecursionError:
        raise too_deep() from None
    if data.count(b"[") + data.count(b"{") > MAX_DEPTH:
        check_depth(value)
    return value


def _loads(data: bytes, content_type: str) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        # Slower, but it takes other encodings, lone surrogates and NaN, as most agents would.
        text = decode_text(data, f"json; {content_type}")
        return json.loads(text, parse_constant=str, parse_float=_finite)


def _finite(text: str) -> float | str:
    return number if math.isfinite(number := float(text)) else text


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if type(item) in (dict, list)]
        if not level:
            return
        level = [x for item in level for x in (item.values() if type(item) is dict else item)]
    raise too_deep()
