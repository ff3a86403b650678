"""The tuples and loans around one name, as a networkx graph."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from counterfoil.relations.model import Model
from counterfoil.relations.reader import Reader, lent
from counterfoil.relations.rules import Relation
from counterfoil.relations.tuples import Terms

if TYPE_CHECKING:
    import networkx as nx


def neighbourhood(
    model: Model, reader: Reader, centre: str, radius: int, limit: int
) -> "nx.MultiDiGraph[str]":
    import networkx as nx

    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph(truncated=False)
    graph.add_node(centre)
    level, edges = [centre], 0
    for _ in range(radius):
        known = set(graph)
        for name in level:
            for subject, object, key, data in _edges(model, reader, name):
                source = subject.partition("#")[0]
                if graph.has_edge(source, object, key):
                    continue
                if edges == limit:
                    graph.graph["truncated"] = True
                    return graph
                graph.add_edge(source, object, key, **data)
                edges += 1
        if not (level := sorted(set(graph) - known)):
            break
    return graph


def _edges(model: Model, reader: Reader, name: str) -> Iterator[tuple[str, str, str, dict[str, object]]]:
    for relation in model.all_relations():
        for kind, conditions in relation.assignable.items():
            for subject, object, terms in _touching(reader, name, kind, relation, relation.name):
                if terms.condition in conditions:
                    item = terms.on(subject, relation.name, object)
                    yield subject, object, str(item), {"relation": relation.name, "tuple": item}
            if reader.lending and None in conditions:
                for subject, object, _ in _touching(reader, name, kind, relation, lent(relation.name)):
                    for loan in reader.loans(subject, relation.name, object):
                        yield subject, object, str(loan), {"relation": relation.name, "loan": loan}


def _touching(
    reader: Reader, name: str, kind: str, relation: Relation, under: str
) -> Iterator[tuple[str, str, Terms]]:
    type = name.partition(":")[0]
    wildcard = name == f"{type}:*"
    if relation.type == type and not wildcard:
        yield from ((subject, name, terms) for subject, terms in reader.subjects(kind, under, name))
    base, mark, userset = kind.partition("#")
    if base == (name if wildcard else type):
        subject = name + mark + userset
        yield from (
            (subject, object, terms) for object, terms in reader.objects(subject, under, relation.type)
        )
