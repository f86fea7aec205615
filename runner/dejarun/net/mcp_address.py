"""Identifies an MCP server by its address, without storing any secret in it."""

import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

_SCRIPT = re.compile(r"@[\w.-]+/.+|.+\.(?:py|[mc]?js|ts|jar)|[\w./:@-]*(?:mcp|server)[\w./:@-]*")
_LONG_SEGMENT = re.compile(r"[^/]{21,}")
_HARMLESS = ("-m", "-y", "--yes", "-u", "-jar", "run", "stdio", "--stdio")


def address_of(server: str | Sequence[str]) -> str:
    """A server's URL or command, without what differs between machines or may be secret."""
    if isinstance(server, str):
        parts = urlsplit(server)
        return f"{parts.hostname}{_LONG_SEGMENT.sub('*', parts.path)}"
    program = re.sub(r"[\d.]*(?:\.exe)?$", "", os.path.basename(server[0]), count=1)
    return f"{program} {os.path.basename(_script(server))}".strip()


def whereabouts(server: str | Sequence[str]) -> dict[str, Any] | None:
    """The server as a canary's `mcp` key, or None if some part of it could be a secret."""
    if not isinstance(server, str):
        is_plain = all(word in (*_HARMLESS, _script(server)) for word in server[1:])
        return {"command": list(server)} if is_plain else None
    parts = urlsplit(server)
    is_plain = not (parts.query or "@" in parts.netloc or _LONG_SEGMENT.search(parts.path))
    return {"url": server} if is_plain else None


def _script(command: Sequence[str]) -> str:
    for earlier, word in zip(["", *command[1:]], command[1:], strict=False):
        if earlier == "-m" or ("://" not in word and word[:1] != "-" and _SCRIPT.fullmatch(word)):
            return word
    return ""
