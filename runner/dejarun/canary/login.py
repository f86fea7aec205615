"""A job's `login`: requests that run once, before its cases."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from msgspec.structs import replace

from dejarun.canary.cases import (
    Captured,
    build_request,
    http_url,
    names_in,
    refuse_cut_password,
    with_some_origin,
)
from dejarun.canary.findings import CaseAborted, breaking, failure
from dejarun.canary.fetch import Fetcher, Visit
from dejarun.canary.page import check_selector, visible_lines
from dejarun.canary.response import LiveResponse, Sent, read_data
from dejarun.canary.signals import failures_in, refusal, sign_in_page
from dejarun.common.paths import parse_path, select
from dejarun.config import Job
from dejarun.config.names import did_you_mean
from dejarun.config.specs.canary import CanaryJob, LoginRequest
from dejarun.net.connections import Deadline

_FORM = {"content-type": "application/x-www-form-urlencoded"}


class Login:
    """The login of one run of a job: what it captured, and what it sent on the way."""

    def __init__(self, job: Job[CanaryJob], fetcher: Fetcher) -> None:
        self._job, self._fetcher = job, fetcher
        self.captured = Captured()
        self.sent: list[Sent] = []

    def run(self) -> None:
        """Send each step of the job's login.

        Raises CaseAborted, with a finding that is not yet redacted.
        """
        for index, step in enumerate(self._job.spec.login):
            place = self._job.place("login", index)
            try:
                answer = self._send(step, place)
                # An earlier step may well lead to the form that asks for the password.
                is_last = index == len(self._job.spec.login) - 1
                if is_last and (step.form or step.body) and sign_in_page(answer):
                    message = f"{answer.host} answered with the sign-in page again"
                    raise failure("login_failed", message, "Check the credentials.")
                self._capture(step, answer)
            except CaseAborted as stop:
                why = stop.finding
                message = f"the login failed, so no case was tried ({place}): {why.message}"
                finding = breaking("login_failed", message, why.remedy)
                raise CaseAborted(replace(finding, severity=why.severity), stop.status) from None

    def _send(self, step: LoginRequest, place: str) -> LiveResponse:
        headers, body, captured = step.headers, step.body, self.captured
        if step.form is not None:
            headers, body = _FORM | headers, urlencode(captured.in_value(step.form))
        url = http_url(captured.in_url(step.url.strip()), place)
        method = step.method or ("GET" if body is None else "POST")
        request = build_request(method, url, self._fetcher.headers, headers, body, captured)
        self.sent.append(Sent(str(url), list(request.headers.items()), request.body.decode()))
        cases_obey = any(case.robots for case in self._job.spec.cases)
        obeys = cases_obey if step.robots is None else step.robots
        visit = Visit(Deadline(step.timeout.total_seconds()), obeys)
        return read_data(self._fetcher.fetch(request, visit), as_xml=True)

    def _capture(self, step: LoginRequest, answer: LiveResponse) -> None:
        if finding := refusal(answer):
            raise CaseAborted(finding)
        for said in failures_in(answer.value).values():
            raise failure("reported_failure", said, "Check the credentials.")
        for name, path in step.capture.items():
            found = _found_at(path, answer)
            if not (found and type(found[0]) in (str, int, float) and found[0] != ""):
                message = f'the answer has no text or number at {path}, for "{name}"'
                raise failure("login_failed", message, "Check the path and the credentials.")
            self.captured[name] = str(found[0])


def _found_at(place: str, answer: LiveResponse) -> list[Any]:
    """The values at a JSON path, or in a page at a form field's name or a selector."""
    with suppress(ValueError):
        if not answer.is_html:
            return [value for _, value in select(answer.value, parse_path(place))]
        page = answer.page()
        for field in page.css("input[name]"):
            if field.attributes["name"] in (place, place.removeprefix("$.")):
                return [field.attributes.get("value")]
        check_selector(place)
        return visible_lines(page, place) or []
    return []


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


def login_problems(job: Job[CanaryJob]) -> Iterator[str]:
    """A URL that cannot be used, or a `{{name}}` that nothing before it captures."""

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
                refuse_cut_password(job, "login", index, "url")
                http_url(with_some_origin(step.url.strip()), job.place("login", index, "url"))
        except CaseAborted as stop:
            yield f"{stop.finding.message}. {stop.finding.remedy}"
    for index, case in enumerate(job.spec.cases if job.spec.login else ()):
        sent = case.model_dump(include={"url", "headers", "body", "args", "mcp"})
        yield from unknown(sent, "cases", index)
