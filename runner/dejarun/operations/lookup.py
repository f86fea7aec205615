"""Finds a trace by what a person typed: a path, a URL, or the start of an id."""

import os
from pathlib import Path

from dejarun.config import Deployment
from dejarun.config.cases import trace_cases
from dejarun.config.yaml.document import shown_location
from dejarun.trace import storage
from dejarun.trace.events import Trace


class TraceLookup:
    """Finds a deployment's traces: production's, and after them those of trials and suites."""

    def __init__(self, deployment: Deployment, location: str | None = None) -> None:
        self.deployment = deployment
        self.folder = storage.open(location or deployment.settings.traces.dir)
        self.trials = storage.open_trials(self.folder.location, deployment.settings.state)

    def read(self, given: str) -> Trace:
        trace = storage.read(location := self.locate(given))
        trace.source = shown_location(location)
        return trace

    def locate(self, given: str) -> str:
        return self.copies(given)[0]

    def copies(self, given: str) -> list[str]:
        """Each place that holds the trace. Raises TraceError where there is none."""
        if os.path.isfile(given) or "/" in given or os.sep in given or given.endswith(".jsonl"):
            return [given]
        return self.with_id(given)

    def with_id(self, given: str) -> list[str]:
        """The copies of the trace with this id. Any text is safe, as none is taken for a path."""
        return storage.copies(given, [self.folder, self.trials], self.suite_files())

    def suite_files(self) -> list[Path]:
        suites = self.deployment.suite_jobs
        return list(dict.fromkeys(path for job in suites for _, path, _ in trace_cases(job)))
