"""The commands that keep a suite's traces: promote and refresh."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from dejarun.cli.app import FAILED, NO_VERDICT, command, deployment, one_format, without_secrets
from dejarun.cli.commands.traces import option
from dejarun.cli.render import console
from dejarun.common.text import composed, plural
from dejarun.errors import ConfigError

if TYPE_CHECKING:
    from dejarun.config import Deployment, Job
    from dejarun.operations.promote import Promotion


def promote(
    ctx: typer.Context,
    given: Annotated[list[str], typer.Argument(metavar="TRACE...", help="Paths, or ids' starts.")],
    suite: Annotated[str, option("NAME", "A replay suite or an eval.")],
    name: Annotated[str | None, option("CASE", "For the case and its file; else the id.")] = None,
    agent: Annotated[
        str | None, option("MODULE:NAME", "Start a new replay suite for this agent.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Copy it though scan flags it.")] = False,
) -> None:
    """Copy traces into a suite, where they are kept for good, and see that they replay."""
    from dejarun.cli.lookup import trace_lookup
    from dejarun.cli.render import steps
    from dejarun.operations import promote as promoting

    if name and len(given) > 1:
        raise ConfigError("--name is for one trace. Leave it out, or promote them one by one.")
    traces, flagged = trace_lookup(ctx, loaded := deployment(ctx)), False
    for trace in (chosen := [*map(traces.read, given)]):
        promoting.refuse_unfit(trace, loaded.jobs.get(composed(suite)))
        if not force and (found := steps.in_text(trace.data.decode(errors="replace"), loaded)):
            steps.show(trace.source, found)
            flagged = True
    if flagged:
        console.note(f"Nothing was copied. {steps.REMEDY} Or, having read the trace, add --force.")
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


def _show(done: "Promotion") -> None:
    import yaml

    from dejarun.config.yaml.document import shown

    if done.case is None:
        console.say(f"{done.job.name} already holds this trace, as {shown(done.file)}.")
        return
    console.say(f'Copied to {shown(done.file)}, as case "{done.case}" of {shown(done.job.file)}.')
    if done.entry:
        drafted = yaml.safe_dump(done.entry, sort_keys=False, allow_unicode=True).rstrip()
        console.say("Review this draft there:\n  ", drafted.replace("\n", "\n  "))
    for warning in done.warnings:
        console.warn(warning)


def _flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def refresh(
    ctx: typer.Context,
    suite: Annotated[
        str | None,
        typer.Argument(metavar="[SUITE]", help="By default, the failing cases of every suite."),
    ] = None,
    cases: Annotated[
        list[str] | None, typer.Argument(metavar="[CASE]...", help="Names or globs; else all.")
    ] = None,
    keep_answers: Annotated[
        bool, _flag("--keep-answers", "Offline: serve the model's recorded answers.")
    ] = False,
    accept: Annotated[bool, _flag("--accept", "Replace the traces.")] = False,
    failing: Annotated[bool, _flag("--failing", "Only cases that no longer replay.")] = False,
    live_reads: Annotated[
        bool, _flag("--live-reads", "Run the reads that a trace lacks, or whose schema changed.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show every change.")] = False,
    as_json: Annotated[bool, _flag("--json", "Print the changes as JSON.")] = False,
    markdown: Annotated[bool, _flag("--markdown", "Print them for a pull request.")] = False,
) -> None:
    """Record cases again with a live model and recorded tools. No write runs."""
    from dejarun.cli.render.refresh_summary import SuiteReview, as_markdown, show_suite
    from dejarun.config.deployment import DeploymentRedactor
    from dejarun.regression.refresh import Refresher, RefreshOptions, choose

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
        review = SuiteReview.of(
            job.name, refresher, done, DeploymentRedactor(loaded), accepted=accept
        )
        reviews.append(review)
        states += [case.state for case in review.cases]
        if markdown:
            console.say(as_markdown(review, full=verbose))
        elif not as_json:
            show_suite(review, full=verbose)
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
        words = [*filter(None, [suite]), *(cases or []), *(flag for flag in given if given[flag])]
        again = command(ctx, "refresh", *words, "--accept")
        say(f"Nothing was replaced. To accept {plural(changed, 'trace')}: {again}")
    raise typer.Exit(
        FAILED if "refused" in states else NO_VERDICT if "error" in states or not states else 0
    )


def _suites(loaded: "Deployment", name: str | None) -> "list[Job[Any]]":
    if name is None:
        return [job for job in loaded.jobs.values() if job.is_suite and job.spec.agent]
    job = loaded.job(name)
    if not job.is_suite:
        raise ConfigError(f'"{name}" is a canary. To record it again: dejarun canary record {name}')
    if job.spec.agent is None:
        raise ConfigError(f'"{name}" is a direct eval, so it has no agent to record again.')
    return [job]
