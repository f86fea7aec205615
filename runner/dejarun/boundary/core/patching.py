"""Replaces functions that were imported before they could be patched."""

import sys
from collections.abc import Mapping
from types import ModuleType


def replace_everywhere(replacements: Mapping[object, object]) -> None:
    """Replace functions that other modules may have imported by name already."""
    by_id = {id(original): new for original, new in replacements.items()}
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            names.update({k: by_id[id(v)] for k, v in list(names.items()) if id(v) in by_id})
