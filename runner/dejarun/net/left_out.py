"""The HTTP requests that are no part of a run: telemetry, an SDK's own tokens, and `ignore_http`.

They come and go with caches and timers, so a trace that held them would not replay.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import FrameType
from typing import Literal
from urllib.parse import urlsplit

Reason = Literal["telemetry", "token", "ignored"]

# Exporters are known by a path and a header's prefix. A path alone could be the agent's own write.
_EXPORTERS = (
    (r"/v1/(?:traces|metrics|logs)", "content-type", "application/x-protobuf"),
    (r"", "user-agent", "otel-otlp-exporter"),
    (r"/v1/(?:traces|metrics|logs|info)", "user-agent", "logfire/"),
    (r"/api/\d+/(?:envelope|store)", "x-sentry-auth", ""),
    (r"", "content-type", "application/x-sentry-envelope"),
    (r"/api/public/(?:ingestion|otel/v1/traces)", "authorization", "basic "),
    (r"/(?:runs(?:/batch|/multipart|/[0-9a-f-]{36})?|info)", "user-agent", "langsmith-py/"),
    (r"/traces/ingest", "authorization", "bearer "),
    (r"", "openai-beta", "traces="),
)
# An SDK's token request is known by the module that makes it. It has no fixed form, and a similar
# request from the agent may do more than get a token.
_CREDENTIAL_MODULES = re.compile(
    r"anthropic\.lib\.credentials\._(?:providers|workload)|openai\.auth|msal|azure\.identity"
    r"|(?:aio)?botocore\.(?:credentials|tokens)"
    r"|google\.oauth2\.(?:_client|sts)"
    r"|google\.auth\.(?:compute_engine|external_account|impersonated_credentials)"
)
_TOKEN_PATH = re.compile(r"token[^/]*$", re.IGNORECASE)


def listed(patterns: Sequence[str]) -> list[str]:
    """Describe what HTTP matching ignores, for a trace's header."""
    return [
        "http: order of query and form parameters, signatures in them, multipart boundaries",
        "http: telemetry exporters (OTLP, Sentry, Langfuse, LangSmith, Logfire, Agents SDK)",
        "http: an SDK's own token requests",
        *(f"http: {pattern}" for pattern in patterns),
    ]


def check_pattern(pattern: str) -> None:
    """Raise ValueError unless the pattern is valid."""
    _compiled(pattern)


def why_left_out(
    method: str, url: str, headers: Mapping[str, str], patterns: Sequence[str]
) -> Reason | None:
    """Why a live or recorded request is left out, if it is. Header names are in lower case."""
    parts = urlsplit(url)
    path = parts.path.rstrip("/")
    for ending, header, start in _EXPORTERS:
        if header in headers and str(headers[header]).lower().startswith(start):
            is_export = method != "GET" or path.endswith("/info")
            if is_export and re.search(f"{ending}$", path):
                return "telemetry"
    if patterns:
        address = f"{parts.netloc.rpartition('@')[2].lower()}{parts.path or '/'}"
        if any(_compiled(pattern).fullmatch(address) for pattern in patterns):
            return "token" if _TOKEN_PATH.search(path) else "ignored"
    return None


def is_fetching_credentials() -> bool:
    """Whether the running code was called by an SDK's own credential provider."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if _provides_credentials(str(frame.f_globals.get("__name__"))):
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=4096)
def _provides_credentials(module: str) -> bool:
    return bool(_CREDENTIAL_MODULES.match(module))


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile a URL pattern. A host covers all its ports and paths, and a path those below it."""
    address = re.sub(r"(?i)^https?://", "", pattern.strip())
    host, slash, path = address.partition("/")
    if "@" in host:
        raise ValueError("a pattern holds a user name or password. Give only the host and path.")
    if not address.strip("*/") or re.search(r"[\s?#]|://", address):
        raise ValueError(
            f'"{pattern}" does not name requests. Give a host, a path or both, with no query, '
            'as in "*.datadoghq.com" or "stats.example.com/v1/*".'
        )
    hosts = re.escape(host.lower() or "*").replace(r"\*", "[^/]*")
    paths = re.escape((slash + path).rstrip("/")).replace(r"\*", ".*")
    return re.compile(rf"{hosts}(?::\d+)?{paths}(?:/.*)?")
