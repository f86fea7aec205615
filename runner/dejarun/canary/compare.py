"""Compare a sample with its baseline."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from dejarun.canary.baseline import (
    Baseline,
    Expected,
    as_once_redacted,
    blanked,
    kept_of,
    text_digest,
    value_changes,
    with_stand_ins,
)
from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import breaking, notice, path_of
from dejarun.canary.mcp import compare_listings
from dejarun.canary.page import describe_edit, same_words, without_patterns
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import DATA, LiveResponse, Sample
from dejarun.canary.shape import compare_shape, compare_xml, type_of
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
from dejarun.common.paths import JsonPath, format_path, select
from dejarun.common.results import Finding

SLOWER_BY = 5
SLOW_FROM_MS = 1000
_MOST_ILLUSTRATED = 50
_BODIES = {"json": "JSON", "xml": "XML", "bytes": "neither JSON nor text"}


def compare(
    case: ProbeCase, baseline: Baseline, sample: Sample, redactor: CaseRedactor
) -> list[Finding]:
    """List how a sample differs from a baseline, which must come from `usable_baseline`."""
    return list(_Comparison(case, baseline, redactor).findings(sample))


@dataclass(slots=True)
class _Comparison:
    case: ProbeCase
    baseline: Baseline
    redactor: CaseRedactor

    def findings(self, sample: Sample) -> Iterator[Finding]:
        baseline, answer = self.baseline, sample.answer
        if answer and self.case.spec.mcp:
            yield from self._listing(answer.value)
        elif answer:
            yield from self._answer(answer)
            usual, took = baseline.latency_ms, sample.seconds * 1000
            if took > max(usual * SLOWER_BY, SLOW_FROM_MS):
                message = f"it took {took:,.0f} ms; the baseline took up to {usual:,} ms"
                yield notice("slow", message)
        was, now = baseline.origin, self.case.literal_origin
        if was and now and was != now and was != self.redactor.value(now):
            yield notice("origin_changed", f"the baseline was recorded at {was}, not {now}")
        xml = answer.media_type if answer and answer.kind == "text" and answer.is_xml else None
        if xml in baseline.answer.media_types and not baseline.reads_xml:
            message = "the baseline is from before XML was parsed, and sees less of it"
            yield notice("little_to_compare", message, f"Record it again: {self.case.command}")
        yield from self._exchanges(sample)
        yield from self._terms(sample)
        yield from sample.warnings

    def _listing(self, raw: Any) -> Iterator[Finding]:
        known, live = self.baseline.answer.sample, self.redactor.strings(raw)
        live = as_once_redacted(known, raw, live) if self.baseline.format == 1 else live
        return compare_listings(self.case.unignored(known), self.case.unignored(live))

    def _answer(self, answer: LiveResponse) -> list[Finding]:
        case, expected, by_shape = self.case, self.baseline.answer, self.case.holds_no_sample
        watches_form = answer.is_html and case.spec.url and SIGN_IN_PATH.fullmatch(case.url.path)
        allowed = replace(expected, looks_like_error=True) if watches_form else expected
        found = list(_responses(allowed, [answer], may_gain_body=by_shape))
        if answer.kind != expected.body or any(each.code != "redirected" for each in found):
            return found
        if answer.kind in DATA:
            found += self._shapes(expected, [answer]) if by_shape else ()
            found += self._values(answer.value) if case.spec.same or not by_shape else ()
        elif answer.kind == "text" and not by_shape:
            found += self._text(answer.value)
        elif answer.value != expected.sample and not by_shape:
            found.append(breaking("value_changed", "the body's bytes changed"))
        # In a page or a map, no missing field would reveal that the answer is an error.
        may_hide_error = by_shape and not (expected.tree.fields or expected.looks_like_error)
        is_broken = any(each.severity == "breaking" for each in found)
        if may_hide_error and not is_broken and looks_like_error(answer):
            remedy = "Check the service. If this is an answer to expect, record it with --force."
            return [*found, breaking("error_page", "the answer looks like an error", remedy)]
        return self._with_failures(expected, [answer], found)

    def _with_failures(
        self, expected: Expected, answers: list[LiveResponse], found: list[Finding]
    ) -> list[Finding]:
        """Add findings for an error reported under a good status, and for `absent` paths."""
        known = {*expected.failures, *failures_in(expected.sample)}
        new: dict[str, Finding] = {}
        for answer in answers:
            for path in self.case.absent if not answer.endpoint else ():
                if present_at(answer.value, path):
                    place = format_path(path)
                    message = f"{place} is there, and the case pins it as absent"
                    new[place] = breaking("field_present", message, path=place)
            for key, said in failures_in(answer.value).items():
                if not (key in known or expected.looks_like_error or (key,) in self.case.ignore):
                    remedy = f'Check the service. To allow this, list $.{key} under "ignore".'
                    new[f"$.{key}"] = breaking("reported_failure", said, remedy, path=f"$.{key}")
        found = [x for x in found if not (x.code == "field_added" and x.path in new)]
        told = {finding.path for finding in found if finding.severity == "breaking"}
        return [*(new[place] for place in new if place not in told), *found]

    def _shapes(self, expected: Expected, answers: list[LiveResponse]) -> Iterator[Finding]:
        values = [answer.value for answer in answers]
        compare = compare_xml if expected.body == "xml" else compare_shape
        found = compare(expected.tree, values, self.case.ignore)
        is_private, breaks = self.redactor.private_keys(values), 0
        for finding in found:
            if finding.severity == "breaking" and (breaks := breaks + 1) <= _MOST_ILLUSTRATED:
                finding = replace(finding, detail=self._illustration(finding, expected, values))
            # A baseline never stores a private key's name, so it would always look new.
            if finding.code != "field_added" or not is_private(str(path_of(finding)[-1])):
                yield finding

    def _illustration(self, finding: Finding, expected: Expected, values: list[Any]) -> str:
        """Show a field's old type and its current value, as lines of a diff."""
        place = finding.path or "$"
        was, now = expected.shape.get(place, "…"), None
        if finding.code == "field_removed":
            return f"- {place}: {was}"
        if finding.code == "type_changed":
            there = self.redactor.anonymous_at(values, path_of(finding))
            now = max(there, key=lambda value: type_of(value) not in was, default="…")
        return f"- {place}: {was}\n+ {place}: {brief(now)}"

    def _text(self, lines: list[str]) -> Iterator[Finding]:
        case, baseline = self.case, self.baseline
        added = [item for item in case.spec.ignore_text if item not in baseline.ignored_text]
        known = without_patterns(baseline.answer.sample, added)
        alike = list.__eq__ if case.spec.compare == "exact" else same_words
        if alike(known, lines):
            return
        shown = self.redactor.lines(lines)
        if baseline.format == 1:
            shown = as_once_redacted(known, lines, shown)
        if alike(known, shown) or baseline.answer.hashes.get("$") == text_digest(case, shown):
            return
        if baseline.format > 1:
            shown = self.redactor.lines(shown, anonymous=True)
        if alike(known, shown):
            message = "personal data in the text changed, such as a phone number"
            yield breaking("text_changed", message)
        else:
            yield breaking("text_changed", "the text changed", detail=describe_edit(known, shown))

    def _values(self, raw: Any) -> list[Finding]:
        """Report changes to the values that `same` or `exact` fixes."""
        case, expected, redactor = self.case, self.baseline.answer, self.redactor
        fixed = expected.pinned if case.holds_no_sample else expected.sample
        # Compare again after redacting, since the baseline is redacted and findings must be too.
        if not value_changes(case, fixed, raw):
            return []
        value = kept_of(case, raw, redactor.value)
        if case.holds_no_sample:
            return [_changed(change) for change in value_changes(case, fixed, value)]
        if self.baseline.format == 1:
            now = as_once_redacted(fixed, blanked(raw, case.ignore), value)
        else:
            now = with_stand_ins(value, fixed, expected.hashes)
        if not (found := value_changes(case, fixed, now)):
            return []
        anonymous = case.unignored(kept_of(case, raw, redactor.value, redactor.anonymous))
        return [_changed(_without_people(change, anonymous)) for change in found]

    def _exchanges(self, sample: Sample) -> Iterator[Finding]:
        """Report changes in the HTTP requests that a tool made."""
        known, asked = self.baseline.http, set()
        for endpoint, answers in sample.by_endpoint().items():
            endpoint = endpoint if endpoint in known else self.redactor.value(endpoint)
            asked.add(endpoint)
            if expected := known.get(endpoint):
                found = list(_responses(expected, answers, may_gain_body=True))
                if not found and expected.body in DATA:
                    found += self._shapes(expected, answers)
                    found = self._with_failures(expected, answers, found)
            else:
                found = [notice("requests_changed", "the tool did not ask for this before")]
                found += filter(None, map(refusal, answers))
            yield from (at_source(item, endpoint) for item in found)
        for endpoint in sorted(known.keys() - asked) if sample.answer else ():
            gone = notice("requests_changed", "the tool no longer asks for this")
            yield at_source(gone, endpoint)

    def _terms(self, sample: Sample) -> Iterator[Finding]:
        baseline, was, now = self.baseline, self.baseline.robots, sample.robots_digests
        if sample.answer and None not in (was, now) and was != now:
            files = " and ".join(f"{origin}/robots.txt" for origin in sample.robots)
            lines = self.redactor.lines(sample.robots_lines())
            detail = describe_edit(baseline.robots_lines, lines)
            if was and not baseline.robots_lines:
                detail = f"The baseline holds only its digest. It now reads:\n{detail}"
            message = f"{files or 'robots.txt'} changed, and still allows this request"
            yield notice("robots_changed", message, detail=detail)
        known = baseline.signals
        for signal in sample.signals:
            if signal not in known and self.redactor.value(signal) not in known:
                remedy = "Check that your agent's use of this content is still allowed."
                yield notice("usage_signal", f'the site now states "{signal}"', remedy)


def _responses(
    expected: Expected, answers: list[LiveResponse], *, may_gain_body: bool
) -> Iterator[Finding]:
    """Report each answer's first fault only, since an error page's body adds nothing."""
    for answer in answers:
        if answer.redirected_to and answer.redirected_to not in expected.redirects_to:
            yield breaking("redirected", f"it now redirects to {answer.redirected_to}")
        if finding := (answer.status and _envelope(expected, answer)) or answer.flaw:
            yield finding
        elif answer.kind != expected.body:
            was, now = (_BODIES.get(kind, kind) for kind in (expected.body, answer.kind))
            make = notice if may_gain_body and expected.body == "empty" else breaking
            yield make("body_unparseable", f"the body was {was} and is now {now}")


def _envelope(expected: Expected, answer: LiveResponse) -> Finding | None:
    """What is wrong with an HTTP response before its body is compared."""
    if finding := challenge(answer):
        return finding
    was, now = expected.status or 200, answer.status or 0
    if now // 100 != was // 100 or (was >= 400 and now != was):
        return status_finding(answer, was)
    if not expected.looks_like_error and (finding := sign_in_page(answer)):
        return finding
    if (media := answer.media_type) not in expected.media_types:
        known = " or ".join(filter(None, expected.media_types)) or "none"
        message = f"the media type changed from {known} to {media or 'none'}"
        return breaking("media_type_changed", message)
    return None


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
    detail = change.describe() if "…" in message else None
    return breaking("value_changed", message, path=place, detail=detail)


def present_at(value: Any, path: JsonPath) -> bool:
    """Whether a path leads to anything other than null, an empty list or an empty object."""
    return any(found not in (None, [], {}) for _, found in select(value, path))


def at_source(finding: Finding, source: str) -> Finding:
    return replace(finding, message=f"{source}: {finding.message}", source=source)


def without_echoes(findings: list[Finding], tool: str | None = None) -> list[Finding]:
    """Drop the findings about a tool's result that only repeat one about its HTTP answers."""

    def gist(finding: Finding) -> tuple[Any, ...]:
        return finding.code, *[step for step in path_of(finding) if isinstance(step, str)][-1:]

    told = {gist(finding) for finding in findings if finding.path and finding.source != tool}
    return [x for x in findings if x.source != tool or not told or gist(x) not in told]
