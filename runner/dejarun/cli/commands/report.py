"""dejarun report"""

from typing import Annotated

import typer

from dejarun.cli.app import NO_VERDICT, deployment
from dejarun.cli.render import console


def report(
    ctx: typer.Context,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole report.")] = False,
) -> None:
    """Write the drift report now, and send its summary."""
    from dejarun.config.yaml.document import shown
    from dejarun.jobs import Runner

    loaded = deployment(ctx)
    with Runner(loaded) as runner:
        try:
            written = runner.report()
        except OSError as error:
            folder = shown(loaded.settings.state / "reports")
            console.note(
                f"{folder}: the report cannot be written ({error.strerror}). "
                "Make room or allow writing there; the next report covers this period too."
            )
            raise typer.Exit(NO_VERDICT) from None
        if as_json:
            console.say(written.json.read_text(encoding="utf-8").rstrip())
        else:
            console.say((written.headline, "bold"), written.summary.removeprefix(written.headline))
            console.say("\n", shown(written.html), ("  (.md and .json beside it)", "dim"))
        undelivered = runner.deliver()
    for waiting in undelivered:
        console.warn(str(waiting))
    if undelivered:
        raise typer.Exit(NO_VERDICT)
