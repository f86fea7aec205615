"""Requests of every format, rebuilt for another vendor."""

import json

import pytest

from dejarun.providers.rebuild import Untranslatable, as_anthropic_messages, as_openai_chat

SCHEMA = {"type": "object", "properties": {"id": {"type": "string"}}}
TOOL = {"name": "find", "description": "Finds."}
ARGS, RESULT = {"id": "A-1"}, {"state": "paid"}
ASKED = {"name": "find", "arguments": json.dumps(ARGS)}
CHAT = {
    "model": "m",
    "messages": [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": "Where?"},
        {
            "role": "assistant",
            "tool_calls": [{"id": "call00001", "type": "function", "function": ASKED}],
        },
        {"role": "tool", "tool_call_id": "call00001", "content": json.dumps(RESULT)},
    ],
    "max_completion_tokens": 50,
    "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
    "tool_choice": "required",
}
USE = {"type": "tool_use", "id": "call00001", "name": "find", "input": ARGS}
ANSWER = {"type": "tool_result", "tool_use_id": "call00001", "content": json.dumps(RESULT)}
MESSAGES = {
    "model": "m",
    "max_tokens": 50,
    "system": "Help.",
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Where?"}]},
        {"role": "assistant", "content": [USE]},
        {"role": "user", "content": [ANSWER]},
    ],
    "tools": [TOOL | {"input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
}
RESPONSES = {
    "model": "m",
    "instructions": "Help.",
    "max_output_tokens": 50,
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Where?"}]},
        {"type": "reasoning", "id": "rs_1", "encrypted_content": "x"},
        {"type": "function_call", "id": "fc_1", "call_id": "c.1"} | ASKED,
        {"type": "function_call_output", "call_id": "c.1", "output": json.dumps(RESULT)},
    ],
    "tools": [TOOL | {"type": "function", "parameters": SCHEMA}],
    "tool_choice": "required",
}
CAPITALS = {"type": "OBJECT", "properties": {"id": {"type": "STRING"}}}
GEMINI = {
    "system_instruction": {"parts": [{"text": "Help."}]},
    "contents": [
        {"role": "user", "parts": [{"text": "Where?"}]},
        {
            "role": "model",
            "parts": [
                {"text": "Hm.", "thought": True},
                {"function_call": {"name": "find", "args": ARGS}, "thoughtSignature": "x"},
            ],
        },
        {"role": "user", "parts": [{"functionResponse": {"name": "find", "response": RESULT}}]},
    ],
    "generationConfig": {"maxOutputTokens": 50},
    "tools": [{"functionDeclarations": [TOOL | {"parameters": CAPITALS}]}],
    "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
}
BEDROCK = {
    "system": [{"text": "Help."}, {"cachePoint": {}}],
    "messages": [
        {"role": "user", "content": [{"text": "Where?"}]},
        {
            "role": "assistant",
            "content": [{"toolUse": {"toolUseId": "t", "name": "find", "input": ARGS}}],
        },
        {
            "role": "user",
            "content": [{"toolResult": {"toolUseId": "t", "content": [{"json": RESULT}]}}],
        },
    ],
    "inferenceConfig": {"maxTokens": 50},
    "toolConfig": {
        "tools": [{"toolSpec": TOOL | {"inputSchema": {"json": SCHEMA}}}],
        "toolChoice": {"any": {}},
    },
}
INTERACTION = {
    "model": "m",
    "system_instruction": "Help.",
    "generation_config": {"max_output_tokens": 50, "tool_choice": "any"},
    "input": [
        {"type": "user_input", "content": [{"type": "text", "text": "Where?"}]},
        {"type": "thought", "signature": "x"},
        {"type": "function_call", "id": "c", "name": "find", "arguments": ARGS},
        {"type": "function_result", "call_id": "c", "name": "find", "result": RESULT},
    ],
    "tools": RESPONSES["tools"],
}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT),
        ("/v2/chat", CHAT),
        ("/v1/messages", MESSAGES),
        ("/v1/responses", RESPONSES),
        ("/v1beta/models/m:generateContent", GEMINI),
        ("/model/m/converse", BEDROCK),
        ("/v1beta/interactions", INTERACTION),
    ],
)
def test_one_conversation_is_the_same_from_every_format(path, body):
    assert as_openai_chat(path, body) == CHAT
    assert as_anthropic_messages(path, body) == MESSAGES


def test_a_call_id_that_comes_twice_becomes_two():
    twice = CHAT | {"messages": CHAT["messages"] + CHAT["messages"][2:]}
    turns = as_anthropic_messages("/chat/completions", twice)["messages"][1:]
    ids = [block.get("id") or block["tool_use_id"] for turn in turns for block in turn["content"]]
    assert ids == ["call00001", "call00001", "call00002", "call00002"]


def test_a_picture_goes_both_ways():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chat = {"model": "m", "messages": [{"role": "user", "content": [picture]}]}
    there = as_anthropic_messages("/chat/completions", chat)
    assert as_openai_chat("/v1/messages", there)["messages"] == chat["messages"]


def test_settings_and_the_answers_schema_go_to_both_vendors():
    config = {"topP": 0.5, "stopSequences": ["END"], "responseSchema": CAPITALS, "seed": 1}
    body = {"contents": GEMINI["contents"][:1], "generationConfig": config}
    chat = as_openai_chat("/models/m:generateContent", body)
    assert (chat["top_p"], chat["stop"], "seed" in chat) == (0.5, ["END"], False)
    messages = as_anthropic_messages("/models/m:generateContent", body)
    assert (messages["top_p"], messages["stop_sequences"]) == (0.5, ["END"])
    assert messages["output_config"]["format"]["schema"] == SCHEMA


IN_BEDROCK = {"type": "json_schema", "structure": {"jsonSchema": {"schema": json.dumps(SCHEMA)}}}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/api/chat", {"format": SCHEMA}),
        ("/v2/chat", {"response_format": {"type": "json_object", "json_schema": SCHEMA}}),
        ("/v1/messages", {"output_format": {"type": "json_schema", "schema": SCHEMA}}),
        ("/v1/responses", {"text": {"format": {"type": "json_schema", "schema": SCHEMA}}}),
        ("/model/m/converse", {"outputConfig": {"textFormat": IN_BEDROCK}}),
        ("/v1beta/interactions", {"response_format": {"type": "text", "schema": SCHEMA}}),
    ],
)
def test_the_answers_schema_is_found_in_every_format(path, fields):
    chat = as_openai_chat(path, {"messages": CHAT["messages"][1:2]} | fields)
    wanted = {"name": "answer", "schema": SCHEMA}
    assert chat["response_format"] == {"type": "json_schema", "json_schema": wanted}


def test_a_result_that_is_an_error_stays_one_for_anthropic():
    failed = {"toolUseId": "t", "content": [{"json": RESULT}], "status": "error"}
    turns = [*BEDROCK["messages"][:2], {"role": "user", "content": [{"toolResult": failed}]}]
    body = BEDROCK | {"messages": turns}
    last = as_anthropic_messages("/model/m/converse", body)["messages"][-1]
    assert last["content"] == [ANSWER | {"is_error": True}]
    assert as_openai_chat("/model/m/converse", body) == CHAT


def test_nothing_is_sent_that_the_other_vendor_would_refuse():
    *asked, result = RESPONSES["input"]
    aside, blank = {"role": "user", "content": "Hurry."}, {"role": "assistant", "content": "\n"}
    body = RESPONSES | {"input": [*asked, aside, result, blank], "max_output_tokens": -1}
    chat = as_openai_chat("/v1/responses", body)
    assert chat["messages"] == [*CHAT["messages"], aside, blank]
    assert "max_completion_tokens" not in chat
    last = as_anthropic_messages("/v1/responses", body)["messages"][-1]
    assert last["content"] == [ANSWER, {"type": "text", "text": "Hurry."}]


@pytest.mark.parametrize("text", ['[{"text": "Help.", "rank": 1}]', '[{"a": 1}] are the rules.'])
def test_a_system_text_that_looks_like_parts_stays(text):
    chat = as_openai_chat("/v1/messages", MESSAGES | {"system": text})
    assert chat["messages"][0] == {"role": "system", "content": text}


def test_a_text_that_looks_like_parts_and_a_tool_without_parameters_stay():
    said = [{"role": "user", "content": json.dumps([USE])}]
    chat = as_openai_chat("/api/chat", {"messages": said, "tools": [{"function": TOOL}]})
    assert chat["messages"] == said
    assert chat["tools"][0]["function"]["parameters"] == {"type": "object", "properties": {}}


PICTURED = {"role": "user", "content": [ANSWER | {"content": [{"type": "image"}]}]}
TWO_KINDS = [GEMINI["tools"][0] | {"googleSearch": {}}]


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/messages", {"messages": [*MESSAGES["messages"][:2], PICTURED]}, "picture"),
        ("/v1/messages", {"messages": MESSAGES["messages"][2:]}, "does not hold"),
        ("/api/chat", {"messages": [{"role": "user", "images": ["AAAA"]}]}, "pictures"),
        ("/v2/chat", CHAT | {"documents": ["Orders ship in a day."]}, "documents"),
        ("/v1/completions", {"prompt": "Once upon"}, "text to complete"),
        ("/models/m:generateContent", GEMINI | {"tools": TWO_KINDS}, "googleSearch"),
        ("/v1/messages", MESSAGES | {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash"),
        ("/v1/responses", RESPONSES | {"tools": [{"type": "web_search"}]}, "web_search"),
        ("/v1/responses", RESPONSES | {"previous_response_id": "resp_1"}, "earlier turns"),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "file",
        ),
        ("/models/m:generateContent", GEMINI | {"tools": [{"googleSearch": {}}]}, "googleSearch"),
        ("/my/own/model", CHAT, "format"),
    ],
)
def test_what_has_no_place_is_named_and_never_dropped_or_guessed(path, body, named):
    with pytest.raises(Untranslatable, match=named):
        as_openai_chat(path, body)
