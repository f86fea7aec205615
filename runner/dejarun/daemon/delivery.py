"""Deliver waiting messages, on a thread for each receiver, so that none holds up another."""

from threading import Event, Lock, Thread

from dejarun.context import Clock
from dejarun.daemon.health import Health
from dejarun.daemon.logs import log
from dejarun.jobs import Runner


class DeliveryThreads:
    """Starts a thread for each receiver that has a message due."""

    def __init__(self, runner: Runner, health: Health, clock: Clock) -> None:
        self._runner, self._health, self._clock = runner, health, clock
        self._threads: dict[str, Thread] = {}
        self._lock = Lock()
        self.stopping = Event()

    def dispatch(self) -> None:
        with self._lock, self._health.watching("delivery_failed", "Alerts could not be read"):
            self._threads = {name: each for name, each in self._threads.items() if each.is_alive()}
            due = self._runner.due()
            for receiver, when in due.items():
                if when <= self._clock() and receiver not in self._threads:
                    thread = Thread(target=self._deliver, args=[receiver], daemon=True)
                    thread.start()
                    self._threads[receiver] = thread
            for problem in self._health.problems():  # removed, or served by `dejarun run`
                if problem.code == "delivery_failed" and problem.subject not in {"", *due}:
                    self._health.clear(problem.code, problem.subject)

    def finish(self) -> None:
        """One last round, for what the last runs queued."""
        self.dispatch()
        for thread in list(self._threads.values()):
            thread.join()

    def _deliver(self, receiver: str) -> None:
        try:
            left = self._runner.deliver(receiver, force=False, stopping=self.stopping)
        except Exception as error:
            self._health.blame("delivery_failed", receiver, f"Sending to {receiver} failed", error)
            return
        if failed := [str(each) for each in left if each.tried]:
            self._health.report("delivery_failed", receiver, " ".join(failed))
        elif not left:
            self._health.clear("delivery_failed", receiver)
            log("delivered", f"{receiver} has been sent all its messages.", receiver=receiver)
