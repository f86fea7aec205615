"""Mark runs as failed, one at a time or from a file of labels, and take marks back."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from dejarun.common.durations import format_duration
from dejarun.common.results import Finding, JobResult
from dejarun.common.spec import OneOrMore, Spec
from dejarun.config import Deployment, Job
from dejarun.config.binding import bind
from dejarun.config.deployment import DeploymentRedactor
from dejarun.config.document import decode, parse_document, read_bytes, shown
from dejarun.config.names import did_you_mean
from dejarun.config.specs.suites import Expectation
from dejarun.errors import ConfigError, DejarunError, TraceError
from dejarun.evals import notes
from dejarun.evals.cases import PreparedCase, listed_cases, seeded_case
from dejarun.evals.seeding import failure_name
from dejarun.evals.suite import cases_of
from dejarun.evals.trials import open_trial_runner
from dejarun.expect import vocabulary
from dejarun.operations.traces import TraceLookup
from dejarun.runtime.context import JobContext
from dejarun.store import Store
from dejarun.trace import storage
from dejarun.trace.events import Mark, Trace
from dejarun.trace.storage import marks
from dejarun.workers.local import LocalWorkers

# An eval's agent name, if known, and its cases; or a string that says why the eval cannot run.
_Choice = tuple[str | None, list[PreparedCase]] | str
S = TypeVar("S", bound=Spec)

_MOST_PROBLEMS = 20
_TOOL_NAME = re.compile(r"[\w-]+(?:[./][\w-]+)*")
_FIRST_KEY = re.compile(r"([\w -]+):")
_AS_A_NUMBER = re.compile(r"\d[.,]?\d*E[+-]\d+")


class Uptake(Struct):
    """Whether one eval will check a failed run, and if not, why."""

    job: str | None  # None if no eval applies
    checks: bool
    message: str


NO_EVAL = Uptake(None, False, 'No eval takes it up. Add "seed: {}" to an eval of this agent.')


class Evals:
    """Predicts which of a deployment's evals will check a failed run.

    With `rehearse` it chooses cases as a real run would, which reads every trace and imports each
    agent in its suite's sandbox. Without it, as on a web page, it estimates from the last runs.
    """

    def __init__(
        self, deployment: Deployment, store: Store, now: datetime, *, rehearse: bool
    ) -> None:
        workers = LocalWorkers(deployment.root)
        self._context = JobContext(deployment, store, workers, 0, lambda: now)
        self._store, self._jobs = store, [j for j in deployment.jobs.values() if j.has_trials]
        self._rehearsed: dict[str, _Choice] | None = {} if rehearse else None

    def uptake(self, trace: Trace) -> list[Uptake]:
        """The evals that will check the run, or if none will, the reasons why not."""
        found = [each for job in self._jobs if (each := self._by(job, trace))]
        return [each for each in found if each.checks] or found or [NO_EVAL]

    def _by(self, job: Job[Any], trace: Trace) -> Uptake | None:
        def refusal(why: str) -> Uptake:
            return Uptake(job.name, False, f"{job.name} does not take it up: {why}")

        if isinstance(chosen := self._choice(job, trace), str):
            return refusal(chosen) if job.spec.seed else None
        agent, cases = chosen
        if case := _case_for(trace, cases):
            return _as_case(job, case)
        if not (seed := job.spec.seed):
            return None
        if (agent := seed.agent or agent) and agent != trace.header.agent:
            ours = trace.header.agent or "no agent"
            return refusal(f'it seeds from the agent "{agent}", and this run is of "{ours}".')
        folder = storage.open(self._context.deployment.settings.traces.dir)
        if not (location := next(iter(folder.ids(trace.header.id)), None)):
            return refusal(f"it seeds from {folder.location}, and this run is not there.")
        pinned = notes.load(self._store, job.name).seeds
        conditions = [f'its agent is "{trace.header.agent}"'] * (agent is None)
        is_guess = self._rehearsed is None
        if is_guess and (trace.header.id in pinned or failure_name(trace) in self._seeded(job)):
            return _as_case(job, seeded_case(job, trace, location))
        arrived = trace.header.imported.at if trace.header.imported else trace.header.started
        if arrived < self._context.clock() - seed.failed_within:
            age = format_duration(seed.failed_within)
            return refusal(f"the run is older than seed.failed_within ({age}). Promote it.")
        if is_guess and len(pinned) < seed.max_cases:
            conditions.append(f"other new failures leave room in seed.max_cases ({seed.max_cases})")
            return _as_case(job, seeded_case(job, trace, location), " and ".join(conditions))
        return refusal(f"other failures fill seed.max_cases ({seed.max_cases}). Raise that.")

    def _choice(self, job: Job[Any], trace: Trace) -> _Choice:
        if job.unset:
            return f"it cannot run here. {job.unset[0]}"
        if self._rehearsed is not None:
            if job.name not in self._rehearsed:
                self._rehearsed[job.name] = self._rehearse(job)
            return self._rehearsed[job.name]
        last = self._last(job)
        if job.spec.seed and last and last.status == "error" and last.findings and not last.cases:
            return f"its last run could not start. {last.findings[0].message}"
        cases = listed_cases(job, lambda its: _is_alike(its, trace))
        return notes.agent_name(self._store, job), cases

    def _rehearse(self, job: Job[Any]) -> _Choice:
        if not job.spec.seed:
            return None, listed_cases(job)
        try:
            with open_trial_runner(job, self._context) as runner:
                if isinstance(agent := runner.agent_name(), Finding):
                    return f"it cannot run here. {agent.message}"
            kept = notes.load(self._store, job.name)
            return agent, cases_of(job, self._context, agent, kept)[0]
        except DejarunError as error:
            return f"it cannot run here. {error}"

    def _last(self, job: Job[Any]) -> JobResult | None:
        runs = self._store.history(job.name, limit=1, finished=True)
        return runs[0].result if runs else None

    def _seeded(self, job: Job[Any]) -> list[str]:
        last = self._last(job)
        return [case.name for case in last.cases if case.copies] if last else []


def _is_alike(one: Trace, failed: Trace) -> bool:
    if one.header.id == failed.header.id:
        return True
    return one.status == "failed" and failure_name(one) == failure_name(failed)


def _case_for(trace: Trace, cases: list[PreparedCase]) -> PreparedCase | None:
    """The case made of this run, or else of another run that failed in the same way."""
    failures = (case for case in cases if case.copies or not case.reference)
    traces = [(case, case.trace) for case in failures if case.trace]
    same = (case for case, its in traces if its.header.id == trace.header.id)
    alike = (case for case, its in traces if _is_alike(its, trace))
    return next(same, None) or next(alike, None)


def _as_case(job: Job[Any], case: PreparedCase, condition: str = "") -> Uptake:
    if problem := case.obstacle[1] if case.obstacle else case.unjudged:
        why = f"{problem.message}. {problem.remedy or ''}".rstrip()
        return Uptake(job.name, False, f"{job.name} takes it up, but cannot judge it: {why}")
    if case.copies is None and case.plan and not case.plan.implied:
        why = 'its own "expect" counts in place of the marks'
        return Uptake(job.name, False, f"{job.name} has it as the case {case.name}, but {why}.")
    when = "in its next run" if job.spec.schedule else "when you next run it (it has no schedule)"
    how = f"as the case {case.name}" + f", if {condition}" * bool(condition)
    return Uptake(job.name, True, f"{job.name} checks it {when}, {how}.")


class Label(Spec):
    """A person's label for one failed run, as it is given before it becomes a mark."""

    id: str
    reason: str = ""
    call: int | None = None
    match: OneOrMore[str] = []
    expect: OneOrMore[Expectation] = []
    by: str | None = None


class _Expectations(Spec):
    expect: OneOrMore[Expectation]


class Marking(NamedTuple):
    """A checked and redacted mark, with the copy of the trace that it will be added to."""

    location: str
    trace: Trace
    mark: Mark
    warnings: list[str]


def mark(
    traces: TraceLookup, locations: Sequence[str], label: Label, *, known_tools: bool = False
) -> list[Marking]:
    """Mark each of these copies of one trace.

    An expectation may name a tool that the run did not have, since it may be new. That is refused
    only if the name looks like a typo, or if `known_tools` is set.
    """
    return _apply(list(_markings(traces, locations, label, known_tools)))


def mark_from(traces: TraceLookup, file: Path, by: str | None = None) -> list[Marking]:
    """Apply all the labels in a CSV or JSON Lines file, or none if any has a problem."""
    markings: list[Marking] = []
    problems: list[str] = []
    for number, row in _rows(file):
        try:
            label = label_of(_json_row(row) if isinstance(row, str) else _csv_row(*row), by)
            markings += _markings(traces, traces.with_id(label.id.strip()), label, False)
        except (ConfigError, TraceError) as error:
            problems += (f"{shown(file)}:{number}: {each}" for each in str(error).split("\n"))
    if problems:
        more = len(problems) - _MOST_PROBLEMS
        rest = [f"... and {more:,} more."] if more > 0 else []
        raise ConfigError("\n".join([*problems[:_MOST_PROBLEMS], *rest, "Nothing was marked."]))
    if not markings:
        raise ConfigError(f"{shown(file)} holds no label. Give a row of CSV or JSON for each.")
    return _apply(markings)


def unmark(locations: Sequence[str], call: int | None, by: str | None) -> list[Trace]:
    """Take back a trace's marks, or those at one call. It returns the changed copies."""
    read = {location: storage.read(location) for location in locations}
    marked = [at for at in read if any(call in (None, each.call) for each in read[at].marks)]
    for location in marked or locations:
        marks.append(location, read[location], marks.withdrawal(read[location], call, by))
    return [storage.read(location) for location in marked]


def undo(locations: Sequence[str], mark_id: str, by: str | None) -> None:
    """Take back one mark, in every copy of its trace. Doing so twice is harmless."""
    read = {location: storage.read(location) for location in locations}
    made = (each for trace in read.values() for each in marks.ever_made(trace))
    if (chosen := next((each for each in made if each.id == mark_id), None)) is None:
        raise ConfigError(f'The run has no mark "{mark_id}".')
    if not any(chosen in trace.marks for trace in read.values()):
        return
    for location, trace in read.items():
        for each in trace.marks:
            if each == chosen or (chosen not in trace.marks and marks.says_the_same(each, chosen)):
                line = replace(marks.withdrawal(trace, each.call, by), of=each.id)
                marks.append(location, trace, line)


def expectations_in(text: str) -> list[Expectation]:
    """Parse expectations from a tool's name, a sentence for the judge, or a case's YAML."""
    text = text.strip()
    key = _FIRST_KEY.match(text)
    kinds = list(Expectation.model_fields)
    is_key = key and (
        (key[1].isidentifier() and key[1].islower())
        or get_close_matches(key[1].lower(), kinds, cutoff=0.8)
    )
    if text.startswith(("- ", "-\n", "[", "{")) or is_key:
        indented = "".join(f" {line}\n" for line in text.split("\n"))
        return _validated(f"expect:\n{indented}", _Expectations).expect
    tool = _TOOL_NAME.fullmatch(text.removesuffix("."))
    return [Expectation.model_validate({"calls": tool[0]} if tool else {"judge": text})]


def label_of(row: dict[str, Any], by: str | None = None) -> Label:
    """Validate a row as a label. An empty value counts as left out."""
    given = {key: value for key, value in row.items() if value not in (None, "")}
    if isinstance(expect := given.pop("expect", None), str):
        expect = [each.plain() for each in expectations_in(expect)] if expect.strip() else None
    given = {"by": by, "expect": expect or []} | given
    return _validated(json.dumps(given, ensure_ascii=False), Label)


def _rows(file: Path) -> Iterator[tuple[int, str | tuple[list[str], list[str]]]]:
    """Each row and its line number. A row is a line of JSON, or column names and cells."""
    if (data := read_bytes(file)).startswith(b"PK\x03\x04"):
        raise ConfigError(f"{shown(file)} is a workbook. Save it as CSV (UTF-8).")
    text = decode(data, file)
    if text.lstrip().startswith(("{", "[")) or not text.strip():
        yield from ((n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip())
        return
    text = re.sub(r'\A"?sep=."?(?=\n)', "", text)  # a hint for Excel
    for delimiter in ",;\t":
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows, names = (cells for cells in reader if any(map(str.strip, cells))), []
        try:
            heads = ([name.strip().lower() for name in cells] for cells in rows)
            if names := next((each for each in heads if "id" in each and each[1:]), []):
                yield from ((reader.line_num, (names, cells)) for cells in rows)
                return
        except csv.Error as error:
            if names:
                place = f"{shown(file)}:{reader.line_num}"
                raise ConfigError(
                    f"{place}: this CSV cannot be read ({error}). Check its quotes."
                ) from None
    raise ConfigError(
        f'{shown(file)}:1: this is neither JSON Lines nor CSV with a column "id" and more. '
        "Name the columns in the first row, as in: id,reason,call"
    )


def _json_row(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line, parse_constant=lambda name: None)  # pandas writes NaN for a gap
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise ConfigError(
            'this is not a JSON object. Put one on each line, as in {"id": "3f9a", "call": 4}.'
        )
    return row


def _csv_row(names: list[str], cells: list[str]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for index, cell in enumerate(map(str.strip, cells)):
        name = names[index] if index < len(names) else ""
        if cell and (name in row or (index and not name)):  # pandas puts its row numbers first
            raise ConfigError(
                f"cell {index + 1} has no column name of its own. "
                "Name each column once, and put quotes around a text that holds the separator."
            )
        if cell and name and name not in Label.model_fields:  # it could mean the run was good
            known = ", ".join(Label.model_fields)
            raise ConfigError(f'the column "{name}" is not one of {known}. Rename or delete it.')
        row |= {name: cell} if name and cell else {}
    if _AS_A_NUMBER.fullmatch(row.get("id", "")):
        raise ConfigError(
            f'the spreadsheet has turned an id into the number "{row["id"]}". '
            "Format that column as text, and paste the id again."
        )
    if whole := re.fullmatch(r"(\d{1,9})(?:[.,]0+)?", row.get("call", "")):
        row["call"] = int(whole[1])
    return row | {"match": re.findall(r"[^,;\s][^,;\n]*", row.get("match", ""))}


def _validated(text: str, model: type[S]) -> S:
    """Validate YAML like a configuration file, but expand no variables and cite no lines."""
    text = text.encode(errors="replace").decode()  # a client may have cut an emoji in two
    try:
        bound = bind(parse_document(text.replace("${", "$${"), Path("-")), model)
    except ConfigError as error:
        problems = str(error).split("\n")
    else:
        if bound.spec and not bound.problems:
            return bound.spec
        problems = bound.problems
    raise ConfigError("\n".join(problem.partition(": ")[2] for problem in problems))


def _markings(
    traces: TraceLookup, locations: Sequence[str], label: Label, known_tools: bool
) -> Iterator[Marking]:
    expect = [each.plain() for each in label.expect]
    reason = label.reason.strip() or (label.call and f"call {label.call} was wrong")
    if not (reason or expect or label.call is not None):
        raise ConfigError("Say what went wrong: give a reason, the wrong call, or what to expect.")
    for location in locations:
        trace = traces.read(location)
        given = marks.checked(
            trace, reason or "it did not do what was expected", label.call, label.match, expect
        )
        warnings = list(_unknown_tools(trace, label.expect, known_tools))
        hidden = marks.redacted(given, trace, DeploymentRedactor(traces.deployment))
        if hidden.expect != given.expect:
            warnings.append(
                f"A value that is expected of {trace.header.id} was redacted, so no trial can be "
                "seen to meet it. Write its stand-in, as the trace shows it."
            )
        yield Marking(location, trace, replace(hidden, by=label.by), warnings)


def _unknown_tools(trace: Trace, expect: list[Expectation], refuse: bool) -> Iterator[str]:
    known = set(vocabulary({}, trace))
    known |= {name.rpartition("/")[2] for name in known}  # an MCP tool, without its server
    for each in expect if known else ():
        for pattern in (each.calls, each.never_calls, each.max_calls, *(each.calls_in_order or ())):
            # A name with a space is an HTTP call, and there is no list of those.
            if pattern and (tool := pattern.tool) and " " not in tool and tool not in known:
                message = f'Run {trace.header.id} has no tool "{tool}". {did_you_mean(tool, known)}'
                is_complete = bool(trace.header.tools)
                if (refuse and is_complete) or get_close_matches(tool.lower(), known, cutoff=0.8):
                    raise ConfigError(f"{message} For plain words, write a sentence.")
                yield message


def _apply(markings: list[Marking]) -> list[Marking]:
    traces: dict[str, Trace] = {}  # shared by a file's rows, so that a repeated row is noticed
    for each in markings:
        marks.append(each.location, traces.setdefault(each.location, each.trace), each.mark)
    return markings
