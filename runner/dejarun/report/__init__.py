"""The drift report: one model of what changed, written as HTML, Markdown and JSON."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec

from dejarun.common.files import write_atomically
from dejarun.common.text import one_line, plural, printable
from dejarun.config import Deployment
from dejarun.config.specs.settings import time_zone
from dejarun.errors import ConfigError
from dejarun.report import html, sections
from dejarun.report.builder import Period, build
from dejarun.report.model import FORMAT, DriftReport
from dejarun.report.wording import SUBJECTS, extent
from dejarun.store import Store, private_folder
from dejarun.store.quotes import Revise, revise_json
from dejarun.store.tables import from_json, to_json

T = TypeVar("T")

_STAMP = "%Y%m%dT%H%M%SZ"
_ID = r"(?P<id>(?P<stamp>\d{8}T\d{6}Z)(?:-(?P<copy>\d+))?)"
_FILE = re.compile(rf"{_ID}\.(?P<suffix>html|md|json)(?P<draft>\.\w+\.tmp)?")
_NOTE = ("", "report")  # no job has an empty name
_NOTE_FORMAT = 1
_SAME_SITTING = timedelta(hours=1)
_MOST_NAMED = 5


@dataclass(frozen=True)
class WrittenReport:
    """A report's three files, and what it says in short."""

    html: Path
    markdown: Path
    json: Path
    headline: str
    summary: str  # plain text, a few lines, with third parties' words in it
    quiet: bool


def write_report(
    deployment: Deployment,
    store: Store,
    now: datetime,
    label: str | None = None,
    troubles: Sequence[str] = (),
) -> WrittenReport:
    """Write the report for the period since the last one.

    Raises OSError if it cannot be written. The next report then covers this period too.
    """
    period = _next_period(store, now)
    report, reported = build(deployment, store, now, period, troubles=troubles)
    report.label = label
    archive = Archive(deployment)
    name = archive.new_id(now)
    site = deployment.settings.web.site
    page, text, data = _save(archive, name, report, site)
    _remember(store, period, now, reported)
    summary = _summary(report, f"{site}/reports/{name}" if site else None)
    return WrittenReport(page, text, data, report.headline, summary, report.quiet)


def prune_reports(deployment: Deployment, now: datetime) -> int:
    return Archive(deployment).prune(now - deployment.settings.report.retention)


def revise_reports(
    deployment: Deployment, revised: Revise, renamed: Revise, problems: list[str], *, dry_run: bool
) -> int:
    """Revise each report's quotes and names, render it again, and count those that change."""
    archive, changed = Archive(deployment), 0
    for name in archive.ids():
        try:
            old = to_json(report := read_report(archive.folder / f"{name}.json", DriftReport))
            for each in report.known_failures:  # any other "reason" is one of a few fixed words
                each.reason = revised(each.reason)
            if (new := revise_json(to_json(report), revised, renamed)) != old and not dry_run:
                _save(archive, name, from_json(new, DriftReport), deployment.settings.web.site)
            changed += new != old
        except (ConfigError, OSError) as error:
            problems.append(f"The report {name} was not redacted, so remove its files: {error}")
    return changed


def _save(
    archive: "Archive", name: str, report: DriftReport, site: str | None
) -> tuple[Path, Path, Path]:
    return (
        archive.save(name, "html", html.render_report(report, site)),
        archive.save(name, "md", sections.markdown(report)),
        archive.save(name, "json", to_json(report) + "\n"),  # last, as listings go by this file
    )


def _summary(report: DriftReport, link: str | None) -> str:
    """The report in a few lines, for a terminal or a chat message."""
    lines = [f"{report.headline} ({report.label})" if report.label else report.headline]
    if not report.quiet:
        for answer in report.answers:
            subject = SUBJECTS[answer.question].capitalize()
            lines.append(f"{subject}: {answer.verdict.lower()}. {answer.evidence}")
            lines += [f"  {answer.lead}"] if answer.lead else []
        zone, known = time_zone(report.timezone), report.known_failures
        for one in known[:_MOST_NAMED]:
            how_often = extent(one, report.written, zone)
            lines.append(f"Still happens: {one_line(one.reason, 120)} ({one.job}, {how_often})")
        if rest := known[_MOST_NAMED:]:
            lines.append(f"  and {plural(len(rest), 'more known failure')}")
        lines += report.warnings
    lines += [link] if link else []
    return "\n".join(printable(line).replace("\n", " ") for line in lines)


class _Version(msgspec.Struct):
    format: int


class _Heading(msgspec.Struct):
    written: datetime
    headline: str
    quiet: bool


class ReportEntry(msgspec.Struct):
    """A past report."""

    id: str
    headline: str  # or why it cannot be read
    written: datetime | None = None
    quiet: bool = False


class Archive:
    """The folder of past reports: three files each, named for the moment in UTC."""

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

    def entry(self, name: str) -> ReportEntry:
        try:
            found = read_report(self.folder / f"{name}.json", _Heading)
        except ConfigError as error:
            return ReportEntry(name, str(error))
        return ReportEntry(name, found.headline, found.written, found.quiet)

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
    """Read a report's JSON file, or the part of it that `shape` names."""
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


class _Memory(msgspec.Struct):
    """The period of the last report, and that of the next."""

    format: int
    covered: Period
    following: Period


def _next_period(store: Store, now: datetime) -> Period:
    memory = _recall(store)
    if memory is None or memory.following.since > now:
        return Period.last_day(now)
    # Reuse the period for a second request soon after, or every answer would be "unknown".
    again = now - memory.following.since < _SAME_SITTING and not any(
        memory.following.covers(run)
        for run in store.latest(light=True).values()
        if run.state != "running"
    )
    return memory.covered if again else memory.following


def _remember(store: Store, covered: Period, now: datetime, reported: dict[str, int]) -> None:
    memory = _recall(store)
    if memory is None or (memory.covered, memory.following.reported) != (covered, reported):
        memory = _Memory(_NOTE_FORMAT, covered, Period(now, reported))
        store.set_note(*_NOTE, msgspec.to_builtins(memory))


def _recall(store: Store) -> _Memory | None:
    if (note := store.note(*_NOTE)) is None:
        return None
    if note["format"] > _NOTE_FORMAT:
        raise ConfigError(
            f"The record of the last report has format {note['format']}, and this dejarun reads "
            f"format {_NOTE_FORMAT}. Upgrade dejarun."
        )
    return msgspec.convert(note, _Memory)
