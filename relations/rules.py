"""What a model is made of."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias


class Link(NamedTuple):
    """Tuples of `relation` whose subjects are of `kind` lead on to `target` on that subject's object."""

    relation: str
    kind: str
    conditions: set[str | None]
    target: Relation


@dataclass(slots=True)
class Direct:
    """`[user, group#member with office_hours]`: pairs of a kind and a condition."""

    restrictions: list[tuple[str, str | None]]
    links: list[Link] = field(default_factory=list)

    def __str__(self) -> str:
        return f"[{', '.join(spelled(*pair) for pair in self.restrictions)}]"


@dataclass(slots=True)
class Computed:
    """`editor`: another relation on the same object."""

    relation: str

    def __str__(self) -> str:
        return self.relation


@dataclass(slots=True)
class Inherited:
    """`viewer from parent`"""

    relation: str
    through: str
    links: list[Link] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.relation} from {self.through}"


@dataclass(slots=True)
class Combined:
    """Rules joined by `or`, `and` or `but not`."""

    operator: str
    parts: list[Rule]

    @property
    def nesting(self) -> int:
        return 1 + max(part.nesting if isinstance(part, Combined) else 0 for part in self.parts)

    def __str__(self) -> str:
        return f" {self.operator} ".join(f"({p})" if isinstance(p, Combined) else str(p) for p in self.parts)


Rule: TypeAlias = Direct | Computed | Inherited | Combined
Alternatives: TypeAlias = list[tuple[Rule, "Relation"]]  # what `or` joins, each with the relation it is from


class Leaf(NamedTuple):
    """A rule with no operator in it, and what passing it means for the relation that it is part of."""

    rule: Direct | Computed | Inherited
    suffices: bool  # only `or` lies above it
    leads: bool  # whoever has the relation passes at least one leading leaf
    excludes: bool  # it is on the right of a `but not`


@dataclass(slots=True, eq=False)
class Relation:
    type: str
    name: str
    rule: Rule = field(repr=False)
    file: str
    line: int
    leaves: list[Leaf] = field(default_factory=list, repr=False)
    # For each kind of subject that a tuple may have, its conditions; None stands for no condition.
    assignable: dict[str, set[str | None]] = field(default_factory=dict, repr=False)
    siblings: dict[str, Relation] = field(default_factory=dict, repr=False)
    inlined: Alternatives = field(default_factory=list, repr=False)

    @property
    def terminal(self) -> bool:
        """It is only a list of types, and leads to no other relation."""
        return isinstance(self.rule, Direct) and not self.rule.links

    def inline(self) -> None:
        """Put terminal relations in place of their names, which halves the nodes that a check visits."""
        for rule, owner in alternatives(self.rule, self):
            named = self.siblings[rule.relation] if isinstance(rule, Computed) else None
            self.inlined.append((named.rule, named) if named and named.terminal else (rule, owner))

    def targets(self, leaf: Leaf) -> list[Relation]:
        """The relations that one of this relation's leaves refers to."""
        if isinstance(leaf.rule, Computed):
            return [self.siblings[leaf.rule.relation]]
        return [link.target for link in leaf.rule.links]


def spelled(kind: str, condition: str | None) -> str:
    return f"{kind} with {condition}" if condition else kind


def alternatives(rule: Rule, relation: Relation) -> Alternatives:
    if isinstance(rule, Combined) and rule.operator == "or":
        return [found for part in rule.parts for found in alternatives(part, relation)]
    return [(rule, relation)]


def leaves(rule: Rule, suffices: bool = True, leads: bool = True, excludes: bool = False) -> Iterator[Leaf]:
    if not isinstance(rule, Combined):
        yield Leaf(rule, suffices, leads, excludes)
        return
    union = rule.operator == "or"
    for index, part in enumerate(rule.parts):
        subtracted = index > 0 and rule.operator == "but not"
        yield from leaves(part, suffices and union, leads and (union or index == 0), excludes or subtracted)
