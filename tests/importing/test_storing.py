"""Failures, importing again, redaction, and what the rest of dejarun makes of an imported trace."""

import shlex
from datetime import UTC, datetime, timedelta
from itertools import permutations

import pytest

import dejarun
from dejarun.errors import TraceError
from dejarun.evals.seeding import seed
from dejarun.trace import storage
from tests.importing.exports import (
    MESSAGES,
    START,
    TRACE,
    bodies,
    imported,
    langsmith_runs,
    lines,
    on_disk,
    otlp,
    pairs,
    request,
    span,
    spans,
    stored,
)
from tests.support.cli import Project

RUN = lines(otlp(*spans()))
KEY = "sk-proj-Zq8Lw3Xv7Tn2Rb6Yc4Hd9Jf5Km1Ps0Ga"


def score(value, **fields):
    return lines({"traceId": TRACE, "name": "user-feedback", "value": value, **fields})


@pytest.mark.parametrize(
    ("value", "rule", "reason"),
    [
        (0, "user-feedback < 1", "user-feedback is 0"),
        (1, "user-feedback<1", None),
        ("0.5", "user-feedback >= 0.5", "user-feedback is 0.5"),
        (False, "user-feedback = false", "user-feedback is 0"),
        ("Bad", "'user-feedback' == 'bad'", "user-feedback is Bad"),
        ("good", "user-feedback != good", None),
        ("bad", "user-feedback < 1", None),
    ],
)
def test_a_rule_says_which_scores_are_failures(tmp_path, value, rule, reason):
    (run,) = imported(project := Project(tmp_path), RUN + score(value), "--failed", rule)
    assert (run["status"], stored(project)[0].reason) == ("failed" if reason else "ok", reason)


EVALUATION = {"name": "user-feedback", "score.value": 0, "explanation": "wrong order"}
EVENT = {
    "name": "gen_ai.evaluation.result",
    "attributes": pairs({f"gen_ai.evaluation.{key}": value for key, value in EVALUATION.items()}),
}
STATS = {"feedback_stats": {"user-feedback": {"avg": 0, "comments": ["wrong order"]}}}
SUBJECT = {"kind": "observation", "id": f"{4:016x}", "traceId": TRACE}
FEEDBACK = {"run_id": TRACE, "key": "user-feedback", "score": 0, "comment": "wrong order"}


@pytest.mark.parametrize(
    ("content", "call"),
    [
        (RUN + lines(otlp(span(2, events=[EVENT]))), 1),
        (RUN + score(0, traceId=None, subject=SUBJECT, comment="wrong order"), 3),
        (lines(*langsmith_runs(), langsmith_runs()[-1] | STATS), None),
        (lines(*langsmith_runs(), FEEDBACK), None),
    ],
)
def test_a_score_marks_what_it_was_given_to_with_its_comment(tmp_path, content, call):
    project = Project(tmp_path, {"config.yaml": {"traces": {"failed": "user-feedback < 1"}}})
    imported(project, content)
    assert [(m.reason, m.call) for m in stored(project)[0].marks] == [("wrong order", call)]


def test_scores_that_no_rule_names_are_listed_and_a_bad_rule_is_refused(tmp_path):
    project = Project(tmp_path, {"a": RUN + score(0)})
    assert "Scores found: user-feedback (1). To say which" in project.run("import", "a").out
    misspelt = project.run("import", "a", "--failed", "feedback < 1")
    assert 'No score is named "feedback". Scores found: user-feedback' in misspelt.out
    for rule in ("user-feedback", "user-feedback < 0,5", "a < 1 or b < 1", "a => 1"):
        ran = project.run("import", "a", "--failed", rule)
        assert (ran.status, ran.err[:9]) == (2, "--failed:")


def test_a_scores_name_is_quoted_in_the_suggested_rule(tmp_path):
    project = Project(tmp_path, {"a": RUN + score(0, name="user's vote")})
    suggested = project.run("import", "a").out.rpartition("such as: ")[2]
    assert shlex.split(suggested) == ["--failed", "user's vote < 1"]


def test_importing_again_adds_only_late_scores_and_respects_a_withdrawal(tmp_path):
    late = score(0, comment="ann@shop.example is upset")
    project = Project(tmp_path, {"a": RUN, "b": late})
    first = project.run("import", "a")
    (trace,) = stored(project)
    assert "Imported 1 run." in first.out
    assert "Imported 0 runs, 1 already here." in project.run("import", "a").out
    assert stored(project)[0].data == trace.data
    again = ("import", "b", "--failed", "user-feedback < 1")
    assert "1 updated" in project.run(*again).out
    assert "1 already here" in project.run(*again).out
    assert [mark.reason for mark in stored(project)[0].marks] == ["user1@redacted.example is upset"]
    assert project.run("traces", "unmark", trace.header.id).status == 0
    project.run(*again)
    assert stored(project)[0].status == "ok"


@pytest.mark.parametrize(("rest", "fidelity"), [([0, 1, 2], "exact"), ([0, 2], "rebuilt")])
def test_the_rest_of_a_run_joins_it_and_its_marks_stay_on_their_calls(tmp_path, rest, fidelity):
    whole, project = spans(error="it crashed"), Project(tmp_path)
    (part,) = imported(project, lines(otlp(whole[1])))
    assert part["missing"] == ["the root span, and so the run's outcome"]
    assert project.run("traces", "mark", part["id"], "--reason", "rude", "--call", "1").status == 0
    (run,) = imported(project, lines(otlp(*(whole[n] for n in rest))))
    (trace,) = stored(project)
    assert (run["fidelity"], trace.end.failure) == (fidelity, "it crashed")
    assert bodies(trace) == [request(2), request(4)]
    assert [(mark.reason, mark.call) for mark in trace.marks] == [("rude", 3)]
    project.run("import", "export")
    assert stored(project)[0].data == trace.data


def test_nothing_is_stored_before_the_deployments_rules_redact_it(tmp_path):
    told = f"I am ann@shop.example, member M-55512, with {KEY} and hunter2-horse"
    call = {
        "id": "c1",
        "function": {"name": "refund", "arguments": '{"password": "hunter2-horse"}'},
    }
    messages = [
        MESSAGES[0],
        {"role": "user", "content": told},
        MESSAGES[2] | {"tool_calls": [call]},
    ]
    project = Project(tmp_path, {"config.yaml": {"redact": {"patterns": [r"M-\d{5}"]}}})
    content = lines(otlp(*spans(error=told, messages=messages + MESSAGES[3:]))) + score(
        0, comment=told
    )
    for name in ("other", "user-feedback", "user-feedback"):  # the rule comes late, and again
        imported(project, content, "--failed", f"{name} < 1")
    assert len(stored(project)[0].marks) == 1
    assert b"I am user1@redacted.example" in on_disk(project)
    for secret in ("ann@shop", "M-55512", KEY, "hunter2-horse"):
        assert secret.encode() not in on_disk(project)


LABELLED = {"openinference.span.kind": "AGENT", "input.value": {"password": "hunter2-horse"}}
IN_PLAIN = [MESSAGES[0], {"role": "user", "content": "Use hunter2-horse"}, *MESSAGES[2:]]
CALLS, ROOT = lines(otlp(*spans(messages=IN_PLAIN))), lines(otlp(span(9, LABELLED)))


@pytest.mark.parametrize("parts", [[CALLS + ROOT], [CALLS, ROOT], [ROOT, CALLS]])
def test_a_password_that_any_span_labels_is_hidden_in_every_part_of_the_run(tmp_path, parts):
    project = Project(tmp_path)
    for part in (*parts, score(0, comment="It told me hunter2-horse, sadly.")):
        imported(project, part, "--failed", "user-feedback < 1")
    assert stored(project)[0].reason == "It told me redacted-2-secret, sadly."
    assert b"hunter2" not in on_disk(project)


@pytest.mark.parametrize("order", [*map("".join, permutations("rcs")), "rccs", "wcs"])
@pytest.mark.parametrize("phrase", ["blue otter at noon", "otter!"])
def test_a_passphrase_that_one_part_names_is_hidden_in_the_others(tmp_path, order, phrase):
    told = [MESSAGES[0], {"role": "user", "content": f"Say {phrase} to it"}, *MESSAGES[2:]]
    root = lines(otlp(span(9, LABELLED | {"input.value": {"passphrase": phrase}})))
    calls = lines(otlp(*spans(messages=told)[:2]))
    parts = {"r": root, "c": calls, "w": root + calls, "s": score(0, comment=f"It said {phrase}")}
    project = Project(tmp_path)
    for part in order:
        project.run("import", project.write("part", parts[part]), "--failed", "user-feedback < 1")
    assert (len(bodies(stored(project)[0])), b"otter" in on_disk(project)) == (2, False)
    assert project.run("traces", "scan").status == 0


def test_a_run_whose_late_text_was_hidden_says_so_until_it_is_imported_whole(tmp_path):
    root = lines(otlp(span(9, LABELLED | {"input.value": {"passphrase": "blue otter at noon"}})))
    imported(project := Project(tmp_path), root)
    assert (
        "could have held a passphrase"
        in imported(project, lines(otlp(*spans()[:2])))[0]["missing"][0]
    )
    assert imported(project, lines(otlp(*spans()[:2])) + root)[0]["fidelity"] == "exact"
    assert bodies(stored(project)[0]) == [request(2), request(4)]


def test_an_old_run_keeps_its_start_and_is_kept_seeded_and_never_replayed(tmp_path):
    imported(project := Project(tmp_path), lines(otlp(*spans(error="it crashed"))))
    (trace,), folder, now = stored(project), storage.open(tmp_path / "traces"), datetime.now(UTC)
    assert trace.header.started.timestamp() == folder.list()[0].started.timestamp() == START
    day = timedelta(days=1)
    assert not folder.prune(day, now, dry_run=True)
    assert folder.prune(day, now + 2 * day, dry_run=True)
    assert seed(folder, "support", since=now - day, limit=1, pinned=(), covered=()).chosen
    assert "imported from otlp" in project.run("traces", "show", trace.header.id).out
    assert "cannot be replayed" in project.run("replay", trace.header.id).err
    with (
        pytest.raises(TraceError, match="an imported trace cannot be replayed"),
        dejarun.replay(trace.source),
    ):
        pass


@pytest.mark.parametrize("kept", [0, 900])
def test_a_trace_that_a_killed_import_left_is_written_again(tmp_path, kept):
    imported(project := Project(tmp_path), RUN)
    (trace,) = stored(project)
    project.write(trace.source, trace.data[:kept])
    imported(project, RUN)
    assert [bodies(each) for each in stored(project)] == [[request(2), request(4)]]


@pytest.mark.parametrize("first", [[], [0]])
def test_calls_that_come_after_their_root_leave_its_outcome_as_it_is(tmp_path, first):
    root = span(9, {"openinference.span.kind": "AGENT"}, error="it crashed")
    imported(project := Project(tmp_path), lines(otlp(root, *(spans()[n] for n in first))))
    named = {"id": TRACE, "name": "support", "timestamp": "", "tags": []}  # Langfuse's, no root
    (run,) = imported(project, lines(otlp(*spans()[:2]), named))
    (trace,) = stored(project)
    assert (run["status"], run["fidelity"], trace.reason) == ("failed", "exact", "it crashed")
    assert (trace.header.started.timestamp(), bodies(trace)) == (START, [request(2), request(4)])
