"""The tables, as SQLModel classes in a registry apart from the host application's."""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, Text
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

# Compared byte by byte, as SQLite does, so that a prefix is a range of the index.
_NAME = Text().with_variant(Text(collation="C"), "postgresql")
_CLUSTERED = {"sqlite_with_rowid": False}


class Table(SQLModel, registry=registry()):
    pass


class StoreRow(Table, table=True):
    __tablename__ = "counterfoil_store"
    __table_args__ = (_CLUSTERED,)

    id: str = Field(primary_key=True, sa_type=Text)


class StreamRow(Table, table=True):
    __tablename__ = "counterfoil_streams"
    __table_args__ = (
        Index("counterfoil_streams_by_name", "name", unique=True),
        Index("counterfoil_streams_by_time", "created_at", "id"),
        Index("counterfoil_streams_by_kind", "kind", "created_at", "id"),
        Index("counterfoil_streams_by_state", "state", "created_at", "id"),
        {"sqlite_autoincrement": True},  # a new stream must not inherit the events of a deleted row
    )

    id: int = Field(sa_column=Column(BigInteger().with_variant(Integer, "sqlite"), primary_key=True))
    name: str = Field(sa_column=Column(_NAME, nullable=False))
    kind: str = Field(sa_column=Column(_NAME, nullable=False))
    seq: int = Field(sa_type=BigInteger)
    hash: bytes
    seal: bytes | None
    state: str | None = Field(sa_column=Column(_NAME))
    created_at: float = Field(sa_type=Double)
    updated_at: float = Field(sa_type=Double)


class EventRow(Table, table=True):
    # Not clustered: SQLite would give each body of over 1,000 bytes a page of its own.
    __tablename__ = "counterfoil_events"

    stream: int = Field(primary_key=True, sa_type=BigInteger)
    seq: int = Field(primary_key=True, sa_type=BigInteger)
    body: bytes
    hash: bytes


class EventLabelRow(Table, table=True):
    __tablename__ = "counterfoil_event_labels"
    __table_args__ = (
        Index("counterfoil_event_labels_by_digest", "digest", "at", "stream", "seq"),
        _CLUSTERED,
    )

    stream: int = Field(primary_key=True, sa_type=BigInteger)
    seq: int = Field(primary_key=True, sa_type=BigInteger)
    digest: bytes = Field(primary_key=True)
    at: float = Field(sa_type=Double)


class StreamLabelRow(Table, table=True):
    __tablename__ = "counterfoil_stream_labels"
    __table_args__ = (Index("counterfoil_stream_labels_by_digest", "digest", "at", "stream"), _CLUSTERED)

    stream: int = Field(primary_key=True, sa_type=BigInteger)
    digest: bytes = Field(primary_key=True)
    at: float = Field(sa_type=Double)  # the stream's creation, so that every index of streams sorts alike
