"""A worker's side of the pipes, and the tasks that only try an import."""

import gc
import importlib
import os
import pkgutil
import sys
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from pkgutil import resolve_name
from typing import Any

import msgspec

from dejarun.workers import interface
from dejarun.workers.interface import types_of
from dejarun.workers.local import imports

_resolve = cache(pkgutil.resolve_name)


def serve(tasks: int, outcomes: int, import_path: str, unconfined: str | None) -> None:
    """Answer tasks until their pipe closes. `unconfined` says why there is no sandbox."""
    _keep_from_children(tasks, outcomes)
    imports.distrust_fresh_caches()
    sys.path.insert(0, import_path)
    del sys.argv[1:]
    worker, finder = os.getpid(), None
    if manifest := os.environ.pop(imports.VARIABLE, None):
        sys.meta_path.insert(0, finder := imports.CommitFinder(manifest))
    with open(tasks, "rb") as incoming, open(outcomes, "wb") as outgoing:
        for count, line in enumerate(incoming):
            function, payload = interface.decode(line)
            reply = _answer(function, payload, unconfined or "")
            if finder and (problem := finder.foreign_code()):
                reply = interface.encode({"failure": "unavailable", "message": problem})
            if os.getpid() != worker:  # the task forked, and this is the copy
                os._exit(0)
            outgoing.write(reply)
            outgoing.flush()
            if count == 1:  # the first task has imported the agent, which stays for good
                gc.freeze()


def _answer(function: str, payload: Any, unconfined: str) -> bytes:
    """Call a function and encode its outcome. With no payload, the function is only imported."""
    try:
        target = _resolve(function)
        if payload is None:
            return interface.encode({"unconfined": unconfined})
        return interface.encode({"value": target(msgspec.convert(payload, types_of(target)[0]))})
    except SystemExit as error:
        message = f"the code called sys.exit({error.code!r})"
        return interface.encode({"failure": "crashed", "message": message})
    except BaseException as error:
        return interface.encode({"failure": "raised", "message": describe(error)})


def describe(error: BaseException) -> str:
    import traceback

    what = "".join(traceback.format_exception_only(error)).strip()
    frames = traceback.extract_tb(error.__traceback__)
    importing = (
        os.path.dirname(__file__),
        os.path.dirname(importlib.__file__),
        pkgutil.__file__,
        "<",
    )
    inner = [frame for frame in frames if not frame.filename.startswith(importing)]
    return f"{what} (at {inner[-1].filename}:{inner[-1].lineno})" if inner else what


def _keep_from_children(*pipes: int) -> None:
    """Keep the pipes from child processes.

    A child that held a pipe open would make the worker's crash look like a hang.
    """

    def disconnect() -> None:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for pipe in pipes:
            os.dup2(nowhere, pipe, inheritable=False)
        os.close(nowhere)

    for pipe in pipes:
        os.set_inheritable(pipe, False)
    os.register_at_fork(after_in_child=disconnect)


def import_problem(reference: str) -> str | None:
    """What is wrong and what to do about it, if anything."""
    from dejarun.boundary.guard import denials
    from dejarun.boundary.harness import prepare_worker

    prepare_worker()
    module, _, name = reference.partition(":")
    before = denials.so_far()
    try:
        found = resolve_name(reference)
    except Exception as error:
        if denial := denials.behind(error, before):
            return denial.describe()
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
    from dejarun.boundary.harness import prepare_worker

    prepare_worker()
    with suppress(Exception):  # whoever calls it reports that
        resolve_name(reference)
    return getattr(sys.modules.get(reference.partition(":")[0]), "__file__", None) or ""
