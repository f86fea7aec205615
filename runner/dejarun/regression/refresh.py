"""Refresh a suite's traces: record them again in workers, and put the new ones in place."""

import hashlib
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from dejarun.codes import Code
from dejarun.config import Deployment, Job
from dejarun.config.cases import require_trace, trace_cases
from dejarun.config.yaml.complaints import did_you_mean
from dejarun.config.yaml.document import shown
from dejarun.config.yaml.edit import replace_file
from dejarun.errors import ConfigError, TraceError
from dejarun.regression.case import Order
from dejarun.regression.refresh_case import Plan, Refreshed
from dejarun.regression.window import submitted_ahead
from dejarun.results import Finding
from dejarun.store import private_folder
from dejarun.text import composed
from dejarun.trace.reader import read_text
from dejarun.workers.interface import Outcome, Task, Workers, failure_finding
from dejarun.workers.local.pool import LocalWorkers

_DRAFT_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Options:
    keep_answers: bool = False
    live_reads: bool = False
    failing: bool = False
    accept: bool = False


@dataclass
class Case:
    name: str
    path: Path
    spec: Any
    text: str = ""  # of the trace as it was
    draft: Path | None = None


def choose(job: Job[Any], patterns: Sequence[str]) -> list[Case]:
    """A pattern is a case's name, a glob of names, or the path or stem of its trace."""
    cases = [Case(*each) for each in trace_cases(job)]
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
    # Two cases may rest on one file, which can be replaced only once.
    by_file = {c.path.resolve(): c for c in reversed(cases) if not patterns or c.name in chosen}
    return list(reversed(by_file.values()))


class Refresher:
    def __init__(self, deployment: Deployment, job: Job[Any], options: Options) -> None:
        self._deployment, self._job, self._options = deployment, job, options
        # An eval's trace is there for the failure in its answers.
        self.keeps_answers = options.keep_answers or job.kind == "eval"
        self._drafts = deployment.settings.state / "drafts"
        self._fatal: Refreshed | None = None

    def run(self, cases: list[Case]) -> Iterator[tuple[Case, Refreshed]]:
        """In order, each one stored as it comes, so that an interruption loses no answer."""
        self._drop_old_drafts()
        spec = self._job.spec
        open_workers = LocalWorkers(self._deployment.root)
        with open_workers(concurrency=spec.concurrency, env=spec.env) as workers:
            submit = partial(self._submit, workers=workers)
            for case, pending in submitted_ahead(cases, submit, 2 * spec.concurrency):
                yield self._settle(case, pending)

    def _submit(self, case: Case, workers: Workers) -> Future[Outcome] | Refreshed:
        if self._fatal:
            return self._fatal
        try:
            require_trace(self._job, case.spec, case.path)
            case.text = read_text(case.path)
        except TraceError as error:
            return _error("trace_unreadable", str(error))
        options, job = self._options, self._job
        key = repr([job.name, case.name, case.text, self.keeps_answers, options.live_reads])
        case.draft = self._drafts / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.jsonl"
        plan = Plan(
            self._order(case),
            self.keeps_answers,
            options.live_reads,
            ("stale" if job.kind == "eval" else "failing") if options.failing else None,
            list(self._deployment.secrets),
        )
        if options.accept and (options.live_reads or not self.keeps_answers):
            # What is accepted is what was reviewed: a live answer would not come again.
            with suppress(TraceError):
                plan.draft = read_text(case.draft)
        function = "dejarun.regression.refresh_case:in_worker"
        return workers.submit(
            Task(function, msgspec.to_builtins(plan), job.spec.timeout.total_seconds())
        )

    def _order(self, case: Case) -> Order:
        suite, replayed = self._job.spec, self._job.kind == "replay"
        return Order(
            job=self._job.name,
            case=case.name,
            agent=suite.agent,
            trace=case.text,
            source=shown(case.path),
            setup=suite.setup,
            places={key: self._job.place(key) for key in ("agent", "setup")},
            expect=[each.plain() for each in case.spec.expect] if replayed else [],
            dry_run=suite.dry_run or not replayed,
            max_misses=case.spec.max_misses if replayed else None,
            real_clock=suite.clock == "real",
            redact=self._deployment.settings.redact.model_dump(),
        )

    def _settle(self, case: Case, pending: Future[Outcome] | Refreshed) -> tuple[Case, Refreshed]:
        if isinstance(pending, Refreshed):
            return case, pending
        if self._fatal and pending.cancel():
            return case, self._fatal
        outcome = pending.result()
        if outcome.failure:
            return case, Refreshed("error", failure_finding(outcome, "breaking"))
        refreshed = msgspec.convert(outcome.value, Refreshed)
        if refreshed.fatal:
            self._fatal = refreshed
        try:
            self._store(case, refreshed)
        except (ConfigError, TraceError, OSError) as error:
            return case, _error("not_written", str(error))
        refreshed.text = case.text = ""
        return case, refreshed

    def _store(self, case: Case, refreshed: Refreshed) -> None:
        if case.draft is None:
            return
        if refreshed.state == "changed" and not self._options.accept:
            private_folder(self._deployment.settings.state)
            self._drafts.mkdir(exist_ok=True)
            replace_file(case.draft, refreshed.text.encode())
            return
        if refreshed.state == "changed":
            if read_text(case.path) != case.text:
                raise TraceError(f"{shown(case.path)} was edited meanwhile. Refresh it again.")
            replace_file(case.path, refreshed.text.encode())
        case.draft.unlink(missing_ok=True)

    def _drop_old_drafts(self) -> None:
        for draft in self._drafts.glob("*.jsonl"):
            with suppress(OSError):
                if draft.stat().st_mtime < time.time() - _DRAFT_SECONDS:
                    draft.unlink()


def _error(code: Code, message: str) -> Refreshed:
    return Refreshed("error", Finding(code, "breaking", message))
