"""What a direct trial sends: which recorded request, in which format, and how it goes on."""

from msgspec import Struct

from dejarun.config.specs.evals import EvalSuite
from dejarun.evals.cases.seeding import is_unusable
from dejarun.expect import observe
from dejarun.providers import Reply, rebuild, split_request
from dejarun.providers.client import CHAT, MESSAGES, RESPONSES
from dejarun.providers.endpoints import format_at, model_in_path
from dejarun.providers.formats import anthropic, openai_chat, openai_responses
from dejarun.providers.isolation import Isolation, Refusal
from dejarun.providers.requests import SYSTEM_ROLES, without_signed_thinking
from dejarun.providers.wire import Object, events, first_choice, less, obj, objects, string
from dejarun.redaction.redactor import holds_stand_in
from dejarun.trace.events import Call, Trace, response_text
from dejarun.trace.plain import plain
from dejarun.trace.turns import reply_to
from dejarun.trace.upgrade import with_model_calls


class ModelRequest(Struct, frozen=True):
    """A request in one of the three formats that a provider may be sent."""

    endpoint: str
    body: Object
    headers: dict[str, str] = {}

    def rebuilt_as_chat(self) -> "ModelRequest":
        """This request in OpenAI's chat format. Raises Untranslatable."""
        conversation = rebuild.conversation_in(self.endpoint, self.body)
        return ModelRequest(CHAT, rebuild.as_openai_chat(conversation))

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

    def followed_by(self, response: str, reply: Reply, results: list[str]) -> "ModelRequest":
        """The next request: this one, the model's whole answer, and its calls' results."""
        answer, asked = events(response)[0], [call for call in reply.tool_calls if not call.hosted]
        pairs = list(zip(asked, results, strict=True))
        if self.endpoint == RESPONSES:
            outputs = [
                {"type": "function_call_output", "call_id": call.id, "output": text}
                for call, text in pairs
            ]
            given = self.body.get("input", [])
            given = given if isinstance(given, list) else [{"role": "user", "content": given}]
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
    """The marked call's turn, else the first write's, the first to ask for a tool, or the last."""
    marked = {mark.call for mark in trace.marks}
    if turns := [max(call.turn, 1) for call in trace.calls if call.n in marked]:
        return min(turns)
    writes, asked = trace.writes(), [c for c in observe(trace).calls if c.asked is not None]
    if first := min(asked, key=lambda call: call.number not in writes, default=None):
        return first.turn
    return max(recorded_requests(trace), default=1)


def tools_without_schema(trace: Trace, turn: int) -> list[str]:
    """The tools that the model called from this turn on, and that an export lost."""
    lost = set[str]()
    for call in recorded_requests(trace).values() if lacks(trace) else ():
        tools = split_request(call.args["url"], call.args["body"]).tools
        offered = {(obj(tool.get("function")) or tool).get("name") for tool in tools}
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
        # What was never stored has not expired since, so the request still works as it was.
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
        conversation = rebuild.conversation_in(path, body)
        if api == "anthropic":
            return ModelRequest(MESSAGES, rebuild.as_anthropic_messages(conversation))
        return ModelRequest(CHAT, rebuild.as_openai_chat(conversation))
    except rebuild.Untranslatable as error:
        why = f'it cannot be rebuilt for the API "{api}", as it holds {error}'
        remedy = "Use the provider that the run used, or an eval that names its agent."
        raise Refusal("request_not_rewritable", why, remedy) from None


def can_send(trace: Trace, suite: EvalSuite) -> bool:
    """Whether the suite's provider can be sent the request of the deciding turn."""
    try:
        first_request(trace := with_model_calls(trace), deciding_turn(trace), suite)
    except Refusal:
        return False
    return trace.problem is None
