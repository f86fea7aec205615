"""Encodes HTTP requests and responses, which tools may return and exceptions may carry."""

import sys
from io import BytesIO
from typing import Any

# They describe bytes on the wire, and a trace holds the decoded body.
WIRE_HEADERS = frozenset({"content-encoding", "content-length", "transfer-encoding"})
# A pseudo-header that holds a response's compressed bytes in hex, if the agent read them raw.
PACKED = ":packed"


def take_apart(value: Any) -> dict[str, Any] | None:
    library, name = _identify(type(value))
    if name == "Request" and library != "requests":
        return {"method": value.method, "url": str(value.url)}
    if name != "Response":
        return None
    headers = {key.lower(): text for key, text in value.headers.items()}
    content = vars(value).get("_content")
    return {
        "status": value.status_code,
        "headers": {key: text for key, text in headers.items() if key not in WIRE_HEADERS},
        "content": content if isinstance(content, bytes) else b"",
        "request": value.url if library == "requests" else vars(value).get("_request"),
    }


def put_together(kind: Any, fields: dict[str, Any]) -> Any:
    library, name = _identify(kind)
    if name == "Request" and library != "requests":
        return kind(fields["method"], fields["url"])
    if name != "Response":
        raise TypeError(f"{kind} cannot be rebuilt")
    if library != "requests":
        given = {key: fields[key] for key in ("headers", "content", "request")}
        return kind(fields["status"], **given)
    response = kind()
    response.status_code, response.url = fields["status"], fields["request"]
    response._content = fields["content"]
    response.headers.update(fields["headers"])
    response.encoding = sys.modules["requests.utils"].get_encoding_from_headers(response.headers)
    return response


def give_a_body(error: BaseException) -> None:
    """Give urllib's HTTPError an empty body.

    It is a file too, and with no file behind it a missing attribute raises KeyError.
    """
    responses = sys.modules.get("urllib.response")
    if responses and isinstance(error, responses.addbase):
        responses.addbase.__init__(error, BytesIO())


def _identify(kind: type) -> tuple[str, str]:
    library = kind.__module__.partition(".")[0]
    return library, kind.__name__ if library in ("httpx", "httpx2", "requests") else ""
