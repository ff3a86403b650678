"""Reads tuples from CSV, laid out as for OpenFGA's command line and saved as spreadsheets save it."""

import csv
import io
import logging
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice
from pathlib import Path

from counterfoil.relations.errors import InvalidFile, quoted
from counterfoil.relations.ids import encode_id
from counterfoil.relations.text import InvalidJson, parse_json, read_text
from counterfoil.relations.tuples import PlacedTuple, placed

MAX_LINES_ABOVE_HEADER = 100

_REQUIRED = ("user_type", "user_id", "relation", "object_type", "object_id")
_COLUMNS = (*_REQUIRED[:2], "user_relation", *_REQUIRED[2:], "condition_name", "condition_context")
_BY_LETTERS = {column.replace("_", ""): column for column in _COLUMNS}
_SEPARATORS = ",;\t|"
_QUOTE_IT = "quote a value that holds the separator"
# What a spreadsheet leaves of a long number. Its last digits are lost, so it would name someone else.
_ROUNDED = re.compile(r"[0-9](?:[.,][0-9]+)?E\+[0-9]+")

logger = logging.getLogger("counterfoil")


def table_tuples(path: Path, encode_ids: bool) -> Iterator[PlacedTuple]:
    text = read_text(path)
    header_line, separator = _find_header(text, path)
    titles: list[str] = []
    header: list[str] = []
    for line, cells in _rows(text, separator, path):
        place = f"{path}, line {line}"
        if cells == titles:  # Files that were joined repeat their header.
            continue
        if header:
            if len(cells) > len(titles) and "" in header:  # An ignored column may hold the rest of an id.
                raise InvalidFile(f"{place}: it has more cells than the header; {_QUOTE_IT}")
            yield _tuple(_by_column(header, cells, place), place, encode_ids)
        elif line == header_line:
            titles, header = cells, _header(cells, place)
        elif len(_filled(cells)) >= len(_REQUIRED):
            # Sorting a sheet can move its header down. A title is skipped, but a tuple must not be.
            raise InvalidFile(
                f"{place}: this row may be a tuple, but the header is on line {header_line}: "
                "move the row below that, or remove it"
            )
    if not header:
        raise InvalidFile(f"{path}, line {header_line}: a quote that opens above the header is still open")


def _rows(text: str, separator: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each row that isn't blank, with the line that it starts on."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if _filled(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidFile(f"{path}, line {line}: this is not valid CSV: {error}; check its quotes") from None


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _letters(title: str) -> str:
    """`User ID`, `userId` and `user_id` are one title."""
    return re.sub(r"[\W_]+", "", title.lower())


def _find_header(text: str, path: Path) -> tuple[int, str]:
    """The first line that names the most of our columns, and the separator between them."""
    found, most = None, 1
    for number, line in enumerate(islice(io.StringIO(text), MAX_LINES_ABOVE_HEADER + 1), start=1):
        for separator in _SEPARATORS:
            count = len(_BY_LETTERS.keys() & map(_letters, line.split(separator)))
            if count > most:
                found, most = (number, separator), count
    if found:
        return found
    first_line = text.lstrip().partition("\n")[0]
    raise InvalidFile(
        f"{path}: it has no header, and starts with {quoted(first_line)}; "
        f"above the tuples, name the columns: {','.join(_COLUMNS)}"
    )


def _header(cells: list[str], place: str) -> list[str]:
    """Our name for each column, up to the last that has a title. It is blank for a column to ignore."""
    titles = [cell.strip() for cell in cells]
    while not titles[-1]:
        titles.pop()
    header = [_BY_LETTERS.get(_letters(title), "") for title in titles]
    others = [title for title, column in zip(titles, header, strict=True) if title and not column]
    for title in others:
        if meant := _misspelt_column(title, header):
            raise InvalidFile(
                f"{place}: the column {quoted(title)} looks like {meant}: correct its title, or remove it"
            )
    for column in _COLUMNS:
        if column in _REQUIRED and column not in header:
            raise InvalidFile(
                f"{place}: the column {column} is missing; a tuple needs {', '.join(_REQUIRED)}"
            )
        if header.count(column) > 1:
            raise InvalidFile(f"{place}: the column {column} is given twice")
    if others:
        logger.warning("%s: these columns are ignored: %s", place, ", ".join(map(quoted, others)))
    return header


def _misspelt_column(title: str, header: list[str]) -> str | None:
    """Ignoring a misspelt column could drop a condition, and so give more access than was meant."""
    letters = _letters(title)

    def likeness(column: str) -> float:
        return SequenceMatcher(None, letters, _letters(column)).ratio()

    absent = [column for column in _COLUMNS if column not in header]
    for candidates, least in ((absent, 0.7), (_COLUMNS, 0.85)):
        closest = max(candidates, key=likeness, default=None)
        if closest and likeness(closest) >= least:
            return closest
    if letters.startswith("cond") or "condition" in letters or "context" in letters:
        return next((column for column in absent if column.startswith("condition")), None)
    return None


def _by_column(header: list[str], cells: list[str], place: str) -> dict[str, str]:
    if len(filled := _filled(cells)) == 1:
        raise InvalidFile(f"{place}: this row is no tuple, but holds only {quoted(filled[0])}")
    if beyond := _filled(cells[len(header) :]):
        raise InvalidFile(f"{place}: {quoted(beyond[0])} is under no column; {_QUOTE_IT}")
    return dict.fromkeys(_COLUMNS, "") | dict(zip(header, cells, strict=False))


def _tuple(cells: dict[str, str], place: str, encode_ids: bool) -> PlacedTuple:
    row = {column: cell.strip() for column, cell in cells.items()}
    for column in _REQUIRED:
        if not row[column]:
            raise InvalidFile(f"{place}: {column} is empty")
        if _ROUNDED.fullmatch(row[column]):
            raise InvalidFile(
                f"{place}: a spreadsheet has rounded {column} to {row[column]}; format that column as text"
            )
    if encode_ids:
        row["object_id"] = _encoded(cells["object_id"], place)
        if row["user_id"] != "*":
            row["user_id"] = _encoded(cells["user_id"], place)
    try:
        context = parse_json(row["condition_context"]) if row["condition_context"] else None
    except InvalidJson as error:
        raise InvalidFile(
            f"{place}: condition_context is {quoted(row['condition_context'])}, and {error.cause}"
        ) from None
    subject = f"{row['user_type']}:{row['user_id']}"
    if row["user_relation"]:
        subject += f"#{row['user_relation']}"
    object = f"{row['object_type']}:{row['object_id']}"
    return placed(place, subject, row["relation"], object, row["condition_name"] or None, context)


def _encoded(id: str, place: str) -> str:
    if id != id.strip():  # It may be padding or a part of the id, and those are two different ids.
        raise InvalidFile(
            f"{place}: the id {quoted(id)} has white space at an end: remove it, "
            "or if it belongs to the id, write the file's ids encoded and load them as they are"
        )
    return encode_id(id)
