"""A deployment whose history is written by hand, result by result."""

import json
import random
from datetime import UTC, datetime, timedelta

import msgspec

from dejarun.common.results import (
    CaseResult,
    EvalSummary,
    Finding,
    JobResult,
    TrialCounts,
    TrialResult,
)
from dejarun.drift import wilson
from dejarun.jobs import open_history
from dejarun.report import write_report
from dejarun.trace import storage
from dejarun.trace.events import Call, End, Header, Input, Mark, Usage
from tests.support import model
from tests.support.cli import Project

MORNING = datetime(2026, 3, 10, 6, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
HOSTILE = (
    "<script>alert(1)</script><img src=x onerror=alert(2)> \"'`` | [a](http://127.0.0.1:9/) "
    "![b](http://127.0.0.1:9/b.png) {{7*7}} \x1b[31m \udc80\n```\n# heading"
)


class History:
    def __init__(self, root, config=None, **jobs):
        """Each job is a kind, or a kind and a schedule."""
        self.project = Project(root, {"config.yaml": config or ""})
        self.kinds = {}
        for name, job in jobs.items():
            self.add_job(name, *([job] if isinstance(job, str) else job))
        self.reload()
        self.store = open_history(self.deployment)

    def add_job(self, name, kind, schedule=None):
        self.kinds[name] = kind
        spec = {"schedule": schedule} if schedule else {}
        if kind == "canary":
            spec["cases"] = [{"name": "a", "url": "http://127.0.0.1:9/"}]
        else:
            spec |= {"kind": kind, "agent": "shop:answer", "cases": [{"trace": "a.jsonl"}]}
        self.project.write(f"{'canaries' if kind == 'canary' else 'suites'}/{name}.yaml", spec)

    def reload(self):
        self.deployment = self.project.load()

    def run(self, job, at, *cases, findings=(), summary=None, trials=(), ad_hoc=False, **finish):
        kind = self.kinds[job]
        result = JobResult.of(job, kind, cases, findings, summary)
        if not cases:
            result = JobResult.not_run(job, kind, *findings)
        run_id = self.store.start_run(job, kind, at, ad_hoc=ad_hoc)
        for trial in trials:
            self.store.add_trials(run_id, trial)
        self.store.finish_run(run_id, result, at + timedelta(seconds=20), **finish)
        return run_id

    def eval(self, job, at, passes=(3, 3), findings=(), versions=None, cases=None, **options):
        """`passes` is each case's passing trials, of three."""
        cases = cases or [
            CaseResult(f"case-{n}", "pass" if count > 1 else "fail", [])
            for n, count in enumerate(passes)
        ]
        passed, total = sum(passes), 3 * len(passes)
        summary = EvalSummary(
            TrialCounts(passed, total - passed),
            passed / total,
            wilson(passed, total),
            [passed / total],
            input_tokens=1000 * total,
            output_tokens=100 * total,
            cost=0.01 * total,
            seconds_per_trial=1.0,
            versions=versions or {},
            direct=options.pop("direct", False),
        )
        return self.run(job, at, *cases, findings=findings, summary=summary, **options)

    def write(self, now=MORNING, label=None):
        return write_report(self.deployment, self.store, now, label)

    def report(self, now=MORNING):
        return json.loads(self.write(now).json.read_text())

    def record(self, text, *, trial=False):
        settings = self.deployment.settings
        return storage.open(settings.state / "trials" if trial else settings.traces.dir).save(text)


def case(name="a", status="pass", *findings, **fields):
    if status == "fail" and not findings:
        findings = [breaking()]
    return CaseResult(name, status, list(findings), **fields)


def breaking(code="field_removed", message="$.eta is gone", **fields):
    return Finding(code, "breaking", message, **fields)


def notice(code, message="something to know", **fields):
    return Finding(code, "notice", message, **fields)


def turn(n, number, user, message, **fields):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": user}]
    body = {"model": "shop-1", "messages": messages}
    return Call(
        n,
        "http",
        "POST /v1/chat/completions",
        "model",
        {"method": "POST", "url": "/v1/chat/completions", "body": body},
        {"status": 200, "headers": {}, "body": json.dumps(model.completion(message, "shop-1"))},
        **{"ms": 840.0, "turn": number, "usage": Usage("shop-1", None, 412, 38), **fields},
    )


def trace_text(trace_id, calls, result="Done.", *, question="Hi", origin=None, extra=(), **end):
    events = [
        Header(1, trace_id, "answer", MORNING - DAY, model="shop-1", origin=origin),
        Input("answer", {"question": question}),
        *calls,
        End(**{"status": "ok", "calls": len(calls), "result": result, **end}),
        *extra,
    ]
    return "".join(msgspec.json.encode(event).decode() + "\n" for event in events)


def conversation(trace_id, *, wrong=False, question="I am C-7. Where is my order?", **options):
    tool, args = ("refund", {"order_id": "C-7"}) if wrong else ("search", {"customer": "C-7"})
    calls = [turn(1, 1, question, model.calls((tool, args)))]
    if wrong:
        answer = "I have refunded your order."
        calls.append(Call(2, "tool", tool, "write", args, {"ok": True}, turn=1, source="stub"))
    else:
        answer, orders = "Order A-1 arrives on Friday.", [{"id": "A-1", "eta": "Friday"}]
        request = {"method": "GET", "url": "http://shop.example/orders?customer=C-7"}
        response = {"status": 200, "headers": {}, "body": json.dumps(orders)}
        calls += [
            Call(2, "tool", tool, "read", args, orders, ms=61.0, turn=1),
            Call(3, "http", "GET shop.example/orders", "read", request, response, turn=1, parent=2),
        ]
    calls.append(turn(len(calls) + 1, 2, question, model.says(answer)))
    return trace_text(trace_id, calls, answer, question=question, **options)


def add_trial(history, job, at, name="where-is-my-order", **options):
    """A failed trial and its original. Gives the run's id."""
    original = history.record(conversation("aa11", extra=[Mark("too slow", 2)], **options))
    tried = history.record(conversation("bb22", wrong=True, origin="aa11", **options), trial=True)
    finding = breaking("forbidden_call", "refund was called, and the case says never_calls", call=2)
    trials = [TrialResult(name, 1, "fail", [finding], tried), TrialResult(name, 2, "pass", [])]
    cases = [case(name, "fail", finding, trace=original)]
    return history.eval(job, at, (1,), cases=cases, trials=trials, ad_hoc=True)


def month(root, config=None):
    """Thirty nights that end badly, with a suite of 240 cases. The eve's report is written."""
    history = History(
        root,
        config,
        support=("replay", "0 2 * * *"),
        nightly=("eval", "0 3 * * *"),
        carrier=("canary", "0 4 * * *"),
        stock=("canary", "0 4 * * *"),
    )
    chance = random.Random(7)
    for back in reversed(range(30)):
        midnight = MORNING - back * DAY - 6 * HOUR
        if back != 19:
            history.run("support", midnight + 2 * HOUR, *_replayed(back))
            _evaluate(history, midnight + 3 * HOUR, back, chance)
            history.run("carrier", midnight + 4 * HOUR, *_probed(back))
        if back > 1:
            history.run("stock", midnight + 4 * HOUR, case("levels"))
        if back == 1:
            history.write(MORNING - DAY)
    return history


def _replayed(back):
    moved = breaking("unrecorded_call", "search was called with arguments that were not recorded")
    for n in range(240):
        broken = (back == 12 and n % 6 == 0) or (back in (1, 2) and n == 7)
        name = f"support/conversation-{n:03}.jsonl"
        yield (
            case(name, "fail", moved)
            if broken
            else case(name, "stale" if back == n == 22 else "pass")
        )


def _evaluate(history, at, back, chance):
    passes = [sum(chance.random() < (0.93 if back > 3 else 0.6) for _ in "abc") for _ in range(24)]
    versions = {"prompt": "a1" if back > 21 else "b2", "served_model": "shop-1"}
    versions["served_model"] += "-02" if back < 11 else "-01"
    message = "the pass rate fell from 93% to 61% across the suite"
    findings = [notice("drift_suspect", message)] if back in (1, 2) else []
    if back == 0:
        findings = [breaking("drift_confirmed", message, detail="Nothing of yours changed.")]
    history.eval("nightly", at, passes, findings, versions)


def _probed(back):
    gone = breaking(remedy="To accept it: dejarun canary record carrier")
    resting = [f"support/conversation-{n:03}.jsonl" for n in range(9)]
    diff = "-Parcels are held for 30 days.\n+Parcels are held for 7 days."
    robots = notice("robots_changed", "robots.txt changed", detail="+Crawl-delay: 5")
    return [
        case("tracking", "fail", gone, old_evidence=resting) if back < 3 else case("tracking"),
        case("terms", "fail", breaking("text_changed", "the text changed", detail=diff))
        if back == 0
        else case("terms", "error" if back == 15 else "pass"),
        case("rates", "pass", robots) if back == 0 else case("rates"),
    ]
