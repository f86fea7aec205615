import base64
import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pkgutil import resolve_name

import httpx
import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from dejarun.config.specs.settings import RECEIVERS, Settings
from dejarun.errors import ConfigError
from dejarun.receivers.base import BaseReceiver
from tests.support.http import Response
from tests.support.oncall import broken, passing

SECRET = base64.b64encode(b"a signing key for this test only").decode()
HOSTILE = '<!channel> <@U1> @everyone <http://evil.example|x> [x](http://evil.example) &"\0\ud800'
ACCEPT = "dejarun canary record carrier --case tracking"


def explained():
    case = broken(path="$.eta", remedy=f"Once your agent copes, accept it: {ACCEPT}", accept=ACCEPT)
    case.old_evidence = ["support/where-is-it"]
    return case


@pytest.mark.parametrize(
    ("secret", "key"),
    [(f"whsec_{SECRET}", SECRET), (SECRET, SECRET), ("plain words!", b"plain words!")],
)
def test_a_webhook_is_verified_by_the_standard_library(oncall, inbox, secret, key):
    oncall.add_job("carrier", runbook="https://wiki.example/carrier")
    oncall.start(inbox.entry(secret=secret))
    oncall.run(explained())
    (request,) = inbox.requests
    body = Webhook(key).verify(request.body, request.headers)
    assert body.pop("id") == request.headers["webhook-id"]
    assert body.pop("incident") == oncall.store.open_incidents()[0].id
    assert body.pop("findings")[0]["path"] == "$.eta"
    assert body == {
        "state": "firing",
        "job": "carrier",
        "case": "tracking",
        "kind": "canary",
        "since": "2026-01-05T09:30:00.000Z",
        "at": "2026-01-05T09:30:00.000Z",
        "reason": "opened",
        "status": "fail",
        "old_evidence": ["support/where-is-it"],
        "runbook": "https://wiki.example/carrier",
        "accept": ACCEPT,
    }
    with pytest.raises(WebhookVerificationError):
        Webhook(key).verify(request.body + b" ", request.headers)


@pytest.mark.parametrize(("limit", "tries"), [(100_000, 1), (4096, 2)])
def test_a_long_alert_is_cut_to_fit_a_webhook(oncall, inbox, limit, tries):
    inbox.handler = lambda request: Response("", 413 if len(request.body) > limit else 200)
    oncall.start(inbox.entry(secret=SECRET))
    case = broken(message="注" * 500, detail="注文\n" * 3000, accept=ACCEPT)
    case.findings *= 50
    case.old_evidence = [f"support/case-{n}" for n in range(5000)]
    assert oncall.run(case) == []
    body = Webhook(SECRET).verify(inbox.requests[-1].body, inbox.requests[-1].headers)
    assert (body["cut"], body["findings"][0]["accept"]) == (True, ACCEPT)
    assert len(inbox.requests) == tries


def test_alertmanager_gets_its_open_alerts_in_parts_that_it_takes(oncall, inbox):
    inbox.handler = lambda request: Response("", 413 if len(request.json) > 2 else 200)
    oncall.start(inbox.entry("alertmanager"))
    oncall.run(*map(broken, "abcde"))
    inbox.requests.clear()
    assert oncall.run(*map(broken, "abcde")) == []
    taken = [alert for body in inbox.bodies() if len(body) <= 2 for alert in body]
    assert sorted(alert["labels"]["case"] for alert in taken) == list("abcde")


def test_slack_says_what_since_when_what_rests_on_it_and_what_to_do(oncall, inbox):
    oncall.add_job("carrier", runbook="https://wiki.example/carrier")
    oncall.start(inbox.entry("slack"))
    oncall.run(explained())
    (body,) = inbox.bodies()
    short_id = oncall.store.open_incidents()[0].id[:8]
    assert body["text"] == "carrier/tracking is failing: $.eta is gone"
    assert body["blocks"][1]["text"]["text"].splitlines() == [
        "field_removed: $.eta is gone",
        "",
        "Since: 2026-01-05 09:30 UTC",
        "Replay cases that rest on it: support/where-is-it",
        "Runbook: https://wiki.example/carrier",
        f"Once your agent copes, accept it: {ACCEPT}",
        f"To acknowledge: dejarun alerts ack {short_id}",
    ]


def test_slack_text_stays_text_within_its_limits_and_is_paced(oncall, inbox):
    arrivals = []
    inbox.handler = lambda request: arrivals.append(time.monotonic()) or "ok"
    oncall.start(inbox.entry("slack"))
    case = broken(HOSTILE * 9, message=HOSTILE * 99, detail=f"{'&' * 999}\n" * 99)
    case.findings *= 30
    oncall.run(case, broken("other", "timeout"))
    body = inbox.bodies()[0]
    header, *sections = (block["text"]["text"] for block in body["blocks"])
    assert len(header) <= 150 and len(sections) > 1 and max(map(len, sections)) <= 3000
    assert "dejarun alerts ack" in sections[-1] and sum(map(len, sections)) <= 9000
    whole = "".join([body["text"], header, *sections])
    assert "&lt;!channel&gt;" in whole
    assert not re.search(r"[<>\0\ud800]|@everyone|&(?!amp;|lt;|gt;)", whole)
    assert arrivals[1] - arrivals[0] >= 1


def test_pagerduty_is_resolved_with_the_same_key_once_the_last_case_is(oncall, inbox):
    oncall.start(inbox.entry("pagerduty", routing_key="R0UT1NG"))
    oncall.run(*(broken(name, message="😀" * 2000) for name in "ab"))
    oncall.run(passing("a"), broken("b"))
    (trigger,) = inbox.bodies()
    assert len(trigger["payload"]["summary"].encode()) <= 1024
    assert len(trigger["dedup_key"]) <= 255
    oncall.run(passing("a"), passing("b"))
    assert inbox.bodies()[1:] == [
        {"routing_key": "R0UT1NG", "dedup_key": trigger["dedup_key"], "event_action": "resolve"}
    ]


def test_a_new_fault_pages_again_and_leaves_no_page_open(oncall, inbox):
    oncall.start(inbox.entry("pagerduty", routing_key="R0UT1NG"))
    for case in (broken(), broken(code="timeout"), passing()):
        oncall.run(case)
    events = [(body["event_action"], body["dedup_key"]) for body in inbox.bodies()]
    old, new = events[0][1], events[1][1]
    assert old != new
    assert events == [("trigger", old), ("trigger", new), ("resolve", old), ("resolve", new)]


def test_apprise_delivers_inert_text(oncall, inbox):
    oncall.start({"type": "apprise", "url": inbox.url.replace("http", "json")})
    assert oncall.run(broken(message=HOSTILE)) == oncall.run(passing()) == []
    firing, resolved = inbox.bodies()
    assert (firing["type"], firing["title"]) == ("failure", "carrier/tracking is failing")
    assert "channel" in firing["message"]
    assert not re.search(r"<[!@h]|@everyone|\]\(", firing["message"])
    assert resolved["type"] == "success"


def test_without_apprise_messages_wait_and_say_what_to_install(oncall, monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    oncall.start({"type": "apprise", "url": "json://127.0.0.1:9"})
    assert "dejarun[notify]" in oncall.run(broken())[0].error


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"type": "slack", "url": "hooks.example/hunter2"}, "not an HTTP URL"),
        ({"type": "webhook", "secret": "whsec_hunter2!"}, "must be base64"),
        ({"type": "webhook", "headers": {"X-Key": "hunter2\nX: y"}}, "one line of ASCII"),
        ({"type": "alertmanager", "labels": {"my-team": "a"}}, "my_team"),
        ({"type": "pagerduty", "routing_key": "hunter2", "report": True}, "page"),
    ],
)
def test_a_bad_entry_is_refused_with_its_place_and_without_its_secret(oncall, entry, complaint):
    with pytest.raises(ConfigError, match=rf"config.yaml:\d+.*{complaint}") as raised:
        oncall.start({"url": "http://127.0.0.1:9", **entry})
    assert "hunter2" not in str(raised.value)


@contextmanager
def alertmanager(folder, port):
    program = shutil.which("prometheus-alertmanager") or pytest.skip(
        "needs prometheus-alertmanager"
    )
    settings = folder / "alertmanager.json"
    settings.write_text(
        json.dumps({"route": {"receiver": "none"}, "receivers": [{"name": "none"}]})
    )
    options = [f"--config.file={settings}", f"--storage.path={folder / 'alertmanager'}"]
    options += ["--cluster.listen-address=", f"--web.listen-address=127.0.0.1:{port}"]
    with (
        subprocess.Popen([program, *options], stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        try:
            deadline = time.monotonic() + 60
            while time.monotonic() < deadline and process.poll() is None:
                with suppress(httpx.TransportError):
                    client.get("/-/ready")
                    break
                time.sleep(0.05)
            yield lambda: client.get("/api/v2/alerts").json()
        finally:
            process.kill()


def test_a_real_alertmanager_holds_what_fires_even_after_its_restart(oncall, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    entry = {"type": "alertmanager", "name": "am", "url": f"http://127.0.0.1:{port}/"}
    oncall.start({**entry, "labels": {"team": "shop"}})
    with alertmanager(tmp_path, port) as active:
        assert oncall.run(broken(), broken(HOSTILE, message=HOSTILE)) == []
        assert len(active()) == 2
        assert oncall.run(broken(code="timeout", message="too slow"), passing(HOSTILE)) == []
        (alert,) = active()
        assert (
            alert["labels"].items()
            >= {"job": "carrier", "case": "tracking", "team": "shop"}.items()
        )
        assert "too slow" in alert["annotations"]["summary"]
    with alertmanager(tmp_path, port) as active:
        oncall.runner.deliver("am", force=False)
        assert active() == []
        oncall.wait(minutes=1)
        assert oncall.runner.due() == {"am": oncall.now}
        assert oncall.runner.deliver("am", force=False) == []
        assert [again["labels"] for again in active()] == [alert["labels"]]
        oncall.run(passing())
        assert (active(), oncall.runner.due()) == ([], {})


def test_each_receiver_in_the_table_can_send_and_is_in_the_schema():
    schema = json.dumps(Settings.model_json_schema())
    for entry in RECEIVERS:
        spec = resolve_name(entry)
        assert spec.send is not BaseReceiver.send
        assert f'"#/$defs/{spec.__name__}"' in schema
