"""Accept a change that a canary or an eval has shown, and undo that."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from dejarun.alerts.incidents import IncidentTracker, new_id
from dejarun.alerts.oncall import by_id, changes_in
from dejarun.alerts.routing import fits
from dejarun.alerts.wording import subject
from dejarun.canary import accepting
from dejarun.common.results import CaseResult, Finding
from dejarun.config import Deployment, Job
from dejarun.errors import ConfigError
from dejarun.evals import history, notes
from dejarun.jobs.runner import catch_up
from dejarun.store import Acceptance, Store, StoredRun
from dejarun.store.records import EVAL_NOTE

_RECENT_RUNS = 100  # how many runs are searched for the one that showed a change


class Proposal(NamedTuple):
    """A preview of an acceptance, for a person to review before it is applied."""

    acceptance: Acceptance
    effect: str  # one sentence
    diff: str = ""  # the change to the baseline's file
    is_done: bool = False  # it has been accepted already, as by a double click


@dataclass(frozen=True)
class Acceptor:
    """Accepts changes, and undoes that, in one person's name. Its methods raise ConfigError."""

    store: Store
    deployment: Deployment
    now: datetime
    by: str | None = None

    def propose(self, target: str, changes: Sequence[str] = ()) -> list[Proposal]:
        """Work out what accepting a target would do.

        `target` is an alert's id, JOB or JOB/CASE. Without `changes`, the latest are taken.
        """
        store, (pattern, _, case) = self.store, target.partition("/")
        if alert := by_id(store, target, store.open_incidents() + store.resolved_incidents()):
            job = _acceptable([self.deployment.job(alert.job)], alert.case)[0]
            for one in store.acceptances(job.name) if alert.state == "resolved" else ():
                if not one.undone and any(each.id == alert.id for each in one.incidents):
                    return [_done(one)]
            if alert.state == "resolved":
                raise ConfigError(f"The alert about {subject(alert)} is resolved already.")
            if not (changes_in(alert.findings) or alert.topic == "drift"):
                raise ConfigError(
                    "This alert names no change that can be accepted. An error is never one. "
                    f"If it is from before an upgrade, first run: dejarun run {job.name}"
                )
            return [self._propose(job, alert.case, changes or changes_in(alert.findings))]
        jobs = [job for name, job in self.deployment.jobs.items() if fits(name, pattern)]
        found = []
        for job in _acceptable(jobs or [self.deployment.job(pattern)], case):
            if job.has_trials and job.name != pattern and (case or not self._drifts(job, changes)):
                continue  # a glob must not restart the baseline of an eval that shows no change
            if job.has_trials and case:
                raise ConfigError(f'An eval is accepted whole. Name "{job.name}" alone.')
            if job.has_trials:
                found.append(self._propose(job, None, changes))
            else:
                chosen = self._changed_cases(job.name, case or "*", changes)
                found += [self._propose(job, name, ids) for name, ids in chosen.items()]
        if not found:
            raise ConfigError(
                f'The last run found no change in "{target}" that can be accepted. '
                "If that run is old, run the job again. To record a baseline afresh: "
                "dejarun canary record"
            )
        return found

    def accept(self, proposal: Proposal) -> Proposal:
        """Accept exactly the proposed changes, even if later runs have shown others."""
        store, deployment, shown = self.store, self.deployment, proposal.acceptance
        if proposal.is_done:
            return proposal
        with self._job_locked(shown.job):
            proposal = self._propose(deployment.job(shown.job), shown.case, shown.changes)
            if proposal.is_done:
                return proposal
            acceptance = proposal.acceptance
            if acceptance.kind == "eval":
                acceptance = replace(acceptance, edit=store.note(shown.job, EVAL_NOTE))
                history.accept(shown.job, store, through=int(acceptance.changes[0]))
            else:
                accepting.apply(deployment, _baseline_edit(acceptance))
            try:
                acceptance = IncidentTracker(deployment).accept(store, acceptance)
            except BaseException:
                self._revert(acceptance)  # a change with no record could never be undone
                raise
            catch_up(deployment, store, shown.job)
        return proposal._replace(acceptance=acceptance)

    def undo(self, target: str) -> Acceptance:
        """Take back an acceptance.

        `target` is an acceptance's id, or JOB or JOB/CASE for the last one made there.
        """
        store, (job, _, case) = self.store, target.partition("/")
        known = store.acceptances()
        named = [one for one in known if one.job == job and case in ("", one.case)]
        if not (chosen := by_id(store, target, known) or max(named, key=_last_act, default=None)):
            raise ConfigError(
                f'Nothing was accepted for "{target}". See: dejarun alerts list --all'
            )
        with self._job_locked(chosen.job):
            standing = self._standing(chosen.job, chosen.case)
            if chosen.id not in [one.id for one in standing]:
                return next(one for one in store.acceptances(chosen.job) if one.id == chosen.id)
            if (last := standing[-1]).id != chosen.id:
                raise ConfigError(
                    f"Another change in {subject(chosen)} was accepted after this one. "
                    f"Undo that first: dejarun alerts undo {last.id[:8]}"
                )
            self._revert(chosen)
            runs = store.history(chosen.job, limit=1, finished=True, light=True)
            after = runs[0].id if runs else chosen.run
            undone = replace(chosen, undone=self.now, undone_by=self.by, undone_after=after)
            IncidentTracker(self.deployment).undo(store, undone, self.now)
            catch_up(self.deployment, store, chosen.job)
        return undone

    @contextmanager
    def _job_locked(self, job: str) -> Iterator[None]:
        with self.store.job_lock(job) as mine:
            if not mine:
                raise ConfigError(f"{job} is running. Try again once that run has ended.")
            catch_up(self.deployment, self.store, job)
            yield

    def _revert(self, acceptance: Acceptance) -> None:
        if acceptance.kind == "eval":
            before = notes.parse(acceptance.edit or {}, acceptance.job)
            history.undo(acceptance.job, self.store, int(acceptance.changes[0]), before)
        else:
            accepting.undo(self.deployment, _baseline_edit(acceptance))

    def _drifts(self, job: Job[Any], changes: Sequence[str]) -> bool:
        """Whether an eval has an open drift alert that shows all of `changes`."""
        alerts = (one for one in self.store.open_incidents(job.name) if one.topic == "drift")
        return any(set(changes) <= set(changes_in(one.findings)) for one in alerts)

    def _standing(self, job: str, case: str | None) -> list[Acceptance]:
        return [one for one in self.store.acceptances(job) if one.case == case and not one.undone]

    def _changed_cases(
        self, job: str, pattern: str, changes: Sequence[str]
    ) -> dict[str, Sequence[str]]:
        """The change ids to accept, by case. A failing case's notices count only if named."""
        last = self.store.history(job, limit=1, finished=True)
        cases = last[0].result.cases if last and last[0].result else []
        newest = last[0].id if last else None
        if named := [case for case in cases if case.name == pattern]:
            cases = named
        if changes and named:
            return {pattern: changes}
        found: dict[str, Sequence[str]] = {}
        for case in cases:
            breaking = [each for each in case.findings if each.severity == "breaking"]
            ids = changes_in(case.findings if changes or case.status == "pass" else breaking)
            ids = [each for each in ids if each in changes or not changes]
            if ids and fits(case.name, pattern):
                found[case.name] = ids
        # An undo reopens an alert, even though the last run passed while the change was accepted.
        undone = {one.case for one in self.store.acceptances(job) if one.undone_after == newest}
        for alert in self.store.open_incidents():
            is_back = alert.job == job and alert.topic == "case" and alert.case in undone
            ids = [each for each in changes_in(alert.findings) if each in changes or not changes]
            if is_back and ids and alert.case and fits(alert.case, pattern):
                found[alert.case] = ids
        return found

    def _propose(self, job: Job[Any], case: str | None, changes: Sequence[str]) -> Proposal:
        runs = self.store.history(job.name, limit=1, finished=True)
        if case is None or not _last_showing(runs, case, [*changes])[1]:
            runs = self.store.history(job.name, limit=_RECENT_RUNS, finished=True)
        if not runs:
            raise ConfigError(f"{job.name} has not run yet, so it has shown nothing to accept.")
        new = Acceptance(
            new_id(), job.name, job.kind, case, self.now, self.by, runs[0].id, [*changes], []
        )
        return self._for_eval(new, runs) if case is None else self._for_canary(new, case, runs)

    def _for_eval(self, new: Acceptance, runs: list[StoredRun]) -> Proposal:
        """The proposal to accept an eval's drift.

        An eval's change is named by the number of the run that showed it.
        """
        wanted = new.changes or [str(runs[0].id)]
        if not (shown := next((run for run in runs if [str(run.id)] == wanted), None)):
            raise ConfigError(f'"{wanted[0]}" is no recent run of {new.job}. Leave out --change.')
        for one in self._standing(new.job, None):
            if int(one.changes[0]) >= shown.id:
                return _done(one)
        drift = [each for each in shown.result.findings if each.is_drift] if shown.result else []
        if drift and self._has_ended(shown, runs):
            # A command copied from an old alert must not accept a later drop.
            raise ConfigError(
                f"The drift that run {shown.id} showed has ended since. See: dejarun alerts list"
            )
        # An undo reopens an alert with drops that the runs under the acceptance did not show.
        seen = {(each.code, each.path) for each in drift}
        drift += [
            each
            for alert in self.store.open_incidents(new.job)
            for each in alert.findings
            if each.is_drift and each.change and int(each.change) < shown.id
            if (each.code, each.path) not in seen
        ]
        effect = (
            f"What {new.job} did in run {shown.id} becomes its baseline."
            if drift
            else f"No drift is confirmed. The baseline of {new.job} starts again."
        )
        return Proposal(replace(new, changes=wanted, findings=_no_advice(drift)), effect)

    def _has_ended(self, shown: StoredRun, runs: list[StoredRun]) -> bool:
        """Whether a later run found no drift. Runs under an undone acceptance do not count."""
        undone = [one for one in self.store.acceptances(shown.job) if one.undone]
        return any(
            run.result and run.result.cases and not any(f.is_drift for f in run.result.findings)
            for run in runs
            if run.id > shown.id and not any(one.run < run.id <= one.undone_after for one in undone)
        )

    def _for_canary(self, new: Acceptance, case: str, runs: list[StoredRun]) -> Proposal:
        seen_in, result = _last_showing(runs, case, new.changes)
        for one in self._standing(new.job, case):
            if set(new.changes) <= set(one.changes) and one.run >= seen_in:
                return _done(one)
        catch_up(self.deployment, self.store, new.job)
        try:
            plan = accepting.plan(self.deployment, self.store, new.job, case, new.changes)
        except ConfigError:
            # A canary forgets a change once its case passes, and an undo brings that change back.
            same = [one for one in self.store.acceptances(new.job) if one.changes == new.changes]
            if not (undone := [one for one in same if one.case == case and one.undone]):
                raise
            plan = _baseline_edit(undone[-1])
        # Prefer the run's stored findings: the person saw those, and the alert holds them.
        findings = [f for f in result.findings if f.change in new.changes] if result else plan.shown
        file = os.path.relpath(os.path.abspath(plan.file), self.deployment.root)
        new = replace(new, findings=_no_advice(findings), file=file, edit=msgspec.to_builtins(plan))
        if result and any(each.severity == "breaking" for each in findings):
            new = replace(new, impact=result.impact, impact_detail=result.impact_detail)
        return Proposal(new, f"This changes {file}, which you then commit.", plan.diff)


def outcome(one: Acceptance) -> str:
    """A message that says what was done, and what is left for the person to do."""
    commit = f" Commit {one.file}." if one.file else ""
    if one.undone:
        again = f" If you committed {one.file}, commit it again." if one.file else ""
        return f"The change in {subject(one)} is no longer accepted.{again}"
    return (
        f"Accepted the change in {subject(one)}.{commit} To undo: dejarun alerts undo {one.id[:8]}"
    )


def _acceptable(jobs: list[Job[Any]], case: str | None) -> list[Job[Any]]:
    if found := [job for job in jobs if job.kind != "replay"]:
        return found
    command = shlex.join(["dejarun", "refresh", jobs[0].name, *filter(None, [case])])
    raise ConfigError(f'"{jobs[0].name}" is a replay suite. To accept a change: {command}')


def _last_showing(
    runs: list[StoredRun], case: str, changes: list[str]
) -> tuple[int, CaseResult | None]:
    for run in runs:
        for result in run.result.cases if run.result else ():
            if result.name == case and any(each.change in changes for each in result.findings):
                return run.id, result
    return 0, None


def _done(one: Acceptance) -> Proposal:
    return Proposal(one, f"This was accepted already, by {one.by or 'someone'}.", is_done=True)


def _last_act(one: Acceptance) -> tuple[bool, datetime]:
    return not one.undone, one.undone or one.at


def _no_advice(findings: list[Finding]) -> list[Finding]:
    """Copy findings without the advice to accept them."""
    return [replace(each, remedy=None, accept=None) for each in findings]


def _baseline_edit(acceptance: Acceptance) -> accepting.Acceptance:
    return msgspec.convert(acceptance.edit, accepting.Acceptance)
