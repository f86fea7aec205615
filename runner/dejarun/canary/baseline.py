"""A baseline: what a case's answer is expected to be like, its file, and how it is learned."""

import json
import os
import re
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from dejarun.canary.shape import Shape, read_shape
from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import CaseAborted, no_verdict, notice
from dejarun.canary.response import DATA, BodyKind
from dejarun.canary.signals import failures_in
from dejarun.common.files import write_atomically
from dejarun.common.text import shorten
from dejarun.config.document import shown
from dejarun.errors import ConfigError
from dejarun.trace.sizes import MAX_TRACE_ITEMS, holds_over
import hashlib
import json
import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from dejarun.canary.shape import covers
from dejarun.canary.cases import ProbeCase
from dejarun.canary.page import compile_pattern
from dejarun.common.diff import ABSENT, Change, changes
from dejarun.common.paths import JsonPath, format_path, parse_path, select, without
from dejarun.redaction.stand_ins import IN_TEXT
import math
import re
from collections.abc import Iterator

from msgspec.structs import replace

from dejarun.canary.compare import (
    anonymous_lines,
    redacted_lines,
    robots_lines,
    text_digest,
)
from dejarun.canary.shape import learn, learn_xml
from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import CaseAborted, failure, notice
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import DATA, LiveResponse, Sample
from dejarun.canary.signals import failures_in, looks_like_error, refusal, sign_in_page
from dejarun.common.paths import format_path
from dejarun.common.results import Finding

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


_WORD = r"""[^\s"',;&<>]+"""


def pins(case: ProbeCase, value: Any) -> dict[str, list[Any]]:
    """The distinct values at each path of `same`."""
    value = blanked(value, case.ignore)
    found = {format_path(path): [each for _, each in select(value, path)] for path in case.same}
    return {path: _distinct(values) for path, values in found.items() if values}


def fixed_values(case: ProbeCase, value: Any) -> Any:
    """What `value_changes` compares a later answer with."""
    return value if case.spec.compare == "exact" else pins(case, value)


def value_changes(case: ProbeCase, fixed: Any, value: Any) -> list[Change]:
    if case.spec.compare == "exact":
        for path in case.ignore:
            fixed, value = without(fixed, path), without(value, path)
        return list(changes(_whole(fixed), _whole(value)))
    found: list[Change] = []
    now = pins(case, value)
    for path in case.same:
        # What is ignored may have been added since the baseline was recorded.
        inside = [each[len(path) :] for each in case.ignore if covers(each[: len(path)], path)]
        old = _distinct([blanked(each, inside) for each in fixed.get(format_path(path), [])])
        new = now.get(format_path(path), [])
        if ... not in path:
            found += changes(old[0] if old else ABSENT, new[0] if new else ABSENT, path)
        elif (new or not _is_emptied(value, path)) and any(changes(old, new)):
            found.append(Change(path, old, new))
    return found


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(_whole(value), sort_keys=True).encode()).hexdigest()[:16]


def hashes_of(value: Any, anonymous: Any, path: JsonPath = ()) -> Iterator[tuple[str, str]]:
    """The path and digest of each part of a value that its anonymous copy hides."""
    if type(value) is type(anonymous) is dict and value.keys() == anonymous.keys():
        for key in value:
            yield from hashes_of(value[key], anonymous[key], (*path, key))
    elif type(value) is type(anonymous) is list and len(value) == len(anonymous):
        for index, pair in enumerate(zip(value, anonymous, strict=True)):
            yield from hashes_of(*pair, (*path, index))
    elif value != anonymous:
        yield format_path(path), digest(value)


def with_stand_ins(value: Any, sample: Any, hashes: dict[str, str]) -> Any:
    """A copy that has the sample's stand-ins wherever the hash shows that nothing changed."""
    holder = [deepcopy(value) if hashes else value]
    for text, known in hashes.items():
        path = (0, *parse_path(text))
        for (_, now), (_, was) in zip(select(holder, path), select([sample], path), strict=False):
            if digest(now) == known:
                next(select(holder, path[:-1]))[1][path[-1]] = was
    return holder[0]


def as_once_redacted(stored: Any, raw: Any, redacted: Any) -> Any:
    """`redacted`, but as a baseline of format 1 has it wherever only their redaction differs.

    Earlier rules hid some values that today's leave, and left some that today's hide.
    """
    if type(stored) is type(raw) is type(redacted) is dict:
        return {
            key: as_once_redacted(stored[key], raw.get(key, item), item) if key in stored else item
            for key, item in redacted.items()
        }
    if type(stored) is type(raw) is type(redacted) is list:
        raw = raw if len(raw) == len(redacted) else redacted  # a private key's lines became one
        fitted = list(map(as_once_redacted, stored, raw, redacted))
        return fitted + redacted[len(fitted) :]
    if isinstance(stored, dict | list) or not IN_TEXT.search(text := str(stored)):
        return redacted if any(changes(_whole(stored), _whole(raw))) else stored
    parts, position = [], 0
    for found in IN_TEXT.finditer(text):
        word = f"{_WORD}(?:@|%40){_WORD}" if "example" in found[0].lower() else _WORD
        parts += [re.escape(text[position : found.start()]), word]
        position = found.end()
    pattern = compile_pattern(_encodable("".join([*parts, re.escape(text[position:])])))
    scalars = [str(each) for each in (raw, redacted) if type(each) in (str, int)]
    return stored if any(pattern.fullmatch(_encodable(each)) for each in scalars) else redacted


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _is_emptied(value: Any, path: JsonPath) -> bool:
    stars = [index for index, step in enumerate(path) if step is ...]
    return not any(True for _ in select(value, path[: stars[-1] + 1]))


def _distinct(values: list[Any]) -> list[Any]:
    """The distinct values, sorted, so that neither the order nor the number of items counts."""
    texts = {json.dumps(_whole(value), sort_keys=True) for value in values}
    return [json.loads(text) for text in sorted(texts)]


def _whole(value: Any) -> Any:
    """Turn 1.0 into 1 throughout a value, since JSON has one kind of number."""
    if isinstance(value, dict):
        return {key: _whole(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def blanked(value: Any, paths: list[JsonPath]) -> Any:
    """Replace ignored values with a placeholder, so that they are not stored or compared."""
    for path in paths:
        value = _blank(value, path)
    return value


def _blank(value: Any, path: JsonPath) -> Any:
    if not path:
        return "(ignored)"
    places = list(select(value, path[:1]))
    copy = value.copy() if places else value
    for (key,), item in places:
        copy[key] = _blank(item, path[1:])
    return copy


OPENAPI_BLINDNESS = (
    "in an OpenAPI document, shape misses most breaking changes, such as a newly required "
    "parameter or a narrowed enum"
)


def is_openapi(answer: LiveResponse) -> bool:
    if answer.kind == "json":
        keys = answer.value.keys() if isinstance(answer.value, dict) else set()
    else:  # YAML
        keys = set(re.findall(r"""^["']?(\w+)["']?:""", answer.text(), re.MULTILINE))
    return bool(keys & {"openapi", "swagger"} and keys & {"paths", "webhooks", "components"})


def refuse_errors(case: ProbeCase, sample: Sample, *, force: bool) -> None:
    """Raise CaseAborted for an error page, which as a baseline would pass for ever."""
    if sample.aborted:
        raise CaseAborted(*sample.aborted)
    assert sample.answer
    if finding := refusal(sample.answer):
        raise CaseAborted(finding)
    if force:
        return
    remedy = "If this is the answer to expect, add --force."
    inner = [response for response in sample.responses if response.endpoint]
    for answer in inner:
        redirect = 300 <= (answer.status or 0) < 400
        if not redirect and (finding := refusal(answer)):
            raise CaseAborted(replace(finding, remedy=remedy))
    for finding in filter(None, map(sign_in_page, [sample.answer, *inner])):
        raise CaseAborted(replace(finding, remedy=f"{finding.remedy} {remedy}"))
    if any(looks_like_error(answer) for answer in [sample.answer, *inner]):
        raise failure("error_page", "the answer looks like an error", remedy)
    if case.spec.selector and not sample.answer.value:
        message = f'what "{case.spec.selector}" selects has no text'
        remedy = f'To watch an attribute, name it: "{case.spec.selector}@href". {remedy}'
        raise failure("error_page", message, remedy)
    if case.spec.compare == "text" and not sample.answer.value:
        remedy = f"It may be drawn by JavaScript, which a canary does not run. {remedy}"
        raise failure("error_page", "the page has no visible text", remedy)


def learn_baseline(case: ProbeCase, samples: list[Sample], redactor: CaseRedactor) -> Baseline:
    answers = [sample.answer for sample in samples if sample.answer]
    exchanges: dict[str, list[LiveResponse]] = {}
    for sample in samples:
        for endpoint, found in sample.by_endpoint().items():
            exchanges.setdefault(redactor.value(endpoint), []).extend(found)
    origin, last = case.literal_origin, samples[-1]
    if case.spec.mcp:
        answer = Expected(body="json", sample=redactor.strings(answers[-1].value))
    else:
        answer = _with_values(case, _expected(answers, redactor), answers[-1], redactor)
    return Baseline(
        format=FORMAT,
        request=redactor.request(),
        origin=origin and redactor.value(origin),
        latency_ms=100 * math.ceil(10 * max(sample.seconds for sample in samples)),
        robots=last.robots_digests,
        signals=sorted({redactor.value(signal) for sample in samples for signal in sample.signals}),
        ignored_text=case.spec.ignore_text,
        robots_lines=robots_lines(last, redactor),
        reads_xml=any(each.was_parsed_as_xml for each in (*answers, *last.responses)),
        answer=answer,
        http={name: _expected(exchanges[name], redactor) for name in sorted(exchanges)},
    )


def _expected(answers: list[LiveResponse], redactor: CaseRedactor) -> Expected:
    last = answers[-1]
    if len({answer.kind for answer in answers} - {"empty"}) > 1:
        remedy = "Try again once the service is steady."
        raise failure("unsteady", "the samples are of different kinds", remedy)
    values = [answer.value for answer in answers if answer.kind in DATA]
    media_types = {answer.media_type for answer in answers if answer.status}
    hosts = {answer.redirected_to for answer in answers if answer.redirected_to}
    is_private = redactor.private_keys(values)
    shape = learn_xml(values) if last.kind == "xml" else learn(values, is_private)
    return Expected(
        status=last.status,
        media_types=redactor.value(sorted(media_types)),
        redirects_to=redactor.value(sorted(hosts)),
        body=last.kind,
        looks_like_error=any(looks_like_error(each) or sign_in_page(each) for each in answers),
        failures=sorted({key for value in values for key in failures_in(value)}),
        shape=shape.written() if last.kind in DATA else {},
    )


def _with_values(
    case: ProbeCase, expected: Expected, answer: LiveResponse, redactor: CaseRedactor
) -> Expected:
    if answer.kind in DATA and (case.spec.same or not case.holds_no_sample):
        value = redactor.value(blanked(answer.value, case.ignore))
        if case.holds_no_sample:
            return replace(expected, pinned=pins(case, value))
        sample = redactor.anonymous(value)
        return replace(expected, sample=sample, hashes=dict(hashes_of(value, sample)))
    if case.holds_no_sample:
        return expected
    if answer.kind != "text":
        return replace(expected, sample=answer.value)
    lines = redacted_lines(answer.value, redactor)
    sample = anonymous_lines(lines, redactor)
    hashes = {"$": text_digest(case, lines)} if sample != lines else {}
    return replace(expected, sample=sample, hashes=hashes)


def widened(case: ProbeCase, old: Baseline, new: Baseline) -> Baseline:
    """Allows whatever either allows. Pinned values are the new one's."""

    def both(before: Expected | None, after: Expected) -> Expected:
        if before is None or before.body != after.body:
            return after
        shape = shape_of(case, before).merged(shape_of(case, after))
        return replace(
            after,
            looks_like_error=before.looks_like_error or after.looks_like_error,
            failures=sorted({*before.failures, *after.failures}),
            media_types=sorted({*before.media_types, *after.media_types}),
            redirects_to=sorted({*before.redirects_to, *after.redirects_to}),
            shape=shape.written() if after.body in DATA else {},
        )

    http = old.http | {name: both(old.http.get(name), item) for name, item in new.http.items()}
    return replace(
        new,
        latency_ms=max(old.latency_ms, new.latency_ms),
        answer=both(old.answer, new.answer),
        http=dict(sorted(http.items())),
    )


def blind_spots(case: ProbeCase, baseline: Baseline, samples: list[Sample]) -> Iterator[Finding]:
    """Where this baseline will miss a change, or raise a false alarm."""
    first, last = samples[0].answer, samples[-1].answer
    assert first and last
    if case.spec.mcp:
        return
    if case.spec.compare == "shape" and is_openapi(last):
        yield notice("little_to_compare", OPENAPI_BLINDNESS, 'To see them: "compare: exact"')
        return
    if case.spec.compare == "shape" and last.kind not in DATA and case.spec.method != "HEAD":
        better = "text" if last.is_html else "exact"
        message = "the body is not JSON or XML, so only its status and media type are watched"
        yield notice("little_to_compare", message, f'To watch its content: "compare: {better}"')
    shape = baseline.answer.shape
    if case.spec.compare == "shape" and shape.get("$") in ("string", "null"):
        what = "nothing" if shape["$"] == "null" else "plain text"
        message = f"the answer is {what}, so an error message in its place would pass"
        yield notice("little_to_compare", message, 'To watch its content: "compare: text"')
    for path, types in shape.items():
        if "array" in types and last.kind == "json" and f"{path}[*]" not in shape:
            message = f"{path} was empty, so nothing is known of its items"
            remedy = f"When it has some: {case.command} --add"
            yield notice("little_to_compare", message, remedy, path=path)
    if last.kind in DATA:
        for change in value_changes(case, fixed_values(case, first.value), last.value)[:5]:
            place = format_path(change.path)
            remedy = 'This case will keep failing until you unpin it or list it under "ignore".'
            yield notice("unsteady", f"{place} differs between samples", remedy, path=place)
    elif case.spec.compare != "shape" and first.value != last.value:
        remedy = 'This case will keep failing. Narrow it with "selector" or "ignore_text".'
        yield notice("unsteady", "the body differs between samples", remedy)
