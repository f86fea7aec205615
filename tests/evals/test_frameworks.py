import asyncio
import shutil

import dejarun
from dejarun.boundary.core.declarations import AdoptedTool
from tests.support.model import calls, says


def test_a_streaming_framework_that_swallows_errors_is_stopped_all_the_same(shop):
    from tests.evals import framework_agents

    shutil.copy(framework_agents.__file__, shop.root)
    shop.script(calls(("find_order", {"order_id": "A-1"})), says("It is paid."))
    for way in ("plain", "socket", "remote"):
        with dejarun.record(shop.root / f"suites/{way}.jsonl"):
            asyncio.run(framework_agents.answer(way))
    shop.model.requests.clear()
    stubs = [{"tool": "find_order", "result": {"state": "lost"}}]
    shop.suite(
        {"trace": "plain.jsonl"},
        {"trace": "plain.jsonl", "stubs": stubs, "expect": [{"says": "it is lost"}]},
        {"trace": "plain.jsonl", "stubs": stubs, "turns": 1, "expect": [{"max_calls": 1}]},
        {"trace": "socket.jsonl"},
        {"trace": "remote.jsonl"},
        agent="framework_agents:answer",
        env={"TRY_IT": "1"},
        timeout="2m",
    )
    shop.script(
        calls(("find_order", {"order_id": "A-2"})),
        lambda body: says(f"It is {body['messages'][-1]['content']}."),
    )
    assert [
        (case.status, *(f.code for f in case.findings if f.code != "passes_by_doing_nothing"))
        for case in shop.evaluate().cases
    ] == [
        ("inconclusive", "left_recording"),
        ("pass",),
        ("pass",),
        ("inconclusive", "network_blocked"),
        ("inconclusive", "remote_tools"),
    ]
    assert len(shop.model.requests) == 4


def test_a_frameworks_tool_may_gain_only_optional_parameters():
    def tool(*required, **more):
        schema = {"properties": {"id": {"type": "string"}, **more}, "required": ["id", *required]}
        return AdoptedTool(lambda **arguments: None, "read", "find", set(), schema)

    recorded, limit = tool().hash, {"type": "integer", "default": 20}
    assert tool(limit=limit).has_grown_from(recorded, {"id"})
    assert not tool("limit", limit=limit).has_grown_from(recorded, {"id"})
    assert not tool(limit=limit, id={"type": "integer"}).has_grown_from(recorded, {"id"})
