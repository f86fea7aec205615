"""E-mail and the many other services that the Apprise library reaches."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from dejarun.receivers.base import BaseReceiver, Failure, Notification, Secret, inert

_TYPES = {"firing": "failure", "resolved": "success"}


class AppriseSpec(BaseReceiver):
    """Any service that has an Apprise URL."""

    reports_outages = False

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
        sent = notifier.notify(
            title=inert(news.title),
            body=inert(news.body),
            notify_type=apprise.NotifyType(_TYPES.get(news.data["state"], "info")),
            body_format=apprise.NotifyFormat.TEXT,
        )
        return None if sent else Failure("Apprise could not send it", refused=True)
