"""Rewrites a live model request so that it has no lasting effect at the provider."""

from collections.abc import Iterable
from typing import Any

from dejarun.common.codes import Code
from dejarun.providers.format import HostedTool, Threads, typed_tools, undated
from dejarun.providers.formats import FORMATS
from dejarun.providers.requests import format_at
from dejarun.providers.wire import Object, events, less, obj, objects, string


class Refusal(Exception):
    """Raised for a request that cannot be made harmless, and so is not sent."""

    def __init__(self, code: Code, why: str, remedy: str) -> None:
        super().__init__(f"the request was not sent: {why}")
        self.code, self.remedy = code, remedy


class Isolation:
    """Tracks what one run has stored at its providers, to decide what it may send them.

    `recorded` are the request and response of the model calls in the trace that the run
    started from. They show whether the agent needs storage, and what a stored prompt holds.
    """

    def __init__(
        self, allowed: Iterable[str] = (), recorded: Iterable[tuple[Object, str]] = ()
    ) -> None:
        self._allowed, self._recorded = {undated(kind) for kind in allowed}, list(recorded)
        self._histories: dict[str, list[Any] | None] = {}  # by response or conversation id
        self._live: list[str] = []  # the responses that this run got live
        self._stored: list[str] = []  # the live responses that the provider kept
        self._unstored: list[str] = []  # responses that it never kept, or may have dropped

    def has_made(self, id: str) -> bool:
        """Whether an id came from a live response of this run, so that no other run uses it."""
        return _names(self._live, id)

    def isolated(self, path: str, body: Object) -> Object:
        """The request to send in this one's place. Raises Refusal."""
        found = format_at(path)
        if found and (threads := found.threads):
            body = self._with_history(threads, body)
        # A user's own endpoint may be a proxy for any of them.
        for each in [found] if found else FORMATS:
            for tool in each.hosted(body):
                if found or tool.risk != "unknown":
                    self._check(tool)
        for tool in () if found else typed_tools(body.get("tools")):
            self._check(tool)
        if found is None or self._needs_storage(found.threads) or path.endswith("/compact"):
            return body
        return found.unstored(body)

    def saw(self, path: str, body: Object, response: str, *, sent: Object | None) -> None:
        """Note a model's response. `sent` is the request as sent, or None if it was replayed."""
        found = format_at(path)
        is_kept = bool(found and sent and found.unstored(sent) != sent)
        is_kept |= bool(sent and (sent.get("background") or "thread" in sent))
        (self._stored if is_kept else self._unstored).append(response)
        self._live += [response] if sent is not None else []
        if found is None or (threads := found.threads) is None:
            return
        id, answer = threads.answer(events(response))
        previous = threads.previous(body)
        before = self._histories.get(previous) if previous else []
        whole = None if before is None or answer is None else before + threads.turns(body) + answer
        if id:
            self._histories[id] = whole
        if body.get("conversation"):
            self._histories[previous] = whole

    def saw_other(self, method: str, path: str, body: object, response: str) -> None:
        """Note a request to OpenAI's conversations API, which shows what a conversation holds."""
        _, marker, rest = path.rstrip("/").partition("/conversations")
        answer = next(iter(events(response)), {}) if marker else {}
        items, id = objects(obj(body).get("items")), rest.strip("/").removesuffix("/items")
        if method == "POST" and not rest and answer.get("id"):
            self._histories[string(answer["id"])] = items
        elif method == "POST" and rest.endswith("/items") and answer:
            before = self._histories.get(id)
            self._histories[id] = None if before is None else before + items

    def _with_history(self, threads: Threads, body: Object) -> Object:
        turns, previous = threads.turns(body), threads.previous(body)
        if previous and (body.get("conversation") or not _names(self._stored, previous)):
            history = self._histories.get(previous)
            if history is not None:
                turns = history + turns
                body = less(body, *threads.links) | {threads.field: turns}
            elif not threads.forks(body) or self.has_made(previous):
                raise Refusal(
                    "stored_state",
                    f'it would add to "{previous}", which is stored at the provider, and the '
                    "trace does not hold its history",
                    "Use a run that started the conversation, or keep the history in the agent.",
                )
        portable = threads.portable(turns, lambda id: not _names(self._unstored, id))
        return body if portable == turns else body | {threads.field: portable}

    def _needs_storage(self, threads: Threads | None) -> bool:
        return bool(threads and any(threads.needs_storage(body) for body, _ in self._recorded))

    def _check(self, tool: HostedTool) -> None:
        named = f' "{tool.name}"' if tool.name else ""
        if tool.risk == "mcp":
            raise Refusal(
                "remote_tools",
                f"the provider would call the MCP server{named} itself, which could write",
                "Connect to the server from the agent, or leave it out of evals.",
            )
        if tool.risk == "approval":
            raise Refusal(
                "approval_not_sent",
                "it approves a call that the provider would then make",
                "The request for approval counts as the call.",
            )
        if tool.risk == "container" and not self.has_made(tool.name):
            raise Refusal(
                "stored_state",
                f"it would work in the container{named}, which is stored at the provider",
                "Use a run that starts with a new container, from its first turn.",
            )
        if tool.risk == "container" or undated(tool.kind) in self._allowed:
            return
        if tool.risk == "prompt" and (tools := self._tools_of(tool.name)) is not None:
            self.isolated("/responses", {"tools": tools})
            return
        what = f"the stored prompt{named}" if tool.risk == "prompt" else f'the tool "{tool.kind}"'
        raise Refusal(
            "unknown_hosted_tool",
            f"dejarun does not know what the provider would do for {what}",
            f'If it changes nothing, add "{tool.kind}" to allow_hosted_tools.',
        )

    def _tools_of(self, prompt: str) -> list[Any] | None:
        """The tools of a stored prompt, if a recorded response lists them."""
        for body, response in self._recorded:
            if obj(body.get("prompt")).get("id") == prompt:
                for event in events(response):
                    tools = (obj(event.get("response")) or event).get("tools")
                    if isinstance(tools, list):
                        return tools
        return None


def _names(responses: list[str], id: str) -> bool:
    return bool(id) and any(f'"{id}"' in response for response in responses)
