"""Alembic revisions. They are rendered as SQL, so they can't read the database."""
