"""History: runs, trials, notes, incidents and the outbox, in SQLite or PostgreSQL."""

from dejarun.errors import StoreError
from dejarun.store.database import private_folder
from dejarun.store.history import Store, open_store
from dejarun.store.records import Alert, Incident, Message, Silence, StoredRun

__all__ = [
    "Alert",
    "Incident",
    "Message",
    "Silence",
    "Store",
    "StoreError",
    "StoredRun",
    "open_store",
    "private_folder",
]
