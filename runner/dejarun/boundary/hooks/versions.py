"""The versions of other libraries that the hooks support."""

import logging
import re
import sys
from functools import cache

from dejarun.boundary.core.run import untested

# By package: its distribution, and the oldest and newest release that the tests run on.
SUPPORTED = {
    "agents": ("openai-agents", "0.17", "0.30"),
    "google.adk": ("google-adk", "1.21", "2.17"),
    "langchain_core": ("langchain-core", "1.2", "1.9"),
    "langgraph": ("langgraph", "1.0", "1.3"),
    "mcp": ("mcp", "1.25", "2.4"),
    "pydantic_ai": ("pydantic-ai-slim", "1.39", "2.82"),
    "aiohttp": ("aiohttp", "3.12", "3.14"),
    "httpx": ("httpx", "0.28", "0.29"),
    "requests": ("requests", "2.32", "2.34"),
    "urllib3": ("urllib3", "1.26", "2.8"),
}


def check(module: str) -> None:
    """Warns once if the module's library is outside the table. Traces are then tagged with it."""
    package = _package(module)
    if package not in SUPPORTED or package in untested:
        return
    _, oldest, newest = SUPPORTED[package]
    found, last = _numbers(release(module).split()[-1]), _numbers(newest)
    # A later release keeps the interface until its major number changes, or its minor one in 0.x.
    is_newer = found[:1] > last[:1] if last[0] else found > last
    if found and (found < _numbers(oldest) or is_newer):
        untested[package] = release(module)
        logging.getLogger("dejarun").warning(
            f"{release(module)} is outside the versions that dejarun supports ({oldest} to "
            f"{newest}). If a trace does not fit what the agent did, install one of those."
        )


def release(module: str) -> str:
    """The name and version of the library that holds a module."""
    package = _package(module)
    if package in sys.stdlib_module_names:
        return f"{module} of Python {sys.version.split()[0]}"
    name = SUPPORTED[package][0] if package in SUPPORTED else package
    return f"{name} {getattr(sys.modules.get(package), '__version__', None) or _installed(name)}"


@cache
def _installed(distribution: str) -> str:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "of an unknown version"


def _package(module: str) -> str:
    return ".".join(module.split(".")[: 2 if module.startswith("google.") else 1])


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
