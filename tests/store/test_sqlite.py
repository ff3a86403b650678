"""What is particular to a file."""

import asyncio
import os
import random
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from counterfoil.store import EMPTY, Entry, Store, StoreError, chain, label_digest
from tests.store.helpers import bodies, head_of, output, put, sql

pytestmark = pytest.mark.anyio

# Permissions mean nothing to root. What will be needed is imported while it can still be read.
AS_A_PLAIN_USER = """
        import concurrent.futures.thread, urllib.parse
        if os.geteuid() == 0:
            os.setuid(65534)
"""


@pytest.fixture
def kind():
    return "file"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def test_every_file_is_private(store, tmp_path):
    await store.append(put("a", b"1"))
    await store.try_lock("a")
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["runs.db", "runs.db-wal", "runs.db-shm", "runs.db-locks"], 0o600)


async def test_commits_are_synced_and_callers_share_them(store):
    writer, statements = store._db._writer, []
    settings = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
    assert writer.execute(settings).fetchall() == [("wal", 2)]
    writer.set_trace_callback(statements.append)
    await asyncio.gather(*(store.append(put(f"run/{n}", b"1")) for n in range(200)))
    assert statements.count("COMMIT") == 1


async def test_the_wal_is_folded_in_only_while_no_other_connection_can_commit(location, monkeypatch):
    """Up to SQLite 3.51.2, a commit at the start of a checkpoint can corrupt the file."""
    rival_commits = []

    def try_to_write(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(location, timeout=0)) as rival:
                try:
                    rival.execute("BEGIN IMMEDIATE")
                    rival_commits.append("possible")
                except sqlite3.OperationalError:
                    rival_commits.append("locked out")

    def traced(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_trace_callback(try_to_write)
        return db

    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", traced)
    async with Store(location) as store:
        assert store._db._writer.execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]
        for n in range(16):
            await store.append(put(f"run/{n}", bytes(2**20)))
            assert Path(f"{location}-wal").stat().st_size < 6 * 2**20
    assert rival_commits == ["locked out"] * 3


@pytest.mark.parametrize("what", ["text", "one byte", "database", "database in WAL", "marked", "newer"])
async def test_a_file_that_is_not_ours_is_left_untouched(what, location, tmp_path):
    if what == "newer":
        async with Store(location):
            pass
        await sql(location, "UPDATE counterfoil_version SET version_num = '9999'")
    elif what in ("text", "one byte"):
        Path(location).write_text("\n" if what == "one byte" else "name,amount\n" * 500)
    else:
        await sql(location, f"PRAGMA journal_mode={'WAL' if 'WAL' in what else 'DELETE'}")
        await sql(location, "PRAGMA application_id=7" if what == "marked" else "CREATE TABLE orders (id)")
    before = files(tmp_path)
    for read_only in False, True:
        with pytest.raises(
            StoreError, match="newer version" if what == "newer" else "not a Counterfoil store"
        ):
            await Store(location, read_only=read_only).open()
    assert files(tmp_path) == before


async def test_a_crashed_programs_wal_is_not_folded_into_its_file(location, tmp_path):
    code = """
        import sqlite3
        db = sqlite3.connect(location)
        db.executescript("PRAGMA journal_mode=WAL; CREATE TABLE orders (id)")
        os._exit(0)
    """
    await output(code, location)
    before = files(tmp_path)
    with pytest.raises(StoreError, match="not a Counterfoil store"):
        await Store(location).open()
    assert files(tmp_path) | {"runs.db-shm": b""} == before | {"runs.db-shm": b""}


async def test_an_empty_file_becomes_a_store_and_a_bad_path_is_named(tmp_path):
    (tmp_path / "empty").touch()
    async with Store(tmp_path / "empty") as store:
        assert len(store.id) == 32
    with pytest.raises(StoreError, match=r"absent/runs\.db can't be used.*folder exists"):
        await Store(tmp_path / "absent" / "runs.db").open()
    with pytest.raises(StoreError, match="not a Counterfoil store"):
        await Store(tmp_path).open()


async def test_a_reader_creates_nothing_and_sees_writers_come_and_go(location, tmp_path):
    async with Store(location) as writer:
        await writer.append(put("a", b"1"))
    before = files(tmp_path)
    async with Store(location, read_only=True) as reader:
        assert (await bodies(reader, "a"), len(await reader.streams(""))) == ([b"1"], 1)
        assert files(tmp_path) == before
        async with Store(location) as writer:
            await writer.append(put("b", b"2"))
        assert await bodies(reader, "b") == [b"2"]
        os.utime(location, (0, 0))  # a file that has long been at rest is read on one connection
        assert await bodies(reader, "a") + await bodies(reader, "b") == [b"1", b"2"]
        for name in "cd":
            async with Store(location) as writer:
                await writer.append(put(name, b"3"))
                assert await bodies(reader, name) == [b"3"]


@pytest.mark.parametrize("suffixes", [[""], ["", "-wal"], ["", "-wal", "-shm"]], ids=str)
async def test_a_read_only_copy_in_a_read_only_folder_can_be_read_but_not_written(suffixes, location):
    code = f"""{AS_A_PLAIN_USER}
        async with Store(location, read_only=True) as store:
            print((await store.read("a")).records[0].body, (await store.head("a")).seq)
        try:
            async with Store(location) as store:
                await store.append(Append("b", EMPTY, [], 1))
        except StoreError as error:
            print(error)
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        async with Store(location) as store:
            await store.append(put("a", b"1"))
            if suffixes == [""]:
                await store.close()
            for suffix in suffixes:
                Path(shutil.copy(location + suffix, folder)).chmod(0o444)
        folder.chmod(0o555)
        before = files(folder)
        read, refusal = (await output(code, folder / "runs.db")).splitlines()
        assert read == "b'1' 1"
        assert "read_only=True" in refusal
        assert files(folder) == before


async def test_a_locked_file_fails_appends_clearly_and_leaves_reads_alone(location):
    async with Store(location, timeout=0.05) as store:
        with closing(sqlite3.connect(location)) as other:
            other.execute("BEGIN IMMEDIATE")
            with pytest.raises(StoreError, match="locked by another connection"):
                await store.append(put("a", b"1"))
            assert await store.head("a") == (await store.read("a")).head == EMPTY
        await store.append(put("a", b"1"))
        assert await bodies(store, "a") == [b"1"]


async def test_a_record_that_was_edited_into_text_is_still_read_as_bytes(store, location):
    await store.append(put("a", Entry(b"denied", (("k", "v"),))))
    await sql(location, "UPDATE counterfoil_events SET body = replace(body, 'denied', 'allowed')")
    [found] = await store.find([("k", "v")])
    assert (await store.read("a")).records[0].body == found.record.body == b"allowed"


async def test_a_full_disk_loses_nothing_and_the_store_carries_on(store):
    await store.append(put("a", b"1"))
    store._db._writer.execute("PRAGMA max_page_count=30")
    big = put("a", bytes(10**6), after=head_of(b"1"))
    with pytest.raises(StoreError, match="disk is full"):
        await store.append(big)
    assert await bodies(store, "a") == [b"1"]
    store._db._writer.execute("PRAGMA max_page_count=3000")
    await store.append(big)
    assert len(await bodies(store, "a")) == 2


@pytest.mark.usefixtures("store")
async def test_a_write_that_the_system_refuses_is_reported_and_can_be_retried(location):
    code = """
        import resource
        async with Store(location) as store:
            big = Append("a", EMPTY, [Entry(bytes(10**6))], 1)
            usual = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, usual[1]))
            print(*await asyncio.gather(store.append(big), return_exceptions=True))
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
            await store.append(big)
    """
    assert "free space and quotas" in await output(code, location)


async def test_scrub_removes_replaced_bytes_or_says_that_a_reader_prevents_it(location, tmp_path):
    secret, label = os.urandom(8).hex().encode(), ("user", "ann@example.com")

    async def traces():
        # From another process: closing a file here would drop SQLite's locks on it.
        code = """
            import pathlib
            content = b"".join(path.read_bytes() for path in pathlib.Path(location).iterdir())
            print([bytes.fromhex(needle) in content for needle in arguments])
        """
        return await output(code, tmp_path, secret.hex(), label_digest(label).hex(), label[1].encode().hex())

    async with Store(location, timeout=0.05) as store:
        for n in range(40):
            entry = Entry(secret * (1 + 20 * n), (label,))
            await store.append(
                put(f"gone/{n}", entry, labels=[label], seal=secret), put(f"kept/{n}", b"kept")
            )
        heads = await store.heads(f"gone/{n}" for n in range(40))
        with closing(sqlite3.connect(location)) as reader:
            reader.executescript("BEGIN; SELECT * FROM counterfoil_events")
            await store.replace(*(put(name, b"tombstone", after=head) for name, head in heads.items()))
            with pytest.raises(StoreError, match="Close that reader"):
                await store.scrub()
            assert await traces() == "[True, True, False]"
        await store.scrub()
        assert await traces() == "[False, False, False]"
        assert await bodies(store, "kept/7") == [b"kept"]


@pytest.mark.parametrize(("runs", "steps"), [(1, 200), (50, 20)])
async def test_an_agent_step_stores_under_1500_bytes(runs, steps, location):
    rng = random.Random(0)

    async def run(store, name):
        head = EMPTY
        for n in range(steps):
            labels = ("tool", "get_order"), ("object", f"order:{n}"), ("call", "allowed")
            for entries in [(120, ()), (220, ()), (185, labels)], [(160, ()), (90, ())]:
                batch = [Entry(rng.randbytes(size), its) for size, its in entries]
                await store.append(put(name, *batch, after=head, at=1.7e9 + n + 0.5, seal=rng.randbytes(90)))
                for entry in batch:
                    head = chain(head, entry.body)

    async with Store(location):
        pass
    empty = Path(location).stat().st_size
    async with Store(location) as store:
        await asyncio.gather(*(run(store, f"run/{n:032}") for n in range(runs)))
    assert 775 < (Path(location).stat().st_size - empty) / (runs * steps) < 1500
