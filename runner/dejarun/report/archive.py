"""The folder of past reports: three files each, named for the moment in UTC."""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec

from dejarun.common.files import write_atomically
from dejarun.config import Deployment
from dejarun.errors import ConfigError
from dejarun.report.model import FORMAT
from dejarun.store import private_folder
from dejarun.store.tables import from_json

T = TypeVar("T")

_STAMP = "%Y%m%dT%H%M%SZ"
_ID = r"(?P<id>(?P<stamp>\d{8}T\d{6}Z)(?:-(?P<copy>\d+))?)"
_FILE = re.compile(rf"{_ID}\.(?P<suffix>html|md|json)(?P<draft>\.\w+\.tmp)?")


class _Version(msgspec.Struct):
    format: int


class Heading(msgspec.Struct):
    """The part of a report that the list of reports shows."""

    written: datetime
    headline: str
    quiet: bool


class Archive:
    """A deployment's past reports."""

    def __init__(self, deployment: Deployment) -> None:
        self._state = deployment.settings.state
        self.folder = self._state / "reports"

    def new_id(self, now: datetime) -> str:
        stamp = f"{now.astimezone(UTC):{_STAMP}}"
        names = (f"{stamp}-{copy}" if copy > 1 else stamp for copy in count(1))
        return next(name for name in names if not (self.folder / f"{name}.json").exists())

    def save(self, name: str, suffix: str, text: str) -> Path:
        """Write one of a report's files, in one step and readable only by its owner."""
        private_folder(self._state)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        path = self.folder / f"{name}.{suffix}"
        write_atomically(path, text.encode(errors="backslashreplace"))
        return path

    def ids(self) -> list[str]:
        """The ids of the reports, newest first."""
        whole = [name for name in self._files() if name["suffix"] == "json" and not name["draft"]]
        whole.sort(key=lambda name: (name["stamp"], int(name["copy"] or 0)), reverse=True)
        return [name["id"] for name in whole]

    def file(self, name: str, suffix: str) -> Path | None:
        """A report's file, or None.

        It is chosen from the listing, so that no caller's text becomes part of a path.
        """
        wanted = f"{name}.{suffix}"
        return next((self.folder / f[0] for f in self._files() if f[0] == wanted), None)

    def prune(self, before: datetime) -> int:
        """Remove old reports, except the newest, and return how many went."""
        cutoff, kept = f"{before.astimezone(UTC):{_STAMP}}", self.ids()[:1]
        removed = set()
        for name in self._files():
            if name["stamp"] < cutoff and name["id"] not in kept:
                with suppress(FileNotFoundError):
                    (self.folder / name[0]).unlink()
                    removed.add(name["id"])
        return len(removed)

    def _files(self) -> list[re.Match[str]]:
        try:
            with os.scandir(self.folder) as entries:
                names = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
        except FileNotFoundError:
            return []
        return [found for name in names if (found := _FILE.fullmatch(name))]


def read_report(path: Path, shape: type[T]) -> T:
    """Read a report's JSON file as a DriftReport, or only its Heading."""
    try:
        data = path.read_text(encoding="utf-8")
        if (version := from_json(data, _Version).format) > FORMAT:
            raise ConfigError(
                f"{path.name} has format {version}, and this dejarun reads format {FORMAT}. "
                "Upgrade dejarun, or open the HTML file beside it."
            )
        return from_json(data, shape)
    except (OSError, ValueError, msgspec.MsgspecError):
        raise ConfigError(f"{path.name} cannot be read. Open the HTML file beside it.") from None
