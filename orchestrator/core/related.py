"""Asking the relation graph about the objects that a call names."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import product
from string import Formatter
from typing import Any

from counterfoil.agents.specs import RelatedSpec, template_fields
from counterfoil.credentials import Principal
from counterfoil.orchestrator.core.facts import MOST_PASSED, Facts
from counterfoil.orchestrator.core.state import State
from counterfoil.orchestrator.core.trace import Question, Refusal
from counterfoil.orchestrator.events import Lookups
from counterfoil.relations import Decision, RelationError, encode_id
from counterfoil.relations.errors import TooDeep
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.tuples import valid_id

MAX_NAME_CHARACTERS = 256
"""On average over the most objects allowed. Each is logged, and one long id can be part of them all."""


class Unnamed(Exception):
    """A call's arguments don't name an object."""

    def __init__(self, reason: str, detail: str, hint: str = "") -> None:
        self.refusal = Refusal(reason, detail, hint)


def unrelated(
    state: State,
    facts: Facts,
    user: Principal,
    needs: Sequence[RelatedSpec],
    arguments: Mapping[str, Any],
    lookups: Lookups,
    questions: list[Question] | None,
) -> Refusal | None:
    """Why a user lacks a relation to an object that the arguments name. Adds to `questions` what it asks."""
    if not needs:
        return None
    try:
        most = facts.catalogue.limits.max_objects
        # Several checks share one budget of steps, so only a lone one is sure to go as it did before.
        passed = facts.passed if len(needs) == 1 and not needs[0].lookup else None
        check = None
        for need in needs:
            names = objects(need, arguments, most)
            passed = passed if len(names) == 1 else None
            if passed is not None and (user.id, need.relation, names[0]) in passed:
                return None
            check = check or _checker(state, facts, user, arguments)
            for name in names:
                extra = lookups.get(lookup_key(need, name)) if need.lookup else ()
                if extra is None:
                    return Refusal("host_unavailable", f"the lookup for {name} did not answer")
                related = check(need.relation, name, extra_tuples=extra)
                if questions is not None:
                    questions.append(Question(user.id, need.relation, name, arguments, extra))
                if not related:
                    return Refusal("relation", f"{user.id} is not {need.relation} of {name}")
        if passed is not None:
            if len(passed) >= MOST_PASSED:
                passed.clear()
            passed.add((user.id, need.relation, name))
    except Unnamed as error:
        return error.refusal
    except RelationError as error:
        return Refusal("relation_error", str(error))
    return None


def _checker(
    state: State, facts: Facts, user: Principal, params: Mapping[str, Any]
) -> Callable[..., Decision]:
    graph, now = under_rules(state, facts.graph), moment(state.now)
    if state.rules.shares_relation_checks:
        return graph.checker(user.id, params=params, now=now).check
    return partial(graph.check, user.id, params=params, now=now)


def under_rules(state: State, graph: Snapshot) -> Snapshot:
    return graph if state.rules.reads_any_as_double else graph.with_integers()


def never_related(
    state: State, facts: Facts, user: Principal, needs: Iterable[RelatedSpec]
) -> Refusal | None:
    """For the filter: why no arguments could give a user these relations."""
    for need in needs:
        if need.lookup:  # the host may know of any tuple
            continue
        ask = partial(_ask_for_filter, state, facts, user, need)
        if refusal := facts.filter_answers.get(need.relation, need.object, ask):
            return refusal
    return None


def _ask_for_filter(state: State, facts: Facts, user: Principal, need: RelatedSpec) -> Refusal | None:
    if facts.passed and (user.id, need.relation, need.object) in facts.passed:
        return None
    graph, now = under_rules(state, facts.graph), moment(state.now)
    any_object = bool(template_fields(need.object))
    target = _type_of(need) if any_object else need.object
    try:
        if state.rules.shares_relation_checks:
            checker = graph.checker(user.id, now=now)
            possible = (checker.check_any if any_object else checker.could)(need.relation, target)
        else:
            possible = (graph.check_any if any_object else graph.could)(
                user.id, need.relation, target, now=now
            )
    except TooDeep as error:
        if state.rules.shares_relation_checks:
            return Refusal("relation_error", str(error))
        possible = False
    except RelationError:
        possible = False
    where = f"any {target}" if any_object else target
    return None if possible else Refusal("relation", f"{user.id} is not {need.relation} of {where}")


def _type_of(need: RelatedSpec) -> str:
    return need.object.partition(":")[0]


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
            choices.append(_ids(name, arguments.get(name), separator, encode=need.encode))
    if (count := math.prod(map(len, choices))) > most:
        rule = f"a call may name at most {most} objects"
        raise Unnamed("limit", f"{rule} (Limits.max_objects)", rule)
    room = MAX_NAME_CHARACTERS * max(most, 1000)
    if sum(sum(map(len, ids)) * (count // len(ids)) for ids in choices) > room:
        rule = f"the objects that a call names may take at most {room} characters in all"
        raise Unnamed("limit", rule, rule)
    return ["".join(parts) for parts in product(*choices)]


def _ids(name: str, value: Any, separator: str, *, encode: bool) -> list[str]:
    items = value if isinstance(value, list) and value else [value]
    if any(type(item) not in (str, int) for item in items):
        raise Unnamed("relation", f"the value of {name} names no object")
    ids = [encode_id(str(item)) if encode else str(item) for item in items]
    for id in ids:
        # The first separator must be the one that follows the id: "x-" before "--" would end early.
        ends_early = separator and f"{id}{separator}".find(separator) < len(id)
        if not id or ends_early:
            raise Unnamed("relation", f"the value of {name} names no object")
        if not encode and not valid_id(id):
            fix = "for ids with spaces, ':' or '#', use Related(..., encode=True)"
            raise Unnamed("relation", f"the value of {name} names no object; {fix}")
    return list(dict.fromkeys(ids))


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
