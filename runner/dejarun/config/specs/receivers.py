"""The types of entry that `alerts` takes in config.yaml."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Union

from pydantic import Field

from dejarun.receivers.base import BaseReceiver

RECEIVERS = (
    "dejarun.receivers.webhook:WebhookSpec",
    "dejarun.receivers.slack:SlackSpec",
    "dejarun.receivers.pagerduty:PagerDutySpec",
    "dejarun.receivers.alertmanager:AlertmanagerSpec",
    "dejarun.receivers.apprise:AppriseSpec",
)

if TYPE_CHECKING:
    ReceiverSpec = BaseReceiver
else:
    ReceiverSpec = Annotated[Union[*map(resolve_name, RECEIVERS)], Field(discriminator="type")]
