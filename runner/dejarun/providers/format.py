"""What a wire format says of itself."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from dejarun.providers.reply import Draft
from dejarun.providers.wire import Object, obj

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Endpoint(Struct, frozen=True):
    """Requests that are known by the end of their path and the shape of their body."""

    endings: tuple[str, ...]
    fits: Callable[[Object], bool]
    effect: Literal["model", "read"] = "model"
    # Whether this request can do without a model's name, as on a server with one model.
    unnamed: Callable[[Object], bool] = lambda body: False


class Format(Struct, frozen=True):
    """One provider's wire format. Each has a file in `formats`."""

    endpoints: tuple[Endpoint, ...]
    owns: Callable[[Object], bool]  # whether a response, or one event of it, is in this format
    read: Callable[[Object, Draft], None]


def has_messages(body: Object) -> bool:
    messages = body.get("messages")
    return (
        isinstance(messages, list)
        and bool(messages)
        and all(obj(message).get("role") in _ROLES for message in messages)
    )


def has(*fields: str) -> Callable[[Object], bool]:
    return lambda body: any(isinstance(body.get(field), str | list | dict) for field in fields)
