"""Compare a sample with its baseline."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from dejarun.canary.baseline import Baseline, Expected, outdated, shape_of, unreadable
from dejarun.canary.mcp import compare_listings, is_listing
from dejarun.canary.shape import (
    compare_shape,
    compare_xml,
    has_fields,
    type_of,
)
from dejarun.canary.baseline import (
    as_once_redacted,
    blanked,
    digest,
    value_changes,
    with_stand_ins,
)
from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import breaking, notice
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.page import describe_edit, less_patterns, same_words
from dejarun.canary.response import DATA, LiveResponse, Sample
from dejarun.canary.signals import (
    SIGN_IN_PATH,
    challenge,
    failures_in,
    looks_like_error,
    refusal,
    sign_in_page,
    status_finding,
)
from dejarun.common.diff import ABSENT, Change, brief
from dejarun.common.paths import JsonPath, format_path, parse_path, select, without
from dejarun.common.results import Finding

SLOWER_BY = 5
SLOW_FROM_MS = 1000
_MOST_ILLUSTRATED = 50

_BODIES = {
    "json": "JSON",
    "xml": "XML",
    "text": "text",
    "bytes": "neither JSON nor text",
    "empty": "empty",
}


def compare(
    case: ProbeCase, baseline: Baseline, sample: Sample, redactor: CaseRedactor
) -> list[Finding]:
    found: list[Finding] = []
    if sample.answer and case.spec.mcp:
        found += _listing(case, baseline, sample.answer.value, redactor)
    elif sample.answer:
        expected = baseline.answer
        if sample.answer.is_html and case.spec.url and SIGN_IN_PATH.fullmatch(case.url.path):
            expected = replace(expected, looks_like_error=True)  # the form is what it watches
        found += _responses(expected, [sample.answer], lenient=case.spec.compare == "shape")
        if _is_comparable(baseline.answer, sample.answer, found):
            found += _values(case, baseline, sample.answer, redactor)
            if case.spec.compare == "shape" and not any(x.severity == "breaking" for x in found):
                found += _error_in_disguise(baseline.answer, sample.answer)
            found = _with_failures(case, baseline.answer, [sample.answer], found)
        found += _latency(baseline.latency_ms, sample.seconds * 1000)
    found += _origin(baseline.origin, case.literal_origin, redactor)
    inside = _exchanges(case, baseline, sample, redactor)
    if not baseline.reads_xml and sample.answer and sample.answer.is_xml:
        message = "the baseline is from before XML was parsed, and sees less of it"
        found.append(notice("little_to_compare", message, f"Record it again: {case.command}"))
    return [*found, *inside, *_terms(baseline, sample, redactor), *sample.warnings]


def without_echoes(findings: list[Finding], tool: str | None = None) -> list[Finding]:
    """What a tool passes on from its HTTP is one change, and its endpoint is the place to name."""
    told = {_gist(finding) for finding in findings if finding.path and finding.source != tool}
    return [x for x in findings if x.source != tool or not told or _gist(x) not in told]


def _gist(finding: Finding) -> tuple[str, JsonPath]:
    named = [step for step in parse_path(finding.path or "$") if isinstance(step, str)]
    return finding.code, tuple(named[-1:])


def _listing(
    case: ProbeCase, baseline: Baseline, raw: Any, redactor: CaseRedactor
) -> list[Finding]:
    if not is_listing(known := baseline.answer.sample):
        raise unreadable(case, '"sample" should hold "tools" and "prompts"')
    live = redactor.strings(raw)
    live = as_once_redacted(known, raw, live) if baseline.format == 1 else live
    for path in case.ignore:
        known, live = without(known, path), without(live, path)
    return list(compare_listings(known, live))


def _with_failures(
    case: ProbeCase, expected: Expected, answers: list[LiveResponse], found: list[Finding]
) -> list[Finding]:
    """Adds what reports a failure under a good status, and what the case pins as absent."""
    if any(finding.code == "error_page" for finding in found):
        return found
    known = {*expected.failures, *failures_in(expected.sample)}
    new: dict[str, Finding] = {}
    for answer in answers:
        for path in case.absent if not answer.endpoint else ():
            if present_at(answer.value, path):
                place = format_path(path)
                message = f"{place} is there, and the case pins it as absent"
                new[place] = breaking("field_present", message, path=place)
        for key, said in failures_in(answer.value).items():
            if not (key in known or expected.looks_like_error or (key,) in case.ignore):
                remedy = f'Check the service. To allow this, list $.{key} under "ignore".'
                new[f"$.{key}"] = breaking("reported_failure", said, remedy, path=f"$.{key}")
    found = [x for x in found if not (x.code == "field_added" and x.path in new)]
    told = {finding.path for finding in found if finding.severity == "breaking"}
    return [*(new[place] for place in new if place not in told), *found]


def present_at(value: Any, path: JsonPath) -> bool:
    """Whether a path leads to anything other than null, an empty list or an empty object."""
    return any(found not in (None, [], {}) for _, found in select(value, path))


def _responses(
    expected: Expected, answers: list[LiveResponse], lenient: bool = True
) -> Iterator[Finding]:
    """Gives the first fault of each answer, since an error page's body says nothing more."""
    for answer in answers:
        if answer.redirected_to and answer.redirected_to not in expected.redirects_to:
            yield breaking("redirected", f"it now redirects to {answer.redirected_to}")
        if finding := _envelope(expected, answer, lenient):
            yield finding


def _envelope(expected: Expected, answer: LiveResponse, lenient: bool) -> Finding | None:
    if answer.status:
        if finding := challenge(answer):
            return finding
        was = expected.status or 200
        if answer.status // 100 != was // 100 or (was >= 400 and answer.status != was):
            return status_finding(answer, was)
        if not expected.looks_like_error and (finding := sign_in_page(answer)):
            return finding
        if (media := answer.media_type) not in expected.media_types:
            known = " or ".join(filter(None, expected.media_types)) or "none"
            message = f"the media type changed from {known} to {media or 'none'}"
            return breaking("media_type_changed", message)
    if answer.flaw or answer.kind == expected.body:
        return answer.flaw
    message = f"the body was {_BODIES[expected.body]} and is now {_BODIES[answer.kind]}"
    return (notice if expected.body == "empty" and lenient else breaking)(
        "body_unparseable", message
    )


def _is_comparable(expected: Expected, answer: LiveResponse, found: list[Finding]) -> bool:
    return answer.kind == expected.body and all(item.code == "redirected" for item in found)


def _values(
    case: ProbeCase, baseline: Baseline, answer: LiveResponse, redactor: CaseRedactor
) -> Iterator[Finding]:
    expected, mode = baseline.answer, case.spec.compare
    if answer.kind in DATA:
        if mode == "shape":
            yield from _shapes(case, expected, [answer], redactor)
        if mode == "exact" or case.spec.same:
            yield from _pinned(case, baseline, answer.value, redactor)
    elif mode == "shape":
        return
    elif answer.kind == "text":
        yield from _text(case, baseline, answer.value, redactor)
    elif answer.value != expected.sample:
        yield breaking("value_changed", "the body's bytes changed")


def _error_in_disguise(expected: Expected, answer: LiveResponse) -> Iterator[Finding]:
    """Report an answer that looks like an error page.

    A page or a map has no field whose loss would give an error away.
    """
    if (answer.kind in DATA and has_fields(expected.shape)) or expected.looks_like_error:
        return
    if looks_like_error(answer):
        remedy = "Check the service. If this is an answer to expect, record it with --force."
        yield breaking("error_page", "the answer looks like an error", remedy)


def _shapes(
    case: ProbeCase, expected: Expected, answers: list[LiveResponse], redactor: CaseRedactor
) -> list[Finding]:
    values = [answer.value for answer in answers]
    found = (compare_xml if expected.body == "xml" else compare_shape)(
        shape_of(case, expected), values, case.ignore
    )
    # A baseline never names a private key, so such a key would be new for ever.
    is_private = redactor.private_keys(values)
    found = [
        x
        for x in found
        if x.code != "field_added" or not is_private(str(parse_path(x.path or "$")[-1]))
    ]
    return [_illustrated(x, expected, values, redactor) for x in found[:_MOST_ILLUSTRATED]] + found[
        _MOST_ILLUSTRATED:
    ]


def _illustrated(
    finding: Finding, expected: Expected, values: list[Any], redactor: CaseRedactor
) -> Finding:
    """Adds the type that the field had, and the value that it has."""
    if finding.severity != "breaking":
        return finding
    place = finding.path or "$"
    was = expected.shape.get(place, "…")
    lines = [f"- {place}: {was}"]
    if finding.code == "now_null":
        lines.append(f"+ {place}: null")
    elif finding.code == "type_changed":
        there = redactor.anonymous_at(values, parse_path(place))
        now = max(there, key=lambda value: type_of(value) not in was, default="…")
        lines.append(f"+ {place}: {brief(now)}")
    return replace(finding, detail="\n".join(lines))


def _text(
    case: ProbeCase, baseline: Baseline, lines: list[str], redactor: CaseRedactor
) -> Iterator[Finding]:
    known = baseline.answer.sample
    if not isinstance(known, list) or not all(isinstance(line, str) for line in known):
        raise unreadable(case, '"sample" should be a list of lines')
    added = [item for item in case.spec.ignore_text if item not in baseline.ignored_text]
    if added and baseline.answer.hashes:
        raise outdated(
            case, "the baseline hides personal data in text that the case may now ignore"
        )
    known = less_patterns(known, added)
    alike = list.__eq__ if case.spec.compare == "exact" else same_words
    if alike(known, lines):
        return
    shown = redacted_lines(lines, redactor)
    if baseline.format == 1:
        shown = as_once_redacted(known, lines, shown)
    if alike(known, shown) or baseline.answer.hashes.get("$") == text_digest(case, shown):
        return
    if baseline.format > 1 and alike(known, shown := anonymous_lines(shown, redactor)):
        yield breaking("text_changed", "personal data in the text changed, such as a phone number")
    else:
        yield breaking("text_changed", "the text changed", detail=describe_edit(known, shown))


def redacted_lines(lines: list[str], redactor: CaseRedactor) -> list[str]:
    """Redact the lines as one text, since a private key runs over many lines."""
    return str(redactor.value("\n".join(lines))).split("\n") if lines else []


def anonymous_lines(lines: list[str], redactor: CaseRedactor) -> list[str]:
    return str(redactor.anonymous("\n".join(lines))).split("\n") if lines else []


def text_digest(case: ProbeCase, lines: list[str]) -> str:
    return digest(lines if case.spec.compare == "exact" else " ".join(lines))


def _pinned(case: ProbeCase, baseline: Baseline, raw: Any, redactor: CaseRedactor) -> list[Finding]:
    expected, is_exact = baseline.answer, case.spec.compare == "exact"
    fixed = expected.sample if is_exact else expected.pinned
    # A difference may be only the baseline's redaction, and is never shown without it.
    if not value_changes(case, fixed, raw):
        return []
    value = redactor.value(raw := blanked(raw, case.ignore))
    if not is_exact:
        return [_changed(change) for change in value_changes(case, fixed, value)]
    if baseline.format == 1:
        now = as_once_redacted(fixed, raw, value)
    else:
        now = with_stand_ins(value, fixed, expected.hashes)
    found = value_changes(case, fixed, now)
    anonymous = redactor.anonymous(value) if found else None
    for path in case.ignore:
        anonymous = without(anonymous, path)
    return [_changed(_without_people(change, anonymous)) for change in found]


def _without_people(change: Change, anonymous: Any) -> Change:
    """Take the personal data out of a change, cutting its path short at a personal key."""
    path = change.path
    if change.after is ABSENT:
        return change
    while not (there := [value for _, value in select(anonymous, path)]):
        path = path[:-1]
    return Change(path, change.before if path == change.path else there[0], there[0])


def _changed(change: Change) -> Finding:
    place = format_path(change.path)
    message = f"{place} changed from {brief(change.before)} to {brief(change.after)}"
    if brief(change.before, 10**6) == brief(change.after, 10**6):
        message = f"{place} changed; it is personal data, so it is not shown"
    is_long = "…" in message
    return breaking(
        "value_changed", message, path=place, detail=change.describe() if is_long else None
    )


def _exchanges(
    case: ProbeCase, baseline: Baseline, sample: Sample, redactor: CaseRedactor
) -> Iterator[Finding]:
    asked = set()
    for endpoint, answers in sample.by_endpoint().items():
        endpoint = endpoint if endpoint in baseline.http else redactor.value(endpoint)
        asked.add(endpoint)
        if expected := baseline.http.get(endpoint):
            found = list(_responses(expected, answers))
            if not found and expected.body in DATA:
                found = _with_failures(
                    case, expected, answers, _shapes(case, expected, answers, redactor)
                )
        else:
            found = [notice("requests_changed", "the tool did not ask for this before")]
            found += filter(None, map(refusal, answers))
        yield from (at_source(item, endpoint) for item in found)
    if sample.answer:
        for endpoint in sorted(baseline.http.keys() - asked):
            yield at_source(
                notice("requests_changed", "the tool no longer asks for this"), endpoint
            )


def at_source(finding: Finding, source: str) -> Finding:
    return replace(finding, message=f"{source}: {finding.message}", source=source)


def _origin(was: str | None, now: str | None, redactor: CaseRedactor) -> Iterator[Finding]:
    if was and now and was != now and was != redactor.value(now):
        yield notice("origin_changed", f"the baseline was recorded at {was}, not {now}")


def _latency(usual: int, now: float) -> Iterator[Finding]:
    if now > max(usual * SLOWER_BY, SLOW_FROM_MS):
        yield notice("slow", f"it took {now:,.0f} ms; the baseline took up to {usual:,} ms")


def robots_lines(sample: Sample, redactor: CaseRedactor) -> list[str]:
    lines = [line for text in sample.robots.values() for line in text.split("\n") if line]
    return redacted_lines(lines, redactor)


def _terms(baseline: Baseline, sample: Sample, redactor: CaseRedactor) -> Iterator[Finding]:
    consulted = sample.answer and sample.robots_digests is not None and baseline.robots is not None
    if consulted and sample.robots_digests != baseline.robots:
        files = " and ".join(f"{origin}/robots.txt" for origin in sample.robots)
        detail = describe_edit(baseline.robots_lines, robots_lines(sample, redactor))
        if baseline.robots and not baseline.robots_lines:
            detail = f"The baseline holds only its digest. It now reads:\n{detail}"
        message = f"{files or 'robots.txt'} changed, and still allows this request"
        yield replace(notice("robots_changed", message), detail=detail)
    for signal in sample.signals:
        if signal not in baseline.signals and redactor.value(signal) not in baseline.signals:
            remedy = "Check that your agent's use of this content is still allowed."
            yield notice("usage_signal", f'the site now states "{signal}"', remedy)
