"""Recording beside libraries that patch threads and clients too, in either order of start-up."""

import pytest

from dejarun.trace.reader import read_trace
from tests.support.http import serve
from tests.support.runs import python

NEIGHBOURS = {
    "sentry": """
import sentry_sdk
sentry_sdk.init(URL.replace("//", "//public@") + "/1", traces_sample_rate=1.0)
""",
    "opentelemetry": """
import importlib, os
os.environ.pop("OTEL_SDK_DISABLED")
from opentelemetry import sdk, trace
from opentelemetry.sdk.trace import TracerProvider
trace.set_tracer_provider(TracerProvider())
for name in ("HTTPXClient", "Requests", "Threading", "URLLib", "URLLib3"):
    module = "opentelemetry.instrumentation." + name.lower().removesuffix("client")
    getattr(importlib.import_module(module), name + "Instrumentor")().instrument()
""",
    "gevent": """
from gevent import monkey
monkey.patch_all(ssl=False)
""",
}
AGENT = """
import dejarun

@dejarun.tool(effect="write")
def note(text):
    print(" ran ", end="")  # one write, as two threads get here at once

@dejarun.agent
def answer(name):
    import httpx, requests, threading, urllib.request
    from concurrent.futures import ThreadPoolExecutor
    thread = threading.Thread(target=note, args=[name])
    thread.start(), thread.join()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(httpx.get, f"{URL}/{name}", verify=False).result()
    if "gevent" in sys.modules:
        sys.modules["gevent"].spawn(requests.get, f"{URL}/{name}").get()
    else:
        requests.get(f"{URL}/{name}")
    return urllib.request.urlopen(f"{URL}/{name}").read().decode()
"""
TALK = """
import glob, threading
threads = [threading.Thread(target=answer, args=[name]) for name in ("ann", "bob")]
[thread.start() for thread in threads], [thread.join() for thread in threads]
for path in glob.glob("traces/*.jsonl"):
    with dejarun.replay(path, dry_run=True) as run:
        print(answer(*run.args))
"""


@pytest.mark.parametrize("first", ["dejarun", "neighbour"])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_each_run_has_its_own_calls_and_replays(name, first, tmp_path, traces):
    parts = [AGENT, NEIGHBOURS[name]][:: 1 if first == "dejarun" else -1]
    with serve(lambda request: request.path) as server:
        source = "".join(["import sys\nURL = sys.argv[1]\n", *parts, TALK])
        ran = python(source, server.url, cwd=tmp_path)
    assert sorted(ran.stdout.split()) == ["/ann", "/bob", "ran", "ran"], ran.stderr
    assert sum(request.method == "GET" for request in server.requests) == 6
    for trace in map(read_trace, traces.glob("*.jsonl")):
        own = trace.input.arguments["name"]
        assert [own in str(call.args) for call in trace.calls] == [True] * 4


def test_a_method_that_wrapt_has_wrapped_still_gives_it_the_instance(path):
    source = """
        import sys, dejarun, wrapt
        from langchain_core.tools import BaseTool, Tool

        def trace(run, tool, args, kwargs):
            print(tool.name)
            return run(*args, **kwargs)

        wrapt.wrap_function_wrapper(BaseTool, "run", trace)
        agent = dejarun.agent(tools={})(lambda: Tool("shout", lambda it: it.upper(), "").run("a"))
        with dejarun.record(sys.argv[1]):
            print(agent())
    """
    ran = python(source, path)
    assert ran.stdout.split() == ["shout", "A"], ran.stderr
    assert [call.name for call in read_trace(path).calls] == ["shout"]
