import pytest

import dejarun
from dejarun.alerts.incidents import IncidentTracker
from dejarun.common.results import EvalSummary, JobResult, TrialCounts, TrialResult
from dejarun.jobs import Runner
from dejarun.store import Acceptance
from dejarun.store import history as stored
from tests.report.history import DAY, HOUR, MORNING, History, breaking, case, notice

NIGHT = MORNING - 3 * HOUR


def answers(report):
    return {answer["question"]: answer["changed"] for answer in report["answers"]}


def answer(report, question):
    return next(each for each in report["answers"] if each["question"] == question)


def states(report):
    return [(problem["case"], problem["state"]) for problem in report["problems"]]


@pytest.fixture
def world(tmp_path):
    history = History(tmp_path, api="canary")
    with history.store:
        yield history


@pytest.fixture
def evals(tmp_path):
    history = History(tmp_path, nightly="eval")
    with history.store:
        yield history


def test_no_jobs_is_unknown_and_not_quiet(tmp_path):
    report = History(tmp_path).report()
    assert set(answers(report).values()) == {"unknown"}
    assert report["headline"] == "No verdict on our code, the model or the world."
    assert not report["quiet"]


def test_a_quiet_night_is_one_line(tmp_path):
    history = History(tmp_path, support="replay", nightly="eval", api="canary")
    history.run("support", NIGHT, case())
    history.run("api", NIGHT, case())
    history.eval("nightly", NIGHT)
    written = history.write()
    assert written.quiet
    assert written.summary == "A quiet night: no change in our code, the model or the world."
    assert "Problems" not in written.html.read_text() + written.markdown.read_text()


def test_one_kind_never_answers_for_another(world):
    world.run("api", NIGHT, case())
    report = world.report()
    assert answers(report) == {"code": "unknown", "model": "unknown", "world": "no"}
    assert report["headline"].endswith("No verdict on our code or the model.")


@pytest.mark.parametrize(
    ("statuses", "changed"),
    [
        (["pass"], "no"),
        (["fail"], "yes"),
        (["stale"], "yes"),
        (["error"], "unknown"),
        (["inconclusive"], "unknown"),
        (["pass", "error"], "unknown"),
        (["fail", "error"], "yes"),
        ([], "unknown"),
    ],
)
def test_no_takes_a_verdict_on_every_case(tmp_path, statuses, changed):
    history = History(tmp_path, support="replay")
    history.run("support", NIGHT, *(case(str(n), status) for n, status in enumerate(statuses)))
    report = history.report()
    assert answers(report)["code"] == changed
    assert report["quiet"] == (changed == "no")


def test_a_failure_that_came_and_went_still_shows(world):
    for hour, status in enumerate(["pass", "fail", "fail", "pass"]):
        world.run("api", NIGHT + (hour - 4) * HOUR, case("a", status))
    report = world.report()
    assert answer(report, "world")["verdict"] == "Changed, then recovered"
    assert states(report) == [("a", "transient")]
    assert report["problems"][0]["failures"] == 2
    assert report["jobs"][0]["cases"][0]["nights"][-1] == "fail"


def test_a_problem_is_new_then_open_then_resolved_then_gone(world):
    seen = []
    for day, status in enumerate(["fail", "fail", "error", "pass", "pass"]):
        world.run("api", NIGHT + day * DAY, case("a", status))
        report = world.report(MORNING + day * DAY)
        seen.append(([state for _, state in states(report)], report["quiet"]))
    expected = [["new"], ["ongoing"], ["ongoing"], ["resolved"]]
    assert seen == [*((state, False) for state in expected), ([], True)]


def test_breaking_in_a_new_way_is_new_again(world):
    world.run("api", NIGHT - DAY, case("a", "fail"))
    world.write(MORNING - DAY)
    world.run("api", NIGHT, case("a", "fail", breaking("type_changed")))
    assert states(world.report()) == [("a", "new")]


def test_removing_a_case_or_its_job_does_not_unsay_a_failure(world):
    world.run("api", NIGHT, case("a", "fail"), case("b", "fail"))
    world.run("api", NIGHT + HOUR, case("b", "fail"))
    (world.project.root / "canaries/api.yaml").unlink()
    world.reload()
    report = world.report()
    assert states(report) == [("a", "removed"), ("b", "removed")]
    assert answers(report)["world"] == "yes"


def test_a_removed_case_has_not_recovered(world):
    world.run("api", NIGHT, case("a", "fail"), case("b", "fail"))
    world.run("api", NIGHT + HOUR, case("a"))
    assert world.report()["headline"].startswith("The world changed. 1 failing case was removed.")


def test_removing_yesterdays_failure_makes_no_quiet_night(world):
    world.run("api", NIGHT - DAY, case("a"), case("b", "fail"))
    world.write(MORNING - DAY)
    world.run("api", NIGHT, case("a"))
    assert not world.report()["quiet"]


def test_a_run_under_way_during_a_report_falls_into_the_next(world):
    run = world.store.start_run("api", "canary", NIGHT)
    assert world.report()["jobs"][0]["running"]
    world.store.finish_run(run, JobResult.of("api", "canary", [case("a", "fail")]), NIGHT + HOUR)
    world.run("api", MORNING + HOUR, case())
    assert states(world.report(MORNING + DAY)) == [("a", "transient")]


def test_yesterdays_pass_is_no_evidence_today(world):
    world.run("api", NIGHT, case())
    world.write()
    assert answers(world.report(MORNING + HOUR / 60))["world"] == "no"
    report = world.report(MORNING + DAY)
    assert answers(report)["world"] == "unknown"
    assert report["gaps"][0]["message"] == "runs only on request; it last ran 10 Mar 03:00"


def test_part_of_a_job_run_by_hand_is_no_evidence(world):
    world.run("api", NIGHT, case(), ad_hoc=True)
    assert answers(world.report())["world"] == "unknown"


@pytest.mark.parametrize(
    ("hours_ago", "reasons", "changed"),
    [
        ([3, 2, 1], [], "no"),
        ([5, 4], ["overdue"], "unknown"),
        ([9, 1], ["missed"], "no"),
        ([], ["overdue"], "unknown"),
    ],
)
def test_a_schedule_that_was_not_kept_shows(tmp_path, hours_ago, reasons, changed):
    history = History(tmp_path, api=("canary", "@hourly"))
    for hours in hours_ago:
        history.run("api", MORNING - hours * HOUR, case())
    report = history.report()
    assert [gap["reason"] for gap in report["gaps"]] == reasons
    assert (answers(report)["world"], report["quiet"]) == (changed, not reasons)


@pytest.mark.parametrize(
    ("before", "after", "zone", "hours_later", "reasons"),
    [
        ("0 2 * * *", "@hourly", "UTC", 12, []),
        ("0 2 * * *", "0 4 * * *", "UTC", 25, []),
        ("0 2 * * *", "0 2 * * *", "America/New_York", 25, []),
        ("@hourly", "0 2 * * *", "UTC", 12, []),
        (None, "@hourly", "UTC", 100, []),
        ("0 2 * * *", "@hourly", "UTC", 30, ["overdue"]),  # by either schedule
    ],
)
def test_an_edit_of_a_schedule_or_zone_invents_no_missed_run(
    tmp_path, before, after, zone, hours_later, reasons
):
    def late(now):
        return [gap["reason"] for gap in history.report(now)["gaps"] if gap["reason"] != "idle"]

    def run(at):
        with Runner(history.deployment, lambda: at) as runner:
            runner.note_schedules()
        history.run("api", at, case())

    history = History(tmp_path, api=("canary", before))
    run(first := MORNING - 4 * HOUR)
    history.project.write("config.yaml", {"timezone": zone})
    history.add_job("api", "canary", after)
    history.reload()
    later = first + hours_later * HOUR
    assert late(later) == reasons
    run(later)
    assert late(later + HOUR / 6) == ["missed"] * len(reasons)
    assert late(later + 2 * DAY) == ["overdue"]


def test_a_killed_run_is_no_verdict(world):
    world.run("api", NIGHT, case())
    world.store.abandon_run(world.store.start_run("api", "canary", NIGHT + HOUR))
    report = world.report()
    assert answers(report)["world"] == "unknown"
    assert report["gaps"][0]["reason"] == "interrupted"


@pytest.mark.parametrize(
    ("last_ran", "started", "reasons", "changed"),
    [
        (1, 0, [], "no"),
        (4, 3, ["overdue"], "unknown"),  # it hangs
        (72, 71, ["overdue"], "unknown"),
        (9, 0, ["missed"], "no"),  # the daemon is back, and making up for the job and the report
        (72, 0, ["no_verdict", "missed"], "unknown"),
    ],
)
def test_a_run_under_way_excuses_no_lateness(tmp_path, last_ran, started, reasons, changed):
    history = History(tmp_path, api=("canary", "@hourly"), other="canary")
    history.run("other", NIGHT, case())
    history.run("api", MORNING - last_ran * HOUR, case())
    history.store.start_run("api", "canary", MORNING - started * HOUR)
    report = history.report()
    assert [gap["reason"] for gap in report["gaps"]] == reasons
    assert (answers(report)["world"], report["quiet"]) == (changed, not reasons)


@pytest.mark.parametrize(("status", "quiet"), [("pass", True), ("error", False)])
def test_a_job_that_was_not_due_stands_as_it_last_did(tmp_path, status, quiet):
    history = History(tmp_path, api=("canary", "@monthly"), other="canary")
    history.run("other", NIGHT, case())
    history.run("api", MORNING - 3 * DAY, case("a", status))
    assert history.report()["quiet"] == quiet


@pytest.mark.parametrize("status", ["stale", "error"])
def test_the_headline_counts_eval_cases_that_cannot_run(evals, status):
    evals.eval("nightly", NIGHT, cases=[case("a"), case("b"), case("c", status)])
    report = evals.report()
    assert report["headline"].startswith("1 eval case cannot run.")
    assert not report["quiet"]


def test_an_error_that_passed_is_listed_and_blinds_nothing(world):
    world.run("api", NIGHT, case("a", "error", notice("no_baseline")))
    world.run("api", NIGHT + HOUR, case())
    report = world.report()
    assert (answers(report)["world"], report["gaps"][0]["reason"]) == ("no", "recovered")
    assert report["headline"].startswith("1 job had no verdict for a time.")


@pytest.mark.parametrize(
    ("finding", "changed", "verdict"),
    [
        (None, "no", "No drift"),
        (notice("history_too_short"), "unknown", "Unknown"),
        (notice("no_verdict"), "unknown", "Unknown"),
        (notice("drift_suspect"), "unknown", "Suspected"),
        (breaking("drift_confirmed"), "yes", "Changed"),
        (notice("served_model_changed"), "yes", "Changed"),
    ],
)
def test_the_model_is_judged_by_drift_and_not_by_a_failing_case(evals, finding, changed, verdict):
    evals.eval("nightly", NIGHT, (3, 0), [finding] if finding else [])
    given = answer(evals.report(), "model")
    assert (given["changed"], given["verdict"]) == (changed, verdict)


def test_a_quiet_night_still_counts_failing_eval_cases(evals):
    evals.eval("nightly", NIGHT, (3, 0))
    assert evals.report()["headline"].endswith("1 eval case fails.")


def test_a_known_failure_that_still_happens_is_named_with_its_age(evals):
    def seeded(name, passed):
        facts = {"failure": f"refunded the {name} order", "failed_at": NIGHT - 12 * DAY}
        counts = TrialCounts(passed, 12 - passed)
        return case(name, "pass" if passed == 12 else "fail", trials=counts, **facts)

    evals.eval("nightly", NIGHT, cases=[seeded("wrong", 1), seeded("rare", 9), seeded("old", 12)])
    written = evals.write()
    assert not written.quiet and written.headline.startswith("1 known failure still happens.")
    for text in (written.summary, written.html.read_text(), written.markdown.read_text()):
        assert "refunded the wrong order" in text and "the rare order" not in text
        assert "11 of 12 trials in the last run; seen in production 12 days ago" in text


@pytest.mark.parametrize(("job", "kind"), [("api", "canary"), ("nightly", "eval")])
def test_an_accepted_change_is_not_a_recovery(tmp_path, job, kind):
    history = History(tmp_path, **{job: kind})
    if kind == "eval":
        run = history.eval(job, NIGHT, findings=(shown := [breaking("drift_confirmed")]))
        facts = {"case": None}
    else:
        run = history.run(job, NIGHT, case("a", "fail", *(shown := [breaking()])))
        facts = {"case": "a", "impact": "breaks", "impact_detail": "KeyError: 'eta'"}
    made = Acceptance(
        "a1", job, kind, at=NIGHT + HOUR, by="noor", run=run, changes=["1"], findings=shown, **facts
    )
    IncidentTracker(history.deployment).accept(history.store, made)
    history.eval(job, NIGHT + 2 * HOUR) if kind == "eval" else history.run(
        job, NIGHT + 2 * HOUR, case()
    )
    written = history.write()
    assert ("still breaks the agent" in written.headline) == (kind == "canary")
    for text in (written.html.read_text(), written.markdown.read_text()):
        assert "accepted by noor on 10 Mar 04:00" in text
        assert "recovered" not in text and "Came and went" not in text


@pytest.mark.parametrize("agent_ran", [True, False])
def test_an_eval_with_nothing_to_seed_from_is_trouble_only_if_no_run_is_seen(tmp_path, agent_ran):
    history = History(tmp_path, nightly="eval", api="canary")
    if agent_ran:
        with dejarun.record(tmp_path / "traces/run.jsonl"):
            dejarun.agent(name="answer")(lambda: None)()
    history.project.write("shop.py", "import dejarun\n@dejarun.agent()\ndef answer(): ...")
    history.project.write("suites/nightly.yaml", "{kind: eval, agent: 'shop:answer', seed: {}}")
    history.reload()
    with Runner(history.deployment, lambda: NIGHT) as runner:
        runner.run("nightly")
    history.run("api", NIGHT, case())
    report = history.report()
    assert (answers(report)["model"], report["quiet"]) == ("unknown", agent_ran)


def test_a_spent_quota_is_not_drift(evals):
    evals.eval("nightly", NIGHT, findings=[breaking("quota_spent"), notice("no_verdict")])
    assert answers(evals.report())["model"] == "unknown"


def test_drift_names_what_of_ours_changed_with_it(evals):
    evals.eval("nightly", NIGHT, findings=[breaking("drift_confirmed", cause="prompt")])
    assert "Our prompt changed" in answer(evals.report(), "model")["evidence"]


def test_recurrences_and_missing_expectations_have_their_sections(evals):
    cases = [
        case("back", "fail", notice("recurrence")),
        case("vague", "inconclusive", notice("needs_expectation")),
    ]
    evals.eval("nightly", NIGHT, cases=cases)
    written = evals.write()
    assert written.headline.startswith("1 fixed failure is back.")
    for text in (written.html.read_text(), written.markdown.read_text()):
        _, _, rest = text.partition("Recurrences")
        recurrences, _, unexpected = rest.partition("Failures that need an expectation")
        assert "back" in recurrences and "vague" in unexpected


def test_a_notice_is_news_once_even_in_a_run_that_passed(world):
    robots = notice("robots_changed", detail="+Disallow: /x")
    for hour, findings in enumerate([[], [robots], [], [], [], [], [robots]]):
        world.run("api", NIGHT + (hour - 6) * HOUR, case("a", "pass", *findings))
    assert answer(world.report(), "world")["verdict"] == "Nothing broke"
    world.run("api", NIGHT + DAY, case("a", "pass", robots))
    assert [each["new"] for each in world.report(MORNING + DAY)["notices"]] == [False]


def test_one_notice_for_several_cases_keeps_each_command(world):
    cases = [case(n, "pass", notice("robots_changed", remedy=f"record --case {n}")) for n in "ab"]
    world.run("api", NIGHT, *cases)
    page = world.write().html.read_text()
    assert page.count("something to know") == 2  # once in the answer, once in its section
    assert "record --case a\nrecord --case b" in page


def test_green_replays_say_when_they_rest_on_old_evidence(tmp_path):
    history = History(tmp_path, support="replay", api="canary")
    history.run("support", NIGHT, case())
    shown = [breaking()]
    run = history.run("api", NIGHT, case("eta", "fail", *shown, old_evidence=["support/a"]))
    assert answer(history.report(), "code")["evidence"].endswith("1 case rests on old evidence.")
    made = Acceptance("a1", "api", "canary", "eta", NIGHT + HOUR, "noor", run, ["1"], shown)
    IncidentTracker(history.deployment).accept(history.store, made)
    assert answer(history.report(), "code")["evidence"].endswith("1 case rests on old evidence.")


def test_an_eval_that_only_watches_has_no_pass_rate_and_no_missing_verdict(evals):
    summary = EvalSummary(TrialCounts(), None, None, [], 0, 0, None, None, {}, 0.5, watched=1)
    evals.run("nightly", NIGHT, case("a", reference=True), summary=summary)
    written = evals.write()
    for text in (written.html.read_text(), written.markdown.read_text()):
        assert "no pass rate, as it only watches" in text
        assert "no verdict in" not in text and "A case passes" not in text and "0 pass" not in text


def test_tokens_include_runs_by_hand_and_killed_runs(evals):
    evals.eval("nightly", NIGHT - 5 * DAY)
    evals.eval("nightly", NIGHT)
    evals.eval("nightly", NIGHT + HOUR, ad_hoc=True)
    killed = evals.store.start_run("nightly", "eval", NIGHT + 2 * HOUR)
    evals.store.add_trials(killed, TrialResult("a", 1, "pass", [], input_tokens=7))
    evals.store.abandon_run(killed)
    (job,) = evals.report()["jobs"]
    assert (job["spend"]["input_tokens"], job["spend_in_all"]["input_tokens"]) == (12_007, 18_007)


def test_the_chart_marks_changes_of_prompt_and_model(evals):
    for back, versions in [(2, ("a", "m1")), (1, ("b", "m1")), (0, ("b", "m2"))]:
        named = dict(zip(("prompt", "served_model"), versions, strict=True))
        evals.eval("nightly", NIGHT - back * DAY, versions=named)
    changes = [point["changes"] for point in evals.report()["jobs"][0]["points"]]
    assert changes == [{}, {"prompt": ["a", "b"]}, {"served_model": ["m1", "m2"]}]


def test_a_night_shows_its_worst_without_reading_every_result(world, monkeypatch):
    for hour in range(72):
        at = MORNING.replace(hour=0) - 5 * DAY + hour * HOUR
        world.run("api", at, case("a", "fail" if hour == 30 else "pass"), case("b"))
    decoded, decode = [], stored.from_json
    monkeypatch.setattr(stored, "from_json", lambda *given: decoded.append(1) or decode(*given))
    rows = {row["case"]: row["nights"][-6:-2] for row in world.report()["jobs"][0]["cases"]}
    assert rows == {"a": ["pass", "fail", "pass", None], "b": ["pass", "pass", "pass", None]}
    assert 0 < len(decoded) < 10


def test_nights_and_times_are_in_the_configured_zone(tmp_path):
    history = History(tmp_path, {"timezone": "America/Los_Angeles"}, api="canary")
    history.run("api", NIGHT, case("a", "fail"))
    written = history.write()
    for file in (written.html, written.markdown):
        assert "since 9 Mar 20:00" in file.read_text()
    assert history.report()["nights"][-1] == "2026-03-09"


def test_messages_that_nobody_has_tried_to_send_are_not_getting_through(tmp_path):
    alerts = [{"type": "webhook", "url": "${NO_SUCH_HOOK}", "report": True}]
    history = History(tmp_path, {"alerts": alerts}, api="canary")
    with Runner(history.deployment, lambda: MORNING - DAY) as runner:
        runner.report()
        runner.deliver()
    history.run("api", NIGHT, case())
    report = history.report()
    assert report["headline"].startswith("Alerts are not getting through.")
    assert not report["quiet"]


IDLE = case("a", "inconclusive", notice("nothing_observed", "no new run"))


def test_an_agent_that_is_idle_at_night_was_still_watched(world):
    for start in (NIGHT - 3 * DAY, NIGHT):
        for hours, seen in enumerate([IDLE, case(), IDLE]):
            world.run("api", start + hours * HOUR, seen)
    report = world.report()
    assert (answers(report)["world"], report["quiet"], report["gaps"]) == ("no", True, [])
    (job,) = report["jobs"]
    assert job["nights"][-4:] == job["cases"][0]["nights"][-4:] == ["pass", None, None, "pass"]


@pytest.mark.parametrize("before", [[], [case(), case("a", "error", notice("bad_case"))]])
def test_an_idle_agent_alone_is_no_evidence(world, before):
    world.run("api", NIGHT - 2 * DAY, case())
    for hours, seen in enumerate([*before, IDLE]):
        world.run("api", NIGHT + hours * HOUR, seen)
    report = world.report()
    assert (answers(report)["world"], report["quiet"]) == ("unknown", False)
    assert report["jobs"][0]["nights"][-1] == ("error" if before else "inconclusive")


def test_the_tokens_of_an_eval_that_only_watches_are_shown(evals):
    summary = EvalSummary(TrialCounts(), None, None, [], 8000, 900, None, 1.0, {}, watched=1)
    evals.run("nightly", NIGHT, case(reference=True, actions={"text": 3}), summary=summary)
    assert "| nightly | 3 | 8,000 | 900 | 8,900 |" in evals.write().markdown.read_text()
