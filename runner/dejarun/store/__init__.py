"""History: runs, trials, notes, alerts and acceptances, in SQLite or PostgreSQL."""

from dejarun.errors import StoreError
from dejarun.store.database import private_folder
from dejarun.store.history import Store, open_store
from dejarun.store.records import Acceptance, Alert, Incident, Message, Silence, StoredRun

__all__ = [
    "Acceptance",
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
