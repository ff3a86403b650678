"""What is particular to a server: logins, lost connections and restarts."""

import asyncio
import signal
import traceback
from contextlib import asynccontextmanager, suppress

import pytest

from counterfoil.store import EMPTY, Conflict, Store, StoreError, chain
from tests.servers import PASSWORD
from tests.store.helpers import bodies, head_of, process, put, sql

pytestmark = pytest.mark.anyio

asyncpg = pytest.importorskip("asyncpg", reason='needs asyncpg: pip install ".[postgres]"')


@pytest.fixture
def kind():
    return "postgres"


class Network:
    """Relays to the server, and can cut the connection that carries the marked write."""

    MARK = b"the marked write"

    def __init__(self, port):
        self.port, self.lose, self.down, self.meanwhile = port, None, False, None
        self.relays = []

    async def relay(self, client_in, client_out):
        self.relays.append(asyncio.current_task())
        server_in, server_out = await asyncio.open_connection("127.0.0.1", self.port)
        lose = None

        async def up():
            nonlocal lose
            while not self.down and (data := await client_in.read(2**16)):
                if self.lose and self.MARK in data:
                    lose, self.lose = self.lose, None
                    if lose == "request":
                        return
                server_out.write(data)

        async def down():
            while (data := await server_in.read(2**16)) and not lose:
                client_out.write(data)

        pumps = [asyncio.create_task(up()), asyncio.create_task(down())]
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        for pump in pumps:
            pump.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)
        if lose and self.meanwhile:
            await self.meanwhile()
        for out in client_out, server_out:
            out.close()
            with suppress(OSError):
                await out.wait_closed()


@asynccontextmanager
async def through_a_network(server, location, **options):
    network = Network(server.port)
    async with await asyncio.start_server(network.relay, "127.0.0.1", 0) as listener:
        url = location.replace(f":{server.port}/", f":{listener.sockets[0].getsockname()[1]}/")
        async with Store(url, **options) as store:
            yield store, network
        await asyncio.gather(*network.relays)


@pytest.mark.parametrize("lose", ["request", "reply"])
async def test_a_write_on_a_lost_connection_happens_once(lose, server, location):
    async with through_a_network(server, location) as (store, network):
        network.lose = lose
        same = put("a", Network.MARK, seal=b"s")
        outcomes = await asyncio.gather(
            store.append(same),
            store.append(same),
            store.append(put("b", b"1"), put("b", b"2", after=head_of(b"1"))),
            store.append(put("c", state="no records")),
            return_exceptions=True,
        )
        assert network.lose is None
        assert [type(outcome) for outcome in outcomes] == [type(None), Conflict, type(None), type(None)]
        assert (await bodies(store, "a"), await bodies(store, "b")) == ([Network.MARK], [b"1", b"2"])


async def test_a_write_whose_reply_was_lost_is_recognised_after_others_followed_it(store, server, location):
    async with through_a_network(server, location) as (flaky, network):
        network.lose = "reply"
        network.meanwhile = lambda: store.append(put("a", b"next", after=head_of(Network.MARK)))
        await flaky.append(put("a", Network.MARK, seal=b"mine"))
    assert await bodies(store, "a") == [Network.MARK, b"next"]


@pytest.mark.parametrize("rivals_body", [b"other", Network.MARK])
async def test_a_rivals_write_is_not_mistaken_for_a_lost_one(rivals_body, store, server, location):
    async with through_a_network(server, location) as (flaky, network):
        network.lose = "request"
        network.meanwhile = lambda: store.append(put("a", rivals_body, seal=b"theirs"))
        with pytest.raises(Conflict):
            await flaky.append(put("a", Network.MARK, seal=b"mine"))


async def test_a_rivals_equal_record_in_one_stream_does_not_vouch_for_the_others(store, server, location):
    async with through_a_network(server, location) as (flaky, network):
        network.lose = "request"
        network.meanwhile = lambda: store.append(
            put("account", b"charge"), put("account", b"next", after=head_of(b"charge"))
        )
        with pytest.raises(Conflict):
            await flaky.append(put("run", Network.MARK), put("account", b"charge"))
    assert await bodies(store, "run") == []


async def test_an_outcome_that_cannot_be_learned_is_called_unknown(server, location):
    async with through_a_network(server, location, timeout=0.2) as (store, network):

        async def go_down():
            network.down = True

        network.lose, network.meanwhile = "reply", go_down
        with pytest.raises(StoreError, match="may or may not have been kept"):
            await store.append(put("a", Network.MARK))
        with pytest.raises(StoreError, match="can't be reached"):
            await store.append(put("b", b"1"))
        network.down = False
        assert await bodies(store, "a") == [Network.MARK]


async def test_appends_and_locks_carry_on_through_a_crash_of_the_server(store, server, location):
    async def run(name):
        head, more = EMPTY, 3
        while more := more - restart.done():
            await store.append(put(name, b"x", after=head))
            head = chain(head, b"x")
            assert await store.head(name) == head
        assert len(await bodies(store, name)) == head.seq

    await store.append(put("before", b"1"))
    held, released = await store.try_lock("held"), await store.try_lock("released")
    restart = asyncio.create_task(server.restart())
    await asyncio.gather(restart, *(run(f"run/{n}") for n in range(20)))
    await released.release()
    assert await store.try_lock("new")
    async with Store(location) as other:
        assert await other.try_lock("released")
        assert await other.try_lock("held") is None
        await held.release()
        assert await other.try_lock("held")


@pytest.mark.long
@pytest.mark.parametrize("rival_is", ["waiting", "new"])
async def test_a_live_holder_keeps_its_lock_through_a_restart_and_a_dead_one_does_not(
    rival_is, server, location, monkeypatch
):
    monkeypatch.undo()  # the real grace
    code = """
        async with Store(location) as store:
            print(bool(await store.try_lock(arguments[0])), flush=True)
            await asyncio.Future()
    """
    async with (
        Store(location) as rival,
        process(code, location, "live") as live,
        process(code, location, "dead") as dead,
    ):
        assert await live.stdout.readline() == await dead.stdout.readline() == b"True\n"
        assert await rival.try_lock("live") is None
        live.send_signal(signal.SIGSTOP)  # so that the rival is back first
        await asyncio.to_thread(server.stop)
        dead.kill()
        await asyncio.to_thread(server.start)
        async with Store(location) as newcomer:
            asker = rival if rival_is == "waiting" else newcomer
            attempts = asyncio.gather(asker.try_lock("live"), asker.try_lock("dead"))
            await asyncio.wait([attempts], timeout=0.5)
            live.send_signal(signal.SIGCONT)
            assert [bool(lock) for lock in await attempts] == [False, True]


async def test_an_idle_holder_takes_its_lock_again_when_its_connection_is_cut(store, location):
    holders = "SELECT pid FROM pg_locks WHERE locktype = 'advisory'"
    assert await store.try_lock("held")
    [(first,)] = await sql(location, holders)
    await sql(location, f"SELECT pg_terminate_backend({first})")
    async with asyncio.timeout(20):
        while await sql(location, holders) in ([], [(first,)]):
            pass
    async with Store(location) as other:
        assert await other.try_lock("held") is None


async def test_a_scrub_that_the_server_skipped_is_reported(store, server, location):
    [(schema,)] = await sql(location, "SELECT current_schema()")
    role = f"writer_{schema}"
    for statement in (
        f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'",
        f"ALTER ROLE {role} SET client_min_messages = error",
        f"GRANT USAGE ON SCHEMA {schema} TO {role}",
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role}",
    ):
        await sql(location, statement)
    await store.append(put("a", b"secret"))
    async with Store(location.replace("//counterfoil:", f"//{role}:")) as writer:
        await writer.replace(put("a", b"tombstone", after=head_of(b"secret")))
        with pytest.raises(StoreError, match=r"was not scrubbed.*role that owns"):
            await writer.scrub()
    await store.scrub()


async def test_a_row_that_changes_while_a_commit_waits_for_it_is_judged_again(store, location):
    await store.append(put("a", b"1"), put("b", b"1"))
    rival = await asyncpg.connect(location)
    async with rival.transaction():
        await rival.execute("UPDATE counterfoil_streams SET seq = 2 WHERE name = 'a'")
        await rival.execute("UPDATE counterfoil_streams SET state = 'theirs' WHERE name = 'b'")
        appends = [store.append(put(name, b"2", after=head_of(b"1"))) for name in "ab"]
        outcomes = asyncio.gather(*appends, return_exceptions=True)
        while not await rival.fetch("SELECT FROM pg_locks WHERE NOT granted"):
            pass
    await rival.close()
    assert [type(outcome) for outcome in await outcomes] == [Conflict, type(None)]
    assert (await store.read("b")).state == "theirs"


async def test_a_locked_table_fails_appends_clearly(location):
    async with Store(location, timeout=0.1) as store:
        rival = await asyncpg.connect(location)
        await rival.execute("BEGIN; LOCK counterfoil_events")
        with pytest.raises(StoreError, match="locked by another connection"):
            await store.append(put("a", b"1"))
        await rival.execute("ROLLBACK")
        await rival.close()
        await store.append(put("a", b"1"))


async def test_a_full_lock_table_names_the_setting_and_leaks_nothing(store):
    attempts = []
    while not any(isinstance(attempt, StoreError) for attempt in attempts[-1:]):
        names = range(len(attempts), len(attempts) + 2000)
        attempts += await asyncio.gather(*(store.try_lock(str(n)) for n in names), return_exceptions=True)
    assert "max_locks_per_transaction" in str(attempts[-1])
    held = [lock for lock in attempts if not isinstance(lock, StoreError)]
    assert await store._db.fetch("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == [
        (len(held),)
    ]


async def test_the_hosts_own_tables_and_migrations_are_left_alone(server):
    url = server.new_database()
    await sql(url, "CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num")
    async with Store(url) as store:
        await store.append(put("a", b"1"))
    assert await sql(url, "SELECT * FROM alembic_version") == [("theirs",)]


async def test_a_table_of_our_name_that_is_not_ours_is_refused(location):
    await sql(location, "CREATE TABLE counterfoil_events (id int)")
    with pytest.raises(StoreError, match="not ours"):
        await Store(location).open()
    tables = await sql(location, "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    assert tables == [("counterfoil_events",)]


async def test_no_failure_to_connect_shows_the_password(server, caplog):
    caplog.set_level("DEBUG")
    url = server.url()
    for wrong, message in [
        (url.replace(PASSWORD, PASSWORD * 2), "refused the login"),
        (server.url("absent"), "Create the database"),
        (url.replace(str(server.port), "port"), "not valid"),
        (f"{url}&password=x&{PASSWORD}", "not valid"),
        (url.replace("disable", PASSWORD), "not valid"),
    ]:
        with pytest.raises(StoreError, match=message) as caught:
            await Store(wrong).open()
        assert PASSWORD not in "".join(traceback.format_exception(caught.value)) + caplog.text
