"""Hides what may be a secret in records that arrive after the rest of their run was redacted.

A password is recognised by its label, hidden throughout the run, and never stored. So a later part
cannot be searched for it, and a tag in the trace only says that there was one. Every word that is
new to the run is then hidden, or all new text if the secret was a phrase.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from dejarun.importing.records import Record
from dejarun.providers.wire import as_text, nested
from dejarun.redaction import looks, stand_ins
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Tags

_WORD = re.compile(r"""[^\s"'`\\]*[^\s"'`\\.,;:!?)]""")
# The fields that describe a span or a message, and never hold free text.
_STRUCTURE = re.compile(
    r"(?:^|[._])(?:role|type|kind|name|model|id|object|status|provider|lc|(?:finish|stop)_reasons?)$"
    r"|[a-z](?:Id|Name|Reason)$|^(?:gen_ai|llm)\.system$|tool_?[cC]hoice$"
)
_TEXTS = ("error", "attributes", "body", "comment")  # the fields of all kinds of record
_TAG = re.compile(rb'^\{"type":"tags","labels":\{"hidden":"((?:word|phrase)[^"]*)"', re.MULTILINE)

R = TypeVar("R", bound=Record)


def held(earlier: bytes) -> tuple[str | None, set[str]]:
    """Read a redacted part's tag: the kind of secret it held, and the places that named one."""
    tags = [each.decode().split() for each in _TAG.findall(earlier)]
    kinds, places = {tag[0] for tag in tags}, {place for tag in tags for place in tag[1:]}
    return "phrase" if "phrase" in kinds else "word" if kinds else None, places


def tag_line(redactor: Redactor, earlier: bytes, places: Iterable[str]) -> bytes:
    """The tag that `held` reads. It covers the secrets in `earlier` and in the redactor."""
    kind, named_in = held(earlier)
    for stand_in, raw in redactor.raws.items():
        if stand_in.kind in stand_ins.SECRETS and looks.is_distinctive(raw.encode()):
            kind = (kind or "word") if _WORD.fullmatch(raw) else "phrase"
    if kind is None:
        return b""
    tag = Tags({"hidden": " ".join([kind, *sorted(named_in.union(places))])})
    return msgspec.json.encode(tag) + b"\n"


def losses(earlier: bytes) -> list[str]:
    """List what a run lacks because all the new text in its late part was hidden."""
    is_phrase = held(earlier)[0] == "phrase"
    return ["content that came late, and could have held a passphrase"] if is_phrase else []


def without_new_text(records: Sequence[R], earlier: bytes, redactor: Redactor) -> list[R]:
    """Hide the records' new text, if `earlier`, the redacted part of their run, held a secret."""
    if (kind := held(earlier)[0]) is None:
        return list(records)
    secrets = [each for each in stand_ins.stand_ins_in(earlier) if each.kind in stand_ins.SECRETS]
    taken, numbers = max((each.number for each in secrets), default=0), dict[str, int]()

    def unless_known(text: str) -> str:
        quoted = json.dumps(text, ensure_ascii=False)[1:-1]
        forms = (quoted, json.dumps(quoted, ensure_ascii=False)[1:-1])  # it may be in a JSON body
        if any(form.encode() in earlier for form in forms):
            return text
        # Redaction never searches for a short word, and its rules hide what they recognise.
        is_short = not looks.is_distinctive(text.encode())
        if is_short or stand_ins.IN_TEXT.fullmatch(redactor.text(text)):
            return text
        return str(stand_ins.StandIn("secret", numbers.setdefault(text, taken + len(numbers) + 1)))

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {
                key: item if isinstance(item, str) and _STRUCTURE.search(key) else hidden(item)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [hidden(item) for item in value]
        if not isinstance(value, str):
            return value
        if isinstance(parsed := nested(value), dict | list):
            return value if (inside := hidden(parsed)) == parsed else as_text(inside)
        if kind == "phrase":
            return unless_known(value)
        return _WORD.sub(lambda word: unless_known(word[0]), value)

    def each(record: R) -> R:
        texts = {name: getattr(record, name) for name in _TEXTS if hasattr(record, name)}
        return replace(record, **hidden(texts))

    return [*map(each, records)]
