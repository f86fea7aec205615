"""What a wire format says of itself."""

import re
from collections.abc import Callable, Iterator
from typing import Any, Literal

from msgspec import Struct

from dejarun.providers.reply import Draft
from dejarun.providers.wire import (
    Object,
    obj,
    objects,
    string,
)

_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Endpoint(Struct, frozen=True):
    """Requests that are known by the end of their path and the shape of their body."""

    endings: tuple[str, ...]
    fits: Callable[[Object], bool]
    effect: Literal["model", "read"] = "model"
    # Whether this request can do without a model's name, as on a server with one model.
    unnamed: Callable[[Object], bool] = lambda body: False


class HostedTool(Struct, frozen=True):
    """Something in a request that has the provider act, and so could change what lasts."""

    kind: str  # its type, as `allow_hosted_tools` names it
    # "mcp" calls a server, "approval" lets such a call go ahead, "container" works in a
    # container that exists, "prompt" is a stored prompt, and "unknown" could do anything.
    risk: Literal["mcp", "approval", "container", "prompt", "unknown"] = "unknown"
    name: str = ""  # the name of the server, container or prompt


class Threads(Struct, frozen=True):
    """How a provider keeps a conversation, so that a request need only send what is new."""

    field: str  # the field of a request that holds its turns
    previous: Callable[[Object], str]  # the id of what a request goes on from, if anything
    forks: Callable[[Object], bool]  # whether going on from it leaves it as it was
    links: tuple[str, ...]  # the fields that name it
    turns: Callable[[Object], list[Any]]  # a request's own
    # From a response's events: its id, and its turns if they can be had whole.
    answer: Callable[[list[Object]], tuple[str, list[Any] | None]]
    needs_storage: Callable[[Object], bool]  # whether a request names a stored response or item
    # The turns as they can be sent again, given which ids the provider still knows.
    portable: Callable[[list[Any], Callable[[str], bool]], list[Any]] = lambda turns, known: turns


class Format(Struct, frozen=True):
    """One provider's wire format. Each has a file in `formats`."""

    endpoints: tuple[Endpoint, ...]
    owns: Callable[[Object], bool]  # whether a response, or one event of it, is in this format
    read: Callable[[Object, Draft], None]
    # Those of a request's tools that are neither run by the agent nor known to change nothing.
    hosted: Callable[[Object], Iterator[HostedTool]] = lambda body: typed_tools(body.get("tools"))
    threads: Threads | None = None
    unstored: Callable[[Object], Object] = lambda body: body  # the request, with storage off


def typed_tools(tools: object, harmless: tuple[str, ...] = ()) -> Iterator[HostedTool]:
    """Yield the hosted tools among those that have a `type`.

    A date after the type, as in web_search_20250305, is ignored.
    """
    for tool in objects(tools):
        kind = string(tool.get("type")) or "function"
        yield from typed_tools(tool.get("tools"), harmless)
        if "mcp" in kind:
            names = (tool.get(key) for key in ("server_label", "mcp_server_name", "name"))
            yield HostedTool(kind, "mcp", string(next(filter(None, names), "")))
        elif undated(kind) not in ("function", "custom", *harmless):
            yield HostedTool(kind)


def undated(kind: str) -> str:
    return re.sub(r"(?:_\d+)+$", "", kind)


def store_off(body: Object) -> Object:
    """Turn off storage in a request to an API that stores by default.

    A background request is left alone, since it is only answered from storage.
    """
    return body if body.get("background") else body | {"store": False}


def has_messages(body: Object) -> bool:
    messages = body.get("messages")
    return (
        isinstance(messages, list)
        and bool(messages)
        and all(obj(message).get("role") in _ROLES for message in messages)
    )


def has(*fields: str) -> Callable[[Object], bool]:
    return lambda body: any(isinstance(body.get(field), str | list | dict) for field in fields)
