"""The modes with no trace to answer from: a `record()` block, and one that blocks stray calls."""

import os
from collections.abc import Sequence
from functools import partial

from dejarun.boundary.core.call import LIVE, Decision, OpenCall
from dejarun.boundary.core.recorder import Recorder
from dejarun.boundary.core.run import Mode, Permits, Run
from dejarun.boundary.core.settings import settings
from dejarun.boundary.modes import children
from dejarun.boundary.modes.live_model import LiveModel
from dejarun.boundary.modes.sealed import GuardedMode
from dejarun.common.codes import Code
from dejarun.common.results import Finding
from dejarun.errors import DejarunError, Divergence
from dejarun.providers.isolation import Refusal
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Header
from dejarun.trace.sinks import FileSink


class RecordMode(GuardedMode):
    """The mode of a `record()` block."""

    def __init__(self, path: str | os.PathLike[str], *, dry_run: bool) -> None:
        super().__init__(Permits(write=not dry_run))
        run, create = self.run, partial(_create, os.path.abspath(path))
        run.recorder = Recorder(
            create, Redactor(settings.redact), run.id, run.max_bytes, spares_loop=not dry_run
        )
        self._dry_run, self._live_model = dry_run, LiveModel(settings.allow_hosted_tools)

    def decide(self, call: OpenCall) -> Decision:
        if not self._dry_run or self._live_model.polled_for(call):
            return LIVE
        if call.effect != "model":
            return super().decide(call)
        try:
            return self._live_model.decide(call)
        except Refusal as refusal:
            self.on_blocked(refusal.code, str(refusal), refusal.remedy)
            raise

    def on_call_end(self, call: OpenCall) -> None:
        if self._dry_run and call.response and isinstance(call.response.body, str):
            self._live_model.saw(call, call.response.body)

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        if self._dry_run:
            self.findings.append(Finding(code, "breaking", what, remedy=remedy))
            raise DejarunError(f"{what}, and this is a dry run. {remedy}")

    def on_close(self) -> None:
        if self.findings and self.run.recorder:  # the agent may have swallowed the error
            first = self.findings[0]
            self.run.recorder.incomplete(f"{first.message}. {first.remedy or ''}".rstrip(". "))


def _create(path: str, header: Header) -> FileSink:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return FileSink(path)


class BlockingMode(Mode):
    """The mode that blocks a call whose replay is out of reach, or cannot be identified."""

    def __init__(
        self,
        why: str,
        answers_to: Sequence[GuardedMode] = (),
        *,
        writes_only: bool = False,  # lets a setup read, as to get a token
        notes: str = "",  # the file that reports to a replay in another process
    ) -> None:
        may = Permits(write=False, go_live=False, ask_model=writes_only, use_stores=False)
        super().__init__(may)
        self._why, self.answers_to = why, answers_to
        self.seal = children.Seal(notes, writes_only)
        self.is_carrier = writes_only and not (answers_to or notes)

    def decide(self, call: OpenCall) -> Decision:
        if self.seal.writes_only and call.effect != "write":
            return LIVE
        raise self._blocked(call.name if call.kind != "http" else "an HTTP request")

    def on_blocked(self, code: Code, what: str, remedy: str) -> None:
        for mode in self.answers_to:
            mode.findings.append(Finding(code, "breaking", what, remedy=remedy or None))
        children.leave_note(self.seal.notes, what)

    def _blocked(self, what: str) -> Exception:
        finding = Finding("call_blocked", "breaking", f"{what} was blocked: {self._why}")
        self.on_blocked(finding.code, finding.message, "")
        return Divergence([finding])


def notes_for(run: Run) -> str:
    """The file in which another process tells this run of a call that it blocked."""
    if isinstance(run.mode, BlockingMode) and run.mode.seal.notes:
        return run.mode.seal.notes
    return "" if run.may.write else children.own_notes()
