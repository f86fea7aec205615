"""Reads messages and tools in any framework's shape, and writes them as OpenAI chat.

Shapes are told apart by their keys, as an export seldom says which one it holds. What has no
place in a chat request is named in `missing`.
"""

import re
from typing import Any

from dejarun.importing.records import as_text, nested
from dejarun.providers.rebuild import json_schema
from dejarun.providers.wire import Object, obj, objects, string, text_of

CUT = "content that a length limit cut (raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT)"
_OPENS_JSON = re.compile(r'\s*(?:\[\s*)*\{\s*"')
_ROLES = {
    **dict.fromkeys(("assistant", "ai", "model", "chatbot"), "assistant"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("tool", "function"), "tool"),
    "system": "system",
    "developer": "developer",
}
_CALLS = ("tool_call", "tool_use", "function_call", "function", "custom_tool_call")
_RESULTS = ("tool_call_response", "tool_result", "function_call_output", "custom_tool_call_output")
_THOUGHTS = ("reasoning", "thinking", "redacted_thinking")
# Gemini and Bedrock give a part no type, but put it under one of these keys.
_WRAPPED = {
    **dict.fromkeys(("function_call", "functionCall", "toolUse"), "tool_call"),
    **dict.fromkeys(("function_response", "functionResponse", "toolResult"), "tool_result"),
    **dict.fromkeys(("inline_data", "inlineData"), "blob"),
    "reasoningContent": "reasoning",
}
_IDS = ("call_id", "tool_call_id", "toolCallId", "tool_use_id", "toolUseId", "id")
_SCHEMAS = ("parameters", "input_schema", "inputSchema", "parameters_json_schema")
_LISTS = ("messages", "contents", "input", "prompts", "prompt")


def is_cut(value: Any) -> bool:
    """Whether a value that `nested` left as text began as JSON."""
    return isinstance(value, str) and bool(_OPENS_JSON.match(value))


def no_definition(tool: str) -> str:
    return f"the definition of the tool {tool}"


def first(holder: Object, *keys: str) -> Any:
    return next((holder[key] for key in keys if holder.get(key) is not None), None)


class Chat:
    """Messages and tool definitions, gathered in OpenAI's chat format."""

    def __init__(self) -> None:
        self.messages: list[Object] = []
        self.tools: dict[str, Object] = {}
        self.missing: list[str] = []
        self._waiting: list[Object] = []  # the calls that have no result yet
        self._calls = 0

    def add_request(self, given: Any) -> None:
        """Takes a whole request, or only its messages."""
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
        parsed = nested(given)
        parts = obj(parsed).get("parts") or (parsed if objects(parsed) else given)
        if is_cut(parsed) and given.lstrip().startswith("["):
            self.missing.append(CUT)
        elif parts and not any(m["role"] in ("system", "developer") for m in self.messages):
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
        """Takes a message, or lists of them. `role` is for those that state none."""
        if isinstance(given, list):
            for item in given:
                self.add(item, role)
        elif isinstance(given, str):
            self._message({"content": given}, role)
        elif isinstance(given, dict):
            if "lc" in given:  # a serialised LangChain object
                role = re.sub("Message.*", "", given["id"][-1]).lower()
                given = obj(given.get("kwargs"))
            elif given.keys() == {"type", "data"}:
                given = given["data"] | {"type": given["type"]}
            if "parts" in obj(given.get("content")):
                given = given | given["content"]
            kind = string(given.get("type"))
            if "role" in given or _is_message(given, kind):
                self._message(given, string(given.get("role")) or _ROLES.get(kind, role))
            else:  # an item of the Responses API, or a bare part
                self._message({"content": [given]}, role if "text" in _kind(given) else "assistant")

    def _message(self, given: Object, role: str) -> None:
        role, content = _ROLES.get(role.lower(), "user"), first(given, "parts", "content")
        if isinstance(content, str) and content.startswith("[{"):
            # Some write a list of parts, or of calls, as text.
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
        calls = [self._call(call) for call in _calls_in(given, objects(parts))]
        if calls:  # OpenLLMetry repeats Anthropic's blocks of calls as text
            shown = [
                part for part in shown if obj(nested(part.get("text"))).get("type") != "tool_use"
            ]
        if not (shown or calls):
            return
        message: Object = {"role": "assistant" if calls else role, "content": _content(shown)}
        if name := string(given.get("name")):
            message["name"] = name
        last = self.messages[-1] if self.messages else {}
        if calls and not shown and last.get("role") == "assistant":  # one answer in several items
            message = last
        else:
            self.messages.append(message)
        if calls:
            self._waiting = (self._waiting if message is last else []) + calls
            message["tool_calls"] = message.get("tool_calls", []) + calls

    def _part(self, given: Any) -> Object | None:
        """The text or picture that a part shows. A tool's result becomes a message at once."""
        part = {"text": given} if isinstance(given, str) else _unwrapped(obj(given))
        kind, text = _kind(part), first(part, "text", "content", "refusal")
        if kind in _RESULTS:
            self._result(part)
        elif kind in _THOUGHTS or part.get("thought"):
            self.missing.append("the model's earlier reasoning")
        elif kind.endswith(("text", "refusal")) or (not kind and isinstance(text, str)):
            return {"type": "text", "text": as_text(text)} if text else None
        elif url := _picture(part, kind):
            return {"type": "image_url", "image_url": {"url": url}}
        elif kind not in _CALLS and any(part.values()) and "cachePoint" not in part:
            self.missing.append(
                f"content of the type {kind}" if kind else "content that is no text"
            )
        return None

    def _call(self, given: Object) -> Object:
        function = obj(given.get("function")) or obj(given.get("custom")) or given
        arguments = first(function, "arguments", "args", "input")
        self._calls += 1
        return {
            "id": string(first(given, *_IDS)) or f"unnamed_{self._calls}",
            "type": "function",
            "function": {
                "name": string(first(function, "name", "toolName")),
                "arguments": as_text(arguments or {}),
            },
        }

    def _result(self, given: Object) -> None:
        """Add a tool's result, under the id of the call that it answers.

        Some exports give no ids, and some give a call and its result different ones.
        """
        given_id, name = string(first(given, *_IDS)), first(given, "name", "toolName")
        fitting = [call for call in self._waiting if call["id"] == given_id]
        fitting += [call for call in self._waiting if call["function"]["name"] == name]
        if call := next(iter(fitting + self._waiting), None):
            self._waiting.remove(call)
        value = first(given, "response", "result", "output", "content")
        if obj(value).keys() == {"type", "value"}:  # the Vercel AI SDK's
            value = value["value"]
        parts = objects(value)
        if parts and all("text" in p and p.keys() <= {"type", "text", "id"} for p in parts):
            value = text_of(parts, "\n")
        content = "" if value is None else as_text(value)
        call_id = call["id"] if call else given_id
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    def add_tools(self, given: Any) -> None:
        given = nested(given)
        if is_cut(given):
            self.missing.append(CUT)
        elif isinstance(given, list):
            for item in given:
                self.add_tools(item)
        elif declared := first(obj(given), "function_declarations", "functionDeclarations"):
            for each in objects(declared):  # Gemini declares no schema for a tool without one
                schema = first(each, "parameters_json_schema", "parametersJsonSchema")
                no_arguments = {"type": "object", "properties": {}}
                schema = schema or each.get("parameters") or no_arguments
                self._tool(each | {"parameters": schema})
        elif isinstance(given, dict) and given:
            self._tool(obj(first(given, "function", "toolSpec")) or given)

    def _tool(self, given: Object) -> None:
        name, schema = string(given.get("name")), nested(first(given, *_SCHEMAS))
        if not (name and isinstance(schema, dict)):
            self.missing += [CUT] if is_cut(schema) else []
            self.missing.append(no_definition(name or string(given.get("type")) or min(given)))
            return
        schema = json_schema(schema) if schema.get("type") == "OBJECT" else schema
        kept = {key: given[key] for key in ("description", "strict") if given.get(key) is not None}
        function = {"name": name, **kept, "parameters": obj(schema.get("json")) or schema}
        self.tools.setdefault(name, {"type": "function", "function": function})


def _is_message(given: Object, kind: str) -> bool:
    """Tells a message with no role from a part. LangChain states the role as its type."""
    has_content = bool(given.keys() & {"content", "parts", "tool_calls"})
    return has_content and (kind in ("", "message", *_ROLES) or kind.endswith("MessageChunk"))


def _unwrapped(part: Object) -> Object:
    key = None if "type" in part else next((key for key in _WRAPPED if part.get(key)), None)
    return obj(part[key]) | {"type": _WRAPPED[key]} if key else part


def _kind(part: Object) -> str:
    kind = string(_unwrapped(part).get("type")).replace("-", "_")
    return "text" if not kind and part.keys() == {"text"} else kind


def _is_definition(content: Any) -> bool:
    declared = obj(obj(content).get("function")) or obj(content)
    return "name" in declared and any(key in declared for key in _SCHEMAS)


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


def _picture(part: Object, kind: str) -> str | None:
    part = part | obj(part.get("source")) | obj(part.get("image_url"))
    media = string(first(part, "media_type", "mime_type", "mimeType", "mediaType"))
    if not ("image" in kind or part.get("modality") == "image" or media.startswith("image/")):
        return None
    data = string(first(part, "url", "uri", "image_url", "image", "data", "base64", "content"))
    if data.startswith(("http://", "https://", "data:")):
        return data
    is_base64 = re.fullmatch(r"[A-Za-z0-9+/=]{32,}", data)
    return f"data:{media};base64,{data}" if media and is_base64 else None
