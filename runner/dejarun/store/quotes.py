"""Changes the texts that may quote a trace, in the JSON of a stored record or a report."""

import json
import re
from collections.abc import Callable

from dejarun.store.tables import to_json

Revise = Callable[[str], str]

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_KEY = r'"(?:message|detail|remedy|failure|impact_detail|summary|headline|evidence|lead|reason)":'
# An eval's notes keep the account of a drop's cause second in a list.
_CAUSE = r'"(?:pass_rate|left_recording|first_action)[\w. ]*":\[(?:null|"\w+"),'
_QUOTING = re.compile(f"({_KEY}|{_CAUSE})({_STRING})")
_SEED_NAME = re.compile(r"seed/(?:[\w-]|\\u[0-9a-f]{4})+-[0-9a-f]{8}")


def revise_json(body: str, revised: Revise, renamed: Revise) -> str:
    """Pass each seeded case's name through `renamed`, and then each quote through `revised`."""
    body = _SEED_NAME.sub(lambda name: to_json(renamed(json.loads(f'"{name[0]}"')))[1:-1], body)
    return _QUOTING.sub(lambda field: field[1] + to_json(revised(json.loads(field[2]))), body)
