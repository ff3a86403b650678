"""Joins a model's files, resolves their names, and finds what is wrong with them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from counterfoil.relations.conditions import Condition
from counterfoil.relations.errors import InvalidModel, InvalidRequest, Problem
from counterfoil.relations.language import ConditionBlock, Document, TypeBlock, parse
from counterfoil.relations.model import Model
from counterfoil.relations.rules import (
    Combined,
    Computed,
    Direct,
    Inherited,
    Link,
    Relation,
    Rule,
    leaves,
    spelled,
)

MAX_MODEL_CHARS = 262_144
_MAX_NAME_CHARS = {"type": 254, "relation": 50, "condition": 50}


def compile_model(files: Sequence[tuple[str, str]], modular: bool) -> Model:
    if sum(len(text) for _, text in files) > MAX_MODEL_CHARS:
        raise InvalidModel([Problem(files[0][0], 1, f"a model has at most {MAX_MODEL_CHARS:,} characters")])
    compiler = _Compiler()
    compiler.join(compiler.read(files, modular))
    if compiler.problems:
        raise InvalidModel(sorted(set(compiler.problems)))
    compiler.model.warnings = sorted(set(compiler.warnings))
    return compiler.model


class _Compiler:
    def __init__(self) -> None:
        self.model = Model()
        self.problems: list[Problem] = []
        self.warnings: list[Problem] = []
        self.types: dict[str, tuple[str, int]] = {}  # the file and line of each
        self.conditions: dict[str, tuple[str, int]] = {}

    def refuse(self, file: str, line: int, causes: Iterable[str]) -> None:
        self.problems += [Problem(file, line, cause) for cause in causes]

    def warn(self, file: str, line: int, causes: Iterable[str]) -> None:
        """For what OpenFGA's linter refuses and its server takes."""
        self.warnings += [Problem(file, line, cause) for cause in causes]

    def read(self, files: Sequence[tuple[str, str]], modular: bool) -> list[tuple[str, Document]]:
        documents = []
        for file, text in files:
            try:
                document = parse(text, file)
            except InvalidModel as error:
                self.problems += error.problems
            else:
                self.refuse(file, document.line, _header_faults(document, modular))
                documents.append((file, document))
        return documents

    def join(self, documents: list[tuple[str, Document]]) -> None:
        unreadable = bool(self.problems)
        for file, document in documents:
            for block in document.types:
                if not block.extends:
                    self.refuse(file, block.line, self.add_type(file, block))
            for condition in document.conditions:
                self.refuse(file, condition.line, self.add_condition(file, condition))
        for file, document in documents:
            extended: set[str] = set()
            for block in document.types:
                if block.extends:
                    self.refuse(file, block.line, self.extend_type(file, document, block, extended))
        if unreadable:  # every name that the unread file defines would be reported as missing
            return
        relations = self.model.all_relations()
        for relation in relations:
            self.refuse(relation.file, relation.line, self.resolve(relation))
            self.warn(relation.file, relation.line, _repeated_parts(relation.rule))
        used = {name for relation in relations for names in relation.assignable.values() for name in names}
        for name in self.conditions.keys() - used:
            self.warn(*self.conditions[name], [f"condition {name} is not used by any relation"])
        if not self.problems:
            for relation in relations:
                relation.inline()
            for relation, cause in _impossible(relations):
                self.refuse(relation.file, relation.line, [cause])

    def add_type(self, file: str, block: TypeBlock) -> Iterator[str]:
        yield from _name_faults("type", block.name)
        if block.name in self.model.types:
            self.refuse(*self.types[block.name], [f"type {block.name} is defined here and again later"])
            yield f"type {block.name} is defined twice: join the two, or in a module use `extend type`"
        else:
            self.types[block.name] = (file, block.line)
            self.model.types[block.name] = {}
            self.add_relations(file, block)

    def extend_type(self, file: str, document: Document, block: TypeBlock, done: set[str]) -> Iterator[str]:
        if document.schema:
            yield "`extend` belongs in a module"
        elif block.name in done:
            yield f"type {block.name} is extended twice in this file: join the two"
        elif block.name not in self.model.types:
            yield f"type {block.name} is extended, but no module defines it"
        else:
            self.add_relations(file, block)
        done.add(block.name)

    def add_relations(self, file: str, block: TypeBlock) -> None:
        siblings = self.model.types[block.name]
        for name, line, rule in block.definitions:
            self.refuse(file, line, _name_faults("relation", name))
            if name in siblings:
                self.refuse(file, line, [f"relation {name} is defined twice on type {block.name}"])
                continue
            relation = Relation(block.name, name, rule, file, line, list(leaves(rule)), siblings=siblings)
            siblings[name] = relation
            if isinstance(first := relation.leaves[0].rule, Direct):
                for kind, condition in first.restrictions:
                    relation.assignable.setdefault(kind, set()).add(condition)

    def add_condition(self, file: str, block: ConditionBlock) -> Iterator[str]:
        yield from _name_faults("condition", block.name)
        if block.name in self.conditions:
            yield f"condition {block.name} is defined twice"
        self.conditions[block.name] = (file, block.line)
        yield from _repeats(name for name, _ in block.parameters)
        try:
            self.model.conditions[block.name] = Condition(
                block.name, dict(block.parameters), block.expression
            )
        except ValueError as error:
            yield f"condition {block.name}: {error}"

    def resolve(self, relation: Relation) -> Iterator[str]:
        for index, (rule, *_) in enumerate(relation.leaves):
            try:
                if isinstance(rule, Computed):
                    self.model.relation(relation.type, rule.relation)
                elif isinstance(rule, Inherited):
                    yield from self.resolve_inherited(relation, rule)
                elif index == 0:
                    yield from self.resolve_direct(relation, rule)
                else:
                    yield f"{rule} must come first in the definition, and there can be only one such list"
            except InvalidRequest as error:
                yield str(error)

    def resolve_direct(self, relation: Relation, rule: Direct) -> Iterator[str]:
        for _, condition in rule.restrictions:
            if condition and condition not in self.conditions:
                yield f"the model has no condition {condition}"
        for kind, conditions in relation.assignable.items():
            type, _, name = kind.removesuffix(":*").partition("#")
            self.model.relations(type)
            if name:
                rule.links.append(Link(relation.name, kind, conditions, self.model.relation(type, name)))

    def resolve_inherited(self, relation: Relation, rule: Inherited) -> Iterator[str]:
        through = self.model.relation(relation.type, rule.through)
        if not isinstance(through.rule, Direct) or any("#" in k or "*" in k for k in through.assignable):
            yield f"{through.name} follows `from`, so it must be a list of plain types, not `{through.rule}`"
            return
        for type, conditions in through.assignable.items():
            if target := self.model.types.get(type, {}).get(rule.relation):
                rule.links.append(Link(through.name, type, conditions, target))
        if not rule.links:
            yield f"`{rule}`: none of the types in {through.rule} has a relation {rule.relation}"


def _header_faults(document: Document, modular: bool) -> Iterator[str]:
    if modular and document.schema:
        yield "a file that fga.mod lists must start with `module NAME`"
    elif not modular and not document.schema:
        yield "this is one module of a model: give the fga.mod that lists it"
    elif document.schema not in (None, "1.1", "1.2"):
        yield f"schema {document.schema} is not supported: use 1.1"


def _name_faults(what: str, name: str) -> Iterator[str]:
    if name in ("self", "this") and what != "condition":
        yield f"a {what} can't be called {name}"
    if len(name) > _MAX_NAME_CHARS[what]:
        yield f"a {what}'s name has at most {_MAX_NAME_CHARS[what]} characters"


def _repeats(names: Iterable[str]) -> Iterator[str]:
    return (f"`{name}` is given twice" for name, count in Counter(names).items() if count > 1)


def _repeated_parts(rule: Rule) -> Iterator[str]:
    if isinstance(rule, Direct):
        yield from _repeats(spelled(*pair) for pair in rule.restrictions)
    elif isinstance(rule, Combined):
        yield from _repeats(str(part) for part in rule.parts if not isinstance(part, Combined))
        for part in rule.parts:
            yield from _repeated_parts(part)


def _impossible(relations: list[Relation]) -> Iterator[tuple[Relation, str]]:
    """The relations that no tuples could give to anyone, because they wait on themselves."""
    import networkx as nx

    needs: nx.DiGraph[Relation] = nx.DiGraph()
    needs.add_nodes_from(relations)
    needs.add_edges_from((r, target) for r in relations for leaf in r.leaves for target in r.targets(leaf))
    possible: set[Relation] = set()

    def enters(relation: Relation, rule: Rule) -> bool:
        if isinstance(rule, Combined):
            return (any if rule.operator == "or" else all)(enters(relation, part) for part in rule.parts)
        if isinstance(rule, Computed):
            return relation.siblings[rule.relation] in possible
        if isinstance(rule, Direct) and len(rule.links) < len(relation.assignable):
            return True
        return any(link.target in possible for link in rule.links)

    waiting = dict.fromkeys(relations)
    while waiting:
        relation, _ = waiting.popitem()
        if relation not in possible and enters(relation, relation.rule):
            possible.add(relation)
            waiting |= dict.fromkeys(needs.predecessors(relation))
    stuck = needs.subgraph(set(relations) - possible)
    for group in nx.strongly_connected_components(stuck):
        for relation in group:
            other = next(r for r in needs[relation] if r in (group if len(group) > 1 else stuck))
            why = "itself" if other is relation else f"{other.type}'s {other.name}"
            loop = ", which waits on it in turn" if len(group) > 1 else ""
            yield relation, f"nobody can have {relation.type}'s {relation.name}: it waits on {why}{loop}"
