"""A job's cases: their names, requests and baseline files."""

import hashlib
import json
import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx

from dejarun.canary.captured import Captured, with_some_origin
from dejarun.canary.findings import no_verdict
from dejarun.canary.http.redirects import HttpRequest
from dejarun.canary.urls import basic_credentials, is_http, origin_of
from dejarun.config import Job
from dejarun.config.names import first_existing
from dejarun.config.specs.canary import CanaryCase, CanaryJob
from dejarun.config.yaml.complaints import did_you_mean
from dejarun.errors import ConfigError
from dejarun.paths import JsonPath, parse_path
from dejarun.text import composed, forms

_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,79}")
_LITERAL_ORIGIN = re.compile(r"https?://[^/?#${]+(?:[/?#]|$)", re.IGNORECASE)


@dataclass
class ProbeCase:
    """One case of a canary job, with its name, its request and its baseline file."""

    job: Job[CanaryJob]
    index: int
    spec: CanaryCase
    name: str
    folder: Path

    @cached_property
    def file(self) -> Path:
        return _kept_in(self.folder, self.name, ".json")

    @property
    def command(self) -> str:
        job = shlex.quote(self.job.name)
        return f"dejarun canary record {job} --case {shlex.quote(self.name)}"

    @property
    def same(self) -> list[JsonPath]:
        return [parse_path(path) for path in self.spec.same]

    @property
    def absent(self) -> list[JsonPath]:
        return [parse_path(path) for path in self.spec.absent]

    @property
    def ignore(self) -> list[JsonPath]:
        return [parse_path(path) for path in self.spec.ignore]

    @cached_property
    def url(self) -> httpx.URL:
        """Raises CaseAborted."""
        text = self.address or ""
        return http_url(with_some_origin(text) if self.job.spec.login else text, self.place("url"))

    @property
    def address(self) -> str | None:
        """The URL of a URL case or of its MCP server, with any `{{name}}` still in it."""
        url = self.spec.mcp.url if self.spec.mcp else self.spec.url
        return url and url.strip()

    @property
    def described(self) -> str:
        """What it asks for, on one line. Not redacted."""
        spec, address = self.spec, re.sub("//[^/?#]*@", "//", self.address or "")
        if spec.mcp:
            return f"MCP server {address or shlex.join(spec.mcp.command)}"
        return f"tool {spec.tool}" if spec.tool else f"{spec.method} {address}"

    @property
    def headers(self) -> dict[str, str]:
        return self.spec.headers | (self.spec.mcp.headers if self.spec.mcp else {})

    @property
    def literal_origin(self) -> str | None:
        """None if a variable has a part in it, or the case has no URL."""
        written = str(self.job.written("cases", self.index, "url"))
        return origin_of(self.url) if _LITERAL_ORIGIN.match(written) else None

    @cached_property
    def request(self) -> dict[str, Any]:
        """What a baseline is a baseline of. The origin and the credentials are no part of it."""
        spec = self.spec
        found: dict[str, Any]
        if spec.tool:
            trace = self.job.written("cases", self.index, "trace")
            found = {
                "tool": spec.tool,
                "trace": trace,
                "call": spec.call,
                "args": as_json(spec.args),
            }
        elif spec.mcp:  # which command or address serves it may differ between machines
            found = {"mcp": "tools, prompts and instructions"}
        else:
            found = {"target": f"{spec.method} {self.url.raw_path.decode()}"}
            found["body"] = None if spec.body is None else as_json(spec.body)
        if spec.compare == "text":
            found["text_of"] = spec.selector or "the page"
        return {key: value for key, value in found.items() if value}

    def place(self, *keys: str | int) -> str:
        return self.job.place("cases", self.index, *keys)

    def http_request(self, defaults: dict[str, str], captured: Captured) -> HttpRequest:
        url = http_url(captured.in_url(self.address or ""), self.place("url"))
        return build_request(
            self.spec.method, url, defaults, self.headers, self.spec.body, captured
        )


def http_url(text: str, place: str) -> httpx.URL:
    """Raises CaseAborted."""
    with suppress(httpx.InvalidURL, ValueError):
        if is_http(url := httpx.URL(text.strip())):
            return url
    message = f"{place}: this is not an HTTP URL"
    raise no_verdict("error", "bad_request", message, "Write it like https://host/path.")


def build_request(
    method: str,
    url: httpx.URL,
    defaults: dict[str, str],
    given: dict[str, str],
    body: Any,
    captured: Captured,
) -> HttpRequest:
    headers, data = dict(defaults), ""
    if url.userinfo:
        headers["authorization"] = f"Basic {basic_credentials(url)}"
        url = url.copy_with(userinfo=b"")
    if body is not None and not isinstance(body, str):
        data, headers["content-type"] = (
            json.dumps(captured.in_value(as_json(body))),
            "application/json",
        )
    headers |= {name.lower(): captured.in_text(value).strip() for name, value in given.items()}
    if isinstance(body, str):
        data = captured.in_body(body, headers.get("content-type", ""))
    headers["accept-encoding"] = defaults["accept-encoding"]
    return HttpRequest(method, url, headers, data.encode())


def cases_of(job: Job[CanaryJob], names: tuple[str, ...] = ()) -> list[ProbeCase]:
    """All of the job's cases, or those named."""
    folder = _kept_in(job.file.parent / "baselines", job.name)
    cases: dict[str, ProbeCase] = {}
    names = tuple(map(composed, names))
    for index, spec in enumerate(job.spec.cases):
        name = unique = spec.name or composed(_default_name(job, index))
        copy = 1
        while unique in cases:
            copy += 1
            unique = f"{name} ({copy})"
        cases[unique] = ProbeCase(job, index, spec, unique, folder)
    for name in names:
        if name not in cases:
            raise ConfigError(f'"{job.name}" has no case "{name}". {did_you_mean(name, cases)}')
    return [case for case in cases.values() if not names or case.name in names]


def _default_name(job: Job[CanaryJob], index: int) -> str:
    # As written, so that no variable's value, password or query ends up in a name.
    written = job.written("cases", index)
    written = written.get("mcp") or written
    if command := written.get("command"):
        return os.path.basename((command.split() if isinstance(command, str) else command)[0])
    if written.get("url") is not None:
        return re.sub(r"^\w+://([^/]*@)?|[?#].*", "", str(written["url"]))
    return str(written.get("trace") or written["tool"])


def _kept_in(folder: Path, name: str, suffix: str = "") -> Path:
    """A baseline may have been recorded under any Unicode form of the name."""
    return first_existing(*(folder / f"{safe_name(form)}{suffix}" for form in forms(name)))


def safe_name(name: str) -> str:
    """Distinct for distinct names, also on a file system that ignores case."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{slug(name)}+{digest}"


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-") or "case"


def as_json(value: Any) -> Any:
    """YAML's dates and number keys, as JSON has them."""
    return json.loads(json.dumps(value, default=str))
