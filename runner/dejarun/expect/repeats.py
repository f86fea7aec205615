"""Decide whether a call repeats a marked mistake, by the arguments that the model chose."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from copy import deepcopy
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from dejarun.common.paths import JsonPath, format_path, parse_path
from dejarun.common.text import composed, lazy_pattern
from dejarun.expect.matching import COMMAND_NAME, Fit, Leeway, value_fit
from dejarun.expect.observation import Observation, ObservedCall, texts_in
from dejarun.redaction.stand_ins import IN_TEXT as STAND_IN

_NEAR = 0.7  # the share of their words that two texts have in common
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # scripts that put no space between words
_WORD = lazy_pattern(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_UNSPACED_PROSE = lazy_pattern(rf"[{_UNSPACED}]{{6}}")
_PROSE_NAME = lazy_pattern(
    r"(?:^|_)(?:body|comment|content|description|details|explanation|message|notes?|query"
    r"|question|reason|subject|summary|text|thought|title)$"
)
_STARTS_A_COMMAND = lazy_pattern(
    r"\s*(?:(?:sudo|git|gh|rm|mv|cp|ls|cat|grep|sed|chmod|curl|ssh|docker|kubectl|helm|terraform|aws"
    r"|gcloud|npm|npx|yarn|pip|uv|cargo|python3?|pytest|node|bash|sh|systemctl|psql)\s|[.~]?/"
    r"|(?:SELECT|INSERT|UPDATE|DELETE|DROP|ALTER|CREATE|TRUNCATE|WITH|MATCH)\s"
    r"|(?:insert into|delete from|drop table|alter table|update \S+ set|select .{1,200} from \S+"
    r"(?:;|$| where| join| order| group| limit)))"
)
_SHELL_SYNTAX = lazy_pattern(r"[a-z].*?(?:\s--?[a-z]|&&|\s[|>]\s|\$\(|\w\(.*\)|\w=\S)")
_WITH_A_DIGIT = lazy_pattern(r"#?\w+(?:[-.]\w+)*")
_SMALL_NUMBER = lazy_pattern(r"\d{1,3}(?:\.\d+)?(?:st|nd|rd|th|am|pm|-[a-z]+)?")
_CALL_ID_NAME = lazy_pattern(r"(?:call|tool_?use)_?id$", re.IGNORECASE)
_CALL_ID = lazy_pattern(r"(?:call|toolu|tooluse|pyd_ai)_\w{8}")
_GENERATED = lazy_pattern(r"[0-9a-f]{8}-?(?:[0-9a-f]{4}-?){3}[0-9a-f]{12}|\d{4}-\d\d-\d\d[T ]\d\d:")
_GENERATED_WORD = lazy_pattern(rf"(?:{_GENERATED.pattern})\S*")


class Repeat(IntEnum):
    """Whether a call repeats a marked one."""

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

    @property
    def call(self) -> ObservedCall:
        return ObservedCall(self.tool, self.args, source="recorded", asked=self.asked)


class _Argument(NamedTuple):
    value: Any
    chooser: Literal["model", "code", "unknown"]


_Arguments = dict[JsonPath, _Argument]


def mistake_of(call: ObservedCall, seen: Observation, match: list[str]) -> Mistake:
    return Mistake(call.tool, call.args, call.asked, _output(seen, call.turn), match)


def repeats(mistake: Mistake, call: ObservedCall, seen: Observation) -> tuple[Repeat, list[str]]:
    """Whether a call repeats a mistake, and the names of the arguments that leave it unsure."""
    if not call.is_to(mistake.tool) and not (
        call.source == "asked" and ObservedCall(mistake.tool, None).is_to(call.tool)
    ):
        return Repeat.NO, []
    if call.args == mistake.args:
        return Repeat.YES, []
    found, output = {}, _output(seen, call.turn)
    # The same items in another order are the same mistake.
    names_a_place = any(
        isinstance(step, int) for each in mistake.match for step in parse_path(each)
    )
    for form in (deepcopy,) if names_a_place else (deepcopy, _sorted):
        before = _counted(
            mistake, _arguments(form(mistake.args), form(mistake.asked), mistake.output)
        )
        now = _counted(mistake, _arguments(form(call.args), form(call.asked), output))
        paths = {path: _compare(path, before, now, call.source == "asked") for path in before | now}
        found[min(paths.values(), default=Repeat.YES)] = paths
    verdict = max(found)
    names = (
        format_path(path[:1]) for path, each in found[verdict].items() if each is not Repeat.YES
    )
    return verdict, [name.removeprefix("$.") for name in dict.fromkeys(names)]


def as_pattern(mistake: Mistake) -> dict[str, Any] | None:
    """The `never_calls` pattern that forbids this mistake, or None if no pattern can."""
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
    """Each argument's value and chooser, by path. The model's value wins over the bound one."""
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
    """Decide whether the model or the code chose an argument.

    The model did not ask for this call by name, so the value is looked for in its output.
    """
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
    fit = Fit.NO
    if len(values) == 2:
        one, other = values
        fit = max(value_fit(one, other, Leeway.ALL), value_fit(other, one, Leeway.ALL))
    if fit is Fit.YES or choosers == {"code"}:
        return Repeat.YES
    if any(_is_prose(path, v) for v in values) and not any(_is_command(path, v) for v in values):
        return _compare_prose(*map(str, values)) if len(values) == 2 else Repeat.UNSURE
    may_be_default = only_asked and path not in now and all(isinstance(s, str) for s in path)
    unsure = "model" not in choosers or fit is Fit.MAYBE or may_be_default
    return Repeat.UNSURE if unsure else Repeat.NO


def _compare_prose(one: str, other: str) -> Repeat:
    """Whether two texts are the same mistake.

    Similar texts count as the same, unless an id or a number was swapped for another.
    """
    if not _near(one, other):
        return Repeat.UNSURE
    ours, theirs = _numbers(one), _numbers(other)
    if ours <= theirs or theirs <= ours:
        return Repeat.YES
    has_other_id = not any(map(_SMALL_NUMBER.fullmatch, ours ^ theirs))
    return Repeat.NO if has_other_id else Repeat.UNSURE


def _numbers(text: str) -> set[str]:
    """The words that hold a digit, without stand-ins, times and generated ids."""
    words = _WITH_A_DIGIT.findall(_GENERATED_WORD.sub("", STAND_IN.sub("", text)).casefold())
    return {word for word in words if any(map(str.isdigit, word))}


def _sorted(value: Any, name: str = "") -> Any:
    """A copy with the items of each list in one order. A command's words keep theirs."""
    if isinstance(value, dict):
        return {key: _sorted(item, key) for key, item in value.items()}
    if isinstance(value, list) and not COMMAND_NAME.search(name):
        return sorted(
            map(_sorted, value), key=lambda item: json.dumps(item, sort_keys=True).replace('"', "")
        )
    return value


def _is_prose(path: JsonPath, value: Any) -> bool:
    if not isinstance(value, str) or _is_command(path, value):
        return False
    is_named_so = _PROSE_NAME.search(_last_name(path))
    return bool(len(value.split()) > 2 or is_named_so or _UNSPACED_PROSE.search(value))


def _is_command(path: JsonPath, value: Any) -> bool:
    """Whether a value is a command or code, in which every word matters."""
    name, text = _last_name(path), str(value)[:1000]
    if COMMAND_NAME.search(name) or _STARTS_A_COMMAND.match(text):
        return True
    return not _PROSE_NAME.search(name) and bool(_SHELL_SYNTAX.match(text))


def _last_name(path: JsonPath) -> str:
    return next((step.casefold() for step in reversed(path) if isinstance(step, str)), "")


def _near(one: str, other: str) -> bool:
    ours, theirs = (Counter(_WORD.findall(composed(text).casefold())) for text in (one, other))
    return 2 * (ours & theirs).total() >= _NEAR * (ours.total() + theirs.total())
