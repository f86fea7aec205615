"""The baseline file: what a case's answer is expected to be like."""

import json
import os
import re
from itertools import islice
from pathlib import Path
from secrets import token_hex
from typing import Any, Literal

import msgspec

from dejarun.canary.cases import Case
from dejarun.canary.findings import Stopped, no_verdict
from dejarun.config.yaml.document import shown
from dejarun.errors import ConfigError
from dejarun.text import shorten
from dejarun.trace.sizes import MAX_TRACE_ITEMS, holds_over

FORMAT = 1
_MAX_BYTES = 64 * 2**20
_TOO_LARGE = f"it is over the limit of {_MAX_BYTES // 2**20} MiB or {MAX_TRACE_ITEMS:,} items"
_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*:)?|[{}]')

BodyKind = Literal["json", "text", "bytes", "empty"]


class Expected(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """One response, or a tool's result."""

    status: int | None = None
    media_types: list[str] = []
    redirects_to: list[str] = []
    body: BodyKind
    looks_like_error: bool = False  # recorded with --force
    shape: dict[str, str] = {}
    sample: Any = None  # a JSON value, lines of text, or the SHA-256 of other bytes


class Baseline(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    format: int
    request: dict[str, Any]
    origin: str | None = None  # only if the case spells it out
    latency_ms: int = 0
    robots: list[str] | None = None  # digests; None if robots.txt was not consulted
    signals: list[str] = []
    ignored_text: list[str] = []  # patterns that the sample has already lost
    answer: Expected
    http: dict[str, Expected] = {}  # what a tool asked for on the way, by endpoint


class _Unsampled(Expected):
    sample: msgspec.Raw = msgspec.Raw(b"null")


class _UnsampledBaseline(Baseline):
    answer: _Unsampled


_DECODER = msgspec.json.Decoder(Baseline)
_DECODER_LESS_SAMPLE = msgspec.json.Decoder(_UnsampledBaseline)
_ENCODER = msgspec.json.Encoder()


class NewerFormat(Stopped):
    """Never overwritten."""


def read_baseline(case: Case, *, sample: bool = True) -> Baseline | None:
    """Raises Stopped. The sample is most of the file, and may be left unparsed."""
    try:
        data = _contents(case.file)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(case, error.strerror) from None
    if _is_too_large(data):
        raise unreadable(case, _TOO_LARGE)
    try:
        baseline = (_DECODER if sample else _DECODER_LESS_SAMPLE).decode(data)
        # A repeated key replaces the first, whose colon is then missing.
        if baseline.format == FORMAT and _ENCODER.encode(baseline).count(b":") == data.count(b":"):
            return baseline
    except (ValueError, RecursionError):
        pass
    return _read_as_saved(data, case)


def _contents(file: Path) -> bytes:
    """In half the system calls of read_bytes. Each one makes the job's threads change places."""
    descriptor = os.open(file, os.O_RDONLY)
    try:
        blocks = iter(lambda: os.read(descriptor, 2**16), b"")
        return b"".join(islice(blocks, _MAX_BYTES // 2**16 + 1))
    finally:
        os.close(descriptor)


def _is_too_large(data: bytes) -> bool:
    return len(data) > _MAX_BYTES or holds_over(data, MAX_TRACE_ITEMS)


def _read_as_saved(data: bytes, case: Case) -> Baseline:
    try:
        content = json.loads(text := data.decode(json.detect_encoding(data)))
        _refuse_repeated_keys(text)
        version = content.get("format") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT:
            message = f"{shown(case.file)} has format {version}; this dejarun reads {FORMAT}"
            stop = no_verdict("error", "baseline_unreadable", message, "Upgrade dejarun.")
            raise NewerFormat(stop.finding, stop.status)
        if version != FORMAT:
            raise ValueError(f'it does not hold "format": {FORMAT}')
        return msgspec.convert(content, Baseline)
    except UnicodeError:
        raise unreadable(case, "it is not saved as UTF-8 or UTF-16") from None
    except (ValueError, RecursionError) as error:
        raise unreadable(case, str(error)) from None


def _refuse_repeated_keys(text: str) -> None:
    objects: list[dict[str, int]] = []
    for token in _TOKEN.finditer(text):
        if token[0] == "{":
            objects.append({})
        elif token[0] == "}":
            objects.pop()
        elif token[2]:
            first = objects[-1].setdefault(json.loads(token[1]), token.start())
            if first != token.start():
                was, now = (text.count("\n", 0, at) + 1 for at in (first, token.start()))
                key = shorten(token[1], 100)
                raise ValueError(f"the key {key} is repeated on line {now} (first on line {was})")


def unreadable(case: Case, reason: str | None) -> Stopped:
    message = f"{shown(case.file)} is not a baseline: {reason}"
    remedy = f"Restore it, or record it again: {case.command}"
    return no_verdict("error", "baseline_unreadable", message, remedy)


def write_baseline(file: Path, baseline: Baseline) -> None:
    text = json.dumps(msgspec.to_builtins(baseline), indent=2, ensure_ascii=False) + "\n"
    # A lone surrogate comes out as the escape that JSON has for it.
    data = text.encode(errors="backslashreplace")
    if _is_too_large(data):
        raise ConfigError(f"{shown(file)} cannot be written: {_TOO_LARGE}. Watch a smaller answer.")
    draft = file.with_name(f".{token_hex(6)}.tmp")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as out:
                out.write(data)
                out.flush()
                os.fsync(out.fileno())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(
            f"{shown(file)} cannot be written ({error.strerror}). Check its folder and the disk."
        ) from None
