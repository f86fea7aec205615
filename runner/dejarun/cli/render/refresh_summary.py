"""What a refresh changed. One edit changes hundreds of cases alike, and is worth reading once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

from msgspec import Struct

from dejarun.cli.render import console
from dejarun.cli.render.steps import one_line, show_lines
from dejarun.common import text
from dejarun.common.results import Finding
from dejarun.common.text import plural, shorten
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.yaml.document import shown
from dejarun.regression.differences import Difference
from dejarun.regression.refresh import Refresher
from dejarun.regression.refresh_case import Refreshed, State
from dejarun.regression.suite import SuiteCase

T = TypeVar("T")

_EXAMPLES = 3
# The limits on a difference in Markdown, since a job's summary may be only 1 MB.
_MOST_LINES, _WIDTH = 40, 400
_WORDS: dict[State, str] = {
    "changed": "changed",
    "unchanged": "unchanged",
    "refused": "refused",
    "error": "not run",
}


class CaseReview(Struct):
    """One refreshed case, as `--json` prints it."""

    name: str
    state: State
    trace: str
    draft: str | None  # the new trace, if it has not been accepted
    differences: list[Difference]
    findings: list[Finding]  # why it was not refreshed, if it was not; then notices


class SuiteReview(Struct):
    """One refreshed suite, as `--json` prints it."""

    name: str
    live_model: bool
    accepted: bool
    outdated_tools: list[str]  # whose results are from before their schema changed
    from_drafts: int  # traces taken as the last refresh showed them
    cases: list[CaseReview]

    @classmethod
    def of(
        cls,
        name: str,
        refresher: Refresher,
        done: Sequence[tuple[SuiteCase, Refreshed]],
        redactor: DeploymentRedactor,
        *,
        accepted: bool,
    ) -> Self:
        cases = [
            CaseReview(
                case.name,
                new.state,
                shown(case.path),
                shown(refresher.draft_of[case.name])
                if new.state == "changed" and not accepted
                else None,
                new.differences,
                redactor.findings([*filter(None, [new.problem]), *new.notices]),
            )
            for case, new in done
        ]
        outdated = sorted({tool for _, new in done for tool in new.outdated})
        reused = sum(new.from_draft for _, new in done)
        return cls(name, not refresher.keeps_answers, accepted, outdated, reused, cases)


class _Group(NamedTuple):
    """One kind of change or finding, and the cases that have each variant of it."""

    title: str
    style: str
    extent: str
    variants: list[tuple[Difference | Finding, list[str]]]


def show_suite(suite: SuiteReview, *, full: bool) -> None:
    console.say((suite.name, "bold"), f"  {_tally(suite)}  ", (f"({_how(suite)})", "dim"))
    for group in _groups(suite):
        console.say("\n  ", (one_line(group.title), group.style), group.extent)
        for variant, cases in group.variants[: None if full else _EXAMPLES]:
            console.say((f"    {_names(cases, full)}", "dim"))
            if isinstance(variant, Difference):
                show_lines(variant, "      ", full=full)
            else:
                console.say("      ", variant.describe().replace("\n", "\n      "))
        if not full and (more := len(group.variants) - _EXAMPLES) > 0:
            console.say(f"    and {more:,} more. --verbose shows them all.")
    for remark in _remarks(suite):
        console.say(f"\n{remark}")


def as_markdown(suite: SuiteReview, *, full: bool) -> str:
    lines = [f"## {text.words(suite.name)}: {_tally(suite)} ({_how(suite)})"]
    for group in _groups(suite):
        lines += ["", f"### {text.words(group.title)}{group.extent}"]
        for variant, cases in group.variants[: None if full else _EXAMPLES]:
            said = variant.lines if isinstance(variant, Difference) else [variant.describe()]
            cut = said if full else [shorten(line, _WIDTH) for line in said[:_MOST_LINES]]
            rest = [f"and {plural(len(said) - len(cut), 'more line')}"] * (len(cut) < len(said))
            lines += ["", text.code(_names(cases, full))]
            lines += ["", *text.block("\n".join([*cut, *rest]), "diff")] if said else []
        if not full and (more := len(group.variants) - _EXAMPLES) > 0:
            lines += ["", f"And {more:,} more."]
    return "\n".join([*lines, *(f"\n{text.words(remark)}" for remark in _remarks(suite)), ""])


def _tally(suite: SuiteReview) -> str:
    counts = Counter(case.state for case in suite.cases)
    return ", ".join(f"{counts[state]:,} {word}" for state, word in _WORDS.items() if counts[state])


def _how(suite: SuiteReview) -> str:
    return "live model" if suite.live_model else "recorded answers"


def _groups(suite: SuiteReview) -> Iterator[_Group]:
    changes: dict[str, dict[Difference, list[str]]] = {}
    findings: dict[tuple[bool, str], dict[Finding, list[str]]] = {}
    for case in suite.cases:
        for difference in case.differences if case.state == "changed" else ():
            changes.setdefault(difference.what, {}).setdefault(difference, []).append(case.name)
        for index, finding in enumerate(case.findings):
            kind = not index and case.state in ("refused", "error"), finding.code
            findings.setdefault(kind, {}).setdefault(finding, []).append(case.name)
    # What the agent now does differently is what a reviewer must not miss, so it comes last.
    for what, variants in sorted(changes.items(), key=lambda kind: next(iter(kind[1])).acts):
        yield _Group(what, "yellow", f", in {_count(variants)}", [*_commonest_first(variants)])
    for (is_problem, code), alike in sorted(findings.items(), key=lambda kind: kind[0][0]):
        title, style = (f"not refreshed ({code})", "red") if is_problem else (code, "yellow")
        yield _Group(title, style, f", {_count(alike)}", [*_commonest_first(alike)])


def _count(variants: dict[T, list[str]]) -> str:
    return plural(len({name for names in variants.values() for name in names}), "case")


def _commonest_first(variants: dict[T, list[str]]) -> list[tuple[T, list[str]]]:
    return sorted(variants.items(), key=lambda variant: -len(variant[1]))


def _remarks(suite: SuiteReview) -> Iterator[str]:
    if suite.outdated_tools:
        yield (
            f"The results of {', '.join(suite.outdated_tools)} are from before the schema "
            "changed. --live-reads records those of a read anew."
        )
    if not suite.live_model and any(case.state == "changed" for case in suite.cases):
        yield "The model was not asked, so this says nothing of how it would answer now."
    if suite.from_drafts:
        yield f"Taken as the last refresh showed them: {plural(suite.from_drafts, 'trace')}."


def _names(names: list[str], full: bool) -> str:
    listed = names if full else names[:_EXAMPLES]
    more = f" and {len(names) - len(listed):,} more alike" if len(names) > len(listed) else ""
    return one_line(", ".join(listed)) + more
