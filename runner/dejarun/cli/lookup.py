"""From what a person typed to a trace: a path, a URL, or the start of an id."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import typer

from dejarun.cli.app import config_path, deployment
from dejarun.cli.render import console
from dejarun.config import Deployment, loading
from dejarun.config.cases import trace_cases
from dejarun.config.yaml.document import shown_location
from dejarun.errors import TraceError
from dejarun.trace.events import Trace
from dejarun.trace.reader import read_text
from dejarun.trace.storage.folder import AmbiguousId, TraceFolder, header_in, only_id, trial_folder


class Traces:
    """Production traces, and after them those of trials and suites."""

    def __init__(self, ctx: typer.Context, loaded: Deployment) -> None:
        self.deployment = loaded
        settings = self.deployment.settings.traces
        named = config_path(ctx) and "dir" in settings.model_fields_set
        variable = None if named else os.environ.get("DEJARUN_TRACES")
        self.folder = TraceFolder(variable or settings.dir)
        self._trials = trial_folder(self.folder.location, self.deployment.settings.state)

    def read(self, given: str) -> Trace:
        trace = self.folder.read(location := self.locate(given))
        trace.source = shown_location(location)
        return trace

    def locate(self, given: str) -> str:
        return next(self.copies(given))

    def copies(self, given: str) -> Iterator[str]:
        """Each place that holds the trace. Raises TraceError where there is none."""
        if os.path.isfile(given) or "/" in given or os.sep in given or given.endswith(".jsonl"):
            yield given
            return
        found, missing = [], []
        for folder in (self.folder, self._trials):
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
        yield from ids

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
        suites = (job for job in self.deployment.jobs.values() if job.kind != "canary")
        return list(dict.fromkeys(path for job in suites for _, path, _ in trace_cases(job)))


def despite_problems(ctx: typer.Context, *, sound_settings: bool = False) -> Deployment:
    """A typo must not stand between a person and a trace.

    What is faulty is left out. So no job may be run from this, and whatever rests on the
    redaction rules needs `sound_settings`.
    """
    if not (config_path(ctx) or os.path.lexists("config.yaml") or os.path.lexists("config.yml")):
        return deployment(ctx, required=False)
    loaded, problems = loading.survey(config_path(ctx), sound_settings=sound_settings)
    for problem in problems:
        console.warn(problem)
    return loaded
