"""What the state folder keeps of other traces: trials, drafts and borrowed answers.

Each follows the traces that it was made from. It is redacted with them, and goes when they do.
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path

from dejarun import lending
from dejarun.config import Deployment
from dejarun.errors import TraceError
from dejarun.regression.refresh import drafts
from dejarun.store import Store, open_store
from dejarun.trace import storage
from dejarun.trace.events import Header
from dejarun.trace.reader import header_in
from dejarun.trace.storage.folder import id_in_name

_BORROWED = re.compile(r',"borrowed":"([\w-]+)"(?=(?:,"\w+":"\w*")*\}$)', re.MULTILINE)


@contextmanager
def existing_store(deployment: Deployment) -> Iterator[Store | None]:
    """The deployment's history, unless there is none yet."""
    location = deployment.settings.database or deployment.settings.state / "dejarun.db"
    if isinstance(location, Path) and not location.exists():
        yield None
    else:
        with closing(open_store(location)) as store:
            yield store


def files(deployment: Deployment) -> list[str]:
    """The locations of all trials and drafts."""
    trials = [location for folder in _trial_folders(deployment) for location in folder.ids("")]
    return [*trials, *map(str, drafts(deployment))]


def expire(
    deployment: Deployment,
    store: Store | None,
    removed: Collection[str],
    in_suites: Collection[Path],
    now: datetime,
) -> int:
    """Remove what was made from traces that are gone, and count the trials among that.

    `removed` are the locations that were just pruned. Recorders prune too, and tell nobody.
    """
    settings = deployment.settings.traces
    kept = set(storage.open(settings.dir).ids("").values())
    for path in in_suites:
        with suppress(TraceError):
            kept.add(header_in(storage.text(str(path)), str(path)).id)
    pruned = {id_in_name(each) or Path(each).stem for each in removed}

    def has_expired(location: str, written: float = 0) -> bool:
        try:
            header, lenders = _sources(location, written)
        except TraceError:
            return False
        # A trial's clock is its original's. A younger original has only left its suite.
        is_old = header.origin in pruned or header.started < now - settings.retention
        return bool(header.origin and header.origin not in kept and is_old) or not lenders <= kept

    count = 0
    for folder in _trial_folders(deployment):
        trials = folder.ids("")
        if len(staying := [each for each in trials if not has_expired(each)]) < len(trials):
            count += len(folder.prune(timedelta(0), now, staying))
    for draft in map(str, drafts(deployment)):
        if has_expired(draft, os.path.getmtime(draft)):
            os.remove(draft)
    if store:
        lending.keep_only(store, kept)
    return count


@lru_cache(maxsize=2**16)
def _sources(location: str, written: float) -> tuple[Header, frozenset[str]]:
    """A trial's header, and the traces that it borrowed from. Each file is read once."""
    text = storage.text(location)
    return header_in(text, location), frozenset(_BORROWED.findall(text))


def _trial_folders(deployment: Deployment) -> list[storage.TraceFolder]:
    settings = deployment.settings
    local = storage.open(settings.state / "trials")
    shared = storage.open_trials(settings.traces.dir, settings.state)
    return [local, shared] if shared.is_remote else [local]
