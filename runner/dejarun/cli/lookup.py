"""The deployment and the traces folder that a trace command works on."""

import os

import typer

from dejarun.cli.app import config_path, deployment
from dejarun.cli.render import console
from dejarun.config import Deployment, loading
from dejarun.operations.traces import TraceLookup


def trace_lookup(ctx: typer.Context, loaded: Deployment) -> TraceLookup:
    """The lookup for a command's traces.

    DEJARUN_TRACES counts, unless --config names a file that sets the folder.
    """
    named = config_path(ctx) and "dir" in loaded.settings.traces.model_fields_set
    return TraceLookup(loaded, None if named else os.environ.get("DEJARUN_TRACES"))


def despite_problems(ctx: typer.Context, *, sound_settings: bool = False) -> Deployment:
    """Load the deployment, and only warn of its problems.

    A typo must not stand between a person and a trace.

    What is faulty is left out. So no job may be run from this, and whatever rests on the
    redaction rules needs `sound_settings`.
    """
    if not (config_path(ctx) or os.path.lexists("config.yaml") or os.path.lexists("config.yml")):
        return deployment(ctx, required=False)
    loaded, problems = loading.survey(config_path(ctx), sound_settings=sound_settings)
    for problem in problems:
        console.warn(problem)
    return loaded
