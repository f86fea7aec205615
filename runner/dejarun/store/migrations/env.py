"""Alembic runs this file, inside the transaction that `upgrade` was given."""

from alembic import context

from dejarun.store.tables import VERSION_TABLE

if hasattr(context, "config"):  # absent when the module is merely imported
    context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE)
    context.run_migrations()
