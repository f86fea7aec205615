import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from dejarun import providers
from dejarun.providers import Reply, ToolCall
from dejarun.providers.isolation import Isolation

HI = [{"role": "user", "content": "hi"}]
CLAUDE = {"anthropic_version": "1", "max_tokens": 9, "messages": HI}
VERTEX = "/v1/projects/p/locations/l/publishers/anthropic/models/claude@1"


def sse(*events):
    return "".join(f"data: {json.dumps(event, ensure_ascii=False)}\n\n" for event in events)


def delta(**fields):
    return {"choices": [{"index": 0, "delta": fields}]}


def call(name=None, arguments="", **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


@pytest.mark.parametrize(
    ("path", "body", "effect"),
    [
        ("/openai/deployments/gpt/chat/completions?api-version=1", {"messages": HI}, "model"),
        ("/v1/completions", {"model": "m", "prompt": "hi"}, "model"),
        ("/v1/responses/", {"model": "m", "previous_response_id": "resp_1"}, "model"),
        ("/v1/responses", {"prompt": {"id": "pmpt_1"}}, "model"),
        ("/api/chat", {"model": "m", "messages": HI}, "model"),
        (f"{VERTEX}:streamRawPredict", CLAUDE, "model"),
        ("/model/anthropic.claude-v1%3A0/invoke-with-response-stream", CLAUDE, "model"),
        ("/model/amazon.nova/converse", {"messages": HI}, "model"),
        ("/v1/embeddings", {"model": "m", "input": "hi"}, "read"),
        ("/model/amazon.titan-embed-text-v2%3A0/invoke", {"inputText": "hi"}, "read"),
        ("/model/my-profile/invoke", {"texts": ["hi"], "input_type": "search_query"}, "read"),
        ("/v2/embed", {"model": "embed-v4.0", "texts": ["hi"]}, "read"),
        ("/v1/embed", {"texts": ["hi"], "input_type": "search_query"}, "read"),
        ("/v1/publishers/google/models/text-embedding-005:predict", {"instances": []}, "read"),
        ("/v1beta/models/g:batchEmbedContents", {"requests": []}, "read"),
        ("/api/embeddings", {"model": "m", "prompt": "hi"}, "read"),
        ("/v1/publishers/google/models/imagen-4:predict", {"instances": []}, None),
        ("/v1/embed", {"url": "https://video.example/1"}, None),
        ("/v1/moderations", {"input": "hi"}, "read"),
        ("/v1/messages/count_tokens", {"model": "m", "messages": HI}, "read"),
        ("/v1/responses/input_tokens", {"model": "m", "input": "hi"}, "read"),
        ("/v1beta/models/g:countTokens", {"contents": []}, "read"),
        ("/v1/messages", {"from": "shop", "text": "Your order has shipped"}, None),
        ("/v1/messages", {"model": "sms", "messages": [{"text": "hi"}], "max_tokens": 1}, None),
        ("/v1/messages", {**CLAUDE, "model": "m", "to": "+15550100"}, None),
        ("/v1/threads/t/messages", HI[0], None),
        ("/v1/messages/batches", {"requests": []}, None),
        ("/api/chat", {"messages": HI}, None),
        ("/surveys/7/responses", {"input": "five stars"}, None),
        ("/cars/responses", {"model": "Civic", "rating": 5}, None),
        ("/tasks/completions", {"prompt": "done?"}, None),
        ("/v1/moderations", {"input": "spam", "action": "ban"}, None),
        ("/v1/chat/completions", None, None),
    ],
)
def test_a_model_endpoint_needs_both_path_and_body(path, body, effect):
    assert providers.endpoint_effect("POST", path, body) == effect
    assert providers.endpoint_effect("PUT", path, body) is None


A, B = ToolCall("1", "a", {"x": 1}), ToolCall("2", "b", {})
TEXT_DELTA = json.dumps({"type": "content_block_delta", "delta": {"text": "hi"}}).encode()


@pytest.mark.parametrize(
    ("body", "reply"),
    [
        (
            sse(
                call("a", '{"x"', index=0, id="1"),
                call("b", index=1, id="2"),
                call(None, ":1}", index=0),
            ),
            Reply(tool_calls=[A, B]),
        ),
        (sse(call("a", '{"x":1}', id="1"), call("b", "{}", id="2")), Reply(tool_calls=[A, B])),
        (sse(call("a", '{"x"', id="1"), call("a", ":1}", id="1")), Reply(tool_calls=[A])),
        (sse(call("a", '{"x"', id="1")), Reply(tool_calls=[ToolCall("1", "a", '{"x"')])),
        (sse(delta(content="a\u2028b"), delta(content="\ud83d")), Reply(text="a\u2028b\ud83d")),
        (": ping\r\r" + sse(delta(content="a")).replace("\n", "\r") + "data: {", Reply(text="a")),
        (sse(delta(content="a"), delta(content="b")).replace("\n\n", "\n"), Reply(text="ab")),
        (sse(delta(content="a"), {"error": {"message": "gone"}}), Reply(text="a", error="gone")),
        ("event: error\ndata: gone\n\n", Reply(error="gone")),
        (sse({"type": "error", "code": "server_error", "message": "gone"}), Reply(error="gone")),
        (
            sse({"type": "response.failed", "response": {"error": {"message": "gone"}}}),
            Reply(error="gone"),
        ),
        (
            '{"model":"l","message":{"content":"a"},"done":false}\n'
            '{"message":{"tool_calls":[{"function":{"name":"b","arguments":{}}}]},'
            '"done":true,"prompt_eval_count":3,"eval_count":2}\n',
            Reply("l", None, 3, 2, "a", [ToolCall("", "b", {})]),
        ),
        (
            '[{"candidates":[{"content":{"parts":[{"text":"hm","thought":true},{"text":"a"}]}}]}]',
            Reply(text="a"),
        ),
        (
            '{"type":"message","usage":{"input_tokens":3,"cache_read_input_tokens":90}}',
            Reply(input_tokens=93, cached_tokens=90),
        ),
        (
            '{"output":{"message":{"content":[{"toolUse":{"toolUseId":"2","name":"b"}}]}}}',
            Reply(tool_calls=[B]),
        ),
        (f'\0\0event{{"bytes":"{base64.b64encode(TEXT_DELTA).decode()}"}}\0', Reply(text="hi")),
        ("<html>Bad gateway</html>", Reply()),
        pytest.param("[" * 100_000, Reply(), id="deep"),
    ],
)
def test_replies(body, reply):
    assert replace(providers.read_reply(body), known=False) == reply


@pytest.mark.parametrize("kind", ["compaction", "advisor_message"])
def test_tokens_that_anthropic_bills_apart_are_counted(kind):
    own = {"input_tokens": 100, "output_tokens": 10}
    steps = [{"type": kind, "input_tokens": 800, "output_tokens": 90}, own | {"type": "message"}]
    whole = {"type": "message", "usage": own | {"iterations": steps}}
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 100}}}
    for body in (json.dumps(whole), sse(start, whole | {"type": "message_delta"})):
        reply = providers.read_reply(body)
        assert (reply.input_tokens, reply.output_tokens) == (900, 100)


def test_tokens_of_openais_hosted_tools_are_counted():
    used = {"input_tokens": 10, "output_tokens": 5}
    tools = {"image_gen": used, "web_search": {"num_requests": 1}}
    reply = providers.read_reply(json.dumps({"output": [], "usage": used, "tool_usage": tools}))
    assert (reply.input_tokens, reply.output_tokens) == (20, 10)


def test_history_that_a_compaction_keeps_is_no_answer():
    said = {"type": "message", "role": "assistant", "content": [{"text": "Refunded."}]}
    kept = [said, {"type": "function_call", "call_id": "1", "name": "refund"}]
    reply = providers.read_reply(json.dumps({"object": "response.compaction", "output": kept}))
    assert (reply.text, reply.tool_calls, reply.is_compaction) == ("", [], True)


def test_a_rewritten_request_is_one_that_the_provider_takes():
    body = {"model": "m", "messages": HI}
    tagged = body | {"store": True, "metadata": {"team": "a"}}
    assert Isolation().isolated("/v1/chat/completions", tagged) == body | {"store": False}
    agents = body | {"tools": [{"type": "browser_toolset_20260801"}, {"type": "wait_20261101"}]}
    assert Isolation().isolated("/v1/messages", agents) == agents


def error(**fields):
    return json.dumps({"error": fields})


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (429, error(code="rate_limit_exceeded"), "retry"),
        (429, error(code="insufficient_quota"), "quota"),
        (429, error(message="You exceeded your current quota", id="RequestsPerMinute"), "retry"),
        (429, error(message="You exceeded your current quota", id="RequestsPerDay"), "quota"),
        (400, error(message="Your credit balance is too low"), "quota"),
        (402, "", "quota"),
        (401, "", "bad_key"),
        (403, error(type="permission_error"), "bad_key"),
        (403, error(message="Your input was flagged by moderation"), "request"),
        (400, error(message="API key not valid."), "bad_key"),
        (400, error(code="context_length_exceeded"), "request"),
        (502, "<html>", "retry"),
        (529, error(type="overloaded_error"), "retry"),
        (200, sse({"type": "error", "error": {"type": "overloaded_error"}}), "retry"),
        (200, sse({"error": {"code": 402}}), "quota"),
        (200, sse({"error": {"type": "invalid_request_error"}}), "request"),
        (200, sse(delta(content="insufficient_quota")), None),
    ],
)
def test_failures(status, body, kind):
    problem = providers.problem_in(status, body)
    assert (problem and problem.kind) == kind


def schema(about):
    described = {"type": "string", "description": about, "default": {"description": "data"}}
    return {"type": "object", "properties": {"description": described}}


def chat(system, about):
    function = {"name": "file", "description": about, "parameters": schema(about)}
    messages = [{"role": "developer", "content": [{"type": "text", "text": system}]}, *HI]
    return {
        "model": "m",
        "messages": messages,
        "tools": [{"type": "function", "function": function}],
    }


def responses(system, about):
    tool = {"type": "function", "name": "file", "description": about, "parameters": schema(about)}
    return {"model": "m", "instructions": system, "input": "hi", "tools": [tool]}


def claude(system, about):
    result = {"role": "user", "content": [{"type": "tool_result", "content": "ok"}]}
    tool = {"name": "file", "description": about, "input_schema": schema(about)}
    return {"model": "m", "system": [{"text": system}], "messages": [*HI, result], "tools": [tool]}


def gemini(system, about):
    tool = {"name": "file", "description": about, "parameters": schema(about)}
    return {
        "systemInstruction": {"parts": [{"text": system}]},
        "contents": [{"parts": [{"text": "hi"}]}],
        "tools": [{"functionDeclarations": [tool]}],
    }


@pytest.mark.parametrize("request_for", [chat, responses, claude, gemini])
def test_the_prompt_comes_out_and_a_parameter_named_description_stays(request_for):
    body = request_for("Be kind.", "Files it.")
    parts = providers.split_request("/v1beta/models/m:generateContent", body)
    assert (parts.model, parts.system) == ("m", "Be kind.")
    assert parts.descriptions == {"file": "Files it.", "file.description": "Files it."}
    kept = '{"description": {"type": "string", "default": {"description": "data"}}}'
    assert kept in json.dumps(parts.tools)
    assert "model" not in parts.rest
    bare = providers.without_prompt(body)
    assert bare == providers.without_prompt(request_for("Be brief.", "Stores it."))
    assert '"hi"' in json.dumps(bare)
    assert providers.last_user_text(body) == "hi"


def test_invented_ids_are_numbered_so_that_swapped_results_still_differ():
    def body(*ids):
        return {"prompt_cache_key": ids[0], "ids": [f"pyd_ai_{each * 32}" for each in ids]}

    assert providers.normalise_request(body(*"abab")) == {"ids": ["pyd_ai_1", "pyd_ai_2"] * 2}
    assert providers.normalise_request(body(*"cdcd")) == providers.normalise_request(body(*"abab"))
    assert providers.normalise_request(body(*"abba")) != providers.normalise_request(body(*"abab"))
    plain = {"messages": HI}
    assert providers.normalise_request(plain) is plain


WORDS = st.sampled_from(
    """choices delta message content tool_calls function arguments name index usage output type
    response error candidates parts functionCall text role user system messages input tools
    properties description model done item function_call response.output_item.done id code
    content_block tool_use message_start prompt_tokens total_tokens""".split()  # noqa: SIM905
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=20,
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(ANY_JSON)
def test_any_json_is_accepted_and_left_unchanged(value):
    text = json.dumps(value)
    assert isinstance(providers.read_reply(text).text, str)
    assert isinstance(providers.read_reply(sse(value, value)).text, str)
    assert providers.problem_in(401, text).kind in ("bad_key", "quota")
    assert providers.endpoint_effect("POST", "/v1/messages", value) is None
    assert isinstance(providers.split_request("/", value).system, str)
    assert isinstance(providers.last_user_text(value), str)
    providers.normalise_request(value)
    assert json.dumps(value) == text
