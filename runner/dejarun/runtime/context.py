"""The context that one run of a job is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from threading import Event

from dejarun.config import Deployment
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.workers.interface import OpenWorkers

Clock = Callable[[], datetime]
Progress = Callable[[int, int], None]  # called with the units done, and the total


def system_clock() -> datetime:
    return datetime.now(UTC)


@dataclass(frozen=True)
class Selection:
    """Part of a job, tried by hand. It stays out of drift history and raises no alert."""

    cases: tuple[str, ...] = ()
    repeat: int | None = None


@dataclass(frozen=True)
class JobContext:
    """What one run of a job may use."""

    deployment: Deployment
    store: Store
    workers: OpenWorkers
    run_id: int
    clock: Clock = system_clock
    selection: Selection | None = None
    progress: Progress = lambda done, total: None
    stopping: Event = field(default_factory=Event)  # once set, start no more work
    keep: bool = True  # if False, the store and the state folder are temporary

    def trial_folder(self) -> storage.TraceFolder:
        settings = self.deployment.settings
        if not self.keep:  # temporary trials must not go to the object store
            return storage.open(settings.state / "trials")
        return storage.open_trials(settings.traces.dir, settings.state)
