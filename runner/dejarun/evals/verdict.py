"""The report on a trial: its status, from what it did and how it ended, and what it cost."""

from collections import defaultdict
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from dejarun.boundary.core import declarations
from dejarun.boundary.core.signature import digest
from dejarun.boundary.modes.fallbacks import policy_for
from dejarun.boundary.modes.trial import EarlyEnd
from dejarun.common.codes import Code
from dejarun.common.diff import brief
from dejarun.common.results import Finding, Status
from dejarun.common.text import shorten
from dejarun.drift.watch import CALL, NOTHING, TEXT
from dejarun.evals.protocol import CasePlan, TrialReport, TrialTask, try_controls
from dejarun.evals.sent import trial_digests
from dejarun.expect import Assessment, HowEnded, Observation, observe, vocabulary
from dejarun.expect.assessment import PROHIBITIONS
from dejarun.expect.observation import texts_in
from dejarun.providers import Problem, split_request
from dejarun.providers.wire import events
from dejarun.redaction.redactor import Redactor
from dejarun.trace.events import Call, Header, Trace, response_text
from dejarun.trace.reader import parse_trace
from dejarun.trace.turns import Exchange, by_fakes, exchanges_in, reply_to

_LEAST_ECHO = 12  # characters; a shorter text is found inside another by chance
_NO_EVIDENCE: dict[str, tuple[Code, str, str]] = {
    "empty": (
        "empty_answer",
        "the model's answer was empty",
        "Look at the trial's trace. A reasoning model may have spent its token limit on thinking.",
    ),
    "pending": (
        "answer_not_read",
        "the trial ended before the model's answer had arrived",
        "Have the agent wait for it before it returns.",
    ),
    "foreign": (
        "answer_not_read",
        "the model answered in a format that dejarun cannot read, and the agent showed none of it",
        'Make the request in a function under @dejarun.tool(effect="model") that returns the text.',
    ),
}


class ModelAnswer(Struct):
    """The outcome of one request to a model."""

    # "foreign": dejarun cannot read its format, and the agent's output used none of its text.
    state: Literal["read", "empty", "pending", "foreign", "refused", "malformed"]
    tools: list[str] = []
    problem: Problem | None = None  # set when the state is "refused" or "malformed"

    @property
    def action(self) -> str | None:
        if self.state != "read":
            return NOTHING if self.state in ("empty", "malformed") else None
        names = ", ".join(sorted({" ".join(name.split()) for name in self.tools}))
        return CALL + shorten(names, 200) if names else TEXT


def conclude(
    task: TrialTask,
    origin: Trace,
    text: str,
    halt: EarlyEnd | None,
    redactor: Redactor,
    raised: BaseException | None = None,
) -> TrialReport:
    """The report on a trial that has ended, with or without an agent. `text` is its own trace."""
    whole = parse_trace(text, "the trial's trace")
    faked, exchanges = by_fakes(whole), exchanges_in(whole)
    trace = replace(whole, calls=[call for call in whole.calls if call.n not in faked])
    own, fakes = ([e for e in exchanges if (e.call.n in faked) is by] for by in (False, True))
    report = _unjudged(trace, halt, raised) or _Verdict(task, origin, trace, own, halt, redactor)()
    if report.status not in ("error", "stale") and (refused := _refusals(fakes, whole)):
        message = f"a fake asked a model, and {refused[0].describe()}"
        report = TrialReport("error", [Finding("provider_error", "notice", message)])
    # This redactor alone knows the keys that the agent sent.
    report.findings, report.trace = redactor.findings(report.findings), text
    report.controls = try_controls(task.plan, origin) if task.with_controls else None
    live = [each for each in own if each.call.source == "live"]
    report.add_tokens(each.reply for each in live)
    report.fake_tokens = (
        sum(each.reply.input_tokens or 0 for each in fakes),
        sum(each.reply.output_tokens or 0 for each in fakes),
    )
    report.uncounted = 0 if report.status == "error" else sum(map(_is_uncounted, live))
    report.seconds = trace.end.ms / 1000 if trace.end else 0.0
    report.model_seconds = sum(each.call.ms for each in live if not each.call.parent) / 1000
    report.versions = _versions(trace.header, [each.call for each in live]) if live else {}
    return report


def first_action(trace: Trace, from_turn: int) -> str | None:
    """What the recorded model did in that turn."""
    exchanges = exchanges_in(trace)
    answers = _answers(exchanges, observe(trace, from_turn, None, exchanges))
    return answers[0].action if answers else None


def _unjudged(
    trace: Trace, halt: EarlyEnd | None, raised: BaseException | None
) -> TrialReport | None:
    """The report on a trial whose end leaves nothing to judge, or None."""
    if halt and halt.why in ("stale", "provider", "fatal"):
        status: Status = "stale" if halt.why == "stale" else "error"
        return TrialReport(status, [halt.finding], fatal=halt.why == "fatal")
    if halt and halt.why == "unfit":
        return TrialReport("inconclusive", [halt.finding])
    if isinstance(raised, SystemExit) and not halt:
        message = f"the agent called sys.exit({raised.code!r})"
        return TrialReport("error", [Finding("worker_crashed", "notice", message)])
    if trace.problem:
        message = f"the trial's own trace is not whole: {trace.problem}"
        return TrialReport("error", [Finding("trace_incomplete", "notice", message)])
    return None


class _Verdict:
    """The judgement of one trial, up to its halt. Calling it gives the report, not yet redacted."""

    def __init__(
        self,
        task: TrialTask,
        origin: Trace,
        trace: Trace,
        exchanges: list[Exchange],
        halt: EarlyEnd | None,
        redactor: Redactor,
    ) -> None:
        if halt:
            trace = replace(trace, calls=[call for call in trace.calls if call.n <= halt.calls])
            exchanges = [each for each in exchanges if each.call.n <= halt.calls]
        self._task, self._origin, self._halt, self._redactor = task, origin, halt, redactor
        self._trace, self._exchanges = trace, exchanges
        self._seen = observe(trace, task.plan.from_turn, _stopped(task.plan, halt), exchanges)
        self._answers = _answers(exchanges, self._seen)

    def __call__(self) -> TrialReport:
        report, halt = self._judged(), self._halt
        if refusal := self._refusal(report.status):
            return TrialReport("error", [refusal.finding()], fatal=refusal.is_fatal)
        report.requests = trial_digests(self._exchanges, report.status)
        report.seen = self._seen if self._task.with_seen else None
        report.action = self._answers[0].action if self._answers else None
        if halt and halt.tool and (halt.why == "miss" or halt.why == "write"):
            report.ended_at = (halt.why, halt.tool) if self._seen.ending != "turns" else None
        return report

    def _refusal(self, status: Status) -> Problem | None:
        """The provider's error that left the model untested, even if the agent hid it.

        A bad request that the recorded run also made is excused if the agent now copes with it.
        """
        origin, answers = self._origin, self._answers
        last = answers[-1].problem if answers and answers[-1].state == "refused" else None
        found = _refusals(self._exchanges, origin)
        if not (last or found):
            return None
        known = [each for each in _refusals(exchanges_in(origin), origin) if each.kind == "request"]
        has_coped = origin.status == "failed" and status == "pass" and last in known
        if last and not has_coped:
            return last
        return next((each for each in found if each not in known), None)

    def _judged(self) -> TrialReport:
        plan, halt, seen, answers = self._task.plan, self._halt, self._seen, self._answers
        if plan.from_turn > 1 and not seen.turns and not halt and seen.ending != "raised":
            message = f"the agent ended before turn {plan.from_turn}, so no model was tried"
            finding = Finding("no_live_turn", "notice", message, remedy="Lower from_turn.")
            return TrialReport("inconclusive", [finding])
        report = TrialReport(**asdict(self._assessment()))
        # A blocked write is no error in a watched case, which needs only the model's first action.
        is_harmless = halt and plan.watch_only and halt.finding.code == "write_blocked"
        if halt and halt.why == "blocked" and report.status != "fail" and not is_harmless:
            return TrialReport("error", [halt.finding])
        if lacking := self._lacking_evidence():
            if report.status == "pass" or (report.status != "fail" and report.rubrics):
                return TrialReport("inconclusive", [lacking])
            report.findings += [lacking] if answers or not halt else []
        policy = policy_for(self._task.on_miss, halt.tool) if halt and halt.why == "miss" else None
        if halt and policy == "fail" and report.cut_short:
            report.status, report.rubrics = "fail", []
            report.findings.insert(0, replace(halt.finding, severity="breaking"))
        elif halt and seen.ending != "turns" and report.status != "pass":
            report.findings.append(halt.finding)
        return report

    def _assessment(self) -> Assessment:
        seen, answers = self._seen, self._answers
        assessment = Assessment("pass", []) if self._task.plan.watch_only else self._assess(seen)
        is_new = seen.ending == "raised" and _error_type(self._trace) != _error_type(self._origin)
        if is_new and assessment.status != "error":
            others = [each for each in assessment.findings if each.code != "agent_raised"]
            crash = Finding("agent_raised", "breaking", f"the agent raised {seen.error}")
            assessment = Assessment("fail", [*others, crash])
        if answers and answers[-1].state == "malformed" and (problem := answers[-1].problem):
            malformed = Finding("malformed_answer", "breaking", problem.describe())
            assessment = Assessment("fail", [malformed, *assessment.findings])
        return assessment

    def _assess(self, seen: Observation) -> Assessment:
        plan, known = self._task.plan, None
        if not plan.implied and any(kind in PROHIBITIONS for each in plan.expect for kind in each):
            known = vocabulary(declarations.argument_names(), self._origin, self._trace)
        return plan.assess(seen, self._redactor, known)

    def _lacking_evidence(self) -> Finding | None:
        """Why the model gave no answer to judge, if it gave none.

        Without this, an agent that falls back on an apology would pass with no model tested.
        """
        states = [each.state for each in self._answers]
        if not states:
            return self._halt.finding if self._halt else _not_asked(self._origin, self._seen)
        state = "pending" if "pending" in states else states[-1]
        if state not in _NO_EVIDENCE:
            return None
        # An empty last answer is fine if the earlier ones pass. It cannot satisfy a prohibition.
        ends_in_silence = states[-1] == "empty" and "read" in states
        if ends_in_silence and self._assess(replace(self._seen, ending="early")).status == "pass":
            return None
        code, message, remedy = _NO_EVIDENCE[state]
        return Finding(code, "notice", message, remedy=remedy)


def _answers(exchanges: list[Exchange], seen: Observation) -> list[ModelAnswer]:
    """The model's answer in each turn that `seen` covers, taken from the turn's last attempt."""
    numbers = {turn.number for turn in seen.turns}
    # A model tool's own requests come after it, and say more than its result does.
    last = {each.call.turn: each for each in exchanges if each.call.turn in numbers}
    return [_answer(each, seen) for each in last.values() if not each.reply.is_compaction]


def _answer(exchange: Exchange, seen: Observation) -> ModelAnswer:
    call, reply = exchange.call, exchange.reply
    made = [each.tool for each in seen.calls if each.turn == call.turn]
    if call.kind != "http":
        said = any(turn.said.strip() for turn in seen.turns if turn.number == call.turn)
        if said or made or isinstance(call.result, bool):
            return ModelAnswer("read", made)
        return ModelAnswer("pending" if call.error else "empty")
    if problem := exchange.problem:
        return ModelAnswer("malformed" if problem.kind == "output" else "refused", problem=problem)
    if (reply.tool_calls or reply.text.strip()) and not reply.pending:
        return ModelAnswer("read", [each.name for each in reply.tool_calls])
    if reply.pending or call.error or not isinstance(call.result, dict):
        return ModelAnswer("pending")
    if reply.known:
        return ModelAnswer("empty")
    return ModelAnswer("read" if _is_echoed(response_text(call), seen) else "foreign", made)


def _is_echoed(body: str, seen: Observation) -> bool:
    """Whether the agent used text from this response in its result or in a call."""
    used = {
        text.strip() for text in texts_in([seen.result, [[c.tool, c.args] for c in seen.calls]])
    }
    if isinstance(seen.result, list):
        used.add("".join(texts_in(seen.result)).strip())
    parts = events(body)
    streamed = defaultdict[str, list[Any]](list)
    for part in parts:
        for key, value in part.items():
            streamed[key].append(value)
    joined = ("".join(texts_in(values)) for values in streamed.values())
    texts = {text.strip() for text in (*texts_in(parts or body), *joined)} - {""}
    return any(
        text in used or (len(text) >= _LEAST_ECHO and any(text in each for each in used))
        for text in texts
    )


def _refusals(exchanges: list[Exchange], recorded: Trace) -> list[Problem]:
    """The provider's errors, except those of a request that was later sent again."""
    asked = [e for e in exchanges if e.call.kind == "http" and e.call.source == "live"]
    found = ((each.call, each.problem or _in_place_of_answer(each, recorded)) for each in asked)
    return [
        problem
        for call, problem in found
        if problem and problem.kind != "output"
        if not any(later.call.n > call.n and later.call.args == call.args for later in asked)
    ]


def _in_place_of_answer(exchange: Exchange, recorded: Trace) -> Problem | None:
    """A problem if a response is no model's answer, as with a gateway's error under HTTP 200."""
    call = exchange.call
    if exchange.reply.known or not call.result or call.error or call.stream == "closed":
        return None
    if not any(reply_to(c, recorded).known for c in recorded.calls if c.name == call.name):
        return None
    return Problem("retry", call.result["status"], " ".join(response_text(call).split()))


def _error_type(trace: Trace) -> str | None:
    return trace.end.error.type if trace.end and trace.end.error else None


def _not_asked(recorded: Trace, seen: Observation) -> Finding:
    message = "the agent sent no request to a model, so none was tried"
    detail = f"it returned {brief(seen.result, 300)}" if seen.ending == "returned" else None
    remedy = "Look for a cache, or an error that the agent hides, such as a missing API key."
    if not any(call.effect == "model" for call in recorded.calls):
        remedy = (
            "The trace holds no model call either. If the agent has a model, name its endpoint in "
            'dejarun.configure(model_endpoints=[...]), or use @dejarun.tool(effect="model").'
        )
    return Finding("no_live_turn", "notice", message, detail=detail, remedy=remedy)


def _stopped(plan: CasePlan, halt: EarlyEnd | None) -> HowEnded | None:
    if halt is None:
        return None
    # In the last turn, all that the model asked for is known, answered or not.
    if halt.why == "turns" or (halt.why != "blocked" and halt.turn == plan.last_turn):
        return "turns"
    return "write" if halt.why == "write" and halt.turn >= plan.from_turn else "early"


def _is_uncounted(exchange: Exchange) -> bool:
    call = exchange.call
    is_answered = call.kind == "http" and not call.error and call.result["status"] < 300
    return is_answered and not exchange.reply.input_tokens


def _versions(header: Header, live: list[Call]) -> dict[str, str]:
    """The versions in the first live request. Later ones depend on what the model chose."""
    first = next((call for call in live if call.kind == "http"), live[0])
    request = first.args if first.kind == "http" else {"url": "", "body": first.args}
    parts = split_request(request["url"], request.get("body"))
    versions = {
        "prompt": digest([header.prompt_hash, parts.system, parts.descriptions]),
        "tool_schema": digest([header.tool_schema_hash, parts.tools]),
        "release": header.release,
        "model": " ".join(filter(None, [parts.model or header.model, header.model_version])),
        "served_model": first.usage and first.usage.model,
        "fingerprint": first.usage and first.usage.fingerprint,
    }
    return {name: value for name, value in versions.items() if isinstance(value, str) and value}
