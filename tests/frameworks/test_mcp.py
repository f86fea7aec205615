"""The MCP client in every mode, against real servers."""

import asyncio
import json
import socket
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from urllib.parse import unquote

import httpx
import mcp
import pytest
from mcp import Client, ClientSession, MCPError, StdioServerParameters, stdio_client
from mcp.client._memory import InMemoryTransport

import dejarun
from dejarun.trace.reader import read_trace
from tests.frameworks import crm_server, models
from tests.frameworks.examples import finish, outermost
from tests.support.asgi import serve_app
from tests.support.http import serve
from tests.support.model import chat_model, says
from tests.support.runs import diverges, recorded, replayed

CALLS = [("mcp/(connect)", "read"), ("crm/get_customer", "read"), ("crm/set_plan", "write")]
OTHER_CUSTOMER = (
    '"get_customer", {"customer_id": customer_id',
    '"get_customer", {"customer_id": "C-8"',
)
OTHER_PLAN = ('"plan": "pro"', '"plan": "gold"')
both_handshakes = pytest.mark.parametrize("mode", ["auto", "legacy"])


@contextmanager
def over_http(name="crm"):
    """Yields the server's URL, and the list of calls that reach it."""
    served = []
    with serve_app(crm_server.build(served.append, name).streamable_http_app()) as url:
        yield f"{url}/mcp", served


@pytest.fixture
def crm():
    dejarun.configure(mcp={"crm": {"read": ["get_*"]}})
    with over_http() as running:
        yield running


@pytest.fixture
def stdio_log(examples):
    log = examples.root / "crm.log"
    log.write_text("")
    return lambda: log.read_text().splitlines()


@pytest.fixture
def closed_port():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"


def session(server, work, **options):
    async def run():
        async with Client(server, **options) as client:
            return await work(client)

    return finish(run())


async def look_up(client, customer_id="C-7"):
    found = await client.call_tool("get_customer", {"customer_id": customer_id})
    return found.structured_content


async def upgrade(client):
    await look_up(client)
    done = await client.call_tool("set_plan", {"customer_id": "C-7", "plan": "pro"})
    return done.structured_content


def leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaves(member) for member in error.exceptions]
    return type(error), str(error)


def failure(work):
    with pytest.raises(Exception) as raised:
        work()
    return leaves(raised.value)


def check_the_example(examples, name, **keys):
    trace = examples.trace(name)
    assert outermost(trace) == CALLS
    examples.suite(name, "crm_agent:answer", **keys)
    assert examples.verdicts(name) == [("pass",)]
    for edit, field in [(OTHER_CUSTOMER, "C-8"), (OTHER_PLAN, "gold")]:
        with diverges(trace, "unrecorded_call", dry_run=True) as caught:
            finish(examples.load("crm_agent", edit).answer("C-7"))
        assert f'now "{field}"' in caught.value.findings[0].detail
    with diverges(trace, "write_blocked"):
        finish(examples.load("crm_agent").answer("C-7"))


@pytest.mark.parametrize("is_the_servers", [True, False])
def test_a_tool_whose_name_only_ends_like_a_servers_is_not_taken_for_it(crm, path, is_the_servers):
    @dejarun.agent(tools={"write": "*set_plan"})
    def agent():
        listed = session(crm[0], lambda client: client.list_tools()).tools
        (theirs,) = (each.description for each in listed if each.name == "set_plan")
        described = theirs if is_the_servers else "Ends the contract."
        tool = {"type": "function", "function": {"name": "re_set_plan", "description": described}}
        body = {"model": "m", "messages": [{"role": "user", "content": "Go"}], "tools": [tool]}
        httpx.post(f"{model.url}/v1/chat/completions", json=body)

    with chat_model(lambda body: says("Done.")) as model:
        recorded(path, agent)
    with dejarun.replay(path) if is_the_servers else diverges(path, "tool_not_held"):
        agent()


def test_the_example_over_stdio_starts_its_server_only_for_a_live_read(examples, stdio_log):
    with dejarun.record(examples.trace("stdio")):
        assert finish(examples.load("crm_agent").answer("C-7")) == "upgraded"
    check_the_example(examples, "stdio")
    assert stdio_log() == ["started", "get_customer C-7", "set_plan C-7"]

    loose = {"mode": "loose", "max_misses": 1, "dry_run": True, "allow_commands": "python"}
    with dejarun.replay(examples.trace("stdio"), **loose):
        assert finish(examples.load("crm_agent", OTHER_CUSTOMER).answer("C-7")) == "upgraded"
    assert stdio_log()[3:] == ["started", "get_customer C-8"]


def test_the_example_over_http_replays_without_its_server(examples, monkeypatch):
    with over_http() as (url, served), dejarun.record(examples.trace("http")):
        monkeypatch.setenv("CRM_URL", url)
        assert finish(examples.load("crm_agent").answer("C-7")) == "upgraded"
    assert served == ["get_customer C-7", "set_plan C-7"]
    check_the_example(examples, "http", env={"CRM_URL": url})


def test_a_session_older_than_its_runs_replays_from_a_setup(examples, stdio_log):
    agent = examples.load("crm_agent")

    async def application():
        async with agent.crm() as client:
            for name in ("first", "second"):
                with dejarun.record(examples.root / f"suites/crm_shared/{name}.jsonl"):
                    await agent.answer_on(client, name)

    finish(application())
    before = stdio_log()
    assert outermost(examples.root / "suites/crm_shared/second.jsonl") == CALLS
    assert examples.verdicts("crm_shared") == [("pass",), ("pass",)]
    assert stdio_log() == before


@both_handshakes
def test_all_that_a_client_asks_replays(path, mode):
    async def everything(client):
        with pytest.raises(MCPError) as refused:
            await client.read_resource("crm://nothing")
        answers = [
            await client.list_tools(),
            await client.list_resources(),
            await client.read_resource("crm://plans"),
            await client.call_tool("get_customer", {"customer_id": "nobody"}),
        ]
        both = await asyncio.gather(look_up(client, "C-1"), look_up(client, "C-2"))
        return client.server_info.name, client.instructions, refused.value.error, answers, both

    with over_http() as (url, _), dejarun.record(path):
        live = session(url, everything, mode=mode)
    assert live[:2] == ("crm", "Be brief.")
    assert live[3][-1].is_error
    assert {call.kind for call in read_trace(path).calls} == {"mcp"}
    with dejarun.replay(path, dry_run=True):
        assert session(url, everything, mode=mode) == live


def test_a_tool_is_a_write_until_it_is_named_as_a_read(crm, path):
    url, served = crm
    dejarun.configure(mcp={})
    with dejarun.record(path):
        session(url, look_up)
    with diverges(path, "write_blocked", mode="loose", max_misses=5):
        session(url, look_up)
    assert len(served) == 1


@both_handshakes
def test_a_loose_replay_sends_a_missed_read_and_never_a_write(crm, path, mode):
    url, served = crm
    with dejarun.record(path):
        session(url, look_up, mode=mode)
    with dejarun.replay(path, "loose", max_misses=1) as run:
        assert session(url, lambda client: look_up(client, "C-8"), mode=mode)["id"] == "C-8"
    assert run.misses == 1
    with diverges(path, "unrecorded_call", mode="loose", max_misses=5, dry_run=True):
        session(url, upgrade, mode=mode)
    assert served == ["get_customer C-7", "get_customer C-8"]


def test_a_dry_run_reads_live_and_answers_a_write_with_its_stub(crm, path):
    url, served = crm
    stubbed = dejarun.tool(effect="write", ignore="client", stub="stubbed")(upgrade)

    async def agent(client):
        with pytest.raises(dejarun.DejarunError, match=r"crm/set_plan is a write.*stub="):
            await upgrade(client)
        return await stubbed(client)

    with dejarun.record(path, dry_run=True):
        assert session(url, agent) == "stubbed"
    assert served == ["get_customer C-7"]


def test_a_session_that_is_really_open_sends_nothing_in_a_replay(crm, path):
    url, served = crm

    async def application(client):
        with dejarun.record(path):
            live = await upgrade(client), await client.list_tools()
        with dejarun.replay(path, dry_run=True):
            assert (await upgrade(client), await client.list_tools()) == live
        with diverges(path, "write_blocked"):
            await upgrade(client)
        return await look_up(client, "afterwards")

    session(url, application)
    assert served == ["get_customer C-7", "set_plan C-7", "get_customer afterwards"]


@both_handshakes
@pytest.mark.parametrize("through", ["nothing", "a transport of its own"])
def test_a_server_in_the_same_process_starts_only_for_a_live_read(path, mode, through):
    dejarun.configure(mcp={"crm": {"read": ["get_*"]}})
    served = []

    @asynccontextmanager
    async def lifespan(_):
        served.append("started")
        yield

    def ask(work):
        server = crm_server.build(served.append, lifespan=lifespan)
        return session(server if through == "nothing" else own_transport(server), work, mode=mode)

    @asynccontextmanager
    async def own_transport(server):
        async with InMemoryTransport(server) as streams:
            yield streams

    with dejarun.record(path):
        live = ask(upgrade)
    with dejarun.replay(path, dry_run=True):
        assert ask(upgrade) == live
    with diverges(path, "write_blocked"):
        ask(upgrade)
    assert served == ["started", "get_customer C-7", "set_plan C-7"]
    with dejarun.record(path):
        ask(look_up)
    served.clear()
    with dejarun.replay(path, "loose", max_misses=1):
        assert ask(lambda client: look_up(client, "C-8"))["id"] == "C-8"
    assert served == ["started", "get_customer C-8"]


def test_a_transport_of_ones_own_replays_with_nothing_to_connect_to(path):
    @asynccontextmanager
    async def tunnel(address):
        with socket.create_connection(address):
            async with InMemoryTransport(crm_server.build(print)) as streams:
                yield streams

    with socket.create_server(("127.0.0.1", 0)) as listener, dejarun.record(path):
        live = session(tunnel(address := listener.getsockname()), upgrade)
    with dejarun.replay(path, dry_run=True):
        assert session(tunnel(address), upgrade) == live
    with dejarun.record(path):
        refused = failure(lambda: session(tunnel(address), upgrade))
    with dejarun.replay(path):
        assert failure(lambda: session(tunnel(address), upgrade)) == refused


def test_a_transport_that_is_entered_by_hand_is_sent_nothing_and_has_no_effect(
    path, tmp_path, monkeypatch
):
    async def agent(on_open):
        on_open()
        async with InMemoryTransport(crm_server.build(print)) as (read, write):
            sending = type(write).send
            with monkeypatch.context() as patch:
                patch.setattr(type(write), "send", lambda *it: sent.append(1) or sending(*it))
                async with ClientSession(read, write) as client:
                    await client.initialize()
                    return await upgrade(client)

    monkeypatch.chdir(tmp_path)
    with serve(lambda request: {}) as server:
        sent, post = [], lambda: httpx.post(server.url)
        live = recorded(path, lambda: finish(agent(post)))
        assert sent
        sent.clear()
        assert replayed(path, lambda: finish(agent(post)), dry_run=True) == live
        with diverges(path, "sandbox_denied", dry_run=True):
            finish(agent((tmp_path / "opened").touch))
    assert (sent, len(server.requests), (tmp_path / "opened").exists()) == ([], 1, False)


@pytest.mark.parametrize("is_direct", [True, False])
def test_a_transport_that_leads_to_one_of_mcps_keeps_its_address(crm, path, is_direct):
    dial = mcp.client.streamable_http

    @asynccontextmanager
    async def direct(url):
        async with dial.streamable_http_client(url) as streams:
            yield streams

    @asynccontextmanager
    async def indirect(url):
        async with direct(url) as streams:
            yield streams

    transport = direct if is_direct else indirect
    with dejarun.record(path):
        live = session(transport(crm[0]), look_up)
    with dejarun.replay(path):
        assert session(transport(crm[0]), look_up) == live
    with diverges(path, "unrecorded_call"):
        session(transport(f"{crm[0]}/other"), look_up)
    assert crm[1] == ["get_customer C-7"]


def test_two_servers_of_one_name_are_told_apart(crm, path):
    async def agent(chosen):
        async with Client(crm[0]) as first, Client(f"{url}/eu") as second:
            return await upgrade([first, second][chosen])

    other = crm_server.build(print).streamable_http_app(streamable_http_path="/eu")
    with serve_app(other) as url, dejarun.record(path):
        live = finish(agent(0))
    with dejarun.replay(path, dry_run=True):
        assert finish(agent(0)) == live
    with diverges(path, "unrecorded_call", dry_run=True) as caught:
        finish(agent(1))
    assert "on another instance (server: not 127.0.0.1/eu)" in str(caught.value)


def test_a_server_whose_address_is_redacted_replays(path):
    dejarun.configure(redact={"patterns": [r"tenant\d+"]})

    @dejarun.agent
    def agent(url):
        return session(url, look_up)

    app = crm_server.build(print).streamable_http_app(streamable_http_path="/tenant77")
    with serve_app(app) as url:
        live = recorded(path, agent, f"{url}/tenant77")
    assert "tenant77" not in path.read_text()
    assert replayed(path, agent, dry_run=True) == live


@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize(
    "user", ["mia@shop.com", "mia%40shop.com", "mia.li.the.third@customer.org", "a@b.io"]
)
def test_a_server_whose_path_holds_an_email_address_replays(path, user, is_argument):
    @dejarun.agent
    def agent(given=None):
        return session(given or address, look_up)

    where = f"/users/{unquote(user)}/mcp"
    with serve_app(crm_server.build(print).streamable_http_app(streamable_http_path=where)) as url:
        address = f"{url}/users/{user}/mcp"
        live = recorded(path, agent, address if is_argument else None)
    assert not any(each in path.read_text() for each in (user, unquote(user)))
    assert replayed(path, agent, dry_run=True) == live
    with diverges(path, "unrecorded_call", dry_run=True) as caught:
        address = f"{url}/staff/{user}/mcp"
        session(address, look_up)
    assert user not in str(caught.value)


def test_a_session_may_connect_on_either_side_of_anothers_write(crm, path):
    async def agent(is_early):
        async with Client(crm[0]) as client:
            if not is_early:
                await upgrade(client)
            async with Client(crm[0]):
                if is_early:
                    await upgrade(client)

    for is_early in (True, False):
        with dejarun.record(path):
            finish(agent(is_early))
        with dejarun.replay(path, dry_run=True):
            finish(agent(not is_early))


def test_a_pydantic_ai_toolset_starts_no_server_of_this_process(path):
    from pydantic_ai.mcp import MCPToolset

    started = []

    @asynccontextmanager
    async def lifespan(_):
        started.append(True)
        yield

    async def agent():
        async with MCPToolset(crm_server.build(print, lifespan=lifespan)) as toolset:
            return await toolset.direct_call_tool("get_customer", {"customer_id": "C-7"})

    with dejarun.record(path):
        live = finish(agent())
    with dejarun.replay(path, dry_run=True):
        assert finish(agent()) == live
    assert started == [True]


@pytest.mark.parametrize("is_warm", [True, False])
def test_fastmcps_client_reads_a_result_by_its_schema_in_a_replay_too(crm, path, is_warm):
    import fastmcp

    async def ask(is_warm, block):
        async with fastmcp.Client(crm[0]) as client:
            if is_warm:
                await client.list_tools()
            with block:
                asked = (client.call_tool("get_customer", {"customer_id": id}) for id in "12")
                return [result.data.id for result in await asyncio.gather(*asked)]

    assert finish(ask(is_warm, dejarun.record(path))) == ["1", "2"]
    assert finish(ask(not is_warm, dejarun.replay(path))) == ["1", "2"]
    assert len(crm[1]) == 2


def test_the_agents_sdks_cached_listing_is_in_each_trace_once(crm, path):
    from agents.mcp import MCPServerStreamableHttp

    async def list_twice(is_warm, block):
        async with MCPServerStreamableHttp({"url": crm[0]}, cache_tools_list=True) as server:
            if is_warm:
                await server.list_tools()
            with block:
                return [[tool.name for tool in await server.list_tools()] for _ in range(2)]

    live = finish(list_twice(True, dejarun.record(path)))
    assert [name for name, _ in outermost(path)] == ["mcp/(connect)", "crm/(tools/list)"]
    assert finish(list_twice(False, dejarun.replay(path))) == live


def test_a_timeout_replays(path):
    server = crm_server.build(print)

    @server.tool()
    async def stall() -> None:
        await asyncio.Event().wait()

    async def impatient(client):
        with pytest.raises(MCPError) as raised:
            await client.call_tool("stall", read_timeout_seconds=0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.call_tool("stall"), 0.01)
        return type(raised.value), raised.value.code

    with dejarun.record(path):
        live = session(server, impatient, mode="legacy")
    with dejarun.replay(path, dry_run=True):
        assert session(server, impatient, mode="legacy") == live


def test_two_servers_with_one_tool_name_are_told_apart(crm, path):
    with over_http("billing") as (other, _), dejarun.record(path):
        for url in (crm[0], other):
            session(url, look_up)
    assert outermost(path)[1::2] == [
        ("crm/get_customer", "read"),
        ("billing/get_customer", "write"),
    ]


def test_an_address_is_redacted_and_replays(crm, path):
    def agent():
        return session(crm[0], lambda client: look_up(client, "mia@customer.org"))["id"]

    with dejarun.record(path):
        agent()
    assert "customer.org" not in path.read_text()
    with dejarun.replay(path):
        assert agent() == "mia@customer.org"


def test_a_subscription_replays_unless_it_delivered_an_event(crm, path):
    async def quiet(client):
        async with client.listen(tools_list_changed=True) as events:
            return events.honored, await look_up(client)

    async def eventful(client):
        async with client.listen(tools_list_changed=True) as events:
            await client.call_tool("announce")
            await anext(events)

    with dejarun.record(path):
        live = session(crm[0], quiet)
    with dejarun.replay(path):
        assert session(crm[0], quiet) == live
    with dejarun.record(path):
        session(crm[0], eventful)
    assert "subscription delivered an event" in read_trace(path).problem


def test_another_error_out_of_a_session_is_another_outcome(crm, path):
    @dejarun.agent
    async def agent():
        async with Client(crm[0]) as client:
            return (await look_up(client))[field]

    field = "tier"
    with dejarun.record(path):
        live = failure(lambda: finish(agent()))
    with dejarun.replay(path):
        assert failure(lambda: finish(agent())) == live
    assert read_trace(path).reason == "ExceptionGroup: KeyError: 'tier'"
    field = "level"
    with diverges(path, "outcome_changed") as caught:
        finish(agent())
    assert "KeyError: 'level'" in str(caught.value)


@pytest.mark.parametrize("trouble", ["missing", "crashes", "refused", "refused-and-kept-open"])
def test_a_server_that_is_down_replays(path, tmp_path, closed_port, trouble):
    from mcp.client.streamable_http import streamable_http_client

    starts = tmp_path / "starts"
    starts.touch()
    crash = ["-c", f"open({str(starts)!r}, 'a').write('x')"]
    server = {
        "missing": lambda: StdioServerParameters(command=str(tmp_path / "missing")),
        "crashes": lambda: StdioServerParameters(command=sys.executable, args=crash),
        "refused": lambda: closed_port,
        "refused-and-kept-open": lambda: streamable_http_client(
            closed_port, keep_open_on_network_error=True
        ),
    }[trouble]
    with dejarun.record(path):
        live = failure(lambda: session(server(), look_up))
    before = starts.read_text()
    with dejarun.replay(path):
        assert failure(lambda: session(server(), look_up)) == live
    assert starts.read_text() == before


def test_a_server_that_goes_away_in_the_second_session_replays(path):
    def agent(url, stop):
        async def interrupted(client):
            await look_up(client)
            stop()
            await look_up(client, "C-8")

        return session(url, look_up), failure(lambda: session(url, interrupted))

    server = over_http()
    url, _ = server.__enter__()
    with dejarun.record(path):
        live = agent(url, lambda: server.__exit__(None, None, None))
    assert outermost(path)[-1][0] == "mcp/(connection lost)"
    with dejarun.replay(path, dry_run=True):
        assert agent(url, lambda: None) == live


def test_a_second_try_at_a_refused_handshake_starts_no_server(path, tmp_path):
    started = tmp_path / "started"
    server = StdioServerParameters(command=sys.executable, args=["-c", f"open('{started}', 'w')"])

    async def agent():
        async with stdio_client(server) as streams, ClientSession(*streams) as client:
            for _ in range(2):
                with suppress(Exception):
                    await client.initialize()
            with suppress(Exception):
                await client.list_tools()

    with dejarun.record(path):
        pass
    with diverges(path, "unrecorded_call"):
        finish(agent())
    assert not started.exists()


def test_runs_that_share_a_pydantic_ai_toolset_each_replay_alone(examples, monkeypatch):
    async def application():
        async with agent.support:
            for name in ("first", "second"):
                with dejarun.record(examples.root / f"suites/toolset/{name}.jsonl"):
                    assert await agent.answer("Upgrade me.") == models.ANSWER

    with over_http() as (url, served), serve(models.respond) as model:
        monkeypatch.setenv("CRM_URL", url)
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        agent = examples.load("crm_toolset")
        finish(application())
    assert served == ["get_customer C-7", "set_plan C-7"] * 2
    examples.suite("toolset", "crm_toolset:answer", env={"CRM_URL": url})
    assert examples.verdicts("toolset") == [("pass",), ("pass",)]


def test_the_agents_sdks_client_replays_and_so_does_its_outage(examples):
    name, agent = "agents_mcp", examples.load("crm_agents").answer
    trace = examples.trace(name)
    with over_http() as (url, served), serve(models.respond) as model, dejarun.record(trace):
        assert finish(agent(url, model.url)) == models.ANSWER
    assert served == ["get_customer C-7", "set_plan C-7"]
    examples.suite(name, "crm_agents:answer")
    assert examples.verdicts(name) == [("pass",)]

    with dejarun.record(trace):
        live = failure(lambda: finish(agent(url, model.url)))
    assert "connect" in str(live).lower()
    assert examples.verdicts(name) == [("pass",)]


def test_refresh_keeps_the_answers_and_reaches_no_server(examples, crm):
    url, served = crm
    with serve(models.respond) as model, dejarun.record(examples.trace("again")):
        finish(examples.load("crm_agents").answer(url, model.url))
    before = outermost(examples.trace("again"))
    served.clear()
    edited = (examples.root / "crm_agents.py").read_text().replace("Upgrade me.", "Upgrade me now.")
    examples.write("crm_edited.py", edited)
    examples.suite("again", "crm_edited:answer")
    assert examples.verdicts("again")[0][0] == "fail"
    ran = examples.run("refresh", "again", "--keep-answers", "--accept")
    assert ran.status == 0, ran.text
    assert outermost(examples.trace("again")) == before
    assert (examples.verdicts("again"), served) == ([("pass",)], [])


def test_a_canarys_tool_may_read_and_is_refused_a_write(examples, crm):
    url, served = crm
    for tool in ("get_customer", "set_plan"):
        case = {"name": "crm", "tool": "crm_agents:ask", "args": {"url": url, "tool": tool}}
        examples.write(f"canaries/{tool}.yaml", {"cases": [case | {"robots": False}]})
    ran = examples.run("canary", "record", "get_customer", "--samples", "1")
    assert ran.status == 0, ran.text
    assert examples.verdicts("get_customer")[0][0] == "pass"
    ran = examples.run("canary", "record", "set_plan", "--samples", "1")
    assert ran.status != 0
    assert "crm/set_plan" in ran.text
    assert served == ["get_customer C-7"] * 2


def test_an_eval_answers_from_the_trace_and_stubs_and_never_writes(examples, crm):
    url, served = crm
    script = models.SCRIPT
    with serve(lambda request: models.respond(request, script)) as model:
        with dejarun.record(examples.trace("live")):
            finish(examples.load("crm_agents").answer(url, model.url))

        def evaluate(*cases, **keys):
            served.clear()
            model.requests.clear()
            cases = [{"name": f"c{n}", "trace": "live/run.jsonl"} | c for n, c in enumerate(cases)]
            keys |= {"kind": "eval", "repeat": 1, "cases": cases}
            examples.suite("live", "crm_agents:answer", **keys)
            verdicts = examples.verdicts("live")
            return [
                (status, *(f["code"] for f in found if f["code"] != "passes_by_doing_nothing"))
                for status, *found in verdicts
            ]

        def told():
            messages = model.requests[-1].json["messages"]
            return json.dumps([each["content"] for each in messages if each["role"] == "tool"])

        upgrades = {"calls_in_order": ["get_customer", "crm/set_plan"]}
        passed, failed = evaluate(
            {"expect": [upgrades, {"max_calls": 2}]}, {"expect": [{"never_calls": "set_plan"}]}
        )
        assert (passed, failed[0], served) == (("pass",), "fail", [])
        assert evaluate({}, dry_run=False) == [("inconclusive", "write_blocked")]

        script = [
            [("get_customer", {"customer_id": "C-8"})],
            [("set_plan", {"customer_id": "C-8", "plan": "gold"})],
        ]
        assert evaluate({}) == [("inconclusive", "left_recording")]
        assert served == []
        stubs = [
            {"tool": "crm/set_plan", "result": {"content": [{"type": "text", "text": "as gold"}]}},
            {"tool": "get_customer", "args": {"customer_id": "C-8"}, "result": {"plan": "trial"}},
        ]
        assert evaluate({"stubs": stubs}) == [("pass",)]
        assert served == []
        assert "trial" in told() and "as gold" in told()

        live = {"on_miss": "live", "max_misses": 1}
        assert evaluate({"stubs": stubs[:1]}, **live) == [("pass",)]
        assert served == ["get_customer C-8"]
        assert evaluate({}, **live) == [("inconclusive", "write_unanswered")]
        assert served == ["get_customer C-8"]
