"""Tasks that say whether a name in the user's code can be imported, and from where."""

import sys
from contextlib import suppress
from difflib import get_close_matches
from pkgutil import resolve_name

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


def imported_files(reference: str) -> list[str]:
    """The file of this name's module, or "" if it has none; then those of all other modules."""
    with suppress(Exception):  # whoever calls it reports that
        resolve_name(reference)
    files = {
        name: file
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] not in ("dejarun", "__main__")
        and isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
    }
    return [files.pop(reference.partition(":")[0], ""), *files.values()]
