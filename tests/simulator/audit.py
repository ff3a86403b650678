"""What an auditor finds afterwards, with the log and the public keys alone."""

import json

from tests.simulator.checkers.naive import Violation, require
from tests.simulator.disk import Stream

VERDICTS = {"call.allowed": "allowed", "grant.issued": "allowed", "call.denied": "denied"}
VERDICTS["question.asked"] = "allowed"


def no_clock():
    raise Violation("Exact", "replay read the clock")


async def audit(sim, app):
    before = len(sim.trace)
    for run in sim.owners:
        found = await app.replay(run)
        require(found.identical, "Exact", f"{run} replays differently: {found.divergences[:1]}")
        await _explain_calls(sim, app, run)
    if forged := _forge(sim):
        run, seq = forged
        places = [divergence.seq for divergence in (await app.replay(run)).divergences]
        require(places[:1] == [seq], "Exact", f"event {seq} of {run} was forged; replay named {places}")
    # Someone who was slow to act may only now be refused, by an orchestrator that has closed.
    only_read = all(fact.kind in ("read", "refused") for fact in sim.trace[before:])
    require(only_read, "Exact", "replay touched a model, a tool, the host or the log")


async def _explain_calls(sim, app, run):
    """The run has ended, so each of its calls has a last verdict."""
    events = [json.loads(record.body) for record in sim.disk.streams[f"run/{run}"].records]
    last = {event["call"]: event for event in events if event["type"] in VERDICTS and "call" in event}
    for call, event in last.items():
        what = f"{call} of {run}, logged as {event.get('reason', 'allowed')},"
        try:
            found = await app.explain(run, call)
        except Exception as error:
            raise Violation("Explained", f"{what} can't be explained: {error!r}") from error
        same = (found.verdict, found.reason) == (VERDICTS[event["type"]], event.get("reason"))
        require(same, "Explained", f"{what} is explained as {found.verdict}, {found.reason}")
        not_passed = [(check.kind, check.passed) for check in found.checks if not check.passed]
        if found.verdict == "denied":
            agrees = not_passed[:1] == [(event["reason"], False)]
        else:
            agrees = found.checks and not not_passed
        require(agrees, "Explained", f"{what} has the checks {found.checks}")
        sim.seen[f"explained: {event.get('reason', 'allowed')}"] += 1


def _forge(sim):
    """Turn one verdict into its opposite, with the chain redone."""
    verdicts = [
        record
        for run in sim.owners
        for record in sim.disk.streams[f"run/{run}"].records
        if record.body.startswith((b'{"type":"call.denied"', b'{"type":"call.allowed"'))
    ]
    if not verdicts:
        return None
    record = sim.rng.choice(verdicts)
    event = json.loads(record.body)
    opposite = {"type": "call.allowed", "v": event["v"], "call": event["call"]}
    if event["type"] == "call.allowed":
        opposite |= {"type": "call.denied", "reason": "scope", "code": 403, "message": "No."}
    bodies = [other.body for other in sim.disk.streams[record.stream].records]
    bodies[record.seq - 1] = json.dumps(opposite).encode()
    sim.disk.streams[record.stream] = Stream(0)
    sim.disk.streams[record.stream].extend(record.stream, bodies)
    sim.seen["a verdict was forged"] += 1
    return record.stream.removeprefix("run/"), record.seq
