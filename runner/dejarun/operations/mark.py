"""Mark runs as failed, one at a time or from a file of labels, and take marks back."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import BeforeValidator

from dejarun.config.secrets import DeploymentRedactor
from dejarun.config.specs.expectations import Expectation
from dejarun.config.yaml.binding import bind
from dejarun.config.yaml.document import decode, parse_document, read_bytes, shown
from dejarun.errors import ConfigError, TraceError
from dejarun.operations.lookup import TraceLookup
from dejarun.spec import OneOrMore, Spec
from dejarun.trace import storage
from dejarun.trace.events import Mark, Trace
from dejarun.trace.storage import marks

S = TypeVar("S", bound=Spec)

_MOST_PROBLEMS = 20
_Expect = Annotated[
    list[Expectation], BeforeValidator(lambda given: [given] if isinstance(given, dict) else given)
]


class Label(Spec):
    """What a person says of one run."""

    id: str
    reason: str = ""
    call: int | None = None
    match: OneOrMore[str] = []
    expect: _Expect = []


class _Expectations(Spec):
    expect: _Expect


class Marking(NamedTuple):
    """A mark that is checked and redacted, and the copy of a trace that it is for."""

    location: str
    trace: Trace
    mark: Mark
    hid_a_value: bool  # redaction changed what it expects


def mark(traces: TraceLookup, locations: Sequence[str], label: Label) -> list[Marking]:
    """Mark each of these copies of one trace."""
    return _apply(list(_markings(traces, locations, label)))


def mark_from(traces: TraceLookup, file: Path) -> list[Marking]:
    """All the labels in a JSON Lines file, or none if any has a problem."""
    markings: list[Marking] = []
    problems: list[str] = []
    for number, line in enumerate(decode(read_bytes(file), file).split("\n"), 1):
        try:
            if line.strip():
                label = label_in(line)
                markings += _markings(traces, traces.with_id(label.id.strip()), label)
        except (ConfigError, TraceError) as error:
            problems += (f"{shown(file)}:{number}: {each}" for each in str(error).split("\n"))
    if problems:
        more = len(problems) - _MOST_PROBLEMS
        rest = [f"... and {more:,} more."] if more > 0 else []
        raise ConfigError("\n".join([*problems[:_MOST_PROBLEMS], *rest, "Nothing was marked."]))
    if not markings:
        raise ConfigError(f"{shown(file)} holds no label. Give one JSON object on each line.")
    return _apply(markings)


def unmark(locations: Sequence[str], call: int | None = None) -> list[Trace]:
    """Take back a trace's marks, or those at one call. Gives the copies that had any, as now."""
    read = {location: storage.read(location) for location in locations}
    marked = [at for at in read if any(call in (None, each.call) for each in read[at].marks)]
    for location in marked or locations:
        marks.append(location, read[location], marks.withdrawal(read[location], call))
    return [storage.read(location) for location in marked]


def expectations_in(text: str) -> list[Expectation]:
    """From YAML as a case has it under `expect`: one item, or a list."""
    indented = "".join(f" {line}\n" for line in text.split("\n"))
    return _bound(f"expect:\n{indented}", _Expectations).expect


def label_in(line: str) -> Label:
    try:
        row = json.loads(line, parse_constant=lambda name: None)  # pandas writes NaN for a gap
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise ConfigError(
            'this is not a JSON object. Put one on each line, as in {"id": "3f9a", "call": 4}.'
        )
    given: dict[str, Any] = {key: value for key, value in row.items() if value not in (None, "")}
    if isinstance(expect := given.get("expect"), str):
        given["expect"] = [each.plain() for each in expectations_in(expect)]
    return _bound(json.dumps(given, ensure_ascii=False), Label)


def _bound(text: str, model: type[S]) -> S:
    """As a configuration file is read, but with no variables and no place in the messages."""
    try:
        bound = bind(parse_document(text.replace("${", "$${"), Path("-")), model)
    except ConfigError as error:
        problems = str(error).split("\n")
    else:
        if bound.spec and not bound.problems:
            return bound.spec
        problems = bound.problems
    raise ConfigError("\n".join(problem.partition(": ")[2] for problem in problems))


def _markings(traces: TraceLookup, locations: Sequence[str], label: Label) -> Iterator[Marking]:
    expect = [each.plain() for each in label.expect]
    reason = label.reason.strip() or (label.call and f"call {label.call} was wrong")
    if not (reason or expect or label.call is not None):
        raise ConfigError("Say what went wrong: give a reason, the wrong call, or what to expect.")
    for location in locations:
        trace = traces.read(location)
        given = marks.checked(
            trace, reason or "it did not do what was expected", label.call, label.match, expect
        )
        hidden = marks.redacted(given, trace, DeploymentRedactor(traces.deployment))
        yield Marking(location, trace, hidden, hidden.expect != given.expect)


def _apply(markings: list[Marking]) -> list[Marking]:
    for each in markings:
        marks.append(each.location, each.trace, each.mark)
    return markings
