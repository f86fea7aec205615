"""The commands that run jobs and report on them, and how a job's result is shown."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from dejarun.cli import NO_VERDICT, console
from dejarun.cli.app import Json, Verbose, argument, deployment, flag, option
from dejarun.common.document import ALL, Block, Effect, Item, Line, findings, some
from dejarun.common.durations import format_duration
from dejarun.common.results import (
    WORST_FIRST,
    CaseResult,
    EvalSummary,
    JobResult,
    TrialCounts,
    exit_status,
)
from dejarun.common.text import composed, plural
from dejarun.config.document import shown
from dejarun.errors import ConfigError
from dejarun.jobs import Runner
from dejarun.runtime.context import Selection

_CASES_IN_FULL = 10
_NAMES = 3


def run(
    ctx: typer.Context,
    jobs: Annotated[list[str] | None, argument("JOB", "By default, every job.")] = None,
    as_json: Json = False,
    junit: Annotated[Path | None, option("FILE", "Also write the results as JUnit XML.")] = None,
    case: Annotated[
        list[str] | None, option("NAME", "Try this case alone, outside drift history and alerts.")
    ] = None,
    repeat: Annotated[
        int | None, option("N", "Try each eval case N times, outside history.", min=1, max=10_000)
    ] = None,
    no_store: Annotated[bool, flag("--no-store", "Use no history, and alert nobody.")] = False,
    verbose: Verbose = False,
) -> None:
    """Run jobs once, store the results and deliver alerts."""
    if junit:
        from dejarun.cli.junit import write_junit

        # Written first, so that CI never reads an earlier run's green file as this one's.
        write_junit(junit, [], ["dejarun run did not finish. Its output says why."])
    loaded = deployment(ctx)
    names = list(dict.fromkeys(loaded.job(name).name for name in jobs or loaded.jobs))
    selection = Selection(tuple(map(composed, case or ())), repeat) if case or repeat else None
    if selection and len(names) != 1:
        raise ConfigError("--case and --repeat apply to one job. Name it: dejarun run JOB ...")
    if canaries := [job for job in map(loaded.job, names) if not (job.is_suite or job.unset)]:
        from dejarun.canary import validate

        if problems := [problem for job in canaries for problem in validate.problems(job)]:
            raise ConfigError("\n".join(problems))

    timed: list[tuple[JobResult, float]] = []
    with Runner(loaded, keep=not no_store) as runner:
        for name in names:
            started = time.monotonic()
            with console.progress(name) as progress:
                result = runner.run(name, selection, progress)
            timed.append((result, time.monotonic() - started))
            if not as_json:
                show_job(*timed[-1], everything=verbose)
        troubles = [str(undelivered) for undelivered in runner.deliver()]

    results = [result for result, _ in timed]
    if not results:
        troubles.append(f"There is no job to run. {loaded.how_to_add_a_job}")
    if as_json:
        console.print_json({"jobs": results})
    elif len(results) > 1:
        console.say(f"\n{plural(len(results), 'job')}: {_tally(each.status for each in results)}")
    for trouble in troubles:
        console.note(trouble)
    if junit:
        write_junit(junit, timed, troubles)
    raise typer.Exit(exit_status(results, undelivered=bool(troubles)))


def report(ctx: typer.Context, as_json: Json = False) -> None:
    """Write the drift report now, and send its summary."""
    loaded = deployment(ctx)
    with Runner(loaded) as runner:
        try:
            written = runner.report()
        except OSError as error:
            folder = shown(loaded.settings.state / "reports")
            console.note(
                f"{folder}: the report cannot be written ({error.strerror}). "
                "Make room or allow writing there; the next report covers this period too."
            )
            raise typer.Exit(NO_VERDICT) from None
        if as_json:
            console.say(written.json.read_text(encoding="utf-8").rstrip())
        else:
            console.say((written.headline, "bold"), written.summary.removeprefix(written.headline))
            console.say("\n", shown(written.html), ("  (.md and .json beside it)", "dim"))
        undelivered = runner.deliver()
    console.warn(*undelivered)
    raise typer.Exit(NO_VERDICT if undelivered else 0)


def show_job(result: JobResult, seconds: float | None, *, everything: bool = False) -> None:
    """Print a job's result. Unless `everything`, only the cases that need attention are shown."""
    counts = [_tally(case.status for case in result.cases if not case.reference)]
    if references := sum(case.reference for case in result.cases):
        counts.append(f"{references:,} reference")
    took = "" if seconds is None else f", {format_duration(timedelta(seconds=seconds))}"
    below = [
        *(_totals(result.summary) if result.summary else ()),
        *findings(result.findings).blocks,
        *((_case([each], True) for each in result.cases) if everything else _notable(result.cases)),
    ]
    title: Line = [(result.job, "bold"), "  ", ", ".join(filter(None, counts)) or "no case was run"]
    job = Item(title, below, console.status(result.status), result.kind + took)
    console.show(job, full=everything, hint="--verbose")


def _tally(statuses: Iterable[str]) -> str:
    counts = Counter(statuses)
    return ", ".join(f"{counts[status]:,} {status}" for status in WORST_FIRST if counts[status])


def _trials(counts: TrialCounts) -> str:
    return (
        f"{counts.passed:,} pass, {counts.failed:,} fail, "
        f"{counts.inconclusive:,} inconclusive, {counts.error:,} error"
    )


def _totals(summary: EvalSummary) -> Iterator[Block]:
    is_judged = summary.trials != TrialCounts() or not summary.watched
    if is_judged:
        yield f"trials     {_trials(summary.trials)}"
    if summary.pass_rate is None or summary.interval is None:
        why = "unknown: no trial reached a verdict" if is_judged else "none: nothing is expected"
        yield f"pass rate  {why}"
    else:
        low, high = summary.interval
        last = len(summary.pass_k)
        steps = sorted({k for k in (1, 2, 3, last) if 0 < k <= last})
        powers = "".join(f", pass^{k} {summary.pass_k[k - 1]:.0%}" for k in steps)
        yield f"pass rate  {summary.pass_rate:.0%} (95% interval {low:.0%} to {high:.0%}){powers}"
    if summary.direct:
        yield "direct     no agent ran, so this tests the model and not your code"
    if summary.fresh_trials:
        yield f"fresh      {plural(summary.fresh_trials, 'more trial')}, to settle a doubt"
    if summary.watched:
        yield f"watched    the model's first action in {plural(summary.watched, 'case')}"
    if idle := summary.idle_passes:
        yield f"controls   {plural(idle, 'case passes', 'cases pass')} by doing nothing"
    for end in summary.dead_ends:
        yield f"no answer  {end.tool} ended {plural(end.trials, 'trial')}. {end.remedy}"
    cached = f" ({summary.cached_tokens:,} cached)" if summary.cached_tokens else ""
    fakes = f", {summary.fake_tokens:,} by fakes" if summary.fake_tokens else ""
    cost = "" if summary.cost is None else f", cost {summary.cost:,.4f}"
    sent, got = summary.input_tokens, summary.output_tokens
    yield f"tokens     {sent:,} in{cached}, {got:,} out{fakes}{cost}"


def _notable(cases: Sequence[CaseResult]) -> Iterator[Block]:
    """Yield the cases that need attention. Cases with the same result are shown as one."""
    alike: dict[object, list[CaseResult]] = {}
    for case in sorted(cases, key=lambda case: WORST_FIRST.index(case.status)):
        had_bad_trials = case.trials and case.trials != TrialCounts(passed=case.trials.passed)
        if case.status != "pass" or case.findings or had_bad_trials:
            told = tuple((each.code, each.message, each.detail) for each in case.findings)
            key = case.status, told, repr(case.trials), case.impact_detail
            alike.setdefault(key, []).append(case)
    groups = list(alike.values())
    yield from (_case(group, False) for group in groups[:_CASES_IN_FULL])
    if rest := [case for group in groups[_CASES_IN_FULL:] for case in group]:
        codes = Counter(code for case in rest for code in {each.code for each in case.findings})
        why = ", ".join(f"{code} in {n:,}" for code, n in sorted(codes.items())) or "no findings"
        yield f"and {plural(len(rest), 'more case')} ({why}). --verbose shows them all."


def _case(alike: Sequence[CaseResult], everything: bool) -> Item:
    case = alike[0]
    notes = [f"trials: {_trials(case.trials)}"] if case.trials else []
    notes += ["known failing"] * case.known_failing
    if everything and case.actions:
        notes.append("first action: " + ", ".join(f"{n:,} {a}" for a, n in case.actions.items()))
    below: list[Block] = [Effect(case.impact, case.impact_detail), findings(case.findings)]
    if resting := case.old_evidence:
        listed = some(resting, ALL if everything else _NAMES)
        below.append(f"old evidence in {plural(len(resting), 'replay case')}: {listed}")
    names = some([each.name for each in alike], _NAMES, "more alike")
    return Item(names, below, console.status(case.status), "; ".join(notes))
