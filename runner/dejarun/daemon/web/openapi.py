"""The OpenAPI document, made from the types that the API takes and gives."""

import re
from collections.abc import Callable
from inspect import getdoc
from typing import Any, NamedTuple, get_type_hints

import msgspec

_QUERY = {
    "limit": ("integer", "The size of a page."),
    "before": ("string", "The `next` of the page before."),
    "wait": ("number", "Seconds to wait for the run's end."),
    "all": ("boolean", "Also resolved alerts."),
    "q": ("string", "An id, or words of the tags, input, tool calls, outcome or reason."),
    "agent": ("string", "The agent's name."),
    "status": ("string", "ok, failed, cancelled or incomplete."),
    "tag": ("string", "KEY or KEY=VALUE. It may be repeated."),
    "since": ("string", "A day, a time in ISO 8601, or an age such as 2h."),
    "until": ("string", "Likewise. A day is taken in whole."),
}


class ApiError(msgspec.Struct):
    """Why a request was refused."""

    error: str


class Operation(NamedTuple):
    """One route of the API. Its handler's docstring and return type go into the document."""

    path: str
    handler: Callable[..., Any]
    query: tuple[str, ...] = ()
    body: Any = None  # with one, it is a POST

    @property
    def answer(self) -> Any:
        return get_type_hints(self.handler)["return"]


def document(operations: list[Operation], root: str) -> dict[str, Any]:
    """Build the OpenAPI document.

    `root` is relative to the document, since a proxy may serve it under a path of its own.
    """
    types = list({kind: None for each in operations for kind in (each.body, each.answer) if kind})
    references, components = msgspec.json.schema_components(
        [*types, ApiError], ref_template="#/components/schemas/{name}"
    )
    _drop_boolean_items(components)
    content = {
        kind: {"application/json": {"schema": reference}}
        for kind, reference in zip([*types, ApiError], references, strict=True)
    }

    def operation(each: Operation) -> dict[str, Any]:
        parameters = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in re.findall(r"{(\w+)}", each.path)
        ] + [
            {"name": name, "in": "query", "description": text, "schema": {"type": kind}}
            for name, (kind, text) in _QUERY.items()
            if name in each.query
        ]
        answers = {"200": "Done."} | ({"202": "Under way."} if "wait" in each.query else {})
        responses = {
            status: {"description": text, "content": content[each.answer]}
            for status, text in answers.items()
        } | {"default": {"description": "Refused.", "content": content[ApiError]}}
        described = {"operationId": each.handler.__name__, "summary": getdoc(each.handler)}
        body = {"requestBody": {"content": content[each.body]}} if each.body else {}
        rest = {"parameters": parameters, "responses": responses}
        return {"post" if each.body else "get": described | body | rest}

    paths: dict[str, dict[str, Any]] = {}
    for each in operations:
        paths.setdefault(each.path, {}).update(operation(each))
    return {
        "openapi": "3.1.0",
        "info": {"title": "dejarun", "version": "1"},
        "servers": [{"url": root}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _drop_boolean_items(schema: Any) -> None:
    """Remove "items": false from tuples, as client generators refuse it.

    A tuple's maxItems says the same.
    """
    if isinstance(schema, dict) and schema.get("items") is False:
        del schema["items"]
    if isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            _drop_boolean_items(inner)
