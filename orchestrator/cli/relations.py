"""Loading, asking and testing a tenant's relation graph."""

import json
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from counterfoil.credentials import Principal
from counterfoil.orchestrator.cli.options import Place, instant
from counterfoil.orchestrator.cli.output import complain, print_json, print_lines, progress, safe, say
from counterfoil.orchestrator.cli.sources import application, log_of, open_log
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.errors import BadRequest, NotFound
from counterfoil.orchestrator.log.codec import decode
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RELATIONS, RelationsChanged
from counterfoil.orchestrator.operations.words import compact, count
from counterfoil.orchestrator.runtime.relations import Tenants
from counterfoil.relations import Graph, RelationError
from counterfoil.relations.changes import Change, read_model
from counterfoil.relations.files import load_files, run_tests
from counterfoil.relations.snapshot import Snapshot

Loan = tuple[str, str, str, str]


async def _change(
    place: Place, name: str, plan: Callable[[Graph, datetime], Change], *, has_model: bool = False
) -> tuple[Change, int]:
    """Only a model can be the first thing in a database or a tenant."""
    name, planned = _tenant(name), Change()
    setup = application(place, write=True, create=True)._setup if place.app else None
    model = read_model(setup.relation_model) if setup and setup.relation_model is not None else None
    async with log_of(setup, create=True) if setup else open_log(place, write=True, create=has_model) as log:
        tenant, now = await Tenants(log, model).use(name), log.now()
        if not await tenant.refresh() and not has_model:
            raise await _no_model(log, name)

        def remembered(graph: Graph) -> Change:
            nonlocal planned
            return (planned := plan(graph, moment(now)))

        revision = await tenant.change(remembered, now)
    return planned, revision


def _tenant(name: str) -> str:
    return Principal("user:any", tenant=name).tenant


async def _no_model(log: Log, name: str) -> NotFound:
    others = [info.name.removeprefix(RELATIONS) for info in await log.store.streams(RELATIONS, limit=10)]
    hint = f", or give --tenant, such as {', '.join(others)}" if others else ""
    return NotFound(f"Tenant {name!r} has no relation model in {log.store.location}. Load one{hint}.")


async def load(place: Place, tenant: str, files: list[Path]) -> None:
    with progress() as bar:
        model, tuples = load_files(bar.track(files, description="Reading files"))
        if model is None and not tuples:
            raise BadRequest(f"There is neither a model nor a tuple in {', '.join(map(str, files))}.")

        def plan(graph: Graph, now: datetime | None) -> Change:
            return graph.plan(model=model, write=bar.track(tuples, description="Checking tuples"), now=now)

        # With a model of their own the files are judged first, so that a refusal makes no database.
        ready = model and plan(Graph(), None)
        bar.add_task("Writing", total=None)
        change, revision = await _change(
            place,
            tenant,
            (lambda _, now: ready.model_copy(update={"at": now})) if ready else plan,
            has_model=model is not None,
        )
    what = f"{'a model and ' if model else ''}{count(len(change.write), 'tuple')}"
    say(f"Loaded {what} into tenant {tenant}, as revision {revision}.")


async def lend(place: Place, tenant: str, loan: Loan, expires: str, depth: int) -> None:
    def plan(graph: Graph, now: datetime) -> Change:
        return graph.plan_lend(*loan, expires=instant(expires, now, +1), depth=depth, now=now)

    change, revision = await _change(place, tenant, plan)
    say(f"{change.lend[0]}. Revision {revision}.")


async def withdraw(place: Place, tenant: str, loan: Loan) -> None:
    change, revision = await _change(place, tenant, lambda graph, now: graph.plan_withdraw(*loan, now=now))
    for lender, borrower, relation, object in change.withdraw:
        say(f"{borrower} no longer has {relation} on {object} from {lender}.")
    say(f"Withdrew {count(len(change.withdraw), 'loan')}. Revision {revision}.")


class Asked(NamedTuple):
    graph: Snapshot
    now: datetime
    params: dict[str, Any]


async def asked(place: Place, name: str, at: str | None, params: str) -> Asked:
    """Loans and conditions go by the time in `at`, or by when its revision was written."""
    try:
        values = json.loads(params)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise BadRequest("""--params takes a JSON object, such as '{"amount": 50}'.""")
    async with open_log(place) as log:
        tenant, now = log.tenant(_tenant(name)), moment(log.now())
        if not await tenant.refresh(trusted=False):
            raise await _no_model(log, name)
        if at is None:
            return Asked(tenant.graph.at(), now, values)
        if not (at.isdecimal() and len(at) < 19):
            now = instant(at, now, wanted="a revision or a time")
            return Asked(tenant.graph.at(tenant.graph.revision_at(now)), now, values)
        if (graph := tenant.graph.at(int(at))).revision:
            event = decode((await log.store.read(RELATIONS + name, graph.revision - 1)).records[0].body)
            assert isinstance(event, RelationsChanged)
            now = event.change.at or now
        return Asked(graph, now, values)


def check(asked: Asked, user: str, relation: str, object: str, *, json: bool) -> bool:
    decision = asked.graph.check(user, relation, object, params=asked.params, now=asked.now)
    if json:
        proof = decision.proof
        print_json(
            {
                "allowed": decision.allowed,
                "revision": decision.revision,
                "at": asked.now,
                "tuples": [item[:3] for item in proof.tuples],
                "loans": proof.loans,
                "explanation": decision.explain(),
            }
        )
    else:
        print_lines(map(safe, decision.explain().split("\n")))
    return decision.allowed


def listing(asked: Asked, user: str, relation: str, object: str, limit: int | None, *, json: bool) -> None:
    graph, now, params = asked
    if (":" in user) == (":" in object):
        raise BadRequest(
            "Give a type at one end: `user:ann viewer order` lists objects, `user viewer order:7` users."
        )
    if ":" in user:
        names = graph.list_objects(user, relation, object, params=params, now=now, limit=limit)
    else:
        names = graph.list_users(object, relation, user, params=params, now=now, limit=limit)
    if json:
        found = {"names": names, "excluded": names.excluded, "truncated": names.truncated}
        print_json({**found, "revision": graph.revision, "at": now})
        return
    print_lines(map(safe, [*names, *(f"but not {name}" for name in names.excluded)]))
    if names.truncated:
        say(f"There are more than these {limit}.", "yellow", stderr=True)


def test(files: list[Path], *, json: bool) -> int:
    """Gives the exit code. A file that can't be read doesn't stop the others."""
    results: list[dict[str, Any]] = []
    for path in files:
        try:
            outcomes = run_tests(path)
        except (RelationError, OSError) as error:
            complain(error)
            results.append({"file": str(path), "passed": 0, "failures": [], "error": str(error)})
            continue
        failures = [outcome for outcome in outcomes if not outcome.passed]
        passed = len(outcomes) - len(failures)
        results.append(
            {"file": str(path), "passed": passed, "failures": [*map(asdict, failures)], "error": None}
        )
        if json:
            continue
        say(f"{path}: {passed} of {len(outcomes)} passed", "red" if failures else "")
        for failure in failures:
            got = "an error" if failure.actual is None else compact(failure.actual)
            say(f"  line {failure.line}, {failure.test}: {failure.question}")
            say(f"    expected {compact(failure.expected)}, got {got}")
            print_lines(safe(f"    {line}") for line in failure.detail.splitlines())
    failed, unread = sum(len(r["failures"]) for r in results), sum(bool(r["error"]) for r in results)
    if json:
        print_json(results)
    else:
        skipped = f"; {count(unread, 'file')} could not be run" if unread else ""
        say(f"{sum(r['passed'] for r in results):,} passed, {failed:,} failed{skipped}.", "bold")
    return 2 if unread else 1 if failed else 0
