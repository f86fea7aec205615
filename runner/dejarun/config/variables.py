"""Expands `${NAME}` and `${NAME:-default}`, and decides which values are secrets."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from dejarun.common.spec import Keys
from dejarun.redaction.names import is_credential_name

_REFERENCE = re.compile(
    r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>[^{}]*))?\})?"
)
_URL = re.compile(r"[a-zA-Z][\w+.-]*://(?:(?P<user>[^/?#]*)@)?[^/?#]*(?P<path>[^?#]*)(?P<rest>.*)")
# Matched against the last word of a variable's name, or of the key that it stands under.
_PUBLIC_WORD = re.compile(
    r"name|kind|type|model|provider|agent|setup|tool|schedule|timezone|state|dir|suites|canaries"
    r"|trace|listen|host|port|region|env|environment|stage|version|release|timeout|retention"
    r"|time|repeat|concurrency|tokens|mode|method|compare|clock"
)
_SHORTEST_CREDENTIAL = 4
_SHORTEST_OTHER = 8


@dataclass
class Expansion:
    """A text with its variables expanded."""

    text: str
    used: dict[str, str] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)


def expand(written: str) -> Expansion:
    """Substitute environment variables in a text.

    An unset variable stays in the text as it was written. Raises ValueError.
    """
    expansion = Expansion(written)

    def substitute(found: re.Match[str]) -> str:
        if found[0] == "$${":
            return "${"
        if not (name := found["name"]):
            raise ValueError(
                '"${" starts a variable. Write ${NAME} or ${NAME:-default}, or $${ for the text.'
            )
        # Empty counts as unset: that is how CI systems pass a secret that they lack.
        if value := os.environ.get(name, "").rstrip("\r\n"):
            expansion.used[name] = value
            return value
        if found["default"] is not None:
            return found["default"]
        expansion.unset.append(name)
        return found[0]

    expansion.text = _REFERENCE.sub(substitute, written)
    return expansion


def references(written: Any) -> dict[str, bool]:
    """Map each variable in a value to whether it is required, which it is with no default."""
    found: dict[str, bool] = {}
    for each in _REFERENCE.finditer(str(written)):
        if name := each["name"]:
            found[name] = found.get(name) or each["default"] is None
    return found


def uses_unset(written: Any) -> bool:
    """Whether a value needs a variable that is not set."""
    needed = (name for name, is_needed in references(written).items() if is_needed)
    return any(expand(f"${{{name}}}").unset for name in needed)


def secrets_in(name: str, value: str, keys: Keys) -> list[str]:
    """List the parts of a variable's value that must never be stored.

    A host or a model's name is not secret, and reports would be useless without it.
    """
    value = value.strip()
    key = next((key for key in reversed(keys) if isinstance(key, str)), "")
    words = [re.split(r"[_-]", text.lower())[-1] for text in (name, key)]
    if any(map(is_credential_name, words)) or re.search("secret|passw|webhook", name.lower()):
        return [value] if len(value) >= _SHORTEST_CREDENTIAL else []
    if url := _URL.fullmatch(value):
        # A receiver's URL is its password, whatever it looks like.
        whole = [value] if keys[0] in ("alerts", "heartbeat") else []
        return [*whole, *_credentials(url)]
    public = any(_PUBLIC_WORD.fullmatch(word) for word in words) and "headers" not in keys
    return [] if public or len(value) < _SHORTEST_OTHER else [value]


def _credentials(url: re.Match[str]) -> Iterator[str]:
    user, colon, password = (url["user"] or "").partition(":")
    if url[0].startswith("postgres"):  # its user name is a role; in other schemes it may be a token
        user = ""
    if len(credential := password if colon else user) >= _SHORTEST_CREDENTIAL:
        yield from {credential, unquote(credential)}
    for segment in url["path"].split("/"):
        if len(segment) >= 16 and not re.fullmatch(r"[a-z._-]+", segment):
            yield segment
    for key, value in re.findall(r"([^?&#=]+)=([^&#]+)", url["rest"]):
        if len(value) >= _SHORTEST_OTHER and "version" not in key.lower():
            yield from {value, unquote(value)}


def conceal(message: str, written: str, expansion: Expansion) -> str:
    """Replace variables' values in a message with the `${NAME}` that was written."""
    if not expansion.used:
        return message
    message = message.replace(f'"{expansion.text}"', f'"{written}"')
    for name, value in sorted(expansion.used.items(), key=lambda item: -len(item[1])):
        if len(value) > 2:  # a shorter one would match the message's own numbers
            message = re.sub(
                rf"(?<!\w){re.escape(value)}(?!\w)", f"${{{name}}}", message, flags=re.I
            )

    def hide_part(quoted: re.Match[str]) -> str:
        part = quoted[2].lower()
        return (
            '"…"' if part in expansion.text.lower() and part not in written.lower() else quoted[0]
        )

    return re.sub(r"""(["'])([^"']+)\1""", hide_part, message)
