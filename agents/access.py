"""What a tool or an agent asks of its user: a permission, relations, an approval."""

import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any

from counterfoil.agents.context import ToolContext
from counterfoil.agents.errors import DefinitionError
from counterfoil.agents.specs import ApprovalSpec, KnownSpec, RelatedSpec, template_fields
from counterfoil.agents.targets import Known, check_kind
from counterfoil.credentials import Constraint, Kind, OneOf, Range, ScopeError, Under
from counterfoil.credentials.constraints import fit

Lookup = Callable[[ToolContext, str], Awaitable[Iterable[Any]]]
LOOKUP_FORM = "lookup= takes an async function of (ctx, object)"

LONGEST_WAIT = timedelta(days=36_500)
"""A deadline has to be a date that can be shown."""

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
"""What model providers take as the name of a tool."""
_TEMPLATE = re.compile(r"[^\s:#*{}]+:(?:%:[0-9A-F]{2}|[^\s:#*{}]|\{[^\s:#*{}]+\})+")


@dataclass(frozen=True)
class Related:
    """The user must have `relation` on `object`, whose id may hold `{argument}` placeholders.

    `lookup(ctx, object)` adds tuples from the host's own database to this one check. With `encode`, each
    argument goes through `encode_id`, so that an id may hold spaces, `:` or `#`.
    """

    relation: str
    object: str
    lookup: Lookup | None = None
    encode: bool = False

    @property
    def spec(self) -> RelatedSpec:
        if not isinstance(self.relation, str) or not re.fullmatch(r"[^\s:#]+", self.relation):
            raise DefinitionError(
                f"{self.relation!r} is no relation's name. Write Related('viewer', 'order:{{order_id}}')"
            )
        if not isinstance(self.object, str) or not _TEMPLATE.fullmatch(self.object):
            raise DefinitionError(
                f"{self.object!r} doesn't name an object. Write type:id, with placeholders only in the id "
                "and no '#', '*' or white space, as in 'order:{order_id}'"
            )
        if "}{" in self.object:
            raise DefinitionError(
                f"in {self.object!r}, 1 and 23 would name the same object as 12 and 3. "
                "Put a separator between the placeholders, as in 'repo:{owner}/{repo}'"
            )
        if self.lookup is not None and not callable(self.lookup):
            raise DefinitionError(LOOKUP_FORM)
        if not isinstance(self.encode, bool):
            raise DefinitionError("encode= takes True or False")
        return RelatedSpec(
            relation=self.relation, object=self.object, lookup=self.lookup is not None, encode=self.encode
        )


Requires = Related | Sequence[Related] | None


@dataclass(frozen=True)
class Approval:
    """A call waits for someone who holds `permission`, unless every condition in `unless` holds."""

    permission: str
    _: KW_ONLY
    unless: Mapping[str, Constraint | Known] | None = None
    expires: float | timedelta = timedelta(days=7)
    requires: Requires = None
    """Relations that the approver must have."""
    allow_self: bool = False


def each(requires: Requires) -> tuple[Related, ...]:
    if requires is None:
        return ()
    return (
        tuple(requires) if isinstance(requires, Sequence) and not isinstance(requires, str) else (requires,)
    )


def check_name(name: object) -> None:
    if not isinstance(name, str) or not NAME.fullmatch(name):
        raise DefinitionError("model providers refuse this name. Use 1 to 64 of A-Z, a-z, 0-9, '_' and '-'")


def check_permission(permission: object) -> None:
    if not isinstance(permission, str) or not permission.strip():
        raise DefinitionError(
            f"its permission {permission!r} is blank or not text. Name one, such as 'billing:order:query'"
        )
    if permission != permission.strip():
        raise DefinitionError(f"its permission {permission!r} would match nobody's. Remove the white space")


def seconds(duration: float | timedelta, option: str) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise DefinitionError(
            f"{option}= takes a positive number of seconds or a timedelta, not {duration!r}"
        )
    return float(value)


def related_specs(requires: Requires, kinds: Mapping[str, Kind] | None) -> tuple[RelatedSpec, ...]:
    """`kinds` has the arguments that placeholders may name; an agent has none."""
    specs = []
    for related in each(requires):
        if not isinstance(related, Related):
            raise DefinitionError(f"requires= takes a Related(...) or a list of them, not {related!r}")
        specs.append(related.spec)
        for name in template_fields(related.object):
            if kinds is None:
                raise DefinitionError(
                    f"an agent has no arguments to fill {related.object!r} with. Name a fixed object"
                )
            _kind(name, kinds, repr(related.object))
    return tuple(specs)


def approval_spec(approval: Approval, kinds: Mapping[str, Kind]) -> ApprovalSpec:
    if not isinstance(approval, Approval):
        raise DefinitionError(f"approval= takes Approval('the:approver:permission'), not {approval!r}")
    check_permission(approval.permission)
    unless, expires = approval.unless or {}, seconds(approval.expires, "expires")
    if expires > LONGEST_WAIT.total_seconds():
        raise DefinitionError(f"expires= may be at most {LONGEST_WAIT.days} days")
    constraints, known = {}, {}
    for name, condition in unless.items():
        kind = _kind(name, kinds, "unless=")
        if isinstance(condition, Known):
            known[name] = _known_spec(name, condition, kind)
        else:
            constraints[name] = fitted(name, condition, kind)
    return ApprovalSpec(
        permission=approval.permission,
        requires=related_specs(approval.requires, kinds),
        unless=constraints,
        known=known,
        expires_seconds=expires,
        allow_self=approval.allow_self,
    )


def _known_spec(name: str, known: Known, kind: Kind) -> KnownSpec:
    check_kind(known.kind)
    if not isinstance(known.prompt, bool):
        raise DefinitionError("Known(prompt=) takes True or False")
    if kind in ("number", "decimal", "boolean"):
        raise DefinitionError(
            f"the argument {name!r} can't be a known target. Make it text, an integer or a list of those; "
            "to bound a sum, use a Range"
        )
    return KnownSpec(kind=known.kind, prompt=known.prompt)


def fitted(name: str, constraint: Constraint, kind: Kind) -> Constraint:
    if not isinstance(constraint, OneOf | Range | Under):
        raise DefinitionError(f"the constraint on {name!r} must be a OneOf, a Range or an Under")
    try:
        return fit(constraint, kind)
    except ScopeError as error:
        raise DefinitionError(f"the constraint on {name!r} doesn't fit that argument: {error}") from error


def _kind(name: str, kinds: Mapping[str, Kind], where: str) -> Kind:
    if name not in kinds:
        raise DefinitionError(
            f"{where} names the argument {name!r}, which it doesn't have. "
            f"Add it, or use one of its own: {', '.join(kinds) or 'it has none'}"
        )
    return kinds[name]
