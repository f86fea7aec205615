import re

import pytest

from tests.support.http import Response

STOCK = {"sku": "A1", "count": 3, "depot": "Lyon"}
TOOLS = """
import asyncio, contextlib, dataclasses, datetime, json, os, pathlib, sqlite3, threading, time
import dejarun, httpx

@dataclasses.dataclass
class Stock:
    count: int

def get(path, **options):
    return httpx.get(os.environ["DEPOT"] + path, follow_redirects=True, **options)

@dejarun.tool(effect="read")
def stock(sku: str, day: datetime.date | None = None, owner: str = "") -> Stock:
    query = {"day": day.isoformat() if day else "", "owner": owner}
    headers = {"Authorization": "Bearer " + os.environ.get("KEY", "x")}
    return Stock(get(f"/stock/{sku}", params=query, headers=headers).json()["count"])

@dejarun.tool(effect="read")
async def careless():
    try:
        async with httpx.AsyncClient() as client:
            await client.get(os.environ["DEPOT"] + "/stock/A1")
    except BaseException:
        pass
    return "fine"

@dejarun.tool(effect="read", ignore="db")
def rows(db, table):
    db.row_factory = sqlite3.Row
    for row in db.execute(f"select * from {table}"):
        yield dict(row)

@contextlib.contextmanager
def database(arguments):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"create table {arguments['table']} as select {os.environ['COLUMNS_SQL']}")
        yield {"db": db}

@dejarun.tool(effect="write", stub="stubbed")
def reserve():
    pathlib.Path(__file__).with_name("written").touch()

@dejarun.tool(effect="read")
def sneaky():
    def quietly():
        with contextlib.suppress(BaseException):
            reserve()
    thread = threading.Thread(target=quietly)
    thread.start()
    thread.join()
    return "fine"

@contextlib.contextmanager
def writing():
    reserve()
    yield {}

def posting():
    yield httpx.post(os.environ["DEPOT"])

@dejarun.tool(effect="read")
def moody():
    mood = os.environ.get("MOOD")
    if mood == "hang":
        time.sleep(600)
    if mood == "raise":
        raise KeyError("mia@example.com")
    if mood == "die":
        os._exit(9)
    return json.dumps({"a": 1} if mood == "other" else {"b": 1})

@dejarun.tool(effect="read")
def whoami():
    return get("/whoami", headers={"Authorization": "Bearer hazel-4242"}).text

@dejarun.tool(effect="read")
def echoes(password, account):
    key = os.environ["DEPOT_KEY"]
    get("/stock/A1", params={"key": key + "-query", "access_token": account})
    httpx.post(os.environ["DEPOT"] + "/stock/A1", json={"login": {"api_key": key + "-json"}})
    httpx.post(os.environ["DEPOT"] + "/stock/A1", data={"client_secret": key + "-form"})
    return {"seen": [key + "-query", key + "-json", key + "-form", password]}

def unmarked():
    return reserve.__wrapped__()

@dejarun.agent()
def answer(sku, owner=""):
    return stock(sku, datetime.date(2027, 1, 5), owner).count
"""


@pytest.fixture
def depot(site, watch, monkeypatch):
    depot = site({"/stock/A1": STOCK, "/stock/B2": STOCK, "/up": "yes"})
    monkeypatch.setenv("DEPOT", depot.url)
    watch.write("shop.py", TOOLS)
    return depot


@pytest.fixture
def record_run(watch):
    return lambda code, **env: watch.python(f"import dejarun, shop\n{code}", env=env)


def test_a_recorded_read_is_called_again_and_its_raw_http_is_compared(depot, watch, record_run):
    record_run("with dejarun.record('suites/t.jsonl'): shop.answer('A1')")
    suite = {"kind": "replay", "agent": "shop:answer", "cases": [{"trace": "t.jsonl"}]}
    watch.write("suites/support.yaml", suite)
    watch.start_with(
        {"tool": "shop:stock", "trace": "../suites/t.jsonl", "args": {"sku": "B2"}},
        {"name": "same-endpoint", "url": f"{depot.url}/stock/B2"},
        {"name": "elsewhere", "url": f"{depot.url}/up"},
    )
    depot.requests.clear()
    assert [(x["status"], x.get("old_evidence")) for x in watch.cases()] == [("pass", None)] * 3
    assert depot.paths.count("/robots.txt") == 1
    assert depot.paths[-1] == "/stock/B2?day=2027-01-05&owner="

    depot.pages |= {"/stock/B2": {"sku": "B2", "count": 1}, "/up": Response("", 500)}
    tool, url, elsewhere = watch.cases()
    assert tool["findings"][0]["message"] == "GET /stock/{id}: $.depot was removed"
    assert tool["old_evidence"] == url["old_evidence"] == ["support/t.jsonl"]
    assert (elsewhere["status"], elsewhere.get("old_evidence")) == ("fail", None)


def test_a_tool_that_asks_elsewhere_gets_a_notice_for_each_endpoint(depot, watch, monkeypatch):
    watch.start_with({"tool": "shop:stock", "args": {"sku": "A1"}})
    depot.pages["/new/stock/A1"] = STOCK
    monkeypatch.setenv("DEPOT", f"{depot.url}/new")
    assert watch.verdict() == ("pass", ["requests_changed"] * 2)
    assert [each["source"] for each in watch.findings if each["code"] != "slow"] == [
        "GET /new/stock/{id}",
        "GET /stock/{id}",
    ]


def test_a_stand_in_is_never_sent(depot, watch, record_run):
    record_run("with dejarun.record('t.jsonl'): shop.answer('A1', 'mia@example.com')")
    case = {"tool": "shop:stock", "trace": "../t.jsonl"}
    watch.define(case)
    depot.requests.clear()
    ran = watch.run("canary", "record")
    assert (ran.status, depot.requests) == (3, [])
    assert 'redacted_argument: the recorded argument "owner"' in ran.out
    watch.start_with(case | {"args": {"owner": "${OWNER}"}}, env={"OWNER": "noah@example.com"})
    assert "noah" in depot.paths[-1]
    assert "noah" not in watch.baseline.read_text()


def test_a_tool_cannot_hide_what_happened_to_its_requests(depot, watch):
    def drop(request):
        raise ConnectionError

    watch.start_with({"tool": "shop:careless"})
    depot.pages["/stock/A1"] = Response({}, 401)
    assert watch.verdict() == ("fail", ["access_denied"])
    depot.pages["/stock/A1"] = drop
    assert watch.verdict() == ("fail", ["unreachable"])
    assert depot.paths[-3:] == ["/robots.txt", "/stock/A1", "/stock/A1"]
    depot.pages["/robots.txt"] = "User-agent: *\nDisallow: /stock"
    assert watch.verdict() == ("fail", ["robots_disallowed"])
    assert depot.paths[-1] == "/robots.txt"


def test_a_tools_redirects_are_judged_like_a_urls(depot, site, watch):
    watch.start_with({"tool": "shop:stock", "args": {"sku": "A1"}})
    depot.pages["/stock/A1"] = Response("", 302, {"location": "/stock/B2"})
    assert watch.verdict() == ("pass", [])
    other = site({"/s": STOCK})
    depot.pages["/stock/A1"] = Response("", 302, {"location": f"{other.url}/s"})
    assert watch.verdict() == ("fail", ["redirected"])
    assert other.paths == ["/robots.txt", "/s"]


def test_a_credential_that_only_the_tool_knows_stays_out_of_the_baseline(depot, watch):
    depot.pages["/whoami"] = lambda request: f"hi {request.headers['authorization'][7:]}"
    watch.start_with({"tool": "shop:whoami", "compare": "exact"})
    assert "hi redacted-1-secret" in watch.baseline.read_text()


def test_setup_lets_a_tool_reach_a_database(depot, watch):
    case = {"tool": "shop:rows", "setup": "shop:database", "args": {"table": "t"}}
    watch.start_with(case, env={"COLUMNS_SQL": "1 a, 2 b"})
    assert watch.verdict({"COLUMNS_SQL": "7 a"}) == ("fail", ["field_removed"])
    assert watch.findings[0]["path"] == "$[*].b"


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({"tool": "shop:reserve"}, "write_refused"),
        ({"tool": "shop:sneaky"}, "write_refused"),
        ({"tool": "shop:moody", "setup": "shop:writing"}, "write_refused"),
        ({"tool": "shop:unmarked"}, "api.yaml:3: shop:unmarked is not marked"),
        ({"tool": "shop:moody", "setup": "shop:posting"}, "write_refused"),
        ({"tool": "shop:stock", "args": {"skew": 1}}, "cannot be called"),
        ({"tool": "shop:stock", "trace": "none.jsonl"}, "none.jsonl"),
    ],
)
def test_only_a_well_formed_read_is_run(depot, watch, case, words):
    watch.define(case)
    ran = watch.run("canary", "record")
    assert (ran.status, (watch.root / "written").exists(), depot.requests) == (3, False, [])
    assert words in ran.out


def test_each_way_that_a_tool_goes_wrong_spoils_only_its_case(depot, watch):
    watch.start_with({"tool": "shop:moody"})
    assert watch.verdict({"MOOD": "other"}) == ("fail", ["field_removed", "field_added"])
    assert watch.verdict({"MOOD": "raise"}) == ("fail", ["tool_raised"])
    assert "mia@" not in str(watch.findings)
    assert watch.verdict({"MOOD": "die"}) == ("error", ["crashed"])
    watch.define({"tool": "shop:moody", "timeout": "200ms"})
    assert watch.verdict({"MOOD": "hang"}) == ("fail", ["timeout"])


def test_suggest_groups_reads_and_writes_cases_without_credentials(depot, watch, record_run):
    runs = "shop.answer('A1'); shop.answer('B2', 'mia@example.com')"
    record_run(runs, KEY="walnut-4242")
    depot.requests.clear()
    listed = watch.run("canary", "suggest")
    assert re.search(r"GET 127.0.0.1:\d+/stock/\{id\} +2 +none\n", listed.out)
    assert not (watch.root / "canaries").exists()

    assert "Set API_OWNER, API_TOKEN" in watch.run("canary", "suggest", "--write").out
    again = watch.run("canary", "suggest", "--write").out
    assert "0 of 1 read" in again
    assert "Added" not in again
    assert depot.requests == []

    env = {"API_TOKEN": "pecan-77", "API_OWNER": "noah"}
    watch.record(env=env)
    assert watch.run("run", env=env).status == 0
    assert depot.paths[-1] == "/stock/B2?day=2027-01-05&owner=noah"
    assert depot.requests[-1].headers["authorization"] == "Bearer pecan-77"
    assert b"walnut" not in watch.everything_written()


def test_credentials_in_a_query_a_body_or_an_argument_stay_out_of_the_baseline(depot, watch):
    env, args = {"DEPOT_KEY": "walnut"}, {"password": "hazel-4242", "account": "acme-1234"}
    ran = watch.start_with({"tool": "shop:echoes", "args": args, "compare": "exact"}, env=env)
    assert "walnut" not in watch.baseline.read_text() + ran.text
    assert "hazel" not in watch.baseline.read_text()
    assert watch.verdict(env) == ("pass", [])


def test_record_says_that_plain_text_has_no_shape_to_watch(depot, watch):
    assert "little_to_compare" in watch.start_with({"tool": "shop:careless"}).text


def test_a_frameworks_own_tool_is_watched_once_its_case_calls_it_a_read(site, watch):
    depot = site({"/stock": dict(STOCK)})
    source = f"""
        import httpx
        from langchain_core.tools import tool

        @tool
        def get_stock(sku: str) -> int:
            "Count what is left."
            return httpx.get("{depot.url}/stock").json()["count"]
    """
    watch.write("chain.py", source)
    case = {"tool": "chain:get_stock", "args": {"sku": "A1"}}
    watch.define(case)
    assert "effect: read" in watch.run("canary", "record").text
    assert depot.requests == []
    watch.start_with(case | {"effect": "read"})
    assert watch.verdict() == ("pass", [])
    del depot.pages["/stock"]["depot"]
    assert watch.verdict() == ("fail", ["field_removed"])
