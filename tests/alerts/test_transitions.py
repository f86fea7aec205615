from datetime import timedelta
from itertools import count

import pytest

from dejarun.alerts.incidents import advance
from dejarun.common.results import CaseResult, Finding, JobResult
from dejarun.config.specs.fields import AlertPolicy
from tests.support.oncall import START, broken, passing


def canary(*cases, findings=()):
    return JobResult.of("job", "canary", cases, findings)


def evaluation(*codes, status="pass"):
    findings = [Finding(c, "breaking" if c == "drift_confirmed" else "notice", c) for c in codes]
    return JobResult.of("job", "eval", [CaseResult("a", status, [])], findings)


CRASH = Finding("job_crashed", "notice", "it raised")
RESULTS = {
    "pass": canary(passing("a")),
    "fail": canary(broken("a", path="$.items[0].eta")),
    "reworded": canary(broken("a", message="other words", path="$.items[7].eta")),
    "other": canary(broken("a", path="$.id")),
    "unsure": canary(CaseResult("a", "inconclusive", [])),
    "without": canary(passing("b")),
    "faulty": canary(passing("b"), findings=[Finding("import", "breaking", "no")]),
    "empty": canary(findings=[Finding("empty_job", "notice", "none")]),
    "crash": JobResult.not_run("job", "canary", CRASH),
    "steady": evaluation(),
    "always_fails": evaluation(status="fail"),
    "suspect": evaluation("drift_suspect"),
    "drift": evaluation("drift_confirmed"),
    "no_verdict": evaluation("no_verdict", status="error"),
    "healthy": JobResult.of("job", "eval", [], [Finding("nothing_to_seed", "notice", "none")]),
    "eval_crash": JobResult.not_run("job", "eval", CRASH),
}


def story(results, **policy):
    """What each result brings: "-" for nothing. A result that ends in ! was cut short."""
    incidents, ids, told = [], map(str, count()), []
    for name in results.split():
        revisions = {incident.id: incident.revision for incident in incidents}
        result = RESULTS[name.rstrip("!")]
        moved = advance(
            incidents, result, AlertPolicy(**policy), START, ids.__next__, cut_short="!" in name
        )
        news = [
            f"{one.topic}:{one.resolution or one.revision}"
            for one in moved
            if one.resolution or one.revision > revisions.get(one.id, 0)
        ]
        told.append("+".join(sorted(news)) or "-")
        incidents = [incident for incident in moved if incident.state != "resolved"]
    return " ".join(told)


@pytest.mark.parametrize(
    ("results", "policy", "expected"),
    [
        ("pass fail fail pass pass fail", {}, "- case:1 - case:recovered - case:1"),
        ("fail pass fail unsure", {"after": 2}, "- - - case:1"),
        ("fail pass fail pass pass", {"resolve_after": 2}, "case:1 - - - case:recovered"),
        ("fail reworded other fail other", {}, "case:1 - case:2 - -"),
        ("unsure unsure fail", {}, "case:1 - case:2"),
        ("fail without", {"resolve_after": 3}, "case:1 case:removed"),
        ("fail without fail", {"after": 2}, "- - -"),
        ("fail empty pass", {}, "case:1 case:removed+job:1 job:recovered"),
        ("fail crash crash fail", {}, "case:1 job:1 - job:recovered"),
        ("fail faulty", {}, "case:1 job:1"),
        ("fail crash fail", {"after": 2}, "- - case:1"),
        ("fail without! empty! unsure! pass!", {}, "case:1 - - - case:recovered"),
        ("crash pass! unsure! fail!", {}, "job:1 - - case:1"),
        ("always_fails always_fails suspect", {}, "- - -"),
        ("suspect drift drift steady", {}, "- drift:1 - drift:recovered"),
        ("no_verdict steady no_verdict no_verdict steady", {}, "- - - verdict:1 verdict:recovered"),
        ("drift no_verdict eval_crash steady!", {}, "drift:1 - job:1 -"),
        ("fail steady", {}, "case:1 case:removed"),
    ],
)
def test_what_a_series_of_results_brings(results, policy, expected):
    assert story(results, **policy) == expected


def test_an_incident_dates_from_its_first_failure():
    policy, later = AlertPolicy(after=2), START + timedelta(hours=1)
    pending = advance([], RESULTS["fail"], policy, START, lambda: "id")
    (incident,) = advance(pending, RESULTS["fail"], policy, later, lambda: "other")
    assert (incident.id, incident.since, incident.opened) == ("id", START, later)


def test_an_agent_with_no_failure_to_seed_from_pages_nobody():
    assert story("healthy healthy eval_crash healthy") == "- - job:1 job:recovered"
