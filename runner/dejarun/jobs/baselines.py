"""Brings this host's baselines up to what was accepted, or undone, on any host."""

from contextlib import suppress

import msgspec

from dejarun.config import Deployment
from dejarun.errors import ConfigError
from dejarun.store import Store


def catch_up(deployment: Deployment, store: Store, job: str) -> None:
    """Make the edits to a job's baselines that this host has not made yet.

    Each is noted in the state folder, so a baseline that is later reverted in git stays reverted.
    """
    folder = deployment.settings.state / "accepted"
    edits = sorted(
        (one.undone or one.at, one.id + "-undone" * bool(one.undone), one.edit)
        for one in store.acceptances(job)
        if one.kind == "canary"
    )
    for _, name, edit in edits:
        if not (folder / name).exists():
            from dejarun.canary import accepting

            make = accepting.undo if name.endswith("-undone") else accepting.apply
            with suppress(OSError):  # the run then fails on the old baseline, which is safe
                with suppress(ConfigError):  # the file has been edited in another way
                    make(deployment, msgspec.convert(edit, accepting.Acceptance))
                folder.mkdir(mode=0o700, exist_ok=True)
                (folder / name).touch()
