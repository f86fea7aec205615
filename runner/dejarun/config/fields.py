"""Field types that the specs share."""

from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from dejarun.durations import parse_duration

Duration = Annotated[timedelta, BeforeValidator(parse_duration)]
Schedule = str
Reference = str  # "module:name"
Name = str
TracePattern = str  # as written; config.cases.trace_cases expands it
Environment = dict[str, str]
RelativePath = Path  # absolute once loaded
Location = str  # an absolute path once loaded, or an fsspec URL


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class AlertPolicy(Spec):
    after: int = Field(1, ge=1)
    resolve_after: int = Field(1, ge=1)
    remind: Duration | None = None
    runbook: str | None = None


class JobSpec(Spec):
    schedule: Schedule | None = None
    alert: AlertPolicy = AlertPolicy()
