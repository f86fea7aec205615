"""Field types that the specs share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import re2
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from dejarun.common.codes import CODES
from dejarun.common.spec import Duration, OneOrMore, Spec
from dejarun.config.names import did_you_mean, on_disk
from dejarun.config.schedules import validate_schedule
from dejarun.errors import ConfigError
from dejarun.trace.storage.folder import as_path, checked_url, is_url


def checked_by(check: Callable[[str], object]) -> AfterValidator:
    """A validator that keeps text as it is, unless the check raises ValueError."""

    def validate(text: str) -> str:
        check(text)
        return text

    return AfterValidator(validate)


def compile_pattern(pattern: str) -> Any:
    """Compile a pattern with RE2, so that no text can make it slow. Raises ValueError."""
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        # The rest of RE2's message quotes the pattern, which may come from a variable.
        reason = error.args[0].decode(errors="replace").partition(": ")[0]
        raise ValueError(
            f'"{pattern}" is not an RE2 pattern: {reason}. '
            "RE2 has no look-around or back-references."
        ) from None


def _schedule(text: str) -> str:
    # A job with an unset variable is still scheduled, so that its error is reported.
    return "every 1h" if "${" in text else validate_schedule(text)


def _check_reference(text: str) -> None:
    module, _, name = text.partition(":")
    is_name = all(map(str.isidentifier, f"{module}.{name}".split(".")))
    if "${" not in text and (module.endswith(".py") or not is_name):
        raise ValueError(
            f'"{text}" does not name Python code. Write module:name, as in shop.agent:answer.'
        )


def _path_text(text: str) -> str:
    if not text.strip() or "\0" in text:
        raise ValueError("This is not a path. Give one, relative to this file.")
    return text


def _absolute(path: Path, info: ValidationInfo) -> Path:
    folder = (info.context or {}).get("folder", "")
    return Path(os.path.abspath(on_disk(Path(folder), os.path.expanduser(path))))


def _path(value: object) -> object:
    return _path_text(value) if isinstance(value, str) else value


def _location(text: str, info: ValidationInfo) -> str:
    if not is_url(text):
        return str(_absolute(Path(_path_text(as_path(text))), info))
    try:
        return checked_url(text)
    except ConfigError as error:
        raise ValueError(str(error)) from None


def _environment(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f'"{name}" cannot be set as a variable. Write NAME: value.')
    return variables


Schedule = Annotated[str, AfterValidator(_schedule)]
Reference = Annotated[str, checked_by(_check_reference)]
Name = Annotated[str, Field(min_length=1)]
Environment = Annotated[dict[str, str], AfterValidator(_environment)]
# Kept as written, since it names its cases. `trace_cases` expands it.
TracePattern = Annotated[str, AfterValidator(_path_text)]
# Paths are absolute once loaded. A location may also be an fsspec URL.
RelativePath = Annotated[Path, BeforeValidator(_path), AfterValidator(_absolute)]
Location = Annotated[str, AfterValidator(_location)]


def _check_code(code: str) -> None:
    if code not in CODES:
        raise ValueError(f'"{code}" is not the code of a finding. {did_you_mean(code, CODES)}')


class AlertPolicy(Spec):
    """When a job's results become an alert."""

    after: int = Field(default=1, ge=1, description="Results in a row that open an alert.")
    resolve_after: int = Field(default=1, ge=1, description="Passes in a row that resolve it.")
    remind: Duration | None = None
    runbook: str | None = None
    notices: OneOrMore[Annotated[str, checked_by(_check_code)]] = Field(
        default=["sunset", "deprecated", "certificate_expiring"],
        description="The codes of the notices that are sent as alerts.",
    )


class JobSpec(Spec):
    """The keys that every kind of job takes."""

    schedule: Schedule | None = Field(
        default=None, description='Five-field cron, "@daily" and its kin, or "every 5m".'
    )
    alert: AlertPolicy = AlertPolicy()
