import pytest

from tests.support.database import database, store

__all__ = ["database", "store"]


@pytest.fixture
def quick_migrations():
    """Here Alembic builds every database."""
