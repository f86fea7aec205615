"""What differs between the oldest and newest versions in the table, which both run these tests."""

import asyncio
import sys
from contextlib import asynccontextmanager
from importlib import metadata
from pathlib import Path

import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client

import dejarun
from dejarun.boundary.hooks.policy import SUPPORTED
from dejarun.trace.reader import read_trace
from tests.heavy.test_changed_libraries import FIRST_MCP, check_renaming
from tests.support.asgi import serve_app
from tests.support.runs import diverges, recorded

ROOT = Path(__file__).parents[2]
SERVER = """
try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer
till = MCPServer("till", log_level="CRITICAL")

def note(line):
    with open({ledger!r}, "a") as ledger:
        print(line, file=ledger)
    return line

@till.tool()
def get_order(order_id: str) -> str:
    return note(f"found {{order_id}}")

@till.tool()
def refund(order_id: str) -> str:
    return note(f"refunded {{order_id}}")

if __name__ == "__main__":
    till.run()
"""


@pytest.mark.parametrize(("file", "end"), [(".ci/oldest.txt", 1), ("constraints.txt", 2)])
def test_the_table_names_the_versions_that_are_tested(file, end):
    pins = dict(
        it.split()[0].split("==") for it in (ROOT / file).read_text().splitlines() if "==" in it
    )
    docs = (ROOT / "docs/frameworks/README.md").read_text()
    for row in SUPPORTED.values():
        assert pins[row[0]].split(".")[:2] == row[end].split(".")
        assert "| {} | {} | {} |".format(*row) in docs


@pytest.fixture(params=["stdio", "http"])
def till(request, tmp_path):
    """Yields a function that opens a session, and one that reads what the server did."""
    dejarun.configure(mcp={"till": {"read": ["get_*"]}})
    source = SERVER.format(ledger=str(tmp_path / "ledger"))
    exec(source, names := {"__name__": "till"})

    @asynccontextmanager
    async def session():
        program = mcp.StdioServerParameters(command=sys.executable, args=["-c", source])
        is_http = request.param == "http"
        opened = streamable_http_client(f"{url}/mcp") if is_http else mcp.stdio_client(program)
        async with opened as streams, mcp.ClientSession(*streams[:2]) as client:
            assert len(streams) == 2 + (is_http and metadata.version("mcp") < "2")
            await client.initialize()
            yield client

    with serve_app(names["till"].streamable_http_app()) as url:
        yield session, lambda: (tmp_path / "ledger").read_text().splitlines()


def test_an_mcp_session_replays_and_only_a_missed_read_reaches_its_server(till, path):
    session, ledger = till

    async def agent(looked_up="A-1"):
        async with session() as client:
            names = [tool.name for tool in (await client.list_tools()).tools]
            await client.call_tool("get_order", {"order_id": looked_up})
            with pytest.raises(Exception, match="nknown") as refused:
                await client.read_resource("till://nothing")
            done = await client.call_tool("refund", {"order_id": "A-1"})
            return names, done.content[0].text, type(refused.value), refused.value.error.code

    live = recorded(path, asyncio.run, agent())
    writes = [call.name for call in read_trace(path).calls if call.effect == "write"]
    assert (writes, live[1]) == (["till/refund"], "refunded A-1")
    with dejarun.replay(path, dry_run=True):
        assert asyncio.run(agent()) == live
    with diverges(path, "write_blocked"):
        asyncio.run(agent())
    with dejarun.replay(path, "loose", max_misses=1, dry_run=True, allow_commands=sys.executable):
        assert asyncio.run(agent("A-2")) == live
    assert ledger() == ["found A-1", "refunded A-1", "found A-2"]


def test_an_mcp_session_may_be_older_than_its_run(till, path):
    session, ledger = till

    async def application():
        async with session() as client:
            for block in (dejarun.record(path), dejarun.replay(path, dry_run=True)):
                with block:
                    done = await client.call_tool("refund", {"order_id": "A-1"})
                assert done.content[0].text == "refunded A-1"

    dejarun.agent(application)  # as an application's import does, which puts the hooks in
    asyncio.run(application())
    assert [call.name for call in read_trace(path).calls] == ["mcp/(connect)", "till/refund"]
    assert ledger() == ["refunded A-1"]


@pytest.mark.skipif(metadata.version("mcp") >= "2", reason="only mcp 1.x has these names")
def test_a_private_name_that_mcp_1_renames_breaks_no_agent(path):
    check_renaming("mcp", FIRST_MCP, path)
