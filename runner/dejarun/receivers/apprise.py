"""E-mail and the many other services that the Apprise library reaches."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from dejarun.receivers.base import BaseReceiver, Failure, Notification, Secret, fitted, inert

_TYPES = {"firing": "failure", "resolved": "success"}
_MARGIN = 50  # characters, for what a service puts between the title and the body


class AppriseSpec(BaseReceiver):
    """Any service that has an Apprise URL."""

    type: Literal["apprise"]
    url: Secret = Field(repr=False)

    def send(self, notifications: Sequence[Notification]) -> Failure | None:
        try:
            import apprise
        except ImportError:
            return Failure('Apprise is not installed: pip install "dejarun[notify]"')
        (news,), notifier = notifications, apprise.Apprise()
        if not notifier.add(self.url):
            return Failure(
                "Apprise does not take this url. Compare it with the service's Apprise page"
            )
        title, body = inert(news.title), news.details
        for service in notifier:
            # By default Apprise sends a text whole, and the service refuses it.
            if service.overflow_mode != apprise.OverflowMode.SPLIT:
                service.overflow_mode = apprise.OverflowMode.TRUNCATE
                body = fitted(body, max(service.body_maxlen - len(title) - _MARGIN, _MARGIN))
        sent = notifier.notify(
            title=title,
            body=body,
            notify_type=apprise.NotifyType(_TYPES.get(news.data["state"], "info")),
            body_format=apprise.NotifyFormat.TEXT,
        )
        return None if sent else Failure("Apprise could not send it", refused=True, unclear=True)
