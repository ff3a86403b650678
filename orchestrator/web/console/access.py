"""Who can reach what, why, and what a change would have done. Each page is a form, and its answer."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from pydantic import ValidationError
from starlette.responses import Response

from counterfoil.credentials import Principal
from counterfoil.orchestrator.errors import BadRequest, NotFound
from counterfoil.orchestrator.web.console.visit import AUDIT, Visit
from counterfoil.relations import RelationError

MOST_NAMES = 200
MOST_FLIPS = 200
RUNS_TO_JUDGE = "100", "1000"


async def _page(visit: Visit, template: str, ask: Callable[[Visit], Awaitable[Any]]) -> Response:
    """A question that can't be answered comes back in its form, with the reason."""
    visit.require(AUDIT, "Looking into access")
    try:
        found = await ask(visit) if visit.request.query_params else None
    except (BadRequest, RelationError) as error:
        return visit.page(template, 400, found=None, error=str(error))
    except NotFound:  # its message names other tenants
        return visit.page(template, 400, found=None, error="Your tenant has no relation model yet.")
    return visit.page(template, found=found, error=None)


def _fields(visit: Visit, *names: str) -> list[str]:
    if empty := [name for name in names if visit.query(name) is None]:
        raise BadRequest(f"Fill in the {' and the '.join(empty)}.")
    return [visit.query(name) or "" for name in names]


def _params(visit: Visit) -> dict[str, Any]:
    try:
        params = json.loads(visit.query("params") or "{}")
    except (ValueError, RecursionError):
        params = None
    if not isinstance(params, dict):
        raise BadRequest('Write the parameters as a JSON object, such as {"amount": 50}.')
    return params


async def reach(visit: Visit) -> Response:
    return await _page(visit, "reach.html", _reach)


async def _reach(visit: Visit) -> dict[str, Any]:
    who, relation, what = _fields(visit, "user", "relation", "object")
    names = await visit.app.reach(
        who, relation, what, tenant=visit.user.tenant, params=_params(visit), limit=MOST_NAMES
    )
    return {"names": names, "field": "object" if ":" in who else "user"}


async def check(visit: Visit) -> Response:
    return await _page(visit, "check.html", _check)


async def _check(visit: Visit) -> dict[str, Any]:
    who, relation, what = _fields(visit, "user", "relation", "object")
    return asdict(await visit.app.prove(who, relation, what, tenant=visit.user.tenant, params=_params(visit)))


async def tools(visit: Visit) -> Response:
    return await _page(visit, "tools.html", _tools)


async def _tools(visit: Visit) -> Any:
    [who] = _fields(visit, "user")
    try:
        user = Principal(who, _words(visit, "permissions"), visit.user.tenant)
    except ValidationError:
        raise BadRequest("Write a user's id, such as user:ann.") from None
    return await visit.app.offers(user)


def _words(visit: Visit, name: str) -> list[str]:
    return (visit.query(name) or "").replace(",", " ").split()


async def what_if(visit: Visit) -> Response:
    return await _page(visit, "what_if.html", _what_if)


async def _what_if(visit: Visit) -> dict[str, Any]:
    add, remove, without = _tuple(visit, "add"), _tuple(visit, "remove"), _words(visit, "without")
    if not (add or remove or without):
        raise BadRequest("Name a tuple to add or to remove, or a permission to take away.")
    if (runs := visit.query("runs") or RUNS_TO_JUDGE[0]) not in RUNS_TO_JUDGE:
        raise BadRequest(f"The console judges the newest {' or '.join(RUNS_TO_JUDGE)} runs.")
    result = await visit.app.what_if(
        add=add,
        remove=remove,
        without=without,
        tenant=visit.user.tenant,
        user=visit.query("user"),
        limit=int(runs),
    )
    return {"result": result, "rows": [*result.flips, *result.unknown][:MOST_FLIPS]}


def _tuple(visit: Visit, name: str) -> list[tuple[str, str, str]]:
    match (visit.query(name) or "").split():
        case []:
            return []
        case [subject, relation, object]:
            return [(subject, relation, object)]
    raise BadRequest("A tuple is three words, such as user:ann viewer order:7.")
