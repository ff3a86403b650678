"""Large arguments and results, through a real orchestrator."""

import json
import resource
import sys
from typing import Any

from pydantic import BaseModel

from benchmarks.stress_cases.harness import Trial, case
from counterfoil.agents import Agent, ToolCall, tool
from counterfoil.agents.mcp import MCPTool, StdioServer
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal, Range, Scope
from counterfoil.orchestrator import Orchestrator

SERVER = """
import json, sys
from mcp.server import MCPServer

server = MCPServer("rows")
ROWS = json.dumps([{"id": n, "name": "Ann Example", "amount": 1.5} for n in range(int(sys.argv[1]))])

@server.tool(structured_output=False)
def rows() -> str:
    return ROWS

@server.tool()
def count(ids: list[int]) -> str:
    return str(len(ids))

server.run()
"""


class Row(BaseModel):
    id: int
    name: str
    amount: float


def make_rows(count: int) -> list[dict[str, Any]]:
    return [{"id": number, "name": "Ann Example", "amount": 1.5} for number in range(count)]


def make_ids(count: int) -> list[int]:
    return [1_000 + number % 9_000 for number in range(count)]


def server_of(trial: Trial, row_count: int) -> StdioServer:
    (trial.folder / "server.py").write_text(SERVER)
    tools = [MCPTool("rows", public=True, returns=list[Row]), MCPTool("count", public=True, returns=str)]
    return StdioServer([sys.executable, trial.folder / "server.py", str(row_count)], tools=tools)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


async def one_call(
    trial: Trial, source: object, name: str, arguments: dict[str, Any], scope: Scope | None = None
) -> dict[str, Any]:
    """Measures a run of one call, and gives what the model was told."""
    model = ScriptedModel([ToolCall(name=name, arguments=json.dumps(arguments)), "Done."])
    agents = Agent("clerk", model=model, tools=[source]), Agent("idle", model=ScriptedModel(["Ready."]))
    async with Orchestrator(*agents, store=trial.folder / "runs.db") as app:
        await app.run("Warm up.", user=Principal("user:ann"), agent="idle")
        before = peak_megabytes()
        async with trial.measured():
            await app.run("Go.", user=Principal("user:ann"), scope=scope)
        trial.figures["further MB"] = peak_megabytes() - before
    return json.loads(model.requests[-1].messages[-1].content)


async def return_rows(trial: Trial, count: int) -> dict[str, Any]:
    made = make_rows(count)

    @tool(public=True, returns=list[Row])
    async def rows() -> Any:
        return made

    return await one_call(trial, rows, "rows", {})


@case("a result of 100,000 rows, which is refused", most_growth=2)
async def oversized_result(trial: Trial) -> None:
    told = await return_rows(trial, 100_000 * trial.factor)
    assert "more than 1000000 bytes" in told["message"], told


@case("a server's result of 30,000 rows, which is refused once it has arrived", most_growth=15)
async def oversized_mcp_result(trial: Trial) -> None:
    told = await one_call(trial, server_of(trial, 30_000 * trial.factor), "rows", {})
    assert "more than 1000000 bytes" in told["message"], told


@case("a legal result of 0.099 MB", most_growth=15)
async def large_result(trial: Trial) -> None:
    told = await return_rows(trial, 1_880 * trial.factor)
    assert len(told["result"]) == 1_880 * trial.factor


@case("a legal argument of 0.099 MB, in objects", most_growth=15)
async def large_argument(trial: Trial) -> None:
    @tool(public=True)
    async def count(rows: list[Row]) -> int:
        return len(rows)

    told = await one_call(trial, count, "count", {"rows": make_rows(1_880 * trial.factor)})
    assert told["result"] == 1_880 * trial.factor


@case("a legal argument of 0.099 MB, in numbers under a constraint", most_growth=15)
async def large_constrained_argument(trial: Trial) -> None:
    @tool(public=True)
    async def count(ids: list[int]) -> int:
        return len(ids)

    scope = Scope(arguments={"ids": Range(max=10_000)})
    told = await one_call(trial, count, "count", {"ids": make_ids(16_500 * trial.factor)}, scope)
    assert told["result"] == 16_500 * trial.factor


@case("a legal argument of 0.099 MB for a server", most_growth=15)
async def large_mcp_argument(trial: Trial) -> None:
    told = await one_call(trial, server_of(trial, 0), "count", {"ids": make_ids(16_500 * trial.factor)})
    assert told["result"] == str(16_500 * trial.factor)
