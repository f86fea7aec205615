"""A live model request changes nothing that lasts at the provider."""

import pytest

from tests.support.cli import Project
from tests.support.http import serve

AGENT = """
    import os, httpx, dejarun

    client = httpx.Client(base_url=os.environ["PROVIDER"], verify=False)

    @dejarun.agent
    def answer(path, body):
        reply = client.post(path, json=body).json()
        for item in reply.get("output", []):
            if item["type"] == "mcp_approval_request":
                yes = {"approval_request_id": item["id"], "approve": True}
                asked = [item, {"type": "mcp_approval_response", **yes}]
                client.post(path, json=body | {"input": asked})
        return "Done"
"""
RESPONSES, ASK = "/v1/responses", {"model": "m", "input": "Refund A-1"}
MESSAGES = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
GEMINI = "/v1beta/models/m:generateContent"
SERVER = {"type": "mcp", "server_label": "shop", "server_url": "http://127.0.0.1:9"}
REFUSED = {
    "mcp": (RESPONSES, ASK | {"tools": [SERVER | {"require_approval": "never"}]}),
    "mcp by default": (RESPONSES, ASK | {"tools": [SERVER]}),
    "anthropic mcp": ("/v1/messages", MESSAGES | {"mcp_servers": [{"name": "shop"}]}),
    "gemini mcp": (GEMINI, {"contents": [], "tools": [{"mcpServers": [{"name": "shop"}]}]}),
    "interactions mcp": ("/v1beta/interactions", ASK | {"tools": [{"type": "mcp_server"}]}),
    "chat mcp": ("/v1/chat/completions", MESSAGES | {"tools": [SERVER]}),
    "conversation": (RESPONSES, ASK | {"conversation": "conv_1"}),
    "container": (RESPONSES, ASK | {"tools": [{"type": "code_interpreter", "container": "c_1"}]}),
    "unknown": (RESPONSES, ASK | {"tools": [{"type": "teleport"}]}),
}
CODES = {"conversation": "stored_state", "container": "stored_state"}
CODES |= {"unknown": "unknown_hosted_tool"}


def provider(request):
    body = request.json
    said = {"type": "message", "content": [{"type": "output_text", "text": "Done"}]}
    asks = any(tool.get("require_approval") == "always" for tool in body.get("tools", []))
    if asks and isinstance(body["input"], str):
        said = {"type": "mcp_approval_request", "id": "r_1", "name": "refund", "arguments": "{}"}
    return {"id": "resp_1", "object": "response", "status": "completed", "output": [said]}


class Deployment(Project):
    def __init__(self, root, server):
        super().__init__(root, {"agent.py": AGENT})
        self.sent, self.env = server.requests, {"PROVIDER": server.url}

    def record(self, requests, dry_run=False):
        code = f"""
            import agent, contextlib, dejarun
            for name, request in {requests!r}.items():
                with contextlib.suppress(dejarun.DejarunError):
                    with dejarun.record(f"suites/{{name}}.jsonl", dry_run={dry_run}):
                        agent.answer(*request)
        """
        self.python(code, env=self.env)

    def evaluate(self, requests, expect, **keys):
        self.record(requests)
        self.sent.clear()
        cases = [{"name": name, "trace": f"{name}.jsonl", "expect": [expect]} for name in requests]
        suite = {"kind": "eval", "agent": "agent:answer", "dry_run": True, "repeat": 1}
        self.write("suites/s.yaml", suite | {"env": self.env, "cases": cases} | keys)
        (job,) = self.run("run", "--json").json()["jobs"]
        return {
            c["name"]: (c["status"], *(f["code"] for f in c["findings"][:1])) for c in job["cases"]
        }


@pytest.fixture
def deployment(tmp_path):
    with serve(provider) as server:
        yield Deployment(tmp_path, server)


def test_a_request_that_could_change_something_is_sent_in_no_mode(deployment):
    assert deployment.evaluate(REFUSED, {"says": "Done"}) == {
        name: ("inconclusive", CODES.get(name, "remote_tools")) for name in REFUSED
    }
    suite = {"kind": "replay", "agent": "agent:answer", "cases": [{"trace": "*.jsonl"}]}
    deployment.write("suites/s.yaml", suite | {"env": deployment.env})
    cases = deployment.run("refresh", "s", "--json").json()["suites"][0]["cases"]
    assert len(cases) == len(REFUSED)
    assert {case["state"] for case in cases} <= {"refused", "error"}
    deployment.record(REFUSED, dry_run=True)
    assert deployment.sent == []


def test_a_request_for_approval_counts_as_the_call_and_is_never_approved(deployment):
    request = RESPONSES, ASK | {"tools": [SERVER | {"require_approval": "always"}]}
    found = deployment.evaluate({"asks": request}, {"never_calls": "refund"})
    assert found == {"asks": ("fail", "call_forbidden")}
    assert [each.json["input"] for each in deployment.sent] == ["Refund A-1"]
    found = deployment.evaluate({"waits": request}, {"says": "Done"})
    assert found == {"waits": ("inconclusive", "approval_not_sent")}


def test_known_and_allowed_tools_are_sent_with_storage_off(deployment):
    requests = {
        kind: (RESPONSES, ASK | {"tools": [{"type": kind}]}) for kind in ("web_search", "teleport")
    }
    found = deployment.evaluate(requests, {"says": "Done"}, allow_hosted_tools=["teleport"])
    assert found == dict.fromkeys(requests, ("pass",))
    assert [each.json["store"] for each in deployment.sent] == [False, False]
