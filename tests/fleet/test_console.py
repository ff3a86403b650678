"""The console in front of a fleet: PostgreSQL, Temporal and a worker."""

import pytest

from counterfoil.credentials import Keys
from counterfoil.orchestrator import Temporal
from tests.console.desk import Desk, look, refund, request_path, visitor, words
from tests.fleet.servers import working

pytestmark = pytest.mark.anyio


async def test_an_approval_is_carried_out_by_a_worker_and_shows_on_every_page(temporal, postgres):
    options = {"store": await postgres.new_schema(), "keys": Keys.generate(), "temporal": Temporal(temporal)}
    async with Desk(**options).opened() as desk, working(desk.app):
        run = await desk.ask(look(9), refund())
        mia, ada = visitor(desk.app, "mia"), visitor(desk.app, "ada")
        assert "Refund order order_id=7" in words(await mia.get("/approvals"))
        assert "Nothing waits for you" in words(await visitor(desk.app, "max").get("/approvals"))
        await mia.post(request_path(run), data={"answer": "approve"})
        async for _ in desk.app.watch(run.id):
            pass
        assert desk.refunds == [(7, 500, "")]
        assert "The call was made, and succeeded." in words(await mia.get(request_path(run)))
        for path, saying in {
            "/runs?status=completed": "Please help.",
            "/calls?reason=relation": "order:9",
            "/access/what-if?add=user:ann+staff+store:airport": "1 decision would change",
            "/overview": "amount 500 of 20k",
        }.items():
            assert saying in words(await ada.get(path))
        assert "receipt-4711" in (await ada.get(f"/runs/{run.id}")).text
