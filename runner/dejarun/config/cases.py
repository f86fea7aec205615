"""The trace files that a suite's cases stand for."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from dejarun.config.deployment import Job
from dejarun.config.names import on_disk
from dejarun.errors import TraceError
from dejarun.text import composed, forms


def trace_cases(job: Job[Any]) -> list[tuple[str, Path, Any]]:
    """Each case's name, file and spec. Names are unique.

    A pattern that matches nothing stays, as a case whose file cannot be read, so that a suite
    never turns green by losing its traces.
    """
    return [(name, path, job.spec.cases[index]) for index, name, path in numbered_cases(job)]


def numbered_cases(job: Job[Any]) -> list[tuple[int, str, Path]]:
    """The cases that `trace_cases` returns, each with the position of its entry in the file."""
    found = [
        (index, *match)
        for index, case in enumerate(job.spec.cases)
        for match in _expand(case.name, case.trace, job.file.parent)
    ]
    # A file that has an entry of its own is not taken a second time by a glob.
    listed = {path for _, _, path, by_glob in found if not by_glob}
    names: set[str] = set()
    cases = []
    for index, name, path, by_glob in found:
        if by_glob and path in listed and not _says_more(job.spec.cases[index]):
            continue
        unique, copy = name, 1
        while unique in names:
            copy += 1
            unique = f"{name} ({copy})"
        names.add(unique)
        cases.append((index, unique, path))
    return cases


def require_trace(job: Job[Any], case: Any, path: Path) -> None:
    """Raise TraceError, naming the case's line, if its pattern found no file."""
    if os.path.isfile(path):
        return
    index = next(at for at, each in enumerate(job.spec.cases) if each is case)
    keys = ("cases", index, "trace")
    pattern = str(job.written(*keys))
    problem = f'no trace matches "{pattern}". Check the path, which starts from this file.'
    if os.path.isdir(path):
        problem = f'"{pattern}" is a folder. For its traces write "{pattern.rstrip("/")}/*.jsonl".'
    raise TraceError(f"{job.place(*keys)}: {problem}")


def _says_more(case: Any) -> bool:
    return bool(case.model_fields_set - {"trace"})


def _expand(name: str | None, pattern: str, folder: Path) -> Iterator[tuple[str, Path, bool]]:
    plain = os.path.expanduser(pattern.replace("\\", "/"))
    for spelling in (pattern, plain):
        if os.path.isfile(path := on_disk(folder, spelling)):
            yield name or composed(pattern), _absolute(path), False
            return
    for spelling in dict.fromkeys([pattern, plain, *forms(plain)]):
        matches = glob.glob(spelling, root_dir=folder, recursive=True)
        if files := sorted(match for match in matches if not os.path.isdir(folder / match)):
            for file in files:
                label = composed(PurePath(file).as_posix())
                yield f"{name}/{label}" if name else label, _absolute(folder / file), True
            return
    yield name or composed(pattern), _absolute(folder / plain), False


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))
