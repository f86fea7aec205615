"""Tasks that say whether a name in the user's code can be imported, and from where."""

import sys
from contextlib import suppress
from difflib import get_close_matches
from pkgutil import resolve_name

from dejarun.boundary.harness.invoke import prepare_worker
from dejarun.workers.local.child import describe


def import_problem(reference: str) -> str | None:
    """What is wrong and what to do about it, if anything."""
    module, _, name = reference.partition(":")
    try:
        found = resolve_name(reference)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return (
                f'there is no module "{error.name}". '
                "Put it beside config.yaml, or install it in dejarun's environment."
            )
        if isinstance(error, AttributeError) and module in sys.modules:
            close = get_close_matches(name, dir(sys.modules[module]), n=1)
            remedy = f'Did you mean "{close[0]}"?' if close else "Check the name."
            return f'{module} has no "{name}". {remedy}'
        return f"{describe(error)}. Fix that, or set the variables that the import needs."
    return None if callable(found) else "it is not a function. Name one."


def file_of(reference: str) -> str:
    """The file of this name's module, or "" if it cannot be imported."""
    prepare_worker()
    with suppress(Exception):  # whoever calls it reports that
        resolve_name(reference)
    return getattr(sys.modules.get(reference.partition(":")[0]), "__file__", None) or ""
