"""An `mcp:` case, which lists what a server offers and calls none of it.

The JSON schemas in two listings are compared by what they allow.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import httpx
import msgspec

from dejarun.canary.cases import Captured, ProbeCase, tls_files
from dejarun.canary.fetch import Cookies, as_finding, own_trouble, proxy_refusal
from dejarun.canary.findings import (
    CaseAborted,
    breaking,
    check_depth,
    failure,
    no_verdict,
    notice,
    timed_out,
)
from dejarun.canary.page import describe_edit, plain_lines, same_words
from dejarun.canary.response import LiveResponse, Sample, read_data
from dejarun.canary.signals import status_finding
from dejarun.common.codes import Code
from dejarun.common.paths import format_path
from dejarun.common.results import Finding
from dejarun.net.client import HttpError, TlsFiles, explain, host_of, proxy_for, site_of
from dejarun.workers.interface import OpenWorkers, WorkerFailure

Entry = dict[str, Any]

_ANY = frozenset(["null", "boolean", "integer", "number", "string", "array", "object"])
_TYPE_OF = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
_EXACT = ("pattern", "format", "multipleOf")
_DEEPEST = 12
_GROUPS: dict[str, tuple[Code, Code]] = {
    "tool": ("tool_removed", "tool_added"),
    "prompt": ("prompt_removed", "prompt_added"),
}
_GRACE = 60  # extra seconds for imports; the worker enforces the case's own deadline
_MOST_PAGES = 1000
_NO_SUCH_METHOD, _INVALID_PARAMS = -32601, -32602


def ask_server(
    case: ProbeCase, workers: OpenWorkers, cookies: Cookies, captured: Captured, folder: Path
) -> Sample:
    """List the server from a worker, so that no process of it is left. Raises CaseAborted."""
    server, job = case.spec.mcp, case.job
    assert server
    task = ListingTask(case.spec.timeout.total_seconds(), case.place("mcp"))
    if server.url:
        request = case.http_request(captured)
        task.url, task.tls = str(request.url), tls_files(job.spec)
        task.headers = cookies.added_to(request)
        del task.headers["accept"]
    else:
        task.command, task.env = captured.in_value(server.command), captured.in_value(server.env)
        task.folder = str(folder)
    with workers(concurrency=1) as pool:
        sample = pool.call(list_server, task, task.timeout + _GRACE)
    if isinstance(sample, WorkerFailure):
        message = f"the worker for the MCP server gave no answer: {sample.message}"
        raise no_verdict("error", "crashed", message, "Connect to the server by hand to see why.")
    return sample


class ListingTask(msgspec.Struct):
    """The task that has a worker list one MCP server."""

    timeout: float
    place: str
    url: str = ""
    headers: dict[str, str] = {}
    tls: TlsFiles = msgspec.field(default_factory=TlsFiles)
    command: list[str] = []
    env: dict[str, str] = {}
    folder: str | None = None


def list_server(task: ListingTask) -> Sample:
    """List a server, in the worker. The sample is not redacted yet."""
    sample = Sample()
    try:
        from mcp import Client
    except ImportError:
        message, remedy = "this needs version 2 of the MCP client", 'pip install "dejarun[mcp]"'
        return Sample(aborted=no_verdict("error", "bad_case", message, remedy).verdict)

    async def ask() -> Any:
        async with (
            asyncio.timeout(task.timeout),
            _transport(task, sample) as transport,
            Client(transport, cache=None) as client,
        ):
            return await _listing(client)

    started = time.monotonic()
    try:
        sample.answer = LiveResponse(kind="json", value=asyncio.run(ask()))
        check_depth(sample.answer.value)
    except Exception as error:
        sample.answer, sample.aborted = None, _failure(task, error, sample.responses).verdict
    sample.seconds = time.monotonic() - started
    return sample


@asynccontextmanager
async def _transport(task: ListingTask, sample: Sample) -> AsyncIterator[Any]:
    import httpx2
    from mcp import StdioServerParameters
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

    if task.command:
        program, *args = task.command
        yield StdioServerParameters(command=program, args=args, env=task.env, cwd=task.folder)
        return

    async def note(response: Any) -> None:
        if response.request.method == "POST" or not sample.responses:
            seen = LiveResponse(host_of(url), response.status_code, dict(response.headers.items()))
            seen.body = await response.aread() if response.is_error else b""
            sample.responses[:] = [seen]

    async def name_the_server(request: Any) -> None:
        if site := task.headers.get("host"):
            request.extensions["sni_hostname"] = site_of(url, site).raw_host.decode()

    def client(**_: Any) -> Any:
        try:
            tls = task.tls.context()
        except ValueError as error:
            raise as_finding(HttpError("tls_files", str(error)), "", task.timeout) from None
        return httpx2.AsyncClient(
            headers=task.headers,
            verify=tls,
            proxy=proxy_for(url),
            trust_env=False,
            timeout=None,
            event_hooks={"request": [name_the_server], "response": [note]},
        )

    url = httpx.URL(task.url)
    if url.path.rstrip("/").endswith("/sse"):
        yield sse_client(task.url, httpx_client_factory=client)  # type: ignore[arg-type]
    else:
        async with client() as http:
            yield streamable_http_client(task.url, http_client=http)


async def _listing(client: Any) -> dict[str, Any]:
    offers = client.server_capabilities
    tools = await _pages(client.list_tools, "tools") if offers.tools else []
    prompts = await _pages(client.list_prompts, "prompts") if offers.prompts else []
    return {
        "instructions": client.instructions or "",
        "tools": {tool.name: _tool(tool) for tool in tools},
        "prompts": {prompt.name: _prompt(prompt) for prompt in prompts},
    }


async def _pages(ask: Callable[..., Awaitable[Any]], key: str) -> list[Any]:
    """Fetch every page of a listing.

    A cursor is opaque, so only a missing one ends the list, or one that was already used.
    """
    found: dict[str, Any] = {}
    cursors: list[str | None] = [None]
    while len(cursors) <= _MOST_PAGES:
        try:
            page = await ask(cursor=cursors[-1])
        except Exception as error:
            # Some servers announce prompts, and do not serve them.
            if (key, cursors, getattr(error, "code", None)) == ("prompts", [None], _NO_SUCH_METHOD):
                return []
            if cursors[-1] == "" and getattr(error, "code", None) == _INVALID_PARAMS:
                break  # this server meant the empty cursor as the end
            raise
        before = len(found)
        found |= {each.name: each for each in getattr(page, key)}
        # A server that keeps the position itself may repeat its cursor while there is more.
        if page.next_cursor is None or (page.next_cursor in cursors and len(found) == before):
            break
        cursors.append(page.next_cursor)
    else:
        raise failure("response_too_large", f"the list of {key} has over {_MOST_PAGES:,} pages")
    return [found[name] for name in sorted(found)]


def _tool(tool: Any) -> dict[str, Any]:
    return {
        "description": tool.description or "",
        "read_only": bool(tool.annotations and tool.annotations.read_only_hint),
        "input": tool.input_schema,
        "output": tool.output_schema,
    }


def _prompt(prompt: Any) -> dict[str, Any]:
    """Describe a prompt's arguments as a schema, so that they are compared like a tool's."""
    arguments = prompt.arguments or []
    schema = {
        "properties": {each.name: {"description": each.description or ""} for each in arguments},
        "required": [each.name for each in arguments if each.required],
    }
    return {"description": prompt.description or "", "input": schema}


def _failure(task: ListingTask, error: BaseException, seen: list[LiveResponse]) -> CaseAborted:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, CaseAborted):
        return error
    if isinstance(error, TimeoutError):
        return timed_out("the MCP server", task.timeout)
    if seen and (seen[-1].status or 0) >= 300:
        with suppress(CaseAborted):
            seen[-1] = read_data(seen[-1])
        return proxy_refusal(seen[-1]) or CaseAborted(status_finding(seen[-1]))
    if task.url and not seen:
        url = httpx.URL(task.url)
        why = explain(error, host_of(url), bool(proxy_for(url)), task.tls)
        return as_finding(why, host_of(url), task.timeout)
    if ours := own_trouble(type(error).__name__, str(error), "the MCP server"):
        return ours
    if isinstance(error, FileNotFoundError | PermissionError):
        message = f'{task.place}: "{task.command[0]}" cannot be started ({error.strerror})'
        return no_verdict("error", "bad_case", message, "Install it, or give its whole path.")
    message = f"the MCP server gave no listing: {type(error).__name__}: {error}"
    return failure("mcp_failed", message, "Connect to it by hand to see why.")


def compare_listings(old: Entry, new: Entry) -> Iterator[Finding]:
    texts = old.get("instructions"), new.get("instructions")
    yield from changed_text("the text of the server's instructions", "$.instructions", *texts)
    for kind, (removed, added) in _GROUPS.items():
        before, after = old.get(f"{kind}s", {}), new.get(f"{kind}s", {})
        for name in before | after:
            who, path = f'the {kind} "{name}"', format_path((f"{kind}s", name))
            if name not in after:
                yield breaking(removed, f"{who} was removed", path=path)
            elif name not in before:
                yield notice(added, f"{who} is new", path=path)
            else:
                yield from _entries(who, path, before[name], after[name])


def _entries(who: str, path: str, old: Entry, new: Entry) -> Iterator[Finding]:
    texts = old.get("description"), new.get("description")
    yield from changed_text(f"the description of {who}", f"{path}.description", *texts)
    if old.get("read_only") and not new.get("read_only"):
        remedy = "If dejarun.configure lists it as a read, check that it still is one."
        message = f"{who} no longer says that it only reads"
        yield breaking("read_only_withdrawn", message, remedy, path=path)
    inputs = old.get("input"), new.get("input")
    yield from _SchemaComparison(who, f"{path}.input", inputs).compare(*inputs)
    if old.get("output"):
        outputs = old["output"], new.get("output")
        yield from _SchemaComparison(who, f"{path}.output", outputs, True).compare(*outputs)


@dataclass
class Meaning:
    """What one JSON schema allows. Its properties and items are read only when compared."""

    types: frozenset[str] = _ANY
    values: frozenset[str] | None = None  # as JSON, without null; None for any
    limits: dict[str, Any] = field(default_factory=dict)
    required: frozenset[str] = frozenset()
    parts: dict[str, Any] = field(default_factory=dict)  # by ".name", "[*]" or ".*"
    description: str = ""
    default: Any = None

    def both(self, other: "Meaning") -> "Meaning":
        values = [each for each in (self.values, other.values) if each is not None]
        return Meaning(
            self.types & other.types,
            reduce(frozenset.__and__, values) if values else None,
            other.limits | self.limits,
            self.required | other.required,
            _joined("allOf", self.parts, other.parts),
            self.description or other.description,
            other.default if self.default is None else self.default,
        )

    def either(self, other: "Meaning") -> "Meaning":
        sides = [each for each in (self, other) if each.types != {"null"}] or [self]
        objects = [each.required for each in sides if "object" in each.types] or [frozenset()]
        are_listed = all(each.values is not None for each in sides)
        return Meaning(
            self.types | other.types,
            frozenset().union(*(each.values or () for each in sides)) if are_listed else None,
            other.limits | self.limits,
            reduce(frozenset.__and__, objects),
            _joined("anyOf", self.parts, other.parts),
            "\n".join(sorted(filter(None, {self.description, other.description}))),
        )


def _joined(how: str, one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    return one | other | {key: {how: [one[key], other[key]]} for key in one.keys() & other.keys()}


def meaning(schema: Any, root: Any, following: tuple[str, ...] = ()) -> Meaning:
    if not isinstance(schema, dict):
        return Meaning(frozenset() if schema is False else _ANY)
    found = _own(schema)
    if isinstance(reference := schema.get("$ref"), str) and reference not in following:
        found = found.both(meaning(_resolved(reference, root), root, (*following, reference)))
    for key in ("allOf", "anyOf", "oneOf"):
        if members := [meaning(each, root, following) for each in _listed(schema.get(key))]:
            found = found.both(reduce(Meaning.both if key == "allOf" else Meaning.either, members))
    if schema.get("nullable") is True:
        found.types |= {"null"}
    return found


def _own(schema: dict[str, Any]) -> Meaning:
    types = {*map(str, _listed(schema.get("type")))} or set(_ANY)
    types |= {"integer"} if "number" in types else set()
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    values = None
    if isinstance(listed, list):
        listed = [int(x) if isinstance(x, float) and x.is_integer() else x for x in listed]
        types &= {_TYPE_OF.get(type(x), "array" if type(x) is list else "object") for x in listed}
        values = frozenset(json.dumps(x, sort_keys=True) for x in listed if x is not None)
    properties = schema.get("properties")
    parts = {f".{k}": v for k, v in properties.items()} if isinstance(properties, dict) else {}
    for step, key in (("[*]", "items"), (".*", "additionalProperties")):
        if isinstance(schema.get(key), dict) and schema[key]:
            parts[step] = schema[key]
    return Meaning(
        frozenset(types),
        values,
        {key: schema[key] for key in (*_FLOORS, *_CEILINGS, *_EXACT) if key in schema},
        frozenset(f".{name}" for name in _listed(schema.get("required"))),
        parts,
        str(schema.get("description") or ""),
        schema.get("default"),
    )


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if isinstance(value, str) else []


def _resolved(reference: str, root: Any) -> Any:
    for step in unquote(reference).split("/")[1:] if reference.startswith("#") else [""]:
        if isinstance(root, list):
            root = {str(index): item for index, item in enumerate(root)}
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else {}
    return root


def changed_text(what: str, path: str, before: Any, after: Any) -> Iterator[Finding]:
    old, new = (plain_lines(str(text or "")) for text in (before, after))
    if not same_words(old, new):
        remedy = "The model reads this, so review it as a change to your prompt."
        detail = describe_edit(old, new)
        yield breaking("description_changed", f"{what} changed", remedy, path=path, detail=detail)


@dataclass
class _SchemaComparison:
    """Compares the old and new schemas of a tool's input, or with `is_output`, of its output."""

    owner: str
    path: str
    roots: tuple[Any, Any]
    is_output: bool = False

    def compare(self, old: Any, new: Any, at: str = "", above: Any = ()) -> Iterator[Finding]:
        if (old, new) in above or len(above) > _DEEPEST:  # a schema may hold itself
            return
        was, now = meaning(old, self.roots[0]), meaning(new, self.roots[1])
        if at:
            yield from (found := list(self._types(was, now, at)))
            if any(finding.severity == "breaking" for finding in found):
                return
        if at and not self.is_output:
            yield from self._bounds(was, now, at)
            what = f"the description of {self._name(at)}"
            yield from changed_text(what, self.path + at, was.description, now.description)
        for step in was.parts | now.parts:
            is_named = step not in ("[*]", ".*")
            if is_named:
                yield from self._presence(was, now, step, at + step)
            if not is_named or (step in was.parts and step in now.parts):
                below = was.parts.get(step), now.parts.get(step)
                yield from self.compare(*below, at + step, (*above, (old, new)))

    def _name(self, at: str) -> str:
        part = "result field" if self.is_output else "parameter"
        return f'the {part} "{at[1:]}" of {self.owner}'

    def _presence(self, was: Meaning, now: Meaning, step: str, at: str) -> Iterator[Finding]:
        name, path = self._name(at), self.path + at
        if step not in now.parts:
            code: Code = "field_removed" if self.is_output else "parameter_removed"
            yield breaking(code, f"{name} was removed", path=path)
        elif step in now.required - was.required and not self.is_output:
            yield breaking("parameter_required", f"{name} is now required", path=path)
        elif step not in was.parts:
            code = "field_added" if self.is_output else "parameter_added"
            yield notice(code, f"{name} is new", path=path)

    def _types(self, was: Meaning, now: Meaning, at: str) -> Iterator[Finding]:
        if was.types == now.types:
            return
        old, new = _type_names(was.types), _type_names(now.types)
        message, path = f"{self._name(at)} changed from {old} to {new}", self.path + at
        if self.is_output and not now.types <= was.types:
            yield breaking("type_changed", message, path=path)
        elif not self.is_output and not was.types <= now.types:
            yield breaking("parameter_retyped", message, path=path)
        else:
            yield notice("schema_changed", message, path=path)

    def _bounds(self, was: Meaning, now: Meaning, at: str) -> Iterator[Finding]:
        name, path = self._name(at), self.path + at
        if now.values is not None and (was.values is None or was.values - now.values):
            lost = was.values and f"no longer takes {', '.join(sorted(was.values - now.values))}"
            what = lost or f"now takes only {', '.join(sorted(now.values))}"
            yield breaking("enum_narrowed", f"{name} {what}", path=path)
        elif was.values != now.values:
            yield notice("schema_changed", f"{name} takes more values", path=path)
        for key, limit in now.limits.items():
            if _is_tighter(key, was.limits.get(key), limit):
                yield breaking("limit_tightened", f"{name} now has {key} {limit}", path=path)
        if was.default != now.default and None not in (was.default, now.default):
            message = f"the default of {name} changed from {was.default!r} to {now.default!r}"
            yield notice("schema_changed", message, path=path)


def _type_names(types: frozenset[str]) -> str:
    names = types - {"integer"} if "number" in types else types
    return "any" if types == _ANY else " or ".join(sorted(names))


def _is_tighter(key: str, was: Any, now: Any) -> bool:
    if was is None:
        is_no_limit = key in ("minLength", "minItems") and now == 0
        # zod spells out the range of a safe integer, and a new format is only a hint.
        return not (is_no_limit or now in (2**53 - 1, 1 - 2**53) or key == "format")
    if key in _EXACT or not all(isinstance(each, int | float) for each in (was, now)):
        return bool(was != now)
    return bool(now > was if key in _FLOORS else now < was)
