"""What is wrong with a canary job, found without asking any third party."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dejarun.canary.compare import present_at
from dejarun.canary.baseline import (
    Baseline,
    Expected,
    outdated,
    read_baseline,
    read_observed,
    shape_of,
)
from dejarun.canary.shape import covers
from dejarun.canary.baseline import as_once_redacted, pins
from dejarun.canary.cases import ProbeCase, cases_of
from dejarun.canary.findings import CaseAborted, no_verdict
from dejarun.canary.login import login_problems
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.page import check_selector, compile_pattern
from dejarun.canary.response import DATA
from dejarun.canary.signals import FAILURE_KEYS
from dejarun.canary.tool import recorded_call
from dejarun.common.diff import changes, describe_changes
from dejarun.common.paths import JsonPath, format_path, select
from dejarun.config import Deployment, Job
from dejarun.config.document import shown
from dejarun.config.specs.canary import CanaryJob
from dejarun.redaction.redactor import holds_stand_in


@dataclass
class JobReview:
    """What `dejarun check` has to say about a canary job."""

    problems: list[str] = field(default_factory=list)  # configuration errors: run nothing
    warnings: list[str] = field(default_factory=list)


def review(deployment: Deployment, job: Job[CanaryJob]) -> JobReview:
    found = JobReview(problems(job))
    for case in cases_of(job):
        try:
            if case.spec.observe:
                read_observed(case)
            elif not job.awaits_a_variable("cases", case.index):
                recorded_call(case)
                sound_baseline(case, CaseRedactor(case, deployment))
            elif read_baseline(case) is None:
                raise _no_baseline(case)
        except CaseAborted as stop:
            if stop.finding.code == "bad_case":
                found.problems.append(f"{stop.finding.message} {stop.finding.remedy or ''}".strip())
            elif stop.finding.code != "bad_request":  # among the problems already
                damaged = stop.finding.code == "baseline_unreadable"
                (found.problems if damaged else found.warnings).append(
                    f"{case.place()}: {stop.finding.message}. {stop.finding.remedy}"
                )
    return found


def problems(job: Job[CanaryJob]) -> list[str]:
    found = list(login_problems(job))
    for case in cases_of(job):
        if job.awaits_a_variable("cases", case.index):
            continue
        found += spec_problems(case)
        if (case.spec.same or case.spec.ignore or case.spec.absent) and not case.spec.observe:
            with suppress(CaseAborted):  # that spoils only its own case
                if baseline := read_baseline(case):
                    found += path_problems(case, baseline)
    return found


def spec_problems(case: ProbeCase) -> Iterator[str]:
    spec = case.spec
    try:
        if case.address is not None:
            _ = case.url
    except CaseAborted as stop:
        yield f"{stop.finding.message}. {stop.finding.remedy}"
    try:
        if spec.selector:
            check_selector(spec.selector)
    except ValueError as error:
        yield f"{case.place('selector')}: {error}"
    for index, pattern in enumerate(spec.ignore_text):
        try:
            compile_pattern(pattern)
        except ValueError as error:
            yield f"{case.place('ignore_text', index)}: {error}"


def path_problems(case: ProbeCase, baseline: Baseline, value: Any = None) -> Iterator[str]:
    """`value` is the answer that the baseline was just learned from, if it was."""

    def problem(key: str, index: int, what: str) -> str:
        return f'{case.place(key, index)}: "{getattr(case.spec, key)[index]}" {what}'

    def nothing() -> str:
        return (
            f"matches nothing in {shown(case.file)}. "
            f"Correct the path, or if the field is new, run: {case.command}"
        )

    answer = baseline.answer
    pinned = answer.pinned if case.holds_no_sample else pins(case, answer.sample)
    for index, path in enumerate(case.same):
        values = pinned.get(format_path(path))
        if not values and case.holds_no_sample and _reaches(case, answer, path):
            remedy = f"To record its value, run: {case.command}"
            yield problem("same", index, f"has no value in {shown(case.file)}. {remedy}")
        elif not values or answer.body not in DATA:
            yield problem("same", index, nothing())
        elif "(ignored)" in values or any(covers(x, path[: len(x)]) for x in case.ignore if x):
            remedy = f'Take it out of "ignore", then run: {case.command}'
            yield problem("same", index, f"pins an ignored value. {remedy}")
        elif holds_stand_in([values]) and not answer.hashes:
            remedy = "Pin something else, or list the value under redact.allow and record again."
            yield problem("same", index, f"pins a redacted value, so it cannot be held. {remedy}")
    for index, path in enumerate(case.absent):
        if answer.body not in DATA:
            yield problem("absent", index, "needs an answer that is JSON or XML. Take it out.")
        elif present_at(value or answer.sample, path) or _always_has_a_value(case, answer, path):
            remedy = f"Take it out, or once the field is gone, run: {case.command}"
            yield problem("absent", index, f"is there in {shown(case.file)}. {remedy}")
    for index, path in enumerate(case.ignore):
        bodies = [item for item in (answer, *baseline.http.values()) if item.body in DATA]
        if not path:
            yield problem("ignore", index, "leaves nothing to compare. Name the fields to ignore.")
        elif len(path) == 1 and path[0] in FAILURE_KEYS:
            continue  # it allows a failure that may come
        elif not any(_reaches(case, item, path) for item in bodies):
            yield problem("ignore", index, nothing())


def _reaches(case: ProbeCase, expected: Expected, path: JsonPath) -> bool:
    return any(select(expected.sample, path)) or shape_of(case, expected).reaches(path)


def _always_has_a_value(case: ProbeCase, expected: Expected, path: JsonPath) -> bool:
    shape = shape_of(case, expected).at(path)
    if shape is None or shape.optional or "null" in shape.types:
        return False
    return bool(
        expected.body == "xml" or shape.fields or shape.each or shape.types - {"array", "object"}
    )


def usable_baseline(case: ProbeCase, redactor: CaseRedactor) -> Baseline:
    """Read a case's baseline. Raises CaseAborted if it is missing or no longer fits the case."""
    baseline = read_baseline(case)
    if baseline is None:
        raise _no_baseline(case)
    request = baseline.request if case.request == baseline.request else redactor.request()
    if baseline.format == 1:
        request = as_once_redacted(baseline.request, case.request, request)
    if request != baseline.request:
        edits = describe_changes(list(changes(baseline.request, request))).replace("\n", "; ")
        message = f"the baseline is of another request ({edits})"
        raise outdated(case, message)
    answer = baseline.answer
    has_no_value = answer.body == "empty" or "null" in answer.shape.get("$", "")
    if case.spec.compare == "exact" and answer.sample is None and not has_no_value:
        raise outdated(case, 'the baseline was recorded for "compare: shape", and holds no body')
    if set(baseline.ignored_text) - set(case.spec.ignore_text):
        raise outdated(case, "the baseline lacks text that the case no longer ignores")
    return baseline


def sound_baseline(case: ProbeCase, redactor: CaseRedactor) -> Baseline:
    """A usable baseline whose shapes all parse. Raises CaseAborted."""
    baseline = usable_baseline(case, redactor)
    for expected in (baseline.answer, *baseline.http.values()):
        shape_of(case, expected)
    return baseline


def _no_baseline(case: ProbeCase) -> CaseAborted:
    message = f'"{case.name}" has no baseline; record one with: {case.command}'
    return no_verdict("error", "no_baseline", message, "Then review it and commit it.")
