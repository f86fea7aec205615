"""dejarun bisect."""

from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace

from dejarun.cli.app import NO_VERDICT, deployment
from dejarun.cli.render import console
from dejarun.text import composed, plural

if TYPE_CHECKING:
    from dejarun.operations.bisect import Bisection, Tried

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
