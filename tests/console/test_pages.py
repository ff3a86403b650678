"""An auditor's pages, and the figures behind them."""

import html
import re
from datetime import timedelta

import pytest

from counterfoil.agents import Agent, Approval, File, Related, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import BadRequest, Orchestrator
from counterfoil.orchestrator.web.console import approvals, runs
from counterfoil.orchestrator.web.console.site import PAGES
from counterfoil.store import Store
from tests.console.desk import (
    ANN,
    APPROVE,
    MIA,
    MODEL,
    PEOPLE,
    SERVE,
    TUPLES,
    URL,
    look,
    mail,
    refund,
    visitor,
    words,
)

pytestmark = pytest.mark.anyio


def rows(response):
    return re.findall(r'<td>\s*<a href="/console/\w+/([^"#/]+)', response.text)


async def test_filters_and_pages_are_in_the_address(desk, clock, monkeypatch):
    for module in runs, approvals:
        monkeypatch.setattr(module, "PAGE_SIZE", 2)
    for number in range(5):
        await desk.ask(look(9), refund(), run_id=f"ann-{number}")
        await desk.ask(look(), run_id=f"bob-{number}", user=PEOPLE["bob"], session=f"s{number}")
        clock.advance(hours=1)
    oli = visitor(desk.app, "oli")
    for path, query, expected in [
        ("/runs", "?user=user:ann&had=denial", "ann-4 ann-3 ann-2 ann-1 ann-0"),
        (
            "/runs",
            "?status=completed&since=2030-01-01T01:00&until=2030-01-01T04:00",
            "bob-3 bob-2 bob-1",
        ),
        ("/calls", "?verdict=denied&reason=relation&agent=clerk&until=2030-01-01T03:00", "ann-2 ann-1 ann-0"),
        ("/calls", "?object=order:7&tool=get_order&since=2030-01-01T02:00", "bob-4 bob-3 bob-2"),
        ("/runs", "?session=s2", "bob-2"),
        ("/approvals", "?", "ann-0 ann-1 ann-2 ann-3 ann-4"),
    ]:
        found = []
        while query:
            response = await oli.get(path + query)
            found += rows(response)
            query = html.unescape("".join(re.findall(r'rel="next" href="([^"]+)"', response.text)))
        assert found == expected.split()


async def test_a_live_page_gets_data_only_when_its_run_has_grown(desk):
    run, ada = await desk.ask(refund()), visitor(desk.app, "ada")
    path = f"/runs/{run.id}/data?events={len(run.events)}"
    assert (await ada.get(path)).status_code == 204
    await desk.app.cancel(run.id)
    assert (await ada.get(path)).json()["run"]["status"] == "cancelled"


async def test_access_lists_proves_and_supposes(desk):
    await desk.ask(look(9), run_id="older")
    await desk.ask(look(), user=PEOPLE["bob"], run_id="newer")
    ada = visitor(desk.app, "ada")
    for path, saying in {
        "?user=user:ann&relation=viewer&object=order": "2 objects order:7 order:8",
        "?user=user&relation=manager&object=order:9": "1 user user:max",
        "?user=user&relation=viewer&object=order": "Give a name at one end and a type at the other:",
        "/check?user=user:ann&relation=viewer&object=order:9": "no tuple user:ann staff store:airport",
        "/check?user=user:ann&relation=veiwer&object=order:9": "veiwer",
        "/tools?user=user:ann&permissions=orders:serve": "clerk Offered get_order mail_invoice",
        "/tools?user=user:ann": "get_order · user:ann lacks orders:serve",
        "/what-if?add=user:ann+staff+store:airport": "1 decision would change",
        "/what-if?without=orders:serve&user=user:bob": "2 calls in 1 run",
        "/what-if?without=orders:sevre": "Check its spelling",
    }.items():
        assert saying in words(await ada.get("/access" + path))
    assert rows(await ada.get("/access/what-if?remove=user:bob+staff+store:harbour")) == ["newer"]
    assert (await desk.app.what_if(without="orders:serve", limit=1)).flips[0].run_id == "newer"


async def test_the_figures_count_each_event_once_as_runs_go_on(desk, clock):
    async def figures(**options):
        periods = (await desk.app.activity(tenant="north", **options)).periods
        return [(p.runs, p.allowed, p.denials, p.median_wait, p.usage.total_tokens) for p in periods]

    await desk.ask(look(), look(9))
    await desk.ask(look(), user=PEOPLE["namesake"])
    clock.advance(days=1)
    waiting = [await desk.ask(asked) for asked in (refund(), mail())]
    assert await figures(periods=1) == [(2, 0, {}, None, 0)]
    for run, answer in zip(waiting, (desk.app.approve, desk.app.reject), strict=True):
        clock.advance(minutes=10)
        await answer(run.id, run.pending[0].id, by=MIA)
        await desk.app.resume(run.id)
    await desk.ask(look())
    expected = [(1, 1, {"relation": 1}, None, 1000), (3, 2, {"rejected": 1}, timedelta(minutes=15), 3000)]
    assert await figures(periods=2) == await figures(periods=2) == expected
    page = words(await visitor(desk.app, "ada").get("/overview?span=30d"))
    assert "Runs 4 Calls allowed 3 Calls denied 2 Median time to answer 15 min Model tokens 4k" in page
    assert "tokens 4k of 5M" in page and "amount 500 of 20k" in page and "Still counting" not in page


async def test_each_quota_is_plotted_as_it_stood_at_the_end_of_each_day(desk, clock):
    for amount, days in (40, 1), (60, 6):
        await desk.ask(refund(amount))
        clock.advance(days=days)
    page = (await visitor(desk.app, "ada").get("/overview?span=30d")).text
    amounts = page.partition("<b>amount</b>")[2]
    assert re.findall(r": ([\d,]+) spent</title>", amounts) == ["40", *["100"] * 6, "60"]


async def test_counting_in_short_spells_comes_to_the_same(desk, clock):
    for _ in range(4):
        await desk.ask(look())
        clock.advance(hours=1)
    progress = []
    for _ in range(6):
        found = await desk.app.activity(tenant="north", step=timedelta(hours=1), periods=24, max_seconds=0)
        progress.append((found.total.runs, found.counted_since == found.total.start))
    assert progress == [(1, False), (2, False), (3, False), (4, False), (4, True), (4, True)]
    for bad in {"step": timedelta(minutes=5)}, {"periods": 0}, {"periods": 93}:
        with pytest.raises(BadRequest):
            await desk.app.activity(**bad)


async def test_under_a_path_every_link_stays_under_it(desk):
    await desk.ask(refund())
    oli = visitor(desk.app, "oli", url=f"{URL}/agents")
    links = set(re.findall(r'(?:href|src)="([^"]+)"', (await oli.get("/approvals")).text))
    assert len(links) == 9
    for link in links:
        assert link.startswith("/agents/console/") and (await oli.get(URL + link)).status_code == 200


async def test_no_page_writes_to_the_log_even_under_an_edited_model(tmp_path):
    async def manages(ctx, order):
        return await ctx.relations.read(object=order)

    rule = Approval(APPROVE, requires=Related("manager", "order:{order_id}", lookup=manages))

    @tool(permission=SERVE, approval=rule)
    async def refund_order(order_id: int, amount: int) -> None: ...

    def desk(model):
        clerk = Agent("clerk", tools=[refund_order], model=ScriptedModel([refund()]))
        return Orchestrator(clerk, relation_model=model, store=tmp_path / "log.db")

    async def heads():
        async with Store(tmp_path / "log.db", read_only=True) as store:
            return await store.heads([info.name for info in await store.streams("")])

    async with desk(MODEL) as app:
        await app.relations.tenant("north").write(TUPLES)
        run = await app.run(["Please help.", File(b"7", "text/plain")], user=ANN)
    question = "?user=user:ann&relation=viewer&object=order"
    queries = {
        "/access": [question, "?user=user&relation=viewer&object=order:7"],
        "/access/check": [question + ":7"],
        "/access/tools": ["?user=user:ann&permissions=orders:serve"],
        "/access/what-if": ["?without=orders:serve"],
    }
    before = await heads()
    async with desk(MODEL + "type shelf\n") as app:
        oli = visitor(app, "oli")
        for route in (route for method, route, _ in PAGES if method == "GET"):
            path = route.replace("{number:int}", "0").format(run=run.id, call=run.pending[0].id)
            for query in queries.get(route, [""]):
                assert (await oli.get(path + query)).status_code == 200, path
                assert await heads() == before, path
        assert "no relation model yet" in words(await visitor(app, "stranger").get("/access" + question))
        assert await heads() == before
