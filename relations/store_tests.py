"""Runs the tests in OpenFGA's store files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

from counterfoil.relations.decision import Decision
from counterfoil.relations.errors import InvalidFile, RelationError
from counterfoil.relations.graph import Graph
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.store_files import StoreFile, Test
from counterfoil.relations.text import read_yaml
from counterfoil.relations.tuples import encode_object, encode_subject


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


def run_tests(path: Path, *, encode_ids: bool = False, allow_external_files: bool = False) -> list[Outcome]:
    """Ask every assertion in a store file. A file, model or tuple that is at fault raises instead."""
    store = StoreFile(path, read_yaml(path), encode_ids=encode_ids, allow_external_files=allow_external_files)
    model = store.model()
    if model is None:
        raise InvalidFile(f"{path}: its tests need a model: add model or model_file")
    graph = Graph(model)
    graph.write(store.tuples())
    outcomes = []
    for number, test in enumerate(store.tests):
        name = str(test.name or f"test {number + 1}")
        snapshot = graph.at().altered(add=store.tuples_of_test(number))
        for kind, index, words, ask, expected in _assertions(test, snapshot, encode_ids):
            line = store.line("tests", number, kind, index, "assertions", words[1])
            actual, detail = _answer(partial(ask, *words), expected)
            outcomes.append(Outcome(name, line, " ".join([kind, *words]), expected, actual, detail))
    if not outcomes:
        raise InvalidFile(f"{path}: it has no assertions, so there is nothing to pass: add `tests`")
    return outcomes


_Ask = Callable[..., Decision | list[str]]


class _Assertion(NamedTuple):
    kind: str  # check, list_objects or list_users
    entry: int  # its place in the test's list of that kind
    arguments: tuple[str, str, str]  # the relation is in the middle
    ask: _Ask
    expected: bool | list[str]


def _assertions(test: Test, snapshot: Snapshot, encode_ids: bool) -> Iterator[_Assertion]:
    as_subject: Callable[[str], str] = encode_subject if encode_ids else str
    as_object: Callable[[str], str] = encode_object if encode_ids else str
    ask: _Ask
    for index, check in enumerate(test.check or ()):
        ask = partial(snapshot.check, params=check.context)
        users = map(as_subject, check.users or [check.user or ""])
        objects = map(as_object, check.objects or [check.object or ""])
        for user, object, (relation, allowed) in product(users, objects, (check.assertions or {}).items()):
            yield _Assertion("check", index, (user, relation, object), ask, bool(allowed))
    for index, by_user in enumerate(test.list_objects or ()):
        ask = partial(snapshot.list_objects, params=by_user.context)
        for relation, names in (by_user.assertions or {}).items():
            arguments = as_subject(by_user.user), relation, by_user.type
            yield _Assertion("list_objects", index, arguments, ask, sorted({*map(as_object, names or ())}))
    for index, by_object in enumerate(test.list_users or ()):
        ask = partial(snapshot.list_users, params=by_object.context)
        wanted = by_object.user_filter[0]
        kind = f"{wanted.type}#{wanted.relation}" if wanted.relation else wanted.type
        for relation, listed in (by_object.assertions or {}).items():
            arguments = as_object(by_object.object), relation, kind
            names = listed.users if listed else None
            yield _Assertion("list_users", index, arguments, ask, sorted({*map(as_subject, names or ())}))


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
