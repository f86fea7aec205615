"""Expected values come from the providers' own SDKs, and for Gemini from reading the cassettes."""

import copy
import json

import anthropic
import httpx2
import openai
import pytest

from dejarun import providers
from tests.support import needs_shared
from tests.support.traffic import exchanges

pytestmark = needs_shared

MODEL_CALLS = [each for each in exchanges() if "/conversations" not in each.path]

# model, input tokens, output tokens, start of the text, calls
GEMINI = {
    "google_model_iter_stream-0": (
        "gemini-2.0-flash", 52, 5, "", [("get_capital", {"country": "France"})]
    ),
    "google_model_iter_stream-1": (
        "gemini-2.0-flash", 64, 5, "", [("get_temperature", {"city": "Paris"})]
    ),
    "google_model_iter_stream-2": (
        "gemini-2.0-flash", 79, 12, "The temperature in Paris is 30", []
    ),
    "google_streaming_tool_call_thought_signature-0": (
        "gemini-3-pro-preview", 29, 212, "", [("get_country", {})]
    ),
    "google_streaming_tool_call_thought_signature-1": (
        "gemini-3-pro-preview", 257, 8, "The capital of Mexico is Mexico City", []
    ),
    "google_tool_output-0": ("gemini-2.0-flash", 33, 5, "", [("get_user_country", {})]),
    "google_tool_output-1": (
        "gemini-2.0-flash", 47, 8, "",
        [("final_result", {"city": "Mexico City", "country": "Mexico"})],
    ),
    "tool_choice_matrix_auto_google-0": (
        "gemini-2.5-flash", 49, 63, "", [("get_weather", {"city": "Paris"})]
    ),
    "tool_choice_matrix_auto_google-1": (
        "gemini-2.5-flash", 88, 15, "The weather in Paris is sunny", []
    ),
}  # fmt: skip


def each_of(chosen):
    return pytest.mark.parametrize("exchange", chosen, ids=[each.name for each in chosen])


def answered(*families):
    return each_of([e for e in MODEL_CALLS if e.status == 200 and e.cassette.startswith(families)])


def sdk(client_class, exchange):
    headers = {"content-type": exchange.content_type}
    transport = httpx2.MockTransport(
        lambda request: httpx2.Response(200, headers=headers, text=exchange.body)
    )
    http = httpx2.Client(transport=transport)
    return client_class(api_key="test", base_url="http://127.0.0.1", http_client=http)


def read(exchange):
    reply = providers.read_reply(exchange.body)
    assert reply.error is None
    assert providers.problem_in(200, exchange.body) is None
    calls = [(call.id, call.name, call.arguments) for call in reply.tool_calls]
    return reply.model, reply.input_tokens, reply.output_tokens, reply.text, calls


def test_only_conversation_housekeeping_is_not_a_model_call():
    effects = [providers.endpoint_effect(e.method, e.path, e.request) for e in exchanges()]
    assert effects == ["model" if e in MODEL_CALLS else None for e in exchanges()]
    assert (len(effects), effects.count("model")) == (58, 56)


@answered("openai-chat", "compat")
def test_chat_is_read_as_the_sdk_reads_it(exchange):
    completions = sdk(openai.OpenAI, exchange).chat.completions
    if exchange.streamed:
        with completions.stream(model="m", messages=[]) as stream:
            answer = stream.get_final_completion()
    else:
        answer = completions.create(model="m", messages=[])
    message, usage = answer.choices[0].message, answer.usage
    assert read(exchange) == (
        answer.model,
        usage.prompt_tokens,
        usage.total_tokens - usage.prompt_tokens,
        message.content or "",
        [
            (c.id, c.function.name, json.loads(c.function.arguments))
            for c in message.tool_calls or []
        ],
    )
    assert providers.read_reply(exchange.body).fingerprint == answer.system_fingerprint


@answered("openai-responses")
def test_responses_are_read_as_the_sdk_reads_them(exchange):
    answer = sdk(openai.OpenAI, exchange).responses.create(
        model="m", input="", stream=exchange.streamed
    )
    if exchange.streamed:
        answer = list(answer)[-1].response
    calls = [item for item in answer.output if item.type == "function_call"]
    expected = (
        answer.model,
        answer.usage.input_tokens,
        answer.usage.output_tokens,
        answer.output_text,
        [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
    )
    assert read(exchange) == expected
    if exchange.streamed:
        cut = providers.read_reply(exchange.body.partition("event: response.completed")[0])
        assert (cut.text, [(c.id, c.name, c.arguments) for c in cut.tool_calls]) == expected[3:]


@answered("anthropic")
def test_anthropic_is_read_as_the_sdk_reads_it(exchange):
    messages = sdk(anthropic.Anthropic, exchange).beta.messages
    if exchange.streamed:
        with messages.stream(model="m", messages=[], max_tokens=1) as stream:
            answer = stream.get_final_message()
    else:
        answer = messages.create(model="m", messages=[], max_tokens=1)
    assert read(exchange) == (
        answer.model,
        answer.usage.input_tokens,
        answer.usage.output_tokens,
        "".join(block.text for block in answer.content if block.type == "text"),
        [
            (block.id, block.name, block.input)
            for block in answer.content
            if block.type.endswith("tool_use")
        ],
    )


@answered("gemini")
def test_gemini_is_read(exchange):
    model, sent, received, text, calls = read(exchange)
    *counts, start, expected_calls = GEMINI[exchange.name.removeprefix("gemini__")]
    assert [model, sent, received] == counts
    assert text.startswith(start) if start else text == ""
    assert [call[1:] for call in calls] == expected_calls


@each_of([each for each in MODEL_CALLS if each.status != 200])
def test_errors_are_read_and_only_the_rate_limit_is_retried(exchange):
    message = json.loads(exchange.body)["error"]["message"]
    assert providers.read_reply(exchange.body) == providers.Reply(error=message)
    expected = "retry" if "openrouter" in exchange.cassette else "request"
    expected = "output" if "tool_use_failed" in exchange.cassette else expected
    assert providers.problem_in(exchange.status, exchange.body).kind == expected


@each_of(MODEL_CALLS)
def test_a_request_is_taken_apart_without_changing_it(exchange):
    body = copy.deepcopy(exchange.request)
    parts = providers.split_request(exchange.path, body)
    assert parts.model == body.get("model") or f"/models/{parts.model}:" in exchange.path
    assert len(parts.tools) == len(body.get("tools", []))
    assert '"description"' not in json.dumps(parts.tools)
    assert not parts.system or json.dumps(parts.system) in json.dumps(body)
    assert not parts.system or json.dumps(parts.system) not in json.dumps(parts.rest)
    assert providers.without_prompt(body).get("model") == body.get("model")
    assert providers.last_user_text(body) or "conversation" in body
    providers.normalise_request(body)
    assert body == exchange.request
