"""The hits of the secret scan, as `traces scan` and `promote` show them."""

import os
from pathlib import Path

from dejarun.cli.render import console
from dejarun.config import Deployment
from dejarun.errors import TraceError
from dejarun.operations.lookup import TraceLookup
from dejarun.redaction.environment import environment_secrets
from dejarun.text import plural
from dejarun.trace.scan import Flag, scan

LIMIT = "A name or address that stands under no field is not looked for."
REMEDY = (
    "To hide such a value, give its field or pattern to redact in config.yaml and in "
    "dejarun.configure(), and run: dejarun traces redact TRACE. That alone hides personal data. "
    "If it is harmless, add it or its field to redact.allow."
)


def in_text(text: str, deployment: Deployment) -> list[Flag]:
    secrets = [*deployment.secrets, *environment_secrets()]
    return scan(text, deployment.settings.redact.model_dump(), secrets)


def show(place: str, flags: list[Flag]) -> None:
    for flag in flags:
        again = f", and on {plural(flag.count - 1, 'more line')}" if flag.count > 1 else ""
        console.say(f"{place}:{flag.line}: ", (flag.kind, "red"), f": {flag.hint}{again}")


def to_scan(
    traces: TraceLookup, given: list[str], *, every_copy: bool = False
) -> tuple[list[str], list[str]]:
    """The locations, and why others cannot be read."""
    if not given:
        listed = [summary.location for summary in traces.folder.list()]
        listed += map(str, traces.suite_files())
        return list(dict.fromkeys(listed)), list(traces.folder.unreadable)
    locations: list[str] = []
    problems: list[str] = []
    for each in given:
        if os.path.isdir(each):
            locations += sorted(str(path) for path in Path(each).rglob("*.jsonl") if path.is_file())
            continue
        try:
            locations += traces.copies(each)[: None if every_copy else 1]
        except TraceError as error:
            problems.append(str(error))
    return list(dict.fromkeys(locations)), problems
