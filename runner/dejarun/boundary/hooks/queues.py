"""Watches who puts on a queue and who takes from it, to tell a worker that serves several runs."""

from functools import wraps
from typing import Any

from dejarun.boundary.hooks.policy import needs
from dejarun.boundary.modes.shared import Channel, note_get, note_put


@needs("Queue.put", "Queue.get")
def patch_queue(module: Any) -> None:
    if module.Queue.__module__ == module.__name__:  # gevent puts a compiled class in its place
        _watch(module.Queue, "put", ["get"])


@needs("Queue.put_nowait", "Queue.get", "Queue.get_nowait")
def patch_asyncio(module: Any) -> None:
    _watch(module.Queue, "put_nowait", ["get", "get_nowait"])


def _watch(kind: type, put_name: str, get_names: list[str]) -> None:
    put = getattr(kind, put_name)

    @wraps(put)
    def watched_put(queue: Any, /, *args: Any, **kwargs: Any) -> Any:
        note_put(_channel(queue))
        return put(queue, *args, **kwargs)

    setattr(kind, put_name, watched_put)
    for name in get_names:
        setattr(kind, name, _watched_get(getattr(kind, name)))


def _watched_get(get: Any) -> Any:
    # Never a coroutine function: under `wait_for`, its body would run in another task.
    @wraps(get)
    def watched_get(queue: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (channel := _channel(queue)).is_pool:
            note_get(channel)
        return get(queue, *args, **kwargs)

    return watched_get


def _channel(queue: Any) -> Channel:
    channel: Channel | None = vars(queue).get("_dejarun_channel")
    if channel is None:
        channel = vars(queue).setdefault("_dejarun_channel", Channel())
        channel.is_pool = type(queue).__name__ == "LifoQueue"  # as urllib3 keeps its connections
    return channel
