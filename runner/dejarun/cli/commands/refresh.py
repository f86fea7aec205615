"""dejarun refresh."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from dejarun.cli.app import FAILED, NO_VERDICT, command, deployment, one_format
from dejarun.cli.render import console
from dejarun.errors import ConfigError
from dejarun.text import plural

if TYPE_CHECKING:
    from dejarun.config import Deployment, Job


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
    from dejarun.config.secrets import DeploymentRedactor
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
