"""Record one case again, and prove that the new trace replays. This runs in a worker."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from difflib import SequenceMatcher
from itertools import count
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dejarun.boundary import harness
from dejarun.boundary.activate import activate
from dejarun.boundary.core.settings import settings
from dejarun.boundary.harness import clock_at
from dejarun.boundary.hooks.http.sdks import placeholder_keys
from dejarun.boundary.modes.fallbacks import Fallbacks
from dejarun.boundary.modes.trial import TrialMode
from dejarun.common.results import Finding
from dejarun.errors import ConfigError, TraceError
from dejarun.redaction import stand_ins
from dejarun.regression.case import ReplayTask, load_code, replay_with_own_keys
from dejarun.regression.differences import Difference, conversation, differences
from dejarun.trace.codec.values import canonical
from dejarun.trace.events import Trace, response_text
from dejarun.trace.reader import parse_trace
from dejarun.trace.rewrite import redact_again, redactor_for
from dejarun.trace.timeline import align
from dejarun.trace.writer import as_ranges

Line = dict[str, Any]

# These fields of a line differ between two runs that do the same.
_INCIDENTAL = ("ms", "source", "request", "lane", "until", "sets_order")


def keep_unchanged_lines(old: str, new: str) -> str:
    """Return `new`, with each line whose meaning is unchanged copied exactly from `old`."""
    old_texts = [line for line in old.encode().splitlines() if line.strip()]
    before, after = ([*map(_parsed, each)] for each in (old_texts, new.encode().splitlines()))
    _reuse_message_ids(before, after)
    places = {_key(line): at for at, line in enumerate(before)}
    kept = {places[key] for line in after if (key := _key(line)) in places}
    begins = _begins_to_keep(before, kept)
    lines = []
    for line in after:
        at = places.get(_key(line))
        lines += [old_texts[each] for each in begins.pop(at, ())]
        lines.append(msgspec.json.encode(line) if at is None else old_texts[at])
    line_end = "\r\n" if "\r\n" in old else "\n"
    return "".join(line.decode() + line_end for line in lines)


def _parsed(line: bytes) -> Line:
    return msgspec.json.decode(line, type=dict)


def _key(line: Line) -> bytes:
    return canonical({name: value for name, value in line.items() if name not in _INCIDENTAL})


def _begins_to_keep(before: list[Line], kept: set[int]) -> dict[int | None, list[int]]:
    """The old `begin` lines to keep, keyed by the index of the next kept line.

    The new trace lacks them, since a call that is answered from a trace writes no `begin`.
    """
    calls = {before[at]["n"] for at in kept if before[at]["type"] == "call"}
    found: dict[int | None, list[int]] = {}
    waiting: list[int] = []
    for at, line in enumerate(before):
        if at in kept and waiting:
            found[at], waiting = waiting, []
        elif at not in kept and line["type"] == "begin" and line["n"] in calls:
            waiting.append(at)
    return found


def _reuse_message_ids(before: list[Line], after: list[Line]) -> None:
    """Give unchanged messages their old ids, in place.

    Otherwise one new message would change the id of each that follows it.
    """
    old, new = ([line for line in each if line["type"] == "message"] for each in (before, after))
    was, now = ([_key(message | {"id": 0}) for message in each] for each in (old, new))
    matcher = SequenceMatcher(None, was, now, autojunk=False)
    ids: dict[int, int] = {}
    for _, old_start, old_end, start, end in matcher.get_opcodes():
        pairs = zip(new[start:end], old[old_start:old_end], strict=False)
        ids |= {ours["id"]: theirs["id"] for ours, theirs in pairs}
    unused = count(max((message["id"] for message in old), default=-1) + 1)
    for message in new:
        if message["id"] not in ids:
            ids[message["id"]] = next(unused)
        message["id"] = ids[message["id"]]
    for line in after:
        if line["type"] == "call" and line["effect"] == "model" and type(line["args"]) is dict:
            _renumber(line["args"].get("body") if line["kind"] == "http" else line["args"], ids)


def _renumber(request: Any, ids: dict[int, int]) -> None:
    shared = request.get("$shared", {}) if isinstance(request, dict) else {}
    for key, ranges in shared.items():
        if isinstance(ranges, int):
            shared[key] = ids[ranges]
        else:
            shared[key] = as_ranges([ids[at] for pair in ranges for at in range(*pair)])


# "refused": the agent ran, but its new trace is not acceptable. "error": it could not run.
State = Literal["changed", "unchanged", "refused", "error"]

_REDACTED = Difference("values that today's rules redact", ())
_REMEDIES = {
    "left_recording": "To let reads that the trace lacks run for real, add --live-reads.",
    "stand_in_not_sent": "Record this case again from real input.",
    "write_unanswered": "A refresh runs no write. Give the tool stub=, or record the case again.",
    "no_recorded_answer": "It needs a live model: leave out --keep-answers.",
}


class RefreshTask(Struct):
    """One case to record again, as a worker needs it."""

    replay: ReplayTask  # as the suite would replay the case
    keep_answers: bool
    live_reads: bool
    only: Literal["failing", "stale"] | None
    secrets: list[str]
    allow_hosted_tools: list[str]
    fallbacks: Fallbacks
    draft: str | None = None  # an earlier refresh of this trace, which was shown and not accepted


class Refreshed(Struct):
    """The result of recording one case again."""

    state: State
    problem: Finding | None = None
    text: str = ""
    differences: list[Difference] = []
    outdated: list[str] = []  # tools whose results predate a change to their schema
    from_draft: bool = False
    fatal: bool = False  # the model will refuse every other case too
    notices: list[Finding] = []


def refresh_case(task: RefreshTask) -> Refreshed:
    harness.prepare_worker()
    try:
        # Use placeholder keys only if no model is asked, since a client keeps its first key.
        with placeholder_keys(strict=not task.live_reads) if task.keep_answers else nullcontext():
            return _refresh(task)
    except TraceError as error:
        return Refreshed("error", Finding("trace_unreadable", "breaking", str(error)))
    except ConfigError as error:
        return Refreshed("error", harness.why_not_run(error))


def _refresh(task: RefreshTask) -> Refreshed:
    replay = task.replay
    stored = parse_trace(replay.trace, replay.source)
    if task.only:
        status = replay_with_own_keys(replay).status
        if status == "pass" or (task.only == "stale" and status == "fail"):
            return Refreshed("unchanged")
    load_code(replay)  # importing the agent may configure more redaction rules
    redactor = redactor_for(stored, settings.redact, replay.redact, secrets=task.secrets)
    hidden = redact_again(stored.data, redactor)
    old = parse_trace(hidden, replay.source)
    redacted = [_REDACTED] * (hidden != stored.data)
    if task.draft and _why_not_replayed(replay, task.draft) is None:
        found = differences(old, parse_trace(task.draft, replay.source))
        return Refreshed("changed", None, task.draft, redacted + found, from_draft=True)
    run, text = _record(task, old)
    refreshed = _judged(task, run, old, text)
    if redacted and refreshed.state == "unchanged":
        refreshed.state, refreshed.text = "changed", hidden.decode()
    if refreshed.state == "changed":
        refreshed.differences = redacted + refreshed.differences
    refreshed.notices = run.notices
    return refreshed


def _judged(task: RefreshTask, run: TrialMode, old: Trace, text: str) -> Refreshed:
    replay = task.replay
    if run.halt:
        finding = run.halt.finding
        finding = replace(finding, remedy=_REMEDIES.get(finding.code, finding.remedy))
        no_model = run.halt.why in ("provider", "fatal")
        return Refreshed("error" if no_model else "refused", finding, fatal=run.halt.why == "fatal")
    new = parse_trace(text, replay.source)
    if task.keep_answers and (problem := _misplaced_answer(old, new)):
        return Refreshed("refused", problem)
    found = differences(old, new)
    if not found:
        was = _why_not_replayed(replay, old.data.decode())
        if was is None:
            return Refreshed("unchanged")
        found = [Difference(was.code, tuple((was.detail or was.message).splitlines()))]
    if problem := _new_failure(old, new):
        return Refreshed("refused", problem, differences=found)
    text += _marks(old, new) if task.keep_answers else ""
    # The old lines record which calls overlapped, so check that the trace replays with them.
    if not _why_not_replayed(replay, tidy := keep_unchanged_lines(old.data.decode(), text)):
        text = tidy
    elif problem := _why_not_replayed(replay, text):
        return Refreshed("refused", problem, differences=found)
    return Refreshed("changed", None, text, found, sorted(run.outdated))


def _record(task: RefreshTask, old: Trace) -> tuple[TrialMode, str]:
    replay = task.replay
    agent, setup = load_code(replay)
    run = TrialMode(
        old,
        refresh=True,
        dry_run=True,
        asks_model=not task.keep_answers,
        max_misses=sys.maxsize if task.live_reads else 0,
        redact=replay.redact,
        allow_hosted_tools=task.allow_hosted_tools,
        fallbacks=task.fallbacks,
        fakes=harness.fakes_factory(task.fallbacks),
    )
    for secret in task.secrets:
        run.bindings.redactor.learn(secret)
    with nullcontext() if replay.real_clock else clock_at(old.header):
        log = run.keep_own_trace()
        harness.call_agent(run, agent, setup, activate(run, replay.allow_commands))
    return run, log.text()


def _why_not_replayed(replay: ReplayTask, text: str) -> Finding | None:
    verdict = replay_with_own_keys(replace(replay, trace=text, max_misses=None, any_prompt=False))
    # A rubric is left to the suite's judge, at its next run.
    if verdict.status == "pass" or (verdict.rubrics and not verdict.findings):
        return None
    finding = verdict.findings[0]
    return replace(finding, message=f"the new trace would not pass: {finding.message}")


def _misplaced_answer(old: Trace, new: Trace) -> Finding | None:
    """A finding if an unchanged request was served another request's recorded answer.

    Recorded answers are served in order, so an added request shifts every later answer by a turn.
    """

    def exchanges(trace: Trace) -> Iterator[tuple[int, str, str]]:
        for call in trace.calls:
            if call.effect == "model" and call.kind == "http":
                texts = canonical(conversation(call)).decode(), response_text(call)
                asked, answer = (stand_ins.IN_TEXT.sub("", text) for text in texts)
                yield call.turn, asked, answer

    recorded = {(asked, answer) for _, asked, answer in exchanges(old)}
    conversations, answers = ({pair[side] for pair in recorded} for side in (0, 1))
    for turn, asked, answer in exchanges(new):
        if asked in conversations and answer in answers and (asked, answer) not in recorded:
            message = f"an added model request took the recorded answer that turn {turn} needs"
            remedy = _REMEDIES["no_recorded_answer"]
            return Finding("no_recorded_answer", "notice", message, remedy=remedy)
    return None


def _new_failure(old: Trace, new: Trace) -> Finding | None:
    """A finding if the new run fails in a new way.

    A crash replays as faithfully as a success, so accepting one would make it pass.
    """

    def failure(trace: Trace) -> str | None:
        end = trace.end
        if end is None or end.status != "failed":
            return None
        return end.error.type if end.error else "fail()"

    if failure(new) in (None, failure(old)):
        return None
    remedy = "Fix the agent. If it should fail here, record the case again."
    return Finding("new_failure", "breaking", f"the agent now fails: {new.reason}", remedy=remedy)


def _marks(old: Trace, new: Trace) -> str:
    """The old trace's marks, as lines for the new one.

    The same answers give the same failure, so the marks still apply. Their calls are renumbered.
    """
    if not old.marks:
        return ""
    pairs = align(old, new)
    numbers = {pair.left.n: pair.right.n for pair in pairs if pair.left and pair.right}
    moved = (replace(mark, call=numbers.get(mark.call)) for mark in old.marks)
    return "".join(f"{msgspec.json.encode(mark).decode()}\n" for mark in moved)
