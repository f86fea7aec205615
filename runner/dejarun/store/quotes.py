"""Changes the texts that may quote a trace, in the JSON of a stored record or a report."""

import json
import re
from collections.abc import Callable

from dejarun.store.tables import to_json

Revise = Callable[[str], str]

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_KEY = r'"(?:message|detail|remedy|failure|impact_detail|summary|headline|evidence|lead)":'
# An eval's notes keep the account of a drop's cause second in a list.
_CAUSE = r'"(?:pass_rate|left_recording|first_action)[\w. ]*":\[(?:null|"\w+"),'
_QUOTING = re.compile(f"({_KEY}|{_CAUSE})({_STRING})")
_SEED_NAME = r"seed/(?:[\w-]|\\u[0-9a-f]{4})+-[0-9a-f]{8}"
_DEFINITION = r'(?:(?<=#)|(?<="definition":"))[0-9a-f]{16}'
_OF_A_CASE = re.compile(f"{_SEED_NAME}|{_DEFINITION}")


def revise_json(body: str, revised: Revise, renamed: Revise) -> str:
    """Pass seeded names and cases' definitions through `renamed`, then quotes through `revised`."""
    body = _OF_A_CASE.sub(lambda name: to_json(renamed(json.loads(f'"{name[0]}"')))[1:-1], body)
    return _QUOTING.sub(lambda field: field[1] + to_json(revised(json.loads(field[2]))), body)
