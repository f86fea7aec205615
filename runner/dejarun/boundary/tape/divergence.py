"""Say how a replay left its trace: the cause, the nearest recorded call, and what differs."""

import json
import os
import re
from typing import Any

import msgspec

from dejarun import providers
from dejarun.boundary.core.call import OpenCall
from dejarun.boundary.core.declarations import Agent
from dejarun.boundary.tape.index import Tape
from dejarun.common.codes import Code
from dejarun.common.diff import Change, brief, changes, describe_changes
from dejarun.common.paths import JsonPath, format_path
from dejarun.common.results import Finding
from dejarun.providers.requests import earlier_turns
from dejarun.redaction import stand_ins
from dejarun.trace.events import Call
from dejarun.trace.upgrade import is_same_hash

DECLARE_MEMORY = (
    "If the conversation comes from a store, declare that with dejarun.memory and record again. "
    "If you edited example messages, run: dejarun refresh"
)
_VOLATILE = re.compile(
    r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.+Z-]*)?|\b\d\d:\d\d:\d\d[\d.]*|\b1\d{9}(?:\d{3}|\.\d+)?\b"
    r"|(?i:[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})"
)
_CANDIDATES = 200


class Explainer:
    """The writer of one replay's findings."""

    def __init__(self, tape: Tape, label: str | None = None, any_prompt: bool = False) -> None:
        self._label = label or os.path.basename(tape.trace.source).removesuffix(".jsonl")
        self._tape, self.any_prompt = tape, any_prompt
        self.agent: Agent | None = None

    def finding(
        self,
        code: Code,
        where: str,
        what: str,
        differences: list[Change] | None = None,
        *,
        cause: str | None = None,
        nearest: str | None = None,
        remedy: str | None = None,
    ) -> Finding:
        cause = cause or self.declared_cause()
        shown = "code; prompt, model and tool schemas are unchanged" if cause == "code" else cause
        lines = [nearest] if nearest else []
        lines += [f"  {line}" for line in describe_changes(differences or []).splitlines()]
        bindings, used = self._tape.bindings, self._tape.used
        answered = (call for call in bindings.trace.calls if call.n in used)
        may_be_redaction = cause == "code" and code != "write_blocked"
        advice = bindings.advice(answered) if may_be_redaction else None
        return Finding(
            code,
            "breaking",
            f"{self._label} diverged {where} (cause: {shown}): {what}",
            path=format_path(differences[0].path) if differences else None,
            cause=cause,
            detail="\n".join(lines) or None,
            remedy=" ".join(filter(None, [remedy or _hint(differences or []), advice])) or None,
        )

    def declared_changes(self) -> list[str]:
        """List which of the agent's declared "prompt" and "model" differ from the trace's."""
        agent, header = self.agent, self._tape.trace.header
        if agent is None or agent.name != header.agent:
            return []
        same = {
            "prompt": is_same_hash(header.prompt_hash, agent.prompt_hash),
            "model": (agent.model, agent.model_version) == (header.model, header.model_version),
        }
        return [cause for cause in same if not same[cause]]

    def declared_cause(self) -> str:
        causes = self.declared_changes()
        return next((each for each in causes if each != "prompt" or not self.any_prompt), "code")

    def name(self, request: OpenCall) -> str:
        return self._tape.bindings.redactor.text(request.name)

    def redacted_args(self, request: OpenCall) -> Any:
        return msgspec.json.decode(self._tape.bindings.redactor.json(request.args))

    def miss(self, call: OpenCall, parent: int) -> Finding:
        """The finding for a call that the trace does not hold."""
        tape, loose = self._tape, self.any_prompt
        name, where = self.name(call), f"at call {call.n}"
        if call.problem:
            what = f"the arguments of {name} cannot be recorded: {call.problem}"
            remedy = None if call.kind in ("http", "mcp") else "Name them in ignore=."
            return self.finding("unrecorded_call", where, what, remedy=remedy)
        args = self.redacted_args(call)
        namesakes = tape.namesakes(call, parent)
        if not namesakes:
            what = f"{name} was called, and the trace holds no such call"
            expected = next(iter(tape.unused(parent)), None)
            nearest = f"next recorded: {describe_call(expected)}" if expected else None
            if expected and call.instance and (rival := call.instance.rival_for(expected.instance)):
                nearest = f"{nearest}, on another instance ({rival})"
            elif expected and call.tool and expected.name == call.name:
                nearest = f"{nearest}, which is {expected.target} and not {call.tool.target}"
            shown = "" if call.effect == "model" else f" with {brief(args)}"
            return self.finding("unrecorded_call", where, what + shown, nearest=nearest)
        unused = [recorded for recorded in namesakes if recorded.n not in tape.used]
        # Model requests come in sequence, so compare only with the next unused one.
        candidates = unused[:1] if call.effect == "model" else unused[:_CANDIDATES]
        live = tape.comparable(call, args, any_prompt=loose)
        compared = (
            (known, [*changes(tape.comparable(known, known.args, any_prompt=loose), live)])
            for known in candidates or namesakes[-1:]
        )
        recorded, differences = min(compared, key=lambda pair: len(pair[1]))
        return self.finding(
            "unrecorded_call",
            where,
            f"{name} was called with arguments that the trace does not hold",
            differences,
            cause=self._request_cause(recorded, args) if unused else None,
            nearest=f"nearest recorded: call {recorded.n}, {recorded.name}",
            remedy=DECLARE_MEMORY if _has_other_history(recorded, args) else None,
        )

    def _request_cause(self, recorded: Call, args: Any) -> str | None:
        if recorded.effect != "model":
            return None
        before, after = (_parts(recorded, tree) for tree in (recorded.args, args))
        if before.model != after.model:
            return "model"
        if _masked(before.system) != _masked(after.system) and not self.any_prompt:
            return "prompt"
        if before.tools != after.tools:
            return "tool_schema"
        return (
            "prompt" if before.descriptions != after.descriptions and not self.any_prompt else None
        )

    def prompt_notice(self, call: OpenCall, recorded: Call) -> Finding:
        before, after = (
            {"system": parts.system, "descriptions": parts.descriptions}
            for args in (recorded.args, self.redacted_args(call))
            for parts in [_parts(recorded, args)]
        )
        return prompt_notice(describe_changes(list(changes(before, after))) or None)


def prompt_notice(detail: str | None = None) -> Finding:
    message = "the prompt changed; the recorded answers were served, and say nothing of the new one"
    return Finding("prompt_changed", "notice", message, cause="prompt", detail=detail)


def describe_call(recorded: Call) -> str:
    shown = "" if recorded.effect == "model" or not recorded.args else f" {brief(recorded.args)}"
    return f"call {recorded.n}, {recorded.name}{shown}"


def _parts(recorded: Call, args: Any) -> providers.RequestParts:
    if recorded.kind == "http":
        return providers.split_request(args["url"], args.get("body"))
    return providers.split_request("", args)


def _has_other_history(recorded: Call, args: Any) -> bool:
    """Whether the first model request has more or fewer earlier turns than the recorded one."""
    if recorded.effect != "model" or recorded.turn != 1:
        return False
    before, now = (len(earlier_turns(_parts(recorded, it).rest)) for it in (recorded.args, args))
    return before != now


def _masked(value: Any, pattern: re.Pattern[str] = stand_ins.IN_TEXT) -> str:
    return pattern.sub("", brief(value, 2**30))


def _only(pattern: re.Pattern[str], differences: list[Change]) -> bool:
    return bool(differences) and all(
        _masked(change.before, pattern) == _masked(change.after, pattern) for change in differences
    )


def outcome_hint(differences: list[Change]) -> str | None:
    """A remedy that names the `ignore_result` which would help, if one would."""
    paths = dict.fromkeys(filter(None, (_as_written(change.path) for change in differences)))
    in_parts = all(c.path[0] == "result" and _as_written(c.path) for c in differences)
    option = f"@dejarun.agent(ignore_result={json.dumps(list(paths)[:8])})"
    if _only(_VOLATILE, differences):
        hint = "Only a timestamp or UUID differs. Take it from dejarun.now() or dejarun.uuid4()"
        return f"{hint}, or leave it out with {option}." if in_parts else f"{hint}."
    if in_parts and not _only(stand_ins.IN_TEXT, differences):
        return f"If that differs from run to run, leave it out with {option}."
    return None


def _as_written(path: JsonPath) -> str:
    """A path within the result as a user writes it, without the steps that encoding adds."""
    steps = [step for step in path[1:] if not (isinstance(step, str) and step.startswith("$"))]
    # Encoding's "fields" step stays: it may be a real key, and the path works with it anyway.
    wild = tuple(... if isinstance(step, int) and len(steps) > 1 else step for step in steps)
    return format_path(wild).removeprefix("$").removeprefix(".")


def _hint(differences: list[Change]) -> str | None:
    if _only(_VOLATILE, differences):
        return (
            "Only a timestamp or UUID differs. Take it from dejarun.now() or dejarun.uuid4(), "
            "or name its path in ignore= or ignore_request=."
        )
    if _only(stand_ins.IN_TEXT, differences):
        return (
            "Only redacted values differ: the agent used another address or secret than it was "
            "given. If it is a constant of yours, add it to the allow-list and record again."
        )
    return None
