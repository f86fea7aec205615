"""MCP servers: what they list, compared by meaning."""

import json
import sys
from contextlib import closing

import pytest

from dejarun.canary.mcp import compare_listings
from tests.frameworks import crm_server
from tests.support.asgi import serve_app
from tests.support.forked import Parent
from tests.support.http import Response
from tests.support.runs import python

# It speaks the protocol by hand, one tool to a page.
SERVER = """
import json, sys
state = json.load(open("server.json"))
for message in map(json.loads, sys.stdin):
    page = int((message.get("params") or {}).get("cursor") or 0)
    more = {"nextCursor": str(page + 1)} if state["tools"][page + 1 :] else {}
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}, "prompts": {}},
            "serverInfo": {"name": "crm", "version": "1"},
            "instructions": state["instructions"],
        },
        "tools/list": {"tools": state["tools"][page : page + 1], **more},
        "prompts/list": {"prompts": state["prompts"]},
    }.get(message["method"])
    print(message["method"], file=open("asked", "a"))
    answer = {"result": result} if result else {"error": {"code": -32601, "message": "no"}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)
"""
TEXT, NULL = {"type": "string"}, {"type": "null"}


@pytest.fixture(scope="module")
def _parent_of_workers():
    with closing(Parent("httpx", "mcp", "mcp.client.sse", "mcp.client.streamable_http")) as parent:
        yield parent


def taking(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def test_every_page_is_listed_and_nothing_is_called(watch):
    tools = [{"name": name, "inputSchema": taking(password=TEXT)} for name in "abc"]
    tools[1] |= {"annotations": {"readOnlyHint": True}, "description": "Ask mia@shop.com."}
    state = {"instructions": "Be brief.", "tools": tools, "prompts": [{"name": "hello"}]}

    def verdict(**changes):
        watch.write("server.json", json.dumps(state | changes))
        return watch.verdict()

    watch.write("server.py", SERVER)
    watch.write("server.json", json.dumps(state))
    watch.start_with({"mcp": {"command": [sys.executable, "server.py"]}})
    assert b"mia@" not in watch.baseline.read_bytes()
    assert verdict(tools=[*tools[::-1], tools[0] | {"name": "d"}]) == ("pass", ["tool_added"])
    assert verdict(prompts=[{"name": "hello"}, {"name": "bye"}]) == ("pass", ["prompt_added"])
    edited = [tools[0] | {"inputSchema": taking(password={"type": "integer"})}]
    edited.append(tools[1] | {"annotations": {}})
    assert verdict(tools=edited, instructions="Be long.", prompts=[]) == (
        "fail",
        [
            *("description_changed", "parameter_retyped", "read_only_withdrawn"),
            *("tool_removed", "prompt_removed"),
        ],
    )
    assert watch.findings[0]["detail"] == "- Be brief.\n+ Be long."
    added = [*edited, tools[0] | {"name": "new one"}]
    assert "tool_added" in verdict(tools=added)[1]
    watch.accept(watch.findings[-1])
    assert watch.verdict() == ("fail", ["parameter_retyped", "read_only_withdrawn", "tool_removed"])
    watch.accept()
    assert watch.verdict() == ("pass", [])
    assert "tools/call" not in (watch.root / "asked").read_text()
    watch.write("server.py", "raise SystemExit")
    assert watch.verdict() == ("fail", ["mcp_failed"])


@pytest.mark.parametrize(
    ("cursor", "pages"),
    [
        ('{"nextCursor": "0"}', 2),  # it never moves
        ('{"nextCursor": ""} if not page else {}', 2),  # an empty cursor is a cursor
    ],
)
def test_paging_ends_where_the_server_does_and_prompts_need_not_be_served(watch, cursor, pages):
    server = SERVER.replace('"prompts/list"', '"nothing"').replace(
        '{"nextCursor": str(page + 1)} if state["tools"][page + 1 :] else {}', cursor
    )
    watch.write("server.py", server.replace('.get("cursor") or 0', '.get("cursor") == ""'))
    tools = [{"name": name, "inputSchema": taking()} for name in "ab"]
    watch.write("server.json", json.dumps({"instructions": "", "tools": tools, "prompts": []}))
    watch.start_with({"mcp": {"command": [sys.executable, "server.py"]}})
    listed = json.loads(watch.baseline.read_text())["answer"]["sample"]["tools"]
    assert list(listed) == (["a"] if '"0"' in cursor else ["a", "b"])
    assert (watch.root / "asked").read_text().count("tools/list") == pages


def test_a_server_that_traces_show_is_suggested_and_can_be_watched(watch):
    agent = """
        import asyncio, sys, dejarun, mcp

        @dejarun.agent
        async def answer():
            async with mcp.Client(sys.argv[1]) as client:
                await client.list_tools()

        asyncio.run(answer())
    """
    with serve_app(crm_server.build(print).streamable_http_app()) as url:
        assert python(agent, f"{url}/mcp", cwd=watch.root).returncode == 0
        assert "MCP server 127.0.0.1/mcp" in watch.run("canary", "suggest", "--write").out
        watch.record("--samples", "1")
        assert watch.run("run").status == 0
    assert "0 of 1 read" in watch.run("canary", "suggest").out
    assert "unreachable" in watch.run("run").out


def test_a_refusal_and_a_missing_program_read_as_that(site, watch):
    api = site({"/mcp": Response({"error": "the token has expired"}, 401)})
    case = {"mcp": {"url": f"{api.url}/mcp", "headers": {"X-Team": "a"}}}
    watch.define(case, {"name": "two", "mcp": {"command": "no-such-program --stdio"}})
    out = watch.run("canary", "record").out
    assert "access_denied" in out and "the token has expired" in out
    assert "bad_case" in out and '"no-such-program" cannot be started' in out
    assert api.requests[0].headers["x-team"] == "a"


AB = {"type": "string", "enum": ["a", "b"]}
TREE = taking(kids={"type": "array", "items": {"$ref": "#"}})


@pytest.mark.parametrize(
    ("old", "new", "codes"),
    [
        (taking(x={"type": ["string", "null"]}), taking(x={"anyOf": [NULL, TEXT]}), ""),
        (taking(x=TEXT | {"nullable": True}), taking(x={"oneOf": [TEXT, NULL], "title": "X"}), ""),
        (taking(x=AB), taking(x={"anyOf": [{"const": "b"}, {"const": "a"}]}), ""),
        (taking(x=AB), taking(x={"allOf": [{"$ref": "#/$defs/A"}]}) | {"$defs": {"A": AB}}, ""),
        (taking("xy", x=TEXT, y=AB), taking("yx", y=AB, x=TEXT), ""),
        (TREE, TREE | {"title": "Tree"}, ""),
        (taking(x=TEXT), taking(), "!parameter_removed"),
        (taking(x=TEXT), taking("x", x=TEXT), "!parameter_required"),
        (taking(), taking("x", x=TEXT), "!parameter_required"),
        (taking(), taking(x=TEXT), "parameter_added"),
        (taking(x={"type": "number"}), taking(x={"type": "integer"}), "!parameter_retyped"),
        (taking(x={"type": "integer"}), taking(x={"type": "number"}), "schema_changed"),
        (taking(x={"anyOf": [TEXT, NULL]}), taking(x=TEXT), "!parameter_retyped"),
        (taking(x=AB), taking(x={"const": "a"}), "!enum_narrowed"),
        (taking(x=TEXT), taking(x=AB), "!enum_narrowed"),
        (taking(x={"anyOf": [AB, NULL]}), taking(x={"enum": ["a", None]}), "!enum_narrowed"),
        (taking(x=AB), taking(x=TEXT), "schema_changed"),
        (taking(x={"items": taking(y=AB)}), taking(x={"items": taking()}), "!parameter_removed"),
        (taking(x={"maximum": 9}), taking(x={"maximum": 5}), "!limit_tightened"),
        (taking(x=TEXT), taking(x=TEXT | {"description": "Its id."}), "!description_changed"),
    ],
)
def test_schemas_are_compared_by_meaning(old, new, codes):
    found = compare_listings(*({"tools": {"t": {"input": schema}}} for schema in (old, new)))
    assert " ".join("!" * (f.severity == "breaking") + f.code for f in found) == codes
