import json
import re
import time

import pytest
import trustme

from tests.support.daemon import Daemon, until
from tests.support.model import says
from tests.support.servers import Redis, free_port

pytestmark = pytest.mark.cluster

CHECKS = """
import os

def polite(seen):
    return True

def nosy(seen):
    open(os.environ["SHOP_LOG"], "a").write("nosy ran")
    return True
"""


def only_job(ran):
    (job,) = ran.json()["jobs"]
    return job


def ended(process):
    out, err = process.communicate(timeout=120)
    assert out, err
    return json.loads(out)["jobs"][0]


def passed(count):
    return [(number, "pass") for number in range(1, count + 1)]


def comparable(ran):
    for job in (jobs := ran.json()["jobs"]):
        job.get("summary", {}).pop("seconds_per_trial", None)
    return re.sub(
        r'(?<=trials/)[^"\s]+|(?<=traces diff )[0-9a-f]{16}', "…", json.dumps(jobs, indent=1)
    )


def test_suites_give_the_same_results_locally_and_on_two_workers(fleet_of, redis):
    fleet = fleet_of("order", "FAIL badly", "crash")
    fleet.write("checks.py", CHECKS)
    cases = [
        {"trace": "runs/hello.jsonl", "expect": [{"check": "checks:polite"}]},
        {"trace": "runs/order.jsonl", "expect": [{"never_calls": "search_orders"}]},
        {"trace": "runs/FAIL badly.jsonl"},
    ]
    fleet.suite("live", cases=[*cases, {"trace": "runs/crash.jsonl"}], repeat=2)
    fleet.suite("same", kind="replay", cases=cases)
    fleet.suite("edited", kind="replay", cases=cases, env=fleet.env | {"SHOP_PROMPT": "Sell."})
    usual = fleet.model.reply
    fleet.model.reply = lambda body: says("CRASH") if "crash" in str(body) else usual(body)
    local = fleet.run("run", "--json")

    fleet.write("config.yaml", {"broker": redis.url, "state": "elsewhere/.dejarun"})
    workers = fleet.workers(2)
    (fleet.root / "shop.py").unlink()  # so nothing can have run here
    remote = fleet.run("run", "--json")

    assert comparable(remote).replace("elsewhere/", "") == comparable(local)
    statuses = {job["job"]: [c["status"] for c in job["cases"]] for job in remote.json()["jobs"]}
    assert statuses == {
        "live": ["pass", "fail", "fail", "inconclusive"],
        "same": ["pass", "fail", "pass"],
        "edited": ["fail", "fail", "fail"],
    }
    assert all(worker.events("run_joined") for worker in workers)
    assert [worker.stop() for worker in workers] == [0, 0]
    assert not redis.client().keys("dejarun:task:*")


def test_concurrency_budget_and_timeout_hold_across_workers(fleet_of, redis):
    fleet = fleet_of(broker=redis.url)
    fleet.suite(repeat=50, concurrency=3, budget={"tokens": 150})
    fleet.suite("slow", repeat=1, timeout="8s")
    fleet.workers(2, slots=4)
    fleet.model.stall = (1, 2, 3)
    run = fleet.begin("live")
    until(lambda: fleet.model.at_once == 3)
    time.sleep(1)  # for a fourth, which must not come
    fleet.model.go_on.set()
    assert "budget_spent" in [finding["code"] for finding in ended(run)["findings"]]
    assert fleet.model.most_at_once == 3
    # 15 tokens each, and the two that were under way when the tenth ended.
    assert fleet.model.asked == len(fleet.trials()) == 12

    fleet.model.reply = lambda body: says("HANG")
    (case,) = only_job(fleet.run("run", "slow", "--json"))["cases"]
    assert [finding["code"] for finding in case["findings"]] == ["timeout"]
    assert fleet.model.asked == 13


def test_a_trial_lost_with_its_worker_is_run_again_and_counts_once(fleet_of, redis):
    fleet = fleet_of(broker=redis.url)
    fleet.suite(repeat=6, concurrency=2, timeout="1h")
    doomed, _ = fleet.workers(2)
    fleet.model.stall = (3, 4)
    run = fleet.begin()
    until(lambda: fleet.model.asked == 4)  # one on each worker
    doomed.kill()
    fleet.model.go_on.set()
    assert ended(run)["cases"][0]["trials"] == {"pass": 6, "fail": 0, "inconclusive": 0, "error": 0}
    assert fleet.trials() == passed(6)
    assert fleet.model.asked == 7


@pytest.mark.parametrize("durable", [False, True], ids=["forgetful", "durable"])
def test_a_restart_of_redis_loses_no_trial_and_counts_none_twice(fleet_of, durable):
    with Redis(durable=durable) as redis:
        fleet = fleet_of(broker=redis.url)
        fleet.suite(repeat=8, concurrency=4)
        workers = fleet.workers(2)
        fleet.model.stall = (3, 4)
        run = fleet.begin()
        until(lambda: fleet.model.asked == 4)  # two are running, and two are queued
        redis.stop()
        fleet.model.go_on.set()
        for worker in workers:
            worker.sees("broker_failed")
        redis.start()
        assert ended(run)["summary"]["trials"]["pass"] == 8
        assert fleet.trials() == passed(8)
        assert 8 <= fleet.model.asked <= 10
        assert not any(redis.password in worker.log for worker in workers)


def test_a_task_that_vanishes_from_the_queue_is_sent_again(fleet_of, redis):
    fleet = fleet_of(broker=redis.url)
    fleet.suite(repeat=2, concurrency=2, timeout="15s")
    fleet.workers(1)
    fleet.model.stall = (1,)
    run = fleet.begin()
    until(lambda: fleet.model.asked)
    until(lambda: redis.client().delete("dejarun:queue:live"))
    fleet.model.go_on.set()
    assert ended(run)["status"] == "pass"
    assert (fleet.trials(), fleet.model.asked) == (passed(2), 2)


def test_a_stopping_worker_finishes_its_trial_and_a_job_left_alone_is_an_error(fleet_of, redis):
    fleet = fleet_of(broker=redis.url)
    fleet.suite(repeat=100, concurrency=1, timeout="12s")
    (worker,) = fleet.workers(1)
    fleet.model.stall = (2,)
    run = fleet.begin()
    until(lambda: fleet.model.asked == 2)
    worker.process.terminate()
    worker.sees("draining")
    fleet.model.go_on.set()
    assert worker.wait() == 0
    job = ended(run)
    assert (job["status"], run.returncode) == ("error", 3)
    assert job["findings"][0]["code"] == "worker_unavailable"
    assert fleet.trials() == [*passed(2), (3, "error")]


def test_without_a_worker_or_a_broker_a_job_is_an_error_that_says_why(fleet_of, redis):
    fleet = fleet_of(broker=redis.url)
    fleet.suite("live")
    fleet.suite("again", kind="replay")
    fleet.write("down.yaml", {"broker": f"redis://:hunter22@127.0.0.1:{free_port()}", "state": "b"})
    down = fleet.start("--config", "down.yaml", "run", "live")
    for run in [fleet.begin("live"), fleet.begin("again")]:
        job = ended(run)
        assert (job["status"], run.returncode) == ("error", 3)
        assert re.search(r"no worker for .* is alive on 127.*: dejarun worker", json.dumps(job))
    said = "".join(down.communicate(timeout=120))
    assert down.returncode == 3
    assert "cannot be used" in said
    assert "hunter22" not in said


def test_a_worker_runs_only_what_its_own_configuration_names_today(fleet_of, redis):
    fleet = fleet_of(broker=redis.url)
    fleet.write("checks.py", CHECKS)
    fleet.suite(repeat=1)
    (worker,) = fleet.workers(1)
    nosy = [{"trace": "runs/hello.jsonl", "expect": [{"check": "checks:nosy"}]}]
    for keys in ({"agent": "checks:nosy"}, {"setup": "checks:nosy"}, {"cases": nosy}):
        fleet.suite(repeat=1, **keys)
        ran = fleet.run("run")
        assert ran.status == 3
        assert re.search(r"its live.yaml does not name the \w+ checks:nosy", ran.text), ran.text
    assert not fleet.log.exists()

    for name in ("live", "added"):
        fleet.suite(name, repeat=1, cases=nosy)
        worker.host.write(f"suites/{name}.yaml", (fleet.root / f"suites/{name}.yaml").read_bytes())
    assert fleet.run("run").status == 0
    # In each suite, on the trial and on the model that does nothing.
    assert fleet.log.read_text() == "nosy ran" * 4

    worker.host.write("checks.py", CHECKS.replace("True", "False"))
    assert fleet.run("run", "live").status == 1  # each run imports afresh


def test_no_secret_reaches_redis(fleet_of, redis):
    secrets = {"SHOP_KEY": 'quiet"word-4711', "JUDGE_KEY": "judges-own-0815"}
    fleet = fleet_of(broker=redis.url)
    leak = (
        'import os\ndef leak():\n    raise ValueError(os.environ["SHOP_PROMPT"] + " mia@corp.com")'
    )
    fleet.write("setups.py", leak)
    env = fleet.env | {"SHOP_PROMPT": "${SHOP_KEY}"}
    judge = {"url": fleet.env["SHOP_URL"], "model": "m", "api_key": "${JUDGE_KEY}"}
    cases = [{"trace": "runs/hello.jsonl", "expect": [{"never_says": "${SHOP_KEY}"}]}]
    fleet.suite(repeat=1, env=env, judge=judge, cases=cases)
    fleet.suite("broken", repeat=1, env=env, setup="setups:leak")
    tool = {"name": "orders", "tool": "shop:search_orders", "args": {"customer_id": "C-99"}}
    fleet.write("canaries/stock.yaml", {"cases": [tool]})
    fleet.workers(1, env={"SHOP_KEY": secrets["SHOP_KEY"]})
    fleet.model.reply = lambda body: says(body["messages"][0]["content"])
    assert fleet.run("canary", "record", env=fleet.env).status == 0

    ran = fleet.run("run", "--json", env=secrets | fleet.env)
    statuses = {job["job"]: job["status"] for job in ran.json()["jobs"]}
    assert statuses == {"live": "fail", "broken": "inconclusive", "stock": "pass"}
    written = redis.written()
    assert b"shop:answer" in written
    assert b"setup raised ValueError" in written
    for private in (b"word-4711", b"judges-own", b"mia@corp", b"C-99", b"pickle"):
        assert private not in written
    kept = [file.read_text() for file in (fleet.root / ".dejarun/trials").rglob("*.jsonl")]
    assert kept
    assert "word-4711" not in "".join([*kept, ran.text])


def test_a_secret_in_the_redaction_rules_stays_out_of_redis_in_any_encoding(fleet_of, redis):
    fleet, secret = fleet_of(), {"CODE_WORD": "open-sesame"}
    config = f"broker: {redis.url}\nredact: {{patterns: ['${{CODE_WORD}}']}}"
    fleet.write("config.yaml", config.encode("utf-16"))
    fleet.suite(kind="replay")
    fleet.workers(1, env=secret)
    assert fleet.run("run", env=secret).status == 0
    assert b"shop:answer" in redis.written()
    assert b"sesame" not in redis.written()


def test_the_agents_own_celery_settings_do_not_redirect_the_work(fleet_of, redis):
    elsewhere = f"redis://127.0.0.1:{free_port()}"
    env = dict.fromkeys(["CELERY_BROKER_URL", "CELERY_RESULT_BACKEND"], elsewhere)
    env |= {"CELERY_CONFIG_MODULE": "absent", "DJANGO_SETTINGS_MODULE": "absent"}
    fleet = fleet_of(broker=redis.url)
    fleet.suite(repeat=1)
    fleet.workers(1, env=env)
    ran = fleet.run_process("run", env=env)
    assert (ran.status, ran.err) == (0, "")


def test_a_broker_over_tls_is_verified(fleet_of, tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pem = tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    files = ("--tls-cert-file", pem, "--tls-key-file", pem, "--tls-auth-clients", "no")
    with Redis("--tls-port", port, *files) as redis:
        url = f"rediss://:{redis.password}@127.0.0.1:{port}/0"
        fleet = fleet_of(broker=f"{url}?ssl_ca_certs={tmp_path / 'ca.pem'}")
        fleet.suite(repeat=1)
        fleet.workers(1)
        assert fleet.run("run").status == 0

        fleet.write("config.yaml", {"broker": url})
        with Daemon(fleet, command=["worker"]) as stranger:
            for client in ("broker_failed", "celery.worker.consumer.consumer"):
                assert "CERTIFICATE_VERIFY_FAILED" in stranger.sees(client)["message"]
            assert stranger.stop() == 0


STREAMING = """
import dejarun, json, os, shop

@dejarun.agent
def answer(question):
    request = {"model": "m", "stream": True, "messages": [{"role": "user", "content": question}]}
    url = f"{os.environ['SHOP_URL']}/v1/chat/completions"
    with shop._client.stream("POST", url, json=request) as response:
        events = [json.loads(line[6:]) for line in response.iter_lines() if "{" in line]
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)
"""


def test_no_piece_of_a_secret_reaches_redis_from_a_stream_or_a_shortened_quote(fleet_of, redis):
    pieces = ["zq1x", "zq2x", "zq3x", "zq4x"] * 20  # as the model's deltas split it
    secret = {"SHOP_PHRASE": "".join(pieces)}
    fleet = fleet_of(broker=redis.url)
    fleet.write("streaming.py", STREAMING)
    cases = [{"trace": "runs/hello.jsonl", "expect": [{"says": "goodbye"}]}]
    env = fleet.env | {"PHRASE": "${SHOP_PHRASE}"}
    fleet.suite("streamed", agent="streaming:answer", repeat=1, env=env, cases=cases)
    fleet.suite("quoted", repeat=1, env=env, cases=cases)
    fleet.workers(1, env=secret)
    fleet.model.reply = lambda body: says(secret["SHOP_PHRASE"])
    for job in ("quoted", "streamed"):
        ran = fleet.run("run", job, env=secret)
        assert ran.status == 1, ran.text
        assert not re.findall(r".{0,40}zq\dx", redis.written().decode() + ran.text)[:3], job


def test_a_worker_without_the_web_token_reloads_only_for_an_edit(fleet_of, redis):
    fleet = fleet_of(broker=redis.url, web={"token": "${UNSET_WEB_TOKEN}"})
    fleet.suite(repeat=1)
    (worker,) = fleet.workers(1)
    assert fleet.run("run").status == 0
    worker.sees("run_joined")
    assert not worker.events("reloaded")
    worker.host.write("suites/more.yaml", (fleet.root / "suites/live.yaml").read_bytes())
    assert "2 suites" in worker.sees("reloaded")["message"]


def test_an_edit_of_env_is_not_passed_by_a_worker_that_still_has_the_old_one(fleet_of, redis):
    fleet = fleet_of(broker=redis.url)
    fleet.suite(kind="replay")
    (worker,) = fleet.workers(1, env={"PROMPT": "Help."})
    fleet.suite(kind="replay", env=fleet.env | {"SHOP_PROMPT": "${PROMPT}"})
    ran = fleet.run("run", env={"PROMPT": "Unused."})
    assert ran.status == 3, ran.text
    assert 'its live.yaml has another "env". Give the worker the same suite' in ran.text

    worker.host.write("suites/live.yaml", (fleet.root / "suites/live.yaml").read_bytes())
    assert fleet.run("run", env={"PROMPT": "Unused."}).status == 0  # the value is the worker's
