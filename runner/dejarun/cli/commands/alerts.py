"""dejarun alerts."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, tzinfo
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dejarun.cli.app import NO_VERDICT, deployment, duration_option
from dejarun.cli.render import console
from dejarun.errors import ConfigError
from dejarun.text import composed, plural

if TYPE_CHECKING:
    from dejarun.store import Incident, Message, Silence

app = typer.Typer(help="Work with alerts.", no_args_is_help=True)

Target = Annotated[
    str,
    typer.Argument(
        metavar="TARGET",
        help="An alert's id, JOB, or JOB/CASE. Globs work.",
        callback=lambda value: composed(value),  # as the names of jobs and cases are
    ),
]
_RECENT = timedelta(days=7)


@app.command("list")
def list_alerts(
    ctx: typer.Context,
    everything: Annotated[
        bool, typer.Option("--all", help="Also resolved alerts, and old undelivered messages.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show open alerts, silences and undelivered messages."""
    from dejarun.jobs import open_history

    loaded, now = deployment(ctx), datetime.now(UTC)
    with open_history(loaded) as store:
        incidents = store.open_incidents() + (store.resolved_incidents() if everything else [])
        silences = store.silences(now)
        messages = store.waiting_messages() + [
            message
            for message in store.undeliverable_messages()
            if everything or now - message.created < _RECENT
        ]
    if as_json:
        console.print_json(
            {
                "alerts": [_plain_incident(incident, silences) for incident in incidents],
                "silences": [_fields(one, "job case until reason") for one in silences],
                "undelivered": [_plain_message(message) for message in messages],
            }
        )
        return
    _show_incidents(incidents, silences, loaded.zone)
    _show_silences(silences, loaded.zone)
    _show_messages(messages, loaded.zone)


@app.command()
def ack(ctx: typer.Context, target: Target) -> None:
    """Stop an alert's reminders. It still notifies you when it resolves or breaks in a new way."""
    from dejarun.alerts import oncall, wording
    from dejarun.jobs import open_history

    with open_history(deployment(ctx)) as store:
        for incident in oncall.acknowledge(store, target, datetime.now(UTC)):
            console.say(f"Acknowledged {wording.subject(incident)} ({incident.id[:8]}).")


@app.command()
def silence(
    ctx: typer.Context,
    target: Target,
    length: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 2h or 3d.")
    ] = None,
    reason: Annotated[str | None, typer.Option(metavar="TEXT", help="Shown in the list.")] = None,
    end: Annotated[bool, typer.Option("--end", help="End the silence now.")] = False,
) -> None:
    """Hold alerts back for a time. Whatever is still failing is told when it ends."""
    from dejarun.alerts import oncall, wording
    from dejarun.jobs import open_history

    if end == (length is not None):
        raise ConfigError("Say how long, as in --for 2h, or end a silence with --end.")
    loaded, now = deployment(ctx), datetime.now(UTC)
    with open_history(loaded) as store:
        if end:
            ended = oncall.end_silence(store, target, now)
            console.say(f"Ended the silence on {wording.subject(ended[0])}.")
            return
        added = oncall.silence(
            store, loaded, target, now + duration_option("--for", length), reason
        )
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
    from dejarun.alerts.routing import routes_to
    from dejarun.alerts.sample import send_sample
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


def _fields(record: object, names: str) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names.split()}


def _plain_incident(incident: "Incident", silences: Sequence["Silence"]) -> dict[str, Any]:
    from dejarun.alerts.routing import silence_on

    covering = silence_on(incident, silences) if incident.state == "firing" else None
    plain = _fields(incident, "id state job case kind status since resolved acked findings")
    return {**plain, "silenced_until": covering.until if covering else None}


def _plain_message(message: "Message") -> dict[str, Any]:
    from dejarun.alerts.wording import title

    return {**_fields(message, "id receiver state created attempts error"), "title": title(message)}


def _show_incidents(incidents: list["Incident"], silences: list["Silence"], zone: tzinfo) -> None:
    from dejarun.alerts.routing import silence_on
    from dejarun.alerts.wording import moment, subject
    from dejarun.receivers.base import one_line

    def state(incident: "Incident") -> console.Part:
        if incident.state == "resolved":
            return ("removed", "dim") if incident.resolution == "removed" else ("resolved", "green")
        if silence_on(incident, silences):
            return "silenced", "dim"
        return ("acked", "yellow") if incident.acked else ("firing", "red")

    def why(incident: "Incident") -> str:
        return one_line(incident.findings[0].message, 100) if incident.findings else incident.status

    if not incidents:
        console.say("No alert is open.")
        return
    console.table(
        ["ID", "STATE", "ALERT", "SINCE", "WHY"],
        [
            [one.id[:8], state(one), subject(one), moment(one.since, zone), why(one)]
            for one in incidents
        ],
    )


def _show_silences(silences: list["Silence"], zone: tzinfo) -> None:
    from dejarun.alerts.wording import moment, subject

    if silences:
        console.say()
        rows = [[subject(one), moment(one.until, zone), one.reason or ""] for one in silences]
        console.table(["SILENCED", "UNTIL", "REASON"], rows)


def _show_messages(messages: list["Message"], zone: tzinfo) -> None:
    from dejarun.alerts.wording import moment, title

    if messages:
        console.say(f"\n{plural(len(messages), 'message')} not delivered:")
        rows = [
            [one.receiver, one.state, moment(one.created, zone), title(one), one.error or ""]
            for one in messages
        ]
        console.table(["RECEIVER", "STATE", "QUEUED", "MESSAGE", "LAST ERROR"], rows)
