"""What an operator does from the shell, done from Python."""

from datetime import UTC, datetime, timedelta

import pytest

from counterfoil.agents import DefinitionError
from counterfoil.credentials import Keys, Principal
from counterfoil.orchestrator import BadRequest, Call, Gone, NotFound, Orchestrator
from counterfoil.store import StoreError
from tests.operations.support import READS, REFUND, cli, contents, delete, utility
from tests.world import ANN, ANNS_ORDERS, BOSS, QUERY, Clock, rewrite

pytestmark = pytest.mark.anyio


async def test_calls_are_found_and_paged(log):
    async with utility(log) as app:
        denied, allowed = await app.calls()
        assert isinstance(denied, Call) and (denied.run_id, denied.reason) == ("solo", "relation")
        assert (allowed.arguments, allowed.objects, allowed.reason) == ({"order_id": 7}, ("order:7",), None)
        assert (await app.get("solo")).events[denied.seq - 1].type == "call.denied"
        for filters, expected in [
            ({"object": "order:9"}, [denied]),
            ({"allowed": True, "user": ANN, "tool": "get_water_order"}, [allowed]),
            ({"reason": "relation", "agent": "clerk"}, [denied]),
            ({"session": "chat"}, []),
            ({"user": Principal("user:ann", tenant="acme")}, []),
            ({"limit": 1}, [denied]),
            ({"limit": None, "before": denied.cursor}, [allowed]),
        ]:
            assert await app.calls(**filters) == expected, filters
        for bad in {"limit": 0}, {"allowed": "yes"}, {"object": 9}, {"before": denied}:
            with pytest.raises(BadRequest):
                await app.calls(**bad)


async def test_a_call_is_explained_from_the_log_or_a_file(log):
    async with utility(log) as app:
        [denied] = await app.calls(allowed=False)
        explanation = await app.explain(denied.run_id, denied.id)
        assert [check.kind for check in explanation.checks if check.passed is False] == ["relation"]
        with pytest.raises(NotFound, match="no call"):
            await app.explain("solo", "g9-9-9")
        await app.export("solo", path := log.with_name("solo.json"))
    assert await utility().explain(path, denied.id) == explanation


async def test_a_checkpoint_lets_verify_find_a_deleted_run(log):
    async with utility(log) as app:
        line = await app.checkpoint()
        (kept := log.with_name("kept.txt")).write_text(f"{line}\n{line}\n")
        report = await app.verify(checkpoint=line)
        assert (report.ok, report.findings, report.keys, report.checkpoint) == (True, [], "outside", 1)
        delete(log, "run/solo")
        delete(log, "checkpoint/1")
        assert (await app.verify()).ok
        for given in line, f"{line}\n{line}", kept, str(kept):
            report = await app.verify(checkpoint=given)
            assert not report and not report.ok
            assert {finding.stream for finding in report.findings} == {"checkpoint/1"}


async def test_verify_goes_by_the_orchestrators_keys_unless_told_otherwise(log):
    planted = Keys.generate()
    published = {"type": "key.published", "v": 1, "at": 0, "jwk": planted.jwks()["keys"][0]}
    rewrite(log, "keys", lambda events: events.append(published), keys=planted)
    async with utility(log) as app:
        assert [finding.stream for finding in (await app.verify("solo")).findings] == ["keys"]
        report = await app.verify(keys="log")
        assert (report.ok, report.keys) == (True, "log")
        assert len((await app.verify(keys=planted)).findings) > 3
        with pytest.raises(BadRequest, match="from_jwks"):
            await app.verify(keys=planted.jwks())


async def test_an_exported_file_is_verified_and_viewed_with_no_database(log):
    async with utility(log) as app:
        await app.export("solo", path := log.with_name("solo.json"))
        page, keys = await app.view("solo"), Keys.from_jwks(await app.jwks())
    assert (await cli("view", "solo", "-o", log.with_name("solo.html"), "--db", log)).code == 0
    assert page == log.with_name("solo.html").read_text() == await utility().view(path)
    assert (await utility().verify(path, keys=keys)).ok
    path.write_text(path.read_text().replace("order:9", "order:8"))
    assert "was edited" in (await utility().verify(path)).findings[0].problem


async def test_erasing_selects_by_user_and_age_and_keeps_what_is_unfinished(db):
    async with utility(db, clock=(clock := Clock())) as app:
        await app.run("Old secret", user=ANN, session="chat", run_id="old")
        await app.run("Abroad", user=Principal("user:ann", tenant="acme"), run_id="abroad")
        await app.run(REFUND, user=ANN, run_id="waits")
        clock.advance(days=2)
        await app.run("New", user=ANN, run_id="new")
        assert (await app.erase(user="user:ann", dry_run=True)).runs == ["new", "abroad", "old"]
        with pytest.raises(BadRequest, match="Not confirmed"):
            await app.erase(user=ANN, confirm=lambda planned: len(planned.runs) < 2)
        done = await app.erase(user=ANN, older_than=timedelta(days=1))
        assert (done.runs, [kept.run for kept in done.kept]) == (["old"], ["waits"])
        with pytest.raises(Gone):
            await app.get("old")
        assert (await app.verify()).ok and len(await app.runs()) == 3
        assert not any(b"Old secret" in data for data in contents(db.parent).values())


@pytest.mark.parametrize(
    "age", [None, 90, timedelta(days=-1), datetime(2030, 1, 1, tzinfo=UTC).replace(tzinfo=None)]
)
async def test_erasing_refuses_what_might_select_everything(log, age):
    async with utility(log) as app:
        with pytest.raises(BadRequest, match="older_than="):
            await app.erase(older_than=age)
        assert len(await app.runs()) == 3


async def test_offers_write_nothing_and_leave_later_runs_their_model(db):
    user = Principal("user:ann", {QUERY}, "acme")
    async with utility(db) as app:
        [clerk] = (await app.offers(user)).agents
        assert {item.name: item.reason for item in clerk.hidden}["get_water_order"] == "relation"
        assert (await app.verify()).events == 0
        await app.relations.tenant("acme").write(ANNS_ORDERS)
        assert "get_water_order" in (await app.offers(user)).agents[0].tools
        assert len((await app.run(READS, user=user)).calls) == 1


async def test_without_agents_a_log_is_read_and_answered_but_nothing_runs(db):
    async with utility(db) as app:
        [pending] = (await app.run(REFUND, user=ANN, run_id="r")).pending
    async with Orchestrator(store=db) as auditor:
        assert await auditor.approvals(by=BOSS) == [pending]
        assert (await auditor.approve("r", pending.id, by=BOSS)).status == "queued"
        assert (await auditor.replay("r")).identical and not (await auditor.what_if("r")).flips
        for refused in auditor.run("Hi"), auditor.recover(), auditor.replay("r", against_code=True):
            with pytest.raises(BadRequest, match="has no agent"):
                await refused


async def test_without_agents_no_log_is_made(db):
    with pytest.raises(StoreError, match="There is no store"):
        await Orchestrator(store=db).__aenter__()
    with pytest.raises(DefinitionError, match="no agent"):
        await Orchestrator().__aenter__()
    assert contents(db.parent) == {}


async def test_a_runs_id_wins_over_a_file_that_does_not_exist(db, monkeypatch):
    monkeypatch.chdir(db.parent)
    async with utility(db) as app:
        await app.run("Hi", user=ANN, run_id="x.json")
        assert (await app.replay("x.json")).identical and (await app.what_if("x.json")).runs == 1
        assert "x.json" in await app.view("x.json") and (await app.verify("x.json")).ok
        with pytest.raises(NotFound, match=r"no file y\.json"):
            await app.replay("y.json")
    for words in "replay", "replay --without *:*:*", "verify", "show", "show --at 1", "view -o page.html":
        assert (await cli(*words.split(), "x.json", "--db", db)).code == 0, words
        for store in db, "missing.db":
            assert "no file y.json" in (await cli(*words.split(), "y.json", "--db", store)).err
    db.with_name("x.json").write_text("{}")
    assert "not an exported run" in (await cli("replay", "x.json", "--db", db)).err
    assert (await cli("replay", "x.", "--db", db)).code == 0
