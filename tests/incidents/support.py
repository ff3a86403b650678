"""A personnel office whose relation model lets colleagues read each other's salaries."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace

from typer.main import get_command

from counterfoil.agents import Approval, Related, call, delegate, tool
from counterfoil.credentials import Principal, Range
from counterfoil.orchestrator import Orchestrator
from counterfoil.orchestrator.cli import app as command_line
from tests.world import scripted

READ, PAY, APPROVE = "hr:read", "hr:pay", "hr:approve"
BROAD = """\
model
  schema 1.1
type user
type department
  relations
    define member: [user]
    define manager: [user]
type employee
  relations
    define owner: [user]
    define auditor: [user]
    define department: [department]
    define viewer: owner or manager from department or member from department
"""
FIXED = BROAD.replace(" or member from department", "")
TUPLES = [
    ("user:ann", "owner", "employee:41"),
    ("user:ann", "member", "department:sales"),
    ("user:mia", "manager", "department:sales"),
    ("user:zed", "member", "department:legal"),
    ("department:sales", "department", "employee:41"),
    ("department:sales", "department", "employee:42"),
    ("department:legal", "department", "employee:77"),
    ("department:secret", "department", "employee:99"),
]
ANN, MIA = Principal("user:ann", {READ}), Principal("user:mia", {READ, PAY})
BOSS = Principal("user:boss", {APPROVE})
VIEWER = Related("viewer", "employee:{employee_id}")


def salary_tool(doc="Look up a salary.", **options):
    async def get_salary(employee_id: int) -> int:
        return 1000 + employee_id

    get_salary.__doc__ = doc
    return tool(**{"permission": READ, "requires": VIEWER, "read_only": True, **options})(get_salary)


def bonus_tool(**options):
    async def pay_bonus(employee_id: int, amount: int) -> str:
        """Pay a bonus."""
        return "paid"

    approval = Approval(APPROVE, unless={"amount": Range(max=100)})
    return tool(**{"permission": PAY, "requires": VIEWER, "approval": approval, **options})(pay_bonus)


def read(number):
    return call("get_salary", employee_id=number)


def pay(amount, number=42):
    return call("pay_bonus", employee_id=number, amount=amount)


def clerk(turns=None, tools=None, **options):
    """By default it reads Ann's record, a colleague's and a stranger's."""
    turns = turns or [read(41), read(42), read(77), "Done."]
    return scripted(
        "clerk", turns, tools=[salary_tool(), bonus_tool()] if tools is None else tools, **options
    )


def supervisor(*below, asking=None, **options):
    turns = [delegate(below[0], "Look them up.", **(asking or {})), "All done."]
    return scripted("supervisor", turns, delegates=list(below), **options)


def office(*agents, store=":memory:", model=BROAD, **options):
    return Orchestrator(*(agents or [clerk()]), store=store, relation_model=model, **options)


async def record(app, user=ANN, prompt="Salaries, please.", **options):
    """One run, on an orchestrator that is opened just for it."""
    async with app:
        await app.relations.tenant(user.tenant).write(TUPLES)
        return await app.run(prompt, user=user, **options)


def flipped(flips):
    return [(flip.tool, flip.arguments.get("employee_id"), flip.before, flip.after) for flip in flips]


def seqs(run, type):
    return [seq for seq, event in enumerate(run.events, 1) if event.type == type]


COMMAND = get_command(command_line)


def cli(*arguments, exits=0):
    """In a thread, since a command starts an event loop of its own."""
    with (
        ThreadPoolExecutor(1) as thread,
        redirect_stdout(StringIO()) as out,
        redirect_stderr(StringIO()) as err,
    ):
        ending = thread.submit(COMMAND.main, [*map(str, arguments)], "counterfoil").exception()
    if not isinstance(ending, SystemExit):
        raise ending
    assert ending.code == exits, out.getvalue() + err.getvalue()
    return SimpleNamespace(stdout=out.getvalue(), stderr=err.getvalue())


def cli_json(*arguments, exits=0):
    return json.loads(cli(*arguments, "--json", exits=exits).stdout)
