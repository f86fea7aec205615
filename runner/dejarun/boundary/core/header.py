"""Builds a trace's first line, which says what this process was running, and where."""

import os
import re
import time
from datetime import datetime
from functools import lru_cache

from dejarun import providers
from dejarun.boundary.core import declarations
from dejarun.boundary.core.declarations import Agent
from dejarun.boundary.core.settings import settings
from dejarun.boundary.core.signature import digest
from dejarun.net import left_out
from dejarun.redaction.rules import Rules
from dejarun.trace.events import FORMAT, Header

ZONE = re.compile(r"[A-Za-z<][\w+\-<>:,/]*(?:\.\d[\d,M/:]*)*")  # a name or a POSIX rule; no file


def make_header(
    run_id: str, started: datetime, agent: Agent | None, rules: Rules, origin: str | None
) -> Header:
    tools = declarations.latest_tools()
    hashes = {tool.name: tool.hash for tool in tools}
    return Header(
        format=FORMAT,
        id=run_id,
        agent=agent.name if agent else None,
        started=started,
        zone=local_zone(),
        release=settings.release,
        prompt_hash=agent.prompt_hash if agent else None,
        model=agent.model if agent else None,
        model_version=agent.model_version if agent else None,
        tool_schema_hash=_schema_hash(tuple(sorted(hashes.items()))),
        tools=hashes,
        ignored=[
            *(f"model requests: {name}" for name in providers.VOLATILE),
            *left_out.listed(settings.ignore_http),
            *(agent.ignored if agent else ()),
            *(entry for tool in tools for entry in tool.ignored),
        ],
        redaction=rules.describe(),
        origin=origin,
    )


@lru_cache(maxsize=8)
def _schema_hash(hashes: tuple[tuple[str, str], ...]) -> str:
    return digest(dict(hashes))


def local_zone() -> str:
    return _zone_name(os.environ.get("TZ", ""), time.localtime().tm_gmtoff)


@lru_cache(maxsize=8)
def _zone_name(variable: str, offset: int) -> str:
    named = variable.removeprefix(":") or os.path.realpath("/etc/localtime")
    name = named.rpartition("/zoneinfo/")[2]
    if ZONE.fullmatch(name):
        return name.removeprefix("Etc/") if name == "Etc/UTC" else name
    hours, minutes = divmod(abs(offset) // 60, 60)
    # POSIX offsets count westwards, so the sign is reversed.
    return f"LOC{'-' if offset > 0 else '+'}{hours}:{minutes:02}" if offset else "UTC"
