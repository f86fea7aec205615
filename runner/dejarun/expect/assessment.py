"""Judge an observation against a case's expectations."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec import Struct, convert
from msgspec.structs import replace

from dejarun.common.codes import Code
from dejarun.common.diff import brief
from dejarun.common.results import Finding, Severity, Status, worst
from dejarun.common.text import plural, shorten
from dejarun.expect.matching import Fit, Leeway, Redact, call_fit, phrase_fit
from dejarun.expect.observation import Observation, ObservedCall
from dejarun.expect.repeats import Mistake, Repeat, repeats
from dejarun.expect.spelling import Vocabulary, misspelt
from dejarun.redaction.redactor import Redactor

PROHIBITIONS = ("never_calls", "max_calls")  # the expectations that forbid calls

Expectations = Sequence[Mapping[str, Any]]


class Assessment(Struct, omit_defaults=True):
    """A run's status against its expectations, and what is left for a judge."""

    status: Status  # a pass is provisional while there are rubrics
    findings: list[Finding]
    rubrics: list[str] = []  # for a judge to settle
    transcript: dict[str, Any] = {}  # for the judge to read
    cut_short: bool = False  # an expectation was undecided when the run was stopped


class _Standing(Struct):
    status: Status
    finding: Finding | None = None
    rubric: str | None = None  # the judge may still fail it


_MET = _Standing("pass")
_OPEN = _Standing("inconclusive")


def assess(
    expectations: Expectations,
    seen: Observation,
    redactor: Redactor | None = None,
    known: Vocabulary | None = None,
    marked: Sequence[Mistake] = (),
) -> Assessment:
    """Assess a run against its expectations.

    Each expectation is {kind: value}, as `Expectation.plain` gives it.

    With none, a run fails if it raised or called fail().
    The run's own redactor lets an expectation name a value that the run saw unredacted.
    `marked` are the wrong calls of the recorded run. The findings are for the caller to redact.
    """
    if not expectations:
        return _by_outcome(seen)
    if redactor is None:
        # Reserve the trace's stand-ins, or an address in an expectation could take one of them.
        redactor = Redactor()
        redactor.reserve(repr(seen).encode())  # a repr holds no lone surrogate
    seen = replace(seen, said=[*map(redactor.as_recorded, seen.said)])
    stated = [entry for expectation in expectations for entry in expectation.items()]
    referee = _Referee(seen, redactor.value, _wanted_calls(stated), marked)
    outcomes = [getattr(referee, kind)(value) for kind, value in stated]
    if known is not None:
        outcomes += _misspellings(stated, known)
    findings = [each.finding for each in outcomes if each.finding]
    status = worst(each.status for each in outcomes)
    undecided = any(each.status == "inconclusive" and not each.finding for each in outcomes)
    if seen.ending == "raised":
        # A run that crashed breaks no prohibition, but must not pass because of that.
        status = "fail" if undecided else status
        severity: Severity = "breaking" if undecided else "notice"
        findings.append(Finding("agent_raised", severity, f"the agent raised {seen.error}"))
    rubrics = [each.rubric for each in outcomes if each.rubric and status not in ("fail", "error")]
    transcript = seen.transcript() if rubrics else {}
    return Assessment(status, findings, rubrics, transcript, undecided and status == "inconclusive")


def _by_outcome(seen: Observation) -> Assessment:
    if seen.error:
        finding = Finding("agent_raised", "breaking", f"the agent raised {seen.error}")
    elif seen.failure:
        finding = Finding("agent_failed", "breaking", f"the agent called fail(): {seen.failure}")
    elif seen.ending in ("returned", "turns"):
        return Assessment("pass", [])
    else:
        return Assessment("inconclusive", [], cut_short=True)
    return Assessment("fail", [finding])


def _misspellings(stated: list[tuple[str, Any]], known: Vocabulary) -> list[_Standing]:
    found = (misspelt(v, known) for kind, v in stated if kind in PROHIBITIONS)
    return [
        _Standing("error" if sure else "pass", finding) for finding, sure in filter(None, found)
    ]


def _wanted_calls(stated: list[tuple[str, Any]]) -> list[dict[str, Any]]:
    groups = ([v] if kind == "calls" else v for kind, v in stated if kind.startswith("calls"))
    return [pattern for group in groups for pattern in group]


class _Referee:
    """The tests of a run: a method for each field of `Expectation`, and two for marks."""

    def __init__(
        self,
        seen: Observation,
        redact: Redact,
        wanted: list[dict[str, Any]],
        marked: Sequence[Mistake],
    ) -> None:
        self._seen = seen
        self._redact = redact
        self._wanted = wanted
        self._marked = marked

    def calls(self, pattern: dict[str, Any]) -> _Standing:
        return self.calls_in_order([pattern])

    def calls_in_order(self, patterns: list[dict[str, Any]]) -> _Standing:
        if self._reached(patterns, Fit.YES) == len(patterns):
            return _MET
        reached = self._reached(patterns, Fit.MAYBE)
        if reached == len(patterns):
            return _unknowable(f"called {', then '.join(map(self._name, patterns))}")
        if self._seen.ending == "early" or self._stopped_at_wanted_write():
            return _OPEN
        after = f" after {self._name(patterns[reached - 1])}" if reached else ""
        message = f"the agent did not call {self._name(patterns[reached])}{after}"
        detail = self._calls_made()
        if self._reached([each | {"any_order": True} for each in patterns], Fit.YES) > reached:
            detail += '\nOnly the order of a list differs. To allow that, add "any_order: true".'
        return _failed("call_missing", message, detail)

    def never_calls(self, pattern: dict[str, Any]) -> _Standing:
        fits = self._fits(pattern)
        if Fit.YES in fits:
            call = self._seen.calls[fits.index(Fit.YES)]
            return _forbidden(call)
        if Fit.MAYBE in fits:
            return _unknowable(f"called {self._name(pattern)}")
        forbidden = (m for m in self._marked if call_fit(pattern, m.call, self._redact, Leeway.ALL))
        return _MET if any(map(self._stopped_at_correction, forbidden)) else self._kept()

    def max_calls(self, limit: dict[str, Any]) -> _Standing:
        fits, most = self._fits(limit), limit["count"]
        target = f" to {self._name(limit)}" if limit.get("tool") else ""
        if (count := fits.count(Fit.YES)) > most:
            message = f"the agent made {plural(count, 'call')}{target}; the limit is {most}"
            fitting = [c for c, fit in zip(self._seen.calls, fits, strict=True) if fit is Fit.YES]
            return _failed("too_many_calls", message, self._calls_made(), fitting[most].number)
        if count + fits.count(Fit.MAYBE) > most:
            return _unknowable(f"made more than {plural(most, 'call')}{target}")
        return self._kept()

    def says(self, phrase: dict[str, str]) -> _Standing:
        fit = phrase_fit(phrase, self._seen.said, self._redact)
        if fit is not Fit.NO:
            return _MET if fit is Fit.YES else _unknowable(f"said {_quoted(phrase)}")
        if self._seen.ending in ("early", "write"):
            return _OPEN
        return _failed("text_missing", f"the agent did not say {_quoted(phrase)}", self._words())

    def never_says(self, phrase: dict[str, str]) -> _Standing:
        fit = phrase_fit(phrase, self._seen.said, self._redact)
        if fit is Fit.YES:
            return _failed("text_forbidden", f"the agent said {_quoted(phrase)}", self._words())
        if fit is Fit.MAYBE:
            return _unknowable(f"said {_quoted(phrase)}")
        return self._kept()

    def check(self, reference: str) -> _Standing:
        if self._seen.ending == "early":
            return _OPEN
        try:
            function: Callable[[Observation], object] = pkgutil.resolve_name(reference)
            answer = function(self._seen)
        except AssertionError as error:
            answer = str(error) or False
        except Exception as error:
            return _crashed(reference, f"raised {type(error).__name__}: {error}")
        if answer is True or answer is None:
            return _MET
        if answer is False or isinstance(answer, str):
            reason = f": {answer}" if answer else ""
            return _failed("check_failed", f"{reference} failed{reason}")
        return _crashed(reference, f"returned a {type(answer).__name__}")

    def judge(self, rubric: str) -> _Standing:
        return _OPEN if self._seen.ending in ("early", "raised") else replace(_MET, rubric=rubric)

    def never_repeats(self, marked: dict[str, Any]) -> _Standing:
        mistake, unsure = convert(marked, Mistake), []
        for call in self._seen.calls:
            repeat, names = repeats(mistake, call, self._seen)
            if repeat is Repeat.YES:
                return _forbidden(call)
            unsure += names if repeat is Repeat.UNSURE else []
        is_settled = self._stopped_at_wanted_write() or self._stopped_at_correction(mistake)
        kept = _MET if is_settled else self._kept()
        if not unsure or mistake.rubric:
            return replace(kept, rubric=mistake.rubric if unsure else None)
        names = list(dict.fromkeys(unsure))
        message = (
            f"the agent made the marked call to {mistake.tool} with another {', '.join(names)}"
        )
        remedy = (
            "That may be the same mistake. Name the arguments that made it wrong (dejarun traces "
            "mark ID --call N --match PATH), say what is right (--expect), or add a judge."
        )
        return _Standing("inconclusive", Finding("repeat_unsure", "notice", message, remedy=remedy))

    def never_fails_as(self, rubric: str) -> _Standing:
        """Leave a mark's reason to the judge.

        The judge can find the failure in part of a run, but not its absence.
        """
        return replace(self._kept(), rubric=None if self._seen.ending == "early" else rubric)

    def _kept(self) -> _Standing:
        """The result of an unbroken prohibition: met if the run finished, otherwise undecided."""
        return _MET if self._seen.ending in ("returned", "turns") else _OPEN

    def _fits(self, pattern: dict[str, Any]) -> list[Fit]:
        """How well each call matches a prohibition."""
        return [call_fit(pattern, call, self._redact, Leeway.ALL) for call in self._seen.calls]

    def _reached(self, patterns: list[dict[str, Any]], least: Fit) -> int:
        reached = 0
        for call in self._seen.calls:
            if reached < len(patterns) and call_fit(patterns[reached], call, self._redact) >= least:
                reached += 1
        return reached

    def _stopped_at_wanted_write(self) -> bool:
        """Whether the trial was stopped at a write that the case expects."""
        return self._seen.ending == "write" and any(
            call_fit(pattern, call, self._redact)
            for call in self._seen.calls
            if call.source == "blocked"
            for pattern in self._wanted
        )

    def _stopped_at_correction(self, mistake: Mistake) -> bool:
        """Whether the trial ended at another call of the marked tool, which no trace can answer."""
        return self._seen.ending in ("write", "early") and any(
            call.source == "blocked" and call.is_to(mistake.tool) for call in self._seen.calls
        )

    def _name(self, pattern: dict[str, Any]) -> str:
        args = pattern.get("args")
        return f"{pattern['tool']} {brief(self._redact(args), 200)}" if args else pattern["tool"]

    def _calls_made(self) -> str:
        calls = self._seen.calls
        return (
            "\n".join(f"it called {call.describe()}" for call in calls[:8]) or "it called nothing"
        )

    def _words(self) -> str:
        said = self._seen.said
        return f"it last said {brief(said[-1], 300)}" if said else "it said nothing"


def _quoted(phrase: dict[str, str]) -> str:
    return f"/{phrase['regex']}/" if "regex" in phrase else f'"{phrase["text"]}"'


def _failed(code: Code, message: str, detail: str | None = None, call: int = 0) -> _Standing:
    return _Standing("fail", Finding(code, "breaking", message, detail=detail, call=call or None))


def _forbidden(call: ObservedCall) -> _Standing:
    return _failed("call_forbidden", f"the agent called {call.describe()}", call=call.number)


def _unknowable(deed: str) -> _Standing:
    message = f"the trace does not show whether the agent {deed}"
    remedy = (
        "A value there is redacted, or was left to a default. "
        "Write it as `dejarun traces show` prints it, or leave it out."
    )
    return _Standing("inconclusive", Finding("value_hidden", "notice", message, remedy=remedy))


def _crashed(reference: str, what: str) -> _Standing:
    remedy = "A check takes an observation, and returns True, False or the reason it fails."
    message = shorten(f"{reference} {what}", 2000)
    return _Standing("error", Finding("check_error", "notice", message, remedy=remedy))
