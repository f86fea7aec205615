"""A production run, recorded to the traces folder."""

import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from datetime import UTC, datetime
from functools import partial
from random import SystemRandom
from typing import Any, NamedTuple
from weakref import WeakSet, ref

from msgspec import Struct

from dejarun.boundary.core.call import LIVE, Decision, OpenCall, Scope
from dejarun.boundary.core.lanes import Worker, current_worker, running_asyncio
from dejarun.boundary.core.recorder import Recorder
from dejarun.boundary.core.run import Mode
from dejarun.boundary.core.settings import settings
from dejarun.boundary.modes import shared
from dejarun.errors import ConfigError, TraceError
from dejarun.redaction.redactor import Redactor
from dejarun.trace import storage
from dejarun.trace.events import Header, new_id
from dejarun.trace.sinks import FileSink
from dejarun.trace.storage import usage
from dejarun.trace.storage.folder import TraceFolder, is_url, mark_incomplete

_PRUNE_EVERY = 3600.0
_WAIT, _WAIT_IF_OVER = 0.05, 0.25  # seconds that a run's caller waits for removals
# These clients reach a model in process, in a child process or by gRPC, where no hook sees it.
_UNHOOKED_CLIENTS = (
    *("google.generativeai", "vertexai", "xai_sdk", "tritonclient", "aws_sdk_bedrock_runtime"),
    *("claude_agent_sdk", "agents.realtime", "pipecat", "livekit.agents"),
    *("llama_cpp", "transformers", "vllm", "sglang", "mlx_lm", "gpt4all", "onnxruntime_genai"),
)

log = logging.getLogger("dejarun")
_chance = SystemRandom().random  # the agent may have seeded the global one
_next_prune: dict[tuple[str, int | None], float] = {}
_making_room: dict[str, threading.Thread] = {}  # the pruning threads, by folder
_warned_of_client = False


class _Past(NamedTuple):
    """A run that has ended."""

    began: float
    ended: float
    path: str
    recorder: "ref[Recorder]"  # it may still be writing

    def may_lack_calls(self) -> None:
        if recorder := self.recorder():
            recorder.then(self._mark)
        else:
            self._mark()

    def _mark(self) -> None:
        with suppress(Exception):  # removed or changed meanwhile
            mark_incomplete(self.path, shared.MAY_LACK_CALLS)


class _Helper(Struct):
    """A thread or task on which a run has made calls, other than the one that began the run."""

    worker: Worker
    first: OpenCall
    last: OpenCall


_open_runs: "WeakSet[ProductionMode]" = WeakSet()
_past_runs: deque[_Past] = deque(maxlen=1000)
_only_starter: dict[object, str | None] = {}  # by a helper's code: the one run that started it
_registry = threading.RLock()


class ProductionMode(Mode):
    """The mode of a run that no block or replay encloses."""

    def __init__(self) -> None:
        super().__init__()
        run = self.run
        share = settings.sample_share()
        sampled = share >= 1 or _chance() < share
        run.id = run.id if sampled else new_id(sampled=False)
        self._location, self._began = settings.traces_location(), time.perf_counter()
        self._sink: FileSink | None = None
        self._helpers: dict[Any, _Helper] = {}
        self._served: list[ProductionMode | _Past] = []
        if settings.max_disk:  # one trace must not push out all the others
            run.max_bytes = min(run.max_bytes, settings.max_disk // 2)
        self._recorder = run.recorder = Recorder(
            self._create,
            Redactor(settings.redact),
            run.id,
            run.max_bytes,
            chosen=sampled,
            spares_loop=True,
        )
        with _registry:
            _open_runs.add(self)

    def _create(self, header: Header) -> FileSink:
        try:
            folder = storage.open(self._location)
        except ConfigError as error:  # as an OSError, its reason is logged
            raise OSError(0, f"DEJARUN_TRACES: {error}") from None
        self._sink = folder.create(header, None, settings.retention, settings.max_disk)
        return self._sink

    def decide(self, call: OpenCall) -> Decision:
        worker = call.worker
        if worker is not self.run.worker and worker and not shared.reads_work_of(self.run):
            if helper := self._helpers.get(worker):
                helper.last = call
            else:
                self._add_helper(worker, call)
        return LIVE

    def _add_helper(self, worker: Any, call: OpenCall) -> None:
        described = shared.describe(worker)
        if _only_starter.setdefault(described.code, self.run.id) == self.run.id:
            self._helpers[worker] = _Helper(described, call, call)
        else:
            _only_starter[described.code] = None

    def on_close(self) -> None:
        self._served = self._disown_shared_workers() if self._helpers else []

    def on_closed(self) -> None:
        with _registry:
            _open_runs.discard(self)
            if past := self._as_past():
                _past_runs.append(past)
        for run in self._served:  # outside our own lock, as that run may be marking this one
            run.may_lack_calls()
        if not (self._recorder.asked_model or self._recorder.unseen):
            _warn_of_unhooked_client(self.run.id)
        if not is_url(self._location):
            self._recorder.then(self._tidy)

    def _tidy(self) -> None:
        with suppress(OSError):
            _tidy(TraceFolder(self._location), self._sink.size if self._sink else 0)

    def _as_past(self) -> _Past | None:
        if not (self._sink and self._recorder.is_kept) or is_url(self._location):
            return None
        return _Past(self._began, time.perf_counter(), self._sink.path, ref(self._recorder))

    def may_lack_calls(self) -> None:
        with self.run.lock:
            if not self.run.closed:
                self._recorder.incomplete(shared.MAY_LACK_CALLS)
            elif past := self._as_past():
                past.may_lack_calls()

    def _disown_shared_workers(self) -> "list[ProductionMode | _Past]":
        """Find the runs that may have lost a call to a shared worker with no watched queue.

        A helper counts as shared if it outlives its run, and no other run started the same code.
        """
        here = current_worker()
        self._helpers = {
            worker: helper
            for worker, helper in self._helpers.items()
            if worker is not here and helper.first.ended and self._lingers(helper)
        }
        served: list[ProductionMode | _Past] = []
        for helper in self._helpers.values():
            since, until = helper.first.began, helper.last.began
            others = [run for run in _others(self) if run._began <= until]
            past = [run for run in list(_past_runs) if run.began <= until and run.ended >= since]
            if others or past:
                self._recorder.withhold_calls(shared.MAY_LACK_CALLS)
            if helper.first.parent is None:  # otherwise the tool's result is in each trace
                served += [*others, *past]
        return served

    def _lingers(self, helper: _Helper) -> bool:
        return helper.worker.is_alive() and _only_starter[helper.worker.code] == self.run.id

    def scope_after_end(self) -> Scope | None:
        helper = self._helpers.get(current_worker()) if self._helpers else None
        if not helper or helper.first.parent or not self._lingers(helper):
            return None
        return Scope(shared.SharedWork([each.run for each in _others(self)], weak=True).run)


def _others(run: ProductionMode) -> list[ProductionMode]:
    with _registry:
        return [each for each in _open_runs if each is not run]


def _warn_of_unhooked_client(run_id: str) -> None:
    global _warned_of_client
    if not _warned_of_client and (loaded := sys.modules.keys() & _UNHOOKED_CLIENTS):
        _warned_of_client = True
        log.warning(
            "run %s ended with no model call, and dejarun does not see those of %s. If the agent "
            'asks a model through it, put that call in a @dejarun.tool(effect="model"); '
            "otherwise its traces will not replay.",
            run_id,
            " or ".join(sorted(loaded)),
        )


def _tidy(folder: TraceFolder, added: int) -> None:
    """Prune the folder: expired traces hourly, and at once if it is over max_disk."""
    limit, total = settings.max_disk, 0.0
    with suppress(TraceError):  # the hourly pass reports it
        limit = min(filter(None, (limit, folder.policy().max_disk)), default=None)
    with suppress(OSError, ImportError):
        total = usage.add(folder, added) if limit and added else 0
    if time.monotonic() >= _next_prune.get((folder.location, limit), 0):
        _next_prune[folder.location, limit] = time.monotonic() + _PRUNE_EVERY
        _on_thread(partial(_prune, folder, limit, by_age=True), _WAIT, finish=bool(limit))
    elif limit and total > usage.HIGH * limit:
        wait, thread = _WAIT_IF_OVER if total > limit else _WAIT, _making_room.get(folder.location)
        if thread and thread.is_alive():  # that thread prunes until there is room
            thread.join(0 if running_asyncio() else wait)
        else:
            _making_room[folder.location] = _on_thread(partial(_prune, folder, limit), wait)


def _prune(folder: TraceFolder, limit: int | None, *, by_age: bool = False) -> None:
    try:
        if by_age:
            folder.prune_as_declared(settings.retention, datetime.now(UTC))
        if limit:
            usage.make_room(folder, limit)
    except Exception as error:
        if by_age:
            log.warning("old traces were not removed: %s", error)


def _on_thread(work: Callable[[], None], wait: float, *, finish: bool = True) -> threading.Thread:
    """Run the tidying on a thread, and wait briefly for it.

    A small folder is done at once; a large one must not hold up the agent's caller.
    """
    thread = threading.Thread(target=work, name="dejarun-retention", daemon=not finish)
    with suppress(RuntimeError):  # no new threads while the interpreter shuts down
        Context().run(thread.start)
        thread.join(0 if running_asyncio() else wait)
    return thread


def _after_fork() -> None:
    global _registry
    _registry = threading.RLock()
    for mode in list(_open_runs):
        mode.run.abandon()
    _open_runs.clear()
    _past_runs.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
