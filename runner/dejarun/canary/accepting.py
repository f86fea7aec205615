"""Accepts exactly the change that a canary's run showed.

A run keeps each change that it saw as edits to the baseline, under an id. Accepting applies those
edits, and asks no third party again.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from difflib import unified_diff
from typing import Any

import msgspec
from msgspec.structs import replace

from dejarun.canary.baseline import (
    FORMAT,
    Baseline,
    Expected,
    as_text,
    digest,
    learn_baseline,
    read_observed,
    refuse_errors,
    usable_baseline,
    write_baseline,
)
from dejarun.canary.cases import ProbeCase, cases_of
from dejarun.canary.findings import CaseAborted, path_of
from dejarun.canary.impact import Edit
from dejarun.canary.redaction import CaseRedactor
from dejarun.canary.response import Sample
from dejarun.canary.shape import SHAPE_CODES, Shape, learn, learn_xml, read_shape
from dejarun.canary.validate import path_problems
from dejarun.common.paths import parse_path, select
from dejarun.common.results import Finding, Status
from dejarun.config import Deployment, Job
from dejarun.config.document import shown
from dejarun.config.specs.canary import CanaryJob
from dejarun.errors import ConfigError
from dejarun.store import Store

_NOTE = "changes.1"  # the number is the note's format
_KEPT = 12  # the most changes that are kept for one case
_FIELDS_OF = {
    "robots_changed": ("robots", "robots_lines"),
    "usage_signal": ("signals",),
    "origin_changed": ("origin",),
}
_ERRORS = (
    *("reported_failure", "error_page", "access_denied", "bot_challenge", "payment_required"),
    *("not_found", "rate_limited"),
)
_LISTED = re.compile(r'\$\.instructions|\$\.\w+(?:\.[^.\[]+|\["(?:[^"\\]|\\.)*"\])')
_NEW_ANSWER = ("media_type_changed", "body_unparseable", "status_changed")


class _Patch(msgspec.Struct, array_like=True):
    """A new value for one place in a baseline's JSON."""

    keys: list[str]
    before: str  # a digest of the old value
    after: list[Any]  # [the new value], or [] to delete it
    adds: list[str] = []  # types to add to a shape's line, so that two changes can both add


class Change(msgspec.Struct):
    """Findings that are accepted together: a case's breaking ones, or its notices of one kind."""

    id: str
    findings: list[Finding]
    patches: list[_Patch]

    @classmethod
    def of(cls, findings: list[Finding], old: object, new: object) -> "Change":
        patches = list(_patches([msgspec.to_builtins(old)], [msgspec.to_builtins(new)], []))
        return cls(digest(msgspec.to_builtins(patches))[:8], findings, patches)


@dataclass
class Outcome:
    """What one run of a case found. Its findings are not yet redacted."""

    status: Status
    findings: list[Finding]
    changes: list[Change] = field(default_factory=list)
    edits: list[Edit | None] = field(default_factory=list)  # one for each breaking finding


class Acceptance(msgspec.Struct):
    """The edit that accepting makes to one baseline file."""

    job: str
    case: str
    file: str  # the path as shown to the user
    shown: list[Finding]
    before: str  # empty if there was no file
    after: str

    @property
    def diff(self) -> str:
        lines = unified_diff(self.before.splitlines(), self.after.splitlines(), n=0, lineterm="")
        edited = (line for line in list(lines)[2:] if line[0] != "@")
        return "\n".join(f"{line[0]} {line[1:].strip()}" for line in edited)


def changes_in(
    case: ProbeCase, old: Baseline, sample: Sample, findings: list[Finding], redactor: CaseRedactor
) -> list[Change]:
    """Group a run's findings into changes that can be accepted. An error cannot be."""
    groups: dict[str, list[Finding]] = {}
    for finding in findings:
        if _can_be_accepted(case, finding):
            kind: str = "breaking" if finding.severity == "breaking" else finding.code
            groups.setdefault(kind, []).append(finding)
    if not groups or sample.answer is None:
        return []
    try:
        seen = learn_baseline(case, [sample], redactor)
    except CaseAborted:
        return []
    if _is_an_error(case, old, sample, findings):
        groups = {kind: groups[kind] for kind in groups if kind in _FIELDS_OF}
    changes = {}
    for kind, group in groups.items():
        new = deepcopy(old)
        for finding in group:
            _take(finding, new, seen, sample, redactor)
        changes[kind] = Change.of(group, old, new)
    if case.spec.mcp and "breaking" in groups:  # a tool's entry is replaced whole
        broken = set(map(_entry, groups["breaking"]))
        apart = (kind for kind in groups if broken.isdisjoint(map(_entry, groups[kind])))
        changes = {kind: changes[kind] for kind in ("breaking", *apart)}
    return [change for change in changes.values() if change.patches]


def _can_be_accepted(case: ProbeCase, finding: Finding) -> bool:
    others = ("value_changed", "text_changed", "redirected", "requests_changed")
    is_listed = bool(case.spec.mcp and finding.path)
    return is_listed or finding.code in (*SHAPE_CODES, *_FIELDS_OF, *_NEW_ANSWER, *others)


def _is_an_error(case: ProbeCase, old: Baseline, sample: Sample, findings: list[Finding]) -> bool:
    try:
        refuse_errors(case, sample, force=old.answer.looks_like_error)
    except CaseAborted:
        return True
    return any(finding.code in _ERRORS for finding in findings) or any(
        (response.status or 0) >= 500 or response.flaw for response in sample.responses[-1:]
    )


def _entry(finding: Finding) -> tuple[Any, ...]:
    """Return the path of the instructions, tool or prompt that an MCP finding is about."""
    found = _LISTED.match(finding.path or "")
    return parse_path(found[0]) if found else ()


def _take(
    finding: Finding, baseline: Baseline, seen: Baseline, sample: Sample, redactor: CaseRedactor
) -> None:
    """Change the baseline so that it expects what the finding reports."""
    code, source = finding.code, finding.source
    if code in _FIELDS_OF:
        for name in _FIELDS_OF[code]:
            setattr(baseline, name, getattr(seen, name))
    elif code == "requests_changed" and source:
        baseline.http.pop(source, None)
        baseline.http |= {source: seen.http[source]} if source in seen.http else {}
    elif "mcp" in baseline.request:
        *groups, name = _entry(finding)
        ours, theirs = (
            each.answer.sample[groups[0]] if groups else each.answer.sample
            for each in (baseline, seen)
        )
        if name in theirs:
            ours[name] = theirs[name]
        else:
            ours.pop(name, None)
    elif source is None or source in seen.http:
        old, now = (each.http[source] if source else each.answer for each in (baseline, seen))
        if code in SHAPE_CODES:
            values = sample.values_from(source, old.body)
            if old.body == "xml":
                found = learn_xml(values).at(path_of(finding))
            else:
                found = shape_at(finding, values, redactor)
            old.shape = reshaped(old.shape, finding, found)
        else:
            _take_answer(finding, old, now)
            baseline.reads_xml |= seen.reads_xml
        if code == "text_changed":
            baseline.ignored_text = seen.ignored_text


def _take_answer(finding: Finding, old: Expected, now: Expected) -> None:
    if finding.code == "redirected":
        old.redirects_to = now.redirects_to
    elif finding.code in _NEW_ANSWER and old.body == now.body:  # the body is yet to be compared
        old.status, old.media_types = now.status, now.media_types
    elif finding.code in _NEW_ANSWER or now.sample is not None:
        kept = replace(now, redirects_to=old.redirects_to)
        for name in kept.__struct_fields__:
            setattr(old, name, getattr(kept, name))
    else:
        # An empty list gives no evidence about its values, so keep their pins.
        kept_pins = {path: values for path, values in old.pinned.items() if "[*]" in path}
        old.pinned = kept_pins | now.pinned


def shape_at(finding: Finding, values: list[Any], redactor: CaseRedactor) -> Shape:
    """The shape that these answers have at a finding's path."""
    there = select(values, (..., *path_of(finding)))
    return learn([value for _, value in there], redactor.private_keys(values))


def reshaped(lines: dict[str, str], finding: Finding, found: Shape | None) -> dict[str, str]:
    """Update a stored shape to allow one finding. `found` is the shape now at its path."""
    root, path = read_shape(lines), path_of(finding)
    known, parent = root.at(path), root.at(path[:-1])
    if finding.code == "field_removed" and parent:
        parent.fields.pop(str(path[-1]), None)
    elif finding.code == "field_added" and parent and found:
        parent.fields[str(path[-1])] = found
    elif finding.code == "field_sometimes_absent" and known:
        known.optional = True
    elif finding.code == "now_null" and known:
        known.types.add("null")
    elif known and found:
        if known.types.isdisjoint(found.types & {"array", "object"}):
            known.fields, known.each = found.fields, found.each
        known.types = found.types | (known.types & {"null"})
    return root.written()


def _patches(old: list[Any], new: list[Any], keys: list[str]) -> Iterator[_Patch]:
    """The patches from one JSON value to another.

    Each side is a list of its value, or empty if it has none.
    """
    if old and new and isinstance(old[0], dict) and isinstance(new[0], dict):
        for key in old[0] | new[0]:
            yield from _patches(_under(old[0], key), _under(new[0], key), [*keys, key])
    elif digest(old) != digest(new):
        is_line = old and new and keys[-2:-1] == ["shape"] and "sample" not in keys[:2]
        was, now = (set(side[0].split(" | ")) if is_line else set() for side in (old, new))
        yield _Patch(keys, digest(old), new, sorted(now - was) if was < now else [])


def _under(holder: dict[str, Any], key: str) -> list[Any]:
    return [holder[key]] if key in holder else []


def _recall(store: Store, job: str) -> dict[str, list[Change]]:
    with suppress(msgspec.ValidationError):
        return msgspec.convert(json.loads(store.note(job, _NOTE, "{}")), dict[str, list[Change]])
    return {}


def keep_changes(store: Store, job: Job[CanaryJob], outcomes: dict[str, Outcome]) -> None:
    """Store the changes that a run found.

    Earlier changes stay, for the alerts that named them, until their case is clear again.
    """
    before = _recall(store, job.name)
    names = {case.name for case in cases_of(job)} if before else ()
    kept = {name: changes for name, changes in before.items() if name in names}
    for name, outcome in outcomes.items():
        ids = {change.id for change in outcome.changes}
        earlier = [change for change in kept.pop(name, []) if change.id not in ids]
        if outcome.changes or (earlier and outcome.status != "pass"):
            kept[name] = [*earlier, *outcome.changes][-_KEPT:]
    if kept != before:
        # As text, since an answer may hold what a database's JSON may not, such as a surrogate.
        store.set_note(job.name, _NOTE, json.dumps(msgspec.to_builtins(kept)) if kept else None)


def plan(
    deployment: Deployment, store: Store, job: str, case: str, changes: Sequence[str]
) -> Acceptance:
    """Work out the edit that accepting these changes would make. Raises ConfigError."""
    probed, who = _case(deployment, job, case), f"{job}/{case}"
    again = f"Run it again, and accept what it shows then: dejarun run {job}"
    known = {change.id: change for change in _recall(store, job).get(case, [])}
    if not changes:
        raise ConfigError(f"{who} showed no change that can be accepted. An error is never one.")
    if missing := [each for each in changes if each not in known]:
        raise ConfigError(f'{who} has no change "{missing[0]}". It may have passed since. {again}')
    redactor = CaseRedactor(probed, deployment)
    try:
        old = read_observed(probed) if probed.spec.observe else usable_baseline(probed, redactor)
    except CaseAborted as stop:
        raise ConfigError(stop.finding.describe()) from None
    content = json.loads(as_text(old))
    chosen = [known[each] for each in dict.fromkeys(changes)]
    for patch in (patch for change in chosen for patch in change.patches):
        if not _patched(content, patch):
            raise ConfigError(f"{shown(probed.file)} has changed since that run. {again}")
    new = msgspec.convert(content, type(old))
    for each in new.parts():  # put any new line in its sorted place
        each.shape = read_shape(each.shape).written() if each.shape else {}
    if new == old:
        raise ConfigError(f"That change of {who} is already accepted.")
    if isinstance(new, Baseline):
        if problems := list(path_problems(probed, new)):
            lead = f"{who} names a field that this change takes away. Edit the case first."
            raise ConfigError("\n".join([lead, *problems]))
        assert isinstance(old, Baseline)
        # A listing is patched entry by entry, so the rest of it stays under its own format.
        is_new_sample = new.answer.sample != old.answer.sample and not probed.spec.mcp
        if probed.holds_no_sample or is_new_sample:
            new.format, new.request = FORMAT, redactor.request()
    findings = [finding for change in chosen for finding in change.findings]
    return Acceptance(job, case, shown(probed.file), findings, _text_of(probed), as_text(new))


def _patched(content: Any, patch: _Patch) -> bool:
    """Apply a patch in place, and return whether it fitted.

    It fits if its place holds either what the run found there or the new value.
    """
    *parents, key = patch.keys
    for step in parents:
        if not isinstance(content := content.get(step), dict):
            return False
    if patch.adds and key in content:
        content[key] = " | ".join([content[key], *patch.adds])
        return True
    if digest(_under(content, key)) not in (patch.before, digest(patch.after)):
        return False
    if patch.after:
        content[key] = patch.after[0]
    else:
        content.pop(key, None)
    return True


def apply(deployment: Deployment, acceptance: Acceptance) -> bool:
    """Write an accepted change to its file, or return False if the file already has it.

    Raises ConfigError if the file has changed in another way.
    """
    return _swap(deployment, acceptance, acceptance.before, acceptance.after)


def undo(deployment: Deployment, acceptance: Acceptance) -> bool:
    """Revert what `apply` wrote, or return False if the file is already reverted."""
    return _swap(deployment, acceptance, acceptance.after, acceptance.before)


def _swap(deployment: Deployment, acceptance: Acceptance, old: str, new: str) -> bool:
    case = _case(deployment, acceptance.job, acceptance.case)
    lines = _text_of(case).splitlines()  # git may have changed the line ends
    if lines == new.splitlines():
        return False
    if lines != old.splitlines():
        raise ConfigError(
            f"{shown(case.file)} has changed since. Undo any later accept first, or use git."
        )
    if new:
        write_baseline(case.file, new)
    else:
        case.file.unlink()
    return True


def _case(deployment: Deployment, name: str, case: str) -> ProbeCase:
    job = deployment.job(name)
    if job.is_suite:
        raise ConfigError(f'"{name}" is a suite. To record it again: dejarun refresh')
    return cases_of(job, (case,))[0]


def _text_of(case: ProbeCase) -> str:
    try:
        data = case.file.read_bytes()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ConfigError(f"{shown(case.file)} cannot be read ({error.strerror}).") from None
    return data.decode(json.detect_encoding(data), "replace")
