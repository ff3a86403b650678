"""Run by Alembic for `schema.migration`."""

from alembic import context

from counterfoil.store.schema import VERSION_TABLE

context.configure(
    dialect_name=context.config.attributes["dialect"],
    version_table=VERSION_TABLE,
    literal_binds=True,
    transactional_ddl=False,
)
context.run_migrations()
