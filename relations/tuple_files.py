"""Reads tuples from YAML, JSON, JSON Lines and CSV, laid out as for OpenFGA's command line."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from counterfoil.relations.errors import InvalidFile, quoted
from counterfoil.relations.text import line_of, read_text, read_yaml
from counterfoil.relations.tuples import PlacedTuple

_REQUIRED = ("user_type", "user_id", "relation", "object_type", "object_id")
_COLUMNS = (*_REQUIRED[:2], "user_relation", *_REQUIRED[2:], "condition_name", "condition_context")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
# What a spreadsheet leaves of a long number. Its last digits are lost, so it would name someone else.
_ROUNDED = re.compile(r"[0-9](?:[.,][0-9]+)?E\+[0-9]+")


def read_tuples(path: Path) -> list[PlacedTuple]:
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return listed_tuples(read_yaml(path), path)
    if suffix in (".json", ".jsonl"):
        return list(_from_json(path))
    if suffix in (".csv", ".tsv"):
        return list(_from_csv(path))
    raise InvalidFile(
        f"{path}: a model's name ends in .fga or .mod; that of tuples in .yaml, .json, .jsonl or .csv"
    )


def listed_tuples(items: Any, path: Path, line: int = 1) -> list[PlacedTuple]:
    """The tuples in a YAML list."""
    if not isinstance(items, list | None):
        raise InvalidFile(
            f"{path}, line {line}: expected a list of tuples, each with user, relation and object"
        )
    return [
        _from_mapping(item, f"{path}, line {line_of(items, index)}") for index, item in enumerate(items or ())
    ]


def _placed(place: str, *fields: Any) -> PlacedTuple:
    item = PlacedTuple(*fields)
    item.place = place
    return item


def _from_mapping(item: Any, place: str) -> PlacedTuple:
    _require_keys(item, ("user", "relation", "object"), "condition", f"{place}: a tuple")
    name = context = None
    if (condition := item.get("condition")) is not None:
        _require_keys(condition, ("name",), "context", f"{place}: a condition")
        name, context = condition["name"], condition.get("context")
    return _placed(place, item["user"], item["relation"], item["object"], name, context)


def _require_keys(item: Any, required: tuple[str, ...], optional: str, what: str) -> None:
    shape = f"{what} has the keys {', '.join(required)} and perhaps {optional}"
    if not isinstance(item, dict):
        raise InvalidFile(f"{shape}, but this is {quoted(item) if isinstance(item, str) else 'no mapping'}")
    # An unknown key is refused since it may be a misspelt condition, without which the tuple gives more.
    if unknown := [key for key in item if key != optional and key not in required]:
        raise InvalidFile(f"{shape}, but not {quoted(unknown[0])}")
    if missing := [key for key in required if not isinstance(item.get(key), str) or not item[key]]:
        raise InvalidFile(f"{shape}, but {missing[0]} is missing or is not text")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{quoted(key)} is given twice")
        mapping[key] = value
    return mapping


_JSON = json.JSONDecoder(object_pairs_hook=_unique)


def _from_json(path: Path) -> Iterator[PlacedTuple]:
    """Item by item, to learn their lines. That reads JSON Lines too, which only lacks the brackets."""
    text = read_text(path).rstrip()
    bracketed = text.lstrip().startswith("[")
    position, counted, line = text.index("[") + 1 if bracketed else 0, 0, 1
    while True:
        position = _BETWEEN_ITEMS.match(text, position).end()  # type: ignore[union-attr]
        if position == len(text) - bracketed and text[position:] == "]" * bracketed:
            return
        line, counted = line + text.count("\n", counted, position), position
        try:
            item, position = _JSON.raw_decode(text, position)
        except json.JSONDecodeError as error:
            cause = "the file ends too early" if error.pos == len(text) else error.msg
            raise InvalidFile(f"{path}, line {error.lineno}: this is not valid JSON: {cause}") from None
        except (ValueError, RecursionError) as error:
            raise InvalidFile(f"{path}, line {line}: {error}") from None
        if isinstance(item, dict) and "type_definitions" in item:
            raise InvalidFile(
                f"{path}: this is a model as JSON; give it in the modelling language, as a .fga file"
            )
        yield _from_mapping(item, f"{path}, line {line}")


def _from_csv(path: Path) -> Iterator[PlacedTuple]:
    text = read_text(path)
    # Spreadsheets in many languages write semicolons. No column's name holds any of the three.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    line = 1
    try:
        for row in reader:
            place, cells = f"{path}, line {line}", [cell.strip() for cell in row]
            if any(cells) and header:
                yield _from_row(header, cells, place)
            elif any(cells):
                header = _header(cells, place)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InvalidFile(f"{path}, line {line}: this is not valid CSV: {error}; check its quotes") from None


def _header(cells: list[str], place: str) -> list[str]:
    header = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells]
    faults = [
        f"{quoted(cell)} is not one"
        for cell, name in zip(cells, header, strict=True)
        if name not in ("", *_COLUMNS)
    ]
    faults += [f"{name} is missing" for name in _REQUIRED if name not in header]
    faults += [f"{name} is given twice" for name in _COLUMNS if header.count(name) > 1]
    if faults:
        raise InvalidFile(
            f"{place}: the first row must name the columns ({','.join(_COLUMNS)}), and {faults[0]}"
        )
    return header


def _from_row(header: list[str], cells: list[str], place: str) -> PlacedTuple:
    row = dict.fromkeys(_COLUMNS, "")
    for index, cell in enumerate(cells):
        if index < len(header) and header[index]:
            row[header[index]] = cell
        elif cell:
            raise InvalidFile(
                f"{place}: {quoted(cell)} is under no column; quote a value that holds the separator"
            )
    for name in _REQUIRED:
        if not row[name]:
            raise InvalidFile(f"{place}: {name} is empty")
        if _ROUNDED.fullmatch(row[name]):
            raise InvalidFile(
                f"{place}: a spreadsheet has rounded {name} to {row[name]}; format that column as text"
            )
    try:
        context = _JSON.decode(row["condition_context"] or "null")
    except (ValueError, RecursionError) as error:
        raise InvalidFile(f"{place}: condition_context is not valid JSON: {error}") from None
    subject = f"{row['user_type']}:{row['user_id']}" + (row["user_relation"] and f"#{row['user_relation']}")
    object = f"{row['object_type']}:{row['object_id']}"
    return _placed(place, subject, row["relation"], object, row["condition_name"] or None, context)
