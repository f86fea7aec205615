"""Learn a baseline from samples."""

import math
import re
from collections.abc import Iterator

from msgspec.structs import replace

from dejarun.canary.baseline.compare import (
    anonymous_lines,
    redacted_lines,
    robots_lines,
    text_digest,
)
from dejarun.canary.baseline.file import FORMAT, Baseline, Expected, shape_of
from dejarun.canary.baseline.shape import learn, learn_xml
from dejarun.canary.baseline.values import blanked, fixed_values, hashes_of, pins, value_changes
from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import CaseAborted, failure, notice
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response.reading import DATA, LiveResponse, Sample
from dejarun.canary.response.signals import failures_in, looks_like_error, refusal, sign_in_page
from dejarun.common.paths import format_path
from dejarun.common.results import Finding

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
