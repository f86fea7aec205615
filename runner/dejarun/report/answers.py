"""Did our code, the model or the world change? "No" needs evidence from every job that was due."""

from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import Literal

from msgspec.structs import replace

from dejarun.common.codes import Code
from dejarun.common.document import some
from dejarun.common.results import IMPACTS, KINDS, OUR_CAUSES, SUSPECTED, Kind
from dejarun.common.text import one_line, plural, shorten
from dejarun.report.model import Answer, DriftReport, Notice, Problem
from dejarun.report.wording import SUBJECTS, place, sentence

_LEAD_WIDTH = 240
_NEAR = timedelta(days=30)
_DEADLINES = {
    "sunset": "sunset",
    "deprecated": "deprecation",
    "certificate_expiring": "certificate expiry",
}

_Verdict = tuple[Literal["yes", "no", "unknown"], str, str, str | None]


def _noticed(found: DriftReport, *codes: Code) -> list[Notice]:
    return [notice for notice in found.notices if notice.finding.code in codes]


def answer(kind: Kind, report: DriftReport, too_young: Collection[str]) -> Answer:
    """Answer one kind's question. `too_young` are the evals whose history cannot show drift yet."""
    found = replace(
        report,
        jobs=[job for job in report.jobs if job.kind == kind],
        problems=[problem for problem in report.problems if problem.kind == kind],
        gaps=[gap for gap in report.gaps if gap.kind == kind],
        notices=[notice for notice in report.notices if notice.kind == kind],
    )
    young = [job.name for job in found.jobs if job.name in too_young]
    verdict = _broken(kind, found) or _moved(found) or _unknown(kind, found, young)
    given = Answer(KINDS[kind].question, *(verdict or _steady(kind, found)))
    given.job, given.run = _source(given, found)
    resting = {case for problem in report.resting for case in problem.old_evidence}
    if given.question == "code" and resting:
        given.evidence += f" {plural(len(resting), 'case rests', 'cases rest')} on old evidence."
    if direct := _some(job.name for job in found.jobs if job.points and job.points[-1].direct):
        given.evidence += f" No agent ran in {direct}, so that tests the model and not your code."
    return given


def _source(given: Answer, found: DriftReport) -> tuple[str | None, int | None]:
    """Return the job, and its run if any, that is the main evidence for an answer."""
    sources: list[tuple[str, int | None]] = []
    if given.changed == "yes":
        sources += [(one.job, one.run) for one in found.problems if _is_news(one)]
    if given.changed != "no":
        sources += [
            (one.job, one.run) for one in _noticed(found, "served_model_changed", *SUSPECTED)
        ]
        sources += [(gap.job, None) for gap in found.gaps]
    sources += [
        (job.name, job.last_run) for job in sorted(found.jobs, key=lambda job: not job.runs)
    ]
    return sources[0] if sources else (None, None)


def _is_news(problem: Problem) -> bool:
    return problem.is_open or problem.failures > 0 or problem.state == "accepted"


def _broken(kind: Kind, found: DriftReport) -> _Verdict | None:
    problems = [problem for problem in found.problems if _is_news(problem)]
    if not problems:
        return None
    still = [problem for problem in problems if problem.is_open]
    removed = [problem for problem in problems if problem.state == "removed"]
    accepted = [problem for problem in problems if problem.state == "accepted"]
    first = (still or accepted or removed or problems)[0]
    verdicts = {"new": "Changed", "ongoing": "Still changed", "removed": "Changed"}
    verdict = (verdicts | {"accepted": "Accepted"}).get(first.state, "Changed, then recovered")
    jobs = _some(problem.job for problem in still or problems)
    finding = next(iter(first.findings), None)
    if first.accepted:
        made = [problem.accepted for problem in accepted if problem.accepted]
        where = _some([place(one.job, one.case) for one in made])
        who = _some(one.by or "someone" for one in made)
        text = f"The change in {where} was accepted by {who}."
        text += " It still breaks the agent." * any(one.impact == "breaks" for one in made)
        if others := len(problems) - len(accepted):
            text += f" {plural(others, 'other case')} failed too."
    elif KINDS[kind].has_trials:
        text = f"Confirmed drift in {jobs}."
        if finding and finding.cause in OUR_CAUSES:
            text += f" Our {OUR_CAUSES[finding.cause]} changed at about the same time."
    elif still and all(problem.passes for problem in still):
        passing = plural(len(still), "case passes", "cases pass")
        text = f"{passing} again in {jobs}, but not yet often enough."
    elif still and all(problem.case is None for problem in still):
        text = f"No case could be tried in {jobs}."
    elif still:
        failing = sum(not problem.passes for problem in still)
        text = f"{plural(failing, 'case fails', 'cases fail')} in {jobs}."
        if first.impact and first.impact != "unknown":
            text = f"{IMPACTS[first.impact]}. {text}"
        if accepted:
            text += f" {plural(len(accepted), 'change was', 'changes were')} accepted."
        if went := len(problems) - len(still) - len(accepted):
            text += f" {went:,} more failed for a time."
    else:
        text = f"{plural(len(problems), 'case')} failed {'for a time ' * (not removed)}in {jobs}."
    lead = _lead(first.case, finding.message) if finding else None
    return "yes", verdict, text + _caveat(found), lead


def _moved(found: DriftReport) -> _Verdict | None:
    if served := _noticed(found, "served_model_changed"):
        suspect = any(notice.current for notice in _noticed(found, *SUSPECTED))
        drop = "A drop is suspected." if suspect else "No drop in the pass rate is confirmed."
        text = f"Another model answers {_some([notice.job for notice in served])}. {drop}"
        return "yes", "Changed", text + _caveat(found), _lead(None, served[0].finding.message)
    if suspect_now := [notice for notice in _noticed(found, *SUSPECTED) if notice.current]:
        jobs = _some(notice.job for notice in suspect_now)
        what = "drop" if suspect_now[0].finding.code == "drift_suspect" else "change"
        text = f"A {what} in {jobs} awaits the next run to confirm it."
        return "unknown", "Suspected", text, _lead(None, suspect_now[0].finding.message)
    return None


def _unknown(kind: Kind, found: DriftReport, too_young: list[str]) -> _Verdict | None:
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
    elif unfit := [one.job for one in _noticed(found, "cannot_notice_dead_model") if one.current]:
        text = f"{_some(unfit)} could not notice a model that does nothing. {_trials(found)}"
    elif too_young:
        text = f"The history of {_some(too_young)} is too short to judge. {_trials(found)}"
    else:
        return None
    reason = next((finding for gap in blind[:1] for finding in gap.findings), None)
    return "unknown", "Unknown", text, _lead(None, reason.message) if reason else None


def _steady(kind: Kind, found: DriftReport) -> _Verdict:
    cases = plural(sum(job.checked for job in found.jobs), "case")
    runs = plural(sum(job.runs for job in found.jobs), "run")
    text = _trials(found) if KINDS[kind].has_trials else f"{cases} passed in {runs}."
    if fixed := sum(problem.state == "resolved" for problem in found.problems):
        text += f" {plural(fixed, 'earlier problem is', 'earlier problems are')} resolved."
    if idle := [gap.job for gap in found.gaps if gap.reason == "idle"]:
        text += f" Not run: {_some(idle)}."
    news = [n for n in found.notices if n.new and n.finding.code not in SUSPECTED]
    lead = _lead(news[0].case, news[0].finding.message) if news else None
    verdict = "No drift" if KINDS[kind].has_trials else "Nothing broke" if news else "No change"
    return "no", verdict, text, lead


def _trials(found: DriftReport) -> str:
    points = [job.points[-1] for job in found.jobs if job.checked and job.points]
    counts = [point.trials for point in points]
    passed, failed = sum(c.passed for c in counts), sum(c.failed for c in counts)
    last = "in the last run" if len(points) == 1 else "in each eval's last run"
    text = f"{passed:,} of {plural(passed + failed, 'trial')} passed {last}"
    if not passed + failed and (watched := sum(point.watched for point in points)):
        text = f"The model's first action was watched in {plural(watched, 'case')}"
    if unjudged := sum(c.inconclusive + c.error for c in counts):
        text += f", and {unjudged:,} more had no verdict"
    if idle := sum(point.idle_passes for point in points):
        text += f". {plural(idle, 'case')} would pass by doing nothing"
    failing = sum(len(job.failing) for job in found.jobs)
    return f"{text}. {plural(failing, 'case fails', 'cases fail')}." if failing else f"{text}."


def _caveat(found: DriftReport) -> str:
    blind = [gap.job for gap in found.gaps if gap.blinds]
    return f" No full verdict from {_some(blind)}." if blind else ""


def _lead(case: str | None, message: str) -> str:
    return shorten(f"{shorten(case, 60)}: {message}" if case else message, _LEAD_WIDTH)


def deadlines(report: DriftReport) -> list[str]:
    """The deadlines within 30 days. A deprecation whose date has passed is named only once."""
    seen = [(one.job, one.case, one.finding, one.new) for one in report.notices if one.current]
    seen += [(one.job, one.case, each, False) for one in report.alerts for each in one.findings]
    due: dict[str, dict[str, None]] = {}
    for job, case, finding, is_new in seen:
        left = finding.date - report.written if finding.date else None
        has_come = left is None or (finding.code == "deprecated" and left < timedelta())
        if finding.code in _DEADLINES and (is_new if left is None or has_come else left < _NEAR):
            due.setdefault(_DEADLINES[finding.code], {})[place(job, case)] = None
    return [f"a {what} is near for {plural(len(places), 'case')}" for what, places in due.items()]


def headline(report: DriftReport, alarms: list[str]) -> tuple[str, bool]:
    """The report's one-line headline, and whether the night was quiet."""

    def subjects(changed: str, *verdicts: str) -> list[str]:
        return [
            SUBJECTS[each.question]
            for each in report.answers
            if each.changed == changed and (not verdicts or each.verdict in verdicts)
        ]

    phrases = {
        "{} changed": subjects("yes", "Changed"),
        "{} changed for a time": subjects("yes", "Changed, then recovered"),
        "a change in {} was accepted": subjects("yes", "Accepted"),
        "a change in {} is still open": subjects("yes", "Still changed"),
        "{} may have changed": subjects("unknown", "Suspected"),
    }
    news = [phrase.format(_listed(names)) for phrase, names in phrases.items() if names]
    news += _hidden_gaps(report) + _other_news(report) + alarms
    steady, unknown = subjects("no"), subjects("unknown", "Unknown")
    quiet = bool(steady) and not news and not any(gap.blinds for gap in report.gaps)
    if steady and not subjects("yes"):
        noticed = any(each.verdict == "Nothing broke" for each in report.answers)
        calm = f"{'nothing broke' if noticed else 'no change'} in {_listed(steady, 'or')}"
        news.append(f"a quiet night: {calm}" if quiet else calm)
    if unknown:
        news.append(f"no verdict on {_listed(unknown, 'or')}")
    known = {(one.job, one.case) for one in report.known_failures}
    evals = [job for job in report.jobs if KINDS[job.kind].has_trials]
    failing = sum((job.name, case) not in known for job in evals for case in job.failing)
    if failing and SUBJECTS["model"] not in subjects("yes"):
        case = "other eval case" if known else "eval case"
        news.append(plural(failing, f"{case} fails", f"{case}s fail"))
    return " ".join(map(sentence, news)), quiet


def _hidden_gaps(report: DriftReport) -> list[str]:
    """Word the jobs with no verdict for the headline, where a problem would hide them."""
    taken = {each.question for each in report.answers if each.verdict != "Unknown"}
    gaps = [gap for gap in report.gaps if gap.blinds and KINDS[gap.kind].question in taken]
    if not gaps:
        return []
    jobs = _some(gap.job for gap in gaps)
    why = f"{gaps[0].job} {gaps[0].message}"
    why = next((finding.message for gap in gaps for finding in gap.findings), why)
    return [f"no full verdict from {jobs}: {one_line(why, 160).rstrip('.')}"]


def _other_news(report: DriftReport) -> list[str]:
    back = [place(n.job, n.case) for n in _noticed(report, "recurrence") if n.new]
    ended = sum(problem.state == "resolved" for problem in report.problems)
    removed = sum(problem.state == "removed" for problem in report.problems)
    late = len({gap.job for gap in report.gaps if gap.reason in ("overdue", "missed")})
    lapsed = sum(gap.reason == "recovered" for gap in report.gaps)
    # A trial leaves its recording by chance, but these cases stay unusable until they are fixed.
    unusable = sum(len(job.unusable) for job in report.jobs if KINDS[job.kind].has_trials)
    shown = {(problem.job, problem.case) for problem in report.problems if problem.is_open}
    others = [x for x in report.alerts if x.topic != "notice" and (x.job, x.case) not in shown]
    harmful = sum(bool(p.accepted and p.accepted.impact == "breaks") for p in report.problems)
    change, alert = "accepted change", "other alert" if shown else "alert"
    counts = [
        (harmful, f"{change} still breaks the agent", f"{change}s still break the agent"),
        (len(report.known_failures), "known failure still happens", "known failures still happen"),
        (len(back), "fixed failure is back", "fixed failures are back"),
        (ended, "problem was resolved", "problems were resolved"),
        (removed, "failing case was removed", "failing cases were removed"),
        (late, "job missed its schedule", "jobs missed their schedules"),
        (lapsed, "job had no verdict for a time", "jobs had no verdict for a time"),
        (len(others), f"{alert} is open", f"{alert}s are open"),
        (unusable, "eval case cannot run", "eval cases cannot run"),
    ]
    return [plural(*count) for count in counts if count[0]]


def _listed(words: list[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _some(names: Iterable[str]) -> str:
    """Up to three of the names, each once, as part of a sentence."""
    unique = list(dict.fromkeys(names))
    return some(unique) if unique[3:] else _listed(unique)
