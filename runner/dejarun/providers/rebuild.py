"""Converts messages, tools and settings of any shape to OpenAI chat, and from that to Anthropic.

The shapes are those of providers and of frameworks. They are told apart by their keys, as an
export seldom says which one it holds. What has no place in a chat request is named in `missing`.
"""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from dejarun.providers.format import THINKING
from dejarun.providers.requests import SCHEMA_FIELDS, SYSTEM_ROLES, format_at, model_in_path
from dejarun.providers.wire import (
    Object,
    as_text,
    first,
    in_snake_case,
    less,
    nested,
    obj,
    objects,
    string,
    text_of,
)

CUT = "content that a length limit cut (raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT)"
_REASONING = "the model's earlier reasoning"
_OPENS_JSON = re.compile(r'\s*(?:\[\s*)*\{\s*"')
_ROLES = {
    **dict.fromkeys(("assistant", "ai", "model", "chatbot", "model_output"), "assistant"),
    **dict.fromkeys(("user", "human", "user_input"), "user"),
    **dict.fromkeys(("tool", "function"), "tool"),
    "system": "system",
    "developer": "developer",
}
_CALLS = ("tool_call", "tool_use", "function_call", "function", "custom_tool_call")
_RESULTS = (
    *("tool_call_response", "tool_result", "function_result"),
    *("function_call_output", "custom_tool_call_output"),
)
# Gemini and Bedrock give a part no type, but put it under one of these keys.
_WRAPPED = {
    **dict.fromkeys(("function_call", "functionCall", "toolUse"), "tool_call"),
    **dict.fromkeys(("function_response", "functionResponse", "toolResult"), "tool_result"),
    **dict.fromkeys(("inline_data", "inlineData"), "blob"),
    "reasoningContent": "reasoning",
    "image": "image",
}
_IDS = ("call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "id")
_LISTS = ("messages", "contents", "input", "prompts", "prompt")
_DECLARATIONS = ("function_declarations", "functionDeclarations")
_HINTS = ("cachePoint", "cache_control", "thoughtSignature", "thought_signature")  # no content
_NO_PARAMETERS = {"type": "object", "properties": {}}
_GEMINI_TYPE = re.compile(r'"type": "(?:OBJECT|ARRAY|STRING|NUMBER|INTEGER|BOOLEAN|NULL)"')
_DATA_URL = re.compile(r"data:([^;,]+);base64,(.*)", re.DOTALL)

_NUMBER = (int, float)
# The settings of a chat request, each with its type and its names in other formats.
_SETTINGS: dict[str, tuple[Any, tuple[str, ...]]] = {
    "temperature": (_NUMBER, ()),
    "top_p": (_NUMBER, ()),
    "frequency_penalty": (_NUMBER, ()),
    "presence_penalty": (_NUMBER, ()),
    "seed": (int, ()),
    "stop": (list, ("stop_sequences",)),
    "max_completion_tokens": (int, ()),
    "max_tokens": (int, ("max_output_tokens", "num_predict")),
    "reasoning_effort": (str, ()),
    "response_format": (dict, ()),
    "parallel_tool_calls": (bool, ()),
}
_SETTINGS_UNDER = ("config", "generation_config", "inference_config", "options")
# The fields in which formats keep the answer's schema, and the keys that it may be nested under.
_OUTPUT_FIELDS = (
    *("response_format", "response_json_schema", "response_schema"),
    *("output_config", "output_format", "text", "format"),
)
_AROUND_A_SCHEMA = ("format", "textFormat", "structure", "jsonSchema", "json_schema", "schema")
_IN_A_SCHEMA = {"properties", "additionalProperties", "items", "anyOf", "oneOf", "$ref", "enum"}
# Another vendor may refuse these settings, or mean something else by them.
_VENDORS_OWN = ("frequency_penalty", "presence_penalty", "seed", "reasoning_effort")
_DEFAULT_MAX_TOKENS = 4096  # Anthropic requires a limit


class Untranslatable(Exception):
    """The request holds something that the other format has no place for."""


def is_cut(value: Any) -> bool:
    """Whether a value is text that starts like JSON but did not parse, as when it was cut off."""
    return isinstance(value, str) and bool(_OPENS_JSON.match(value))


def no_definition(tool: str) -> str:
    return f"the definition of the tool {tool}"


class Chat:
    """Messages and tool definitions, gathered in OpenAI's chat format.

    Set `is_request` for a request that a provider really accepted, and not for an export's copy.
    Its texts are then never parsed, and its calls get new ids that any provider accepts.
    """

    def __init__(self, *, is_request: bool = False) -> None:
        self.messages: list[Object] = []
        self.tools: dict[str, Object] = {}
        self.missing: list[str] = []
        self.failed: set[str] = set()  # the ids of the calls whose result is marked as an error
        self._waiting: list[tuple[str, Object]] = []  # the calls with no result, by their given id
        self._is_request, self._calls = is_request, 0

    def add_request(self, given: Any) -> None:
        """Add a whole request, or only its messages."""
        given = nested(given)
        if is_cut(given):
            self.missing.append(CUT)
        elif isinstance(given, dict) and "role" not in given and "lc" not in given:
            for holder in (given, obj(given.get("config")), obj(given.get("toolConfig"))):
                names = ("system", "instructions", "system_instruction", "systemInstruction")
                self.add_system(first(holder, *names))
                self.add_tools(first(holder, "tools", "functions"))
            self.add(first(given, *_LISTS), "user")
        else:
            self.add(given, "user")

    def add_system(self, given: Any) -> None:
        parsed = given if self._is_request else nested(given)
        parts = obj(parsed).get("parts") or (parsed if objects(parsed) else given)
        if not self._is_request and is_cut(parsed) and given.lstrip().startswith("["):
            self.missing.append(CUT)
        elif parts and not any(m["role"] in SYSTEM_ROLES for m in self.messages):
            self.messages, later = [], self.messages
            self.add({"content": parts}, "system")
            self.messages += later

    def add_answer(self, given: Any) -> None:
        parsed = nested(given)
        if is_cut(parsed):
            self.missing.append(CUT)
            return
        answer = parsed if isinstance(parsed, dict | list) else given
        while isinstance(answer, dict) and not ({"role", "lc", "content", "parts"} & answer.keys()):
            choices = first(answer, "choices", "candidates", "generations")
            inside = first(answer, "message", "messages", "output", "text", "completion")
            if choices is None and inside is None and "type" in answer:
                break
            answer = choices[0] if choices else inside
            answer = answer[0] if choices and isinstance(answer, list) else answer
        self.add(answer, "assistant")

    def add(self, given: Any, role: str) -> None:
        """Add a message, or lists of them. `role` is for those that state none."""
        if isinstance(given, list):
            for item in given:
                self.add(item, role)
        elif isinstance(given, str):
            self._message({"content": given}, role)
        elif isinstance(given, dict):
            if "lc" in given:  # a serialised LangChain object
                role = re.sub("Message.*", "", given["id"][-1]).lower()
                given = obj(given.get("kwargs"))
            elif given.keys() == {"type", "data"} and obj(given["data"]):
                given = given["data"] | {"type": given["type"]}
            if "parts" in obj(given.get("content")):
                given = given | given["content"]
            kind = string(given.get("type"))
            if "role" in given or _is_message(given, kind):
                self._message(given, string(given.get("role")) or _ROLES.get(kind, role))
            else:  # an item of the Responses API, or a bare part
                self._message({"content": [given]}, role)

    def _message(self, given: Object, role: str) -> None:
        role, content = _ROLES.get(role.lower(), "user"), first(given, "parts", "content")
        if string(content).startswith("[{") and not self._is_request:
            # Some exporters write a list of parts, or of calls, as text.
            kinds = {_kind(part) for part in objects(nested(content))}
            if kinds & {*_CALLS, *_RESULTS} or (role != "tool" and kinds & {"text", "input_text"}):
                content = nested(content)
        if role == "tool" and _is_definition(content):  # as Langfuse logs LangChain's tools
            self.add_tools([content])
            return
        if role == "tool" and not {*map(_kind, objects(content))} & {*_CALLS, *_RESULTS}:
            self._result(given | {"content": content})
            return
        parts = content if isinstance(content, list) else [content]
        shown = [part for part in map(self._part, parts) if part]
        self.missing += ["content with pictures of no stated type"] * bool(given.get("images"))
        calls = _calls_in(given, objects(parts))
        if (
            calls and not self._is_request
        ):  # OpenLLMetry repeats Anthropic's blocks of calls as text
            shown = [
                part for part in shown if obj(nested(part.get("text"))).get("type") != "tool_use"
            ]
        if not (shown or calls):
            return
        message: Object = {"role": "assistant" if calls else role, "content": _content(shown)}
        if name := string(given.get("name")):
            message["name"] = name
        last = self.messages[-1] if self.messages else {}
        is_more = (calls and not shown) or "tool_calls" in last
        if is_more and last.get("role") == message["role"]:  # one answer in several items
            message = last
            last["content"] = text_of([text_of(last["content"]), *shown], "\n") or None
        else:
            self.messages.append(message)
            self._waiting = [] if calls else self._waiting
        for call in calls:
            message.setdefault("tool_calls", []).append(self._call(call))

    def _part(self, given: Any) -> Object | None:
        """Convert a part to text or an image. A tool's result is added as a message instead."""
        part = {"text": given} if isinstance(given, str) else _unwrapped(obj(given))
        kind, text = _kind(part), first(part, "text", "content", "refusal")
        if kind in _RESULTS:
            self._result(part)
        elif kind in THINKING or part.get("thought"):
            self.missing.append(_REASONING)
        elif kind.endswith(("text", "refusal")) or (not kind and isinstance(text, str)):
            return {"type": "text", "text": as_text(text)} if text else None
        elif url := self._picture(part, kind):
            return {"type": "image_url", "image_url": {"url": url}}
        elif kind not in _CALLS and any(less(part, *_HINTS).values()):
            self.missing.append(
                f"content of the type {kind}" if kind else "content that is no text"
            )
        return None

    def _picture(self, part: Object, kind: str) -> str | None:
        part = part | obj(part.get("source")) | obj(part.get("image_url"))
        media = string(first(part, "media_type", "mime_type", "mimeType", "mediaType"))
        if not ("image" in kind or part.get("modality") == "image" or media.startswith("image/")):
            return None
        if "format" in part:  # Bedrock's
            media = media or f"image/{part['format']}"
        fields = ("url", "uri", "image_url", "image", "data", "base64", "bytes", "content")
        if (data := string(first(part, *fields))).startswith(("http://", "https://", "data:")):
            return data
        # An export may hold a placeholder.
        is_base64 = re.fullmatch(r"[A-Za-z0-9+/=]+", data) and (self._is_request or len(data) >= 32)
        return f"data:{media};base64,{data}" if media and is_base64 else None

    def _call(self, given: Object) -> Object:
        function = obj(given.get("function")) or obj(given.get("custom")) or given
        arguments = first(function, "arguments", "args", "input")
        self._calls += 1
        given_id = string(first(given, *_IDS)) or f"unnamed_{self._calls}"
        call: Object = {
            "id": f"call{self._calls:05}" if self._is_request else given_id,
            "type": "function",
            "function": {
                "name": string(first(function, "name", "toolName")),
                "arguments": as_text(arguments or {}),
            },
        }
        self._waiting.append((given_id, call))
        return call

    def _result(self, given: Object) -> None:
        """Add a tool's result, under the id of the call that it answers.

        Some formats give no ids, and some exports give a call and its result different ones.
        """
        call_id, name = string(first(given, *_IDS)), first(given, "name", "toolName", "tool_name")
        fitting = [each for each in self._waiting if each[0] == call_id]
        fitting += [each for each in self._waiting if each[1]["function"]["name"] == name]
        if answered := next(iter(fitting + self._waiting), None):
            self._waiting.remove(answered)
            call_id = answered[1]["id"]
        elif self._is_request:
            self.missing.append("the result of a call that it does not hold")
        if given.get("is_error") or given.get("status") == "error":
            self.failed.add(call_id)
        message = {"role": "tool", "tool_call_id": call_id, "content": self._result_text(given)}
        # OpenAI chat allows nothing between a call and its result, though other formats do.
        at = len(self.messages)
        while answered and self.messages[at - 1]["role"] in ("user", *SYSTEM_ROLES):
            at -= 1
        self.messages.insert(at, message)

    def _result_text(self, result: Object) -> str:
        value = first(result, "response", "result", "output", "content")
        if obj(value).keys() == {"type", "value"} and not self._is_request:  # the Vercel AI SDK's
            value = value["value"]
        kinds = {*map(_block_kind, value)} if isinstance(value, list) else set()
        if kinds & {"image", "input_image", "image_url"}:
            self.missing.append("content with a picture in a tool's result")
        elif kinds and kinds <= {"text", "input_text", "output_text", "json"}:
            return "\n".join(as_text(first(block, "text", "json", "content")) for block in value)
        return "" if value is None else as_text(value)

    def add_tools(self, given: Any) -> None:
        given = nested(given)
        if is_cut(given):
            self.missing.append(CUT)
        elif isinstance(given, list):
            for item in given:
                self.add_tools(item)
        elif declared := first(obj(given), *_DECLARATIONS):
            for each in objects(declared):  # Gemini declares no schema for a tool without one
                self._tool(each | {"parameters": each.get("parameters") or _NO_PARAMETERS})
            self.add_tools({k: v for k, v in less(given, *_DECLARATIONS).items() if v is not None})
        elif less(obj(given), *_HINTS):
            self._tool(obj(first(given, "function", "toolSpec")) or given)

    def _tool(self, given: Object) -> None:
        name, schema = string(given.get("name")), nested(first(given, *SCHEMA_FIELDS))
        if self._is_request and given.get("type", "function") == "function":
            schema = schema or _NO_PARAMETERS  # only an export can have lost it
        if not (name and isinstance(schema, dict)):
            self.missing += [CUT] if is_cut(schema) else []
            self.missing.append(no_definition(name or string(given.get("type")) or min(given)))
            return
        # Vendors differ in which schemas they take as strict.
        strict = None if self._is_request else given.get("strict")
        kept = _given(description=given.get("description"), strict=strict)
        schema = obj(schema.get("json")) or _json_schema(schema)
        function = {"name": name, **kept, "parameters": schema}
        self.tools.setdefault(name, {"type": "function", "function": function})


def _is_message(given: Object, kind: str) -> bool:
    """Whether something with no role is a message. LangChain states the role as its type."""
    has_content = bool(given.keys() & {"content", "parts", "tool_calls"})
    return has_content and (kind in ("", "message", *_ROLES) or kind.endswith("MessageChunk"))


def _unwrapped(part: Object) -> Object:
    key = None if "type" in part else next((key for key in _WRAPPED if part.get(key)), None)
    return obj(part[key]) | {"type": _WRAPPED[key]} if key else part


def _kind(part: Object) -> str:
    kind = string(_unwrapped(part).get("type")).replace("-", "_")
    return "text" if not kind and part.keys() == {"text"} else kind


def _block_kind(item: Any) -> str:
    """The type of an item in a tool's result, where a list may be the tool's own data.

    A block of text holds nothing else, so a row such as {"id", "text"} has no type. Bedrock's
    blocks name their type by their one key.
    """
    kind = string(obj(item).get("type"))
    own = less(obj(item), "type", "id", *_HINTS) if kind else obj(item)
    keys = [key for key, value in own.items() if value not in (None, [])]
    if "image" in kind or keys in (["text"], ["content"]):
        return kind or keys[0]
    return keys[0] if len(keys) == 1 and not kind else ""


def _is_definition(content: Any) -> bool:
    declared = obj(obj(content).get("function")) or obj(content)
    return "name" in declared and any(key in declared for key in SCHEMA_FIELDS)


def _calls_in(message: Object, parts: list[Object]) -> list[Object]:
    """The tool calls in a message.

    LangChain may state one call in three places, so the first that has any is taken.
    """
    for holder in (obj(message.get("additional_kwargs")), message):
        if calls := objects(holder.get("tool_calls")) or objects([holder.get("function_call")]):
            return calls
    return [_unwrapped(part) for part in parts if _kind(part) in _CALLS]


def _content(parts: list[Object]) -> str | list[Object] | None:
    is_text = all(part["type"] == "text" for part in parts)
    return (text_of(parts, "\n") or None) if is_text else parts


def _json_schema(schema: Object) -> Object:
    """A schema as JSON Schema. Gemini's own kind names its types in capitals."""
    if string(schema.get("type")).islower():
        return schema
    return obj(nested(_GEMINI_TYPE.sub(lambda found: found[0].lower(), as_text(schema))))


def _schema_in(given: Object) -> Object:
    """The schema in one of a request's `_OUTPUT_FIELDS`, if it holds one."""
    if given.keys() & _IN_A_SCHEMA:
        return _json_schema(given)
    inner = obj(nested(first(given, *_AROUND_A_SCHEMA)))
    return inner and _schema_in(inner)


def flattened(*requests: Object) -> Object:
    """Merge requests' fields and nested settings into one object in snake case. Later ones win."""
    fields: Object = {}
    for request in map(in_snake_case, requests):
        for holder in (*(in_snake_case(request.get(key)) for key in _SETTINGS_UNDER), request):
            fields |= {key: value for key, value in holder.items() if value is not None}
    return fields


def chat_settings(fields: Object, *, is_openai: bool, has_tools: bool) -> Object:
    """The settings among the `flattened` fields, as a chat request gives them."""
    fields = {"reasoning_effort": obj(nested(fields.get("reasoning"))).get("effort")} | fields
    found = {
        name: value
        for name, (kind, others) in _SETTINGS.items()
        if isinstance(value := nested(first(fields, name, *others)), kind) and value != []
    }
    if found.get("max_tokens", 1) < 1:  # Ollama's way to say that there is no limit
        del found["max_tokens"]
    # OpenAI's reasoning models refuse the older name.
    if "max_tokens" in found and (is_openai or "max_completion_tokens" in found):
        found.setdefault("max_completion_tokens", found.pop("max_tokens"))
    output = found.get("response_format", {})
    schemas = (_schema_in(obj((fields | found).get(name))) for name in _OUTPUT_FIELDS)
    if not _has_schema(output) and (schema := next(filter(None, schemas), None)):
        wanted = {"name": "answer", "schema": schema}
        found["response_format"] = {"type": "json_schema", "json_schema": wanted}
    elif "type" not in output:
        found.pop("response_format", None)
    return found | _tool_settings(fields) if has_tools else less(found, "parallel_tool_calls")


def _has_schema(response_format: object) -> bool:
    return "schema" in obj(obj(response_format).get("json_schema"))


def _tool_settings(fields: Object) -> Object:
    config = in_snake_case(fields.get("tool_config"))
    gemini = in_snake_case(config.get("function_calling_config"))
    choice = nested(first(fields, "tool_choice", "function_call")) or gemini.get("mode")
    for bedrock_mode, named in obj(config.get("tool_choice")).items():
        choice = obj(named) | {"type": bedrock_mode}
    name = first(obj(obj(choice).get("function")) or obj(choice), "name", "toolName")
    mode = string(obj(choice).get("type", choice)).lower().replace("any", "required")
    allowed = gemini.get("allowed_function_names")
    if mode == "required" and isinstance(allowed, list) and len(allowed) == 1:
        name = allowed[0]
    found: Object = {}
    if name or mode in ("auto", "none", "required"):
        found["tool_choice"] = {"type": "function", "function": {"name": name}} if name else mode
    if obj(choice).get("disable_parallel_tool_use"):
        found["parallel_tool_calls"] = False
    return found


def as_openai_chat(path: str, body: Object) -> Object:
    """A provider's request in OpenAI's chat format. Raises Untranslatable."""
    return _rebuilt(path, body, Chat(is_request=True))


def _rebuilt(path: str, body: Object, chat: Chat) -> Object:
    """Read a request into `chat`, and return it in OpenAI's chat format.

    Only thinking may be left out, as no other provider accepts it. Any other loss raises
    Untranslatable, since the model would be judged on a different question.
    """
    if (found := format_at(path)) is None:
        raise Untranslatable("a format that dejarun does not know")
    if (found.threads and found.threads.previous(body)) or body.get("cachedContent"):
        raise Untranslatable("earlier turns that only its provider has")
    if body.get("prompt"):
        raise Untranslatable("a stored prompt, or a text to complete")
    if body.get("documents"):
        raise Untranslatable("documents beside the messages")
    chat.add_request(body)
    if lost := [what for what in chat.missing if what != _REASONING]:
        raise Untranslatable(lost[0])
    turns = [_given(**each) for each in chat.messages if each["role"] not in SYSTEM_ROLES]
    if not turns:
        raise Untranslatable("a request with no messages")
    # Many servers take one system message only, and only at the start.
    texts = [text_of(each["content"]) for each in chat.messages if each["role"] in SYSTEM_ROLES]
    system = [{"role": "system", "content": text_of(texts, "\n\n")}] if texts else []
    fields = flattened(body, {"stop": [body["stop"]]} if string(body.get("stop")) else {})
    settings = chat_settings(fields, is_openai=True, has_tools=bool(chat.tools))
    if not _has_schema(settings.get("response_format")):
        settings.pop("response_format", None)
    model = string(body.get("model")) or model_in_path(path)
    request = _given(model=model, messages=system + turns, tools=[*chat.tools.values()] or None)
    return request | less(settings, *_VENDORS_OWN)


def as_anthropic_messages(path: str, body: Object) -> Object:
    """A provider's request in Anthropic's format. Raises Untranslatable."""
    chat = _rebuilt(path, body, read := Chat(is_request=True))
    system = [each["content"] for each in chat["messages"] if each["role"] == "system"]
    blocks = [
        (message["role"].replace("tool", "user"), block)
        for message in chat["messages"][len(system) :]
        for block in _blocks(message, read.failed)
    ]
    tools = [
        less(function, "parameters") | {"input_schema": function["parameters"]}
        for function in (tool["function"] for tool in chat.get("tools", ()))
    ]
    choice, temperature = chat.get("tool_choice"), chat.get("temperature")
    mode = {"required": "any", "none": "none"}.get(string(choice), "auto")
    chosen = {"type": "tool", **choice["function"]} if isinstance(choice, dict) else {"type": mode}
    if chat.get("parallel_tool_calls") is False and mode != "none":
        chosen["disable_parallel_tool_use"] = True
    schema = chat["response_format"]["json_schema"]["schema"] if "response_format" in chat else None
    return _given(
        model=chat.get("model"),
        max_tokens=chat.get("max_completion_tokens", _DEFAULT_MAX_TOKENS),
        system=system[0] if system else None,
        messages=[
            {"role": role, "content": [block for _, block in turn]}
            for role, turn in groupby(blocks, lambda each: each[0])
        ],
        # Anthropic's temperature is at most 1, and its newer models refuse it with top_p.
        temperature=None if temperature is None else min(temperature, 1),
        top_p=chat.get("top_p") if temperature is None else None,
        stop_sequences=chat.get("stop"),
        output_config=schema and {"format": {"type": "json_schema", "schema": schema}},
        tools=tools or None,
        tool_choice=None if chosen == {"type": "auto"} else chosen,
    )


def _blocks(message: Object, failed: set[str]) -> Iterator[Object]:
    content = message.get("content", [])
    if message["role"] == "tool":
        call_id = message["tool_call_id"]
        is_error = call_id in failed or None
        yield _given(type="tool_result", tool_use_id=call_id, content=content, is_error=is_error)
        return
    for part in content if isinstance(content, list) else [{"type": "text", "text": content}]:
        if url := obj(part.get("image_url")).get("url"):
            inline = _DATA_URL.fullmatch(url)
            source = inline and {"type": "base64", "media_type": inline[1], "data": inline[2]}
            yield {"type": "image", "source": source or {"type": "url", "url": url}}
        elif part["text"].strip():
            yield part
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"]["name"], nested(call["function"]["arguments"])
        if not isinstance(arguments, dict):
            raise Untranslatable(f'a call to "{name}" whose arguments are no JSON object')
        yield {"type": "tool_use", "id": call["id"], "name": name, "input": arguments}


def _given(**fields: Any) -> Object:
    return {key: value for key, value in fields.items() if value is not None}
