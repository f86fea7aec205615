"""LangGraph's checkpointers."""

import builtins
import sys
from collections import defaultdict
from typing import Any

from dejarun.boundary.hooks.frameworks.memory.shadow import UNKNOWN, Shadow, Use, tag_conversation
from dejarun.boundary.hooks.policy import needs

Thread = tuple[str, str]  # its id, and the namespace of a subgraph in it

_OPERATIONS = (
    "get_tuple", "list", "get_delta_channel_history", "get_transcript", "put", "put_writes",
    "delete_thread", "delete_for_runs", "copy_thread", "prune", "setup",
)  # fmt: skip


@needs("BaseCheckpointSaver.get_tuple", "BaseCheckpointSaver.put", "CheckpointTuple")
def patch(module: Any) -> None:
    _Checkpoints.hook(module.BaseCheckpointSaver)


def _thread(config: Any) -> Thread:
    given = config["configurable"]
    return str(given["thread_id"]), given.get("checkpoint_ns") or ""


def _id(config: Any) -> str | None:
    found: str | None = config["configurable"].get("checkpoint_id") if config else None
    return found


def _key(thread: Thread, checkpoint: str | None = None) -> dict[str, Any]:
    return {"conversation": thread[0], "namespace": thread[1] or None, "checkpoint": checkpoint}


def _address(thread: Thread, checkpoint: str) -> dict[str, Any]:
    named = {"thread_id": thread[0], "checkpoint_ns": thread[1], "checkpoint_id": checkpoint}
    return {"configurable": named}


def _is_same(one: Any, other: Any) -> bool:
    return bool((one and one.checkpoint["id"]) == (other and other.checkpoint["id"]))


class _Checkpoints(Shadow):
    NAME = "checkpointer"
    METHODS = {prefix + name: name for name in _OPERATIONS for prefix in ("", "a")}
    SAVES = ("put", "put_writes", "delete_thread", "delete_for_runs", "copy_thread", "prune")

    def __init__(self, store: Any, *, answers: bool) -> None:
        super().__init__(store, answers=answers)
        self._library = sys.modules["langgraph.checkpoint.base"]
        self._saved: dict[tuple[Thread, str | None], Any] = {}
        self._own: dict[str | None, Thread] = {}  # the ids of those that this run put, in order
        self._latest: dict[Thread, str | None] = {}
        self._writes: dict[tuple[Thread, str | None], dict[tuple[str, int], Any]] = defaultdict(
            dict
        )
        self._histories: dict[tuple[Thread, str | None, str], Any] = {}
        self._deleted: set[str] = set()

    def _get(self, thread: Thread, checkpoint: str | None) -> Any:
        saved = self._saved.get((thread, checkpoint), UNKNOWN)
        if saved is UNKNOWN:
            is_gone = thread[0] in self._deleted or (thread in self._latest and not checkpoint)
            return None if is_gone else UNKNOWN
        return saved._replace(pending_writes=[*self._writes[thread, checkpoint].values()])

    def get_tuple(self, use: Use, config: Any, **_: Any) -> Any:
        thread, wanted = _thread(config), _id(config)
        tag_conversation(use.run, thread[0])
        expected = self._get(thread, wanted or self._latest.get(thread))
        if use.real and use.real is not UNKNOWN:  # a saver may hand back the caller's whole config
            use.real = use.real._replace(config=_address(thread, use.real.checkpoint["id"]))
        # A subgraph's namespace holds the id of its task, which is new unless it is resumed.
        key = _key(thread, None if wanted in self._own else wanted)
        saved = use.load("get_tuple", key, expected, new=bool(thread[1]), same=_is_same)
        if saved is not expected:
            self._learn(thread, saved, is_latest=not wanted)
        return self.copy(saved)

    def _learn(self, thread: Thread, saved: Any, *, is_latest: bool) -> None:
        checkpoint = saved and saved.checkpoint["id"]
        if is_latest:
            self._latest[thread] = checkpoint
        if saved:
            # The graph changes a checkpoint that it has loaded.
            self._saved[thread, checkpoint] = saved._replace(checkpoint=dict(saved.checkpoint))
            tasks = defaultdict(builtins.list)
            for task, channel, value in saved.pending_writes or ():
                tasks[task].append((channel, value))
            for task, writes in tasks.items():
                self._add_writes(thread, checkpoint, task, writes)

    def list(
        self, use: Use, config: Any, *, filter: Any = None, before: Any = None, limit: Any = None
    ) -> Any:
        given = config["configurable"] if config else {}
        conversation, namespace = given.get("thread_id"), given.get("checkpoint_ns")
        wanted, last = _id(config), _id(before)
        order = builtins.list(self._own)
        order = order[: order.index(last)] if last in self._own else [] if last else order
        own = [
            saved
            for checkpoint in reversed(order)
            for thread in [self._own[checkpoint]]
            if conversation is None or thread[0] == str(conversation)
            if namespace in (None, thread[1]) and wanted in (None, checkpoint)
            for saved in [self._get(thread, checkpoint)]
            if all(saved.metadata.get(key) == value for key, value in (filter or {}).items())
        ]
        if use.real is not UNKNOWN:
            use.real = [saved for saved in use.real if saved.checkpoint["id"] not in self._own]
        key = {"conversation": conversation, "namespace": namespace or None, "filter": filter}
        key |= {"checkpoint": wanted, "before": None if last in self._own else last, "limit": limit}
        is_whole = wanted in self._own or str(conversation) in self._deleted
        earlier = [] if is_whole else use.load("list", key, empty=[], new=bool(namespace))
        return self.copy([*own, *earlier][:limit])

    def get_delta_channel_history(self, use: Use, *, config: Any, channels: Any) -> Any:
        """Of channels that are stored as changes: the last whole value, and the writes since."""
        thread = _thread(config)
        at = _id(config) or self._latest.get(thread)
        if at not in self._own:
            loaded = use.load(
                "history", _key(thread, at) | {"channels": sorted(channels)}, empty={}
            )
            self._histories |= {(thread, at, name): history for name, history in loaded.items()}
            return self.copy(loaded)
        return self.copy({name: self._history(thread, at, name) for name in channels})

    def _history(self, thread: Thread, at: str | None, channel: str) -> dict[str, Any]:
        writes: builtins.list[Any] = []
        while at in self._own and (at := _id(self._saved[thread, at].parent_config)):
            writes[:0] = [each for each in self._writes[thread, at].values() if each[1] == channel]
            parent = self._saved.get((thread, at))
            if parent and channel in parent.checkpoint["channel_values"]:
                return {"seed": parent.checkpoint["channel_values"][channel], "writes": writes}
        earlier: dict[str, Any] = self._histories.get((thread, at, channel), {"writes": []})
        return earlier | {"writes": [*earlier["writes"], *writes]}

    def get_transcript(self, use: Use, *, config: Any, ref: Any) -> Any:
        return use.load("get_transcript", _key(_thread(config)) | {"transcript": [*ref]})

    def put(self, use: Use, config: Any, checkpoint: Any, metadata: Any, *_: Any, **__: Any) -> Any:
        thread, address = _thread(config), _address(_thread(config), checkpoint["id"])
        tag_conversation(use.run, thread[0])
        kinds = {type(value).__name__ for value in checkpoint["channel_values"].values()}
        if (
            "_TranscriptWrite" in kinds
        ):  # only the saver can read it back, so a later load is recorded
            self._latest.pop(thread, None)
            return address
        parent = _address(thread, earlier) if (earlier := _id(config)) else None
        metadata = self._library.get_checkpoint_metadata(config, metadata)
        saved = self._library.CheckpointTuple(address, checkpoint, metadata, parent)
        self._saved[thread, checkpoint["id"]] = self.copy(saved)
        self._own[checkpoint["id"]], self._latest[thread] = thread, checkpoint["id"]
        return address

    def put_writes(
        self, use: Use, config: Any, writes: Any, task_id: str, *_: Any, **__: Any
    ) -> None:
        self._add_writes(_thread(config), _id(config), task_id, self.copy(builtins.list(writes)))

    def _add_writes(self, thread: Thread, checkpoint: str | None, task: str, writes: Any) -> None:
        known = self._writes[thread, checkpoint]
        for index, (channel, value) in enumerate(writes):
            place = task, self._library.WRITES_IDX_MAP.get(channel, index)
            if place[1] < 0 or place not in known:  # an error, interrupt or resume is replaced
                known[place] = task, channel, value

    def delete_thread(self, use: Use, thread_id: Any) -> None:
        self._deleted.add(gone := str(thread_id))
        self._saved = {key: saved for key, saved in self._saved.items() if key[0][0] != gone}
        self._own = {key: thread for key, thread in self._own.items() if thread[0] != gone}

    # A load that one of these changed is recorded.
    delete_for_runs = copy_thread = prune = Shadow.setup
