"""The baseline file: what a case's answer is expected to be like."""

import json
import os
import re
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from dejarun.canary.baseline.shape import Shape, read_shape
from dejarun.canary.baseline.values import pins
from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import CaseAborted, no_verdict, notice
from dejarun.canary.response.reading import DATA, BodyKind
from dejarun.canary.response.signals import failures_in
from dejarun.common.files import write_atomically
from dejarun.common.text import shorten
from dejarun.config.document import shown
from dejarun.errors import ConfigError
from dejarun.trace.sizes import MAX_TRACE_ITEMS, holds_over

T = TypeVar("T")

FORMAT = 2
_MAX_BYTES = 64 * 2**20
_TOO_LARGE = f"it is over the limit of {_MAX_BYTES // 2**20} MiB or {MAX_TRACE_ITEMS:,} items"
_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*:)?|[{}]')


class Expected(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """What one response, or a tool's result, is expected to be like."""

    status: int | None = None
    media_types: list[str] = []
    redirects_to: list[str] = []
    body: BodyKind
    looks_like_error: bool = False  # recorded with --force
    failures: list[str] = []  # keys, such as "errors", that reported one when it was recorded
    shape: dict[str, str] = {}
    pinned: dict[str, list[Any]] = {}  # under `shape`: the values at each path of `same`
    # Under `exact` and `text`: a JSON value, lines of text, or the SHA-256 of other bytes.
    sample: Any = None
    hashes: dict[str, str] = {}  # by path: of the personal data that the sample hides


class Baseline(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """The contents of a baseline file."""

    format: int
    request: dict[str, Any]
    origin: str | None = None  # only if the case spells it out
    latency_ms: int = 0
    robots: list[str] | None = None  # digests; None if robots.txt was not consulted
    robots_lines: list[str] = []  # its directives, for a diff
    reads_xml: bool = False  # if not, XML was read as text or HTML, and still is
    signals: list[str] = []
    ignored_text: list[str] = []  # patterns that the sample has already lost
    answer: Expected
    http: dict[str, Expected] = {}  # what a tool asked for on the way, by endpoint


class RunStamp(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A production run, and the versions of our own code in it."""

    id: str
    started: Annotated[datetime, msgspec.Meta(tz=True)]
    release: str | None = None
    schema: str | None = None  # the tool's hash


class Watched(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """What the results of one tool, or of one endpoint inside it, were like in production."""

    shape: dict[str, str]  # only the paths that every result had
    may_be_empty: bool = False  # some results were {}
    calls: int
    failed: int  # how many of those calls failed
    last_run: RunStamp  # the newest that it was learned from


class ObservedBaseline(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The contents of an observed canary's baseline file."""

    format: int = FORMAT
    agent: str
    tools: dict[str, Watched]


class NewerFormat(CaseAborted):
    """A baseline that a later release wrote. It is never overwritten."""


def read_baseline(case: ProbeCase) -> Baseline | None:
    """Read a case's baseline, or return None if it has none. Raises CaseAborted."""
    baseline = _read(case, Baseline)
    if baseline and case.holds_no_sample and baseline.answer.sample is not None:
        # It is of format 1, or was recorded for `exact`.
        answer, sample = baseline.answer, baseline.answer.sample
        answer.failures = sorted({*answer.failures, *failures_in(sample)})
        answer.pinned, answer.sample = pins(case, sample) if answer.body in DATA else {}, None
        answer.pinned = {} if answer.hashes else answer.pinned  # they may be stand-ins
        answer.hashes, baseline.format = {}, 1  # so that recording writes it again
    return baseline


def read_observed(case: ProbeCase) -> ObservedBaseline:
    """Read an observed case's baseline, which watches nothing if there is no file.

    Raises CaseAborted.
    """
    assert case.spec.observe
    agent = case.spec.observe.agent
    baseline = _read(case, ObservedBaseline) or ObservedBaseline(agent=agent, tools={})
    if baseline.agent != agent:
        raise outdated(case, f'the baseline is of another agent, "{baseline.agent}"')
    for watched in baseline.tools.values():
        shape_of(case, watched)
    return baseline


def shape_of(case: ProbeCase, expected: Expected | Watched) -> Shape:
    """The shape that is expected.

    Cases share the result, so it must not be changed. Raises CaseAborted.
    """
    try:
        return _shared_shape(tuple(expected.shape.items()))
    except ValueError as error:
        raise unreadable(case, str(error)) from None


@lru_cache(maxsize=64)
def _shared_shape(lines: tuple[tuple[str, str], ...]) -> Shape:
    return read_shape(dict(lines))


def _read(case: ProbeCase, kind: type[T]) -> T | None:
    try:
        with open(case.file, "rb", buffering=0) as file:
            data = file.read() if os.fstat(file.fileno()).st_size <= _MAX_BYTES else None
        if data is None or _is_too_large(data):
            raise ValueError(_TOO_LARGE)
        return msgspec.convert(_parse(data.decode(json.detect_encoding(data)), case), kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise unreadable(case, error.strerror) from None
    except UnicodeError:
        raise unreadable(case, "it is not saved as UTF-8 or UTF-16") from None
    except (ValueError, RecursionError) as error:
        raise unreadable(case, str(error)) from None


def _is_too_large(data: bytes) -> bool:
    return len(data) > _MAX_BYTES or holds_over(data, MAX_TRACE_ITEMS)


def _parse(text: str, case: ProbeCase) -> Any:
    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            _refuse_repeated_keys(text)
        return found

    content = json.loads(text, object_pairs_hook=as_dict)
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > FORMAT:
        message = f"{shown(case.file)} has format {version}; this dejarun reads {FORMAT}"
        raise NewerFormat(notice("baseline_unreadable", message, "Upgrade dejarun."), "error")
    if version not in range(1, FORMAT + 1):
        raise ValueError(f'it does not hold "format": {FORMAT}')
    return content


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


def unreadable(case: ProbeCase, reason: str | None) -> CaseAborted:
    message = f"{shown(case.file)} is not a baseline: {reason}"
    remedy = f"Restore it, or record it again: {case.command}"
    return no_verdict("error", "baseline_unreadable", message, remedy)


def outdated(case: ProbeCase, message: str) -> CaseAborted:
    return no_verdict("error", "baseline_outdated", message, f"Record it again: {case.command}")


def as_text(baseline: Baseline | ObservedBaseline) -> str:
    text = json.dumps(msgspec.to_builtins(baseline), indent=2, ensure_ascii=False) + "\n"
    # A lone surrogate comes out as the escape that JSON has for it.
    return text.encode(errors="backslashreplace").decode()


def write_baseline(file: Path, text: str) -> None:
    data = text.encode()
    if _is_too_large(data):
        raise ConfigError(f"{shown(file)} cannot be written: {_TOO_LARGE}. Watch a smaller answer.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, data, 0o666)
    except OSError as error:
        raise ConfigError(
            f"{shown(file)} cannot be written ({error.strerror}). Check its folder and the disk."
        ) from None
