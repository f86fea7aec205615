"""An `mcp:` case, which lists what a server offers and calls none of it."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import msgspec

from dejarun.canary.cases import Captured, ProbeCase, tls_files
from dejarun.canary.findings import CaseAborted, check_depth, failure, no_verdict
from dejarun.canary.http.client import as_finding, own_trouble, proxy_refusal, timed_out
from dejarun.canary.http.fetch import Fetcher
from dejarun.canary.response.reading import LiveResponse, Sample, read_data
from dejarun.canary.response.signals import status_finding
from dejarun.net.client import HttpError, explain, host_of, site_of
from dejarun.net.connections import TlsFiles, proxy_for
from dejarun.workers.interface import OpenWorkers, WorkerFailure

_GRACE = 60  # for imports: the worker keeps the case's deadline itself
_MOST_PAGES = 1000
_NO_SUCH_METHOD, _INVALID_PARAMS = -32601, -32602


def ask_server(
    case: ProbeCase, workers: OpenWorkers, fetcher: Fetcher, captured: Captured, folder: Path
) -> Sample:
    """Lists it in a worker, so that any process it starts ends too. Raises CaseAborted."""
    server, job = case.spec.mcp, case.job
    assert server
    task = ListingTask(case.spec.timeout.total_seconds(), case.place("mcp"))
    if server.url:
        request = case.http_request(fetcher.headers, captured)
        task.url, task.tls = str(request.url), tls_files(job.spec)
        task.headers = fetcher.cookies.added_to(request)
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
    """Runs in the worker. Nothing that it returns is redacted yet."""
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
            seen[-1] = read_data(seen[-1], as_xml=True)
        return proxy_refusal(seen[-1], False) or CaseAborted(status_finding(seen[-1]))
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
