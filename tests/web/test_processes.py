"""`counterfoil serve` as a process: its flags, its streams, its signals and its death."""

import asyncio
import json
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters, stdio_client, types
from typer.testing import CliRunner

from counterfoil.orchestrator import Orchestrator
from counterfoil.orchestrator.cli import app as cli
from tests.servers import free_port, temporary_postgres
from tests.web.shop import BOSS, BOTH
from tests.web.support import connected, eventually, http_client, names, post, told

pytestmark = [pytest.mark.anyio, pytest.mark.long]

SERVE = [sys.executable, "-m", "counterfoil.orchestrator.cli", "serve", "shop:app"]
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
AS_ANN = ["--stdio", "--as", "user:ann", "--permission", "order:refund"]
PAY = {
    "jsonrpc": "2.0",
    "id": 2,
    "method": "tools/call",
    "params": {"name": "pay", "arguments": {"order_id": 7}},
}


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@asynccontextmanager
async def started(*flags, **pipes):
    process = await asyncio.create_subprocess_exec(*SERVE, *flags, env=ENVIRONMENT, **pipes)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


@asynccontextmanager
async def replica(*flags, url=None):
    """Gives the process, and the endpoint at which this very one is reached."""
    port = free_port()
    own_url = f"http://127.0.0.1:{port}"

    async def is_up():
        assert process.returncode is None
        with suppress(httpx2.ConnectError):
            return (await http.get(f"{own_url}/health")).is_success

    async with (
        started("--url", url or own_url, "--port", str(port), *flags) as process,
        http_client() as http,
    ):
        await eventually(is_up)
        yield process, f"{own_url}/mcp"


async def has_paid():
    return Path("payments").exists() and Path("payments").read_text()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_nothing_that_user_code_prints_reaches_a_stdio_client(mode):
    server = StdioServerParameters(command=SERVE[0], args=[*SERVE[1:], *AS_ANN], env=ENVIRONMENT)
    named = types.Implementation(name="desktop", version="1")
    with Path("errors").open("w") as errors:
        async with Client(stdio_client(server, errors), mode=mode, client_info=named) as client:
            assert await names(client) == ["chatter", "pay"]
            assert (await client.call_tool("chatter")).content[0].text == "read ''"
    printed = ["printed at import", "printed by a tool", "written by a tool", "printed by a child"]
    assert Path("errors").read_text().splitlines() == printed
    async with Orchestrator(store="runs.db") as app:
        assert [(run.user.id, run.client) for run in await app.runs()] == [("user:ann", "desktop")]


@pytest.mark.parametrize("ending", ["signal", "end of input"])
async def test_a_stdio_server_finishes_a_write_before_it_ends(ending):
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "sh", "version": "1"},
    }
    messages = [
        {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello},
        {"jsonrpc": "2.0", "method": "notifications/initialized"},
        PAY,
    ]
    async with started(*AS_ANN, stdin=asyncio.subprocess.PIPE, stdout=asyncio.subprocess.PIPE) as process:
        process.stdin.write("".join(json.dumps(message) + "\n" for message in messages).encode())
        await eventually(has_paid)
        process.terminate() if ending == "signal" else process.stdin.close()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(process.wait(), 1)
        Path("release").touch()
        replies = [json.loads(line) for line in (await process.stdout.read()).splitlines()]
        assert await process.wait() == 0
        process.stdin.close()
    assert replies[-1]["result"]["content"][0]["text"] == "paid"


async def test_sigterm_refuses_new_connections_and_finishes_a_write(provider):
    async def is_refused():
        try:
            await post(endpoint)
        except httpx2.TransportError:
            return True

    async with replica("--issuer", provider.url) as (process, endpoint):
        paying = asyncio.create_task(post(endpoint, provider.token(endpoint, scope=BOTH), json=PAY))
        await eventually(has_paid)
        process.terminate()
        await eventually(is_refused)
        Path("release").touch()
        assert (await paying).json()["result"]["content"][0]["text"] == "paid"
        assert await process.wait() == 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
async def test_a_write_that_a_dying_server_cut_short_is_not_repeated_and_its_caller_is_told(provider, how):
    flags = "--issuer", provider.url, "--drain-seconds", "0"
    token = provider.token("https://gate.example/mcp", scope=BOTH)
    async with replica(*flags, url="https://gate.example") as (process, endpoint):
        paying = asyncio.create_task(post(endpoint, token, json=PAY))
        await eventually(has_paid)
        process.send_signal(how)
        await process.wait()
        with suppress(httpx2.TransportError):
            assert "paid" not in (await paying).text
    Path("release").touch()

    async with (
        replica(*flags, url="https://gate.example") as (_, endpoint),
        connected(endpoint, token) as client,
    ):
        await client.list_tools()
        answer = told(await client.call_tool("pay", {"order_id": 7}))
    assert answer["code"] == 504
    assert "Outcome unknown" in answer["message"]
    assert Path("payments").read_text() == "7\n"
    async with Orchestrator(store="runs.db") as app:
        [run] = await app.runs(had="unknown")
        assert [call.tool for call in run.unknown] == ["pay"]
        assert (await app.replay(run.id)).identical


async def test_replicas_on_one_postgresql_share_approvals_and_unknown_outcomes(provider):
    public, big = "https://gate.example", {"order_id": 7, "amount": 500}
    token = provider.token([f"{public}/mcp", f"{public}/mcp/desk"], scope=BOTH)
    with temporary_postgres() as postgres:
        flags = "--issuer", provider.url, "--db", postgres.url(), "--keys", "keys.json"
        async with replica(*flags, url=public) as (doomed, one), replica(*flags, url=public) as (_, other):
            async with connected(f"{one}/desk", token) as first, connected(f"{other}/desk", token) as second:
                orders = [
                    each.call_tool("get_order", {"order_id": n}) for n in range(8) for each in (first, second)
                ]
                assert not any(result.is_error for result in await asyncio.gather(*orders))
                waiting = told(await first.call_tool("refund", big))
                assert told(await second.call_tool("refund", big)) == waiting
                async with Orchestrator(store=postgres.url(), keys="keys.json") as app:
                    await app.approve(waiting["run"], waiting["requests"][0], by=BOSS)
                    repeats = await asyncio.gather(
                        first.call_tool("refund", big), second.call_tool("refund", big)
                    )
                    [run] = await app.runs(agent="desk")
                assert sorted(result.is_error for result in repeats) == [False, True]
                assert [call.tool for call in run.calls] == ["get_order"] * 16 + ["refund"]

            paying = asyncio.create_task(post(one, token, json=PAY))
            await eventually(has_paid)
            doomed.kill()
            with pytest.raises(httpx2.TransportError):
                await paying
            await doomed.wait()
            Path("release").touch()
            async with connected(other, token) as client:
                assert told(await client.call_tool("pay", {"order_id": 7}))["code"] == 504
    assert Path("payments").read_text() == "7\n"


async def test_flags_choose_the_audience_the_user_and_the_limits(provider):
    flags = "--audience", "api://shop", "--user-from", "shop:user_of", "--max-body-bytes", "2000"
    token = provider.token("api://shop", email="ann@example.com", roles=["order:refund"])
    async with replica("--issuer", provider.url, *flags) as (_, endpoint):
        async with connected(endpoint, token) as client:
            assert await names(client) == ["chatter", "pay"]
        assert (await post(endpoint, token, content=b" " * 2001)).status_code == 413


async def test_anonymous_mode_acts_as_the_user_that_it_was_given():
    async with replica("--anonymous", *AS_ANN[1:]) as (_, endpoint), connected(endpoint) as client:
        assert await names(client) == ["chatter", "pay"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "Give --stdio, or --url with --issuer"),
        ("--url http://127.0.0.1:1", "Give --stdio, or --url with --issuer"),
        ("--stdio --url http://127.0.0.1:1", "Give --stdio, or --url with --issuer"),
        ("--url https://gate.example --anonymous", "must have a URL on loopback"),
        ("--url http://127.0.0.1:1 --anonymous --host 0.0.0.0", "listens only on loopback"),
        ("--url http://gate.example --issuer https://id.example", "must start with https://"),
        ("--url https://gate.example --issuer https://id.example --as user:ann", "--as needs --stdio or"),
        ("--url https://gate.example --issuer https://id.example --user-from shop:nothing", "Can't load"),
        ("--stdio --permission order:read", "--permission needs --as"),
        ("--stdio --port 1", "--port needs --url"),
    ],
)
def test_flags_that_do_not_fit_are_refused_with_the_fix(flags, message, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    result = CliRunner().invoke(cli, ["serve", "shop:app", *flags.split()])
    assert (result.exit_code, message in result.output) == (2, True), result.output
