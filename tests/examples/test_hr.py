import asyncio
import json
import sqlite3
from contextlib import aclosing, asynccontextmanager, closing

import pytest

from examples.hr.main import create_app
from examples.hr.script import by_keyword
from tests.examples.serving import address, assert_all_replay, bearer, hosted_model, tool_calls

pytestmark = pytest.mark.anyio

NAMES = {"north": ["Ann", "Bob", "Cy", "Dee"], "south": ["Fay", "Gus", "Hal", "Ida"]}
READABLE = {1: {1, 2}, 2: {2, 3, 4}, 3: {3}, 4: {4}}
DENIED = {"status": "ERROR", "code": 403, "message": "Not allowed."}


class Site:
    def __init__(self, client, assistant, folder):
        self.client, self.assistant, self._folder = client, assistant, folder

    async def log_in(self, tenant, id):
        given = {"tenant": tenant, "employee_id": id, "password": "sample"}
        return bearer((await self.client.post("/login", json=given)).json()["token"])

    async def chat(self, user, text, **more):
        response = await self.client.post("/chat", json={"text": text, **more}, headers=user)
        return response.raise_for_status().json()

    async def ask(self, user, text):
        """The tool's result, which the scripted model repeats."""
        return result_in((await self.chat(user, text))["output"])

    async def stream(self, user, text):
        async with self.client.stream("POST", "/chat/stream", json={"text": text}, headers=user) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            return [json.loads(line[5:]) async for line in response.aiter_lines() if line.startswith("data:")]

    def sql(self, statement):
        with closing(sqlite3.connect(self._folder / "hr.db")) as db, db:
            db.execute(statement)


def result_in(output):
    assert output.startswith("[scripted model] ")
    return json.loads(output.removeprefix("[scripted model] "))


@pytest.fixture
def open_site(tmp_path, monkeypatch):
    monkeypatch.setenv("HR_DATA", str(tmp_path))
    monkeypatch.delenv("HR_MODEL", raising=False)
    monkeypatch.delenv("HR_ATTENDANCE", raising=False)

    @asynccontextmanager
    async def open_site():
        app = create_app()
        with address() as where:
            async with where.serve(app) as client:
                yield Site(client, app.state.assistant, tmp_path)
                await assert_all_replay(app.state.assistant)

    return open_site


async def test_concurrent_users_of_both_tenants_read_only_themselves_and_their_direct_reports(open_site):
    async def visit(tenant, id):
        user = await site.log_in(tenant, id)

        async def about(other):
            question = f"Who is employee {other}?"
            if other % 2:
                return await site.ask(user, question)
            return result_in((await site.stream(user, question))[-1]["output"])

        others = [1, 2, 3, 4, 99]
        for other, answer in zip(others, await asyncio.gather(*map(about, others)), strict=True):
            if other in READABLE[id]:
                assert answer["result"]["name"] == NAMES[tenant][other - 1]
            else:
                assert answer == DENIED

    async with open_site() as site:
        await asyncio.gather(*(visit(tenant, id) for tenant in NAMES for id in READABLE))
        assert len(await site.assistant.runs(limit=1000)) == 40


async def test_the_seven_tools_give_declared_fields_of_the_users_own_tenant(open_site):
    answers = {
        "Who am I?": {"id": 3, "name": "Hal", "title": "Engineer", "department_id": 1},
        "How big is my department?": {"name": "Engineering, south", "headcount": 5},
        "Who is my manager?": {"name": "Gus", "title": "Team lead"},
        "My leave balances?": [
            {"kind": "annual", "granted_minutes": 14400, "taken_minutes": 1440},
            {"kind": "sick", "granted_minutes": 4800, "taken_minutes": 0},
        ],
        "How much leave can I take?": 12960,
        "My attendance?": {"day": "2030-03-04", "minutes_worked": 453},
        "What is the holiday rule?": [
            {"title": "Annual leave", "text": "Staff at south get 30 days of holiday a year."}
        ],
    }
    async with open_site() as site:
        hal = await site.log_in("south", 3)
        for question, answer in answers.items():
            assert await site.ask(hal, question) == {"status": "SUCCESS", "result": answer}
        for topic in ("manager", "balances", "leave", "attendance"):
            assert await site.ask(hal, f"The {topic} of employee 2?") == DENIED
        assert (await site.ask(hal, f"Who is employee {10**30}?"))["code"] == 400


async def test_changes_in_the_applications_own_tables_count_at_once(open_site):
    async with open_site() as site:
        ann = await site.log_in("north", 1)
        assert await site.ask(ann, "Who is employee 3?") == DENIED
        site.sql("UPDATE employees SET manager_id = 1 WHERE tenant = 'north' AND id = 3")
        assert (await site.ask(ann, "Who is employee 3?"))["result"]["name"] == "Cy"

        site.sql("DELETE FROM role_permissions WHERE tenant = 'north' AND permission = 'hr:leave'")
        run = await site.assistant.get((await site.chat(ann, "My leave balances?"))["id"])
        assert [denial.reason for denial in run.denials] == ["permission"]


async def test_a_stream_tells_of_the_tool_and_then_gives_the_text(open_site):
    async with open_site() as site:
        *updates, done = await site.stream(await site.log_in("north", 3), "How much leave can I take?")

    assert [(update["type"], update["tool"]) for update in updates] == [
        ("tool_started", "get_available_leave_minutes"),
        ("tool_finished", "get_available_leave_minutes"),
        *[("text", None)] * len(done["output"].split()),
    ]
    assert done["status"] == "completed" and done["output"] == "".join(each["text"] for each in updates)
    assert result_in(done["output"])["result"] == 10560


async def test_updates_arrive_while_the_run_goes_on_and_hanging_up_cancels_it(open_site, monkeypatch):
    async def slow(request):
        return await asyncio.Event().wait() if request.turn else by_keyword(request)

    monkeypatch.setattr("examples.hr.assistant.by_keyword", slow)
    async with open_site() as site:
        cy = await site.log_in("north", 3)
        request = site.client.stream("POST", "/chat/stream", json={"text": "Who?"}, headers=cy)
        async with request as response, aclosing(response.aiter_lines()) as lines:
            assert await anext(lines) == "event: tool_started"
            [run] = await site.assistant.runs()
            assert run.status == "running"
        assert (await site.assistant.wait(run.id)).status == "cancelled"


async def test_refusals_have_their_status_codes_streamed_or_not(open_site):
    async with open_site() as site:
        for id, password in ((1, "wrong"), (99, "sample")):
            given = {"tenant": "north", "employee_id": id, "password": password}
            assert (await site.client.post("/login", json=given)).status_code == 401
        guest, cy = await site.log_in("north", 5), await site.log_in("north", 3)
        for path in ("/chat", "/chat/stream"):
            for user, session, status in (
                ({}, None, 401),
                (bearer("x"), None, 401),
                (guest, None, 403),
                (cy, "", 400),
            ):
                response = await site.client.post(path, json={"text": "Hi", "session": session}, headers=user)
                assert response.status_code == status


async def test_without_the_attendance_module_its_tool_answers_501_and_the_rest_work(open_site, monkeypatch):
    monkeypatch.setenv("HR_ATTENDANCE", "off")
    async with open_site() as site:
        site.sql("DROP TABLE shifts")
        cy = await site.log_in("north", 3)
        assert (await site.ask(cy, "My attendance?"))["code"] == 501
        assert (await site.ask(cy, "Who am I?"))["result"]["name"] == "Cy"


async def test_a_hosted_model_sees_only_that_users_tools_and_session(open_site, monkeypatch):
    bodies = []

    async def answer(body):
        bodies.append(body)
        if body["messages"][-1]["role"] == "tool":
            return {"content": "Done."}
        return tool_calls("get_user_summary", '{"user_id": 4}')

    monkeypatch.setenv("HR_MODEL", "openai:sample")
    async with hosted_model(monkeypatch, answer), open_site() as site:
        dee, ida = await site.log_in("north", 4), await site.log_in("south", 4)
        for user, text in ((dee, "first"), (ida, "other"), (dee, "second")):
            assert (await site.chat(user, text, session="chat-1"))["output"] == "Done."

    prompts = [[m["content"] for m in body["messages"] if m["role"] == "user"] for body in bodies[::2]]
    assert prompts == [["first"], ["other"], ["first", "second"]]
    assert "employee 4" in bodies[0]["messages"][0]["content"]
    assert {tool["function"]["name"] for tool in bodies[0]["tools"]} == {
        "get_department_summary",
        "get_manager",
        "get_user_summary",
        "search_knowledge",
    }
    assert "Ida" in json.dumps(bodies[3]) and "Dee" not in json.dumps(bodies[3])
