"""Run ids. A run that sampling drops leaves nothing else, so its id says that it was not chosen."""

import os

_UNSAMPLED = "0000"


def new_id(*, sampled: bool = True) -> str:
    made = os.urandom(8).hex()
    if not sampled:
        return made[:12] + _UNSAMPLED
    return new_id() if made.endswith(_UNSAMPLED) else made


def why_missing(run_id: str) -> str | None:
    """Explain that sampling left a run without a trace, or return None if it did not."""
    if len(run_id) != 16 or not run_id.endswith(_UNSAMPLED):
        return None
    return (
        f"Run {run_id} has no trace: sampling keeps only a share of the runs that do not fail. "
        "Raise sample or DEJARUN_SAMPLE, or call dejarun.current_run().keep() in a run that may "
        "be marked later."
    )
