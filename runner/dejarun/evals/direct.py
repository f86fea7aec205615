"""Direct evals, which send a trace's own request to the model again and run no agent."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejarun.boundary.modes.trial import EarlyEnd, RecordedAnswers, Why
from dejarun.boundary.tape.bindings import Bindings
from dejarun.boundary.tape.index import Tape
from dejarun.common.codes import Code
from dejarun.common.results import Finding
from dejarun.config.specs.suites import EvalSuite
from dejarun.evals.protocol import SentTrial, TrialTask
from dejarun.evals.seeding import is_unusable
from dejarun.expect import ObservedCall, observe
from dejarun.expect.matching import stub_for
from dejarun.providers import Reply, ToolCall, problem_in, read_reply, rebuild
from dejarun.providers.client import CHAT, MESSAGES, RESPONSES, ModelClient, NoAnswer
from dejarun.providers.formats import anthropic, openai_chat, openai_responses
from dejarun.providers.isolation import Isolation, Refusal
from dejarun.providers.requests import (
    SYSTEM_ROLES,
    format_at,
    model_in_path,
    offered_tools,
    without_signed_thinking,
)
from dejarun.providers.wire import (
    Object,
    as_text,
    events,
    first_choice,
    less,
    nested,
    obj,
    objects,
    string,
)
from dejarun.redaction.redactor import holds_stand_in
from dejarun.trace.codec import values
from dejarun.trace.events import FORMAT, Call, Effect, End, Trace, Usage, new_id, response_text
from dejarun.trace.plain import plain
from dejarun.trace.sinks import MemorySink
from dejarun.trace.turns import reply_to
from dejarun.trace.upgrade import with_model_calls
from dejarun.trace.writer import TraceWriter

_NO_SUCH_ENDPOINT = (404, 405, 501)
_BAD_REQUEST = (400, 413, 422)


class ModelRequest(Struct, frozen=True):
    """A request in one of the three formats that a provider may be sent."""

    endpoint: str
    body: Object
    headers: dict[str, str] = {}

    def with_prompt(self, text: str) -> "ModelRequest":
        """The same request with this as all of its system text."""
        body, field = self.body, "input" if self.endpoint == RESPONSES else "messages"
        roles = [obj(turn).get("role") for turn in objects(body.get(field))]
        if roles:
            body = body | {field: [t for t in body[field] if t.get("role") not in SYSTEM_ROLES]}
        if self.endpoint == CHAT:
            role = next((role for role in roles if role in SYSTEM_ROLES), "system")
            body = body | {field: [{"role": role, "content": text}, *body[field]]}
        else:
            body = body | {"instructions" if self.endpoint == RESPONSES else "system": text}
        return ModelRequest(self.endpoint, body, self.headers)

    def followed_by(self, response: str, pairs: list[tuple[ToolCall, str]]) -> "ModelRequest":
        """The next request: this one, the model's whole answer, and its calls' results."""
        answer = events(response)[0]
        if self.endpoint == RESPONSES:
            outputs = [
                {"type": "function_call_output", "call_id": call.id, "output": text}
                for call, text in pairs
            ]
            given = openai_responses.turns_of(self.body)
            turns = {"input": [*given, *objects(answer.get("output")), *outputs]}
        elif self.endpoint == MESSAGES:
            blocks = [{"type": "tool_result", "tool_use_id": c.id, "content": t} for c, t in pairs]
            said = {"role": "assistant", "content": answer.get("content")}
            turns = {
                "messages": [*self.body["messages"], said, {"role": "user", "content": blocks}]
            }
        else:
            said = obj(first_choice(answer.get("choices")).get("message"))
            told = [
                {"role": "tool", "tool_call_id": call.id, "content": text}
                if said.get("tool_calls")
                else {"role": "function", "name": call.name, "content": text}
                for call, text in pairs
            ]
            turns = {"messages": [*self.body["messages"], said, *told]}
        return ModelRequest(self.endpoint, self.body | turns, self.headers)


def recorded_requests(trace: Trace) -> dict[int, Call]:
    """The last attempt at each turn's request, where the trace holds its body."""
    asked = (call for call in trace.calls if call.effect == "model" and call.kind == "http")
    return {call.turn: call for call in asked if obj(obj(call.args).get("body"))}


def deciding_turn(trace: Trace) -> int:
    """The turn to test: that of the marked call, first write or first call, else the last."""
    marked = {mark.call for mark in trace.marks}
    if turns := [max(call.turn, 1) for call in trace.calls if call.n in marked]:
        return min(turns)
    writes, asked = trace.writes(), [c for c in observe(trace).calls if c.asked is not None]
    if first := min(asked, key=lambda call: call.number not in writes, default=None):
        return first.turn
    return max(recorded_requests(trace), default=1)


def tools_without_schema(trace: Trace, turn: int) -> list[str]:
    """The tools called from this turn on whose schemas are missing from an import."""
    lost = set[str]()
    for call in recorded_requests(trace).values() if lacks(trace) else ():
        offered = [tool.get("name") for tool, _ in offered_tools(call.args["body"])]
        asked = reply_to(call, trace).tool_calls if call.turn >= turn else ()
        lost.update(each.name for each in asked if not (each.hosted or each.name in offered))
    return sorted(lost)


def lacks(trace: Trace) -> list[str]:
    """What the export left out of an imported run."""
    return trace.header.imported.missing if trace.header.imported else []


def was_refused(trace: Trace, turn: int) -> bool:
    """Whether the recorded run got no answer to this turn's request."""
    call = recorded_requests(trace)[turn]
    return bool(call.error) or obj(call.result).get("status", 200) >= 400


def first_request(trace: Trace, turn: int, suite: EvalSuite) -> ModelRequest:
    """The turn's request, made harmless and fit for the suite's provider. Raises Refusal."""
    assert suite.provider is not None
    recorded, api, model = recorded_requests(trace), suite.provider.api, suite.provider.model
    if is_unusable(trace):
        why = f"the export lacks {'; '.join(lacks(trace))}"
        raise Refusal("trace_incomplete", why, "Export runs with their content.")
    if turn not in recorded:
        why = f"the trace holds no HTTP request to a model in turn {turn}"
        remedy = 'Choose another "from_turn", or use an eval that names its agent.'
        raise Refusal("no_live_turn", why, remedy)
    isolation, path = Isolation(suite.allow_hosted_tools), recorded[turn].args["url"]
    for earlier in (call for call in recorded.values() if call.turn < turn):
        asked = plain(earlier.args["body"])
        # Skip a turn that the provider never stored, since none of it can have expired.
        if asked.get("store") is not False or "previous_response_id" in recorded[turn].args["body"]:
            isolation.saw(earlier.args["url"], asked, response_text(earlier), sent=None)
    # Nobody would fetch the answer to a background request.
    body = isolation.isolated(path, less(plain(recorded[turn].args["body"]), "background"))
    body = without_signed_thinking(body, lambda *signed: holds_stand_in(signed))
    served = usage.model if (usage := recorded[turn].usage) else None
    model = model or string(body.get("model")) or model_in_path(path) or served
    if not (model or "prompt" in body):
        why = "the trace does not name the model that was asked"
        raise Refusal("request_not_rewritable", why, 'Give "model" under "provider".')
    body, found = body | {"model": model} if model else body, format_at(path)
    if api == "anthropic" and found is anthropic.FORMAT:
        betas = obj(obj(recorded[turn].request).get("headers")).get("anthropic-beta")
        headers = {"anthropic-beta": betas} if isinstance(betas, str) else {}
        return ModelRequest(MESSAGES, less(body, "anthropic_version", "anthropic_beta"), headers)
    if api == "openai" and found is openai_chat.FORMAT and "messages" in body:
        return ModelRequest(CHAT, body)
    if api == "openai" and found is openai_responses.FORMAT:
        return ModelRequest(RESPONSES, body)
    try:
        if api == "anthropic":
            return ModelRequest(MESSAGES, rebuild.as_anthropic_messages(path, body))
        return ModelRequest(CHAT, rebuild.as_openai_chat(path, body))
    except rebuild.Untranslatable as error:
        why = f'it cannot be rebuilt for the API "{api}", which has no place for {error}'
        remedy = "Use the provider that the run used, or an eval that names its agent."
        raise Refusal("request_not_rewritable", why, remedy) from None


def can_send(trace: Trace, suite: EvalSuite) -> bool:
    """Whether the suite's provider can be sent the request of the deciding turn."""
    try:
        first_request(trace := with_model_calls(trace), deciding_turn(trace), suite)
    except Refusal:
        return False
    return trace.problem is None


class DirectTrial:
    """Sends one case's request, for as many turns as it has, and writes the trial's trace."""

    def __init__(
        self, task: TrialTask, origin: Trace, client: ModelClient, clock: Callable[[], datetime]
    ) -> None:
        self._plan, self._origin, self._client = task.plan, origin, client
        bindings = Bindings(origin, task.redact)
        self._redactor, self._sink = bindings.redactor, MemorySink()
        self._writer = TraceWriter(self._sink, self._redactor)
        self._turn, self._count = task.plan.from_turn, 0
        told = _told(origin) if task.plan.turns != 1 else []
        self._writing = {call.name for call in told if call.effect == "write"}
        self._told = [call for call in told if call.turn >= self._turn]
        self._answers = RecordedAnswers(Tape(replace(origin, calls=self._told), bindings, tuple))
        self._begin(clock())

    def send(self, request: ModelRequest) -> SentTrial:
        began = time.monotonic()
        if self._plan.turns != 1:  # an answer is sent back whole, with its thinking
            request = replace(request, body=less(request.body, "stream", "stream_options"))
        halt = self._converse(request)
        ms = round((time.monotonic() - began) * 1000, 1)
        self._writer.write(End("cancelled" if halt else "ok", self._count, ms=ms), last=True)
        self._writer.look_back(last=True)
        return SentTrial(self._sink.read().decode(), halt)

    def _converse(self, request: ModelRequest) -> EarlyEnd | None:
        while True:
            try:
                request, status, response, reply = self._ask(request)
            except NoAnswer as error:
                message = f"the model gave no answer ({error})"
                return self._halt("provider", "provider_error", message)
            if problem := problem_in(status, response, read_to_end=True):
                # A bad request, such as one too long, is no outage if the recorded run had it too.
                is_bad = problem.kind == "request" and status in _BAD_REQUEST
                if is_bad and self._plan.watch_only and was_refused(self._origin, self._turn):
                    message = f"as in the recorded run, {problem.describe()}"
                    return self._halt("unfit", "provider_error", message)
                return None  # the verdict reads it from the trace
            if not (asked := [call for call in reply.tool_calls if not call.hosted]):
                return None
            if self._turn == self._plan.last_turn:
                return self._halt("turns", "turns_done", "the case's live turns are done")
            results = []
            for call in asked:
                if isinstance(result := self._answer(call), EarlyEnd):
                    return result
                results.append((call, result))
            request, self._turn = request.followed_by(response, results), self._turn + 1

    def _ask(self, request: ModelRequest) -> tuple[ModelRequest, int, str, Reply]:
        began = time.monotonic()
        status, response = self._client.post(request.endpoint, request.body, request.headers)
        if status in _NO_SUCH_ENDPOINT and request.endpoint == RESPONSES:
            with suppress(rebuild.Untranslatable):  # many servers offer OpenAI's chat alone
                chat = rebuild.as_openai_chat(RESPONSES, request.body)
                return self._ask(ModelRequest(CHAT, chat))
        reply, path = read_reply(response), self._client.path_of(request.endpoint)
        args = values.encode({"method": "POST", "url": path, "body": request.body})
        call = Call(0, "http", f"POST {path}", "model", args, turn=self._turn)
        call.result = {"status": status, "headers": {}, "body": response}
        call.ms = round((time.monotonic() - began) * 1000, 1)
        call.usage = Usage(reply.model, reply.fingerprint, reply.input_tokens, reply.output_tokens)
        self._write(call)
        return request, status, response, reply

    def _answer(self, ask: ToolCall) -> str | EarlyEnd:
        """Answer a call with a stub, or else with the result recorded after the same writes."""
        name, args = self._redactor.text(ask.name), self._redactor.value(ask.arguments)
        seen, is_write = ObservedCall(name, args, source="stub"), name in self._writing
        equal = [call for call in self._told if (call.name, call.args) == (name, args)]
        recorded = self._answers.write(equal) if is_write else self._answers.read(equal)
        stub = stub_for(self._plan.stubs, seen)
        if not (stub or recorded):
            return replace(self._unanswered(seen.describe(), is_write=is_write), tool=name)
        result = stub["result"] if stub else recorded and recorded.result
        call = Call(0, "tool", name, "write" if is_write else "read", values.encode(args))
        call.result, call.turn = values.encode(result), self._turn
        call.source = "stub" if stub else "recorded"
        self._write(call)
        return as_text(result)

    def _unanswered(self, call: str, *, is_write: bool) -> EarlyEnd:
        remedy = 'Answer it with "stubs", or judge sooner with "turns".'
        if is_write:
            message = f"the trial ended at {call}, a write with no recorded result"
            return self._halt("write", "write_unanswered", message, remedy)
        return self._halt("miss", "left_recording", f"{call} is not in the trace", remedy)

    def _halt(self, why: Why, code: Code, message: str, remedy: str | None = None) -> EarlyEnd:
        finding = Finding(code, "notice", message, remedy=remedy)
        return EarlyEnd(why, finding, self._count, self._turn)

    def _begin(self, now: datetime) -> None:
        """Start the trial's trace with a copy of the original, up to the first live turn."""
        origin, writer = self._origin, self._writer
        header = replace(origin.header, format=FORMAT, id=new_id(), started=now, imported=None)
        header.origin, header.redaction = origin.header.id, self._redactor.rules.describe()
        header.release = header.prompt_hash = header.model = header.model_version = None
        writer.write(header)
        if origin.input:
            writer.write(replace(origin.input, arguments=writer.input(origin.input.arguments)))
        for call in origin.calls:
            if call.turn < self._turn and not call.parent:
                self._write(replace(call, source="recorded", until=0))

    def _write(self, call: Call) -> None:
        writer, args, result = self._writer, call.args, call.result
        self._count = call.n = self._count + 1
        if call.kind == "http" and call.effect == "model":
            call.args = writer.model_request(msgspec.json.encode(args), "body")
        else:
            call.args = writer.tree(args)
        if call.source == "live":
            call.result = writer.response(result["status"], [], result["body"])
        else:
            call.result = writer.tree(result)
        writer.write(call)


def _told(trace: Trace) -> list[Call]:
    """The calls that the recorded model asked for, each with the result that it was told.

    An export does not say which tools write. Its calls all count as reads here, so equal calls
    get their results in the recorded order.
    """
    requests, told = recorded_requests(trace), list[Call]()
    writes = set() if trace.header.imported else trace.writes()
    asked = (call for call in observe(trace).calls if call.asked is not None)
    for turn, group in groupby(asked, lambda call: call.turn):
        calls = list(group)
        results = _results_in(requests.get(turn + 1))[-len(calls) :]
        for call in calls:
            name, result, n = call.shown_as or call.tool, call.result, len(told) + 1
            if found := next((each for each in results if each[:2] == (name, call.asked)), None):
                results.remove(found)
                result = found[2]
            if result is not None:
                effect: Effect = "write" if call.number in writes else "read"
                # Each has its own lane, since the calls of one answer have no order.
                told.append(Call(n, "tool", name, effect, call.asked, result, turn=turn, lane=n))
    return told


def _results_in(request: Call | None) -> list[tuple[str, Any, str]]:
    """Each call's name, arguments and result, as this request told them to the model."""
    if request is None:
        return []
    chat = rebuild.Chat(is_request=True)
    chat.add_request(plain(request.args["body"]))
    texts = {
        each["tool_call_id"]: each["content"] for each in chat.messages if "tool_call_id" in each
    }
    return [
        (call["function"]["name"], nested(call["function"]["arguments"]), texts[call["id"]])
        for message in chat.messages
        for call in message.get("tool_calls", ())
        if call["id"] in texts
    ]
