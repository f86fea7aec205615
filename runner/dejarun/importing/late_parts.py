"""Hides what may be a secret in records that arrive after the rest of their run was redacted.

A password is known by its label in one place, and then hidden everywhere in the run. It is never
stored, so a later part cannot be searched for it. Any word that is new to the run could be it.
"""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from dejarun.importing.records import Record
from dejarun.providers.wire import as_text, nested
from dejarun.redaction import looks, stand_ins
from dejarun.redaction.redactor import Redactor

_WORD = re.compile(r"""[^\s"'`\\]*[^\s"'`\\.,;:!?)]""")
# The fields that say what a span or a message is, and hold nobody's words.
_STRUCTURE = re.compile(
    r"(?:^|[._])(?:role|type|kind|name|model|id|object|status|provider|lc|(?:finish|stop)_reasons?)$"
    r"|[a-z](?:Id|Name|Reason)$|^(?:gen_ai|llm)\.system$|tool_?[cC]hoice$"
)
_TEXTS = ("error", "attributes", "body", "comment")  # the fields of all kinds of record


R = TypeVar("R", bound=Record)


def without_new_words(records: Sequence[R], earlier: bytes, redactor: Redactor) -> list[R]:
    """The records, unchanged unless `earlier`, the redacted part, held a secret."""
    secrets = [each for each in stand_ins.stand_ins_in(earlier) if each.kind in stand_ins.SECRETS]
    if not secrets:
        return list(records)
    taken, numbers = max(each.number for each in secrets), dict[str, int]()

    def word(found: re.Match[str]) -> str:
        text = found[0].encode(errors="replace")
        if text in earlier or not looks.is_distinctive(text):
            return found[0]
        if stand_ins.is_hidden(redactor.text(found[0]).encode()):  # the rules will hide it
            return found[0]
        number = numbers.setdefault(found[0], taken + len(numbers) + 1)
        return str(stand_ins.StandIn("secret", number))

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
        if not isinstance(parsed := nested(value), dict | list):
            return _WORD.sub(word, value)
        return value if (inside := hidden(parsed)) == parsed else as_text(inside)

    def each(record: R) -> R:
        texts = {name: getattr(record, name) for name in _TEXTS if hasattr(record, name)}
        return replace(record, **hidden(texts))

    return [*map(each, records)]
