"""A program that is written against the first release, and is run by that release and by today's.

`python payroll.py DATABASE ACTION RUN` does one of the actions at the end.
"""

import asyncio
import sys

from counterfoil.agents import Agent, Approval, Related, call, delegate, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator

MODEL = """\
model
  schema 1.1
type user
type desk
  relations
    define staff: [user]
"""
ANN, BOSS = Principal("user:ann", {"pay"}), Principal("user:boss", {"approve"})
ANN_IS_STAFF = ("user:ann", "staff", "desk:payroll")


@tool(permission="pay", approval=Approval("approve"))
async def pay(amount: int) -> str:
    """Pay a salary."""
    return f"paid {amount}"


@tool(permission="audit", requires=Related("staff", "desk:{desk}"), read_only=True)
async def audit(desk: str) -> str:
    """Read a desk's books."""
    return "sound"


def application(db):
    script = ScriptedModel([call(audit, desk="tax"), call(pay, amount=500), "Done."])
    cashier = Agent("cashier", tools=[audit, pay], requires=Related("staff", "desk:payroll"), model=script)
    lead = Agent("lead", delegates=[cashier], model=ScriptedModel([delegate(cashier, "Pay."), "All done."]))
    return Orchestrator(lead, store=db, relation_model=MODEL)


async def main(db, action, run_id):
    async with application(db) as app:
        if action == "start":
            await app.relations.write([ANN_IS_STAFF])
            run = await app.run("Pay Ann.", user=ANN, run_id=run_id)
        elif action == "pay-after-dismissal":
            await app.relations.delete([ANN_IS_STAFF])
            await app.approve(run_id, "g2-2-1", by=BOSS)
            run = await app.resume(run_id)
        else:
            run = await app.cancel(run_id)
    print(run.status)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
