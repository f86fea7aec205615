"""A library that a hook does not fit never breaks the agent, and never passes for recorded."""

import pytest

from dejarun.trace.reader import read_trace
from dejarun.trace.storage.folder import TraceFolder
from tests.support.runs import python, recorded

AGENT = """
import sys, dejarun
sys.path.insert(0, sys.argv[1])
dejarun.configure(traces=sys.argv[1] + "/traces")
{before}

@dejarun.agent
def answer():
    {inside}
    return "done"

print(answer(), answer())
try:
    with dejarun.replay(sys.argv[2]):
        {inside}
except dejarun.Divergence as error:
    print(error.findings[0].code, error)
"""
OLD_SESSION = """
class ClientSession:
    def send_request(self):
        print("sent")
"""


@pytest.fixture
def run_with(tmp_path):
    def run(files, before, inside):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        recorded(tmp_path / "empty.jsonl", int)
        ran = python(AGENT.format(before=before, inside=inside), tmp_path, tmp_path / "empty.jsonl")
        assert ran.returncode == 0, ran.stderr
        assert "done done" in ran.stdout
        traces = [read_trace(path) for path in (tmp_path / "traces").rglob("*.jsonl")]
        assert len(traces) == 2
        return ran, [trace.problem for trace in traces]

    return run


@pytest.mark.parametrize("before", ["import httpx", ""], ids=["before the run", "in the run"])
def test_a_missing_seam_spoils_traces_warns_once_and_stops_replays(run_with, before):
    ran, problems = run_with({"httpx.py": "__version__ = '9.1'"}, before, "import httpx")
    assert all("httpx 9.1" in problem and "HTTPTransport" in problem for problem in problems)
    assert ran.stderr.count("httpx 9.1") == 1
    assert "library_unsupported" in ran.stdout and "httpx 9.1" in ran.stdout


OLD_MCP = {
    "mcp/__init__.py": "__version__ = '1.9'",
    "mcp/client/__init__.py": "",
    "mcp/client/session.py": OLD_SESSION,
}
IMPORT = "from mcp.client.session import ClientSession"


def test_a_watched_library_is_refused_when_it_is_used(run_with):
    ran, problems = run_with(OLD_MCP, IMPORT, "ClientSession().send_request()")
    assert all("mcp 1.9" in problem for problem in problems)
    assert ran.stdout.count("sent\n") == 2
    assert "library_unsupported" in ran.stdout and "mcp 1.9" in ran.stdout


def test_a_watched_library_may_be_used_inside_a_tool(run_with):
    tool = "\n@dejarun.tool(effect='read')\ndef ask(): ClientSession().send_request()"
    ran, problems = run_with(OLD_MCP, IMPORT + tool, "ask()")
    assert (problems, ran.stderr) == ([None, None], "")


def test_a_watched_library_that_is_only_loaded_does_no_harm(run_with):
    ran, problems = run_with(OLD_MCP, IMPORT, "pass")
    assert (problems, ran.stdout, ran.stderr) == ([None, None], "done done\n", "")


def test_a_version_outside_the_table_is_named_once_and_in_each_trace(run_with, tmp_path):
    before = "import httpx; httpx.__version__ = '0.20.1'"
    ran, problems = run_with({}, before, "pass")
    assert (problems, ran.stderr.count("httpx 0.20.1")) == ([None, None], 1)
    assert len(TraceFolder(tmp_path / "traces").list(tags=["untested=httpx 0.20.1"])) == 2


def test_a_changed_hook_that_only_saves_time_spoils_nothing(run_with):
    files = {"openai/__init__.py": "", "openai/_base_client.py": "class BaseClient: pass"}
    ran, problems = run_with(files, "import openai._base_client", "pass")
    assert (problems, ran.stdout, ran.stderr) == ([None, None], "done done\n", "")
