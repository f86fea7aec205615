"""Which tool a call is to, and what it was given."""

from functools import wraps

import pytest

import dejarun
from tests.support.runs import diverges, recorded, replayed


class Orders:
    @dejarun.tool(effect="read")
    def fetch(self, key: int):
        return "order"


class Users:
    @dejarun.tool(effect="read")
    def fetch(self, key: int):
        return "user"


class Stock:
    @dejarun.tool(effect="read")
    def fetch(self, sku: str):
        return "stock"


def test_methods_of_one_name_each_get_their_own_answers(path):
    recorded(path, lambda: [Orders().fetch(1), Users().fetch(1), Stock().fetch("a")])
    again = replayed(path, lambda: [Stock().fetch("a"), Users().fetch(1), Orders().fetch(1)])
    assert again == ["stock", "user", "order"]


def test_one_does_not_pass_for_another(path):
    recorded(path, Orders().fetch, 1)
    with diverges(path, "unrecorded_call") as caught:
        Users().fetch(1)
    assert "Orders.fetch and not" in str(caught.value)


def test_a_tool_that_has_moved_still_matches(path):
    recorded(path, Orders().fetch, 1)
    path.write_text(path.read_text().replace("Orders.fetch", "Purchases.fetch"))
    assert replayed(path, lambda: Orders().fetch(1)) == "order"


def with_options(function):
    @wraps(function)
    def wrapper(sku, retries=0, *, fresh=False):
        return function(sku)

    return wrapper


def test_arguments_that_a_decorator_adds_are_passed_on_and_recorded(path):
    ran = []

    @dejarun.tool(effect="write")
    @with_options
    def reserve(sku):
        ran.append(sku)

    @dejarun.agent
    @with_options
    def agent(sku):
        reserve(sku, 2, fresh=fresh)

    fresh = True
    recorded(path, agent, "a", 3, fresh=True)
    replayed(path, agent, dry_run=True)
    fresh = False
    with diverges(path, "unrecorded_call", dry_run=True):
        agent("a", 3, fresh=True)
    assert ran == ["a"]


def test_a_call_that_does_not_fit_raises_what_it_would_unrecorded(path):
    def attempt():
        with pytest.raises(TypeError) as caught:
            Orders().fetch(1, colour="red")
        return str(caught.value)

    assert recorded(path, attempt) == replayed(path, attempt) == attempt()


@pytest.mark.parametrize("changed", ["prompt", "model"])
def test_a_model_tool_does_not_hide_a_new_prompt_or_model(path, changed):
    ask = dejarun.tool(effect="model", name="ask")(lambda question: "Hello.")

    def agent(**declared):
        return dejarun.agent(**{"prompt": "Be brief.", "model": "m-1"} | declared)(
            lambda: ask("Hi")
        )

    recorded(path, agent())
    replayed(path, agent())
    with diverges(path, "declaration_changed") as caught:
        agent(**{changed: "other"})()
    assert caught.value.findings[0].cause == changed
    with dejarun.replay(path, mode="loose", max_misses=1) as run:
        agent(**{changed: "other"})()
    assert run.misses == 1


def test_an_exception_keeps_its_cause(path):
    @dejarun.tool(effect="read")
    def look_up():
        raise LookupError("no answer") from TimeoutError("slow")

    def cause():
        with pytest.raises(LookupError) as caught:
            look_up()
        return repr(caught.value.__cause__)

    assert recorded(path, cause) == replayed(path, cause) == "TimeoutError('slow')"
