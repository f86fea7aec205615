"""The sender of queued messages. Each receiver gets its messages in order, with backoff."""

import logging
import re
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from threading import Event
from urllib.parse import unquote

from msgspec.structs import replace

from dejarun.alerts.incidents import IncidentTracker
from dejarun.alerts.routing import Route, alert_about, message_to
from dejarun.alerts.wording import notification
from dejarun.common.text import one_line, plural
from dejarun.config.deployment import DeploymentRedactor
from dejarun.receivers.base import BaseReceiver, Failure
from dejarun.runtime.context import Clock
from dejarun.store import Message, Store, StoreError

log = logging.getLogger("dejarun.alerts.delivery")  # the daemon logs this name as `event`

_LONGEST_BACKOFF = 300
_LONGEST_WAIT = timedelta(hours=1)
_REFUSALS = 3  # refusals of one message before the later ones are tried
_OUTAGE = timedelta(days=1)  # after this, a refusal that may be an outage counts as a refusal
_RESEND = timedelta(minutes=1)
_SHORT_WAIT = 5  # the longest Retry-After, in seconds, that a command waits for
_WAIT_FOR_TURN = 15


@dataclass(frozen=True)
class Undelivered:
    """The messages that have not reached one receiver, and the reason."""

    receiver: str
    count: int
    error: str
    given_up: bool = False
    tried: bool = True  # if False, nothing is known to be wrong with the receiver

    def __str__(self) -> str:
        messages, error = plural(self.count, "message"), self.error.rstrip(".")
        if self.given_up:
            return f"{self.receiver} rejected {messages}: {error}. See: dejarun alerts list"
        return f"{messages} not delivered to {self.receiver}, and kept for the next try: {error}."


class Sender:
    """Sends the outbox's messages to their receivers."""

    def __init__(self, store: Store, tracker: IncidentTracker, clock: Clock) -> None:
        self._store, self._tracker, self._clock = store, tracker, clock
        self._deployment = tracker.deployment
        self._resend_at: dict[str, datetime] = {}
        self._paused_until: dict[str, datetime] = {}
        self._last_sent: dict[str, float] = {}

    def due(self) -> dict[str, datetime]:
        """Return the time of the next attempt for each receiver that has waiting messages."""
        now = self._clock()
        return {
            name: when
            for name, route in self._tracker.routes.items()
            if not route.unset and (when := self._next_attempt(route, now))
        }

    def deliver(self, receiver: str | None, force: bool, stopping: Event) -> list[Undelivered]:
        routes = [route for name, route in self._tracker.routes.items() if receiver in (name, None)]
        with ThreadPoolExecutor(len(routes) or 1, "dejarun-alerts") as pool:
            left = pool.map(lambda route: self._deliver_to(route, force, stopping), routes)
            return [undelivered for each in left for undelivered in each]

    def attempt(self, route: Route, *messages: Message) -> Failure | None:
        if route.unset:
            return Failure(" ".join(route.unset))
        spec, zone, site = route.spec, self._deployment.zone, self._deployment.settings.web.site
        if route.name in self._last_sent:
            time.sleep(max(0, self._last_sent[route.name] + spec.pace - time.monotonic()))
        try:
            failure = spec.send([notification(one, zone, site) for one in messages])
        except Exception as error:  # one message that cannot be sent must not stop the rest
            failure = Failure.of(error, refused=not isinstance(error, OSError))
        self._last_sent[route.name] = time.monotonic()
        if failure is None:
            return None
        unclear = failure.unclear and self._clock() - messages[0].created < _OUTAGE
        said = DeploymentRedactor(self._deployment, also=_private_parts(spec)).text(failure.error)
        return Failure(one_line(said), failure.refused, failure.retry_after, unclear)

    def _next_attempt(self, route: Route, now: datetime) -> datetime | None:
        with self._store.alert_tables() as tables:
            first = tables.messages("waiting", receiver=route.name, limit=1)
        if first:
            due = first[0].due or now
        elif self._still_firing(route, now):
            due = self._resend_at.get(route.name, now)
        else:
            return None
        due = max(due, self._paused_until.get(route.name, due))
        return now if due - now > _LONGEST_WAIT else due  # the clock was set back

    def _deliver_to(self, route: Route, force: bool, stopping: Event) -> list[Undelivered]:
        if route.unset:  # no backoff is recorded: another process may have the variable
            return self._backlog(route, " ".join(route.unset))
        deadline = time.monotonic() + _WAIT_FOR_TURN
        while True:
            with self._store.lock(f"receiver {route.name}") as mine:
                if mine:
                    return self._take_turn(route, force, stopping)
            backlog = self._backlog(route, "another process is delivering")
            if not (force and backlog) or time.monotonic() > deadline or stopping.wait(0.05):
                return backlog

    def _take_turn(self, route: Route, force: bool, stopping: Event) -> list[Undelivered]:
        now = self._clock()
        due = self._next_attempt(route, now)
        if due is None:
            return []
        if due > now and not force:
            return self._backlog(route)
        try:
            sent, rejected = self._drain(route, force, stopping)
        except StoreError:
            # Pause, since a message that cannot be marked as sent would go out at every tick.
            self._paused_until[route.name] = now + timedelta(seconds=_LONGEST_BACKOFF / 10)
            raise
        left = self._backlog(route) or self._resend(route, sent)
        if rejected:
            left.append(Undelivered(route.name, len(rejected), rejected[-1].error or "", True))
        return left

    def _drain(self, route: Route, force: bool, stopping: Event) -> tuple[set[str], list[Message]]:
        """Send one receiver its waiting messages. Return the ids sent, and the messages given up.

        A receiver may refuse one message, or all of them, as when its token has expired. So no
        message is given up until a later one has been taken.
        """
        queue: deque[Message] = deque()
        sent: set[str] = set()
        last_chance: set[str] = set()
        refused: list[Message] = []
        rejected: list[Message] = []
        while not stopping.is_set():
            if not (queue or refused):  # more may have come meanwhile
                queue.extend(self._store.waiting_messages(route.name))
            if not queue:
                break
            message = queue.popleft()
            failure = self.attempt(route, message)
            if failure and force and 0 < failure.retry_after <= _SHORT_WAIT:
                stopping.wait(failure.retry_after)
                failure = self.attempt(route, message)
            if failure is None:
                # The receiver may have just recovered, so retry all but the outdated messages.
                current, outdated = _split_outdated(refused, message, route)
                self._settle([message], outdated, current)
                sent.add(message.id)
                last_chance.update(one.id for one in current)
                queue.extendleft(reversed(current))
                rejected, refused = rejected + outdated, []
                continue
            failed = self._postpone(message, failure, first=refused[0] if refused else None)
            if failure.refused and not failure.unclear and message.id in last_chance:
                self._settle([], [failed])
                rejected.append(failed)
            elif failure.refused and (refused or failed.refusals >= _REFUSALS):
                refused.append(failed)
            elif failure.refused and force and queue:
                queue.appendleft(failed)  # a command's next try may be a day away
            else:
                break
        return sent, rejected

    def _settle(
        self, delivered: list[Message], rejected: list[Message], waiting: Sequence[Message] = ()
    ) -> None:
        with self._store.alert_tables(write=True) as tables:
            for message in waiting:
                tables.update_message(message)
            for message in delivered:
                tables.update_message(replace(message, state="delivered", due=None, error=None))
            for message in rejected:
                tables.update_message(replace(message, state="rejected", due=None))
        for message in rejected:
            log.error("%s rejected message %s: %s", message.receiver, message.id, message.error)

    def _postpone(self, message: Message, failure: Failure, first: Message | None) -> Message:
        backoff = min(2 ** min(message.attempts, 10), _LONGEST_BACKOFF)
        due = self._clock() + min(
            timedelta(seconds=max(backoff, failure.retry_after)), _LONGEST_WAIT
        )
        failed = replace(
            message,
            attempts=message.attempts + 1,
            refusals=message.refusals + failure.refused,
            due=due,
            error=failure.error,
        )
        with self._store.alert_tables(write=True) as tables:
            tables.update_message(failed)
            if first and first.due and first.due < due:  # the first message's time applies to all
                tables.update_message(replace(first, due=due))
        return failed

    def _backlog(self, route: Route, error: str | None = None) -> list[Undelivered]:
        waiting = self._store.waiting_messages(route.name)
        if not waiting:
            return []
        error = error or waiting[0].error or "not tried yet"
        return [Undelivered(route.name, len(waiting), error, tried=waiting[0].attempts > 0)]

    def _still_firing(self, route: Route, now: datetime) -> list[Message]:
        """The messages that repeat the open alerts to a receiver that forgets them.

        Alertmanager forgets its alerts when it restarts, so it is told again and again.
        """
        if not route.spec.forgets:
            return []
        return [
            message_to(
                route,
                [alert_about(one, "opened", self._tracker.policy(one.job), now)],
                now,
                sent.thread,
            )
            for one in self._store.open_incidents()
            if (sent := one.last_sent.get(route.name))
        ]

    def _resend(self, route: Route, just_sent: set[str]) -> list[Undelivered]:
        now = self._clock()
        self._resend_at[route.name] = now + _RESEND
        firing = [one for one in self._still_firing(route, now) if one.thread not in just_sent]
        failure = self.attempt(route, *firing) if firing else None
        return [Undelivered(route.name, len(firing), failure.error)] if failure else []


def _private_parts(spec: BaseReceiver) -> list[str]:
    """The parts of a receiver's URL and credentials to hide in its errors.

    An error page may repeat the path or a header that it was sent.
    """
    keys = type(spec).model_fields
    values = [getattr(spec, key) for key in keys if key == "url" or not keys[key].repr]
    text = " ".join(
        " ".join(one.values()) if isinstance(one, dict) else one or "" for one in values
    )
    text = re.sub(r"\w+://([^/@\s]*@)?[^/?\s]*", r"\1", text)  # a host's name helps the reader
    return [part for part in re.split(r"[\s/?&=:@]", f"{text} {unquote(text)}") if len(part) >= 6]


def _split_outdated(
    passed_over: list[Message], sent: Message, route: Route
) -> tuple[list[Message], list[Message]]:
    """Split messages into those that are still current and those that `sent` makes outdated."""

    def topics(message: Message) -> list[object]:
        if route.spec.keeps_state:  # only its own resolution makes a page outdated
            return [message.thread for _ in message.alerts]
        if not route.spec.groups:  # the reader is a program, which goes by incident ids
            return [one.incident for one in message.alerts]
        # A person reads the last message about a case as its current state. A notice is a separate
        # topic, and so is each kind of failure of a whole job.
        return [
            (one.job, one.case, one.status if one.case is None else one.status == "pass")
            for one in message.alerts
        ]

    overtaken = set(topics(sent))
    current, outdated = [], []
    for message in passed_over:
        pairs = zip(message.alerts, topics(message), strict=True)
        alerts = [alert for alert, topic in pairs if topic not in overtaken]
        if message.alerts and not alerts:
            outdated.append(message)
        else:
            current.append(replace(message, alerts=alerts))
    return current, outdated
