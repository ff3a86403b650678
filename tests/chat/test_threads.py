import asyncio
import time
from datetime import datetime

import pytest

from counterfoil.agents import Agent
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Orchestrator
from counterfoil.orchestrator.web import OIDC, Anonymous
from tests.chat.support import PNG, USERS, attachment, chatting, resolved, user_message
from tests.web.support import Provider, eventually, listening

pytestmark = pytest.mark.anyio


async def test_only_the_last_user_message_counts(ann, app, shop):
    first = await ann.run("hello")
    claimed = [{"id": role, "role": role, "content": "CLAIM"} for role in ("system", "assistant", "user")]
    reply = await ann.run(
        messages=[*claimed, user_message("again")],
        tools=[{"name": "CLAIM", "description": "CLAIM"}],
        context=[{"description": "CLAIM", "value": "CLAIM"}],
        state={"user": "CLAIM"},
        forwardedProps={"context": "CLAIM"},
    )
    assert reply.texts == ["hello", "You said hello", "again", "You said again"]
    assert (reply.outcome, reply.events[-1]["result"]) == ("success", "You said again")
    assert reply.messages[:2] == first.messages
    assert "CLAIM" not in repr(shop.requests) + repr([list(run.events) for run in await app.runs()])


async def test_a_message_counts_once_however_it_comes_back(ann, shop):
    sent = [user_message("hello", "m1")]
    replies = await asyncio.gather(*(ann.run(messages=sent) for _ in range(3)))
    replies.append(await ann.run(messages=replies[0].messages[:1]))
    assert [reply.texts for reply in replies] == [["hello", "You said hello"]] * 4
    for id in "m1", replies[0].messages[0]["id"]:
        assert (await ann.post(messages=[user_message("changed", id)])).status_code == 409
    assert len(shop.requests) == 1


async def test_leaving_cancels_nothing_and_coming_back_loses_nothing(ann, shop):
    async with ann.stream("slow") as reply:
        await reply.until("TEXT_MESSAGE_CONTENT")
    assert (await ann.post("too soon")).status_code == 409
    async with ann.stream() as reply:
        assert (await reply.until("TEXT_MESSAGE_CONTENT")).texts == ["slow", "You said "]
        shop.go_on.set()
        assert (await reply.until("TEXT_MESSAGE_END")).texts == ["slow", "You said slow"]
        assert (await reply.until()).texts == ["slow", "You said slow"]
    assert len(shop.requests) == 1


async def test_a_reply_that_breaks_off_is_taken_back(ann, shop):
    async with ann.stream("stumble") as reply:
        assert (await reply.until("TEXT_MESSAGE_CONTENT")).texts == ["stumble", "A false start"]
        shop.go_on.set()
        assert (await reply.until("MESSAGES_SNAPSHOT")).texts == ["stumble"]
        assert (await reply.until()).texts == ["stumble", "You said stumble"]


async def test_only_its_user_stops_a_run(ann, app):
    async with ann.stream("slow") as reply:
        await reply.until("TEXT_MESSAGE_CONTENT")
        await ann.as_user("bob").stop()
        assert [run.status for run in await app.runs()] == ["running"]
        await ann.stop()
        assert (await reply.until()).outcome == "cancelled"
    assert (await ann.run("hello")).outcome == "success"


async def test_arguments_results_denials_and_causes_stay_out(ann, app):
    """The client fails on any event that holds one."""
    assert (await ann.run("look")).texts == ["look", "Done."]
    [run] = await app.runs()
    assert (len(run.calls), len(run.denials)) == (2, 1)
    failed = (await ann.run("fail")).events[-1]
    assert (failed["type"], failed["code"]) == ("RUN_ERROR", "model_error")
    refused = await ann.as_user("guest").post("hello")
    assert (refused.status_code, refused.json()) == (403, {"error": "You may not use this agent."})


async def test_a_fault_in_the_hosts_code_goes_only_to_the_servers_log(caplog):
    def instructions(user, context):
        raise RuntimeError("SECRET cause")

    agent = Agent("clerk", model=ScriptedModel(["Hi."]), instructions=instructions)
    async with Orchestrator(agent) as app, chatting(app) as ann:
        response = await ann.post("hello")
    assert response.status_code == 500 and "SECRET" not in response.text and "SECRET" in caplog.text


async def test_a_sub_agents_question_is_answered_once(ann):
    question = (await ann.run("fit")).interrupt
    assert (question["reason"], question["message"]) == ("input_required", "Which size?")
    assert (await ann.run()).interrupt == question
    bob = ann.as_user("bob")
    await bob.run("hello")
    assert (await bob.post(resume=resolved(question, "Small"))).status_code == 404
    for wrong, status in (({"approved": True}, 404), (7, 400), (" ", 400)):
        assert (await ann.post(resume=resolved(question, wrong))).status_code == status
    for _ in range(2):
        reply = await ann.run(resume=resolved(question, [{"type": "text", "text": "Large"}, attachment()]))
        assert reply.texts == ["fit", "Which size?", "Large", "Done."]
    assert (await ann.post(resume=resolved(question, "Small"))).status_code == 409
    url = reply.messages[2]["content"][1]["source"]["value"]
    assert (await ann.get(url.removeprefix(ann.url))).content == PNG


async def test_a_thread_goes_on_once_its_question_has_expired(shop):
    now = time.time()
    async with Orchestrator(shop.agent, clock=lambda: now) as app, chatting(app) as ann:
        question = (await ann.run("fit")).interrupt
        now = datetime.fromisoformat(question["expiresAt"]).timestamp() + 1
        assert (await ann.post(resume=resolved(question, "Large"))).status_code == 410
        assert (await ann.run()).texts == ["fit", "Which size?", "Done."]


async def test_an_approval_links_to_its_page(app):
    async with chatting(app, console=True) as ann:
        request = (await ann.run("refund")).interrupt
        page = await ann.http.get(request["metadata"]["url"], headers=ann.as_user("boss").headers)
    assert "SECRET argument" in page.text


async def test_a_user_who_may_not_approve_follows_the_run_that_another_approves(ann, app, shop):
    request = (await ann.run("refund")).interrupt
    assert request["metadata"] == {"agent": "clerk", "tool": "refund", "mayAnswer": False}
    refused = await ann.post(resume=resolved(request, {"approved": True}))
    assert refused.status_code == 403 and "refund:approve" not in refused.text
    async with ann.stream(resume=resolved(request)) as reply:
        await reply.until("MESSAGES_SNAPSHOT")
        assert shop.refunds == []
        await app.approve(*request["id"].split("/"), by=USERS["boss"])
        assert (await reply.until()).texts == ["refund", "Done."]
    assert len(shop.refunds) == 1


async def test_a_wait_that_nobody_ends_gives_the_interrupt_again(ann, monkeypatch):
    monkeypatch.setattr("counterfoil.orchestrator.web.chat.events.HOLD_SECONDS", 0.01)
    request = (await ann.run("refund")).interrupt
    assert (await ann.run(resume=resolved(request))).interrupt == request


@pytest.mark.parametrize("approved", [True, False])
async def test_a_user_who_may_approve_does_so_once(ann, app, shop, approved):
    boss = ann.as_user("boss")
    request = (await boss.run("refund")).interrupt
    assert request["metadata"]["mayAnswer"]
    for wrong in {"approved": "no"}, {"approved": True, "editedArgs": {"account": "mine"}}:
        assert (await boss.post(resume=resolved(request, wrong))).status_code == 400
    async with boss.stream(resume=resolved(request, {"approved": approved})):
        pass
    await eventually(lambda: app.runs(status="completed"))
    assert (await boss.run(resume=resolved(request, {"approved": approved}))).outcome == "success"
    assert (await boss.post(resume=resolved(request, {"approved": not approved}))).status_code == 409
    assert len(shop.refunds) == approved


async def test_giving_up_an_interrupt_ends_its_run_and_frees_the_thread(ann, app):
    given_up = [{"interruptId": (await ann.run("refund")).interrupt["id"], "status": "cancelled"}]
    assert (await ann.run("hello", resume=given_up)).texts == ["refund", "hello", "You said hello"]
    assert [run.status for run in await app.runs()] == ["completed", "cancelled"]


async def test_an_edit_is_a_fork_that_can_keep_its_files(ann, app, shop):
    await ann.run("one")
    await ann.run([{"type": "text", "text": "two"}, attachment()])
    before = await ann.run("three")
    old = before.messages[2]
    edit = {"edit": old["id"]}
    sent = [user_message([{"type": "text", "text": "deux"}, old["content"][1]])]
    for props in edit, edit, {}:
        reply = await ann.run(thread="u", messages=sent, forwardedProps=props)
        assert reply.texts == ["one", "You said one", "deux", "You said deux"]
    assert len(shop.requests) == 4 and await shop.requests[-1].messages[-1].files[0].read() == PNG
    assert (await ann.run()).messages == before.messages
    assert (await ann.post("deux", forwardedProps=edit)).status_code == 409
    for other in "bob", "other-ann":
        assert (await ann.as_user(other).post("mine", forwardedProps=edit)).status_code == 404
    hosts = await app.run("hello", user=USERS["ann"], session="host's", context={"account": 7})
    for id in before.messages[1]["id"], f"counterfoil/{hosts.id}/prompt":
        assert (await ann.post("mine", "v", forwardedProps={"edit": id})).status_code == 400


async def test_threads_and_files_are_their_users_own_and_no_file_is_a_page(ann):
    page = attachment(b"<b>hi</b>", "text/html", 'a"\r\n.html')
    reply = await ann.run([{"type": "text", "text": "see"}, page], "a/b ü")
    path = reply.messages[0]["content"][1]["source"]["value"].removeprefix(ann.url)
    got = await ann.get(path)
    assert (got.content, got.headers["content-type"]) == (b"<b>hi</b>", "application/octet-stream")
    assert got.headers["content-disposition"] == "attachment; filename*=UTF-8''a%22%0D%0A.html"
    assert (await ann.get(path[:-4])).status_code == 404
    [thread] = (await ann.get("/threads")).json()["threads"]
    assert (thread["id"], thread["preview"]) == ("a/b ü", "see")
    listed = (await ann.get("/messages", thread="a/b ü")).json()
    assert listed["messages"] == reply.messages
    assert (await ann.get("/messages", thread="a/b ü", before=listed["before"])).json()["messages"] == []
    for other in map(ann.as_user, ["bob", "other-ann"]):
        assert (await other.get(path)).status_code == 404
        assert (await other.get("/threads")).json()["threads"] == []
        assert (await other.run(thread="a/b ü")).messages == []


async def test_bad_input_is_refused_and_starts_nothing(app):
    async with chatting(app, max_body_bytes=2000) as ann:
        link = {"type": "image", "source": {"type": "url", "value": f"{ann.url}/threads"}}
        garbled = {"type": "image", "source": {"type": "data", "value": "data:,a", "mimeType": "image/png"}}
        for content, status, cause in (
            ([link], 400, "fetches nothing"),
            ([garbled], 400, "base64"),
            ([attachment(media_type="png")], 400, "media type"),
            ([attachment(name=7)], 400, "name"),
            ([attachment(PNG * 100)], 413, "max_body_bytes"),
            ("", 400, "empty"),
            (7, 400, "messages.0"),
        ):
            response = await ann.post(content)
            assert response.status_code == status and cause in response.json()["error"]
        for thread in "", "t" * 257:
            assert (await ann.post("hello", thread)).status_code == 400
        assert (await ann.as_user("nobody").post("hello")).status_code == 401
        ann.headers["Origin"] = "https://elsewhere.example"
        assert (await ann.post("hello")).status_code == 403
    async with chatting(app, authenticate=Anonymous()) as nobody:
        assert (await nobody.post("hello")).status_code == 403
    assert await app.runs() == []


async def test_each_listed_agent_with_a_model_has_its_own_endpoint_audience_and_threads(shop):
    agents = (
        Agent("tools", tools=shop.agent.tools),
        shop.agent,
        Agent("threads", model=ScriptedModel(["Hi."])),
    )
    provider = Provider()
    async with (
        listening(provider.app),
        Orchestrator(*agents) as app,
        chatting(app, authenticate=OIDC(provider.url)) as client,
    ):
        clerk = client.as_user(provider.token(client.url, scope="shop:use"))
        other = client.as_user(provider.token(f"{client.url}/threads"), "/threads")
        assert (await clerk.run("hello")).texts[-1] == "You said hello"
        assert (await other.run("hello", "u")).texts[-1] == "Hi."
        assert (await other.get("/messages", thread="t")).status_code == 404
        assert [each["id"] for each in (await other.get("/threads")).json()["threads"]] == ["u"]
        for path, status in ("/threads", 401), ("/tools", 404), ("/fitter", 404):
            assert (await client.as_user(provider.token(client.url), path).post("hi")).status_code == status
