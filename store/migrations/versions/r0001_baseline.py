"""Streams, events and their labels."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    name = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
    op.create_table("counterfoil_store", sa.Column("id", sa.Text, primary_key=True), sqlite_with_rowid=False)
    op.create_table(
        "counterfoil_streams",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("name", name, nullable=False),
        sa.Column("kind", name, nullable=False),
        sa.Column("seq", sa.BigInteger, nullable=False),
        sa.Column("hash", sa.LargeBinary, nullable=False),
        sa.Column("seal", sa.LargeBinary),
        sa.Column("state", name),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("updated_at", sa.Double, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("counterfoil_streams_by_name", "counterfoil_streams", ["name"], unique=True)
    op.create_index("counterfoil_streams_by_time", "counterfoil_streams", ["created_at", "id"])
    op.create_index("counterfoil_streams_by_kind", "counterfoil_streams", ["kind", "created_at", "id"])
    op.create_index("counterfoil_streams_by_state", "counterfoil_streams", ["state", "created_at", "id"])
    op.create_table(
        "counterfoil_events",
        sa.Column("stream", sa.BigInteger, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("hash", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "counterfoil_event_labels",
        sa.Column("stream", sa.BigInteger, primary_key=True),
        sa.Column("seq", sa.BigInteger, primary_key=True),
        sa.Column("digest", sa.LargeBinary, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "counterfoil_event_labels_by_digest", "counterfoil_event_labels", ["digest", "at", "stream", "seq"]
    )
    op.create_table(
        "counterfoil_stream_labels",
        sa.Column("stream", sa.BigInteger, primary_key=True),
        sa.Column("digest", sa.LargeBinary, primary_key=True),
        sa.Column("at", sa.Double, nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_index(
        "counterfoil_stream_labels_by_digest", "counterfoil_stream_labels", ["digest", "at", "stream"]
    )
