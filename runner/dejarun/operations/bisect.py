"""Find the first commit at which a replay case fails, with today's traces held fixed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from dejarun.common.results import CaseResult, Finding, JobResult
from dejarun.config import Deployment
from dejarun.errors import ConfigError
from dejarun.jobs import Runner
from dejarun.operations.worktree import Repository, Worktree, git
from dejarun.runtime.context import Selection

Standing = Literal["good", "bad", "skipped"]

_FAILING = ("fail", "stale")


class Tried(Struct):
    """One commit at which the cases were replayed."""

    commit: str
    subject: str
    standing: Standing
    reason: str | None = None  # why it was skipped


class Bisection(Struct):
    """The result of a search for the first failing commit, as `--json` prints it."""

    job: str
    commit: str | None  # None if skipped commits leave several candidates
    candidates: list[str]  # the earliest known to fail, then the skipped ones before it
    description: str  # the first candidate's author, date and subject
    cases: list[CaseResult]  # the cases that fail there
    tried: list[Tried]
    findings: list[Finding] = []  # about the search itself, such as a missing sandbox


def bisect(
    deployment: Deployment,
    name: str,
    good: str,
    bad: str,
    only: tuple[str, ...],
    tell: Callable[[Tried], None],
) -> Bisection:
    """Find the commit that broke the cases that pass at `good` and fail at `bad`.

    Raises ConfigError.
    """
    if (job := deployment.job(name)).kind != "replay":
        remedy = "Use: dejarun compare" if job.has_trials else "Name a replay suite."
        raise ConfigError(f'"{name}" is no replay suite, so its result may vary. {remedy}')
    if job.unset:
        raise ConfigError("\n".join(job.unset))
    repository = Repository(deployment.root)
    first, last = repository.commit(good), repository.commit(bad)
    if first == last or git(repository.top, "rev-list", "--count", f"{last}..{first}") != "0":
        raise ConfigError(f'--good: "{good}" does not come before {bad}. Name an earlier commit.')
    with repository.worktree(last) as tree, Runner(deployment, workers=tree, keep=False) as runner:
        runner.check(job.name, Selection(only))
        with tree(concurrency=1, env=job.spec.env, sandbox=job.spec.confinement()) as workers:
            if problem := tree.foreign_code(workers, job.spec.agent):
                raise ConfigError(problem)
        search = _Search(job.name, tree, runner, only, tell)
        search.choose_cases((good, first), (bad, last))
        return search.run(first, last)


@dataclass
class _Search:
    """One search through the commits of a worktree."""

    job: str
    tree: Worktree
    runner: Runner
    cases: tuple[str, ...]
    tell: Callable[[Tried], None]
    results: dict[str, JobResult] = field(default_factory=dict)  # by commit
    tried: dict[str, Tried] = field(default_factory=dict)

    def choose_cases(self, good: tuple[str, str], bad: tuple[str, str]) -> None:
        """Choose the cases to follow. `good` and `bad` each hold what was typed, and its commit."""
        self.cases = _names(now := self._replay(bad[1]), _FAILING)
        if not self.cases:
            remedy = _why(now) or "If one fails in your checkout, the cause is not committed yet."
            raise ConfigError(f"No case of {self.job} fails at {bad[0]}. {remedy}")
        self.cases = _names(then := self._replay(good[1]), ("pass",))
        if not self.cases:
            raise ConfigError(
                f"--good: no case that fails at {bad[0]} passes at {good[0]}: {_why(then)}\n"
                "Name a commit at which today's traces replay, such as the one that added them."
            )
        self._judge(bad[1])
        self._judge(good[1])

    def run(self, good: str, bad: str) -> Bisection:
        goods = [good]
        while True:
            ranked = self._git("rev-list", "--bisect-all", bad, "--not", *goods).splitlines()
            suspects = [commit for line in ranked if (commit := line.split()[0]) != bad]
            if not (commit := next((c for c in suspects if c not in self.tried), "")):
                break
            self._replay(commit)
            if (standing := self._judge(commit)) == "bad":
                bad = commit
            elif standing == "good":
                goods.append(commit)
        return Bisection(
            self.job,
            None if suspects else bad,
            [bad, *suspects],
            self._git("show", "--no-patch", "--format=%an, %as: %s", bad),
            [case for case in self._followed(bad) if case.status in _FAILING],
            [*self.tried.values()],
            [each for each in self.results[bad].findings if each.code == "sandbox_unavailable"],
        )

    def _replay(self, commit: str) -> JobResult:
        self.tree.check_out(commit)
        self.results[commit] = self.runner.run(self.job, Selection(self.cases))
        return self.results[commit]

    def _followed(self, commit: str) -> list[CaseResult]:
        return [case for case in self.results[commit].cases if case.name in self.cases]

    def _judge(self, commit: str) -> Standing:
        statuses = {case.status for case in self._followed(commit)}
        subject = self._git("show", "--no-patch", "--format=%s", commit)
        tried = Tried(commit, subject, "good" if statuses == {"pass"} else "bad")
        if statuses != {"pass"} and statuses.isdisjoint(_FAILING):
            tried.standing, tried.reason = "skipped", _why(self.results[commit])
        self.tried[commit] = tried
        self.tell(tried)
        return tried.standing

    def _git(self, *arguments: str) -> str:
        return git(self.tree.repository.top, *arguments)


def _names(result: JobResult, statuses: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(case.name for case in result.cases if case.status in statuses)


def _why(result: JobResult) -> str | None:
    """The first reason that a case did not pass."""
    findings = [f for case in result.cases if case.status != "pass" for f in case.findings]
    fallback = result.findings if result.status != "pass" else []
    return next((finding.message for finding in findings or fallback), None)
