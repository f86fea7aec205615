"""History: runs, trials, notes, incidents and the outbox, in SQLite or PostgreSQL."""

from dejarun.errors import StoreError
from dejarun.store.files import private_folder
from dejarun.store.history import Store, open_store
from dejarun.store.ledger import Ledger
from dejarun.store.records import Alert, Incident, Message, Silence, StoredRun, Told

__all__ = [
    "Alert",
    "Incident",
    "Ledger",
    "Message",
    "Silence",
    "Store",
    "StoreError",
    "StoredRun",
    "Told",
    "open_store",
    "private_folder",
]
