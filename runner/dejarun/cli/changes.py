"""The commands that decide on a change: compare and bisect."""

import random
from collections.abc import Iterator
from typing import Annotated

import typer

from dejarun.cli import FAILED, NO_VERDICT, console
from dejarun.cli.app import Json, Markdown, argument, deployment, one_format, option
from dejarun.common.document import Block, Folded, Item, Line, Section, Table, as_markdown, findings
from dejarun.common.text import composed, plural
from dejarun.errors import ConfigError
from dejarun.operations import compare as comparing
from dejarun.operations.bisect import Bisection, Tried
from dejarun.operations.bisect import bisect as search
from dejarun.operations.compare import Comparison, SideTotals

_SIDE = "One or more of model=NAME, prompt=FILE, env.NAME=VALUE and git=REF."


def compare(
    ctx: typer.Context,
    job: Annotated[str, argument("EVAL")],
    b: Annotated[list[str], option("SIDE", f"The change. {_SIDE}", "--b")],
    a: Annotated[list[str] | None, option("SIDE", "By default, the suite as it is.", "--a")] = None,
    margin: Annotated[str, option("POINTS", "The drop in pass rate to tolerate.")] = "5",
    max_trials: Annotated[int, option("N", "On both sides together.", min=2)] = 1000,
    case: Annotated[list[str] | None, option("NAME", "Compare on this case or glob alone.")] = None,
    seed: Annotated[int | None, option("N", "The seed that orders the cases.")] = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Say whether another model, setting or commit does as well on an eval's cases."""
    one_format(as_json, markdown)
    sides = comparing.parse_side("--a", a or ()), comparing.parse_side("--b", b)
    share = _share(margin)
    with console.progress(job) as progress:
        result = comparing.compare(
            deployment(ctx),
            composed(job),
            sides,
            margin=share,
            max_trials=max_trials,
            seed=random.randrange(10**6) if seed is None else seed,
            only=tuple(map(composed, case or ())),
            progress=progress,
        )
    if as_json:
        console.print_json(result)
    elif markdown:
        console.say(as_markdown([_laid_out(result)]))
    else:
        console.show(_laid_out(result), hint="--json")
    raise typer.Exit({"worse": FAILED, "undecided": NO_VERDICT}.get(result.verdict, 0))


def _share(margin: str) -> float:
    try:
        points = float(margin.strip().removesuffix("%"))
    except ValueError:
        points = -1
    if not 0 <= points < 100:
        raise ConfigError(f'--margin is in points, from 0 to below 100, as in 5. It is "{margin}".')
    if 0 < points < 1 and "%" not in margin:
        raise ConfigError(
            f"--margin {margin} could be points or a share. "
            f"Write {points * 100:g} for {points * 100:g} points, or {points:g}% for less than one."
        )
    return points / 100


def _laid_out(result: Comparison) -> Section:
    blocks: list[Block] = [*_sentences(result), "", Table(["", "A", "B"], _rows(result))]
    for verb, cases in (("broke", result.broke), ("fixed", result.fixed)):
        items = [
            Item(
                (case.case, "quote"),
                [(case.command, "code")] if case.command else [],
                aside=f"A passed {case.a_passed} of {case.pairs}, and B {case.b_passed}",
            )
            for case in cases
        ]
        if items:
            title = f"B {verb} {plural(len(items), 'case')}"
            blocks.append(Section((title, "bold"), [Folded(items, 10, "case")]))
    for title, found in (
        ("No verdict on A", result.a.without_verdict),
        ("No verdict on B", result.b.without_verdict),
        ("Findings", result.findings),
    ):
        blocks += [Section((title, "bold"), findings(found).blocks)] if found else []
    return Section([console.status(result.verdict), "  ", (result.job, "bold")], blocks)


def _sentences(result: Comparison) -> Iterator[str]:
    margin = f"{result.margin * 100:g} points"
    yield {
        "better": "B passes more often than A.",
        "no_worse": f"B is no more than {margin} worse than A.",
        "worse": "B passes less often than A.",
        "undecided": f"It is not known whether B is within {margin} of A.",
    }[result.verdict]
    if result.difference is not None:
        low, high = (f"{each * 100:+.1f}" for each in result.interval)
        yield (
            f"The difference is {result.difference * 100:+.1f} points (95% interval {low} to "
            f"{high}), over {plural(result.pairs, 'pair')} of trials."
        )
    if result.one_sided:
        pairs = plural(result.one_sided, "pair")
        yield f"{pairs} had a verdict on one side only, which never helps B."
    if result.no_verdict:
        yield f"{plural(result.no_verdict, 'pair')} had a verdict on neither side."
    if result.more_trials:
        more, in_all = result.more_trials, result.trials + result.more_trials
        yield f"At this rate a verdict would take about {more:,} more trials ({in_all:,} in all)."
    elif result.verdict == "undecided":
        yield "More trials like these would not settle it."
    yield (
        f"The claim covers only {plural(result.cases, 'case')} ({result.cases_tried:,} "
        f"compared, in the order of seed {result.seed})."
    )


def _rows(result: Comparison) -> list[list[Line]]:
    def seconds(value: float | None) -> str:
        return "" if value is None else f"{value:.2f} s"

    def column(side: SideTotals) -> dict[str, Line]:
        trials = side.trials
        return {
            "Side": (side.side, "code"),
            "Commit": (side.commit or "")[:12],
            "Pass rate": "" if side.pass_rate is None else f"{side.pass_rate:.1%}",
            "Pass, fail": f"{trials.passed:,}, {trials.failed:,}",
            "No verdict": f"{trials.inconclusive + trials.error:,}",
            "Tokens in, out": f"{side.input_tokens:,}, {side.output_tokens:,}",
            "Cost": "" if side.cost is None else f"{side.cost:,.4f}",
            "Time for a trial": seconds(side.seconds_per_trial),
            "Model latency in it": seconds(side.model_seconds_per_trial),
        }

    a, b = column(result.a), column(result.b)
    return [[name, a[name], b[name]] for name in a if a[name] or b[name]]


def bisect(
    ctx: typer.Context,
    suite: Annotated[str, argument("SUITE")],
    good: Annotated[str, option("REF", "A commit at which the cases pass.")],
    bad: Annotated[str, option("REF", "A later one, where they fail.")] = "HEAD",
    case: Annotated[list[str] | None, option("NAME", "Follow this case alone.")] = None,
    as_json: Json = False,
) -> None:
    """Find the first commit at which a replay case fails. Your checkout is left alone."""
    only = tuple(map(composed, case or ()))
    found = search(deployment(ctx), composed(suite), good, bad, only, _tell)
    console.print_json(found) if as_json else _show(found)
    raise typer.Exit(0 if found.commit else NO_VERDICT)


def _tell(tried: Tried) -> None:
    reason = f"\n{'':9}{tried.reason}" if tried.reason else ""
    standing = console.status(tried.standing, 9)
    console.note(standing, f"{tried.commit[:12]}  {tried.subject}", (reason, "dim"))


def _show(found: Bisection) -> None:
    first, *skipped = found.candidates
    lead = "It fails by" if skipped else "The first failing commit is"
    console.say(f"\n{lead} ", (first, "bold"), f"\n  {found.description}")
    if skipped:
        console.say("The cause may also be in one of these, which could not be tried:")
        console.say(*(f"  {commit}\n" for commit in skipped))
    cases = [
        Item(case.name, [findings(case.findings[:1], remedy=False)], console.status(case.status))
        for case in found.cases
    ]
    console.show("", Folded(cases, 3, "case"), findings(found.findings), hint="--json")
