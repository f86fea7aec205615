"""The first schema. No migration leads to it, since a new database is made from `tables`."""

revision = "0001"
down_revision = None
