"""Refresh a suite's traces: record them again in workers, and put the new ones in place."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from dejarun.boundary.modes.fallbacks import Fallbacks
from dejarun.common.results import Finding
from dejarun.common.text import composed
from dejarun.config import Deployment, Job
from dejarun.config.deployment import trace_cases
from dejarun.config.document import replace_file, shown
from dejarun.config.names import did_you_mean
from dejarun.errors import ConfigError, TraceError
from dejarun.regression.refresh_case import Refreshed, RefreshTask, refresh_case
from dejarun.regression.suite import SuiteCase, in_order, task_for
from dejarun.runtime.lending import Lender
from dejarun.store import private_folder
from dejarun.trace.reader import parse_trace, read_text
from dejarun.workers.local import LocalWorkers

_DRAFT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class RefreshOptions:
    """The flags of `dejarun refresh`."""

    keep_answers: bool = False
    live_reads: bool = False
    failing: bool = False
    accept: bool = False


def choose(job: Job[Any], patterns: Sequence[str]) -> list[SuiteCase]:
    """The cases that the patterns select.

    A pattern is a case's name, a glob of names, or the path or stem of its trace.
    """
    cases = [SuiteCase(*each) for each in trace_cases(job)]
    chosen: set[str] = set()
    for pattern in map(composed, patterns):
        fitting = [case.name for case in cases if case.name == pattern] or [
            case.name
            for case in cases
            if fnmatchcase(case.name, pattern)
            or pattern == composed(case.path.stem)
            or composed(str(Path(pattern).absolute())) == composed(str(case.path))
        ]
        if not fitting:
            remedy = (
                did_you_mean(pattern, [case.name for case in cases]) if cases else "It has none."
            )
            raise ConfigError(f'"{job.name}" has no case "{pattern}". {remedy}')
        chosen.update(fitting)
    # Two cases may share one file, which can be replaced only once.
    by_file = {c.path.resolve(): c for c in reversed(cases) if not patterns or c.name in chosen}
    return list(reversed(by_file.values()))


class Refresher:
    """Records the cases of one suite again, and keeps each new trace as a draft or in place."""

    def __init__(self, deployment: Deployment, job: Job[Any], options: RefreshOptions) -> None:
        self._deployment, self._job, self._options = deployment, job, options
        # An eval's trace keeps its answers, since they hold the failure that it tests for.
        self.keeps_answers = options.keep_answers or job.has_trials
        self._drafts = deployment.settings.state / "drafts"
        self.draft_of: dict[str, Path] = {}  # each case's draft file
        self._lender = Lender(deployment, job, datetime.now(UTC))
        self._fatal: Refreshed | None = None

    def run(self, cases: list[SuiteCase]) -> Iterator[tuple[SuiteCase, Refreshed]]:
        """Refresh the cases in order, storing each at once so that an interruption loses none."""
        drafts(self._deployment)
        spec = self._job.spec
        open_workers, timeout = LocalWorkers(self._deployment.root), spec.timeout.total_seconds()
        with open_workers(
            concurrency=spec.concurrency, env=spec.env, sandbox=spec.confinement()
        ) as workers:
            for case, refreshed in in_order(
                cases,
                lambda case: workers.start(refresh_case, self._task(case), timeout),
                ahead=2 * spec.concurrency,
                stopped=lambda: self._fatal,
                failed=lambda finding: Refreshed("error", finding),
            ):
                refreshed = replace(refreshed, notices=refreshed.notices + workers.notices)
                self._fatal = refreshed if refreshed.fatal else self._fatal
                try:
                    self._store(case, refreshed)
                except (ConfigError, TraceError, OSError) as error:
                    yield case, Refreshed("error", Finding("not_written", "breaking", str(error)))
                else:
                    yield case, replace(refreshed, text="")

    def _task(self, case: SuiteCase) -> RefreshTask:
        options, job = self._options, self._job
        replay = task_for(self._deployment, job, case)
        draft = self.draft_of[case.name] = self._draft(case, replay.trace)
        task = RefreshTask(
            replace(replay, source=shown(case.path), any_prompt=False),
            self.keeps_answers,
            options.live_reads,
            ("stale" if job.has_trials else "failing") if options.failing else None,
            list(self._deployment.secrets),
            job.spec.allow_hosted_tools,
            self._lender.fallbacks(parse_trace(replay.trace, shown(case.path)))
            if job.spec.borrow
            else Fallbacks(fakes=job.spec.fakes),
        )
        if options.accept and (options.live_reads or not self.keeps_answers):
            # Accept the draft that was reviewed, since a second live run would differ.
            with suppress(TraceError):
                task.draft = read_text(draft)
        return task

    def _draft(self, case: SuiteCase, text: str) -> Path:
        key = repr([self._job.name, case.name, text, self.keeps_answers, self._options.live_reads])
        return self._drafts / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.jsonl"

    def _store(self, case: SuiteCase, refreshed: Refreshed) -> None:
        if refreshed.state == "error":
            return
        draft = self.draft_of[case.name]
        if refreshed.state == "changed" and not self._options.accept:
            private_folder(self._deployment.settings.state)
            self._drafts.mkdir(exist_ok=True)
            replace_file(draft, refreshed.text.encode())
            return
        if refreshed.state == "changed":
            if self._draft(case, read_text(case.path)) != draft:
                raise TraceError(f"{shown(case.path)} was edited meanwhile. Refresh it again.")
            replace_file(case.path, refreshed.text.encode())
        draft.unlink(missing_ok=True)


def drafts(deployment: Deployment) -> list[Path]:
    """The drafts that wait for review. Those that have waited a day are removed."""
    folder = deployment.settings.state / "drafts"
    for draft in folder.glob("*.jsonl"):
        with suppress(OSError):
            if draft.stat().st_mtime < time.time() - _DRAFT_SECONDS:
                draft.unlink()
    return sorted(folder.glob("*.jsonl"))
