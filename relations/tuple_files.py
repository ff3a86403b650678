"""Reads tuples from YAML, JSON, JSON Lines and CSV, laid out as for OpenFGA's command line."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from counterfoil.relations.errors import InvalidFile, quoted
from counterfoil.relations.text import line_of, read_json_items, read_yaml
from counterfoil.relations.tuple_tables import table_tuples
from counterfoil.relations.tuples import PlacedTuple, encode_object, encode_subject, placed

# By default `fga tuple read` stops after 20 pages of 50 tuples, and doesn't say that there are more.
_MOST_PRINTED_BY_DEFAULT = 1000

logger = logging.getLogger("counterfoil")


def read_tuples(path: Path, encode_ids: bool) -> list[PlacedTuple]:
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return listed_tuples(read_yaml(path), path, encode_ids)
    if suffix in (".json", ".jsonl"):
        return [_from_mapping(item, place, encode_ids) for place, item in _json_tuples(path)]
    if suffix in (".csv", ".tsv"):
        return list(table_tuples(path, encode_ids))
    raise InvalidFile(
        f"{path}: a model's name ends in .fga, .openfga, .mod or .json; "
        "that of tuples in .yaml, .json, .jsonl or .csv"
    )


def listed_tuples(items: Any, path: Path, encode_ids: bool, line: int = 1) -> list[PlacedTuple]:
    """The tuples in a YAML list."""
    if not isinstance(items, list | None):
        raise InvalidFile(
            f"{path}, line {line}: expected a list of tuples, each with user, relation and object"
        )
    return [
        _from_mapping(item, f"{path}, line {line_of(items, index)}", encode_ids)
        for index, item in enumerate(items or ())
    ]


def _json_tuples(path: Path) -> Iterator[tuple[str, Any]]:
    """Each tuple with its place, from a list of tuples or from pages as OpenFGA's Read gives them."""
    may_have_more = False
    for line, item in read_json_items(path):
        if not (isinstance(item, dict) and "tuples" in item):
            yield f"{path}, line {line}", item
            continue
        if unknown := item.keys() - {"tuples", "continuation_token"}:
            raise InvalidFile(
                f"{path}, line {line}: {quoted(min(unknown))} can't stand beside `tuples` in JSON; "
                "a store file's name ends in .yaml"
            )
        if not isinstance(page := item["tuples"], list | None):
            raise InvalidFile(f"{path}, line {line}: `tuples` must be a list")
        for number, listed in enumerate(page or (), start=1):
            yield f"{path}, line {line}, tuple {number}", listed
        may_have_more = bool(item.get("continuation_token")) or len(page or ()) == _MOST_PRINTED_BY_DEFAULT
    if may_have_more:
        logger.warning("%s: the store may have more tuples: `fga tuple read --max-pages 0` prints all", path)


def _from_mapping(item: Any, place: str, encode_ids: bool) -> PlacedTuple:
    if isinstance(item, dict) and "key" in item and item.keys() <= {"key", "timestamp"}:
        item = item["key"]  # as OpenFGA's Read gives it
    _require_keys(item, ("user", "relation", "object"), "condition", f"{place}: a tuple")
    name = context = None
    if (condition := item.get("condition")) is not None:
        _require_keys(condition, ("name",), "context", f"{place}: a condition")
        name, context = condition["name"], condition.get("context")
    subject, object = item["user"], item["object"]
    if encode_ids:
        subject, object = encode_subject(subject), encode_object(object)
    return placed(place, subject, item["relation"], object, name, context)


def _require_keys(item: Any, required: tuple[str, ...], optional: str, what: str) -> None:
    shape = f"{what} has the keys {', '.join(required)} and perhaps {optional}"
    if not isinstance(item, dict):
        raise InvalidFile(f"{shape}, but this is {quoted(item) if isinstance(item, str) else 'no mapping'}")
    # An unknown key is refused since it may be a misspelt condition, without which the tuple gives more.
    if unknown := [key for key in item if key != optional and key not in required]:
        raise InvalidFile(f"{shape}, but not {quoted(unknown[0])}")
    if missing := [key for key in required if not isinstance(item.get(key), str) or not item[key]]:
        raise InvalidFile(f"{shape}, but {missing[0]} is missing or is not text")
