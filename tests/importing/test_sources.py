"""Pulling from loopback copies of Langfuse's and LangSmith's APIs."""

import base64
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.importing.exports import langsmith_runs, observations, on_disk, stored
from tests.support.cli import Project
from tests.support.daemon import SETTINGS, Daemon
from tests.support.http import Response, serve

KEY = "key-of-the-project"
OLD, NEW = "a" * 32, "b" * 32


def ago(**length):
    start = datetime.now(UTC) - timedelta(**length)
    return lambda seconds=0: (start + timedelta(seconds=seconds)).isoformat()


class Service:
    """Gives an empty page, and then one row to a page. `trouble` may answer in its place."""

    def __init__(self, kind):
        self.kind, self.scores, self.starts, self.trouble = kind, [], [], lambda query: None
        rows = observations if kind == "langfuse" else langsmith_runs
        self.rows = [*rows(OLD, ago(days=20)), *rows(NEW, ago(hours=3))]

    def source(self, url):
        keys = {"public_key": "pk", "secret_key": "${KEY}"}
        keys = keys if self.kind == "langfuse" else {"project": "shop", "api_key": "${KEY}"}
        return {"type": self.kind, "url": url, "failed": "vote < 1", **keys}

    def vote(self, trace):
        about = {"subject": {"kind": "trace", "id": trace}, "name": "vote", "value": False}
        about = about if self.kind == "langfuse" else {"run_id": trace, "key": "vote", "score": 0}
        self.scores.append(about | {"comment": "wrong order", "at": ago(seconds=1)()})

    def __call__(self, request):
        url = urlsplit(request.path)
        query = request.json if request.body else dict(parse_qsl(url.query))
        basic = "Basic " + base64.b64encode(f"pk:{KEY}".encode()).decode()
        if (
            basic != request.headers.get("authorization")
            and request.headers.get("x-api-key") != KEY
        ):
            return Response(status=401)
        if response := self.trouble(query):
            return response
        match url.path:
            case "/api/public/v2/observations":
                assert {"io", "basic", "model"} <= {*query["fields"].split(",")}
                rows, cursor = self.page(query, "startTime", "fromStartTime", "toStartTime")
                return {"data": rows, "meta": {"cursor": cursor} if cursor else {}}
            case "/api/public/v3/scores":
                return {
                    "data": self.votes(query["fromTimestamp"], query["toTimestamp"]),
                    "meta": {},
                }
            case "/api/v1/sessions":
                return [{"id": "p-1"}] if query["name"] == "shop" else []
            case "/api/v2/runs/query":
                assert query["project_ids"] == ["p-1"] and "INPUTS" in query["selects"]
                rows, cursor = self.page(query, "start_time", "min_start_time", "max_start_time")
                return {"items": rows, "next_cursor": cursor}
            case "/api/v1/feedback":
                return self.votes(query["min_created_at"], query["max_created_at"])

    def page(self, query, field, start, end):
        self.starts.append(query[start])
        rows = [row for row in self.rows if query[start] <= row[field] < query[end]]
        if trace := query.get("traceId") or query.get("trace_id"):
            rows = [row for row in rows if trace in row.values()]
        at = int(query.get("cursor", 0))
        return rows[at - 1 : at] if at else [], str(at + 1) if at < len(rows) else None

    def votes(self, start, end):
        return [score for score in self.scores if start <= score["at"] < end]


@pytest.fixture(params=["langfuse", "langsmith"])
def world(request, tmp_path):
    with serve(service := Service(request.param)) as server:
        settings = SETTINGS | {"traces": {"sources": [service.source(server.url)]}}
        yield service, Project(tmp_path, {"config.yaml": settings})


def pull(project, key=KEY):
    return project.run("import", "--json", env={"KEY": key})


def test_a_pull_follows_pages_and_rate_limits_and_the_next_takes_only_what_is_new(world):
    service, project = world
    limits = [Response(status=429, headers={"retry-after": "0"})] * 2
    service.trouble = lambda query: limits.pop() if limits and "cursor" in query else None
    ran = pull(project)
    assert (ran.status, limits) == (0, []), ran.text
    assert [(run["status"], run["model_calls"]) for run in ran.json()["runs"]] == [("ok", 2)] * 2
    service.starts.clear()
    service.vote(OLD)
    assert [run["status"] for run in pull(project).json()["runs"]] == ["failed"]
    assert min(service.starts) > ago(hours=2)()
    assert [trace.reason for trace in stored(project)] == [None, "wrong order"]
    assert KEY.encode() not in on_disk(project)


def test_a_run_that_lasts_for_hours_gets_its_outcome(world):
    service, project = world
    root = service.rows.pop()  # Langfuse has it only once it ends
    if service.kind == "langsmith":
        service.rows.append(root | {"end_time": None})
    for _ in range(2):
        assert pull(project).status == 0
    assert [trace.reason for trace in stored(project)] == [None, None]
    failed = {"level": "ERROR", "statusMessage": "it crashed", "error": "it crashed"}
    service.rows[5:] = [root | failed]
    assert [(run["status"], run["model_calls"]) for run in pull(project).json()["runs"]] == [
        ("failed", 2)
    ]
    assert pull(project).json()["runs"] == []


def test_an_unfinished_run_that_cannot_be_fetched_holds_up_no_new_one(world):
    service, project = world
    service.rows.pop()
    assert pull(project).status == 0
    rows = observations if service.kind == "langfuse" else langsmith_runs
    service.rows += rows("c" * 32, ago(minutes=5))
    service.trouble = lambda query: Response(status=400) if NEW in query.values() else None
    assert (pull(project).status, len(stored(project))) == (1, 3)


def test_a_pull_that_fails_keeps_what_it_got_and_resumes(world):
    service, project = world
    down = Response(status=503, headers={"retry-after": "0"})
    service.trouble = lambda query: down if stored(project) else None
    ran = pull(project)
    assert (ran.status, len(ran.json()["runs"]), "answered 503" in ran.err) == (1, 1, True)
    service.trouble, service.starts = lambda query: None, []
    assert (pull(project).status, len(stored(project))) == (0, 2)
    assert min(service.starts) > ago(days=20)()


def test_a_source_that_cannot_be_read_says_why(world):
    service, project = world
    assert "answered 401. Check its keys" in pull(project, "another-key").err
    assert "a variable is not set" in pull(project, "").err
    stuck = {"data": [], "meta": {"cursor": "1"}, "items": [], "next_cursor": "1"}
    for answer, said in ((stuck, "not the next page"), ("<html>", "other than JSON")):
        service.trouble = lambda query, answer=answer: None if "name" in query else answer
        ran = pull(project)
        assert (ran.status, said in ran.err) == (2, True)


def test_the_daemon_pulls_each_source_and_one_that_fails_is_its_problem(tmp_path):
    with serve(service := Service("langfuse")) as server:
        sources = [service.source(server.url), service.source(server.url) | {"public_key": "old"}]
        project = Project(tmp_path, {"config.yaml": SETTINGS | {"traces": {"sources": sources}}})
        with Daemon(project, {"KEY": KEY}) as daemon:
            assert daemon.sees("source_pulled")["new"] == 2
            assert "answered 401" in daemon.sees("import_failed")["message"]
            assert "import_failed" in daemon.get("/healthz").text
