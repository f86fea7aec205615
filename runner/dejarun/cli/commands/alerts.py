"""dejarun alerts."""

import sys
from datetime import UTC, datetime, tzinfo
from typing import TYPE_CHECKING, Annotated

import typer

from dejarun.cli.app import FAILED, NO_VERDICT, deployment, duration_option
from dejarun.cli.render import console
from dejarun.common.results import IMPACTS, describe_impact
from dejarun.common.text import composed, plural, shorten
from dejarun.errors import ConfigError

if TYPE_CHECKING:
    from dejarun.alerts.overview import AcceptanceView, AlertView, SilenceView, UndeliveredView
    from dejarun.operations.accept import Proposal

app = typer.Typer(help="Work with alerts.", no_args_is_help=True)

Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="An alert's id, JOB, or JOB/CASE. Globs work.",
        callback=lambda value: composed(value),  # as the names of jobs and cases are
    ),
]
By = Annotated[
    str | None,
    typer.Option(metavar="NAME", envvar=["USER", "USERNAME"], help="Who is doing this."),
]
_STYLES = {"firing": "red", "acked": "yellow", "notice": "yellow", "resolved": "green"}


@app.command("list")
def list_alerts(
    ctx: typer.Context,
    everything: Annotated[
        bool, typer.Option("--all", help="Also resolved alerts, accepted changes and old messages.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show open alerts, silences and undelivered messages."""
    from dejarun.alerts.overview import overview
    from dejarun.jobs import open_history

    loaded = deployment(ctx)
    with open_history(loaded) as store:
        found = overview(store, loaded, datetime.now(UTC), everything=everything)
    if as_json:
        console.print_json(found)
        return
    _show_alerts(found.alerts, loaded.zone)
    _show_silences(found.silences, loaded.zone)
    _show_accepted(found.accepted if everything else [], loaded.zone)
    _show_messages(found.undelivered, loaded.zone)


@app.command()
def ack(ctx: typer.Context, target: Target, by: By = None) -> None:
    """Stop an alert's reminders. It still notifies you when it resolves or breaks in a new way."""
    from dejarun.alerts import oncall, wording
    from dejarun.jobs import open_history

    with open_history(loaded := deployment(ctx)) as store:
        for incident in oncall.acknowledge(store, loaded, target, datetime.now(UTC), by):
            console.say(f"Acknowledged {wording.subject(incident)} ({incident.id[:8]}).")


@app.command()
def accept(
    ctx: typer.Context,
    target: Target,
    change: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Only this change, as an alert's command names it."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask on a terminal.")] = False,
    by: By = None,
) -> None:
    """Make a change that a canary or an eval has shown the new normal."""
    from dejarun.jobs import Runner
    from dejarun.operations.accept import Acceptor, outcome

    with Runner(loaded := deployment(ctx)) as runner:
        acceptor = Acceptor(runner.store, loaded, datetime.now(UTC), by)
        proposals = acceptor.propose(target, change or ())
        for proposal in proposals:
            _show_proposal(proposal)
        asks = not yes and sys.stdin.isatty() and not all(each.is_done for each in proposals)
        if asks and not typer.confirm("Accept?"):
            console.note("Nothing was accepted.")
            raise typer.Exit(FAILED)
        for proposal in proposals:
            console.say(outcome(acceptor.accept(proposal).acceptance))
        for waiting in runner.deliver():
            console.warn(str(waiting))


@app.command()
def undo(
    ctx: typer.Context,
    target: Annotated[
        str,
        typer.Argument(metavar="TARGET", help="The id that accept gave, or JOB, or JOB/CASE."),
    ],
    by: By = None,
) -> None:
    """Take back an accept. The baseline is restored, and the alert opens again."""
    from dejarun.jobs import Runner
    from dejarun.operations.accept import Acceptor, outcome

    with Runner(loaded := deployment(ctx)) as runner:
        acceptor = Acceptor(runner.store, loaded, datetime.now(UTC), by)
        console.say(outcome(acceptor.undo(composed(target))))
        for waiting in runner.deliver():
            console.warn(str(waiting))


@app.command()
def silence(
    ctx: typer.Context,
    target: Target,
    length: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 2h or 3d.")
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Shown in the list.")] = None,
    end: Annotated[bool, typer.Option("--end", help="End the silence now.")] = False,
    by: By = None,
) -> None:
    """Hold alerts back for a time. Whatever is still failing is told when it ends."""
    from dejarun.alerts import oncall, wording
    from dejarun.jobs import open_history

    if end == (length is not None):
        raise ConfigError("Say how long, as in --for 2h, or end a silence with --end.")
    loaded, now = deployment(ctx), datetime.now(UTC)
    with open_history(loaded) as store:
        if end:
            ended = oncall.end_silence(store, loaded, target, now, by)
            console.say(f"Ended the silence on {wording.subject(ended[0])}.")
            return
        lasting = duration_option("--for", length)
        added = oncall.silence(store, loaded, target, now, lasting, reason, by)
        if oncall.fits_no_case(store, added):
            console.warn(f'No case of the last run fits "{added.case}". Check its spelling.')
    until = wording.moment(added.until, loaded.zone)
    console.say(f"Silenced {wording.subject(added)} until {until}.")


@app.command()
def test(
    ctx: typer.Context,
    receivers: Annotated[
        list[str] | None,
        typer.Argument(metavar="[RECEIVER]...", help="A name or a type. By default, every one."),
    ] = None,
) -> None:
    """Send a made-up alert and its resolution. A pager will page."""
    from dejarun.alerts.oncall import send_sample
    from dejarun.alerts.routing import routes_to
    from dejarun.config.yaml.complaints import did_you_mean
    from dejarun.config.yaml.document import shown
    from dejarun.jobs import Runner

    loaded = deployment(ctx)
    routes = routes_to(loaded.receivers)
    if not routes:
        raise ConfigError(f'There is no receiver. Add one under "alerts" in {shown(loaded.file)}.')
    known = [*routes, *sorted({route.spec.type for route in routes.values()})]
    for name in receivers or ():
        if name not in known:
            raise ConfigError(f'There is no receiver "{name}". {did_you_mean(name, known)}')
    errors = []
    with Runner(loaded) as runner:
        for name, route in routes.items():
            if not receivers or name in receivers or route.spec.type in receivers:
                errors.append(error := send_sample(runner.sender, route, datetime.now(UTC)))
                outcome = ("not delivered", "red") if error else ("delivered", "green")
                console.say(f"{name}: ", outcome, f": {error}" if error else "")
    raise typer.Exit(NO_VERDICT if any(errors) else 0)


def _show_alerts(alerts: list["AlertView"], zone: tzinfo) -> None:
    from dejarun.alerts.wording import moment, subject
    from dejarun.receivers.base import one_line

    if not alerts:
        console.say("No alert is open.")
        return
    rows: list[list[console.Part]] = [
        [
            one.id[:8],
            (one.standing, _STYLES.get(one.standing, "dim")),
            subject(one),
            moment(one.since, zone),
            (one.accepted and one.accepted.by) or one.acked_by or one.silenced_by or "",
            one_line(
                f"{IMPACTS[one.impact]}: {one.why}"
                if one.impact and one.impact_detail
                else one.why,
                100,
            ),
        ]
        for one in alerts
    ]
    console.table(["ID", "STATE", "ALERT", "SINCE", "BY", "WHY"], rows)


def _show_silences(silences: list["SilenceView"], zone: tzinfo) -> None:
    from dejarun.alerts.wording import moment, subject

    if silences:
        console.say()
        rows = [
            [x.id[:8], subject(x), moment(x.until, zone), x.by or "", x.reason or ""]
            for x in silences
        ]
        console.table(["ID", "SILENCED", "UNTIL", "BY", "REASON"], rows)


def _show_accepted(accepted: list["AcceptanceView"], zone: tzinfo) -> None:
    from dejarun.alerts.wording import moment, subject

    rows = [
        [
            one.id[:8],
            subject(one),
            moment(one.at, zone),
            one.by or "",
            f"{moment(one.undone, zone)} by {one.undone_by or 'someone'}" if one.undone else "",
            (f"{IMPACTS['breaks']}: " if one.impact == "breaks" else "")
            + shorten("; ".join(each.message for each in one.findings), 100),
        ]
        for one in accepted
    ]
    if rows:
        console.say()
        console.table(["ID", "ACCEPTED", "AT", "BY", "UNDONE", "CHANGE"], rows)


def _show_proposal(proposal: "Proposal") -> None:
    from dejarun.alerts.wording import subject

    one = proposal.acceptance
    console.say((subject(one), "bold"))
    for finding in one.findings:
        console.say(f"  - {finding.message}")
    if impact := describe_impact(one.impact, one.impact_detail):
        console.say((f"  {impact}", "red" if one.impact == "breaks" else ""))
    for line in proposal.diff.splitlines():
        console.say((f"    {line}", {"+": "green", "-": "red"}.get(line[:1], "dim")))
    console.say(f"  {proposal.effect}")


def _show_messages(messages: list["UndeliveredView"], zone: tzinfo) -> None:
    from dejarun.alerts.wording import moment

    if messages:
        console.say(f"\n{plural(len(messages), 'message')} not delivered:")
        rows = [
            [one.receiver, one.state, moment(one.created, zone), one.title, one.error or ""]
            for one in messages
        ]
        console.table(["RECEIVER", "STATE", "QUEUED", "MESSAGE", "LAST ERROR"], rows)
