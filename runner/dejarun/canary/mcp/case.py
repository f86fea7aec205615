"""An `mcp:` case, from the job's side."""

from pathlib import Path

from dejarun.canary.captured import Captured
from dejarun.canary.cases import ProbeCase
from dejarun.canary.findings import no_verdict
from dejarun.canary.http.client import read_authorities
from dejarun.canary.http.fetch import Fetcher
from dejarun.canary.mcp.worker import ListingTask, list_server
from dejarun.canary.response.model import Sample
from dejarun.workers.interface import OpenWorkers, WorkerFailure

_GRACE = 60  # for imports: the worker keeps the case's deadline itself


def ask_server(
    case: ProbeCase, workers: OpenWorkers, fetcher: Fetcher, captured: Captured, folder: Path
) -> Sample:
    """In a worker, whose end is also that of any process that it started. Raises CaseAborted."""
    server, job = case.spec.mcp, case.job
    assert server
    task = ListingTask(case.spec.timeout.total_seconds(), case.place("mcp"))
    if server.url:
        request = case.http_request(fetcher.headers, captured)
        task.url, task.ca_pem = str(request.url), read_authorities(job.spec.ca_file)
        task.headers = fetcher.cookies.added_to(request.headers, request.url)
        del task.headers["accept"]
    else:
        task.command, task.env = captured.in_value(server.command), captured.in_value(server.env)
        task.folder = str(folder)
    with workers(concurrency=1) as pool:
        sample = pool.call(list_server, task, task.timeout + _GRACE)
    if isinstance(sample, WorkerFailure):
        message = f"the worker for the MCP server gave no answer: {sample.message}"
        raise no_verdict("error", "crashed", message, "Connect to the server by hand to see why.")
    return sample
