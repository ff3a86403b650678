"""The agents, and the one rule about whose data they may read."""

from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker

from counterfoil.agents import Agent, Related, ToolContext
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator
from examples.hr import tools
from examples.hr.accounts import Accounts, employee_id
from examples.hr.script import TypingModel, by_keyword, plan_leave
from examples.hr.tables import Employee

RELATIONS = """
model
  schema 1.1
type user
type employee
  relations
    define owner: [user]
    define manager: [user]
    define viewer: owner or manager
"""


async def reporting_line(ctx: ToolContext, name: str) -> list[tuple[str, str, str]]:
    """Read from the employees table for each check, so there is no copy to keep in step."""
    employee = await ctx.deps.get(Employee, (ctx.tenant, int(name.removeprefix("employee:"))))
    if employee is None:
        return []
    people = {"owner": employee.id, "manager": employee.manager_id}
    return [(f"user:{id}", relation, name) for relation, id in people.items() if id is not None]


def instructions(user: Principal | None, context: object) -> str:
    assert user, "the agent's permission keeps out a run with no user"
    return (
        f"You are the HR assistant, talking to employee {employee_id(user)}. "
        f"Today is {datetime.now(UTC).date()}. Answer from your tools, and say so if one is refused."
    )


def build_assistant(
    sessions: async_sessionmaker[AsyncSession], *, store: Path, model: str | None, attendance: bool
) -> Orchestrator:
    planner = Agent(
        "planner",
        model=model or ScriptedModel(plan_leave, record=False),
        description="Helps an employee to plan time off. Give it the employee's id.",
        instructions="Ask which kind of leave is meant, and say how many days of it are left.",
        permission="hr:leave",
        tools=[tools.get_available_leave_minutes],
        asks=True,
    )
    agent = Agent(
        "hr",
        model=model or TypingModel(by_keyword, record=False),
        instructions=instructions,
        permission="hr:assistant",
        tools=[
            tools.get_user_summary,
            tools.get_department_summary,
            tools.get_manager,
            tools.get_leave_balances,
            tools.get_available_leave_minutes,
            tools.Attendance() if attendance else tools.Attendance,
            tools.search_knowledge,
        ],
        delegates=[planner],
    )
    return Orchestrator(
        agent,
        store=store,
        relation_model=RELATIONS,
        guards={"user_id": Related("viewer", "employee:{user_id}", lookup=reporting_line)},
        permission_source=Accounts(sessions).permissions,
        deps=lambda ctx: sessions(),
    )
