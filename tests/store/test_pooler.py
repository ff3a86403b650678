"""PostgreSQL behind a real PgBouncer."""

import asyncio
from contextlib import aclosing, contextmanager

import pytest

from counterfoil.agents import Agent
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Orchestrator
from counterfoil.store import Entry, Store, StoreError, copy, watcher
from tests.servers import temporary_pgbouncer
from tests.store.helpers import bodies, head_of, process, put, sql

pytestmark = [pytest.mark.anyio, pytest.mark.long]


@pytest.fixture
def kind():
    return "postgres"


@contextmanager
def pooled(server, location, **settings):
    with temporary_pgbouncer(server, **settings) as port:
        yield location.replace(f":{server.port}/", f":{port}/")


async def test_everything_works_in_session_mode(server, location, monkeypatch):
    monkeypatch.setattr(watcher, "FALLBACK_SECONDS", 3600)
    with pooled(server, location) as url:
        async with Store(url) as store, Store(url) as other, aclosing(other.watch("")) as changes:
            assert [await anext(changes), await anext(changes)] == [None, None]
            await store.append(put("a", Entry(b"1", (("k", "v"),))))
            assert await anext(changes) == {"a"}
            assert len(await other.find([("k", "v")])) == 1
            lock = await store.try_lock("run")
            assert await other.try_lock("run") is None
            await lock.release()
            assert await other.try_lock("run")
            await store.replace(put("a", b"2", after=head_of(b"1")))
            await store.scrub()
            async with Store(":memory:") as backup:
                await copy(store, backup)
                assert await bodies(backup, "a") == [b"2"]
    assert await sql(location, "SELECT name FROM counterfoil_streams") == [("a",)]  # in the URL's schema


async def test_a_run_is_made_and_replayed_in_session_mode(server, location, tmp_path):
    agent = Agent("clerk", model=ScriptedModel(["Done."]))
    with pooled(server, location) as url:
        async with Orchestrator(agent, store=url, keys=tmp_path / "keys") as app:
            run = await app.run("Check order 7")
            assert run.output == "Done."
            assert (await app.replay(run.id)).identical


async def test_a_killed_clients_lock_does_not_stay_in_the_pool(server, location):
    code = """
        async with Store(location) as store:
            print(bool(await store.try_lock("run")), flush=True)
            await asyncio.Future()
    """
    with pooled(server, location) as url:
        async with Store(url) as store, process(code, url) as holder, asyncio.timeout(60):
            assert await holder.stdout.readline() == b"True\n"
            assert await store.try_lock("run") is None
            holder.kill()
            while not await store.try_lock("run"):
                pass


async def test_a_lock_is_kept_through_a_restart_of_the_server_behind_the_pooler(server, location):
    with pooled(server, location, server_login_retry=0.2) as url:
        async with Store(url) as holder, Store(url) as rival:
            assert await holder.try_lock("run")
            assert await rival.try_lock("run") is None
            await server.restart()
            assert await rival.try_lock("run") is None
            await holder.append(put("a", b"1"))


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "transaction", "default_pool_size": 1},
        {"pool_mode": "transaction", "server_round_robin": 1, "min_pool_size": 3},
        {"pool_mode": "statement"},
    ],
    ids=str,
)
async def test_a_pooler_that_shares_sessions_is_refused_and_left_as_it_was(settings, server, location):
    with pooled(server, location, **settings) as url:
        for _ in range(3):
            with pytest.raises(StoreError, match="pool_mode=session"):
                await Store(url).open()
        assert await sql(url.partition("&")[0], "SHOW enable_seqscan") == [("on",)]
    assert await sql(location, "SELECT FROM pg_tables WHERE schemaname = current_schema()") == []


async def test_a_pool_with_no_session_to_spare_fails_in_time(server, location):
    with (
        pooled(server, location, default_pool_size=1) as url,
        pytest.raises(StoreError, match="sessions to spare"),
    ):
        await Store(f"{url}&connect_timeout=1").open()
