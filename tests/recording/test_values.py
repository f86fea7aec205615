import enum
import json
import math
import subprocess
import sys
import urllib.error
from collections import Counter, OrderedDict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import PurePosixPath
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import httpx
import pydantic
import pytest

import dejarun
from tests.support.runs import diverges, lines, recorded, replayed


class Size(enum.Enum):
    SMALL = "s"


class Point(NamedTuple):
    x: int
    y: float


@dataclass(frozen=True)
class Line:
    price: Decimal
    tags: frozenset = field(default_factory=frozenset)


class Order(pydantic.BaseModel):
    order_id: str = pydantic.Field(alias="id")
    lines: list[Line] = []
    placed: date | None = None


VALUES = [
    Line(Decimal("1.10"), frozenset({"a", 1})),
    Order(id="A-1", lines=[Line(Decimal(2))], placed=date(2026, 1, 5)),
    Point(1, 2.0),
    Size.SMALL,
    b"\xff\x00\x80",
    b"text",
    bytearray(b"\x00"),
    datetime(2026, 1, 5, 9, 30),
    datetime(2026, 1, 5, tzinfo=UTC),
    datetime(2026, 11, 1, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York")),
    time(9, 30),
    timedelta(days=-1, microseconds=5),
    UUID(int=7),
    PurePosixPath("/a/b"),
    (1, (2, [3])),
    {1, 2},
    deque([1]),
    OrderedDict(b=1, a=2),
    Counter("aab"),
    {1: "a", "1": "b", (1, 2): None, None: True, 2.5: 0},
    {"$tuple": [1], "$key:1": 2},
    {"$object": "Order"},
    "lone \ud800 and \\ud800",
    {"\udc00": "key"},
    [math.inf, -math.inf, -0.0, 1.0, 1e300, True, 1],
    [2**64, -(2**64), 10**30],
    1 + 2j,
    "\u2028\x00\x85\r\n",
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: ascii(value)[:30])
def test_a_value_comes_back_the_same_as_argument_result_and_input(path, value):
    ran = []

    @dejarun.tool(effect="read")
    def echo(given):
        ran.append(given)
        return given

    agent = dejarun.agent(lambda given: echo(given))
    recorded(path, agent, value)
    again = replayed(path, agent)
    assert (type(again), len(ran)) == (type(value), 1)
    assert again == value
    assert isinstance(value, set | Line) or repr(again) == repr(value)


def test_nan_and_an_integer_too_long_to_print_come_back(path):
    get = dejarun.tool(effect="read")(lambda: (math.nan, 7**9000))
    recorded(path, get)
    nan, huge = replayed(path, get)
    assert math.isnan(nan) and huge == 7**9000


def test_a_class_defined_in_a_function_is_rebuilt_from_the_annotation(path):
    @dataclass
    class Parcel:
        eta: date

    @dejarun.tool(effect="read")
    def track() -> list[Parcel]:
        return [Parcel(date(2026, 1, 5))]

    assert recorded(path, track) == replayed(path, track)


def test_arguments_are_saved_before_the_tool_changes_them_and_results_before_the_agent_does(path):
    @dejarun.tool(effect="read")
    def drain(items):
        return [items.pop() for _ in range(len(items))]

    recorded(path, lambda: drain([1, 2]).clear())
    (call,) = lines(path, "call")
    assert (call["args"], call["result"]) == ({"items": [1, 2]}, [2, 1])


@pytest.mark.parametrize(
    ("before", "after"),
    [(1, 1.0), (1, True), ("1", 1), ([1], (1,)), ([1, 2], [2, 1]), (0.1 + 0.2, 0.3), (b"a", "a")],
)
def test_values_that_only_look_alike_do_not_match(path, before, after):
    take = dejarun.tool(effect="read")(lambda value: None)
    recorded(path, take, before)
    with diverges(path, "unrecorded_call"):
        take(after)


class Declined(Exception):
    def __init__(self, code, *, retry):
        super().__init__(f"declined with {code}")
        self.code, self.retry = code, retry


def caught(work):
    try:
        work()
    except Exception as error:
        return error


REQUEST = httpx.Request("GET", "http://127.0.0.1:9/a")
ERRORS = [
    (KeyError("a"), ["args"]),
    (Declined(51, retry=False), ["code", "retry"]),
    (FileNotFoundError(2, "No such file", "a.txt"), ["errno", "filename"]),
    (caught(lambda: json.loads("{")), ["pos", "msg"]),
    (caught(b"\xff".decode), ["reason", "start"]),
    (caught(lambda: compile("a b", "rule", "eval")), ["msg", "lineno", "text"]),
    (ModuleNotFoundError("no driver", name="driver"), ["name"]),
    (caught(lambda: Order()), []),
    (subprocess.CalledProcessError(2, ["ls"], "out"), ["returncode", "output"]),
    (urllib.error.HTTPError("http://127.0.0.1:9", 404, "Not Found", {}, None), ["code"]),
    (ExceptionGroup("both", [ValueError("a"), KeyError("b")]), ["message"]),
    (caught(httpx.Response(503, request=REQUEST).raise_for_status), []),
]


@pytest.mark.parametrize(("error", "attributes"), ERRORS, ids=[type(e).__name__ for e, _ in ERRORS])
def test_a_tools_exception_comes_back_as_its_type(path, error, attributes):
    @dejarun.tool(effect="read")
    def fails():
        raise error

    recorded(path, caught, fails)
    with dejarun.replay(path):
        again = caught(fails)
    assert again is not error and isinstance(again, type(error))
    assert str(again) == str(error)
    for name in attributes:
        assert getattr(again, name) == getattr(error, name)
    if isinstance(error, httpx.HTTPStatusError):
        assert again.response.status_code == 503


def test_a_trace_never_chooses_what_is_imported_or_constructed(path, tmp_path):
    marker = tmp_path / "made"

    @dejarun.tool(effect="read")
    def get(fail):
        if fail:
            raise Declined(1, retry=True)
        return Point(1, 2)

    recorded(path, lambda: (get(False), caught(lambda: get(True))))
    events = lines(path)
    events[1] |= {"classes": {"Popen": "subprocess"}}
    events[1] |= {"result": {"$object": "Popen", "fields": {"args": ["touch", str(marker)]}}}
    events[2]["error"] |= {"module": "colorsys_not_loaded", "type": "Unheard"}
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    with dejarun.replay(path):
        value, error = get(False), caught(lambda: get(True))
    assert not isinstance(value, subprocess.Popen) and not marker.exists()
    assert (type(error), error.type_name) == (dejarun.RecordedError, "Unheard")
    assert "colorsys_not_loaded" not in sys.modules


def test_keys_and_members_whose_class_is_gone_can_still_be_hashed(path):
    class Frozen(dict):
        def __hash__(self):
            return 1

    @dataclass(frozen=True)
    class Place:
        name: str

    look_up = dejarun.tool(effect="read")(lambda: ({Frozen(a=1)}, {(Place("Oslo"),): 2}))
    with dejarun.record(path):
        look_up()
    with dejarun.replay(path):
        [member], by_place = look_up()
    assert member == {"a": 1}
    assert [(place.name, count) for (place,), count in by_place.items()] == [("Oslo", 2)]
