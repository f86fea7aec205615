"""The shadows of LangGraph's checkpointers, stores and node caches."""

import builtins
from collections import defaultdict
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from dejarun.boundary.hooks.frameworks.memory import UNKNOWN, Shadow, Use, tag_conversation
from dejarun.redaction import stand_ins
from dejarun.trace.codec import values

Thread = tuple[str, str]  # a thread's id and a subgraph's namespace in that thread
Namespace = tuple[str, ...]

# This serialiser does nothing. It is enough for a recording, whose shadow only compares values.
_AS_IT_IS = SimpleNamespace(dumps_typed=lambda it: ("as is", it), loads_typed=lambda it: it[1])


def _sync_and_async(names: tuple[str, ...], skipped: tuple[str, ...] = ()) -> dict[str, str]:
    methods = {name: name for name in names} | dict.fromkeys(skipped, "skip")
    return methods | {f"a{name}": here for name, here in methods.items()}


def _thread(config: Any) -> Thread:
    given = config["configurable"]
    return str(given["thread_id"]), given.get("checkpoint_ns") or ""


def _id(config: Any) -> str | None:
    found: str | None = config["configurable"].get("checkpoint_id") if config else None
    return found


def _key(thread: Thread, checkpoint: str | None = None) -> dict[str, Any]:
    return {"conversation": thread[0], "namespace": thread[1] or None, "checkpoint": checkpoint}


def _address(thread: Thread, checkpoint: str | None) -> dict[str, Any]:
    named = {"thread_id": thread[0], "checkpoint_ns": thread[1], "checkpoint_id": checkpoint}
    return {"configurable": named}


def _is_same(one: Any, other: Any) -> bool:
    return bool((one and one.checkpoint["id"]) == (other and other.checkpoint["id"]))


class _Checkpoints(Shadow):
    """The shadow of a checkpointer. It keeps each loaded checkpoint in an `InMemorySaver`."""

    LIBRARY, NAME = "langgraph", "checkpointer"
    SAVES = ("put", "put_writes", "delete_thread", "tidy")
    METHODS = _sync_and_async(
        ("get_tuple", "list", "get_delta_channel_history", "get_transcript", *SAVES[:3]), ("setup",)
    ) | dict.fromkeys(_sync_and_async(("delete_for_runs", "copy_thread", "prune")), "tidy")

    tidy = Shadow.skip  # if tidying changes what a later load gives, that load is recorded

    def set_up(self) -> None:
        self._twin = import_module("langgraph.checkpoint.memory").InMemorySaver()
        self._twin.serde = self.store.serde if self.answers else _AS_IT_IS
        # The parent of each checkpoint that this run put.
        self._parents: dict[str | None, str | None] = {}
        self._latest: dict[Thread, str | None] = {}
        self._histories: dict[tuple[str | None, str], Any] = {}  # by checkpoint and channel
        self._deleted: set[str] = set()

    def get_tuple(self, use: Use, config: Any, **_: Any) -> Any:
        thread, wanted = _thread(config), _id(config)
        tag_conversation(use.run, thread[0])
        at = wanted or self._latest.get(thread)
        is_empty = thread[0] in self._deleted or (thread in self._latest and not wanted)
        expected = (at and self._twin.get_tuple(_address(thread, at))) or (
            None if is_empty else UNKNOWN
        )
        if use.real and use.real is not UNKNOWN:  # a saver may hand back the caller's whole config
            use.real = use.real._replace(config=_address(thread, use.real.checkpoint["id"]))
        # A subgraph's namespace holds the id of its task, which is new unless it is resumed.
        key = _key(thread, None if wanted in self._parents else wanted)
        saved = use.load("get_tuple", key, expected, new=bool(thread[1]), same=_is_same)
        if saved is not expected and not wanted:
            self._latest[thread] = saved and saved.checkpoint["id"]
        if saved is not expected and saved:
            self._seed(thread, saved)
        return saved

    def _seed(self, thread: Thread, saved: Any) -> None:
        checkpoint, versions = saved.checkpoint, saved.checkpoint["channel_versions"]
        empty = checkpoint | {"channel_values": {}, "channel_versions": dict(versions)}
        address = self._twin.put(
            _address(thread, _id(saved.parent_config)), empty, saved.metadata, {}
        )
        # Set values directly, since `put` refuses a pointer to a transcript that is not loaded yet.
        for channel, value in checkpoint["channel_values"].items():
            place = *thread, channel, versions.get(channel)
            self._twin.blobs[place] = self._twin.serde.dumps_typed(value)
        tasks = defaultdict(builtins.list)
        for task, channel, value in saved.pending_writes or ():
            tasks[task].append((channel, value))
        for task, writes in tasks.items():
            self._twin.put_writes(address, writes, task)

    def list(
        self, use: Use, config: Any, *, filter: Any = None, before: Any = None, limit: Any = None
    ) -> Any:
        """List checkpoints, taking this run's from the shadow and earlier ones from the trace."""
        given = dict(config["configurable"]) if config else {}
        conversation, namespace = given.get("thread_id"), given.get("checkpoint_ns")
        wanted, last = _id(config), _id(before)
        asked = conversation and {"configurable": given | {"thread_id": str(conversation)}}
        held = self._twin.list(asked, filter=filter, before=before)
        own = [saved for saved in held if saved.checkpoint["id"] in self._parents]
        if use.real is not UNKNOWN:
            use.real = [saved for saved in use.real if saved.checkpoint["id"] not in self._parents]
        key = {"conversation": conversation, "namespace": namespace or None, "filter": filter}
        key |= {"checkpoint": wanted, "before": None if last in self._parents else last}
        if wanted not in self._parents and str(conversation) not in self._deleted:
            own += use.load("list", key | {"limit": limit}, empty=[], new=bool(namespace))
        return iter(own[:limit])

    def get_delta_channel_history(self, use: Use, *, config: Any, channels: Any) -> Any:
        """Load each delta channel's last whole value and the changes written since."""
        thread = _thread(config)
        at = start = _id(config) or self._latest.get(thread)
        if at not in self._parents:
            key = _key(thread, at) | {"channels": sorted(channels)}
            loaded = use.load("history", key, empty={})
            self._histories |= {(at, name): self.copy(it) for name, it in loaded.items()}
            return loaded
        found = self._twin.get_delta_channel_history(config=_address(thread, at), channels=channels)
        while start in self._parents:
            start = self._parents[start]
        for name, since in found.items():
            if "seed" not in since and (earlier := self.copy(self._histories.get((start, name)))):
                found[name] = earlier | {"writes": [*earlier["writes"], *since["writes"]]}
        return found

    def get_transcript(self, use: Use, *, config: Any, ref: Any) -> Any:
        thread, twin = _thread(config), self._twin
        place, expected = (*thread, ref.transcript_id), UNKNOWN
        if place in twin.transcripts and ref.head <= twin._last_seq(place):
            expected = twin.get_transcript(config=_address(thread, None), ref=ref)
        key = _key(thread) | {"transcript": [*ref]}
        found = use.load("get_transcript", key, expected, same=lambda one, other: True)
        if found is not expected:
            twin.transcripts[place] = None
            twin.transcript_entries[place] = {
                it.seq: (it.message_id, twin.serde.dumps_typed(it.value)) for it in found.entries
            }
        return found

    def put(self, use: Use, config: Any, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        thread, parent = _thread(config), _id(config)
        tag_conversation(use.run, thread[0])
        if use.error:  # the graph may try again with other contents
            return None
        given = config["configurable"] | _address(thread, parent)["configurable"]
        self._parents[checkpoint["id"]], self._latest[thread] = parent, checkpoint["id"]
        return self._twin.put(config | {"configurable": given}, checkpoint, *args, **kwargs)

    def put_writes(self, use: Use, config: Any, *args: Any, **kwargs: Any) -> None:
        self._twin.put_writes(_address(_thread(config), _id(config)), *args, **kwargs)

    def delete_thread(self, use: Use, thread_id: Any) -> None:
        self._deleted.add(str(thread_id))
        self._twin.delete_thread(str(thread_id))


def _same_items(one: Any, other: Any) -> bool:
    def contents(found: Any) -> Any:
        items = found if isinstance(found, list) else [found]
        return [item and (item.namespace, item.key, item.value) for item in items]

    return bool(contents(one) == contents(other))


class _Items(Shadow):
    """The shadow of a store. Its `InMemoryStore` keeps the run's puts and applies filters."""

    LIBRARY, NAME = "langgraph", "store"
    SAVES = ("put", "delete")
    # Hooking `abatch` is not enough: an async store calls it from its own task, outside the run.
    METHODS = _sync_and_async(("get", "search", "list_namespaces", "batch", *SAVES), ("setup",))
    IN_TOOLS = True  # a read tool that goes live may load from it

    def set_up(self) -> None:
        self._twin = import_module("langgraph.store.memory").InMemoryStore()
        self._items: dict[tuple[Namespace, str], Any] = {}
        self._puts: list[tuple[Namespace, str]] = []
        self._searches: dict[bytes, tuple[list[Any], int]] = {}  # result, len(_puts) at the time

    @classmethod
    def is_save(cls, name: str, args: tuple[Any, ...]) -> bool:
        batch = args[0] if name.endswith("batch") and args else ()
        return super().is_save(name, args) or any(hasattr(each, "value") for each in batch)

    def get(self, use: Use, namespace: Namespace, key: str, **_: Any) -> Any:
        place = tuple(namespace), str(key)
        named = {"namespace": list(namespace), "item": place[1]}
        found = use.load("get", named, self._items.get(place, UNKNOWN), same=_same_items)
        self._items[place] = found
        return self.copy(found)

    def search(
        self,
        use: Use,
        namespace_prefix: Namespace,
        query: str | None = None,
        filter: dict[str, Any] | None = None,
        limit: int = 10,
        offset: int = 0,
        **_: Any,
    ) -> Any:
        """Search the recorded items and those that this run put.

        Nothing here can rank by meaning, so an item that this run put comes last.
        """

        def with_puts(found: list[Any], since: int) -> list[Any]:
            own = self._twin.search(tuple(namespace_prefix), filter=filter, limit=len(self._puts))
            fitting = {(item.namespace, item.key): item for item in own}
            items = {(item.namespace, item.key): item for item in found}
            items |= {place: fitting.get(place) for place in self._puts[since:]}
            return [item for item in items.values() if item][:limit]

        key: dict[str, Any] = {"namespace": list(namespace_prefix), "query": query}
        key |= {"filter": filter, "limit": limit, "offset": offset or None}
        earlier = self._searches.get(values.dump(key))
        expected = with_puts(*earlier) if earlier else UNKNOWN
        found = use.load("search", key, expected, empty=[], same=_same_items)
        if use.answers and use.run.may.ask_model and not (earlier or offset):
            found = with_puts(found, 0)  # a trial saves other things than the recorded run did
        self._searches[values.dump(key)] = list(found), len(self._puts)
        return self.copy(found)

    def list_namespaces(self, use: Use, **options: Any) -> Any:
        return use.load("list_namespaces", options, empty=[])

    def put(self, use: Use, namespace: Namespace, key: str, value: Any, *_: Any, **__: Any) -> None:
        place = tuple(namespace), str(key)
        self._twin.batch([import_module("langgraph.store.base").PutOp(*place, self.copy(value))])
        self._items[place] = self._twin.get(*place)
        self._puts.append(place)

    def delete(self, use: Use, namespace: Namespace, key: str) -> None:
        self.put(use, namespace, key, None)

    def batch(self, use: Use, ops: Any) -> list[Any]:
        real, use.may_read = use.real, False
        results = []
        for at, op in enumerate(ops):
            use.real = real if real is UNKNOWN else real[at]
            name = {"GetOp": "get", "SearchOp": "search", "PutOp": "put"}.get(type(op).__name__)
            results.append(getattr(self, name or "list_namespaces")(use, **op._asdict()))
        return results


class _Cache(Shadow):
    """The shadow of a node cache. A trace holds the hits on entries that earlier runs left."""

    LIBRARY, NAME = "langgraph", "cache"
    SAVES = ("set", "clear")
    METHODS = _sync_and_async(("get", *SAVES))
    LEARNS_FROM_SAVES = False  # a save says nothing of what is cached for another input

    def set_up(self) -> None:
        self._twin = import_module("langgraph.cache.memory").InMemoryCache()
        self._twin.serde = self.store.serde if self.answers else _AS_IT_IS

    def get(self, use: Use, keys: Any) -> Any:
        real, found = use.real, self._twin.get(keys)
        for key in [key for key in keys if key not in found]:
            if real is not UNKNOWN:
                use.real = {"input": key[1], "writes": real[key]} if key in real else None
            hit = use.load("get", {"node": list(key[0])}, None)
            # The key is a hash of the node's input, so a stand-in in the input changes it.
            if hit and (hit["input"] == key[1] or _replays_stand_ins(use)):
                found[key] = hit["writes"]
                self._twin.set({key: (hit["writes"], None)})
        return found

    def set(self, use: Use, *args: Any, **kwargs: Any) -> None:
        self._twin.set(*args, *kwargs.values())

    def clear(self, use: Use, *args: Any, **kwargs: Any) -> None:
        self._twin.clear(*args, **kwargs)


def _replays_stand_ins(use: Use) -> bool:
    tape = use.run.tape
    return bool(tape and not use.run.may.ask_model and stand_ins.may_hold(tape.trace.data))


patch_checkpointers = _Checkpoints.hook("BaseCheckpointSaver", "get_tuple", "put")
patch_stores = _Items.hook("BaseStore", "batch", "abatch")
patch_caches = _Cache.hook("BaseCache", "get", "set")
