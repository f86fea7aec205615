"""`dejarun database`."""

from pathlib import Path
from typing import Annotated

import typer

from dejarun.cli.app import deployment
from dejarun.cli.render import console
from dejarun.errors import ConfigError
from dejarun.text import plural

app = typer.Typer(help="Work with the history's database.", no_args_is_help=True)


@app.command()
def copy(
    ctx: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="By default, the state folder's.")
    ] = None,
) -> None:
    """Copy a SQLite history into the configured PostgreSQL database, which must be empty."""
    from dejarun.store.copying import copy_history

    loaded = deployment(ctx)
    if not (url := loaded.settings.database) or url.startswith("sqlite"):
        raise ConfigError(
            f"{loaded.file.name} names no PostgreSQL database to copy into. "
            "Add one, as in: database: postgresql://user@host/name"
        )
    source = file or loaded.settings.state / "dejarun.db"
    counts = copy_history(source, url)
    copied = ", ".join(plural(count, table.removesuffix("s")) for table, count in counts.items())
    console.say(f"Copied {copied}.")
    console.say(f"{source} is kept, and is no longer used.")
