"""From what a person typed to a trace: a path, a URL, or the start of an id."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from dejarun.config import Deployment
from dejarun.config.cases import trace_cases
from dejarun.config.yaml.document import shown_location
from dejarun.errors import TraceError
from dejarun.trace.events import Trace
from dejarun.trace.reader import read_text
from dejarun.trace.storage.folder import AmbiguousId, TraceFolder, header_in, only_id, trial_folder


class TraceLookup:
    """Finds a deployment's traces: production's, and after them those of trials and suites."""

    def __init__(self, deployment: Deployment, location: str | None = None) -> None:
        self.deployment = deployment
        self.folder = TraceFolder(location or deployment.settings.traces.dir)
        self.trials = trial_folder(self.folder.location, deployment.settings.state)

    def read(self, given: str) -> Trace:
        trace = self.folder.read(location := self.locate(given))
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
        """As `copies`, but never takes it for a path, so it is safe for an id from a request."""
        found, missing = [], []
        for folder in (self.folder, self.trials):
            try:
                found.append(folder.find(given))
            except AmbiguousId:
                raise
            except TraceError as error:
                missing.append(error)
        ids = {location: self._id_at(location) for location in found}
        ids |= {path: id for path, id in self._in_suites.items() if given and id.startswith(given)}
        if not ids:
            raise missing[0]
        only_id(set(ids.values()), given, self.folder.location)
        return list(ids)

    def _id_at(self, location: str) -> str:
        return header_in(self.folder.text(location), location).id

    @cached_property
    def _in_suites(self) -> dict[str, str]:
        ids = {}
        for path in self.suite_files():
            with suppress(TraceError):
                ids[str(path)] = header_in(read_text(path), str(path)).id
        return ids

    def suite_files(self) -> list[Path]:
        suites = self.deployment.suite_jobs
        return list(dict.fromkeys(path for job in suites for _, path, _ in trace_cases(job)))
