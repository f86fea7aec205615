"""The commands that decide on a change: compare and bisect."""

import random
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from dejarun.cli.app import FAILED, NO_VERDICT, deployment, one_format
from dejarun.cli.render import comparison, console
from dejarun.common.text import composed, plural
from dejarun.errors import ConfigError

if TYPE_CHECKING:
    from dejarun.operations.bisect import Bisection, Tried


_SIDE = "One or more of model=NAME, prompt=FILE, env.KEY=VALUE and git=REF."


def compare(
    ctx: typer.Context,
    job: Annotated[str, typer.Argument(metavar="EVAL")],
    b: Annotated[list[str], typer.Option("--b", metavar="SIDE", help=f"The change. {_SIDE}")],
    a: Annotated[
        list[str] | None,
        typer.Option("--a", metavar="SIDE", help="By default, the suite as it stands."),
    ] = None,
    margin: Annotated[
        str, typer.Option(metavar="POINTS", help="The loss in pass rate that is no worse.")
    ] = "5",
    max_trials: Annotated[
        int, typer.Option(metavar="N", min=2, help="On both sides together.")
    ] = 1000,
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Compare on this case or glob alone.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat an order of cases.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print it for a pull request.")
    ] = False,
) -> None:
    """Say whether another model, setting or commit does as well on an eval's cases."""
    from dejarun.operations import compare as comparing

    one_format(as_json, markdown)
    sides, share = (
        (comparing.parse_side("--a", a or ()), comparing.parse_side("--b", b)),
        _share(margin),
    )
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
        console.say(comparison.as_markdown(result))
    else:
        comparison.show(result)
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


_STYLES = {"good": "green", "bad": "red", "skipped": "yellow"}
_MOST_CASES = 3


def bisect(
    ctx: typer.Context,
    suite: Annotated[str, typer.Argument(metavar="SUITE")],
    good: Annotated[str, typer.Option(metavar="REF", help="A commit at which the cases pass.")],
    bad: Annotated[str, typer.Option(metavar="REF", help="A later one, where they fail.")] = "HEAD",
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Follow this case alone.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Find the first commit at which a replay case fails. Your checkout is left alone."""
    from dejarun.operations.bisect import bisect as search

    only = tuple(map(composed, case or ()))
    found = search(deployment(ctx), composed(suite), good, bad, only, _tell)
    console.print_json(found) if as_json else _show(found)
    raise typer.Exit(0 if found.commit else NO_VERDICT)


def _tell(tried: "Tried") -> None:
    reason = f"\n{'':9}{tried.reason}" if tried.reason else ""
    standing = tried.standing.ljust(9), _STYLES[tried.standing]
    console.note(standing, f"{tried.commit[:12]}  {tried.subject}", (reason, "dim"))


def _show(found: "Bisection") -> None:
    first, *skipped = found.candidates
    lead = "It fails by" if skipped else "The first failing commit is"
    console.say(f"\n{lead} ", (first, "bold"), f"\n  {found.description}")
    if skipped:
        console.say("The cause may also be in one of these, which could not be tried:")
        console.say(*(f"  {commit}\n" for commit in skipped))
    for case in found.cases[:_MOST_CASES]:
        console.say("\n", console.status(case.status, 7), case.name)
        for finding in case.findings[:1]:
            console.say("  ", replace(finding, remedy=None).describe().replace("\n", "\n  "))
    for finding in found.findings:
        console.say("\n", finding.describe())
    if (more := len(found.cases) - _MOST_CASES) > 0:
        console.say(f"\nAnd {plural(more, 'more case')}. --json has them all.")
