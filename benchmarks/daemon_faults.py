"""Kill the daemon at seeded moments while its endpoints and its receiver fail and recover.

python -m benchmarks.daemon_faults [--kills 50] [--seed 1]
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from itertools import groupby

from tests.support.daemon import Carrier, Daemon, stored_runs, watching
from tests.support.http import Response, serve

JOBS = ("north", "south", "west")
# "loses its answer" takes the alert and then hangs up, so the daemon must send it again.
MOODS = ("up", "up", "slow", "down", "loses its answer")


class Receiver:
    def __init__(self):
        self.mood = "up"
        self.taken = []

    def __call__(self, request):
        mood = self.mood
        if mood == "down":
            return Response(status=503)
        self.taken.append(request.json)
        if mood == "loses its answer":
            raise ConnectionError
        if mood == "slow":
            time.sleep(0.7)  # so that kills fall between taking an alert and answering
        return {}

    def news(self, job):
        """Each id once, in the order of first arrival."""
        return list(
            {alert["id"]: alert["state"] for alert in self.taken if alert["job"] == job}.values()
        )


def finished(project):
    return {
        run.id: (job, run.status)
        for job in JOBS
        for run in stored_runs(project, job)
        if run.state == "finished"
    }


def news_owed(results, job):
    """Worked out from the results alone: one alert for each change between passing and not."""
    passes = [True, *(status == "pass" for name, status in results.values() if name == job)]
    return ["resolved" if passed else "firing" for passed, _ in groupby(passes)][1:]


def one_life(project, rng, carrier, receiver):
    with Daemon(project) as daemon:
        if rng.random() < 0.1:
            time.sleep(rng.uniform(0, 1.5))  # while it is starting
        else:
            daemon.sees("started")
            for _ in range(2):
                carrier.broken ^= {f"/{job}" for job in JOBS if rng.random() < 0.4}
                receiver.mood = rng.choice(MOODS)
                time.sleep(rng.uniform(0, 1.2))
            if rng.random() < 0.5:  # in the middle of a run
                daemon.sees("run_started", len(daemon.events("run_started")) + 1)
                time.sleep(rng.uniform(0, 0.05))
        assert daemon.process.poll() is None, daemon.log
    return Counter((line["job"], line["status"]) for line in daemon.events("run_finished"))


def settle(project, carrier, receiver):
    carrier.broken, receiver.mood = set(), "up"
    with Daemon(project) as daemon:
        for job in JOBS:
            daemon.sees("run_finished", job=job, status="pass")
        daemon.until(lambda: "dejarun_messages_waiting 0.0" in daemon.get("/metrics").text, 400)
        assert daemon.stop() == 0


def run(root, kills, seed):
    rng, carrier, receiver = random.Random(seed), Carrier(), Receiver()
    with serve(carrier) as endpoints, serve(receiver) as hook:
        project = watching(root, endpoints.url, JOBS, alerts=[{"type": "webhook", "url": hook.url}])
        announced, results = Counter(), {}
        for _ in range(kills):
            announced += one_life(project, rng, carrier, receiver)
            before, results = results, finished(project)
            assert before.items() <= results.items(), "a stored result was lost"
            assert announced <= Counter(results.values()), "a logged result was not stored"
        settle(project, carrier, receiver)
    results = finished(project)
    for job in JOBS:
        # A repeat under a new id would show here as one alert too many.
        assert receiver.news(job) == news_owed(results, job), f"{job}'s alerts are not its changes"
    alerts = len({alert["id"] for alert in receiver.taken})
    states = Counter(run.state for job in JOBS for run in stored_runs(project, job))
    assert "running" not in states
    return {**states, "alerts": alerts, "repeats": len(receiver.taken) - alerts}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        print(f"{options.kills} kills, nothing lost:", run(root, options.kills, options.seed))


if __name__ == "__main__":
    main()
