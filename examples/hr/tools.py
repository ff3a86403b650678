"""The seven tools. None checks who is asking: the guard on `user_id` in assistant.py does that for all.

They return whole rows, of which only the declared fields leave. `ctx.deps` is a database session.
"""

from datetime import date
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from sqlalchemy import func, or_, select

from counterfoil.agents import ToolContext, ToolError, tool
from examples.hr.tables import Article, Department, Employee, LeaveAccount, Shift

Id = Annotated[int, Field(ge=1, lt=2**31)]


class Colleague(BaseModel):
    name: str
    title: str


class UserSummary(Colleague):
    id: int
    department_id: int


class DepartmentSummary(BaseModel):
    name: str
    headcount: int


class LeaveBalance(BaseModel):
    kind: str
    granted_minutes: int
    taken_minutes: int


class DailyAttendance(BaseModel):
    day: date
    minutes_worked: int


class Passage(BaseModel):
    title: str
    text: str


@tool(permission="hr:directory", returns=UserSummary, read_only=True)
async def get_user_summary(user_id: Id, ctx: ToolContext) -> Employee:
    """Look up an employee's name, title and department."""
    employee: Employee = await ctx.deps.get_one(Employee, (ctx.tenant, user_id))
    return employee


@tool(permission="hr:directory", returns=Colleague, read_only=True)
async def get_manager(user_id: Id, ctx: ToolContext) -> Employee | None:
    """Name an employee's manager, if they have one."""
    employee = await ctx.deps.get_one(Employee, (ctx.tenant, user_id))
    return await ctx.deps.get(Employee, (ctx.tenant, employee.manager_id)) if employee.manager_id else None


@tool(permission="hr:directory", read_only=True)
async def get_department_summary(department_id: Id, ctx: ToolContext) -> DepartmentSummary:
    """Give a department's name and headcount."""
    department = await ctx.deps.get(Department, (ctx.tenant, department_id))
    if department is None:
        raise ToolError("There is no such department.", code=404)
    members = select(func.count(Employee.id)).filter_by(tenant=ctx.tenant, department_id=department_id)
    return DepartmentSummary(name=department.name, headcount=await ctx.deps.scalar(members))


@tool(permission="hr:leave", returns=list[LeaveBalance], read_only=True)
async def get_leave_balances(user_id: Id, ctx: ToolContext) -> list[LeaveAccount]:
    """List the leave that an employee was granted and has taken, by kind."""
    accounts = select(LeaveAccount).filter_by(tenant=ctx.tenant, employee_id=user_id)
    return list(await ctx.deps.scalars(accounts.order_by(LeaveAccount.kind)))


@tool(permission="hr:leave", read_only=True)
async def get_available_leave_minutes(user_id: Id, kind: Literal["annual", "sick"], ctx: ToolContext) -> int:
    """Give the minutes of one kind of leave that an employee can still take. A day has 480."""
    account = await ctx.deps.get(LeaveAccount, (ctx.tenant, user_id, kind))
    return account.granted_minutes - account.taken_minutes if account else 0


@tool(permission="hr:knowledge", returns=list[Passage], read_only=True)
async def search_knowledge(query: Annotated[str, Field(max_length=200)], ctx: ToolContext) -> list[Article]:
    """Search the company's handbook.

    Args:
        query: A few keywords. An article that has any of them matches.
    """
    matches = [Article.text.icontains(word, autoescape=True) for word in query.split()]
    if not matches:
        raise ToolError("Give at least one keyword.")
    return list(
        await ctx.deps.scalars(select(Article).filter_by(tenant=ctx.tenant).where(or_(*matches)).limit(5))
    )


class Attendance:
    """An optional module. Given the class in place of an instance, its tools answer 501."""

    permission = "hr:attendance"

    @tool(returns=DailyAttendance, read_only=True)
    async def get_daily_attendance(self, user_id: Id, day: date, ctx: ToolContext) -> Shift | None:
        """Give the time that an employee worked on one day, or nothing if they didn't clock in."""
        shift: Shift | None = await ctx.deps.get(Shift, (ctx.tenant, user_id, day))
        return shift
