"""A model request in one provider's format, rebuilt as OpenAI chat or Anthropic messages.

Each format is read into a `Conversation`, from which either can be written. Thinking is left
out, as only its own provider takes it back. Whatever else has no place raises `Untranslatable`:
a model that was asked something else would be judged for nothing.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from dejarun.providers.endpoints import format_at, model_in_path
from dejarun.providers.formats import (
    anthropic,
    bedrock,
    cohere,
    gemini,
    gemini_interactions,
    ollama,
    openai_chat,
    openai_responses,
)
from dejarun.providers.requests import SYSTEM_ROLES
from dejarun.providers.wire import Object, less, obj, objects, parse, string, text_of

_DEFAULT_MAX_TOKENS = 4096  # Anthropic requires a limit
_THINKING = ("thinking", "redacted_thinking", "reasoning", "thought")
_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)
# Each setting's names, in all the formats.
_SETTINGS = {
    "temperature": ("temperature",),
    "top_p": ("top_p", "topP"),
    "stop": ("stop", "stop_sequences", "stopSequences"),
    "max_tokens": (
        *("max_completion_tokens", "max_tokens", "max_output_tokens"),
        *("maxOutputTokens", "maxTokens", "num_predict"),
    ),
}
_SETTINGS_UNDER = ("generationConfig", "generation_config", "inferenceConfig", "options")


class Untranslatable(Exception):
    """The request holds something that the other format has no place for."""


class Image(Struct):
    """A picture, by its address or as a data URL."""

    url: str


class ToolUse(Struct):
    """A call that the model asked for earlier in the conversation."""

    id: str
    name: str
    arguments: Any


class ToolResult(Struct):
    """What the model was told that a call returned."""

    id: str
    text: str
    is_error: bool = False


Part = str | Image | ToolUse | ToolResult


class Conversation(Struct):
    """What a request says, in no provider's format."""

    model: str | None = None
    system: list[str] = []
    turns: list[tuple[str, list[Part]]] = []  # by "user" and "assistant", taking turns
    tools: list[Object] = []  # each with "name", "parameters" and perhaps "description"
    choice: str | Object | None = None  # "auto", "none", "required", or {"name": ...}
    parallel: bool | None = None
    schema: Object | None = None  # the schema that the answer must fit
    settings: Object = {}
    calls: list[tuple[str, ToolUse]] = []  # each with the id that the request gave it
    answered: set[str] = set()

    def add(self, role: str, parts: list[Part]) -> None:
        if role in SYSTEM_ROLES:
            self.system += [part for part in parts if isinstance(part, str) and part]
            return
        role = "assistant" if role in ("assistant", "model") else "user"
        if parts := [part for part in parts if part != ""]:
            if not self.turns or self.turns[-1][0] != role:
                self.turns.append((role, []))
            self.turns[-1][1].extend(parts)

    def use(self, id: object, name: object, arguments: Any) -> ToolUse:
        """A call, under a new id: providers differ in those they take, and some give none."""
        if isinstance(arguments, str) and (parsed := parse(arguments or "{}")) is not None:
            arguments = parsed
        call = ToolUse(f"call{len(self.calls) + 1:05}", string(name), arguments or {})
        self.calls.append((string(id), call))
        return call

    def result(self, id: object, name: object, value: Any, is_error: object = False) -> ToolResult:
        """The answer to an open call: the one with this id, else the first with this name."""
        waiting = [each for each in self.calls if each[1].id not in self.answered]
        by_id = (call for given, call in reversed(waiting) if given and given == id)
        by_name = (call for _, call in waiting if name in (None, "", call.name))
        if (call := next(by_id, None) or next(by_name, None)) is None:
            raise Untranslatable("the result of a call that it does not hold")
        self.answered.add(call.id)
        return ToolResult(call.id, _result_text(value), bool(is_error))

    def tool(self, declared: Object, schema: object) -> None:
        kind = string(declared.get("type"))
        if kind not in ("", "function") and not (kind == "custom" and schema):
            raise Untranslatable(f'the tool "{declared.get("name") or kind}", which has no schema')
        described = {key: declared[key] for key in ("name", "description") if declared.get(key)}
        no_parameters = {"type": "object", "properties": {}}
        self.tools.append(described | {"parameters": schema or no_parameters})


def conversation_in(path: str, body: Object) -> Conversation:
    """Read the conversation in a request's body. Raises Untranslatable."""
    found = format_at(path)
    read = next((reader for format, reader in _READERS if format is found), None)
    if found is None or read is None:
        raise Untranslatable("a format that dejarun does not know")
    if (found.threads and found.threads.previous(body)) or body.get("cachedContent"):
        raise Untranslatable("earlier turns that only its provider has")
    chat = Conversation(string(body.get("model")) or model_in_path(path))
    for holder in (body, *(obj(body.get(key)) for key in _SETTINGS_UNDER)):
        for setting, names in _SETTINGS.items():
            chat.settings.update((setting, holder[n]) for n in names if holder.get(n) is not None)
    if isinstance(parallel := body.get("parallel_tool_calls"), bool):
        chat.parallel = parallel
    read(body, chat)
    if not chat.turns:
        raise Untranslatable("no messages")
    return chat


def _result_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    parts = objects(value)
    if any(part.get("type") in ("image", "input_image", "image_url") for part in parts):
        raise Untranslatable("a picture in a tool's result")
    if parts and all(
        "text" in part and len(less(part, "type", "cache_control")) == 1 for part in parts
    ):
        return text_of(parts, "\n")
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _parts(content: object, chat: Conversation) -> list[Part]:
    """The content of a message whose parts each have a `type`, as most formats' do."""
    if not isinstance(content, list):
        return [string(content)]
    found = (part if isinstance(part, str) else _part(obj(part), chat) for part in content)
    return list(found)


def _part(part: Object, chat: Conversation) -> Part:
    kind, source, url = string(part.get("type")), obj(part.get("source")), part.get("image_url")
    if kind in _THINKING:
        return ""
    if kind.endswith(("text", "refusal")):
        return string(part.get("text") or part.get("refusal"))
    if kind == "tool_use":
        return chat.use(part.get("id"), part.get("name"), part.get("input"))
    if kind == "tool_result":
        return chat.result(part.get("tool_use_id"), None, part.get("content"), part.get("is_error"))
    if address := string(url) or string(obj(url).get("url")):
        return Image(address)
    if kind == "image" and source.get("type") in ("url", "base64"):
        inline = f"data:{source.get('media_type')};base64,{source.get('data')}"
        return Image(string(source.get("url")) or inline)
    raise Untranslatable(f'a part of the type "{kind}"')


def _choice(given: object) -> str | Object | None:
    if name := obj(given).get("name") or obj(obj(given).get("function")).get("name"):
        return {"name": name}
    mode = string(obj(given).get("type") or given).lower()
    return {"any": "required", "required": "required", "none": "none", "auto": "auto"}.get(mode)


def _read_chat(body: Object, chat: Conversation) -> None:
    """OpenAI's chat, and Anthropic's, Cohere's and Ollama's, which differ only in their parts."""
    chat.add("system", _parts(body.get("system"), chat))
    for message in objects(body.get("messages")):
        role, content = string(message.get("role")), message.get("content")
        if role in ("tool", "function"):
            name = message.get("name") or message.get("tool_name")
            chat.add(role, [chat.result(message.get("tool_call_id"), name, content)])
            continue
        if message.get("images"):
            raise Untranslatable("pictures of no stated type")
        parts, older = _parts(content, chat), obj(message.get("function_call"))
        for call in objects(message.get("tool_calls")) or [{"function": older}] * bool(older):
            function = obj(call.get("function"))
            parts.append(chat.use(call.get("id"), function.get("name"), function.get("arguments")))
        chat.add(role, parts)
    _read_tools([*objects(body.get("tools")), *objects(body.get("functions"))], chat)
    choice = body.get("tool_choice") or body.get("function_call")
    chat.choice = _choice(choice)
    if obj(choice).get("disable_parallel_tool_use"):
        chat.parallel = False
    wanted = obj(body.get("response_format")).get("json_schema")
    wanted = wanted or obj(body.get("output_config")).get("format")
    chat.schema = obj(obj(wanted).get("schema")) or None


def _read_tools(tools: list[Object], chat: Conversation) -> None:
    for tool in tools:
        declared = obj(tool.get("function")) or tool
        chat.tool(declared, declared.get("parameters") or declared.get("input_schema"))


def _read_items(body: Object, chat: Conversation) -> None:
    """OpenAI's Responses and Gemini's Interactions, whose input is a list of items."""
    if body.get("prompt"):
        raise Untranslatable("a prompt that only its provider has")
    chat.add("system", [string(body.get("instructions") or body.get("system_instruction"))])
    given = body.get("input")
    for item in objects(given) or [obj(given) or {"role": "user", "content": given}]:
        kind, id = string(item.get("type")), item.get("call_id") or item.get("id")
        if kind == "function_call":
            chat.add("assistant", [chat.use(id, item.get("name"), item.get("arguments"))])
        elif kind in ("function_call_output", "function_result"):
            value = item.get("output", item.get("result"))
            chat.add("user", [chat.result(id, item.get("name"), value)])
        elif "role" in item or kind in ("user_input", "model_output"):
            role = string(item.get("role")) or kind.partition("_")[0]
            chat.add(role, _parts(item.get("content"), chat))
        else:
            chat.add("user", [_part(item, chat)])
    _read_tools(objects(body.get("tools")), chat)
    chat.choice = _choice(body.get("tool_choice"))
    chat.schema = obj(obj(obj(body.get("text")).get("format")).get("schema")) or None


def _read_gemini(given: Object, chat: Conversation) -> None:
    body = _camel(given)
    system = body.get("systemInstruction")
    chat.add("system", [text_of(obj(system).get("parts", system), "\n")])
    for content in objects(body.get("contents")):
        parts = [_gemini_part(_camel(part), chat) for part in objects(content.get("parts"))]
        chat.add(string(content.get("role")), parts)
    for tool in map(_camel, objects(body.get("tools")) or [obj(body.get("tools"))]):
        for name in less(tool, "functionDeclarations"):
            chat.tool({"type": name}, None)
        for declared in map(_camel, objects(tool.get("functionDeclarations"))):
            schema = declared.get("parametersJsonSchema") or json_schema(declared.get("parameters"))
            chat.tool(declared, schema)
    calling = _camel(_camel(body.get("toolConfig")).get("functionCallingConfig"))
    names, chat.choice = calling.get("allowedFunctionNames"), _choice(calling.get("mode"))
    if chat.choice == "required" and isinstance(names, list) and len(names) == 1:
        chat.choice = {"name": names[0]}
    config = _camel(body.get("generationConfig"))
    chat.schema = config.get("responseJsonSchema") or json_schema(config.get("responseSchema"))


def _gemini_part(part: Object, chat: Conversation) -> Part:
    if call := obj(part.get("functionCall")):
        return chat.use(call.get("id"), call.get("name"), call.get("args"))
    if result := obj(part.get("functionResponse")):
        return chat.result(result.get("id"), result.get("name"), result.get("response"))
    inline = _camel(part.get("inlineData"))
    if string(inline.get("mimeType")).startswith("image/"):
        return Image(f"data:{inline['mimeType']};base64,{inline.get('data')}")
    for kind in less(part, "text", "thought", "thoughtSignature"):
        raise Untranslatable(f'a part of the type "{kind}"')
    return text_of([part])


def _camel(value: object) -> Object:
    """Put an object's keys in camel case, since Gemini takes snake case as well."""
    given = ((key, item) for key, item in obj(value).items() if item is not None)
    return {re.sub(r"_(\w)", lambda m: m[1].upper(), key): item for key, item in given}


def json_schema(schema: Any) -> Any:
    """Convert Gemini's own kind of schema, which names its types in capitals, to JSON Schema."""
    if isinstance(schema, list):
        return [json_schema(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else json_schema(value)
        for key, value in schema.items()
    }


def _read_bedrock(body: Object, chat: Conversation) -> None:
    chat.add("system", [text_of(body.get("system"), "\n")])
    for message in objects(body.get("messages")):
        parts = [_bedrock_part(part, chat) for part in objects(message.get("content"))]
        chat.add(string(message.get("role")), parts)
    config = obj(body.get("toolConfig"))
    for tool in objects(config.get("tools")):
        if "cachePoint" not in tool:
            declared = obj(tool.get("toolSpec")) or obj(tool.get("systemTool")) | {"type": "system"}
            chat.tool(declared, obj(declared.get("inputSchema")).get("json"))
    for mode, named in obj(config.get("toolChoice")).items():
        chat.choice = _choice(obj(named) | {"type": mode})


def _bedrock_part(part: Object, chat: Conversation) -> Part:
    if call := obj(part.get("toolUse")):
        return chat.use(call.get("toolUseId"), call.get("name"), call.get("input"))
    if result := obj(part.get("toolResult")):
        values = (each.get("text", each.get("json")) for each in objects(result.get("content")))
        text = "\n".join(map(_result_text, values))
        return chat.result(result.get("toolUseId"), None, text, result.get("status") == "error")
    if data := obj(obj(part.get("image")).get("source")).get("bytes"):
        return Image(f"data:image/{part['image'].get('format')};base64,{data}")
    for kind in less(part, "text", "reasoningContent", "cachePoint"):
        raise Untranslatable(f'a part of the type "{kind}"')
    return string(part.get("text"))


_READERS: tuple[tuple[object, Callable[[Object, Conversation], None]], ...] = (
    (openai_chat.FORMAT, _read_chat),
    (anthropic.FORMAT, _read_chat),
    (cohere.FORMAT, _read_chat),
    (ollama.FORMAT, _read_chat),
    (openai_responses.FORMAT, _read_items),
    (gemini_interactions.FORMAT, _read_items),
    (gemini.FORMAT, _read_gemini),
    (bedrock.FORMAT, _read_bedrock),
)


def as_openai_chat(chat: Conversation) -> Object:
    messages: list[Object] = [{"role": "system", "content": "\n\n".join(chat.system)}]
    messages = messages if chat.system else []
    for role, parts in chat.turns:
        messages += [
            {"role": "tool", "tool_call_id": part.id, "content": part.text}
            for part in parts
            if isinstance(part, ToolResult)
        ]
        calls = [_openai_call(part) for part in parts if isinstance(part, ToolUse)]
        content = _openai_content([part for part in parts if isinstance(part, str | Image)])
        if calls or content:
            messages.append(_given(role=role, content=content, tool_calls=calls or None))
    choice = chat.choice
    schema = chat.schema and {"name": "answer", "schema": chat.schema}
    return _given(
        model=chat.model,
        messages=messages,
        max_completion_tokens=chat.settings.get("max_tokens"),
        **less(chat.settings, "max_tokens"),
        response_format=schema and {"type": "json_schema", "json_schema": schema},
    ) | _given(
        bool(chat.tools),
        tools=[{"type": "function", "function": tool} for tool in chat.tools],
        tool_choice={"type": "function", "function": choice} if obj(choice) else choice,
        parallel_tool_calls=chat.parallel,
    )


def _openai_call(call: ToolUse) -> Object:
    given = call.arguments
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": text}}


def _openai_content(parts: list[str | Image]) -> str | list[Object] | None:
    if all(isinstance(part, str) for part in parts):
        return text_of(parts, "\n\n") or None
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.url}}
        for part in parts
    ]


def as_anthropic_messages(chat: Conversation) -> Object:
    def blocks(parts: list[Part]) -> list[Object]:
        results_first = sorted(parts, key=lambda part: not isinstance(part, ToolResult))
        return [_block(part) for part in results_first if not string(part).isspace()]

    settings, choice = chat.settings, chat.choice
    temperature, stop = settings.get("temperature"), settings.get("stop")
    mode = {"required": "any", "none": "none"}.get(string(choice), "auto")
    chosen: Object = {"type": "tool", **obj(choice)} if obj(choice) else {"type": mode}
    if chat.parallel is False and mode != "none":
        chosen["disable_parallel_tool_use"] = True
    return _given(
        model=chat.model,
        max_tokens=settings.get("max_tokens", _DEFAULT_MAX_TOKENS),
        system="\n\n".join(chat.system) or None,
        messages=[{"role": role, "content": blocks(parts)} for role, parts in chat.turns],
        # Anthropic takes a temperature up to 1, and its newer models not both settings.
        temperature=min(temperature, 1) if isinstance(temperature, int | float) else None,
        top_p=settings.get("top_p") if temperature is None else None,
        stop_sequences=[stop] if isinstance(stop, str) else stop,
        output_config=chat.schema and {"format": {"type": "json_schema", "schema": chat.schema}},
    ) | _given(
        bool(chat.tools),
        tools=[less(t, "parameters") | {"input_schema": t["parameters"]} for t in chat.tools],
        tool_choice=None if chosen == {"type": "auto"} else chosen,
    )


def _block(part: Part) -> Object:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, ToolUse):
        if not isinstance(part.arguments, dict):
            raise Untranslatable(f'a call to "{part.name}" whose arguments are no JSON object')
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments}
    if isinstance(part, ToolResult):
        error = part.is_error or None
        return _given(type="tool_result", tool_use_id=part.id, content=part.text, is_error=error)
    if inline := _DATA_URL.fullmatch(part.url):
        source = {"type": "base64", "media_type": inline[1], "data": inline[2]}
        return {"type": "image", "source": source}
    return {"type": "image", "source": {"type": "url", "url": part.url}}


def _given(wanted: bool = True, /, **fields: Any) -> Object:
    return {key: value for key, value in fields.items() if wanted and value is not None}
