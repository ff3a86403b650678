import json
import re

import pytest

from counterfoil.agents import ToolCall, call
from counterfoil.credentials import Principal
from counterfoil.orchestrator import NotFound
from tests.incidents.support import ANN, BOSS, MIA, TUPLES, clerk, office, pay, read, supervisor

pytestmark = pytest.mark.anyio


async def outcomes(app, made):
    return [(check.kind, check.passed) for check in (await app.explain(made.run_id, made.id)).checks]


async def test_a_denied_call_shows_what_passed_what_failed_and_what_was_not_reached(db):
    async with office(clerk([call("get_salary"), read(77), "Done."]), store=db) as app:
        await app.relations.write(TUPLES)
        run = await app.run("Salaries.", user=ANN)
        unread, unrelated = [await outcomes(app, denial) for denial in run.denials]
        with pytest.raises(NotFound, match="no call 'g9'"):
            await app.explain(run.id, "g9")
    between = ["token", "agents", "permission", "scope"]
    assert unread == [
        ("offer", True),
        ("invalid_arguments", False),
        *((k, None) for k in [*between, "relation"]),
    ]
    assert unrelated == [*((kind, True) for kind in ["offer", "arguments", *between]), ("relation", False)]


@pytest.mark.parametrize(
    ("answer", "verdict", "last"),
    [("approve", "allowed", ("approval", True)), ("reject", "denied", ("rejected", False))],
)
async def test_an_approval_is_unanswered_until_someone_answers(db, answer, verdict, last):
    async with office(clerk([pay(500), "Done."]), store=db) as app:
        await app.relations.write(TUPLES)
        [request] = (await app.run("Pay.", user=MIA)).pending
        *earlier, waiting = await outcomes(app, request)
        assert (waiting, {passed for _, passed in earlier}) == (("approval", None), {True})
        await getattr(app, answer)(request.run_id, request.id, by=BOSS)
        await app.resume(request.run_id)
        assert await outcomes(app, request) == [*earlier, last]
        assert (await app.explain(request.run_id, request.id)).verdict == verdict


async def test_a_revoked_grant_is_not_ticked_in_python_or_on_the_page(db):
    async with office(supervisor(clerk([pay(500), "Done."])), store=db) as app:
        await app.relations.write(TUPLES)
        [request] = (await app.run("Pay.", user=MIA)).pending
        await app.revoke(request.run_id, "g2")
        assert await outcomes(app, request) == [("revoked", False)]
        page = await app.view(request.run_id)
    data = json.loads(re.search(r'(\{"events":.*\})\s*</script>', page)[1])
    [denial] = [event for event in data["events"] if event["type"] == "call.denied"]
    assert [check["passed"] for check in denial["why"]["checklist"]] == [False]


@pytest.mark.parametrize(
    ("sent", "objects"),
    [
        ('{"employee_id": 42}', ("employee:42",)),
        ('{"employee_id": "42", "other": {}}', ("employee:42",)),
        ('{"employee_id": [41, 42]}', ("employee:41", "employee:42")),
        ('{"employee_id": {"id": 42}}', ()),
        ('{"employee_id": 42', ()),
    ],
)
async def test_an_attempt_at_a_hidden_tool_is_found_by_the_object_that_it_names(db, sent, objects):
    async with office(clerk([ToolCall(name="get_salary", arguments=sent), "Done."]), store=db) as app:
        [denial] = (await app.run("Salaries.", user=Principal("user:zed"))).denials
        found = await app.calls(object="employee:42")
        assert (await app.verify()).ok
    assert (denial.code, denial.objects, len(found)) == (400, objects, min(1, len(objects)))
