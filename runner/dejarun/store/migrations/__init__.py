"""Alembic migrations, run whenever an older database is opened."""

from pathlib import Path
from threading import Lock

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

_alembic = Lock()  # its context is global to the process


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config


def known_versions() -> list[str]:
    """The schema versions that this release knows, newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def upgrade(connection: Connection) -> None:
    config = _config()
    config.attributes["connection"] = connection
    with _alembic:
        command.upgrade(config, "head")
