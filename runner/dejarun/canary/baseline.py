"""Baselines say what a case's answer should be like. This module reads, writes and learns them."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import replace

from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import CaseAborted, failure, no_verdict, notice
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import DATA, BodyKind, LiveResponse, Sample
from dejarun.canary.shape import Shape, covers, learn, learn_xml, shared_shape
from dejarun.canary.signals import failures_in, looks_like_error, refusal, sign_in_page
from dejarun.common.diff import ABSENT, Change, changes, describe_changes
from dejarun.common.files import write_atomically
from dejarun.common.paths import JsonPath, format_path, parse_path, select
from dejarun.common.text import shorten
from dejarun.config.document import shown
from dejarun.config.specs.fields import compile_pattern
from dejarun.errors import ConfigError
from dejarun.redaction.stand_ins import IN_TEXT
from dejarun.trace.sizes import MAX_TRACE_ITEMS, holds_over

T = TypeVar("T", "Baseline", "ObservedBaseline")

FORMAT = 2
IGNORED = "(ignored)"
_MAX_BYTES = 64 * 2**20
_TOO_LARGE = f"it is over the limit of {_MAX_BYTES // 2**20} MiB or {MAX_TRACE_ITEMS:,} items"
_WORD = r"""[^\s"',;&<>]+"""
_TOKEN = re.compile(r'("(?:[^"\\]++|\\.)*+")(\s*:)?|[{}]')


class Expected(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """What one response, or a tool's result, is expected to be like."""

    status: int | None = None
    media_types: list[str] = []
    redirects_to: list[str] = []
    body: BodyKind
    looks_like_error: bool = False  # recorded with --force
    failures: list[str] = []  # keys, such as "errors", that showed a failure when it was recorded
    shape: dict[str, str] = {}
    pinned: dict[str, list[Any]] = {}  # under `shape`: the values at each path of `same`
    # Under `exact` and `text`: a JSON value, lines of text, or the SHA-256 of other bytes.
    sample: Any = None
    hashes: dict[str, str] = {}  # hashes of the personal data hidden in the sample, by path

    @property
    def tree(self) -> Shape:
        return shared_shape(tuple(self.shape.items()))


class _Listing(msgspec.Struct):
    """The form of the sample in an MCP server's baseline."""

    tools: dict[str, dict[str, Any]]
    prompts: dict[str, dict[str, Any]]


class Baseline(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """The contents of a baseline file."""

    format: int
    request: dict[str, Any]
    origin: str | None = None  # set only if the case's URL gives it without a variable
    latency_ms: int = 0
    robots: list[str] | None = None  # digests; None if robots.txt was not consulted
    robots_lines: list[str] = []  # its directives, for a diff
    reads_xml: bool = False  # false in older baselines, which read XML as text or HTML
    signals: list[str] = []
    ignored_text: list[str] = []  # patterns already removed from the sample
    answer: Expected
    http: dict[str, Expected] = {}  # the HTTP answers inside a tool, by endpoint

    def parts(self) -> list[Expected]:
        return [self.answer, *self.http.values()]


class RunStamp(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A production run, and the versions of our own code in it."""

    id: str
    started: Annotated[datetime, msgspec.Meta(tz=True)]
    release: str | None = None
    schema: str | None = None  # the tool's hash


class Watched(msgspec.Struct, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """The learned results of one tool in production, or of one endpoint that it calls."""

    shape: dict[str, str]  # the paths that nearly every result had
    may_be_empty: bool = False  # some results were {}
    calls: int
    failed: int  # how many of those calls failed
    last_run: RunStamp  # the newest run that it was learned from


class ObservedBaseline(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The contents of an observed canary's baseline file."""

    format: int = FORMAT
    agent: str
    tools: dict[str, Watched]

    def parts(self) -> list[Watched]:
        return list(self.tools.values())


class NewerFormat(CaseAborted):
    """Raised for a baseline that a later release wrote, which is never overwritten."""


def read_baseline(case: ProbeCase) -> Baseline:
    """Read a case's baseline. Raises CaseAborted if it is missing or damaged."""
    if (baseline := _read(case, Baseline)) is None:
        message = f'"{case.name}" has no baseline; record one with: {case.command}'
        raise no_verdict("error", "no_baseline", message, "Then review it and commit it.")
    answer, sample = baseline.answer, baseline.answer.sample
    if case.holds_no_sample and sample is not None:  # it is of format 1, or was made for `exact`
        answer.failures = sorted({*answer.failures, *failures_in(sample)})
        # With hashes, the sample's values may be stand-ins.
        answer.pinned = pins(case, sample) if answer.body in DATA and not answer.hashes else {}
        answer.sample, answer.hashes = None, {}
        baseline.format = 1  # so that recording writes it again
    return baseline


def usable_baseline(case: ProbeCase, redactor: CaseRedactor) -> Baseline:
    """Read a baseline that a sample can be compared with.

    Raises CaseAborted if it is missing, is damaged or no longer fits the case.
    """
    baseline = read_baseline(case)
    request = baseline.request if case.request == baseline.request else redactor.request()
    if baseline.format == 1:
        request = as_once_redacted(baseline.request, case.request, request)
    if request != baseline.request:
        edits = describe_changes(list(changes(baseline.request, request))).replace("\n", "; ")
        raise _outdated(case, f"the baseline is of another request ({edits})")
    answer = baseline.answer
    has_no_value = answer.body == "empty" or "null" in answer.shape.get("$", "")
    if case.spec.compare == "exact" and answer.sample is None and not has_no_value:
        raise _outdated(case, 'the baseline was recorded for "compare: shape", and holds no body')
    if set(baseline.ignored_text) - set(case.spec.ignore_text):
        raise _outdated(case, "the baseline lacks text that the case no longer ignores")
    if set(case.spec.ignore_text) - set(baseline.ignored_text) and answer.hashes:
        message = "the baseline hides personal data in text that the case may now ignore"
        raise _outdated(case, message)
    is_lines = answer.body == "text" and not case.holds_no_sample
    try:
        msgspec.convert(
            answer.sample, _Listing if case.spec.mcp else list[str] if is_lines else Any
        )
    except msgspec.ValidationError as error:
        raise _unreadable(case, f'its "sample" is damaged ({error})') from None
    return baseline


def read_observed(case: ProbeCase) -> ObservedBaseline:
    """Read an observed case's baseline, which watches nothing if there is no file.

    Raises CaseAborted.
    """
    assert case.spec.observe
    agent = case.spec.observe.agent
    baseline = _read(case, ObservedBaseline) or ObservedBaseline(agent=agent, tools={})
    if baseline.agent != agent:
        raise _outdated(case, f'the baseline is of another agent, "{baseline.agent}"')
    return baseline


def _read(case: ProbeCase, kind: type[T]) -> T | None:
    try:
        with open(case.file, "rb", buffering=0) as file:
            data = file.read() if os.fstat(file.fileno()).st_size <= _MAX_BYTES else None
        if data is None or _is_too_large(data):
            raise ValueError(_TOO_LARGE)
        baseline = msgspec.convert(_parse(data.decode(json.detect_encoding(data)), case), kind)
        for part in baseline.parts():
            shared_shape(tuple(part.shape.items()))  # raises ValueError if a line is damaged
        return baseline
    except FileNotFoundError:
        return None
    except OSError as error:
        raise _unreadable(case, error.strerror) from None
    except UnicodeError:
        raise _unreadable(case, "it is not saved as UTF-8 or UTF-16") from None
    except (ValueError, RecursionError) as error:
        raise _unreadable(case, str(error)) from None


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


def _unreadable(case: ProbeCase, reason: str | None) -> CaseAborted:
    message = f"{shown(case.file)} is not a baseline: {reason}"
    remedy = f"Restore it, or record it again: {case.command}"
    return no_verdict("error", "baseline_unreadable", message, remedy)


def _outdated(case: ProbeCase, message: str) -> CaseAborted:
    return no_verdict("error", "baseline_outdated", message, f"Record it again: {case.command}")


def as_text(baseline: Baseline | ObservedBaseline) -> str:
    text = json.dumps(msgspec.to_builtins(baseline), indent=2, ensure_ascii=False) + "\n"
    # A lone surrogate is written as its JSON escape.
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


def pins(case: ProbeCase, value: Any) -> dict[str, list[Any]]:
    """The distinct values at each path of `same`."""
    value = blanked(value, case.ignore)
    found = {format_path(path): [each for _, each in select(value, path)] for path in case.same}
    return {path: _distinct(values) for path, values in found.items() if values}


def value_changes(case: ProbeCase, fixed: Any, value: Any) -> list[Change]:
    """Compare an answer with `fixed`, which is the sample under `exact`, or else the pins."""
    if case.spec.compare == "exact":
        return list(changes(_whole(case.unignored(fixed)), _whole(case.unignored(value))))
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


def text_digest(case: ProbeCase, lines: list[str]) -> str:
    return digest(lines if case.spec.compare == "exact" else " ".join(lines))


def hashes_of(value: Any, anonymous: Any, path: JsonPath = ()) -> Iterator[tuple[str, str]]:
    """Yield the path and digest of each part of a value that is hidden in its anonymous copy."""
    if type(value) is type(anonymous) is dict and value.keys() == anonymous.keys():
        for key in value:
            yield from hashes_of(value[key], anonymous[key], (*path, key))
    elif type(value) is type(anonymous) is list and len(value) == len(anonymous):
        for index, pair in enumerate(zip(value, anonymous, strict=True)):
            yield from hashes_of(*pair, (*path, index))
    elif value != anonymous:
        yield format_path(path), digest(value)


def with_stand_ins(value: Any, sample: Any, hashes: dict[str, str]) -> Any:
    """Copy a value, putting in the sample's stand-in wherever the hash shows no change."""
    holder = [deepcopy(value) if hashes else value]
    for text, known in hashes.items():
        path = (0, *parse_path(text))
        for (_, now), (_, was) in zip(select(holder, path), select([sample], path), strict=False):
            if digest(now) == known:
                next(select(holder, path[:-1]))[1][path[-1]] = was
    return holder[0]


def as_once_redacted(stored: Any, raw: Any, redacted: Any) -> Any:
    """A copy of `redacted` that has a format 1 baseline's values wherever only redaction differs.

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


def kept_of(case: ProbeCase, raw: Any, *steps: Callable[[Any], Any]) -> Any:
    """An answer with its ignored values blanked, and the rest redacted by each step in turn.

    A step also sees the whole answer, so that an ignored name or secret is hidden elsewhere too.
    """
    value = blanked(raw, case.ignore)
    for hide in steps:
        value = blanked(hide([value, raw])[0], case.ignore) if case.ignore else hide(value)
    return value


def _blank(value: Any, path: JsonPath) -> Any:
    if not path:
        return IGNORED
    places = list(select(value, path[:1]))
    copy = value.copy() if places else value
    for (key,), item in places:
        copy[key] = _blank(item, path[1:])
    return copy


def refuse_errors(case: ProbeCase, sample: Sample, *, force: bool) -> None:
    """Raise CaseAborted for an error page, which as a baseline would always pass."""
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
        robots_lines=redactor.lines(last.robots_lines()),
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
        value = kept_of(case, answer.value, redactor.value)
        if case.holds_no_sample:
            return replace(expected, pinned=pins(case, value))
        sample = kept_of(case, answer.value, redactor.value, redactor.anonymous)
        return replace(expected, sample=sample, hashes=dict(hashes_of(value, sample)))
    if case.holds_no_sample:
        return expected
    if answer.kind != "text":
        return replace(expected, sample=answer.value)
    lines = redactor.lines(answer.value)
    sample = redactor.lines(lines, anonymous=True)
    hashes = {"$": text_digest(case, lines)} if sample != lines else {}
    return replace(expected, sample=sample, hashes=hashes)
