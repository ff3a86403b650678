"""Verifying, exporting, copying, erasing and showing runs that have files."""

import json
from base64 import b64decode, b64encode

import pytest

from counterfoil.credentials import Keys
from counterfoil.orchestrator import Gone, LogError, Orchestrator
from counterfoil.store import Store, copy
from tests.operations.support import cli, contents, delete, findings, names, sql, stream_id
from tests.orchestrator.test_files import ANN, BOB, INVOICE, PIXELS, RECEIPT, File, call, clerk, scan

pytestmark = pytest.mark.anyio


def office(store, **options):
    def answer(request):
        return call("scan") if request.messages[-1].content == "Scan." else "Seen."

    return Orchestrator(clerk(answer, tools=[scan])[0], store=store, **options)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        ("UPDATE counterfoil_events SET body = zeroblob(65536) WHERE stream = ? AND seq = 3", "was changed"),
        ("DELETE FROM counterfoil_events WHERE stream = ? AND seq = 4", "cut short"),
        ("DELETE FROM counterfoil_event_labels WHERE stream = ?", "is missing"),
        (None, "is missing"),
    ],
)
async def test_a_changed_or_missing_file_is_a_finding_and_reaches_nobody(db, tmp_path, damage, problem):
    async with office(db) as app:
        await app.run(["See", RECEIPT], user=ANN, session="s", run_id="r")
    assert await findings(db) == []
    [stream] = names(db, "files/")
    sql(db, damage, stream_id(db, stream)) if damage else delete(db, stream)
    for found in await findings(db), await findings(db, "r"):
        assert [seq for name, seq, said in found if name == "run/r" and problem in said] == [1]
    async with office(db) as app:
        with pytest.raises(LogError, match=problem):
            await (await app.get("r")).files[0].read()
        with pytest.raises(LogError, match=problem):
            await app.export("r", tmp_path / "r.json")
        assert (await app.run("And?", user=ANN, session="s")).status == "failed"
        assert (await app.replay("r")).identical
        if "counterfoil_events SET" in (damage or ""):
            assert (await app.run(RECEIPT, user=ANN, session="s")).output == "Seen."
            assert await (await app.get("r")).files[0].read() == PIXELS


async def test_erasing_leaves_nothing_of_a_file_and_spares_another_users_same_one(db):
    secret = File(b"a passport's number " * 9000, "image/png", name="passport-of-ann.png")
    async with office(db) as app:
        anns = await app.run([secret, INVOICE], user=ANN, session="s")
        await app.run(secret, user=ANN)
        await app.run("Scan.", user=ANN)
        bobs = await app.run(INVOICE, user=BOB, session="s")
        assert any(b"a passport's number" in data for data in contents(db.parent).values())
        checkpoint = await app.checkpoint()
        assert len((await app.erase(user=ANN)).runs) == 3
        with pytest.raises(Gone):
            await anns.files[1].read()
        assert await bobs.files[0].read() == await INVOICE.read()
        for trace in b"a passport's number", b"passport-of-ann", secret.sha256.encode(), PIXELS[:40]:
            assert not any(trace in data for data in contents(db.parent).values())
        assert (await app.verify(checkpoint=checkpoint)).ok

        again = await app.run(INVOICE, user=ANN, session="s")
        assert await again.files[0].read() == await INVOICE.read()
        checkpoint += "\n" + await app.checkpoint()
        await app.erase(user=ANN)
        assert (await app.verify(checkpoint=checkpoint)).ok


async def test_a_file_from_the_log_can_go_to_another_session_and_outlives_the_first(db):
    async with office(db) as app:
        first = await app.run(RECEIPT, user=ANN, session="s")
        second = await app.run(list(first.files), user=BOB, session="t")
        await app.erase(user=ANN)
        assert await second.files[0].read() == PIXELS


async def test_an_export_carries_the_files_of_its_run_and_of_its_history(db, tmp_path):
    earlier, path = File(b"earlier", "text/plain"), tmp_path / "r.json"
    async with office(db) as app:
        await app.run(earlier, user=ANN, session="s")
        await app.export((await app.run("Scan.", user=ANN, session="s")).id, path)
        assert (await app.verify(path)).ok and (await app.replay(path)).identical
        exported = json.loads(path.read_text())
        assert {digest: b64decode(text) for digest, text in exported["files"].items()} == {
            file.sha256: await file.read() for file in (earlier, INVOICE, RECEIPT)
        }
        exported["files"][INVOICE.sha256] = b64encode(b"another").decode()
        path.write_text(json.dumps(exported))
        assert "signature" in (await app.verify(path)).findings[0].problem

        keys = Keys.generate()  # whoever signs it again must still have the bytes that the events name
        for files in exported["files"], {INVOICE.sha256: b64encode(await INVOICE.read()).decode()}:
            fields = {name: value for name, value in exported.items() if name != "signature"}
            fields |= {"keys": keys.jwks(), "files": files}
            signed = "counterfoil.export\n" + json.dumps(fields, sort_keys=True, separators=(",", ":"))
            signature = b64encode(keys.sign(signed.encode())).decode()
            path.write_text(json.dumps(fields | {"signature": signature}))
            assert "is missing or was changed" in (await app.verify(path)).findings[0].problem


async def test_show_and_the_page_name_a_file_and_do_not_hold_it(db):
    page = File(b"<script>alert('inside')</script>", "text/html", name="\x1b[2J</script>.html")
    async with office(db) as app:
        run = await app.run(["See", page], user=ANN)
        html = await app.view(run.id)
    asked = next(seq for seq, event in enumerate(run.events, 1) if event.type == "model.requested")
    shown = [(await cli("show", run.id, "--db", db, *at)).out for at in ((), ("--at", asked))]
    for text in *shown, html:
        assert "text/html, 32 bytes" in text and "inside" not in text.replace(" inside", "")
        assert "\x1b[2J" not in text
    assert "</script>.html" not in html
    as_json = (await cli("show", run.id, "--db", db, "--at", asked, "--json")).json
    assert as_json["request"]["messages"][0]["files"][0]["sha256"] == page.sha256


@pytest.mark.long
async def test_files_are_copied_to_postgresql_and_work_there(db, postgres):
    async with office(db) as app:
        first = await app.run(["See", RECEIPT], user=ANN, session="s")
    url = await postgres.new_schema()
    async with Store(db) as source, Store(url) as target:
        await copy(source, target)
    async with office(url, keys=f"{db}.keys") as app:
        second = await app.run("Scan.", user=ANN, session="s")
        bobs = await app.run(RECEIPT, user=BOB)
        assert await (await app.get(first.id)).files[0].read() == PIXELS
        assert [await file.read() for file in second.calls[0].files] == [await INVOICE.read(), PIXELS]
        assert (await app.replay(second.id)).identical and (await app.verify()).ok
        await app.erase(user=ANN)
        assert await bobs.files[0].read() == PIXELS and (await app.verify()).ok
    [(size,)] = await postgres.sql(url, "SELECT sum(length(body)) FROM counterfoil_events")
    assert size < 1.5 * len(PIXELS)
