"""A deployment whose results are given by the test, with real storage and delivery."""

from datetime import UTC, datetime, timedelta

from dejarun.alerts.incidents import IncidentTracker
from dejarun.common.results import CaseResult, Finding, JobResult
from dejarun.jobs import Runner
from tests.support.cli import Project

START = datetime(2026, 1, 5, 9, 30, tzinfo=UTC)


def broken(name="tracking", code="field_removed", message="$.eta is gone", **finding):
    return CaseResult(name, "fail", [Finding(code, "breaking", message, **finding)])


def passing(name="tracking"):
    return CaseResult(name, "pass", [])


class OnCall:
    def __init__(self, root, database):
        self.project, self.database = Project(root), database
        self.now, self.runner = START, None
        self.add_job("carrier")

    def add_job(self, name, **policy):
        job = {"alert": policy, "cases": [{"url": "http://127.0.0.1:9/"}]}
        self.project.write(f"canaries/{name}.yaml", job)

    def start(self, *receivers):
        """Or restart."""
        self.close()
        self.project.write("config.yaml", {"database": self.database, "alerts": list(receivers)})
        self.runner = Runner(self.project.load(), lambda: self.now)
        self.store = self.runner.store

    def close(self):
        if self.runner:
            self.runner.close()

    def wait(self, **length):
        self.now += timedelta(**length)

    def record(self, *cases, job="carrier"):
        self.record_result(JobResult.of(job, "canary", cases))

    def record_result(self, result):
        tracker = IncidentTracker(self.runner.deployment)
        run_id = self.store.start_run(result.job, result.kind, self.now)
        self.store.finish_run(
            run_id, result, self.now, alerts=lambda tables: tracker.record(tables, result, self.now)
        )

    def run(self, *cases, job="carrier"):
        self.record(*cases, job=job)
        return self.runner.deliver()
