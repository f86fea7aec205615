"""Hooks into other libraries, installed by the first agent or run and idle outside a run."""

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from threading import RLock, local
from types import ModuleType
from typing import Any

# Each library's module, and the hook here that patches it once it has been imported.
_HOOKS = {
    "threading": "threads:patch_threading",
    "concurrent.futures.thread": "threads:patch_thread_pool",
    "concurrent.futures.process": "threads:patch_process_pool",
    "multiprocessing.pool": "threads:patch_multiprocessing",
    "socket": "connections:patch",
    "gevent.socket": "connections:patch",
    "queue": "threads:patch_queue",
    "asyncio.queues": "threads:patch_asyncio",
    "gevent": "threads:patch_gevent",
    "gevent.threadpool": "threads:patch_gevent_pool",
    "httpx": "http.httpx_transport:patch",
    "httpx2": "http.httpx_transport:patch",
    "requests.adapters": "http.http_client:patch_requests",
    "urllib3.connectionpool": "http.http_client:patch_urllib3",
    "aiohttp.client": "http.aiohttp_session:patch",
    "urllib.request": "http.http_client:patch_urllib",
    "mcp.client.session": "mcp:patch_session",
    "mcp.client.client": "mcp:patch_client",
    "pydantic_ai.mcp": "mcp:patch_pydantic_ai",
    "agents.mcp.server": "mcp:patch_openai_agents",
    "google.adk.tools.mcp_tool.mcp_toolset": "mcp:patch_adk",
    "fastmcp.client.transports.memory": "mcp:patch_fastmcp_transport",
    "fastmcp.client.client": "mcp:patch_fastmcp_client",
    "mcp.client.stdio": "mcp:patch_transport",
    "mcp.client.streamable_http": "mcp:patch_transport",
    "mcp.client.sse": "mcp:patch_transport",
    "botocore.auth": "http.sdks:patch_botocore",
    "google.auth._helpers": "http.sdks:patch_google",
    "openai._base_client": "http.sdks:patch_retries",
    "anthropic._base_client": "http.sdks:patch_retries",
    "langchain_core.tools.base": "frameworks.langchain:patch",
    "langgraph.pregel.main": "frameworks.langchain:patch_graph",
    "langgraph.checkpoint.base": "frameworks.langgraph:patch_checkpointers",
    "langgraph.store.base": "frameworks.langgraph:patch_stores",
    "langgraph.cache.base": "frameworks.langgraph:patch_caches",
    "pydantic_ai.toolsets.function": "frameworks.pydantic_ai:patch",
    "agents.agent": "frameworks.openai_agents:patch",
    "agents.computer": "frameworks.openai_agents:patch_computer",
    "agents.memory.session": "frameworks.openai_agents:patch_sessions",
    "agents.memory.sqlite_session": "frameworks.openai_agents:patch_sqlite",
    "agents.run": "frameworks.openai_agents:patch_runner",
    "google.adk.tools.base_tool": "frameworks.adk:patch",
    "google.adk.sessions.base_session_service": "frameworks.adk:patch_sessions",
    "google.adk.memory.base_memory_service": "frameworks.adk:patch_memories",
    "google.adk.artifacts.base_artifact_service": "frameworks.adk:patch_artifacts",
}
_lock = RLock()
_patched: set[str] = set()


@cache
def install() -> None:
    with _lock:
        if not any(isinstance(finder, _PatchOnImport) for finder in sys.meta_path):
            sys.meta_path.insert(0, _PatchOnImport())
    for name in _HOOKS:
        if name in sys.modules:
            _patch(import_module(name))  # waits, if another thread is still importing it


def _patch(module: ModuleType) -> None:
    file, _, function = _HOOKS[module.__name__].partition(":")
    patch = getattr(import_module(f"{__name__}.{file}"), function)
    with _lock:
        if module.__name__ not in _patched:
            patch(module)
            _patched.add(module.__name__)


class _PatchOnImport:
    """An import finder that patches a library on import. Importing them all would take seconds."""

    def __init__(self) -> None:
        self._finding = local()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _HOOKS or name in vars(self._finding):
            return None
        vars(self._finding)[name] = True
        try:
            spec = find_spec(name)
        finally:
            del vars(self._finding)[name]
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _patched.discard(module.__name__)
        _patch(module)
