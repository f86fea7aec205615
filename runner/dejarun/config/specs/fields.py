"""Field types that the specs share."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationInfo,
)

from dejarun.common.codes import CODES
from dejarun.common.spec import Duration, Label, OneOrMore, Spec
from dejarun.config.names import on_disk
from dejarun.config.schedules import validate_schedule
from dejarun.config.yaml.complaints import did_you_mean
from dejarun.errors import ConfigError
from dejarun.trace.storage.folder import as_path, checked_url, is_url

__all__ = ["Duration", "Label", "OneOrMore", "Spec"]  # with all that is defined here


def _reference(text: str) -> str:
    module, _, name = text.partition(":")
    if module.endswith(".py") or not all(map(str.isidentifier, f"{module}.{name}".split("."))):
        raise ValueError(
            f'"{text}" does not name Python code. Write module:name, as in shop.agent:answer.'
        )
    return text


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


Schedule = Annotated[str, AfterValidator(validate_schedule)]
Reference = Annotated[str, AfterValidator(_reference)]
Name = Annotated[str, Field(min_length=1)]
Environment = Annotated[dict[str, str], AfterValidator(_environment)]
# Kept as written, since it names its cases. config.cases expands it.
TracePattern = Annotated[str, AfterValidator(_path_text)]
# These two are absolute once loaded. A location may also be an fsspec URL.
RelativePath = Annotated[Path, BeforeValidator(_path), AfterValidator(_absolute)]
Location = Annotated[str, AfterValidator(_location)]


class Conflict(ValueError):
    """Entries of a spec that are sound alone, and at odds with its key `other` or its absence."""

    def __init__(self, message: str, *entries: tuple[str | int, ...], other: str) -> None:
        super().__init__(message)
        self.entries, self.other = entries, other


def _code(code: str) -> str:
    if code not in CODES:
        raise ValueError(f'"{code}" is not the code of a finding. {did_you_mean(code, CODES)}')
    return code


class AlertPolicy(Spec):
    """When a job's results become an alert."""

    after: int = Field(default=1, ge=1, description="Results in a row that open an alert.")
    resolve_after: int = Field(default=1, ge=1, description="Passes in a row that resolve it.")
    remind: Duration | None = None
    runbook: str | None = None
    notices: OneOrMore[Annotated[str, AfterValidator(_code)]] = Field(
        default=["sunset", "deprecated", "certificate_expiring"],
        description="The codes of the notices that are sent as alerts.",
    )


class JobSpec(Spec):
    """The keys that every kind of job takes."""

    schedule: Schedule | None = Field(
        default=None, description='Five-field cron, "@daily" and its kin, or "every 5m".'
    )
    alert: AlertPolicy = AlertPolicy()
