"""A relation change to bytes and back, a few tuples at a time.

One revision is one event, and it may hold a million tuples. A JSON library would take seconds over that in
a single call, and holds the GIL meanwhile, so that not even a thread would spare the event loop.
"""

import json
import re
from collections.abc import Iterator

from pydantic_core import to_json

from counterfoil.orchestrator.errors import LogError
from counterfoil.orchestrator.log.codec import decode, encode
from counterfoil.orchestrator.log.records import RelationsChanged
from counterfoil.relations.changes import Change

TUPLES_PER_PIECE = 100
LARGE_BYTES = 16_384

# No text can pass for this, since the quotes in a JSON string have a backslash before them.
_LIST_OPENING = re.compile(r'"(delete|write)":\[')
_STAND_IN = ("", "", "")


def pieces_of(body: bytes) -> Iterator[RelationsChanged]:
    """Changes that come to the same as this one, if they are applied in order."""
    if len(body) < LARGE_BYTES:
        yield _decoded(body)
        return
    rest, position = "", 0
    try:
        text = body.decode()
        while opening := _LIST_OPENING.search(text, position):
            rest += text[position : opening.end()]
            position = opening.end()
            while text[position] != "]":
                rows, position = _read_rows(text, position)
                yield RelationsChanged(change=Change.model_validate({opening[1]: rows}))
    except (ValueError, IndexError, RecursionError) as error:
        raise LogError(f"it is not a valid event ({type(error).__name__})") from error
    yield _decoded((rest + text[position:]).encode())


def _decoded(body: bytes) -> RelationsChanged:
    if not isinstance(event := decode(body), RelationsChanged):
        raise LogError("it is not a relation change")
    return event


def _read_rows(text: str, position: int) -> tuple[list[object], int]:
    """The next items of a JSON list, and the position after them."""
    decoder, start = json.JSONDecoder(), position
    rows: list[object] = []
    while text[position] != "]" and len(rows) < TUPLES_PER_PIECE and position - start < LARGE_BYTES:
        row, position = decoder.raw_decode(text, position)
        rows.append(row)
        position += text[position] == ","
    return rows, position


class Assembly:
    """An event that is put together from pieces. Those after the first may hold only tuples."""

    def __init__(self, first: RelationsChanged) -> None:
        self._first = first
        self._rows: dict[str, list[bytes]] = {"delete": [], "write": []}
        self.size = 0
        self.add(first.change)

    def add(self, piece: Change) -> None:
        for name, rows in ("delete", piece.delete), ("write", piece.write):
            if rows:
                parts = self._rows[name]
                parts.append((b"," if parts else b"") + to_json(rows)[1:-1])
                self.size += len(parts[-1])

    def body(self) -> bytes:
        """The same bytes that `encode` would give for the whole."""
        lists = {name: parts for name, parts in self._rows.items() if parts}
        outline = self._first.change.model_copy(update=dict.fromkeys(lists, (_STAND_IN,)))
        rest = encode(self._first.model_copy(update={"change": outline}))
        whole = []
        for parts in lists.values():
            before, _, rest = rest.partition(to_json(_STAND_IN))
            whole += [before, *parts]
        return b"".join([*whole, rest])
