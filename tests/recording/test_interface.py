import asyncio
import inspect

import pytest

import dejarun
from tests.support.runs import python


def test_the_exported_names():
    functions = "agent tool record replay now uuid4 rng current_run tag fail mark memory configure"
    errors = "DejarunError Divergence StaleTrace TraceError ConfigError RecordedError"
    assert sorted(dejarun.__all__) == sorted(f"{functions} {errors}".split())


def test_importing_loads_no_heavy_library_and_patches_nothing():
    ran = python("""
        import sys, threading
        start = threading.Thread.start
        import dejarun
        assert threading.Thread.start is start
        print(*sys.modules)
    """)
    loaded = set(ran.stdout.split())
    assert "dejarun" in loaded, ran.stderr
    heavy = "httpx pydantic yaml sqlalchemy typer rich asyncio fsspec requests time_machine"
    assert loaded.isdisjoint([*heavy.split(), "dejarun.config", "dejarun.store"])


@pytest.mark.parametrize("decorator", [dejarun.tool(effect="read"), dejarun.agent])
def test_a_function_keeps_its_kind_name_and_signature(decorator):
    def plain(city: str, days: int = 1) -> str:
        """The forecast."""
        return city * days

    async def coroutine():
        return 1

    def generator():
        yield 1

    async def async_generator():
        yield 1

    wrapped = decorator(plain)
    assert (wrapped.__name__, wrapped.__doc__, wrapped("a", 2)) == ("plain", "The forecast.", "aa")
    assert inspect.signature(wrapped) == inspect.signature(plain)
    assert inspect.iscoroutinefunction(decorator(coroutine))
    assert asyncio.run(decorator(coroutine)()) == 1
    assert inspect.isgeneratorfunction(decorator(generator))
    assert inspect.isasyncgenfunction(decorator(async_generator))


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: dejarun.tool(lambda: 1), 'needs effect="read"'),
        (lambda: dejarun.tool(effect="delete"), "it is a write"),
        (lambda: dejarun.tool(effect="read", stub=1), "only a write takes stub"),
        (lambda: dejarun.tool(effect="write", replay_at="http"), "only on a read"),
        (lambda: dejarun.tool(effect="read", ignore="idd")(lambda id: 1), "There are: id"),
        (lambda: dejarun.tool(effect="read")(object()), "below a framework's decorator"),
        (lambda: dejarun.agent("support"), "keywords only"),
        (lambda: dejarun.configure(retention="soon"), "retention"),
        (lambda: dejarun.configure(redact={"patterns": ["(?<=a)b"]}), "RE2"),
        (lambda: dejarun.configure(redact=False), "always apply"),
        (lambda: dejarun.configure(max_bytes="1MB"), "number of bytes"),
        (lambda: dejarun.replay("a", mode="loose").__enter__(), "max_misses"),
        (lambda: dejarun.replay("a", max_misses=1).__enter__(), "go together"),
    ],
)
def test_a_wrong_argument_is_refused_with_its_remedy(mistake, remedy):
    with pytest.raises(dejarun.ConfigError, match=remedy):
        mistake()
