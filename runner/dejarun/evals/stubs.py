"""A case's `stubs`, as answers to a trial's calls."""

import json
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

import msgspec

from dejarun.boundary.core.call import Decision, OpenCall
from dejarun.expect import ObservedCall
from dejarun.expect.matching import Fit, call_fit
from dejarun.trace.events import Call
from dejarun.trace.view.plain import plain


def stubbed(stubs: list[dict[str, Any]], request: OpenCall) -> Decision | None:
    for stub in stubs:
        call = ObservedCall(request.name, plain(request.tree()), source="stub")
        if call_fit(stub, call, lambda value: value) is Fit.YES:
            return _answer(request, stub["result"])
    return None


def _answer(request: OpenCall, result: Any) -> Decision:
    if request.kind != "http":
        returns = request.tool.signature.returns if request.tool else None
        return Decision("stub", stub=partial(_as_annotated, result, returns))
    is_text = isinstance(result, str)
    response = {
        "status": 200,
        "headers": {"content-type": "text/plain" if is_text else "application/json"},
        "body": result if is_text else json.dumps(result),
    }
    return Decision("stub", Call(-1, "http", request.name, request.effect, None, response))


def _as_annotated(result: Any, annotation: Any) -> Any:
    """Convert a stub's result to the tool's annotated type.

    YAML has no dataclasses or models. What does not fit the annotation is given as written.
    """
    result = deepcopy(result)
    if annotation is None:
        return result
    import pydantic

    with suppress(Exception):
        return pydantic.TypeAdapter(annotation).validate_python(result)
    with suppress(Exception):
        return msgspec.convert(result, annotation)
    return result
