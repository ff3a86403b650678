"""The work of `counterfoil relations`."""

import json
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from textwrap import indent
from typing import Any, NamedTuple

from counterfoil.orchestrator.cli.inputs import instant, span
from counterfoil.orchestrator.cli.operating import (
    app_log,
    application,
    count,
    line,
    progress,
    say,
    tenant_name,
)
from counterfoil.orchestrator.cli.output import compact, complain, print_json
from counterfoil.orchestrator.cli.sources import open_log
from counterfoil.orchestrator.core.related import moment
from counterfoil.orchestrator.errors import BadRequest, NotFound
from counterfoil.orchestrator.log.codec import decode
from counterfoil.orchestrator.log.log import Log
from counterfoil.orchestrator.log.records import RELATIONS, RelationsChanged
from counterfoil.orchestrator.runtime.relations import Tenants
from counterfoil.relations import Graph, RelationError
from counterfoil.relations.changes import Change, read_model
from counterfoil.relations.files import load_files, run_tests
from counterfoil.relations.snapshot import Snapshot

Loan = tuple[str, str, str, str]


async def _change(
    plan: Callable[[Graph, datetime], Change],
    name: str,
    app: str | None,
    db: str | None,
    keys: Path | None,
    *,
    has_model: bool = False,
) -> tuple[Change, int]:
    """Only a model can be the first thing in a database or a tenant."""
    name, planned, model = tenant_name(name), Change(), None
    async with AsyncExitStack() as stack:
        if app:
            loaded = application(app, db, keys, write=True, create=True)
            model = None if (text := loaded._setup.relation_model) is None else read_model(text)
            log = await stack.enter_async_context(app_log(loaded, create=True))
        else:
            log = await stack.enter_async_context(open_log(db, keys, write=True, create=has_model))
        tenant, now = await Tenants(log, model).use(name), log.now()
        if not await tenant.refresh() and not has_model:
            raise await _no_model(log, name)

        def remembered(graph: Graph) -> Change:
            nonlocal planned
            return (planned := plan(graph, moment(now)))

        revision = await tenant.change(remembered, now)
    return planned, revision


async def _no_model(log: Log, name: str) -> NotFound:
    others = [info.name.removeprefix(RELATIONS) for info in await log.store.streams(RELATIONS, limit=10)]
    hint = f", or give --tenant, such as {', '.join(others)}" if others else ""
    return NotFound(f"Tenant {name!r} has no relation model in {log.store.location}. Load one{hint}.")


async def load(files: list[Path], tenant: str, app: str | None, db: str | None, keys: Path | None) -> None:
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
            (lambda _, now: ready.model_copy(update={"at": now})) if ready else plan,
            tenant,
            app,
            db,
            keys,
            has_model=model is not None,
        )
    what = f"{'a model and ' if model else ''}{count(len(change.write), 'tuple')}"
    say(f"Loaded {what} into tenant {tenant}, as revision {revision}.")


async def lend(
    loan: Loan, expires: str, depth: int, tenant: str, app: str | None, db: str | None, keys: Path | None
) -> None:
    def plan(graph: Graph, now: datetime) -> Change:
        length = span(expires)
        until = instant(expires, "--expires", "a span such as 8h or 14d") if length is None else now + length
        return graph.plan_lend(*loan, expires=until, depth=depth, now=now)

    change, revision = await _change(plan, tenant, app, db, keys)
    say(f"{change.lend[0]}. Revision {revision}.")


async def withdraw(loan: Loan, tenant: str, app: str | None, db: str | None, keys: Path | None) -> None:
    change, revision = await _change(
        lambda graph, now: graph.plan_withdraw(*loan, now=now), tenant, app, db, keys
    )
    for lender, borrower, relation, object in change.withdraw:
        say(f"{borrower} no longer has {relation} on {object} from {lender}.")
    say(f"Withdrew {count(len(change.withdraw), 'loan')}. Revision {revision}.")


class Asked(NamedTuple):
    graph: Snapshot
    now: datetime
    params: dict[str, Any]


async def asked(name: str, at: str | None, params: str, db: str | None) -> Asked:
    """Loans and conditions go by the time in `at`, or by when its revision was written."""
    try:
        values = json.loads(params)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise BadRequest("""--params takes a JSON object, such as '{"amount": 50}'.""")
    async with open_log(db) as log:
        tenant, now = log.tenant(tenant_name(name)), moment(log.now())
        if not await tenant.refresh(trusted=False):
            raise await _no_model(log, name)
        if at is None:
            return Asked(tenant.graph.at(), now, values)
        if not (at.isdecimal() and len(at) < 19):
            now = instant(at, "--at", "a revision")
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
        say(decision.explain())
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
    if lines := [*names, *(f"but not {name}" for name in names.excluded)]:
        say("\n".join(lines))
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
            say(line(f"  line {failure.line}, {failure.test}: {failure.question}"))
            say(indent(f"expected {compact(failure.expected)}, got {got}\n{failure.detail}", "    "))
    failed, unread = sum(len(r["failures"]) for r in results), sum(bool(r["error"]) for r in results)
    if json:
        print_json(results)
    else:
        skipped = f"; {count(unread, 'file')} could not be run" if unread else ""
        say(f"{sum(r['passed'] for r in results):,} passed, {failed:,} failed{skipped}.", "bold")
    return 2 if unread else 1 if failed else 0
