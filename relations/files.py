"""Loads models, tuples and OpenFGA's store files, and runs the tests in the last."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, StrictBool, ValidationError, model_validator

from counterfoil.relations.changes import ModelSource, Stored, checked, read_model
from counterfoil.relations.decision import Decision
from counterfoil.relations.errors import InvalidFile, RelationError, quoted
from counterfoil.relations.graph import Graph
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.text import line_of, read_yaml
from counterfoil.relations.tuple_files import listed_tuples, read_tuples
from counterfoil.relations.tuples import RelationTuple


class Loaded(NamedTuple):
    """Ready for `graph.plan(model=, write=)`. A tuple that is refused there is named by file and line."""

    model: ModelSource | None
    tuples: list[RelationTuple]


@dataclass(frozen=True)
class Outcome:
    """One assertion of a store file."""

    test: str
    line: int
    question: str  # such as "check user:ann viewer doc:1"
    expected: bool | list[str]
    actual: bool | list[str] | None  # None if asking raised an error
    detail: str  # for a failure: the error, the decision's explanation or the difference

    @property
    def passed(self) -> bool:
        return self.actual == self.expected


class _Check(Stored):
    user: str | None = None
    users: list[str] = Field(default=[])
    object: str | None = None
    objects: list[str] = Field(default=[])
    context: dict[str, Any] | None = None
    assertions: dict[str, StrictBool]

    @model_validator(mode="after")
    def _names_both_ends(self) -> Self:
        if bool(self.user) == bool(self.users) or bool(self.object) == bool(self.objects):
            raise ValueError("a check has either user or users, and either object or objects")
        return self


class _ListObjects(Stored):
    user: str
    type: str
    context: dict[str, Any] | None = None
    assertions: dict[str, list[str] | None]


class _Filter(Stored):
    type: str
    relation: str | None = None


class _Users(Stored):
    users: list[str] | None


class _ListUsers(Stored):
    object: str
    user_filter: Annotated[list[_Filter], Field(min_length=1, max_length=1)]
    context: dict[str, Any] | None = None
    assertions: dict[str, _Users]


class _HasTuples(Stored):
    name: str | int | float | None = None
    description: str | None = None
    tuples: Any = None  # left as it was read, which keeps its lines
    tuple_file: str | None = None
    tuple_files: list[str] | None = None

    def read_tuples(self, path: Path, line: int) -> list[RelationTuple]:
        names = filter(None, [self.tuple_file, *(self.tuple_files or ())])
        filed = [item for name in names for item in read_tuples(path.parent / name)]
        return [*filed, *listed_tuples(self.tuples, path, line)]


class _Test(_HasTuples):
    check: list[_Check] | None = None
    list_objects: list[_ListObjects] | None = None
    list_users: list[_ListUsers] | None = None


class _Store(_HasTuples):
    model: str | None = None
    model_file: str | None = None
    tests: list[_Test] | None = None


def load_files(paths: Iterable[Path]) -> Loaded:
    """Read any mix of a model (.fga or fga.mod), store files and files of tuples."""
    models: dict[ModelSource, Path] = {}
    tuples: list[RelationTuple] = []
    for path in paths:
        loaded = _load(path)
        tuples += loaded.tuples
        if loaded.model:
            models.setdefault(loaded.model, path)
    if len(models) > 1:
        first, second, *_ = models.values()
        raise InvalidFile(
            f"{first} and {second} hold different models: load one, or list modules in an fga.mod"
        )
    return Loaded(next(iter(models), None), tuples)


def _load(path: Path) -> Loaded:
    suffix = path.suffix.lower()
    if suffix in (".fga", ".mod"):
        return Loaded(read_model(path), [])
    if suffix not in (".yaml", ".yml"):
        return Loaded(None, [*read_tuples(path)])
    data = read_yaml(path)
    if isinstance(data, dict):
        return _open_store(data, path)[1]
    return Loaded(None, [*listed_tuples(data, path)])


def _open_store(data: Any, path: Path) -> tuple[_Store, Loaded]:
    try:
        store = _Store.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
        key = next((quoted(part) for part in reversed(fault["loc"]) if isinstance(part, str)), "the file")
        cause = {
            "extra_forbidden": "a store file has no such key here",
            "model_type": "expected keys with values",
        }.get(fault["type"], fault["msg"].removeprefix("Value error, "))
        raise InvalidFile(f"{path}, line {line_of(data, *fault['loc'])}: {key}: {cause}") from None
    if store.model and store.model_file:
        raise InvalidFile(f"{path}, line {line_of(data, 'model_file')}: give model or model_file, not both")
    model = read_model(path.parent / store.model_file) if store.model_file else None
    if store.model:
        model = checked(ModelSource(text=store.model), path, lines_above=line_of(data, "model"))
    return store, Loaded(model, store.read_tuples(path, line_of(data, "tuples")))


def run_tests(path: Path) -> list[Outcome]:
    """Ask every assertion in a store file. A file, model or tuple that is at fault raises instead."""
    data = read_yaml(path)
    store, (model, tuples) = _open_store(data, path)
    if model is None:
        raise InvalidFile(f"{path}: its tests need a model: add model or model_file")
    graph = Graph(model)
    graph.write(tuples)
    outcomes = []
    for number, test in enumerate(store.tests or ()):
        snapshot = graph.at().altered(add=test.read_tuples(path, line_of(data, "tests", number, "tuples")))
        for where, words, ask, expected in _assertions(test, snapshot):
            line = line_of(data, "tests", number, *where)
            question = " ".join([str(where[0]), *words])
            name = str(test.name or f"test {number + 1}")
            outcomes.append(Outcome(name, line, question, expected, *_answer(partial(ask, *words), expected)))
    if not outcomes:
        raise InvalidFile(f"{path}: it has no assertions, so there is nothing to pass: add `tests`")
    return outcomes


_Ask = Callable[..., Decision | list[str]]


def _assertions(
    test: _Test, snapshot: Snapshot
) -> Iterator[tuple[tuple[str | int, ...], tuple[str, ...], _Ask, bool | list[str]]]:
    """Each assertion's place in its test, its question's arguments, how to ask it, and the right answer."""
    ask: _Ask
    for index, check in enumerate(test.check or ()):
        ask = partial(snapshot.check, params=check.context)
        users, objects = check.users or [check.user or ""], check.objects or [check.object or ""]
        for user, object, (relation, allowed) in product(users, objects, check.assertions.items()):
            yield ("check", index, "assertions", relation), (user, relation, object), ask, allowed
    for index, by_user in enumerate(test.list_objects or ()):
        ask = partial(snapshot.list_objects, params=by_user.context)
        for relation, names in by_user.assertions.items():
            where = "list_objects", index, "assertions", relation
            yield where, (by_user.user, relation, by_user.type), ask, sorted(set(names or ()))
    for index, by_object in enumerate(test.list_users or ()):
        ask = partial(snapshot.list_users, params=by_object.context)
        wanted = by_object.user_filter[0]
        kind = f"{wanted.type}#{wanted.relation}" if wanted.relation else wanted.type
        for relation, listed in by_object.assertions.items():
            where = "list_users", index, "assertions", relation
            yield where, (by_object.object, relation, kind), ask, sorted(set(listed.users or ()))


def _answer(ask: _Ask, expected: bool | list[str]) -> tuple[bool | list[str] | None, str]:
    try:
        answer = ask()
    except RelationError as error:
        return None, str(error)
    if isinstance(answer, Decision):
        return answer.allowed, "" if answer.allowed == expected else answer.explain()
    assert isinstance(expected, list)
    differences = {"missing": set(expected) - set(answer), "unexpected": set(answer) - set(expected)}
    return list(answer), "\n".join(
        f"{how}: {', '.join(sorted(names))}" for how, names in differences.items() if names
    )
