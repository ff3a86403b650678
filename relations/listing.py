"""Finds the objects that a subject may reach, and the subjects that may reach an object.

Both walk the tuples from the end that is given, and neither decides anything difficult: a candidate
that was reached through plain tuples and `or` alone is certain, and any other is checked.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from counterfoil.relations.errors import TooManySteps
from counterfoil.relations.evaluation import MAX_DEPTH, MAX_STEPS, Node, Question
from counterfoil.relations.loans import Inquiry
from counterfoil.relations.model import Model
from counterfoil.relations.reader import lent
from counterfoil.relations.rules import Computed, Direct, Link, Relation
from counterfoil.relations.tuples import Terms, kind_of

MAX_LISTING_STEPS = 10_000_000

# A node, and the hops on the way to it. Whatever makes a path uncertain counts as too many hops.
_Reached: TypeAlias = tuple[Relation, str, int]
_UNCERTAIN = MAX_DEPTH


class Listing(list[str]):
    """Sorted names. `truncated` says that `limit` cut some off; `excluded` are a wildcard's exceptions."""

    truncated: bool = False
    excluded: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: Iterable[str], limit: int | None, excluded: Iterable[str] = ()) -> "Listing":
        ordered = sorted(names)
        listing = cls(ordered[:limit])
        listing.truncated = len(listing) < len(ordered)
        listing.excluded = tuple(sorted(excluded))
        return listing


@dataclass
class Routes:
    """The part of a model that can lead to one relation, turned round. Entries end in a cost in hops."""

    starts: dict[str, list[tuple[Relation, int]]] = field(default_factory=dict)  # by the subject's kind
    onward: dict[Relation, list[tuple[Relation, Link | None, int]]] = field(default_factory=dict)


def _routes(model: Model, goal: Relation) -> Routes:
    cached: Routes | None = model.routes.get(goal)
    if cached is not None:
        return cached
    import networkx as nx

    def sources(relation: Relation) -> Iterator[Relation]:
        return (target for leaf in relation.leaves if leaf.leads for target in relation.targets(leaf))

    relations = model.all_relations()
    needs: nx.DiGraph[Relation] = nx.DiGraph({relation: list(sources(relation)) for relation in relations})
    routes = Routes()
    for relation in nx.bfs_tree(needs, goal):  # the nearest first, so a search for any object ends soon
        for rule, suffices, leads, _ in relation.leaves:
            cost = 0 if suffices else _UNCERTAIN
            if not leads:
                continue
            if isinstance(rule, Computed):
                routes.onward.setdefault(relation.siblings[rule.relation], []).append((relation, None, cost))
                continue
            for link in rule.links:
                routes.onward.setdefault(link.target, []).append((relation, link, cost + 1))
            for kind in relation.assignable if isinstance(rule, Direct) else ():
                routes.starts.setdefault(kind, []).append((relation, cost))
    model.routes[goal] = routes
    return routes


def _cost(terms: Terms) -> int:
    return _UNCERTAIN if terms.condition else 0


def candidate_objects(question: Question, subject: str, goal: Relation) -> Iterator[tuple[str, bool]]:
    """Depth first and lazily, so that the first comes at once. Says of each whether it is certain."""
    routes, reader, kind = _routes(question.model, goal), question.reader, kind_of(subject)

    def along(
        name: str, through: str, conditions: set[str | None], to: Relation, hops: int
    ) -> Iterator[_Reached]:
        for object, terms in reader.objects(name, through, to.type):
            if terms.condition in conditions:
                yield to, object, hops + _cost(terms)
        if reader.lending and name == subject and question.now:
            for object, _ in reader.objects(name, lent(through), to.type):
                if any(question.now < loan.expires for loan in reader.loans(name, through, object)):
                    yield to, object, _UNCERTAIN

    def starts() -> Iterator[_Reached]:
        if "#" in kind:
            yield question.model.relation(*kind.split("#")), subject.partition("#")[0], 0
            return
        for name in dict.fromkeys([subject, kind.removesuffix(":*") + ":*"]):
            for relation, cost in routes.starts.get(kind_of(name), ()):
                yield from along(name, relation.name, relation.assignable[kind_of(name)], relation, cost)

    def onward(source: Relation, object: str, hops: int) -> Iterator[_Reached]:
        for relation, link, cost in routes.onward.get(source, ()):
            if link is None:
                yield relation, object, hops + cost
            else:
                name = f"{object}#{source.name}" if "#" in link.kind else object
                yield from along(name, link.relation, link.conditions, relation, hops + cost)

    stack = [starts()]
    seen: set[Node] = set()
    while stack:
        if (reached := next(stack[-1], None)) is None:
            stack.pop()
            continue
        question.step()
        relation, object, hops = reached
        if (relation, object) not in seen:
            seen.add((relation, object))
            if relation is goal:
                yield object, hops < MAX_DEPTH
            stack.append(onward(*reached))


def any_object(question: Question, subject: str, goal: Relation) -> bool:
    try:
        return any(
            certain or Inquiry(question, subject, (goal, object), maybe=True).passed
            for object, certain in candidate_objects(question, subject, goal)
        )
    except TooManySteps:
        return True


def objects(question: Question, subject: str, goal: Relation) -> list[str]:
    question.steps_left = MAX_LISTING_STEPS
    candidates = candidate_objects(question, subject, goal)
    return [object for object, certain in candidates if certain or _check(question, subject, (goal, object))]


def _check(question: Question, subject: str, node: Node) -> bool:
    """One check within a listing, under the budget that it would have alone."""
    spare = max(question.steps_left - MAX_STEPS, 0)
    question.steps_left -= spare
    allowed = Inquiry(question, subject, node).allowed()
    question.steps_left += spare
    return allowed


def _candidate_subjects(question: Question, root: Node, kind: str) -> Iterator[tuple[str, bool, bool]]:
    """Says of each whether it is certain, and whether it was found on the right of a `but not`."""
    reader = question.reader
    queue = deque([(*root, 0, False)])
    seen: set[tuple[Relation, str, bool]] = set()
    while queue:
        relation, object, hops, negated = queue.popleft()
        question.step()
        if (relation, object, negated) in seen:
            continue
        seen.add((relation, object, negated))
        if kind == f"{relation.type}#{relation.name}":
            yield f"{object}#{relation.name}", hops < MAX_DEPTH, negated
        for rule, suffices, _, excludes in relation.leaves:
            cost, against = hops if suffices else _UNCERTAIN, negated or excludes
            if isinstance(rule, Computed):
                queue.append((relation.siblings[rule.relation], object, cost, against))
                continue
            for through, via, conditions, target in rule.links:
                for name, terms in reader.subjects(via, through, object):
                    if terms.condition in conditions:
                        queue.append((target, name.partition("#")[0], cost + 1 + _cost(terms), against))
            if "#" in kind:
                continue
            for wanted in (kind, kind + ":*") if isinstance(rule, Direct) else ():
                for name, terms in reader.subjects(wanted, relation.name, object):
                    if terms.condition in relation.assignable.get(wanted, ()):
                        yield name, cost + _cost(terms) < MAX_DEPTH, against
            if reader.lending:
                borrowed = lent(relation.name if isinstance(rule, Direct) else rule.through)
                yield from ((name, False, True) for name, _ in reader.subjects(kind, borrowed, object))


def subjects(question: Question, root: Node, kind: str) -> tuple[set[str], set[str]]:
    """Those who have the relation, and those who don't although their wildcard does."""
    question.steps_left = MAX_LISTING_STEPS
    found: set[str] = set()
    named: set[str] = set()
    allowed: set[str] = set()
    for name, certain, incidental in _candidate_subjects(question, root, kind):
        question.step()
        found.add(name)
        if certain:
            allowed.add(name)
        if not incidental:
            named.add(name)
    allowed |= {name for name in sorted(found - allowed) if _check(question, name, root)}
    if kind + ":*" not in allowed:
        return allowed, set()
    # The wildcard already covers whoever was met only as a borrower or on the right of a `but not`.
    return allowed & (named | {kind + ":*"}), found - allowed
