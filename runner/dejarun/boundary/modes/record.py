"""The record mode: every call is live, except a write in a dry run."""

import os
from functools import partial

from dejarun.boundary.core.messages import LIVE, Decision, Ending
from dejarun.boundary.core.run import OpenCall, Run
from dejarun.boundary.core.settings import settings
from dejarun.boundary.modes.guarded import GuardedRun
from dejarun.boundary.modes.live_model import LiveModel
from dejarun.codes import Code
from dejarun.errors import DejarunError
from dejarun.providers.isolation import Refusal
from dejarun.redaction.redactor import Redactor
from dejarun.results import Finding
from dejarun.trace.events import Header
from dejarun.trace.sinks import FileSink


class RecordRun(Run):
    """A run whose calls are live."""

    def decide(self, call: OpenCall) -> Decision:
        request = call.request
        if request.effect != "write" or not self.dry_run:
            return LIVE
        if request.stub is None:
            remedy = "Give it stub=" if request.tool else "Make it inside a write tool with stub="
            raise DejarunError(
                f"{request.name} is a write, and a dry run has no result for it. {remedy}."
            )
        return Decision("stub", stub=request.stub)


class FileRecordRun(GuardedRun, RecordRun):
    """The run of a `record()` block."""

    def __init__(self, path: str | os.PathLike[str], *, dry_run: bool) -> None:
        super().__init__(dry_run=dry_run)
        self.start_recorder(partial(_create, os.path.abspath(path)), Redactor(settings.redact))
        self._live_model = LiveModel(settings.allow_hosted_tools)

    def decide(self, call: OpenCall) -> Decision:
        if not self.dry_run:
            return LIVE
        if self._live_model.polled_for(call.request):
            return LIVE
        if call.request.effect != "model":
            return super().decide(call)
        try:
            return self._live_model.decide(call)
        except Refusal as refusal:
            self.on_blocked(refusal.code, str(refusal), refusal.remedy)
            raise

    def on_call_end(self, call: OpenCall, ending: Ending) -> None:
        if self.dry_run and ending.response and isinstance(ending.response.body, str):
            self._live_model.saw(call, ending.response.body)

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        if self.dry_run and code != "network_blocked":  # its reads are live
            self.findings.append(Finding(code, "breaking", what, remedy=remedy))
            raise DejarunError(f"{what}, and this is a dry run. {remedy}")

    def close(self, block: Ending | None = None) -> None:
        if self.findings and self.recorder:  # the agent may have swallowed the error
            first = self.findings[0]
            self.recorder.incomplete(f"{first.message}. {first.remedy or ''}".rstrip(". "))
        self.log_effects()
        super().close(block)


def _create(path: str, header: Header) -> FileSink:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return FileSink(path)
