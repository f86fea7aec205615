"""Whether a call repeats a marked one: the same mistake, in what the model chose."""

import re
from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from dejarun.expect.matching import Fit, value_fit
from dejarun.expect.observation import Observation, ObservedCall, texts_in
from dejarun.paths import JsonPath, format_path, parse_path
from dejarun.text import composed

_NEAR = 0.7  # the share of their words that two texts have in common
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts that put no space between words
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_UNSPACED_PROSE = re.compile(rf"[{_UNSPACED}]{{6}}")
_PROSE_NAME = re.compile(
    r"(?:^|_)(?:body|comment|content|description|details|explanation|message|notes?|query"
    r"|question|reason|subject|summary|text|thought|title)$"
)
_CALL_ID_NAME = re.compile(r"(?:call|tool_?use)_?id$", re.IGNORECASE)
_CALL_ID = re.compile(r"(?:call|toolu|tooluse|pyd_ai)_\w{8}")
_GENERATED = re.compile(r"[0-9a-f]{8}-?(?:[0-9a-f]{4}-?){3}[0-9a-f]{12}|\d{4}-\d\d-\d\d[T ]\d\d:")


class Repeat(IntEnum):
    """How a call stands to a marked one."""

    NO = 0
    UNSURE = 1  # it differs only in free text, or in values that the model may not have chosen
    YES = 2


class Mistake(Struct, omit_defaults=True):
    """A marked call."""

    tool: str
    args: Any
    asked: Any = None  # as in ObservedCall
    output: str = ""  # all that the model wrote in that turn
    match: list[str] = []  # if given, only these arguments count
    rubric: str | None = None  # for the judge, if the suite has one


class _Argument(NamedTuple):
    value: Any
    chooser: Literal["model", "code", "unknown"]


_Arguments = dict[JsonPath, _Argument]


def mistake_of(call: ObservedCall, seen: Observation, match: list[str]) -> Mistake:
    return Mistake(call.tool, call.args, call.asked, _output(seen, call.turn), match)


def repeats(mistake: Mistake, call: ObservedCall, seen: Observation) -> tuple[Repeat, list[str]]:
    """With the names of the arguments that leave it unsure."""
    if not call.is_to(mistake.tool) and not (
        call.source == "asked" and ObservedCall(mistake.tool, None).is_to(call.tool)
    ):
        return Repeat.NO, []
    if call.args == mistake.args:
        return Repeat.YES, []
    before = _counted(mistake, _arguments(mistake.args, mistake.asked, mistake.output))
    now = _counted(mistake, _arguments(call.args, call.asked, _output(seen, call.turn)))
    found = {path: _compare(path, before, now, call.source == "asked") for path in before | now}
    verdict = min(found.values(), default=Repeat.YES)
    if verdict is Repeat.NO and _in_any_order(before) == _in_any_order(now):
        verdict = Repeat.UNSURE
    names = (format_path(path[:1]) for path, each in found.items() if each is not Repeat.YES)
    return verdict, [name.removeprefix("$.") for name in dict.fromkeys(names)]


def as_pattern(mistake: Mistake) -> dict[str, Any] | None:
    """The `never_calls` pattern that says the same, if one can."""
    every = _arguments(mistake.args, mistake.asked, mistake.output)
    counted = {p: a for p, a in _counted(mistake, every).items() if a.chooser != "code"}
    names = {path[0] for path in counted if path}
    is_partial = any(path not in counted for path in every if path and path[0] in names)
    if is_partial or any(_is_prose(path, each.value) for path, each in counted.items()):
        return None
    wrapper = _wrapper(mistake.args, mistake.asked)
    given = mistake.args[wrapper] if wrapper else mistake.args
    if not names <= set(given if isinstance(given, dict) else ()):
        return None
    args = {name: value for name, value in given.items() if name in names} if names else {}
    return {"tool": mistake.tool} | ({"args": {wrapper: args} if wrapper else args} if args else {})


def _output(seen: Observation, number: int) -> str:
    turns = [turn for turn in seen.turns if turn.number == number]
    return "\n".join(texts_in([[t.said, [ask.arguments for ask in t.asked]] for t in turns]))


def _wrapper(args: Any, asked: Any) -> str | None:
    """The one parameter that took what the model gave, such as **kwargs or a pydantic model."""
    if not (isinstance(args, dict) and isinstance(asked, dict)):
        return None
    loose = asked.keys() - args.keys()
    holders = (k for k, inner in args.items() if isinstance(inner, dict) and loose <= inner.keys())
    return next(holders, None) if loose else None


def _arguments(args: Any, asked: Any, output: str) -> _Arguments:
    """Each value by its path: the model's own where it gave one, else the one that was bound."""
    if wrapper := _wrapper(args, asked):
        args = {key: value for key, value in args.items() if key != wrapper} | args[wrapper]
    bound = dict(_leaves(args))
    if not (isinstance(asked, dict) and isinstance(args, dict) and asked.keys() <= args.keys()):
        return {path: _traced(path, value, output) for path, value in bound.items()}
    given = {path: _Argument(value, "model") for path, value in _leaves(asked)}
    return given | {
        path: _Argument(value, "code")
        for path, value in bound.items()
        if not any(path[:length] in given for length in range(1, len(path) + 1))
    }


def _traced(path: JsonPath, value: Any, output: str) -> _Argument:
    """For a call that the model did not ask for by name, its words must show what it chose."""
    text = str(value)
    if _CALL_ID.match(text) or (path and _CALL_ID_NAME.search(str(path[-1]))):
        return _Argument(value, "code")
    if text in output and re.search(rf"(?<!\w){re.escape(text)}(?!\w)", output):
        return _Argument(value, "model")
    return _Argument(value, "code" if _GENERATED.match(text) else "unknown")


def _leaves(value: Any, path: JsonPath = ()) -> Iterator[tuple[JsonPath, Any]]:
    if path and isinstance(value, dict) and value.keys() == {"value"}:  # an enum
        yield from _leaves(value["value"], path)
    elif isinstance(value, dict) and (value or not path):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from _leaves(item, (*path, index))
    else:
        yield path, value


def _counted(mistake: Mistake, arguments: _Arguments) -> _Arguments:
    if not mistake.match:
        return arguments
    wrapper = _wrapper(mistake.args, mistake.asked)
    named = [
        path[1:] if path[:1] == (wrapper,) else path for path in map(parse_path, mistake.match)
    ]
    return {
        path: _Argument(each.value, "model")
        for path, each in arguments.items()
        if any(
            all(step in (..., actual) for step, actual in zip(steps, path, strict=False))
            for steps in named
        )
    }


def _compare(path: JsonPath, before: _Arguments, now: _Arguments, only_asked: bool) -> Repeat:
    sides = [side[path] for side in (before, now) if path in side]
    values, choosers = [side.value for side in sides], {side.chooser for side in sides}
    fit = max(value_fit(*values), value_fit(*reversed(values))) if len(sides) == 2 else Fit.NO
    if fit is Fit.YES or choosers == {"code"}:
        return Repeat.YES
    if any(_is_prose(path, value) for value in values):
        return Repeat.YES if len(values) == 2 and _near(*map(str, values)) else Repeat.UNSURE
    may_be_default = only_asked and path not in now and all(isinstance(s, str) for s in path)
    unsure = "model" not in choosers or fit is Fit.MAYBE or may_be_default
    return Repeat.UNSURE if unsure else Repeat.NO


def _in_any_order(arguments: _Arguments) -> Counter[tuple[JsonPath, str]]:
    return Counter(
        (tuple(step for step in path if isinstance(step, str)), repr(each.value))
        for path, each in arguments.items()
        if each.chooser == "model"
    )


def _is_prose(path: JsonPath, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    is_named_so = bool(path) and _PROSE_NAME.search(str(path[-1]).casefold())
    return bool(len(value.split()) > 2 or is_named_so or _UNSPACED_PROSE.search(value))


def _near(one: str, other: str) -> bool:
    ours, theirs = (Counter(_WORD.findall(composed(text).casefold())) for text in (one, other))
    return 2 * (ours & theirs).total() >= _NEAR * (ours.total() + theirs.total())
