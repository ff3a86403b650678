"""Asking the relation graph about the objects that a call names."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from itertools import product
from string import Formatter
from typing import Any

from counterfoil.agents.specs import RelatedSpec, template_fields
from counterfoil.credentials import Principal
from counterfoil.orchestrator.core.facts import Facts, Refusal
from counterfoil.orchestrator.events import Lookups
from counterfoil.relations import RelationError
from counterfoil.relations.tuples import valid_id

MAX_NAME_CHARACTERS = 256
"""On average over the most objects allowed. Each is logged, and one long id can be part of them all."""


class Unnamed(Exception):
    """A call's arguments don't name an object."""

    def __init__(self, reason: str, detail: str, hint: str = "") -> None:
        self.refusal = Refusal(reason, detail, hint)


def unrelated(
    user: Principal | None,
    needs: Iterable[RelatedSpec],
    facts: Facts,
    now: float,
    arguments: Mapping[str, Any] | None,
    lookups: Lookups | None,
) -> Refusal | None:
    for need in needs:
        if user is None:
            return Refusal("permission", "the run has no user")
        if arguments is None:
            if not _maybe(user, need, facts, now):
                where = f"any {need.object.partition(':')[0]}" if "{" in need.object else need.object
                return Refusal("relation", f"{user.id} is not {need.relation} of {where}")
            continue
        try:
            for name in objects(need, arguments, facts.catalogue.limits.max_objects):
                extra = (lookups or {}).get(lookup_key(need, name)) if need.lookup else ()
                if extra is None:
                    return Refusal("host_unavailable", f"the lookup for {name} did not answer")
                if not facts.graph.check(
                    user.id, need.relation, name, params=arguments, extra_tuples=extra, now=moment(now)
                ):
                    return Refusal("relation", f"{user.id} is not {need.relation} of {name}")
        except Unnamed as error:
            return error.refusal
        except RelationError as error:
            return Refusal("relation_error", str(error))
    return None


def _maybe(user: Principal, need: RelatedSpec, facts: Facts, now: float) -> bool:
    if need.lookup:
        return True
    question = need.relation, need.object
    if question not in facts.maybe:
        try:
            if template_fields(need.object):
                kind = need.object.partition(":")[0]
                facts.maybe[question] = facts.graph.check_any(user.id, need.relation, kind, now=moment(now))
            else:
                facts.maybe[question] = facts.graph.could(user.id, *question, now=moment(now))
        except RelationError:
            facts.maybe[question] = False
    return facts.maybe[question]


def objects(need: RelatedSpec, arguments: Mapping[str, Any], most: int) -> list[str]:
    """Fill in a template, once for each item of a list."""
    if not template_fields(need.object):
        return [need.object]
    pieces = list(Formatter().parse(need.object))
    choices: list[list[str]] = []
    for position, (literal, name, _, _) in enumerate(pieces):
        choices.append([literal])
        if name is not None:
            # In `{owner}/{repo}`, an owner with a slash could pass for another owner's repository.
            separator = next((piece[0] for piece in pieces[position + 1 :] if piece[1] is not None), "")
            choices.append(_ids(name, arguments.get(name), separator))
    if (count := math.prod(map(len, choices))) > most:
        rule = f"a call may name at most {most} objects"
        raise Unnamed("limit", f"{rule} (Limits.max_objects)", rule)
    room = MAX_NAME_CHARACTERS * max(most, 1000)
    if sum(sum(map(len, ids)) * (count // len(ids)) for ids in choices) > room:
        rule = f"the objects that a call names may take at most {room} characters in all"
        raise Unnamed("limit", rule, rule)
    return ["".join(parts) for parts in product(*choices)]


def _ids(name: str, value: Any, separator: str) -> list[str]:
    items = value if isinstance(value, list) and value else [value]
    for item in items:
        # The first separator must be the one that follows the id: "x-" before "--" would end early.
        ends_early = separator and f"{item}{separator}".find(separator) < len(str(item))
        if type(item) not in (str, int) or not valid_id(str(item)) or ends_early:
            raise Unnamed("relation", f"the value of {name} names no object")
    return list(dict.fromkeys(map(str, items)))


def named(
    needs: Iterable[RelatedSpec], arguments: Mapping[str, Any], most: int
) -> dict[RelatedSpec, list[str]]:
    """The objects of each requirement whose arguments do name some."""
    found = {}
    for need in needs:
        with suppress(Unnamed):
            found[need] = objects(need, arguments, most)
    return found


def lookup_key(need: RelatedSpec, name: str) -> str:
    return f"{name}#{need.relation}"


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
