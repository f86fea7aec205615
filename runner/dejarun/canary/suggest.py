"""Finds the third-party reads in recent traces that no canary watches, and suggests cases."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from dejarun.canary.cases import ProbeCase, cases_of, slug
from dejarun.canary.endpoints import (
    Endpoint,
    is_call_of,
    recorded_endpoint,
    recorded_server,
    watches,
    watches_server,
)
from dejarun.canary.record import case_names, job_file, write_case
from dejarun.config import Deployment
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.names import unused
from dejarun.config.specs.canary import SAFE_METHODS
from dejarun.errors import TraceError
from dejarun.net.mcp_address import whereabouts
from dejarun.redaction.names import is_credential_name
from dejarun.redaction.redactor import Redactor, holds_stand_in
from dejarun.redaction.stand_ins import IN_TEXT
from dejarun.trace import storage
from dejarun.trace.events import Call, Trace

MOST_TRACES = 1000

_CHOOSES_THE_ANSWER = re.compile(r"accept|accept-language|.*version")


@dataclass
class ObservedRead:
    """An endpoint or tool that traces read, and the canary that watches it."""

    what: str  # an endpoint, or a tool that made no HTTP request
    group: str
    calls: int = 0
    watched_by: str | None = None
    entry: dict[str, Any] | None = None  # a case for it, if one can be written safely


@dataclass
class Coverage:
    """The reads in recent traces."""

    traces: int
    reads: list[ObservedRead]  # the unwatched first, then the most used
    unreadable: list[str]


def survey(deployment: Deployment, since: datetime) -> Coverage:
    folder = storage.open(deployment.settings.traces.dir)
    listed = folder.list(since=since, limit=MOST_TRACES)
    cases = [case for job in deployment.canary_jobs for case in cases_of(job)]
    found = Coverage(0, [], list(folder.unreadable))
    reads: dict[str, ObservedRead] = {}
    for summary in listed:
        try:
            trace = storage.read(summary.location)
        except TraceError as error:
            found.unreadable.append(str(error))
            continue
        found.traces += 1
        _tally(trace, reads, cases, deployment)
    found.reads = sorted(reads.values(), key=lambda x: (bool(x.watched_by), -x.calls, x.what))
    return found


def _tally(
    trace: Trace, reads: dict[str, ObservedRead], cases: list[ProbeCase], deployment: Deployment
) -> None:
    by_number = {call.n: call for call in trace.calls}
    parents = {call.parent for call in trace.calls}
    tool_cases = [case for case in cases if case.spec.tool]
    for call in trace.calls:
        if address := recorded_server(call):
            watchers = [case for case in cases if watches_server(case, call)]
            what = f"MCP server {address}"
            read = reads.setdefault(what, ObservedRead(what, "mcp", 0, _first_name(watchers)))
            read.calls, read.entry = read.calls + 1, read.entry or _mcp_entry(call, address)
        endpoint = recorded_endpoint(call)
        is_leaf_tool = call.kind == "tool" and call.n not in parents
        if call.effect != "read" or call.source != "live" or not (endpoint or is_leaf_tool):
            continue
        what = str(endpoint or f"tool {call.name}")
        if what not in reads:
            group = slug(re.sub(r":\d+$", "", endpoint.host)) if endpoint else "tools"
            watchers = [case for case in cases if endpoint and watches(case, endpoint)]
            reads[what] = ObservedRead(what, group, watched_by=_first_name(watchers))
        read = reads[what]
        read.calls += 1
        read.watched_by = read.watched_by or _first_name(
            case
            for case in tool_cases
            if any(is_call_of(case.spec.tool or "", x) for x in _lineage(call, by_number))
        )
        if read.entry is None and call.error is None:
            # Redacted again, in case the recorder's rules were looser than the deployment's.
            redactor = DeploymentRedactor(deployment)
            read.entry = (
                _url_entry(call, endpoint, read.group, redactor)
                if endpoint
                else _tool_entry(call, redactor)
            )


def _first_name(cases: Iterable[ProbeCase]) -> str | None:
    return next((f"{case.job.name}/{case.name}" for case in cases), None)


def _lineage(call: Call, by_number: dict[int, Call]) -> Iterator[Call]:
    yield call
    while call.parent < call.n and call.parent in by_number:
        call = by_number[call.parent]
        yield call


def _url_entry(
    call: Call, endpoint: Endpoint, group: str, redactor: Redactor
) -> dict[str, Any] | None:
    status = call.result.get("status") if isinstance(call.result, dict) else None
    if endpoint.method not in SAFE_METHODS or not isinstance(status, int) or status >= 400:
        return None
    prefix = "API" if group[0].isdigit() else _variable(group)
    sent = (call.request or {}).get("headers") or {}
    headers = {}
    for name, value in redactor.headers((name, str(text)) for name, text in sent.items()).items():
        if holds_stand_in(value) or is_credential_name(name):
            scheme = re.match(r"(?i:bearer|basic|token) ", value)
            word = "TOKEN" if name == "authorization" else _variable(name.removeprefix("x-"))
            headers[name.title()] = f"{scheme[0] if scheme else ''}${{{prefix}_{word}}}"
        elif _CHOOSES_THE_ANSWER.fullmatch(name) and value != "*/*" and "stainless" not in name:
            headers[name.title()] = _literal(value)
    entry: dict[str, Any] = {
        "name": slug(endpoint.path.replace("{id}", "")) if endpoint.path != "/" else "home",
        "url": _with_variables(_literal(redactor.text(call.args["url"])), prefix),
    }
    if endpoint.method != "GET":
        entry["method"] = endpoint.method
    return entry | {"headers": headers} if headers else entry


def _with_variables(url: str, prefix: str) -> str:
    def variable(found: re.Match[str]) -> str:
        parameter = re.search(r"[?&]([\w.-]+)=$", url[: found.start()])
        kind = found.lastgroup or ""
        return f"${{{prefix}_{_variable(parameter[1] if parameter else kind + found[kind])}}}"

    return IN_TEXT.sub(variable, url)


def _tool_entry(call: Call, redactor: Redactor) -> dict[str, Any] | None:
    args = redactor.value(call.args)
    importable = re.fullmatch(r"(?!__main__)[\w.]+:\w+", call.target or "")
    if not importable or holds_stand_in(args) or "$" in json.dumps(args):
        return None
    return {"name": slug(call.name), "tool": call.target, "args": args}


def _mcp_entry(call: Call, address: str) -> dict[str, Any] | None:
    server = {
        key: value for key, value in (call.request or {}).items() if key in ("url", "command")
    }
    if not server or holds_stand_in(server) or "$" in json.dumps(server):
        return None
    if whereabouts(server.get("url") or server.get("command") or "") != server:
        return None  # a recorder never writes such a call
    return {"name": slug(address), "mcp": server}


def _literal(text: str) -> str:
    """Escape `${`, since a trace must never choose which variables are sent."""
    return text.replace("${", "$%7B")


def _variable(text: str) -> str:
    return slug(text).replace("-", "_").upper()


def write_suggestions(
    deployment: Deployment, reads: list[ObservedRead], job_name: str | None, limit: int
) -> list[tuple[Path, dict[str, Any]]]:
    """Write cases for the unwatched reads.

    They go to new jobs by default, since an unset variable stops its whole job.
    """
    chosen = [read for read in reads if not read.watched_by and read.entry][:limit]
    written: list[tuple[Path, dict[str, Any]]] = []
    for read in chosen:
        assert read.entry
        file = job_file(deployment, job_name or f"suggested-{read.group}")
        taken = case_names(deployment, file)
        taken += [entry["name"] for other, entry in written if other == file]
        entry = read.entry | {"name": unused(read.entry["name"], taken, "{}-{}")}
        write_case(file, entry)
        written.append((file, entry))
    return written
