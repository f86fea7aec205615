"""1,000 canary cases on loopback, against bare httpx fetching and parsing the same."""

import sys
import tempfile

import httpx

from benchmarks.measure import interleaved, ratio_row, serve_until_input_ends, server_process
from dejarun.jobs import Runner
from tests.support.cli import Project
from tests.support.http import serve

CASES = 1000
ROUNDS = 15
LEG = {"mode": "road", "km": 12, "from": "Lyon", "to": "Paris", "note": None, "at": "2027-01-01"}
PARCEL = {"id": "P-1", "eta": "2027-01-01", "currency": "EUR", "weight": 1.5, "legs": [LEG] * 20}


def carrier(request):
    return "User-agent: *\nDisallow: /admin" if request.path == "/robots.txt" else PARCEL


def measure(origin, folder):
    urls = [f"{origin}/parcels/{n}" for n in range(CASES)]
    cases = [{"name": f"parcel-{n}", "url": url} for n, url in enumerate(urls)]
    project = Project(folder, {"canaries/carrier.yaml": {"cases": cases}})
    assert project.run("canary", "record", "--samples", "1").status == 0

    def bare():
        for url in urls:
            client.get(url).json()

    def canaries():
        assert runner.run("carrier").status == "pass"

    with Runner(project.load()) as runner, httpx.Client() as client:
        costs = interleaved([canaries, bare], ROUNDS)
    ratio_row("1,000 canary cases against bare httpx", *costs, "s", 1.5)


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        serve_until_input_ends(serve(carrier))
    else:
        with server_process("benchmarks.canary") as url, tempfile.TemporaryDirectory() as folder:
            measure(url, folder)
