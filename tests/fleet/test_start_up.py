"""What an orchestrator or a worker that can't do its job says at once."""

import asyncio
import socket
import sys

import pytest
from typer.testing import CliRunner

from counterfoil.agents import DefinitionError
from counterfoil.credentials import Keys
from counterfoil.orchestrator import CounterfoilError, Temporal, cli
from counterfoil.orchestrator.runtime.temporal import fit
from counterfoil.store import Store
from tests.world import scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def refusal(monkeypatch):
    """What `counterfoil worker` says as it refuses to work for an orchestrator."""

    async def refusal(app):
        monkeypatch.setattr(sys, "path", [*sys.path])
        monkeypatch.setitem(sys.modules, "shop", type(sys)("shop"))
        sys.modules["shop"].app = app
        result = await asyncio.to_thread(CliRunner().invoke, cli.app, ["worker", "shop:app"])
        assert result.exit_code == 2, result.exception
        return result.output

    return refusal


async def test_a_worker_whose_keys_did_not_write_the_log_is_refused(connect, refusal):
    clerk, keys = scripted("clerk", []), Keys.generate()
    async with connect(clerk, keys=keys) as app:
        await app.submit("hello")
    assert "keys that wrote this log" in await refusal(connect(clerk, keys=Keys.generate()))
    assert "public only" in await refusal(connect(clerk, keys=Keys.from_jwks(keys.jwks())))
    assert "signing key is not at" in await refusal(connect(clerk))


async def test_a_worker_says_which_agents_it_lacks_and_which_differ(connect, refusal, office):
    async with connect(scripted("clerk", []), scripted("reader", [])) as app:
        await app.submit("hello", run_id="r")
        assert await fit.differences(app._owner.services) == []
    assert "lacks: 'clerk' (run r)" in await refusal(connect(scripted("reader", [])))
    async with connect(scripted("clerk", [], tools=[office.latest]), scripted("reader", [])) as app:
        assert await fit.differences(app._owner.services) == ["agent clerk", f"tool {office.latest.name}"]


async def test_a_worker_needs_an_orchestrator_with_temporal(connect, refusal):
    assert "temporal=" in await refusal(connect(scripted("clerk", []), temporal=None))


async def test_a_missing_extra_gives_the_install_command(connect, refusal, monkeypatch):
    monkeypatch.delitem(sys.modules, "counterfoil.orchestrator.runtime.temporal.fleet", raising=False)
    monkeypatch.setitem(sys.modules, "temporalio.client", None)
    assert 'pip install ".[temporal]"' in await refusal(connect(scripted("clerk", [])))


async def test_an_absent_server_or_namespace_is_named_and_a_reader_needs_neither(connect, temporal, db):
    with socket.socket() as held:  # and never listened on
        held.bind(("127.0.0.1", 0))
        silent = Temporal(f"127.0.0.1:{held.getsockname()[1]}", api_key="secret-key", tls=False)
        for settings in (silent, Temporal(temporal, namespace="elsewhere")):
            with pytest.raises(
                CounterfoilError, match=f"{settings.namespace}.*{settings.address}"
            ) as refused:
                await connect(scripted("clerk", []), temporal=settings).__aenter__()
            assert "secret-key" not in f"{refused.value} {settings}"
        async with connect(scripted("clerk", []), temporal=silent, store=Store(db, read_only=True)) as app:
            assert await app.runs() == []


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"store": ":memory:"}, "in memory"),
        ({"temporal": "grpc://x:1"}, "address"),
        ({"temporal": True}, "address"),
    ],
)
async def test_a_setting_that_cannot_work_is_refused(connect, options, says):
    with pytest.raises(DefinitionError, match=says):
        await connect(scripted("clerk", []), **options).__aenter__()
