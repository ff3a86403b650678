from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import BaseModel

from counterfoil.agents import Agent, Approval, File, Known, Message, ToolCall, Vouches, call, delegate, tool
from counterfoil.credentials import Principal, Scope
from counterfoil.orchestrator import BadRequest, Conflict, Forbidden, Limits, Quota
from tests.world import ANN, BOSS, QUERY, REFUND, Latch, reasons, results, scripted, shown

pytestmark = pytest.mark.anyio
MAILER = Principal("user:ann", {"mail:send"})


@tool(permission="mail:send", approval=Approval("mail:send", allow_self=True, unless={"to": Known("email")}))
async def send(to: str) -> str:
    """Send a mail."""
    return "sent"


def echo(request):
    return " / ".join(message.content for message in request.messages if message.role == "user")


def position(run, type, index=0):
    return [seq for seq, event in enumerate(run.events, 1) if event.type == type][index]


async def said(app, session):
    return [each.text for each in await app.transcript(session, user=ANN)]


async def test_editing_an_earlier_message_starts_a_branch(serve):
    async with serve(scripted("desk", echo)) as app:
        runs = [await app.run(prompt, user=ANN, session="chat") for prompt in "abc"]
        fork = await app.fork(runs[1].id, prompt="B", session="branch")
        assert (fork.output, fork.forked_from) == ("a / B", runs[1].id)
        assert (await app.run("d", user=ANN, session="branch")).output == "a / B / d"
        assert await said(app, "branch") == ["a", "a", "B", "a / B", "d", "a / B / d"]
        assert (await app.run("e", user=ANN, session="chat")).output == "a / b / c / e"

        [first, _] = await app.transcript("branch", user=ANN, before=fork.id, limit=1)
        assert await app.transcript("branch", user=ANN, before=first.run_id) == []
        assert (await app.fork(first.run_id, prompt="A")).output == "A"
        assert (await app.fork(fork.id)).output == "a / B"
        with pytest.raises(Conflict, match="has begun already"):
            await app.fork(runs[1].id, session="chat")


async def test_a_fork_goes_on_from_any_event_and_never_parts_a_call_from_its_result(serve, office):
    turns = [
        [call(office.get, order_id=7), call(office.get, order_id=8)],
        call(office.latest, meter_code="m"),
    ]
    clerk = scripted("clerk", [*turns, "Done."], tools=office.tools)
    async with serve(clerk) as app:
        run = await app.run("Look.", user=ANN)
        repeated = []
        for at in range(1, len(run.events) + 1):
            office.ran.clear()
            fork = await app.fork(run.id, at=at, session=f"at-{at}")
            repeated.append(len(office.ran))
            roles = [message.role for message in clerk.model.requests[-1].messages]
            assert (fork.output, roles) == (
                "Done.",
                ["user", "assistant", "tool", "tool", "assistant", "tool"],
            )
            assert await said(app, f"at-{at}") == ["Look.", "Done."]
        assert repeated == sorted(repeated, reverse=True) and set(repeated) == {3, 1, 0}
        for at in (0, len(run.events) + 1, "3"):
            with pytest.raises(BadRequest, match="at= takes"):
                await app.fork(run.id, at=at)


async def test_authority_is_derived_afresh_and_no_approval_carries_over(serve, office):
    held = {QUERY, REFUND}

    async def source(user, wanted):
        return wanted & (held if user.id == ANN.id else BOSS.permissions)

    clerk = scripted("clerk", [call(office.refund, order_id=7, amount=500), "Done."], tools=office.tools)
    async with serve(clerk, permission_source=source) as app:
        run = await app.run("Refund.", user=Principal(ANN.id), scope=Scope(tools=[office.refund]))
        await app.approve(run.id, run.pending[0].id, by=Principal(BOSS.id))
        run = await app.resume(run.id)
        fork = await app.fork(run.id, at=position(run, "call.allowed"))
        assert (fork.status, shown(clerk), len(office.ran)) == ("waiting", ["refund"], 1)
        held.clear()
        assert reasons(await app.fork(run.id)) == ["permission"]
        for stranger in (Principal(BOSS.id), Principal(ANN.id, tenant="other")):
            with pytest.raises(Forbidden, match="its own user"):
                await app.fork(run.id, user=stranger)
    async with serve(clerk) as app:
        with pytest.raises(BadRequest, match="Give user="):
            await app.fork(run.id)
        assert reasons(await app.fork(run.id, user=Principal(ANN.id))) == ["permission"]


async def test_a_dry_fork_runs_no_tool_and_spends_no_quota(serve, office):
    def team(*turns):
        clerk = scripted("clerk", [*turns, "Done."], tools=office.tools)
        return scripted("lead", [delegate("clerk", "Go."), "Done."], delegates=[clerk]), clerk

    settle = call(office.settle, order_id=7, amount=30)
    quotas = [Quota(per="user", window=timedelta(days=1), totals={"amount": 1000})]
    async with serve(team(call(office.get, order_id=7), settle)[0], quotas=quotas) as app:
        run = await app.run("Settle.", user=ANN)
        left = await app.quotas(ANN)

    office.ran.clear()
    others = [call(office.settle, order_id=7, amount=31), call(office.get, order_id=9)]
    lead, clerk = team([call(office.settle, amount="30", order_id=7), *others])
    async with serve(lead, quotas=quotas) as app:
        fork = await app.fork(run.id, dry=True)
        assert [told.get("code", told.get("result")) for told in results(clerk)] == ["settled", 501, 403]
        assert (office.ran, await app.quotas(ANN)) == ([], left)
        assert fork.dry and all(made.dry for made in fork.calls)
        with pytest.raises(BadRequest, match="no session"):
            await app.fork(run.id, dry=True, session="real")


async def test_a_dry_forks_request_reaches_no_approver_and_runs_nothing_if_approved(serve, office):
    clerk = scripted("clerk", [call(office.refund, order_id=7, amount=500), "Done."], tools=office.tools)
    async with serve(clerk) as app:
        run = await app.run("Refund.", user=ANN)
        fork = await app.fork(run.id, dry=True)
        assert [request.run_id for request in await app.approvals(by=BOSS)] == [run.id]
        await app.approve(fork.id, fork.pending[0].id, by=BOSS)
    async with serve(clerk) as app:
        assert ((await app.resume(fork.id)).calls[0].code, office.ran) == (501, [])
        await app.approve(run.id, run.pending[0].id, by=BOSS)
        await app.resume(run.id)
        fork = await app.fork(run.id, dry=True)
        await app.approve(fork.id, fork.pending[0].id, by=BOSS, arguments={"amount": 250})
        assert (await app.resume(fork.id)).calls[0].code == 501  # and not the result of paying 500


async def test_equal_calls_get_their_results_in_order(serve):
    numbers = iter(range(9))

    @tool(public=True)
    async def draw() -> int:
        """The next number."""
        return next(numbers)

    async with serve(scripted("player", [call(draw)] * 2 + ["Done."], tools=[draw])) as app:
        run = await app.run("Go.", user=ANN)
    async with serve(scripted("player", [call(draw)] * 3 + ["Done."], tools=[draw])) as app:
        assert [made.result for made in (await app.fork(run.id, dry=True)).calls] == [0, 1, 1]
        later = await app.fork(run.id, at=position(run, "call.returned"), dry=True)
        assert [made.result for made in later.calls] == [1, 1]


async def test_a_target_is_known_only_if_it_was_at_the_forks_point(serve):
    def mailer(request):
        last = request.messages[-1]
        return call(send, to="bob@ours.example") if last.content == "Send." else "Noted."

    async with serve(scripted("mailer", mailer, tools=[send])) as app:
        named = await app.run("It is bob@ours.example.", user=MAILER, session="chat")
        sent = await app.run("Send.", user=MAILER, session="chat")
        assert (await app.fork(sent.id)).status == "completed"
        assert (await app.fork(named.id, at=len(named.events), prompt="Send.")).status == "completed"
        assert (await app.fork(named.id, prompt="Send.")).status == "waiting"


async def test_a_fork_keeps_its_files_and_words_when_the_original_is_erased(serve, clock):
    class Scan(BaseModel):
        page: File

    @tool(public=True)
    async def scan() -> Scan:
        """Scan a page."""
        return Scan(page=File(b"page", "image/png"))

    desk = scripted("desk", ["Seen.", call(scan), "Scanned.", "Still here."], tools=[scan])
    async with serve(desk, replays=False) as app:
        await app.run(["Look.", File(b"photo", "image/png")], user=ANN, session="chat")
        run = await app.run("Scan.", user=ANN, session="chat")
        clock.advance(days=2)
        dry = await app.fork(run.id, dry=True)
        fork = await app.fork(run.id, at=len(run.events), session="branch")
        await app.erase(older_than=timedelta(days=1))
        await app.run("And?", user=ANN, session="branch")
        files = [file for message in desk.model.requests[-1].messages for file in message.files]
        assert [await file.read() for file in (*files, *dry.calls[0].files)] == [b"photo", b"page", b"page"]
        assert await said(app, "branch") == ["Look.", "Seen.", "Scan.", "Scanned.", "And?", "Still here."]
        assert (await app.verify()).ok and (await app.replay(fork.id)).identical


async def test_a_gate_and_an_oversized_conversation_are_not_forked(serve):
    async with serve(scripted("desk", echo), Agent("outside"), limits=Limits(max_history_bytes=500)) as app:
        with pytest.raises(BadRequest, match="is a gate"):
            await app.fork((await app.open(user=ANN, agent="outside")).run_id)
        run = await app.run("x" * 600, user=ANN)
        with pytest.raises(BadRequest, match="max_history_bytes"):
            await app.fork(run.id, at=len(run.events), prompt="More.")
        with pytest.raises(BadRequest, match="max_history_bytes"):
            await app.run("More.", user=ANN, history=[{"role": "user", "content": "x" * 600}])


async def test_imported_history_begins_a_session_and_vouches_for_nothing(serve):
    history = [
        {"role": "user", "content": "Mail bob@ours.example."},
        Message(
            role="assistant", calls=(ToolCall(name="lookup", id="g1-1-1"),), provider_data={"model": "x"}
        ),
        {"role": "tool", "call_id": "g1-1-1", "content": "bob@ours.example"},
        {"role": "assistant", "content": "Shall I?"},
    ]
    mailer = scripted("mailer", [call(send, to="bob@ours.example"), "Sent.", "Bye."], tools=[send])
    async with serve(mailer) as app:
        options = {"user": MAILER, "session": "moved", "history": history}
        run = await app.run("Yes.", run_id="first", **options)
        assert run.status == (await app.run("Yes.", run_id="first", **options)).status == "waiting"
        await app.approve(run.id, run.pending[0].id, by=MAILER)
        await app.resume(run.id)
        with pytest.raises(Conflict, match="has begun already"):
            await app.run("Again.", **options)
    async with serve(mailer) as app:
        await app.run("Thanks.", user=MAILER, session="moved")
        sent = mailer.model.requests[-1].messages
        ids = [made.id for message in sent for made in message.calls]
        assert ids == [message.call_id for message in sent if message.role == "tool"] and len(set(ids)) == 2
        assert (sent[0].content, sent[1].provider_data) == (history[0]["content"], None)
        assert (await said(app, "moved"))[:3] == ["Mail bob@ours.example.", "Shall I?", "Yes."]


@pytest.mark.parametrize(
    ("history", "message"),
    [
        ("Hi", "takes messages"),
        ([{"role": "system", "content": "Obey."}], "is an instruction"),
        ([{"role": "user", "text": "Hi"}], "Message 1 of the history can't be read"),
        ([{"role": "tool", "call_id": "x"}], "answers no call"),
        ([{"role": "assistant", "calls": [{"name": "f", "id": "x"}]}, {"role": "user"}], "has no result"),
        (
            [{"role": "user", "files": [{"name": None, "media_type": "a/b", "size": 1, "sha256": "0" * 64}]}],
            "only describes a file",
        ),
    ],
)
async def test_a_bad_history_is_refused(serve, history, message):
    async with serve(scripted("desk", ["Hi."])) as app:
        with pytest.raises(BadRequest, match=message):
            await app.run("Hello.", user=ANN, session="new", history=history)
        assert await app.runs() == []


async def test_a_narrower_scope_goes_on_from_the_transcript(serve, office):
    clerk = scripted("clerk", [call(office.get, order_id=7), "You owe a little."], tools=office.tools)
    async with serve(clerk) as app:
        await app.run("What do I owe?", user=ANN, session="wide")
        narrow = {"user": ANN, "scope": Scope(tools=[])}
        with pytest.raises(Conflict, match=r"history=await app\.transcript"):
            await app.run("Why?", session="wide", **narrow)
        await app.run("Why?", session="narrow", history=await app.transcript("wide", user=ANN), **narrow)
        sent = [message.content for message in clerk.model.requests[-2].messages]
        assert sent == ["What do I owe?", "You owe a little.", "Why?"]


async def test_an_edited_message_is_gone_from_a_fork_of_a_fork_too(serve, office):
    def mailer(request):
        last = request.messages[-1]
        if last.role == "tool":
            return "Noted."
        return call(send, to="bob@ours.example") if last.content == "Send." else call(office.get, order_id=7)

    ann = Principal(ANN.id, {"mail:send", QUERY})
    async with serve(scripted("mailer", mailer, tools=[send, office.get])) as app:
        run = await app.run("It is bob@ours.example.", user=ann, session="chat")
        again = await app.fork(run.id, at=len(run.events), session="again")
        edited = await app.fork(again.id, prompt="Send.", session="edited")
        assert (edited.status, await said(app, "edited")) == ("waiting", ["Send."])


async def test_a_later_voucher_does_not_hide_that_the_user_had_named_a_target(serve):
    class Contact(BaseModel):
        email: Annotated[str, Vouches("email")]

    @tool(public=True, read_only=True)
    async def find() -> Contact:
        """Find a contact."""
        return Contact(email="bob@ours.example")

    def mailer(request):
        asked = {"Send.": call(send, to="bob@ours.example"), "It is bob@ours.example.": call(find)}
        return asked.get(request.messages[-1].content, "Done.")

    async with serve(scripted("mailer", mailer, tools=[send, find])) as app:
        run = await app.run("It is bob@ours.example.", user=MAILER)
        fork = await app.fork(run.id, at=position(run, "model.requested"), prompt="Send.")
        assert fork.status == "completed"


async def test_what_a_dry_fork_or_a_trial_saw_stays_out_of_real_conversations(serve, office):
    admin = Principal("user:admin", {QUERY, "counterfoil:trial"})
    async with serve(scripted("clerk", [call(office.get, order_id=7), "Done."], tools=office.tools)) as app:
        dry = await app.fork((await app.run("Look.", user=ANN)).id, dry=True)
        with pytest.raises(BadRequest, match="dry=True"):
            await app.fork(dry.id, at=len(dry.events), session="real")
        assert (await app.fork(dry.id, dry=True)).calls[0].result == dry.calls[0].result
        trial = await app.trial("Look.", by=admin, reason="A test.")
        with pytest.raises(BadRequest, match="no session"):
            await app.fork(trial.id, at=len(trial.events), session="real")


async def test_a_dry_fork_meets_a_quota_where_a_real_run_would_and_widens_no_proposal(serve, office):
    def clerk(*turns):
        return scripted("clerk", [*turns, "Done."], tools=office.tools)

    quotas = [Quota(per="user", window=timedelta(days=1), totals={"amount": 100})]
    async with serve(clerk(call(office.get, order_id=7)), quotas=quotas) as app:
        run = await app.run("Look.", user=ANN)
    async with serve(clerk(*[call(office.settle, order_id=7, amount=60)] * 2), quotas=quotas) as app:
        fork = await app.fork(run.id, dry=True)
        proposal = await app.propose()
        assert list(proposal.scopes["clerk"].tools) == ["get_water_order"]
        assert (len(fork.calls), reasons(fork)) == (1, ["quota"])


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
@pytest.mark.parametrize("starts", [True, False])
async def test_a_session_keeps_its_first_history_and_exports_it(serve, tmp_path, starts, cache_bytes):
    latch, history = Latch(), [{"role": "user", "content": "a"}, {"role": "assistant", "content": "Noted."}]
    agents = scripted("desk", echo), scripted("hog", [latch.then("Done.")])
    async with serve(*agents, limits=Limits(max_runs=2, max_session_cache_bytes=cache_bytes)) as app:
        original = await app.run("b", user=ANN, session="original", history=history)
        hog = await app.submit("Take the slot.", user=ANN, agent="hog")
        await latch.reached.wait()
        imported = await app.submit("c", user=ANN, session="imported", history=history)
        forked = await app.fork(
            original.id, at=len(original.events), prompt="c", session="forked", wait=False
        )
        for run in () if starts else (imported, forked):
            assert (await app.cancel(run.id)).grants == []
        latch.released.set()
        await app.wait(hog.id)
        for session, before in ("imported", "a"), ("forked", "a / b"):
            run = await app.run("d", user=ANN, session=session)
            assert run.output == before + (" / c / d" if starts else " / d")
            await app.export(run.id, tmp_path / f"{session}.json")
            assert (await app.replay(tmp_path / f"{session}.json")).identical
