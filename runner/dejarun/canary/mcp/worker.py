"""An `mcp:` case, from the worker's side. Nothing that it returns is redacted yet."""

import asyncio
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.request import getproxies, proxy_bypass

import httpx
import msgspec

from dejarun.canary.findings import CaseAborted, failure, no_verdict
from dejarun.canary.http.failures import connection_failure, own_trouble, proxy_refusal, timed_out
from dejarun.canary.response import limits
from dejarun.canary.response.model import LiveResponse, Sample
from dejarun.canary.response.reading import read_data
from dejarun.canary.response.signals import status_finding
from dejarun.canary.urls import host_of

_MOST_PAGES = 1000


class ListingTask(msgspec.Struct):
    """All that a worker needs to list one server."""

    timeout: float
    place: str
    url: str = ""
    headers: dict[str, str] = {}
    ca_pem: str | None = None
    command: list[str] = []
    env: dict[str, str] = {}
    folder: str | None = None


def list_server(task: ListingTask) -> Sample:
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
        limits.check_depth(sample.answer.value)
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

    def client(**_: Any) -> Any:
        tls = httpx2.create_ssl_context()
        if task.ca_pem:
            tls.load_verify_locations(cadata=task.ca_pem)
        hooks = {"response": [note]}
        return httpx2.AsyncClient(headers=task.headers, verify=tls, timeout=None, event_hooks=hooks)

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
    found, cursor = [], None
    for _ in range(_MOST_PAGES):
        page = await ask(cursor=cursor)
        found += getattr(page, key)
        if not (cursor := page.next_cursor):
            return sorted(found, key=lambda each: each.name)
    raise failure("response_too_large", f"the list of {key} has over {_MOST_PAGES:,} pages")


def _tool(tool: Any) -> dict[str, Any]:
    return {
        "description": tool.description or "",
        "read_only": bool(tool.annotations and tool.annotations.read_only_hint),
        "input": tool.input_schema,
        "output": tool.output_schema,
    }


def _prompt(prompt: Any) -> dict[str, Any]:
    """Its arguments as a schema, so that they are compared like a tool's."""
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
            seen[-1] = read_data(seen[-1], as_xml=True)
        return proxy_refusal(seen[-1], False) or CaseAborted(status_finding(seen[-1]))
    if task.url and not seen:
        url, cause = httpx.URL(task.url), error.__cause__ or error
        is_proxied = getproxies().keys() & {url.scheme, "all"} and not proxy_bypass(url.host)
        return connection_failure(
            error if isinstance(cause, ssl.SSLError) else cause, url, bool(is_proxied)
        )
    if ours := own_trouble(type(error).__name__, str(error), "the MCP server"):
        return ours
    if isinstance(error, FileNotFoundError | PermissionError):
        message = f'{task.place}: "{task.command[0]}" cannot be started ({error.strerror})'
        return no_verdict("error", "bad_case", message, "Install it, or give its whole path.")
    message = f"the MCP server gave no listing: {type(error).__name__}: {error}"
    return failure("mcp_failed", message, "Connect to it by hand to see why.")
