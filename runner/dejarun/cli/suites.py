"""The commands that keep a suite's traces: promote and refresh."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import typer
import yaml
from msgspec import Struct

from dejarun.cli import FAILED, NO_VERDICT, console, without_secrets
from dejarun.cli.app import (
    Json,
    Markdown,
    Verbose,
    argument,
    command,
    deployment,
    flag,
    one_format,
    option,
)
from dejarun.cli.steps import lines_of
from dejarun.cli.traces import TO_HIDE, flags_in, lookup, show_flags
from dejarun.common.document import (
    ALL,
    Block,
    Folded,
    Item,
    Line,
    Section,
    as_markdown,
    some,
    with_remedy,
)
from dejarun.common.results import Finding
from dejarun.common.text import composed, plural
from dejarun.config import Deployment, Job
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.document import shown
from dejarun.errors import ConfigError
from dejarun.operations import promote as promoting
from dejarun.operations.promote import Promotion
from dejarun.regression.differences import Difference
from dejarun.regression.refresh import Refresher, RefreshOptions, choose
from dejarun.regression.refresh_case import Refreshed, State
from dejarun.regression.suite import SuiteCase

_EXAMPLES = 3
_WORDS = {"changed": "changed", "unchanged": "unchanged", "refused": "refused", "error": "not run"}


def promote(
    ctx: typer.Context,
    given: Annotated[list[str], argument("TRACE...", "Paths, or ids' starts.")],
    suite: Annotated[str, option("NAME", "A replay suite or an eval.")],
    name: Annotated[str | None, option("CASE", "The case's name. By default, the id.")] = None,
    agent: Annotated[
        str | None, option("MODULE:NAME", "Start a new replay suite for this agent.")
    ] = None,
    force: Annotated[bool, flag("--force", "Copy it even if a scan finds secrets.")] = False,
) -> None:
    """Copy traces into a suite, where retention leaves them, and check that they replay."""
    if name and len(given) > 1:
        raise ConfigError("--name is for one trace. Leave it out, or promote them one by one.")
    traces, flagged = lookup(ctx, loaded := deployment(ctx)), False
    for trace in (chosen := [*map(traces.read, given)]):
        promoting.refuse_unfit(trace, loaded.jobs.get(composed(suite)))
        if not force and (found := flags_in(trace.data.decode(errors="replace"), loaded)):
            show_flags(trace.source, found)
            flagged = True
    if flagged:
        console.note(f"Nothing was copied. {TO_HIDE} Or, having read the trace, add --force.")
        raise typer.Exit(FAILED)
    added = []
    for trace in chosen:
        _show(done := promoting.promote(traces, trace, suite, name, agent))
        traces.deployment = deployment(ctx)  # the suite may be new
        added += [done] * bool(done.case)
    if added:
        for warning in promoting.replay_warnings(traces.deployment, added):
            console.warn(without_secrets(ctx, warning))
        cases = (word for each in added for word in ("--case", each.case or ""))
        console.say(f"Try it: {command(ctx, 'run', added[0].job.name, *cases)}")


def _show(done: Promotion) -> None:
    if done.case is None:
        console.say(f"{done.job.name} already holds this trace, as {shown(done.file)}.")
        return
    console.say(f'Copied to {shown(done.file)}, as case "{done.case}" of {shown(done.job.file)}.')
    if done.entry:
        drafted = yaml.safe_dump(done.entry, sort_keys=False, allow_unicode=True).rstrip()
        console.say("Review this draft there:\n  ", drafted.replace("\n", "\n  "))
    console.warn(*done.warnings)


class CaseReview(Struct):
    """One refreshed case, as `--json` prints it."""

    name: str
    state: State
    trace: str
    draft: str | None  # the new trace, if it has not been accepted
    differences: list[Difference]
    findings: list[Finding]  # the reason that it was not refreshed, if any, and then notices


class SuiteReview(Struct):
    """One refreshed suite, as `--json` prints it."""

    name: str
    live_model: bool
    accepted: bool
    outdated_tools: list[str]  # tools whose results predate a change to their schema
    from_drafts: int  # how many traces came from the last refresh's drafts
    cases: list[CaseReview]


def refresh(
    ctx: typer.Context,
    suite: Annotated[str | None, argument("[SUITE]", "By default, every failing case.")] = None,
    cases: Annotated[list[str] | None, argument("[CASE]...", "Names or globs; else all.")] = None,
    keep_answers: Annotated[
        bool, flag("--keep-answers", "Offline: serve the model's recorded answers.")
    ] = False,
    accept: Annotated[bool, flag("--accept", "Replace the traces.")] = False,
    failing: Annotated[bool, flag("--failing", "Only cases that no longer replay.")] = False,
    live_reads: Annotated[
        bool, flag("--live-reads", "Run the reads that a trace lacks, or whose schema changed.")
    ] = False,
    verbose: Verbose = False,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Record cases again with a live model and recorded tools. No write runs."""
    one_format(as_json, markdown)
    loaded, reviews = deployment(ctx), []
    say = console.note if as_json or markdown else console.say
    options = RefreshOptions(keep_answers, live_reads, failing or suite is None, accept)
    states: list[str] = []
    for job in _suites(loaded, suite):
        if job.unset:
            console.note("\n".join(job.unset))
            states.append("error")
            continue
        if not (chosen := choose(job, cases or [])):
            continue
        refresher, done = Refresher(loaded, job, options), []
        with console.progress(job.name) as progress:
            for each in refresher.run(chosen):
                done.append(each)
                progress(len(done), len(chosen))
        review = _review(job.name, refresher, done, DeploymentRedactor(loaded), accept)
        reviews.append(review)
        states += [case.state for case in review.cases]
        if markdown:
            console.say(as_markdown([_laid_out(review, verbose)], ALL if verbose else 0), "\n")
        elif not as_json:
            console.show(_laid_out(review, verbose), full=verbose, hint="--verbose")
            for files in [(case.trace, case.draft) for case in review.cases if case.draft][:1]:
                say(f"\nTo see one in full: {command(ctx, 'traces', 'diff', *files)}")
    if as_json:
        console.print_json({"suites": reviews})
    if not states:
        console.note("There is no case to refresh. Add one: dejarun promote TRACE --suite NAME")
    elif (changed := states.count("changed")) and accept:
        say(f"\nReplaced {plural(changed, 'trace')}.")
    elif changed:
        given = {"--keep-answers": keep_answers, "--failing": failing, "--live-reads": live_reads}
        words = [*filter(None, [suite]), *(cases or []), *(name for name in given if given[name])]
        again = command(ctx, "refresh", *words, "--accept")
        say(f"Nothing was replaced. To accept {plural(changed, 'trace')}: {again}")
    raise typer.Exit(
        FAILED if "refused" in states else NO_VERDICT if "error" in states or not states else 0
    )


def _suites(loaded: Deployment, name: str | None) -> list[Job[Any]]:
    if name is None:
        return [job for job in loaded.jobs.values() if job.is_suite and job.spec.agent]
    job = loaded.job(name)
    if not job.is_suite:
        again = f"dejarun canary record {shlex.quote(name)}"
        raise ConfigError(f'"{name}" is a canary. To record it again: {again}')
    if job.spec.agent is None:
        raise ConfigError(f'"{name}" is a direct eval, so it has no agent to record again.')
    return [job]


def _review(
    name: str,
    refresher: Refresher,
    done: list[tuple[SuiteCase, Refreshed]],
    redactor: DeploymentRedactor,
    accepted: bool,
) -> SuiteReview:
    cases = []
    for case, new in done:
        is_draft = new.state == "changed" and not accepted
        files = shown(case.path), shown(refresher.draft_of[case.name]) if is_draft else None
        found = redactor.findings([*filter(None, [new.problem]), *new.notices])
        cases.append(CaseReview(case.name, new.state, *files, new.differences, found))
    outdated = sorted({tool for _, new in done for tool in new.outdated})
    reused = sum(new.from_draft for _, new in done)
    return SuiteReview(name, not refresher.keeps_answers, accepted, outdated, reused, cases)


def _laid_out(suite: SuiteReview, full: bool) -> Section:
    """Group a suite's changes, since one edit changes hundreds of cases alike."""
    # `groups` holds the cases by heading and variant, and `ranks` orders the headings: changed
    # text, changed actions, notices, and last refusals, where they are easiest to see.
    ranks: dict[str, int] = {}
    groups: dict[str, dict[Difference | Finding, list[str]]] = defaultdict(dict)
    for case in suite.cases:
        for change in case.differences if case.state == "changed" else ():
            ranks.setdefault(change.what, int(change.acts))
            groups[change.what].setdefault(change, []).append(case.name)
        for index, finding in enumerate(case.findings):
            is_refusal = not index and case.state in ("refused", "error")
            heading = f"not refreshed ({finding.code})" if is_refusal else finding.code
            ranks[heading] = 3 if is_refusal else 2
            groups[heading].setdefault(finding, []).append(case.name)
    blocks: list[Block] = []
    for heading in sorted(groups, key=ranks.__getitem__):
        variants = sorted(groups[heading].items(), key=lambda variant: -len(variant[1]))
        items = [
            Item(
                (some(names, ALL if full else _EXAMPLES, "more alike"), "dim quote"),
                [with_remedy(one) if isinstance(one, Finding) else lines_of(one)],
            )
            for one, names in variants
        ]
        count = plural(len({name for _, names in variants for name in names}), "case")
        title: Line = [(heading, "red" if ranks[heading] == 3 else "yellow"), f", in {count}"]
        blocks.append(Section(title, [Folded(items, _EXAMPLES, "variant")]))
    counts = Counter[str](case.state for case in suite.cases)
    tally = ", ".join(
        f"{counts[state]:,} {word}" for state, word in _WORDS.items() if counts[state]
    )
    how = "(live model)" if suite.live_model else "(recorded answers)"
    blocks += [line for remark in _remarks(suite) for line in ("", remark)]
    return Section([(suite.name, "bold"), f"  {tally}  ", (how, "dim")], blocks)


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
