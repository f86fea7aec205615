"""A `tool:` case, from the job's side."""

from dejarun.canary.cases import Captured, ProbeCase, as_json, tls_files
from dejarun.canary.endpoints import is_call_of
from dejarun.canary.findings import no_verdict
from dejarun.canary.http.client import proxy_refusal, timed_out
from dejarun.canary.http.robots_policy import RobotsPolicy
from dejarun.canary.response.model import Sample
from dejarun.canary.response.reading import read_data, read_result
from dejarun.canary.tool.worker import ToolTask, try_tool
from dejarun.config.yaml.document import shown
from dejarun.errors import TraceError
from dejarun.trace.events import Call
from dejarun.trace.reader import read_trace
from dejarun.workers.interface import OpenWorkers, WorkerFailure

# The worker keeps the case's deadline itself. This allows for imports and Crawl-delay.
_GRACE = 180


def ask_worker(
    case: ProbeCase,
    workers: OpenWorkers,
    robots_policy: RobotsPolicy,
    now: float,
    captured: Captured,
) -> Sample:
    """Raises CaseAborted."""
    spec, job, call = case.spec, case.job, recorded_call(case)
    task = ToolTask(
        job=job.name,
        place=case.place("tool"),
        tool=spec.tool or "",
        setup=spec.setup,
        recorded=call.args if call else {},
        classes=(call and call.classes) or {},
        overrides=captured.in_value(as_json(spec.args)),
        is_read=spec.effect == "read",
        allow_methods=tuple(spec.allow_methods),
        timeout=spec.timeout.total_seconds(),
        obeys_robots=spec.robots,
        user_agent=job.spec.user_agent,
        tls=tls_files(job.spec),
        cache=robots_policy.cache(),
        now=now,
    )
    # A new worker each time: a cache in the tool's module must not answer for the third party.
    with workers(concurrency=1) as pool:
        output = pool.call(try_tool, task, task.timeout + _GRACE)
    if isinstance(output, WorkerFailure):
        if output.kind == "timeout":
            raise timed_out(task.tool, task.timeout)
        message = f"the worker for {spec.tool} gave no answer: {output.message}"
        raise no_verdict("error", "crashed", message, "Call the tool by hand to see why.")
    robots_policy.resume(output.cache)
    return output.sample


def recorded_call(case: ProbeCase) -> Call | None:
    """Raises CaseAborted."""
    spec = case.spec
    if spec.trace is None:
        return None
    try:
        calls = [x for x in read_trace(spec.trace).calls if is_call_of(spec.tool or "", x)]
    except TraceError as error:
        raise no_verdict("error", "bad_case", f"{case.place('trace')}: {error}") from None
    for call in calls:
        if spec.call in (None, call.n) and isinstance(call.args, dict):
            return call
    which = f"call {spec.call} is no call" if spec.call else "there is no call"
    message = f"{case.place('trace')}: in {shown(spec.trace)}, {which} of {spec.tool}."
    remedy = f"For its calls, run: dejarun traces show {shown(spec.trace)}"
    raise no_verdict("error", "bad_case", message, remedy)


def read_sample(case: ProbeCase, sample: Sample, as_xml: bool) -> None:
    """Read the bodies and the result that a worker handed back. Raises CaseAborted."""
    for refusal in filter(None, (proxy_refusal(each, False) for each in sample.responses)):
        sample.responses = []
        raise refusal
    sample.responses = [read_data(response, as_xml) for response in sample.responses]
    if sample.answer:
        sample.answer = read_result(sample.answer.value, case.spec)
