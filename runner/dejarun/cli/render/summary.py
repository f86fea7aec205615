"""The results of jobs, for a terminal and as JUnit XML."""

from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import timedelta
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from dejarun.cli.render import console
from dejarun.common.durations import format_duration
from dejarun.common.results import (
    WORST_FIRST,
    CaseResult,
    EvalSummary,
    Finding,
    JobResult,
    TrialCounts,
    describe_impact,
    worst,
)
from dejarun.common.text import plural, printable
from dejarun.errors import ConfigError

_CASES_IN_FULL = 10
_NAMES_OF_A_KIND = 3
_FINDINGS_OF_A_CASE = 5
_DETAIL_LINES = 20


def show_job(result: JobResult, seconds: float | None, *, everything: bool = False) -> None:
    counts = _tally(case.status for case in result.cases if not case.reference)
    if references := sum(case.reference for case in result.cases):
        counts += f"{', ' * bool(counts)}{references:,} reference"
    counts = counts or "no case was run"
    took = "" if seconds is None else f", {format_duration(timedelta(seconds=seconds))}"
    console.say(
        console.status(result.status),
        "  ",
        (result.job, "bold"),
        f"  {counts}  ",
        (f"({result.kind}{took})", "dim"),
    )
    if result.summary:
        _show_summary(result.summary)
    _show_findings(result.findings, "  ", everything=True)
    if everything:
        for case in result.cases:
            _show_case([case], everything=True)
    else:
        _show_notable(result.cases)


def show_total(results: Sequence[JobResult]) -> None:
    console.say(f"\n{plural(len(results), 'job')}: {_tally(result.status for result in results)}")


def _tally(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    return ", ".join(f"{counts[status]:,} {status}" for status in WORST_FIRST if counts[status])


def _trials(counts: TrialCounts) -> str:
    return (
        f"{counts.passed:,} pass, {counts.failed:,} fail, "
        f"{counts.inconclusive:,} inconclusive, {counts.error:,} error"
    )


def _show_summary(summary: EvalSummary) -> None:
    is_judged = summary.trials != TrialCounts() or not summary.watched
    if is_judged:
        console.say(f"  trials     {_trials(summary.trials)}")
    if summary.pass_rate is None or summary.interval is None:
        why = "unknown: no trial reached a verdict" if is_judged else "none: nothing is expected"
        console.say(f"  pass rate  {why}")
    else:
        low, high = summary.interval
        last = len(summary.pass_k)
        steps = sorted({k for k in (1, 2, 3, last) if 0 < k <= last})
        powers = "".join(f", pass^{k} {summary.pass_k[k - 1]:.0%}" for k in steps)
        console.say(
            f"  pass rate  {summary.pass_rate:.0%} (95% interval {low:.0%} to {high:.0%}){powers}"
        )
    if summary.direct:
        console.say("  direct     no agent ran, so this tests the model and not your code")
    if summary.fresh_trials:
        console.say(f"  fresh      {plural(summary.fresh_trials, 'more trial')}, to settle a doubt")
    if summary.watched:
        console.say(f"  watched    the model's first action in {plural(summary.watched, 'case')}")
    if summary.idle_passes:
        idle = plural(summary.idle_passes, "case passes", "cases pass")
        console.say(f"  controls   {idle} by doing nothing")
    for end in summary.dead_ends:
        console.say(f"  no answer  {end.tool} ended {plural(end.trials, 'trial')}. {end.remedy}")
    cached = f" ({summary.cached_tokens:,} cached)" if summary.cached_tokens else ""
    fakes = f", {summary.fake_tokens:,} by fakes" if summary.fake_tokens else ""
    cost = "" if summary.cost is None else f", cost {summary.cost:,.4f}"
    console.say(
        f"  tokens     {summary.input_tokens:,} in{cached}, "
        f"{summary.output_tokens:,} out{fakes}{cost}"
    )


def _show_notable(cases: Sequence[CaseResult]) -> None:
    """Print the cases that need attention, grouping those that ended alike.

    One change often breaks hundreds of cases in the same way, and is worth reading once.
    """
    alike: dict[object, list[CaseResult]] = {}
    for case in sorted(cases, key=lambda case: WORST_FIRST.index(case.status)):
        if case.status != "pass" or case.findings or _had_bad_trials(case):
            told = tuple((f.code, f.message, f.detail) for f in case.findings)
            alike.setdefault((case.status, told, repr(case.trials), case.impact_detail), []).append(
                case
            )
    groups = list(alike.values())
    for group in groups[:_CASES_IN_FULL]:
        _show_case(group)
    if rest := [case for group in groups[_CASES_IN_FULL:] for case in group]:
        codes = Counter(code for case in rest for code in {f.code for f in case.findings})
        why = ", ".join(f"{code} in {count:,}" for code, count in sorted(codes.items()))
        console.say(
            f"  and {plural(len(rest), 'more case')} ({why or 'no findings'}). "
            "--verbose shows them all."
        )


def _had_bad_trials(case: CaseResult) -> bool:
    return case.trials is not None and case.trials != TrialCounts(passed=case.trials.passed)


def _show_case(alike: Sequence[CaseResult], *, everything: bool = False) -> None:
    case = alike[0]
    names = ", ".join(other.name for other in alike[:_NAMES_OF_A_KIND]).replace("\n", "\\n")
    if len(alike) > _NAMES_OF_A_KIND:
        names += f" and {len(alike) - _NAMES_OF_A_KIND:,} more alike"
    notes = [f"trials: {_trials(case.trials)}"] if case.trials else []
    notes += ["known failing"] * case.known_failing
    if everything and case.actions:
        notes.append("first action: " + ", ".join(f"{n:,} {a}" for a, n in case.actions.items()))
    aside = f"  ({'; '.join(notes)})" if notes else ""
    console.say("  ", console.status(case.status), f"  {names}", (aside, "dim"))
    if impact := describe_impact(case.impact, case.impact_detail):
        console.say("    ", (impact.replace("\n", "\n      "), "bold"))
    _show_findings(case.findings, "    ", everything=everything)
    if case.old_evidence:
        shown = case.old_evidence if everything else case.old_evidence[:_NAMES_OF_A_KIND]
        console.say(
            f"    old evidence in {plural(len(case.old_evidence), 'replay case')}: ",
            ", ".join(shown) + (", ..." if shown != case.old_evidence else ""),
        )


def _show_findings(findings: Sequence[Finding], margin: str, *, everything: bool) -> None:
    ordered = sorted(findings, key=lambda finding: finding.severity != "breaking")
    for finding in ordered if everything else ordered[:_FINDINGS_OF_A_CASE]:
        style = "red" if finding.severity == "breaking" else "dim"
        message = finding.message.replace("\n", f"\n{margin}  ")
        console.say(margin, (finding.code, style), f": {message}")
        detail = (finding.detail or "").splitlines()
        if not everything and len(detail) > _DETAIL_LINES:
            detail[_DETAIL_LINES:] = [f"... {plural(len(detail) - _DETAIL_LINES, 'more line')}"]
        for line in [*detail, *(finding.remedy or "").splitlines()]:
            console.say(f"{margin}  {line}")
    if not everything and (hidden := len(ordered) - _FINDINGS_OF_A_CASE) > 0:
        console.say(f"{margin}and {plural(hidden, 'more finding')}. --verbose shows them all.")


_ELEMENTS = {"fail": "failure", "stale": "failure", "error": "error", "inconclusive": "error"}


def write_junit(
    file: Path, timed: Sequence[tuple[JobResult, float]], troubles: Sequence[str]
) -> None:
    """Write the results as a JUnit file.

    `troubles` are errors of the command itself, such as an alert that was not delivered.
    """
    root = Element("testsuites", name="dejarun")
    for result, seconds in timed:
        suite = _suite(root, result.job, [*result.cases, *_job_as_case(result)])
        suite.set("time", f"{seconds:.3f}")
    if troubles:
        findings = [Finding("run", "breaking", trouble) for trouble in troubles]
        _suite(root, "dejarun", [CaseResult("(run)", "error", findings)])
    _count(root)
    indent(root)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(tostring(root, "utf-8", xml_declaration=True) + b"\n")
    except OSError as error:
        raise ConfigError(
            f"--junit: {file} cannot be written ({error.strerror}). Name another file."
        ) from None


def _job_as_case(result: JobResult) -> list[CaseResult]:
    """A case that stands for the job itself, if one is needed.

    JUnit has no verdict for a suite, so what a job says beyond its cases needs a case.
    """
    follows_cases = result.status == worst(case.status for case in result.cases)
    if result.cases and follows_cases and not result.findings:
        return []
    return [CaseResult("(job)", result.status, result.findings)]


def _suite(root: Element, name: str, cases: Sequence[CaseResult]) -> Element:
    suite = SubElement(root, "testsuite", name=printable(name))
    for case in cases:
        test = SubElement(suite, "testcase", classname=printable(name), name=printable(case.name))
        details = printable("\n".join(f"{f.code}: {f.describe()}" for f in case.findings))
        if case.status != "pass":
            first = min(case.findings, key=lambda f: f.severity != "breaking", default=None)
            message = printable(first.message) if first else case.status
            verdict = SubElement(test, _ELEMENTS[case.status], type=case.status, message=message)
            verdict.text = details
        elif details:
            SubElement(test, "system-out").text = details
    _count(suite)
    return suite


def _count(element: Element) -> None:
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        element.set(attribute, str(len(list(element.iter(tag)))))
