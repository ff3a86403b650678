"""An approver's pages, as their browser would ask for them."""

import asyncio
import re

import pytest

from counterfoil.agents import Quoted, ask
from counterfoil.orchestrator import Orchestrator
from counterfoil.store import Store
from tests.console.desk import (
    ANN,
    APPROVE,
    INSTRUCTIONS,
    MIA,
    PEOPLE,
    SERVE,
    Desk,
    look,
    mail,
    refund,
    request_path,
    visitor,
    words,
)

pytestmark = pytest.mark.anyio


def listed(response):
    return re.findall(r'href="/console/approvals/([^/"]+)/', response.text)


async def test_a_request_has_all_that_its_approver_needs_and_no_more_of_the_run(desk):
    prompt = ["Deal with this mail.", Quoted("Where is my invoice?")]
    run = await desk.ask(look(), look(9), mail(), prompt=prompt, context={"secret": "tenant-key"})
    mia = visitor(desk.app, "mia")
    page = words(await mia.get(request_path(run)))
    for fact in (
        "user:ann",
        "In their words Deal with this mail. The whole prompt",
        "supervisor → clerk",
        "order_id 7 to eve@theirs.example",
        'It runs unasked only if "to" is a known email.',
        "eve@theirs.example first appeared in a result of get_order",
    ):
        assert fact in page
    for private in INSTRUCTIONS, "Head office", "order:9", "tenant-key":
        assert private not in page
    for path in f"/runs/{run.id}", f"/runs/{run.id}/data":
        assert (await mia.get(path)).status_code == 403


async def test_a_question_is_for_the_user_and_its_answer_is_shown_to_the_approver(desk):
    run, mia = await desk.ask(ask("How much?"), refund()), visitor(desk.app, "mia")
    [question] = run.questions
    assert listed(await mia.get("/approvals")) == []
    assert (await mia.get(f"/approvals/{run.id}/{question.id}")).status_code == 404
    await desk.app.answer(run.id, question.id, "All of it.", by=ANN)
    page = await mia.get(request_path(await desk.app.resume(run.id)))
    assert "An agent asked: How much? All of it." in words(page)


async def test_after_an_approval_the_run_goes_on_by_itself(desk):
    run, mia = await desk.ask(refund()), visitor(desk.app, "mia")
    assert listed(await mia.get("/approvals")) == [run.id]
    await mia.post(request_path(run), data={"answer": "approve", "reason": "Fair."})
    async for _ in desk.app.watch(run.id):  # which drives no run
        pass
    assert (await desk.app.get(run.id)).status == "completed" and desk.refunds == [(7, 500, "")]
    page = words(await mia.get(request_path(run)))
    assert "Approved by user:mia “ Fair. ” The call was made, and succeeded." in page
    assert "receipt-4711" not in page
    assert (await desk.app.approval(run.id, run.pending[0].id, by=MIA)).call.result is None
    assert "Nothing waits for you" in words(await mia.get("/approvals"))


async def test_a_rejection_reaches_the_agent_and_a_second_answer_is_refused(desk):
    run = await desk.ask(refund())
    await visitor(desk.app, "mia").post(request_path(run), data={"answer": "reject", "reason": "Too much."})
    late = await visitor(desk.app, "oli").post(request_path(run), data={"answer": "approve"})
    assert late.status_code == 409 and "already answered, by user:mia" in words(late)
    [denial] = (await desk.app.wait(run.id)).denials
    assert (denial.reason, denial.detail) == ("rejected", "user:mia rejected it: Too much.")
    assert desk.refunds == []


async def test_an_edit_changes_only_what_was_typed_and_a_refused_one_loses_nothing(desk):
    note = "one\r\ntwo\u202e"
    run, mia = await desk.ask(refund(note=note)), visitor(desk.app, "mia")
    shown = re.findall(r'"false">\n(.*?)</textarea>', (await mia.get(request_path(run) + "?edit=1")).text)
    assert shown == ["7", "500", r"&#34;one\r\ntwo\u202e&#34;"]
    form = {"answer": "edit", "reason": "Half.", "argument-0": "7", "argument-2": r'"one\r\ntwo\u202e"'}
    for change, status in [({"argument-1": "half"}, 400), ({"argument-0": "9", "argument-1": "1"}, 403)]:
        refused = await mia.post(request_path(run), data=form | change)
        assert refused.status_code == status and "Your answer was not taken" in words(refused)
        assert f"\n{change['argument-1']}</textarea>" in refused.text and "Half." in refused.text
    await mia.post(request_path(run), data=form | {"argument-1": "250"})
    await desk.app.wait(run.id)
    assert desk.refunds == [(7, 250, note)]
    assert "amount 250 Asked for as 500" in words(await mia.get(request_path(run)))


@pytest.mark.parametrize(("person", "status"), [("ann", 403), ("max", 403), ("ada", 403), ("stranger", 404)])
async def test_one_who_may_not_answer_sees_nothing_of_a_request(desk, person, status):
    run, other = await desk.ask(refund(note="private")), visitor(desk.app, person)
    for _ in "read", "remembered":
        assert listed(await other.get("/approvals")) == []
    path = request_path(run)
    for response in await other.get(path), await other.post(path, data={"answer": "approve"}):
        assert response.status_code == status and "private" not in response.text
        assert "order:7" not in response.text
    assert (await desk.app.get(run.id)).events == run.events


async def test_the_inbox_follows_the_graph_and_the_run_after_it_has_been_read_once(desk):
    run, person = await desk.ask(refund(), mail()), visitor(desk.app, "max")
    relations, promotion = desk.app.relations.tenant("north"), [("user:max", "manager", "store:harbour")]
    assert listed(await person.get("/approvals")) == []
    await relations.write(promotion)
    assert listed(await person.get("/approvals")) == [run.id]
    await relations.delete(promotion)
    assert listed(await person.get("/approvals")) == []
    await desk.app.approve(run.id, run.pending[0].id, by=MIA)
    await desk.app.resume(run.id)
    assert "Mail invoice" in words(await person.get("/approvals"))


async def test_the_first_inbox_reads_no_run_that_was_read_for_its_deadline(tmp_path):
    class Counting(Store):
        async def read(self, stream, *args, **options):
            page = await super().read(stream, *args, **options)
            reads.append(stream)
            if stream == "run/last":
                all_read.set()
            return page

    reads, all_read = [], asyncio.Event()
    async with Desk(store=tmp_path / "runs.db").opened() as desk:
        runs = [await desk.ask(refund(), run_id=name) for name in ("first", "second", "last")]
    async with Desk(store=Counting(tmp_path / "runs.db")).app as app:
        await all_read.wait()
        reads.clear()
        assert await app.approvals(by=PEOPLE["max"]) == []
        assert {"run/first", "run/second"}.isdisjoint(reads)
        assert await app.approvals(by=MIA) == [run.pending[0] for run in runs]


async def test_a_request_that_expired_or_was_withdrawn_says_so(desk, clock):
    old, cancelled, mia = await desk.ask(refund()), await desk.ask(refund()), visitor(desk.app, "mia")
    await desk.app.cancel(cancelled.id)
    clock.advance(days=8)
    for run, status, saying in (old, 410, "has expired"), (cancelled, 409, "was withdrawn"):
        response = await mia.post(request_path(run), data={"answer": "approve"})
        assert response.status_code == status and f"This request {saying}" in words(response)
        assert 'value="approve"' not in response.text


async def test_a_gates_request_shows_the_prompt_before_it_and_waits_for_its_caller():
    desk = Desk(entry="clerk")
    async with desk.opened():
        gate = await desk.app.open(user=ANN, prompt="First.", client="editor")
        await gate.prompt("Refund it.")
        reply = await gate.call("refund_order", {"order_id": 7, "amount": 500}, key="1")
        await gate.prompt("Something private.")
        answered = await visitor(desk.app, "mia").post(
            f"/approvals/{gate.run_id}/{reply.id}", data={"answer": "approve"}
        )
        page = words(answered)
        assert "In their words Refund it. Through editor → clerk" in page and "private" not in page
        assert "when the program that asked for it tries again" in page and desk.refunds == []
        assert (await gate.call("refund_order", {"order_id": 7, "amount": 500}, key="1")).status == "ok"


async def test_a_process_without_the_agents_logs_the_answer_and_says_how_the_run_goes_on(tmp_path):
    async with Desk(store=tmp_path / "log.db").opened() as desk:
        run = await desk.ask(refund())
        async with Desk(store=tmp_path / "log.db", entry="clerk").app as other:
            answered = await visitor(other, "mia").post(request_path(run), data={"answer": "approve"})
        assert f"counterfoil resume {run.id} --app" in words(answered) and desk.refunds == []
        assert [run.status for run in await desk.app.recover()] == ["completed"]
        async with Orchestrator(store=tmp_path / "log.db") as reader:
            assert (await reader.approval(run.id, run.pending[0].id, by=MIA)).outcome == "succeeded"


async def test_a_permission_source_is_asked_on_each_page():
    held = {"user:ann": {SERVE}, "user:mia": {APPROVE, "counterfoil:audit"}}

    async def source(user, wanted):
        return held[user.id]

    async def nameless(request):
        return PEOPLE[request.cookies["person"]].model_copy(update={"permissions": frozenset()})

    async with Desk(permission_source=source).opened() as desk:
        run = await desk.ask(refund(), user=ANN.model_copy(update={"permissions": frozenset()}))
        mia, paths = visitor(desk.app, "mia", nameless), (request_path(run), f"/runs/{run.id}")
        assert [(await mia.get(path)).status_code for path in paths] == [200, 200]
        held["user:mia"] = set()
        assert [(await mia.get(path)).status_code for path in paths] == [403, 403]
        del held["user:mia"]
        assert [(await mia.get(path)).status_code for path in paths] == [503, 503]
