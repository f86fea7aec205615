"""What a refresh changed. One edit changes hundreds of cases alike, and is worth reading once."""

from collections import Counter
from collections.abc import Sequence

from dejarun.cli.render import console
from dejarun.cli.render.steps import one_line, show_lines
from dejarun.config.secrets import DeploymentRedactor
from dejarun.regression.differences import Difference
from dejarun.regression.refresh_case import Refreshed, State
from dejarun.regression.suite import SuiteCase
from dejarun.results import Finding
from dejarun.text import plural

Done = Sequence[tuple[SuiteCase, Refreshed]]

_EXAMPLES = 3
_WORDS: dict[State, str] = {
    "changed": "changed",
    "unchanged": "unchanged",
    "refused": "refused",
    "error": "not run",
}


def show_suite(
    name: str, done: Done, redactor: DeploymentRedactor, *, kept: bool, full: bool
) -> None:
    counts = Counter(refreshed.state for _, refreshed in done)
    tally = ", ".join(
        f"{counts[state]:,} {word}" for state, word in _WORDS.items() if state in counts
    )
    how = "recorded answers" if kept else "live model"
    console.say((name, "bold"), f"  {tally}  ", (f"({how})", "dim"))
    _show_changes([each for each in done if each[1].state == "changed"], full=full)
    _show_problems(done, redactor, full=full)
    if outdated := sorted({tool for _, refreshed in done for tool in refreshed.outdated}):
        console.say(
            f"\nThe results of {', '.join(outdated)} are from before the schema changed. "
            "--live-reads records those of a read anew."
        )
    if kept and counts["changed"]:
        console.say("\nThe model was not asked, so this says nothing of how it would answer now.")
    if reused := sum(refreshed.from_draft for _, refreshed in done):
        console.say(f"\nTaken as the last refresh showed them: {plural(reused, 'trace')}.")


def _show_changes(done: Done, *, full: bool) -> None:
    kinds: dict[str, dict[Difference, list[str]]] = {}
    for case, refreshed in done:
        for difference in refreshed.differences:
            kinds.setdefault(difference.what, {}).setdefault(difference, []).append(case.name)
    # What the agent now does differently is what a reviewer must not miss, so it comes last.
    for what, variants in sorted(kinds.items(), key=lambda kind: next(iter(kind[1])).acts):
        names = {name for names in variants.values() for name in names}
        console.say("\n  ", (one_line(what), "yellow"), f", in {plural(len(names), 'case')}")
        ordered = sorted(variants.items(), key=lambda variant: -len(variant[1]))
        for difference, cases in ordered if full else ordered[:_EXAMPLES]:
            console.say((f"    {_names(cases, full)}", "dim"))
            show_lines(difference, "      ", full=full)
        if not full and len(ordered) > _EXAMPLES:
            console.say(f"    and {len(ordered) - _EXAMPLES:,} more. --verbose shows them all.")


def _show_problems(done: Done, redactor: DeploymentRedactor, *, full: bool) -> None:
    kinds: dict[str, dict[Finding, list[str]]] = {}
    for case, refreshed in done:
        if problem := refreshed.problem:
            kinds.setdefault(problem.code, {}).setdefault(problem, []).append(case.name)
    for code, variants in kinds.items():
        count = plural(sum(map(len, variants.values())), "case")
        console.say("\n  ", (f"not refreshed ({code})", "red"), f", {count}")
        for problem, cases in list(variants.items())[: None if full else _EXAMPLES]:
            console.say((f"    {_names(cases, full)}", "dim"))
            console.say("      ", redactor.text(problem.describe()).replace("\n", "\n      "))
        if not full and len(variants) > _EXAMPLES:
            console.say(f"    and {len(variants) - _EXAMPLES:,} more. --verbose shows them all.")


def _names(names: list[str], full: bool) -> str:
    shown = names if full else names[:_EXAMPLES]
    more = f" and {len(names) - len(shown):,} more alike" if len(names) > len(shown) else ""
    return one_line(", ".join(shown)) + more
