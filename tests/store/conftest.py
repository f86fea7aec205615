from tests.support.database import database, store

__all__ = ["database", "store"]
