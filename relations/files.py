"""Loads models, tuples and OpenFGA's store files."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from counterfoil.relations.errors import InvalidFile
from counterfoil.relations.sources import MODEL_SUFFIXES, ModelSource, read_model
from counterfoil.relations.store_files import StoreFile
from counterfoil.relations.text import read_json_items, read_yaml
from counterfoil.relations.tuple_files import listed_tuples, read_tuples
from counterfoil.relations.tuples import RelationTuple

_KEYS_OF_A_JSON_MODEL = {
    "schema_version",
    "schemaVersion",
    "type_definitions",
    "authorization_model",
    "authorization_models",
}


class Loaded(NamedTuple):
    """Ready for `graph.plan(model=, write=)`. A tuple that is refused there is named by file and line."""

    model: ModelSource | None
    tuples: list[RelationTuple]


def load_files(
    paths: Iterable[Path], *, encode_ids: bool = False, allow_external_files: bool = False
) -> Loaded:
    """Read any mix of a model, store files and files of tuples."""
    models: dict[ModelSource, Path] = {}
    tuples: list[RelationTuple] = []
    for path in paths:
        loaded = _load(path, encode_ids, allow_external_files)
        tuples += loaded.tuples
        if loaded.model:
            models.setdefault(loaded.model, path)
    if len(models) > 1:
        first, second, *_ = models.values()
        raise InvalidFile(
            f"{first} and {second} hold different models: load one, or list modules in an fga.mod"
        )
    return Loaded(next(iter(models), None), tuples)


def _load(path: Path, encode_ids: bool, allow_external_files: bool) -> Loaded:
    suffix = path.suffix.lower()
    if suffix in MODEL_SUFFIXES or (suffix == ".json" and _holds_a_model(path)):
        return Loaded(read_model(path), [])
    if suffix not in (".yaml", ".yml"):
        return Loaded(None, [*read_tuples(path, encode_ids)])
    data = read_yaml(path)
    if not isinstance(data, dict):
        return Loaded(None, [*listed_tuples(data, path, encode_ids)])
    store = StoreFile(path, data, encode_ids=encode_ids, allow_external_files=allow_external_files)
    return Loaded(store.model(), [*store.tuples()])


def _holds_a_model(path: Path) -> bool:
    _, first = next(read_json_items(path), (1, None))
    return isinstance(first, dict) and not _KEYS_OF_A_JSON_MODEL.isdisjoint(first)
