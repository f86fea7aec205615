"""The commands under `dejarun alerts`."""

import sys
from datetime import UTC, datetime
from typing import Annotated

import typer

from dejarun.alerts import oncall
from dejarun.alerts.oncall import overview, send_sample
from dejarun.alerts.routing import routes_to
from dejarun.alerts.wording import moment, subject
from dejarun.cli import FAILED, NO_VERDICT, console
from dejarun.cli.app import By, Json, argument, deployment, duration, flag, option
from dejarun.common.document import Block, Effect, Item, Line, Table, Verbatim, findings
from dejarun.common.results import IMPACTS, Impact
from dejarun.common.text import composed, one_line, plural
from dejarun.config.document import shown
from dejarun.config.names import did_you_mean
from dejarun.errors import ConfigError
from dejarun.jobs import Runner, open_history
from dejarun.operations.accept import Acceptor, outcome

app = typer.Typer()

# A target is put in Unicode's NFC form, as the names of jobs and cases are.
Target = Annotated[
    str, argument("TARGET", "An alert's id, JOB, or JOB/CASE. Globs work.", parser=composed)
]


@app.command("list")
def list_alerts(
    ctx: typer.Context,
    everything: Annotated[bool, flag("--all", "Also show past alerts and accepts.")] = False,
    as_json: Json = False,
) -> None:
    """Show open alerts, silences and undelivered messages."""

    loaded = deployment(ctx)
    with open_history(loaded) as store:
        found = overview(store, loaded, datetime.now(UTC), everything=everything)
    if as_json:
        console.print_json(found)
        return

    def when(at: datetime) -> str:
        return moment(at, loaded.zone)

    alerts: list[list[Line]] = [
        [
            one.id[:8],
            console.status(one.standing),
            subject(one),
            when(one.since),
            (one.accepted and one.accepted.by) or one.acked_by or one.silenced_by or "",
            _gist(one.impact if one.impact_detail else None, one.why),
        ]
        for one in found.alerts
    ]
    silences = [
        [one.id[:8], subject(one), when(one.until), one.by or "", one.reason or ""]
        for one in found.silences
    ]
    accepted = [
        [
            one.id[:8],
            subject(one),
            when(one.at),
            one.by or "",
            f"{when(one.undone)} by {one.undone_by or 'someone'}" if one.undone else "",
            _gist(one.impact, "; ".join(each.message for each in one.findings)),
        ]
        for one in (found.accepted if everything else ())
    ]
    waiting = [
        [one.receiver, one.state, when(one.created), one.title, one.error or ""]
        for one in found.undelivered
    ]
    headings = "ID", "STATE", "ALERT", "SINCE", "BY", "WHY"
    console.show(Table(headings, alerts) if alerts else "No alert is open.")
    if silences:
        console.show("", Table(("ID", "SILENCED", "UNTIL", "BY", "REASON"), silences))
    if accepted:
        console.show("", Table(("ID", "ACCEPTED", "AT", "BY", "UNDONE", "CHANGE"), accepted))
    if waiting:
        table = Table(("RECEIVER", "STATE", "QUEUED", "MESSAGE", "LAST ERROR"), waiting)
        console.show("", f"{plural(len(waiting), 'message')} not delivered:", table)


def _gist(impact: Impact | None, why: str) -> str:
    return one_line(f"{IMPACTS[impact]}: {why}" if impact else why, 100)


@app.command()
def ack(ctx: typer.Context, target: Target, by: By = None) -> None:
    """Stop an alert's reminders. It still notifies you when it resolves or breaks in a new way."""

    with open_history(loaded := deployment(ctx)) as store:
        for incident in oncall.acknowledge(store, loaded, target, datetime.now(UTC), by):
            console.say(f"Acknowledged {subject(incident)} ({incident.id[:8]}).")


@app.command()
def accept(
    ctx: typer.Context,
    target: Target,
    change: Annotated[list[str] | None, option("ID", "Only the change with this id.")] = None,
    yes: Annotated[bool, flag("--yes -y", "Do not ask on a terminal.")] = False,
    by: By = None,
) -> None:
    """Accept a change that a canary or an eval found, so that it becomes the baseline."""

    with Runner(loaded := deployment(ctx)) as runner:
        acceptor = Acceptor(runner.store, loaded, datetime.now(UTC), by)
        proposals = acceptor.propose(target, change or ())
        for one, effect, diff, _ in proposals:
            found = findings(one.findings, detail=False, remedy=False)
            below: list[Block] = [found, Effect(one.impact, one.impact_detail), Verbatim(diff)]
            console.show(Item((subject(one), "bold"), [*below, effect]), full=True)
        asks = not yes and sys.stdin.isatty() and not all(each.is_done for each in proposals)
        if asks and not typer.confirm("Accept?"):
            console.note("Nothing was accepted.")
            raise typer.Exit(FAILED)
        for proposal in proposals:
            console.say(outcome(acceptor.accept(proposal).acceptance))
        console.warn(*runner.deliver())


@app.command()
def undo(
    ctx: typer.Context,
    target: Annotated[str, argument("TARGET", "The id that accept gave, or JOB, or JOB/CASE.")],
    by: By = None,
) -> None:
    """Take back an accept. The baseline is restored, and the alert opens again."""

    with Runner(loaded := deployment(ctx)) as runner:
        acceptor = Acceptor(runner.store, loaded, datetime.now(UTC), by)
        console.say(outcome(acceptor.undo(composed(target))))
        console.warn(*runner.deliver())


@app.command()
def silence(
    ctx: typer.Context,
    target: Target,
    length: Annotated[str | None, option("DURATION", "Such as 2h or 3d.", "--for")] = None,
    reason: Annotated[str | None, option("TEXT", "Shown in the list.")] = None,
    end: Annotated[bool, flag("--end", "End the silence now.")] = False,
    by: By = None,
) -> None:
    """Silence alerts for a time. When it ends, you are notified of whatever still fails."""

    if end == (length is not None):
        raise ConfigError("Say how long, as in --for 2h, or end a silence with --end.")
    loaded, now = deployment(ctx), datetime.now(UTC)
    with open_history(loaded) as store:
        if end:
            ended = oncall.end_silence(store, loaded, target, now, by)
            console.say(f"Ended the silence on {subject(ended[-1])}.")
            return
        lasting = duration("--for", length)
        added = oncall.silence(store, loaded, target, now, lasting, reason, by)
        if oncall.fits_no_case(store, added):
            console.warn(f'No case of the last run fits "{added.case}". Check its spelling.')
    until = moment(added.until, loaded.zone)
    console.say(f"Silenced {subject(added)} until {until}.")


@app.command()
def test(
    ctx: typer.Context,
    receivers: Annotated[
        list[str] | None, argument("[RECEIVER]...", "A name or a type. By default, every one.")
    ] = None,
) -> None:
    """Send a made-up alert and its resolution. A pager will page."""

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
                said = ("not delivered", "red") if error else ("delivered", "green")
                console.say(f"{name}: ", said, f": {error}" if error else "")
    raise typer.Exit(NO_VERDICT if any(errors) else 0)
