"""Detects workers that serve several runs.

A thread or task inherits the run that happened to start it, so nothing says which run its calls are
for. They go into no trace, and each trace that may lack one is marked incomplete.

Queues show which runs a worker serves, even if it was started at import. Otherwise every call
outside a run would have to mark every open trace. `production.py` detects work that is handed over
without a queue, by a helper that outlives its run.
"""

from collections.abc import Collection
from typing import Any

from dejarun.boundary.core.call import LIVE, Decision, OpenCall, Scope
from dejarun.boundary.core.lanes import Worker, current_worker
from dejarun.boundary.core.run import ROUTE, SCOPE, Mode, Permits, Run

MAY_LACK_CALLS = (
    "it may lack a call made by a worker that serves several runs; hand work to that worker "
    "inside a @dejarun.tool, or name its hosts in configure(ignore_http=...) if it only reports"
)


def describe(worker: Any) -> Worker:
    if isinstance(worker, Worker):
        return worker
    code = getattr(worker.get_coro(), "cr_code", None)
    return Worker(code, lambda: not (worker.done() or worker.cancelling()))


class SharedWork(Mode):
    """The mode for a shared worker's call. With `weak` evidence, plain HTTP marks no trace."""

    def __init__(self, runs: Collection[Run], *, weak: bool) -> None:
        super().__init__(Permits(be_joined=False))
        self._runs, self._weak = runs, weak

    def decide(self, call: OpenCall) -> Decision:
        if not self._weak or call.kind != "http" or call.effect == "model":
            self.mark_runs()
        return LIVE

    def mark_runs(self) -> None:
        for run in self._runs:
            if run.recorder and not run.closed:
                run.recorder.incomplete(MAY_LACK_CALLS)


class Channel:
    """The runs that have put work on one queue."""

    def __init__(self) -> None:
        self.first: str | None = None
        self.has_several = False
        self.is_pool = False  # items are put back, so they are resources and not work
        self.senders: dict[Run, bool] = {}  # True if it put work outside any call

    def put(self, scope: Scope) -> None:
        run = scope.run
        self.first = self.first or run.id
        self.has_several |= self.first != run.id
        if run not in self.senders and len(self.senders) % 16 == 0:
            for closed in [each for each in list(self.senders) if each.closed]:
                self.senders.pop(closed, None)
        self.senders[run] = scope.parent is None or self.senders.get(run, False)

    def serves_others(self, run: Run | None) -> bool:
        is_foreign = self.first is not None and (run is None or self.first != run.id)
        return not self.is_pool and (self.has_several or is_foreign)


class Consumer:
    """Code that takes from queues, and whatever it starts afterwards."""

    def __init__(self, scope: Scope | None, channels: list[Channel]) -> None:
        self.run = scope.run if scope else None
        self.channels = channels

    def __call__(self, scope: Scope | None) -> Scope | None:
        """Return the scope for the consumer's calls, given the one that it inherited."""
        own = scope.run if scope else None
        if own is not self.run or (own and not own.may.write):
            return scope
        shared = [channel for channel in self.channels if channel.serves_others(own)]
        if not shared:
            return scope
        senders = {run: bare for each in shared for run, bare in list(each.senders.items())}
        if scope and scope.parent is None:
            senders.setdefault(scope.run, True)
        for run in senders:
            if not run.may.write and not run.closed:
                return Scope(run, in_agent=True)  # so that its writes do not run
        # A queue that one run fills, and code outside any run reads, is usually that run's output.
        weak = own is None and not any(channel.has_several for channel in shared)
        return Scope(SharedWork([run for run, bare in senders.items() if bare], weak=weak).run)


def note_put(channel: Channel) -> None:
    consumer, scope = ROUTE.get(), SCOPE.get()
    if isinstance(consumer, Consumer) and channel in consumer.channels:
        channel.is_pool = True
    elif scope and not scope.run.closed:
        channel.put(scope)


def note_get(channel: Channel) -> None:
    scope, consumer, worker = SCOPE.get(), ROUTE.get(), current_worker()
    known = consumer if isinstance(consumer, Consumer) else None
    if known and known.run is not (scope.run if scope else None):
        known = None
    if known and channel in known.channels:
        return
    # When the agent or a tool's body waits on a queue, it takes a reply and not work.
    if scope and worker is (scope.parent or scope.run).worker:
        return
    # The latest few: a long-lived thread may read a new queue for each request.
    ROUTE.set(Consumer(scope, [*(known.channels[-7:] if known else ()), channel]))


def reads_work_of(run: Run) -> bool:
    """Whether this code takes that run's work from a queue, and so is watched already."""
    consumer = ROUTE.get()
    return isinstance(consumer, Consumer) and any(run in c.senders for c in consumer.channels)
