"""Did our code, the model or the world change? "No" needs evidence from every job that was due."""

from dataclasses import dataclass
from typing import Literal

from dejarun.codes import Code
from dejarun.kinds import KINDS
from dejarun.report.model import Answer, Gap, JobView, Notice, Problem
from dejarun.report.wording import SUBJECTS, VERSIONS, listed, place, sentence, some
from dejarun.results import Kind
from dejarun.text import plural, shorten

_OURS = {"release": "release", **{name: VERSIONS[name] for name in ("prompt", "tool_schema")}}
_LEAD_WIDTH = 240

_Verdict = tuple[Literal["yes", "no", "unknown"], str, str, str | None]


@dataclass
class Evidence:
    """What the jobs of one kind, or of every kind, found in the period."""

    jobs: list[JobView]
    problems: list[Problem]
    gaps: list[Gap]
    notices: list[Notice]
    too_young: list[str]  # evals whose history is too short to show drift

    def of(self, kind: Kind) -> "Evidence":
        jobs = [job for job in self.jobs if job.kind == kind]
        return Evidence(
            jobs,
            [problem for problem in self.problems if problem.kind == kind],
            [gap for gap in self.gaps if gap.kind == kind],
            [notice for notice in self.notices if notice.kind == kind],
            [job.name for job in jobs if job.name in self.too_young],
        )

    def noticed(self, code: Code) -> list[Notice]:
        return [notice for notice in self.notices if notice.finding.code == code]


def answer(kind: Kind, evidence: Evidence) -> Answer:
    found = evidence.of(kind)
    verdict = _broken(kind, found) or _moved(found) or _unknown(kind, found) or _steady(kind, found)
    given = Answer(KINDS[kind].question, *verdict)
    resting = {case for p in evidence.problems if p.is_open for case in p.old_evidence}
    if given.question == "code" and resting:
        given.evidence += f" {plural(len(resting), 'case rests', 'cases rest')} on old evidence."
    return given


def _broken(kind: Kind, found: Evidence) -> _Verdict | None:
    problems = [problem for problem in found.problems if problem.is_open or problem.failures]
    if not problems:
        return None
    still = [problem for problem in problems if problem.is_open]
    removed = [problem for problem in problems if problem.state == "removed"]
    first = (still or removed or problems)[0]
    verdicts = {"new": "Changed", "ongoing": "Still changed", "removed": "Changed"}
    verdict = verdicts.get(first.state, "Changed, then recovered")
    jobs = some(list(dict.fromkeys(problem.job for problem in still or problems)))
    finding = next(iter(first.findings), None)
    if KINDS[kind].has_trials:
        text = f"Confirmed drift in {jobs}."
        if finding and finding.cause in _OURS:
            text += f" Our {_OURS[finding.cause]} changed at about the same time."
    elif still:
        text = f"{plural(len(still), 'case fails', 'cases fail')} in {jobs}."
        if went := len(problems) - len(still):
            text += f" {went:,} more failed for a time."
    else:
        text = f"{plural(len(problems), 'case')} failed {'for a time ' * (not removed)}in {jobs}."
    lead = _lead(first.case, finding.message) if finding else None
    return "yes", verdict, text + _caveat(found), lead


def _moved(found: Evidence) -> _Verdict | None:
    if served := found.noticed("served_model_changed"):
        suspect = any(notice.current for notice in found.noticed("drift_suspect"))
        drop = "A drop is suspected." if suspect else "No drop in the pass rate is confirmed."
        text = f"Another model answers {some([notice.job for notice in served])}. {drop}"
        return "yes", "Changed", text + _caveat(found), _lead(None, served[0].finding.message)
    if suspect_now := [notice for notice in found.noticed("drift_suspect") if notice.current]:
        jobs = some(list(dict.fromkeys(notice.job for notice in suspect_now)))
        text = f"A drop in {jobs} awaits the next run to confirm it."
        return "unknown", "Suspected", text, _lead(None, suspect_now[0].finding.message)
    return None


def _unknown(kind: Kind, found: Evidence) -> _Verdict | None:
    blind = [gap for gap in found.gaps if gap.blinds]
    if not found.jobs:
        text = f"No {KINDS[kind].noun} is set up."
    elif blind or not any(job.checked for job in found.jobs):
        gaps = blind or found.gaps
        text = f"{gaps[0].job} {gaps[0].message}." if gaps else "No case reached a verdict."
        if others := len({gap.job for gap in gaps[1:]} - {gap.job for gap in gaps[:1]}):
            text += f" {plural(others, 'other job has', 'other jobs have')} no verdict either."
        if passed := sum(job.checked - len(job.failing) for job in found.jobs):
            text += f" {plural(passed, 'case')} did pass."
    elif found.too_young:
        text = f"The history of {some(found.too_young)} is too short to judge. {_trials(found)}"
    else:
        return None
    reason = next((finding for gap in blind[:1] for finding in gap.findings), None)
    return "unknown", "Unknown", text, _lead(None, reason.message) if reason else None


def _steady(kind: Kind, found: Evidence) -> _Verdict:
    cases = plural(sum(job.checked for job in found.jobs), "case")
    runs = plural(sum(job.runs for job in found.jobs), "run")
    text = _trials(found) if KINDS[kind].has_trials else f"{cases} passed in {runs}."
    if fixed := sum(problem.state == "resolved" for problem in found.problems):
        text += f" {plural(fixed, 'earlier problem is', 'earlier problems are')} resolved."
    if idle := [gap.job for gap in found.gaps if gap.reason == "idle"]:
        text += f" Not run: {some(idle)}."
    news = [n for n in found.notices if n.new and n.finding.code != "drift_suspect"]
    lead = _lead(news[0].case, news[0].finding.message) if news else None
    verdict = "No drift" if KINDS[kind].has_trials else "Nothing broke" if news else "No change"
    return "no", verdict, text, lead


def _trials(found: Evidence) -> str:
    counts = [job.points[-1].trials for job in found.jobs if job.checked and job.points]
    passed, failed = sum(c.passed for c in counts), sum(c.failed for c in counts)
    text = f"{passed:,} of {plural(passed + failed, 'trial')} passed"
    if unjudged := sum(c.inconclusive + c.error for c in counts):
        text += f", and {unjudged:,} more had no verdict"
    failing = sum(len(job.failing) for job in found.jobs)
    return f"{text}. {plural(failing, 'case fails', 'cases fail')}." if failing else f"{text}."


def _caveat(found: Evidence) -> str:
    blind = list(dict.fromkeys(gap.job for gap in found.gaps if gap.blinds))
    return f" No full verdict from {some(blind)}." if blind else ""


def _lead(case: str | None, message: str) -> str:
    return shorten(f"{shorten(case, 60)}: {message}" if case else message, _LEAD_WIDTH)


def headline(answers: list[Answer], evidence: Evidence, alarms: list[str]) -> tuple[str, bool]:
    """One line, and whether the night was quiet."""

    def subjects(changed: str, *verdicts: str) -> list[str]:
        return [
            SUBJECTS[each.question]
            for each in answers
            if each.changed == changed and (not verdicts or each.verdict in verdicts)
        ]

    phrases = {
        "{} changed": subjects("yes", "Changed"),
        "{} changed for a time": subjects("yes", "Changed, then recovered"),
        "a change in {} is still open": subjects("yes", "Still changed"),
        "{} may have changed": subjects("unknown", "Suspected"),
    }
    news = [phrase.format(listed(names)) for phrase, names in phrases.items() if names]
    news += _other_news(evidence) + alarms
    steady, unknown = subjects("no"), subjects("unknown", "Unknown")
    quiet = bool(steady) and not news and not any(gap.blinds for gap in evidence.gaps)
    if steady and not subjects("yes"):
        noticed = any(each.verdict == "Nothing broke" for each in answers)
        calm = f"{'nothing broke' if noticed else 'no change'} in {listed(steady, 'or')}"
        news.append(f"a quiet night: {calm}" if quiet else calm)
    if unknown:
        news.append(f"no verdict on {listed(unknown, 'or')}")
    failing = sum(len(job.failing) for job in evidence.jobs if KINDS[job.kind].has_trials)
    if failing and SUBJECTS["model"] not in subjects("yes"):
        news.append(plural(failing, "eval case fails", "eval cases fail"))
    return " ".join(map(sentence, news)), quiet


def _other_news(evidence: Evidence) -> list[str]:
    back = [place(n.job, n.case) for n in evidence.noticed("recurrence") if n.new]
    ended = sum(problem.state == "resolved" for problem in evidence.problems)
    removed = sum(problem.state == "removed" for problem in evidence.problems)
    late = len({gap.job for gap in evidence.gaps if gap.reason in ("overdue", "missed")})
    lapsed = sum(gap.reason == "recovered" for gap in evidence.gaps)
    # A trial leaves its recording by chance, but these cases stay out until someone fixes them.
    unusable = sum(len(job.unusable) for job in evidence.jobs if KINDS[job.kind].has_trials)
    counts = [
        (len(back), "fixed failure is back", "fixed failures are back"),
        (ended, "problem was resolved", "problems were resolved"),
        (removed, "failing case was removed", "failing cases were removed"),
        (late, "job missed its schedule", "jobs missed their schedules"),
        (lapsed, "job had no verdict for a time", "jobs had no verdict for a time"),
        (unusable, "eval case cannot run", "eval cases cannot run"),
    ]
    return [plural(*count) for count in counts if count[0]]
