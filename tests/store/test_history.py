import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import pytest

from dejarun.common.results import CaseResult, Finding, JobResult, TrialResult
from dejarun.store import Incident, Message, open_store

START = datetime(2026, 1, 5, 9, 30, tzinfo=UTC)


def day(number):
    return START + timedelta(days=number)


def result(job="carrier", status="pass"):
    return JobResult.of(job, "canary", [CaseResult("tracking", status, [])])


def add_run(store, when, job="carrier", status="pass", **options):
    run_id = store.start_run(job, "canary", when, **options)
    store.finish_run(run_id, result(job, status), when + timedelta(seconds=1))
    return run_id


def incident(name, state, resolved=None):
    return Incident(name, "j", "canary", "case", name, state, "fail", START, [], resolved=resolved)


def test_a_result_is_read_back_by_another_store(store, database):
    run_id = add_run(store, START.astimezone(timezone(timedelta(hours=9))), status="fail")
    with open_store(database) as other:
        (run,) = other.history("carrier")
        assert other.run(run_id) == run
        assert other.run(run_id + 1) is other.run(10**30) is None
    assert (run.state, run.status, run.result) == ("finished", "fail", result(status="fail"))
    assert run.started.isoformat() == "2026-01-05T09:30:00+00:00"


def test_history_is_newest_first_and_leaves_out_what_was_tried_by_hand(store):
    first, second, third = (add_run(store, day(number)) for number in range(3))
    by_hand = add_run(store, day(3), ad_hoc=True)
    running = store.start_run("carrier", "canary", day(4))
    other = add_run(store, day(9), job="other")

    def ids(**filters):
        return [run.id for run in store.history("carrier", **filters)]

    assert ids() == [running, third, second, first]
    assert ids(limit=2, ad_hoc=True) == [running, by_hand]
    assert ids(limit=1, finished=True) == [third]
    assert ids(since=day(1), before=day(2)) == [second]
    assert {job: run.id for job, run in store.latest(finished=True).items()} == {
        "carrier": third,
        "other": other,
    }


def test_a_light_history_has_statuses_and_no_results(store):
    add_run(store, START, status="stale")
    (run,) = store.history("carrier", light=True)
    assert (run.status, run.result) == ("stale", None)


def test_a_trial_counts_once(store):
    run_id = store.start_run("nightly", "eval", START)
    trials = [TrialResult(case, number, "pass", []) for case in "ab" for number in range(20)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda trial: store.add_trials(run_id, trial), trials * 2))
    store.add_trials(run_id, TrialResult("a", 0, "fail", []))
    assert store.trials(run_id) == trials


@pytest.mark.parametrize("text", ["a\0b", "\udcff.jsonl", "\x1b0000", "é😀'\"%\\"])
def test_any_text_is_kept_as_it_is(store, text):
    findings = [Finding("code", "notice", text)]
    run_id = store.start_run(text, "eval", START)
    store.add_trials(run_id, trial := TrialResult(text, 1, "fail", findings))
    store.finish_run(run_id, outcome := JobResult.not_run(text, "eval", *findings), START)
    store.set_note(text, text, {text: [text]})
    assert store.latest()[text].result == outcome
    assert store.trials(run_id) == [trial]
    assert store.note(text, text) == {text: [text]}


def test_a_note_is_replaced_and_forgotten(store):
    store.set_note("a", "key", 1)
    store.set_note("a", "key", [])
    assert (store.note("a", "key", "none"), store.note("b", "key", "none")) == ([], "none")
    store.set_note("a", "key", None)
    assert store.note("a", "key", "none") == "none"


def test_a_result_and_its_alerts_are_stored_together_or_not_at_all(store):
    def alerts(tables):
        tables.save_incident(incident("a", "firing"))
        tables.queue(Message("m", "pager", "webhook", START))
        raise RuntimeError

    run_id = store.start_run("carrier", "canary", START)
    with pytest.raises(RuntimeError):
        store.finish_run(run_id, result(), START, alerts=alerts)
    assert (store.run(run_id).state, store.run(run_id).result) == ("running", None)
    assert store.open_incidents() == store.waiting_messages() == []


def test_writers_that_read_first_lose_no_update(store, database):
    def count(_):
        with open_store(database) as own, own.alert_tables(write=True) as tables:
            name = str(len(tables.incidents("firing")))
            tables.save_incident(incident(name, "firing"))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(16)))
    assert len(store.open_incidents()) == 16


KILLED = """
import datetime, sys
from dejarun.common.results import TrialResult
from dejarun.store import open_store
store = open_store(sys.argv[1])
with store.lock("job nightly"):
    run_id = store.start_run("nightly", "eval", datetime.datetime.now(datetime.UTC))
    store.add_trials(run_id, TrialResult("a", 1, "pass", []))
    print(run_id, flush=True)
    input()
"""


def test_a_killed_run_shows_as_interrupted_with_its_trials_and_frees_its_lock(store, database):
    command = [sys.executable, "-c", KILLED, database]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        run_id = int(process.stdout.readline())
        add_run(store, START)
        assert store.run(run_id).state == "running"
        with store.lock("job nightly") as mine:
            assert not mine
        process.kill()
    assert any(store.run(run_id).state == "interrupted" for _ in range(1000))
    add_run(store, START)
    assert store.latest()["nightly"].state == "interrupted"
    assert [trial.case for trial in store.trials(run_id)] == ["a"]
    with store.lock("job nightly") as mine:
        assert mine


def test_a_lock_admits_one_thread_at_a_time(store):
    inside, crowds = [], []

    def enter(number):
        with store.lock("door") as mine:
            if mine:
                inside.append(number)
                store.note("a", "b")
                crowds.append(len(inside))
                inside.remove(number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(enter, range(200)))
    assert set(crowds) == {1}


def test_pruning_spares_what_is_recent_open_undelivered_or_a_baseline(store):
    old = store.start_run("carrier", "canary", day(0))
    store.add_trials(old, TrialResult("a", 1, "pass", []))
    store.abandon_run(old)
    add_run(store, day(1))
    recent = add_run(store, day(20))
    running = store.start_run("carrier", "canary", day(0))
    nightly = [add_run(store, day(number), job="nightly") for number in range(3)]
    rare = add_run(store, day(0), job="rare")
    with store.alert_tables(write=True) as tables:
        tables.save_incident(incident("open", "firing"))
        tables.save_incident(incident("old", "resolved", day(1)))
        tables.save_incident(incident("new", "resolved", day(20)))
        for state in ("waiting", "delivered", "rejected", "orphaned"):
            tables.queue(Message(state, "pager", "webhook", START, state=state))

    assert store.prune(day(10), keep={"nightly": 2}) == 3

    left = {run.id for job in store.jobs() for run in store.history(job)}
    assert left == {recent, running, rare, *nightly[1:]}
    assert store.trials(old) == []
    assert [one.id for one in store.open_incidents() + store.resolved_incidents()] == [
        "open",
        "new",
    ]
    with store.alert_tables() as tables:
        kept = tables.messages("waiting", "delivered", "rejected", "orphaned")
    assert [message.id for message in kept] == ["waiting", "rejected", "orphaned"]


def test_only_the_texts_that_may_quote_a_trace_are_revised(store):
    def failed(said):
        return [Finding("field_removed", "breaking", f'it said "{said}"\n\ud83d', path="Mia")]

    add_run(store, START)
    run_id = store.start_run("Mia", "eval", START)
    store.add_trials(run_id, TrialResult("Mia", 1, "fail", failed("Mia")))
    cases = [CaseResult("Mia", "fail", failed("Mia"))]
    store.finish_run(run_id, JobResult.of("Mia", "eval", cases), START)
    for dry_run in (True, False):
        assert store.revise_quotes(lambda text: text.replace("Mia", "x"), dry_run=dry_run) == 2
    assert store.trials(run_id) == [TrialResult("Mia", 1, "fail", failed("x"))]
    assert store.run(run_id).result.cases == [CaseResult("Mia", "fail", failed("x"))]
