"""A comparison for a person: on a terminal, or as Markdown for a pull request."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from dejarun.cli.render import console
from dejarun.common import text
from dejarun.common.results import Finding
from dejarun.common.text import plural

if TYPE_CHECKING:
    from dejarun.operations.compare import ChangedCase, Comparison, SideTotals

_MOST_CASES = 10
_STYLES = {"better": "green", "no_worse": "green", "worse": "red", "undecided": "yellow"}


def show(result: "Comparison") -> None:
    console.say((result.verdict, _STYLES[result.verdict]), "  ", (result.job, "bold"))
    for sentence in _sentences(result):
        console.say(sentence)
    console.say()
    console.table(["", "A", "B"], _rows(result, str))
    for title, cases in _changes(result):
        console.say("\n", (title, "bold"))
        for case in cases[:_MOST_CASES]:
            console.say(f"  {case.case}  ", (_passes(case), "dim"))
            if case.command:
                console.say(f"    {case.command}")
    for lead, finding in _findings(result):
        console.say(f"\n{lead}", (finding.code, "yellow"), f": {finding.describe()}")


def as_markdown(result: "Comparison") -> str:
    lines = [f"## {text.words(result.job)}: {text.code(result.verdict)}", ""]
    lines += [" ".join(_sentences(result)), ""]
    lines += text.table(["", "A", "B"], _rows(result, text.code))
    for title, cases in _changes(result):
        lines += ["", f"### {title}", ""]
        lines += [
            f"- {text.code(case.case)}, {_passes(case)} {text.code(case.command or '')}"
            for case in cases[:_MOST_CASES]
        ]
    for lead, finding in _findings(result):
        lines += ["", f"> {lead}{text.code(finding.message)}"]
        lines += [f"> {text.words(finding.remedy)}"] if finding.remedy else []
    return "\n".join(lines)


def _sentences(result: "Comparison") -> Iterator[str]:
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
        f"The claim covers these {plural(result.cases, 'case')} only ({result.cases_tried:,} "
        f"compared, in the order of seed {result.seed})."
    )


def _rows(result: "Comparison", quote: Callable[[str], str]) -> list[list[str]]:
    def seconds(value: float | None) -> str:
        return "" if value is None else f"{value:.2f} s"

    def column(side: "SideTotals") -> dict[str, str]:
        trials = side.trials
        return {
            "Side": quote(side.side),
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


def _changes(result: "Comparison") -> Iterator[tuple[str, list["ChangedCase"]]]:
    for verb, cases in (("broke", result.broke), ("fixed", result.fixed)):
        if cases:
            more = f" (the first {_MOST_CASES}; --json has all)" * (len(cases) > _MOST_CASES)
            yield f"B {verb} {plural(len(cases), 'case')}{more}", cases


def _passes(case: "ChangedCase") -> str:
    return f"A passed {case.a_passed} of {case.pairs}, and B {case.b_passed}"


def _findings(result: "Comparison") -> Iterator[tuple[str, Finding]]:
    for name, side in (("A", result.a), ("B", result.b)):
        yield from ((f"No verdict on {name}: ", finding) for finding in side.without_verdict)
    yield from (("", finding) for finding in result.findings)
