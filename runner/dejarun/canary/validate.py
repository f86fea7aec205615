"""Finds what is wrong with a canary job, without sending any request."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from dejarun.canary.baseline import (
    IGNORED,
    Baseline,
    Expected,
    pins,
    read_baseline,
    read_observed,
    usable_baseline,
)
from dejarun.canary.cases import ProbeCase, cases_of, names_in, url_at
from dejarun.canary.compare import present_at
from dejarun.canary.findings import CaseAborted
from dejarun.canary.page import check_selector
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import DATA
from dejarun.canary.shape import covers
from dejarun.canary.signals import FAILURE_KEYS
from dejarun.canary.tool import recorded_call
from dejarun.common.paths import JsonPath, format_path, parse_path, select
from dejarun.config import Deployment, Job
from dejarun.config.document import shown
from dejarun.config.names import did_you_mean
from dejarun.config.specs.canary import CanaryJob
from dejarun.redaction.redactor import holds_stand_in


class JobReview(NamedTuple):
    """The results of `dejarun check` for one canary job."""

    problems: list[str]
    warnings: list[str]


def review(deployment: Deployment, job: Job[CanaryJob]) -> JobReview:
    found = JobReview(problems(job), [])
    for case in cases_of(job):
        try:
            if case.spec.observe:
                read_observed(case)
            elif job.awaits_a_variable("cases", case.index):
                read_baseline(case)
            else:
                recorded_call(case)
                usable_baseline(case, CaseRedactor(case, deployment))
        except CaseAborted as stop:
            code, message, remedy = stop.finding.code, stop.finding.message, stop.finding.remedy
            if code == "bad_case":
                found.problems.append(f"{message} {remedy or ''}".strip())
            elif code != "bad_request":  # it is among the problems already
                kept = found.problems if code == "baseline_unreadable" else found.warnings
                kept.append(f"{case.place()}: {message}. {remedy}")
    return found


def problems(job: Job[CanaryJob]) -> list[str]:
    """List the configuration errors that keep a job from running."""
    found = list(login_problems(job))
    for case in cases_of(job):
        if job.awaits_a_variable("cases", case.index):
            continue
        found += spec_problems(case)
        if (case.spec.same or case.spec.ignore or case.spec.absent) and not case.spec.observe:
            with suppress(CaseAborted):  # a missing or damaged baseline spoils only its own case
                found += path_problems(case, read_baseline(case))
    return found


def login_problems(job: Job[CanaryJob]) -> Iterator[str]:
    """Each URL or capture that cannot be used, and each `{{name}}` that nothing captures."""

    def unknown(value: object, *keys: str | int) -> Iterator[str]:
        for name in dict.fromkeys(names_in(value)):
            if name not in known:
                remedy = did_you_mean(name, known) if known else 'Add it under "capture".'
                yield f"{job.place(*keys)}: no login before this captures {{{{{name}}}}}. {remedy}"

    known: list[str] = []
    for index, step in enumerate(job.spec.login):
        yield from unknown([step.url, step.headers, step.form, step.body], "login", index)
        known += step.capture
        for name, place in step.capture.items():
            if problem := _capture_problem(place):
                yield f"{job.place('login', index, 'capture', name)}: {problem}"
        try:
            if not job.awaits_a_variable("login", index):
                url_at(job, step.url.strip(), "login", index, "url")
        except CaseAborted as stop:
            yield f"{stop.finding.message}. {stop.finding.remedy}"
    for index, case in enumerate(job.spec.cases if job.spec.login else ()):
        sent = case.model_dump(include={"url", "headers", "body", "args", "mcp"})
        yield from unknown(sent, "cases", index)


def _capture_problem(place: str) -> str | None:
    try:
        parse_path(place)
    except ValueError as error:
        with suppress(ValueError):
            check_selector(place)
            return None
        if place.startswith("$") or not re.fullmatch(r"[\w$:\[\]-]+", place):
            return f"{error} For a page, give a form field's name or a CSS selector."
    return None


def spec_problems(case: ProbeCase) -> Iterator[str]:
    """A URL or a selector that cannot be used."""
    try:
        if case.address is not None:
            _ = case.url
    except CaseAborted as stop:
        yield f"{stop.finding.message}. {stop.finding.remedy}"
    try:
        if case.spec.selector:
            check_selector(case.spec.selector)
    except ValueError as error:
        yield f"{case.place('selector')}: {error}"


def path_problems(case: ProbeCase, baseline: Baseline, value: Any = None) -> Iterator[str]:
    """Yield a problem for each of the case's paths that does not fit its baseline.

    `value` is the answer that the baseline was just learned from, if it was.
    """

    def problem(key: str, index: int, what: str, remedy: str) -> str:
        what, remedy = what.format(shown(case.file)), remedy.format(case.command)
        return f'{case.place(key, index)}: "{getattr(case.spec, key)[index]}" {what}. {remedy}'

    nothing = "matches nothing in {}", "Correct the path, or if the field is new, run: {}"
    answer = baseline.answer
    pinned = answer.pinned if case.holds_no_sample else pins(case, answer.sample)
    for index, path in enumerate(case.same):
        values = pinned.get(format_path(path))
        if not values and case.holds_no_sample and _reaches(answer, path):
            yield problem("same", index, "has no value in {}", "To record its value, run: {}")
        elif not values or answer.body not in DATA:
            yield problem("same", index, *nothing)
        elif IGNORED in values or any(covers(x, path[: len(x)]) for x in case.ignore if x):
            remedy = 'Take it out of "ignore", then run: {}'
            yield problem("same", index, "pins an ignored value", remedy)
        elif holds_stand_in([values]) and not answer.hashes:
            remedy = "Pin something else, or list the value under redact.allow and record again."
            yield problem("same", index, "pins a redacted value, so it cannot be held", remedy)
    for index, path in enumerate(case.absent):
        if answer.body not in DATA:
            yield problem("absent", index, "needs an answer that is JSON or XML", "Take it out.")
        elif present_at(value or answer.sample, path) or _always_has_a_value(answer, path):
            remedy = "Take it out, or once the field is gone, run: {}"
            yield problem("absent", index, "is there in {}", remedy)
    for index, path in enumerate(case.ignore):
        allows_a_failure = len(path) == 1 and path[0] in FAILURE_KEYS  # it may appear later
        bodies = (part for part in baseline.parts() if part.body in DATA)
        if not path:
            remedy = "Name the fields to ignore."
            yield problem("ignore", index, "leaves nothing to compare", remedy)
        elif not (allows_a_failure or any(_reaches(part, path) for part in bodies)):
            yield problem("ignore", index, *nothing)


def _reaches(expected: Expected, path: JsonPath) -> bool:
    return any(select(expected.sample, path)) or expected.tree.reaches(path)


def _always_has_a_value(expected: Expected, path: JsonPath) -> bool:
    shape = expected.tree.at(path)
    if shape is None or shape.optional or "null" in shape.types:
        return False
    is_scalar = shape.types - {"array", "object"}
    return bool(expected.body == "xml" or shape.fields or shape.each or is_scalar)
