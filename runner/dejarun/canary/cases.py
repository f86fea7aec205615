"""A job's cases: their names, requests and baseline files."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus

import httpx

from dejarun.canary.fetch import HttpRequest, usual_headers
from dejarun.canary.findings import no_verdict
from dejarun.common.paths import JsonPath, parse_path, without
from dejarun.common.spec import ESCAPE_THE_PASSWORD, why_not_a_url
from dejarun.common.text import composed, forms, map_strings, strings_in
from dejarun.config import Job
from dejarun.config.names import did_you_mean, first_existing, unused
from dejarun.config.specs.canary import CanaryCase, CanaryJob
from dejarun.errors import ConfigError
from dejarun.net.client import TlsFiles, basic_credentials, origin_of, parse_url

CAPTURED_HOST = "captured.invalid"
_PLACEHOLDER = re.compile(r"\{\{\s*([\w-]+)\s*\}\}")
_ORIGIN = re.compile(r"(?:\w+://)?[^/?#]*")
_PLAIN_NAME = re.compile(r"(?!(con|prn|aux|nul|com\d|lpt\d)$)[a-z0-9][a-z0-9_-]{0,79}")
_LITERAL_ORIGIN = re.compile(r"https?://[^/?#${]+(?:[/?#]|$)", re.IGNORECASE)


def names_in(value: Any) -> list[str]:
    """The names in each `{{name}}` that a value holds."""
    return [name for text in strings_in(value) for name in _PLACEHOLDER.findall(text)]


def _origin(url: str) -> str:
    found = _ORIGIN.match(url)
    return found[0] if found else ""


class Captured(dict[str, str]):
    """The values that a login captured, by name. They fill in `{{name}}` placeholders."""

    def in_text(self, text: str, escape: Callable[[str], str] = str) -> str:
        return _PLACEHOLDER.sub(lambda m: escape(self[m[1]]) if m[1] in self else m[0], text)

    def in_value(self, value: Any) -> Any:
        return map_strings(value, self.in_text)

    def in_url(self, url: str) -> str:
        origin = _origin(url)
        rest = self.in_text(url[len(origin) :], lambda value: quote(value, safe=""))
        return (self.in_text(origin).rstrip("/") if rest else self.in_text(origin)) + rest

    def in_body(self, text: str, media_type: str) -> str:
        if "urlencoded" in media_type:
            return self.in_text(text, quote_plus)
        if "json" in media_type:
            return self.in_text(text, lambda value: json.dumps(value)[1:-1])
        return self.in_text(text)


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
    def holds_no_sample(self) -> bool:
        """Whether its baseline has only the shape and the pinned values."""
        return self.spec.compare == "shape" and not self.spec.mcp

    @property
    def same(self) -> list[JsonPath]:
        return [parse_path(path) for path in self.spec.same]

    @property
    def absent(self) -> list[JsonPath]:
        return [parse_path(path) for path in self.spec.absent]

    @property
    def ignore(self) -> list[JsonPath]:
        return [parse_path(path) for path in self.spec.ignore]

    def unignored(self, value: Any) -> Any:
        """A copy of a value without the paths of `ignore`."""
        return reduce(without, self.ignore, value)

    @cached_property
    def url(self) -> httpx.URL:
        """The URL that the case requests. Raises CaseAborted if it is not an HTTP URL."""
        keys = ("mcp", "url") if self.spec.mcp else ("url",)
        return url_at(self.job, self.address or "", "cases", self.index, *keys)

    @property
    def address(self) -> str | None:
        """The URL of a URL case or of its MCP server, with any `{{name}}` still in it."""
        url = self.spec.mcp.url if self.spec.mcp else self.spec.url
        return url and url.strip()

    @property
    def described(self) -> str:
        """A one-line description of what the case requests. It is not redacted."""
        spec, address = self.spec, re.sub("//[^/?#]*@", "//", self.address or "")
        if spec.observe:
            return f"the results of the tools of {spec.observe.agent}, in production"
        if spec.mcp:
            return f"MCP server {address or shlex.join(spec.mcp.command)}"
        return f"tool {spec.tool}" if spec.tool else f"{spec.method} {address}"

    @property
    def headers(self) -> dict[str, str]:
        return self.spec.headers | (self.spec.mcp.headers if self.spec.mcp else {})

    @property
    def literal_origin(self) -> str | None:
        """The URL's origin if the file spells it out, with no variable."""
        written = str(self.job.written("cases", self.index, "url"))
        return origin_of(self.url) if _LITERAL_ORIGIN.match(written) else None

    @cached_property
    def request(self) -> dict[str, Any]:
        """The request as its baseline stores it, without the origin or any credentials."""
        spec = self.spec
        found: dict[str, Any]
        if spec.tool:
            trace = self.job.written("cases", self.index, "trace")
            found = {"tool": spec.tool, "trace": trace, "call": spec.call, "args": spec.args}
        elif spec.mcp:  # which command or address serves it may differ between machines
            found = {"mcp": "tools, prompts and instructions"}
        else:
            found = {"target": f"{spec.method} {self.url.raw_path.decode()}", "body": spec.body}
        if spec.compare == "text":
            found["text_of"] = spec.selector or "the page"
        return {key: value for key, value in found.items() if value}

    def place(self, *keys: str | int) -> str:
        return self.job.place("cases", self.index, *keys)

    def http_request(self, captured: Captured) -> HttpRequest:
        job, spec, url = self.job, self.spec, self.url
        if "{{" in (address := self.address or ""):
            url = url_at(job, captured.in_url(address), "cases", self.index, "url")
        return build_request(job, spec.method, url, self.headers, spec.body, captured)


def url_at(job: Job[CanaryJob], text: str, *keys: str | int) -> httpx.URL:
    """Parse the URL at these keys of a job's file, or raise CaseAborted with the reason.

    An origin that a login is still to capture reads as CAPTURED_HOST.
    """
    is_cut = "@" in text and _has_cut_password(str(job.written(*keys)))
    if job.spec.login and names_in(origin := _origin(text)):
        text = f"https://{CAPTURED_HOST}{text[len(origin) :]}"
    if not is_cut and (url := parse_url(text)):
        return url
    remedy = ESCAPE_THE_PASSWORD if is_cut else why_not_a_url(text)
    raise no_verdict("error", "bad_request", f"{job.place(*keys)}: this is not an HTTP URL", remedy)


def _has_cut_password(written: str) -> bool:
    """Whether a variable puts a `/`, `?` or `#` in the password: https://user:12/34@host/."""
    userinfo = re.match(r"[^/]*//([^/?#]*)@", written)
    names = re.findall(r"\$\{(\w+)", userinfo[1]) if userinfo else []
    return any(re.search("[/?#]", os.environ.get(name, "")) for name in names)


def tls_files(job: CanaryJob) -> TlsFiles:
    paths = job.ca_file, job.cert_file, job.key_file
    return TlsFiles(*(str(path) if path else None for path in paths))


def build_request(
    job: Job[CanaryJob],
    method: str,
    url: httpx.URL,
    given: dict[str, str],
    body: Any,
    captured: Captured,
) -> HttpRequest:
    headers, data = usual_headers(job.spec.user_agent), ""
    if url.userinfo:
        headers["authorization"] = f"Basic {basic_credentials(url)}"
        url = url.copy_with(userinfo=b"")
    if body is not None and not isinstance(body, str):
        data, headers["content-type"] = json.dumps(captured.in_value(body)), "application/json"
    headers |= {name.lower(): captured.in_text(value).strip() for name, value in given.items()}
    if isinstance(body, str):
        data = captured.in_body(body, headers.get("content-type", ""))
    headers.pop("accept-encoding", None)  # the client asks for the codings that it can read
    return HttpRequest(method, url, headers, data.encode())


def cases_of(job: Job[CanaryJob], names: tuple[str, ...] = ()) -> list[ProbeCase]:
    """The job's cases, or only the named ones if names are given."""
    folder = _kept_in(job.file.parent / "baselines", job.name)
    cases: dict[str, ProbeCase] = {}
    names = tuple(map(composed, names))
    for index, spec in enumerate(job.spec.cases):
        name = unused(spec.name or composed(_default_name(job, index)), cases)
        cases[name] = ProbeCase(job, index, spec, name, folder)
    for name in names:
        if name not in cases:
            raise ConfigError(f'"{job.name}" has no case "{name}". {did_you_mean(name, cases)}')
    return [case for case in cases.values() if not names or case.name in names]


def _default_name(job: Job[CanaryJob], index: int) -> str:
    # Use the case as written, so that no variable's value, password or query is in its name.
    written = job.written("cases", index)
    if observed := job.spec.cases[index].observe:
        return observed.agent
    written = written.get("mcp") or written
    if command := written.get("command"):
        return os.path.basename((command.split() if isinstance(command, str) else command)[0])
    if written.get("url") is not None:
        return re.sub(r"^\w+://([^/]*@)?|[?#].*", "", str(written["url"]))
    return str(written.get("trace") or written["tool"])


def _kept_in(folder: Path, name: str, suffix: str = "") -> Path:
    """A baseline's path, under whichever Unicode form of the name it was recorded."""
    return first_existing(*(folder / f"{safe_name(form)}{suffix}" for form in forms(name)))


def safe_name(name: str) -> str:
    """A file name that differs for different names, even on a file system that ignores case."""
    if _PLAIN_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:10]
    return f"{slug(name)}+{digest}"


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-") or "case"
