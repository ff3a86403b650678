"""Reads OpenFGA's store files, and the models and tuples that they name."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, StrictBool, ValidationError, model_validator

from counterfoil.relations.errors import InvalidFile, RelationError, quoted
from counterfoil.relations.sources import ModelSource, Stored, model_from_text, module_names, read_model
from counterfoil.relations.text import line_of
from counterfoil.relations.tuple_files import listed_tuples, read_tuples
from counterfoil.relations.tuples import CAUSE_WITHHELD, PlacedTuple

# Where it expects a boolean, OpenFGA's YAML reader takes these words too.
_BOOLEAN_WORDS = {"yes": True, "y": True, "on": True, "no": False, "n": False, "off": False}

logger = logging.getLogger("counterfoil")


def _word_as_boolean(value: object) -> object:
    return _BOOLEAN_WORDS.get(value.lower(), value) if isinstance(value, str) else value


class _Check(Stored):
    user: str | None = None
    users: list[str] = Field(default=[])
    object: str | None = None
    objects: list[str] = Field(default=[])
    context: dict[str, Any] | None = None
    assertions: dict[str, Annotated[StrictBool | None, BeforeValidator(_word_as_boolean)]] | None = None

    @model_validator(mode="after")
    def _names_both_ends(self) -> Self:
        if bool(self.user) == bool(self.users) or bool(self.object) == bool(self.objects):
            raise ValueError("a check has either user or users, and either object or objects")
        return self


class _ListObjects(Stored):
    user: str
    type: str
    context: dict[str, Any] | None = None
    assertions: dict[str, list[str] | None] | None = None


class _Filter(Stored):
    type: str
    relation: str | None = None


class _Users(Stored):
    users: list[str] | None


class _ListUsers(Stored):
    object: str
    user_filter: Annotated[list[_Filter], Field(min_length=1, max_length=1)]
    context: dict[str, Any] | None = None
    assertions: dict[str, _Users | None] | None = None


class _HasTuples(Stored):
    name: str | int | float | None = None
    description: str | None = None
    tuples: Any = None  # left as it was read, which keeps its lines
    tuple_file: str | None = None
    tuple_files: list[str] | None = None


class Test(_HasTuples):
    check: list[_Check] | None = None
    list_objects: list[_ListObjects] | None = None
    list_users: list[_ListUsers] | None = None


class _Store(_HasTuples):
    model: str | None = None
    model_file: str | None = None
    tests: list[Test] | None = None


class StoreFile:
    """A store file whose form has been checked. `data` is what `read_yaml` gave for `path`."""

    def __init__(self, path: Path, data: Any, *, encode_ids: bool, allow_external_files: bool) -> None:
        self.path = path
        self._data = data
        self._encode_ids = encode_ids
        self._allow_external_files = allow_external_files
        self._store = self._validated()
        self.tests = self._store.tests or []
        self._warn_of_blank_assertions()

    def line(self, *keys: str | int) -> int:
        return line_of(self._data, *keys)

    def model(self) -> ModelSource | None:
        text, name = self._store.model, self._store.model_file
        if text and name:
            raise InvalidFile(f"{self._place('model_file')}: give model or model_file, not both")
        if text:
            return model_from_text(text, str(self.path), lines_above=self.line("model"))
        if not name:
            return None
        place = self._place("model_file")
        path = self.path.parent / name
        external = self._is_external(path, place)
        if path.suffix.lower() == ".mod" and not external:  # A module may be a link that leads out.
            modules = [path.parent / module for module in module_names(path)]
            external = sum(self._is_external(module, place) for module in modules) > 0
        with _causes_withheld(external, path):
            return read_model(path)

    def tuples(self) -> list[PlacedTuple]:
        return self._tuples(self._store)

    def tuples_of_test(self, number: int) -> list[PlacedTuple]:
        return self._tuples(self.tests[number], "tests", number)

    def _tuples(self, part: _HasTuples, *keys: str | int) -> list[PlacedTuple]:
        tuples: list[PlacedTuple] = []
        if part.tuple_file:
            tuples += self._tuples_in_file(part.tuple_file, self._place(*keys, "tuple_file"))
        for index, name in enumerate(part.tuple_files or ()):
            if name:
                tuples += self._tuples_in_file(name, self._place(*keys, "tuple_files", index))
        return tuples + listed_tuples(part.tuples, self.path, self._encode_ids, self.line(*keys, "tuples"))

    def _tuples_in_file(self, name: str, place: str) -> list[PlacedTuple]:
        path = self.path.parent / name
        external = self._is_external(path, place)
        with _causes_withheld(external, path):
            tuples = read_tuples(path, self._encode_ids)
        for item in tuples:
            item.external = external
        return tuples

    def _is_external(self, path: Path, place: str) -> bool:
        """Refuses what OpenFGA's command line refuses: a store file may come from someone else."""
        try:
            external = not path.resolve().is_relative_to(self.path.parent.resolve())
            special = path.exists() and not path.is_file()
        except (OSError, RuntimeError, ValueError) as error:
            raise InvalidFile(f"{place}: {quoted(str(path))} can't be opened: {error}") from None
        if external and not self._allow_external_files:
            raise InvalidFile(
                f"{place}: {quoted(str(path))} leads out of this file's folder: "
                "move it there, or if you trust this file, give --allow-external-files"
            )
        if special:  # Reading a pipe or a device might never end.
            raise InvalidFile(f"{place}: {quoted(str(path))} is not a regular file")
        return external

    def _place(self, *keys: str | int) -> str:
        return f"{self.path}, line {self.line(*keys)}"

    def _validated(self) -> _Store:
        try:
            return _Store.model_validate(self._data)
        except ValidationError as error:
            fault = error.errors()[0]
            keys = [key for key in fault["loc"] if isinstance(key, str)]
            subject = quoted(keys[-1]) if keys else "the file"
            cause = {
                "extra_forbidden": "a store file has no such key here",
                "model_type": "expected keys with values",
            }.get(fault["type"], fault["msg"].removeprefix("Value error, "))
            raise InvalidFile(f"{self._place(*fault['loc'])}: {subject}: {cause}") from None

    def _warn_of_blank_assertions(self) -> None:
        """OpenFGA reads a blank as false, or as an empty list, though the writer may just have left it."""
        for number, test in enumerate(self.tests):
            for kind, meaning in (("check", "false"), ("list_objects", "none"), ("list_users", "none")):
                for index, entry in enumerate(getattr(test, kind) or ()):
                    keys = "tests", number, kind, index, "assertions"
                    if not entry.assertions:
                        logger.warning("%s: this %s asserts nothing", self._place(*keys), kind)
                    for relation, expected in (entry.assertions or {}).items():
                        if expected is None:
                            place = self._place(*keys, relation)
                            logger.warning("%s: %s is blank, read as %s", place, quoted(relation), meaning)


@contextmanager
def _causes_withheld(external: bool, path: Path) -> Iterator[None]:
    """A cause quotes the file, and a file outside the store file's folder may be a secret."""
    try:
        yield
    except RelationError as error:
        if not external or not path.exists():
            raise
        place = re.match(rf"{re.escape(str(path))}(?:, line \d+)?", str(error))
        raise InvalidFile(f"{place[0] if place else path}: {CAUSE_WITHHELD}") from None
