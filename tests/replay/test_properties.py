"""Generated runs. The examples are the same on every machine."""

import json
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import dejarun
from tests.support.runs import recorded, replayed

seeded = settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)

text = st.text(st.characters(exclude_characters="@:="), max_size=8)
keys = st.none() | st.integers() | text | st.sampled_from(["$set", "$key:", "$shared"])
leaves = st.one_of(
    keys,
    st.booleans(),
    st.floats(allow_nan=False),
    st.binary(max_size=6),
    st.datetimes(),
    st.decimals(allow_nan=False),
)
values = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(keys, inner, max_size=3)
        | st.sets(keys, max_size=3)
    ),
    max_leaves=6,
)
EFFECTS = ("read", "write", "model")
steps = st.tuples(st.sampled_from(EFFECTS), st.integers(0, 1) | values, values, st.booleans())
programs = st.lists(steps, min_size=1, max_size=6)

answers = []


def make_tool(effect):
    @dejarun.tool(effect=effect, name=f"generated_{effect}")
    def tool(argument):
        value, raises = answers.pop()  # empty in a replay, where no body may run
        if raises:
            raise LookupError("generated", value)
        return value

    return tool


TOOLS = {effect: make_tool(effect) for effect in EFFECTS}


def perform(program):
    seen = []
    for effect, argument, *_ in program:
        try:
            seen.append(TOOLS[effect](argument))
        except LookupError as error:
            seen.append(error.args)
    return seen


def record(path, program):
    answers[:] = [step[2:] for step in reversed(program)]
    return recorded(path, perform, program)


@seeded
@given(programs)
def test_any_run_replays_against_itself(path, program):
    assert record(path, program) == replayed(path, lambda: perform(program), dry_run=True)


@seeded
@given(programs, st.data())
def test_any_single_change_diverges(path, program, data):
    record(path, program)
    at = data.draw(st.integers(0, len(program) - 1))
    before, step, after = program[:at], program[at], program[at + 1 :]
    change = data.draw(st.sampled_from(["drop", "repeat", "argument", "tool", "swap"]))
    if change == "argument":
        argument = data.draw(values.filter(lambda value: value != step[1]))
        changed = [*before, (step[0], argument), *after]
    elif change == "tool":
        changed = [*before, (EFFECTS[EFFECTS.index(step[0]) - 1], step[1]), *after]
    elif change == "swap":
        assume(after and "write" in (step[0], after[0][0]) and step[:2] != after[0][:2])
        changed = [*before, after[0], step, *after[1:]]
    else:
        changed = [*before, *[step] * (2 if change == "repeat" else 0), *after]
    with pytest.raises(dejarun.Divergence):
        replayed(path, lambda: perform(changed), dry_run=True)


SECRET = "Zq81LmN0pQrStUv4"
planted = st.sampled_from(
    [
        f"{SECRET}@shop.com",
        f"sk-{SECRET}",
        f"Bearer {SECRET}",
        f"https://app:{SECRET}@db.internal/",
        f"?access_token={SECRET}",
        json.dumps({"password": SECRET}),
    ]
)
WRAPPINGS = [
    json.dumps,
    repr,
    lambda inner: json.dumps({"note": inner}, ensure_ascii=False),
    lambda inner: quote(inner, errors="replace"),
]
CARRIERS = [
    str,
    lambda inner: inner.encode(errors="replace"),
    lambda inner: {inner: None},
    lambda inner: ({inner},),
]


@settings(seeded, max_examples=400)
@given(
    planted,
    st.tuples(text, st.sampled_from(" \n\t(<"), text),
    st.lists(st.sampled_from(WRAPPINGS), max_size=3),
    st.sampled_from(CARRIERS),
    st.sampled_from(EFFECTS),
    st.booleans(),
)
def test_no_planted_secret_reaches_the_file(path, secret, around, wrappings, carry, effect, raises):
    value = f"{around[0]}{around[1]}{secret} {around[2]}"
    for wrap in wrappings:
        value = wrap(value)
    program = [(effect, carry(value), carry(value), raises)]
    record(path, program)
    assert SECRET not in path.read_text()
    replayed(path, lambda: perform(program), dry_run=True)
