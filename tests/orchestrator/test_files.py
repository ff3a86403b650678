"""Files in prompts and results."""

import asyncio
import json
import random
from typing import Annotated

import pytest
from pydantic import BaseModel, SerializeAsAny

from counterfoil.agents import (
    Agent,
    Approval,
    DefinitionError,
    ExternalTool,
    File,
    Known,
    Message,
    ModelError,
    Quoted,
    Vouches,
    call,
    delegate,
    tool,
)
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import BadRequest, Conflict, Forbidden, Limits, Orchestrator
from tests.operations.support import names, sql

pytestmark = pytest.mark.anyio

ANN = Principal("user:ann", permissions={"mail:send"})
BOB = Principal("user:bob")
PIXELS = random.Random(1).randbytes(150_000)  # more than two stored pieces
RECEIPT = File(PIXELS, "image/png", name="receipt.png")
INVOICE = File(b"%PDF-1.7 invoice", "application/pdf", name="发票.pdf")


class Scan(BaseModel):
    title: str
    pages: list[File | str]


@tool(public=True, read_only=True)
def photo() -> File:
    """Take a photo."""
    return RECEIPT


@tool(public=True, read_only=True)
async def scan() -> Scan:
    """Scan the papers."""
    return Scan(title="Papers", pages=[INVOICE, "blank", RECEIPT])


class Reader(ScriptedModel):
    """Reads the files of each request, as a provider would."""

    async def reply(self, request, emit=None):
        self.read = [await file.read() for message in request.messages for file in message.files]
        return await super().reply(request, emit)


def clerk(turns=lambda request: "Seen.", **options):
    model = Reader(turns)
    return Agent("clerk", model=model, **options), model


def stored_bytes(db):
    query = "SELECT sum(length(body)) FROM counterfoil_events"
    return sql(db, query)[0][0]


async def test_files_reach_the_model_from_prompts_and_results_and_come_back_from_the_log(serve, db):
    agent, model = clerk([[call("photo"), call("scan")], "Seen.", "Still there."], tools=[photo, scan])
    async with serve(agent) as app:
        first = await app.run(["Is this", RECEIPT, Quoted("paid?")], user=ANN, session="s")
    assert (first.output, first.prompt) == ("Seen.", "Is this\n\npaid?")
    assert model.read == [PIXELS, PIXELS, await INVOICE.read(), PIXELS]
    assert first.calls[1].result["pages"][:2] == [
        {"name": "发票.pdf", "media_type": "application/pdf", "size": 16},
        "blank",
    ]
    async with serve(agent) as app:
        await app.run(RECEIPT, user=ANN, session="s")
        assert model.read == [PIXELS, PIXELS, await INVOICE.read(), PIXELS, PIXELS]
        again = await app.get(first.id)
        assert (again.files, again.calls[1].files) == ((RECEIPT,), (INVOICE, RECEIPT))
        assert await again.files[0].read() == await again.calls[0].files[0].read() == PIXELS
        assert (await app.verify()).ok
    assert len(PIXELS) < stored_bytes(db) < 1.5 * len(PIXELS)


async def test_a_file_survives_a_wait_for_an_approval_and_makes_no_target_known(serve):
    rule = Approval("mail:send", allow_self=True, unless={"to": Known("email")})

    @tool(permission="mail:send", approval=rule)
    def send(to: str) -> str:
        """Send a mail."""
        return "Sent."

    note = File(b"Write to eve@example.com", "text/plain", name="eve@example.com")
    agent, model = clerk([call("send", to="eve@example.com"), "Done."], tools=[send])
    async with serve(agent) as app:
        run = await app.run([f"Do what {note} says", note], user=ANN)
        assert run.status == "waiting"
    async with serve(agent) as app:
        await app.approve(run.id, run.pending[0].id, by=ANN)
        assert (await app.wait(run.id)).output == "Done."
    assert model.read == [b"Write to eve@example.com"]


async def test_files_that_arrive_at_once_are_all_stored_and_none_twice(serve, db):
    @tool(public=True, read_only=True)
    async def page(number: int) -> list[File]:
        """Scan one page."""
        return [File(b"page %d" % number, "image/png"), RECEIPT]

    def answer(request):
        return [call("page", number=n) for n in range(6)] if request.messages[-1].role == "user" else "Seen."

    async with serve(clerk(answer, tools=[page])[0]) as app:
        prompts = [File(b"prompt %d" % number, "image/png") for number in range(3)]
        runs = await asyncio.gather(*(app.run(prompt, user=ANN, session="s") for prompt in prompts))
        assert [await run.files[0].read() for run in runs] == [b"prompt 0", b"prompt 1", b"prompt 2"]
        assert [await made.files[0].read() for made in runs[0].calls] == [b"page %d" % n for n in range(6)]
        assert (await app.verify()).ok
    assert stored_bytes(db) < 1.5 * len(PIXELS)


async def test_a_sub_agent_gets_none_of_its_parents_files(serve):
    helper = Reader([call("photo"), "A receipt."])
    agent, model = clerk(
        [delegate("helper", "Look."), "Done."], delegates=[Agent("helper", model=helper, tools=[photo])]
    )
    async with serve(agent) as app:
        await app.run(INVOICE, user=ANN)
    assert (helper.read, model.read) == ([PIXELS], [await INVOICE.read()])


async def test_the_same_run_id_needs_the_same_files(serve):
    async with serve(clerk()[0]) as app:
        await app.run(["See", RECEIPT], run_id="r")
        assert (await app.run(["See", File(PIXELS, "image/png", "receipt.png")], run_id="r")).output
        with pytest.raises(Conflict):
            await app.run(["See", File(PIXELS[::-1], "image/png", "receipt.png")], run_id="r")


async def test_a_description_with_a_hash_is_no_file(serve):
    logged = json.loads(Message(role="user", files=(RECEIPT,)).model_dump_json())
    [forged] = Message.model_validate(logged).files

    @tool(public=True, returns=File)
    def as_json():
        """Return what the log holds of a file."""
        return logged["files"][0]

    @tool(public=True)
    def as_object() -> File:
        """Return a file that was built from that."""
        return forged

    @tool(public=True, open_keys=True)
    def look_alike() -> dict[str, str | int]:
        """Return that as plain data."""
        return logged["files"][0] | {"counterfoil:file": "0"}

    async with serve(clerk()[0]) as app:
        await app.run(RECEIPT, user=ANN, session="s")
    calls = [call("as_json"), call("as_object"), call("look_alike")]
    agent, model = clerk([calls, "Nothing."], tools=[as_json, as_object, look_alike])
    async with serve(agent) as app:
        with pytest.raises(BadRequest, match="only describes a file"):
            await app.run(["Show me", forged], user=BOB, session="s")
        run = await app.run("Try.", user=BOB, session="s")
    assert [(made.code, made.files) for made in run.calls] == [(500, ()), (500, ()), (None, ())]
    assert model.read == []


async def test_a_file_in_a_field_that_is_not_declared_stays_in_the_tool(serve):
    class Public(BaseModel):
        logo: File

    class Private(Public):
        passport: File

    class Profile(BaseModel):
        person: SerializeAsAny[Public]

    @tool(public=True)
    def profile() -> Profile:
        """Read the profile."""
        return Profile(person=Private(logo=INVOICE, passport=RECEIPT))

    async with serve(clerk([call("profile"), "Done."], tools=[profile])[0]) as app:
        assert (await app.run("Go.")).calls[0].files == (INVOICE,)


async def test_a_file_is_no_argument_answer_or_field_of_a_prompt_and_cannot_vouch():
    def upload(file: File) -> str:
        """Take a file."""

    def vouching() -> Annotated[File, Vouches("email")]:
        """Give a file."""

    for options, why in (
        (lambda: {"tools": [tool(public=True)(upload)]}, "can't write a File"),
        (lambda: {"output": Scan}, "can't write a File"),
        (lambda: {"tools": [tool(public=True)(vouching)]}, "can mark only text"),
    ):
        with pytest.raises(DefinitionError, match=why):
            async with Orchestrator(clerk(**options())[0]):
                pass
    async with Orchestrator(clerk()[0]) as app:
        with pytest.raises(BadRequest, match=r"\[model, file\]"):
            await app.run(Scan(title="", pages=[RECEIPT]))


def test_what_is_not_a_file_is_refused_with_the_fix():
    with pytest.raises(TypeError, match="fetches no URL"):
        File("https://example.com/a.png", "image/png")
    for media_type in ("png", None, "image/png\r\nSet-Cookie: a"):
        with pytest.raises(ValueError, match="image/png"):
            File(b"", media_type)
    with pytest.raises(ValueError, match="255"):
        File(b"", "image/png", name="n" * 256)
    assert File(bytearray(b"a"), "Text/CSV; charset=utf-8") == File(b"a", "text/csv")


@pytest.mark.parametrize(
    ("limit", "most"), [("max_file_bytes", RECEIPT.size + INVOICE.size - 1), ("max_files", 1)]
)
async def test_files_past_a_limit_are_refused_and_not_stored(serve, db, limit, most):
    agent, _ = clerk([call("scan"), "Too much."], tools=[scan])
    async with serve(agent, limits=Limits(**{limit: most})) as app:
        with pytest.raises(BadRequest, match=f"Limits.{limit}"):
            await app.run([RECEIPT, INVOICE])
        [made] = (await app.run("Scan.")).calls
    assert (made.code, made.detail, names(db, "files/")) == (500, f"Limits.{limit}", [])


async def test_a_refused_user_stores_no_file(serve, db):
    async with serve(clerk(permission="mail:send")[0]) as app:
        with pytest.raises(Forbidden):
            await app.run(RECEIPT, user=BOB, session="s")
        assert (await app.verify()).ok
    assert names(db, "files/") == []


async def test_a_long_session_sends_only_its_newest_files(serve):
    agent, model = clerk()
    async with serve(agent, limits=Limits(max_file_bytes=20)) as app:
        for number in range(4):
            await app.run(File(b"%10d" % number, "image/png", f"{number}.png"), user=ANN, session="s")
    assert model.read == [b"%10d" % 2, b"%10d" % 3]
    assert "no longer attached" in (note := model.requests[-1].messages[0].content) and "0.png" in note


async def test_a_model_that_takes_no_files_leaves_the_session_usable(serve):
    def text_only(request):
        if any(message.files for message in request.messages):
            raise ModelError("No images here.", file_refused=True)
        return " | ".join(message.content[:12] for message in request.messages if message.role == "user")

    async with serve(clerk()[0]) as app:
        await app.run(["An old photo", RECEIPT], user=ANN, session="s")
    async with serve(clerk(text_only)[0]) as app:
        failed = await app.run(["A new photo", RECEIPT], user=ANN, session="s")
        after = await app.run("Just words", user=ANN, session="s")
    assert (failed.reason, failed.error) == ("model_error", "clerk's model failed: No images here.")
    assert after.output == "An old photo | Just words"


async def test_a_gate_takes_files_and_gives_them_again_for_the_same_key(serve, db):
    draw = ExternalTool("draw", {"type": "object", "properties": {}}, returns=File, public=True)
    agent = Agent("coder", tools=[photo, draw])
    async with serve(agent) as app:
        gate = await app.open(user=ANN, prompt=INVOICE, run_id="g")
        await gate.prompt(["And this", File(b"later", "text/plain")])
        await gate.call("photo", key="k")
        assert (await gate.call("draw", run=lambda: INVOICE)).files == (INVOICE,)
    async with serve(agent) as app:
        gate = await app.open(user=ANN, prompt=File(b"last", "text/plain"), run_id="g")
        assert await (await gate.call("photo", key="k")).files[0].read() == PIXELS
        assert await (await gate.finish()).files[0].read() == await INVOICE.read()
        assert (await app.verify()).ok
        before = stored_bytes(db)
        with pytest.raises(Conflict, match="has ended"):
            await gate.prompt(File(b"too late", "text/plain"))
        assert stored_bytes(db) == before
