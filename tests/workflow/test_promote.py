import pytest
import yaml

import dejarun
from tests.support.model import says
from tests.workflow.desk import PLEASE_REFUND

EVAL = """\
# Failures that came back once.
kind: eval
agent: shop:answer   # the one in production
dry_run: true
cases: []

# One is enough here.
repeat: 1
"""


def files(desk):
    return {path: path.read_bytes() for path in desk.root.glob("suites/**/*.*")}


def test_a_first_promotion_starts_a_suite_that_passes_without_the_original(desk):
    run_id = desk.in_production(PLEASE_REFUND)
    options = ("--suite", "support", "--agent", "shop:answer")
    assert desk.run("promote", run_id[:6], *options, "--name", "refund").status == 0
    before = files(desk)
    assert "already holds" in desk.run("promote", run_id, *options).out
    assert files(desk) == before
    desk.trace(run_id).unlink()
    assert desk.run("run", "support", "--case", "refund").status == 0


def test_a_suite_whose_glob_takes_the_copy_is_not_edited(desk):
    desk.suite("Orders of C-1")
    before = files(desk)
    run_id = desk.in_production()
    assert desk.run("promote", run_id, "--suite", "support").status == 0
    copy = {desk.root / f"suites/support/{run_id}.jsonl": desk.trace(run_id).read_bytes()}
    assert files(desk) == before | copy


def test_what_scan_flags_is_refused(desk):
    desk.suite("Orders of C-1")
    before = files(desk)
    dejarun.configure(redact={"personal": False})
    run_id = desk.in_production("Call +44 20 7946 0958 about C-7")
    ran = desk.run("promote", run_id, "--suite", "support")
    assert (ran.status, "phone number" in ran.out, files(desk)) == (1, True, before)
    assert desk.run("promote", run_id, "--suite", "support", "--force").status == 0


def test_an_evals_draft_catches_the_marked_call_and_keeps_the_comments(desk):
    file = desk.write("suites/nightly.yaml", EVAL)
    run_id = desk.in_production(PLEASE_REFUND)
    desk.run("traces", "mark", run_id, "--call", "4", "--reason", "not eligible")
    ran = desk.run("promote", run_id, "--suite", "nightly")
    assert "original failure" not in ran.err
    (case,) = yaml.safe_load(file.read_text())["cases"]
    forbidden = {"tool": "refund", "args": {"order_id": "order-of-C-7"}}
    assert (case["from_turn"], case["expect"]) == (2, [{"never_calls": forbidden}])
    assert set(EVAL.splitlines()) - set(file.read_text().splitlines()) == {"cases: []"}
    assert desk.statuses("nightly") == ["fail"]
    desk.reply = lambda body: says("That order is not eligible.")
    assert desk.statuses("nightly") == ["pass"]


def test_a_case_that_the_original_failure_would_pass_gets_a_warning(desk):
    desk.write("suites/nightly.yaml", EVAL)
    desk.suite("Orders of C-1")
    run_id = desk.in_production()
    desk.run("traces", "mark", run_id, "--reason", "rude")
    assert "original failure would satisfy" in desk.run("promote", run_id, "--suite", "nightly").err
    assert "fails in the same way" in desk.run("promote", run_id, "--suite", "support").err


def test_text_from_a_trace_is_not_read_as_a_variable(desk, monkeypatch):
    monkeypatch.setenv("WHO", "someone-else")
    desk.write("suites/nightly.yaml", EVAL)
    run_id = desk.in_production("Refund ${WHO}")
    desk.run("traces", "mark", run_id, "--call", "4")
    assert desk.run("promote", run_id, "--suite", "nightly").status == 0
    (case,) = desk.load().job("nightly").spec.cases
    assert "order-of-${WHO}" in str(case.expect[0].plain())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--suite suport", 'Did you mean "support"'),
        ("--suite support --name ../up", "names a file"),
        ("--suite support --name 0", "Give another --name"),
        ("--suite support --agent other:agent", "Leave out --agent"),
        ("--suite new --agent nonsense", "module:"),
        ("--suite ../new --agent shop:answer", "names a file"),
    ],
)
def test_a_promotion_that_cannot_be_made_leaves_no_file(desk, options, complaint):
    desk.suite("Orders of C-1")
    before = files(desk)
    ran = desk.run("promote", desk.in_production(), *options.split())
    assert (ran.status, complaint in ran.err) == (2, True), ran.text
    assert files(desk) == before


def test_an_incomplete_trace_is_refused(desk):
    desk.suite("Orders of C-1")
    path = desk.trace(desk.in_production())
    path.write_bytes(path.read_bytes()[:-9])
    ran = desk.run("promote", path, "--suite", "support")
    assert (ran.status, "the trace is incomplete" in ran.err) == (2, True)


@pytest.mark.parametrize("cases", ["cases: *list", "<<: *all"])
def test_an_entry_to_add_by_hand_names_a_copy_that_is_kept(desk, cases):
    head = "kind: replay\nagent: shop:answer\n"
    desk.write("suites/s.yaml", f"{head}x-all: &all {{cases: &list [{{trace: a}}]}}\n{cases}\n")
    run_id = desk.in_production()
    for _ in range(2):
        ran = desk.run("promote", run_id, "--suite", "s")
        assert (ran.status, "yourself:" in ran.err) == (2, True)
    desk.write("suites/s.yaml", f"{head}cases:{ran.err.partition('yourself:')[2]}")
    assert desk.statuses("s") == ["pass"]


@pytest.mark.parametrize(("stored", "typed"), [("cafe\u0301", "café"), ("café", "cafe\u0301")])
def test_an_accented_suite_is_found_in_either_unicode_form(desk, stored, typed):
    desk.suite("Orders of C-1", cases=[{"trace": f"{typed}/*.jsonl"}])
    for end in ("", ".yaml"):
        (desk.root / f"suites/support{end}").rename(desk.root / f"suites/{stored}{end}")
    options = ("--suite", typed, "--agent", "shop:answer", "--name", typed)
    assert desk.run("promote", desk.in_production(), *options).status == 0
    assert {path.stem for path in desk.root.glob("suites/*")} == {stored}
    assert desk.statuses(typed) == ["pass", "pass"]
    assert desk.run("run", typed, "--case", f"{typed}/0.jsonl").status == 0
