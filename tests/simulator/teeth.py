"""Ways to break each guarantee. Each is applied to the running code in memory, and undone afterwards.

A mutation replaces a piece of source that occurs once in the library. When that source changes, so
must its row.
"""

import gc
import importlib
import inspect
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import NamedTuple

from tests.simulator.checkers.naive import Violation
from tests.simulator.simulation import Simulation


class Mutation(NamedTuple):
    checker: str
    name: str
    module: str
    old: str
    new: str


CORE, RUNTIME, LOG = "orchestrator.core.", "orchestrator.runtime.", "orchestrator.log."
# fmt: off
MUTATIONS = [Mutation(*row) for row in [
    ("Hidden", "the filter doesn't ask the gate", CORE + "turns",
     "if not gate(state, agent, catalogue.tools[name], facts)", "if True"),
    ("Hidden", "the filter runs only before the first turn", CORE + "turns",
     "(agent.offer.tools, agent.offer.delegates) != (tools, delegates)", "False"),
    ("Hidden", "a sub-agent is offered to anyone", CORE + "delegation",
     "if agent_gate(state, catalogue.agents[name], facts):", "if False:"),
    ("Hidden", "a refusal tells a hidden tool from an unknown one", CORE + "calls",
     "is not supported.", "is not supported: {refusal.reason}."),
    ("Hidden", "the filter's answers are kept though they depend on the time", LOG + "journal",
     " and graph.timeless", ""),
    ("Checked", "the check ignores the arguments", CORE + "gate",
     "call.arguments if call else None", "None"),
    ("Checked", "only the first object of a list is checked", CORE + "related",
     "in product(*choices)]", "in product(*choices)][:1]"),
    ("Checked", "the host isn't asked again before a call", RUNTIME + "calling",
     "self._host.source and permission", "False and permission"),
    ("Checked", "a sub-agent's call needs no approval", CORE + "calls",
     "tool.approval and not call.approved", "tool.approval and not call.agent.parent and not call.approved"),
    ("Checked", "anyone may approve", CORE + "gate",
     "unpermitted(by, rule.permission) or", "None and"),
    ("Checked", "the calls of a cut-off reply run", CORE + "turns",
     "deny(call, refusal, facts) if refusal else", "None if refusal else"),
    ("Checked", "a loan never expires", "relations.loans",
     "now is None or now >= loan.expires", "now is None"),
    ("Checked", "a condition that lacks its parameter passes", "relations.loans",
     "self.maybe and value.may_pass", "value.may_pass"),
    ("Narrower", "a child gets the depth that it asks for", "credentials.grants",
     "_least(self.depth, scope.depth)", "self.depth if scope.depth is None else scope.depth"),
    ("Narrower", "a child starts without its parent's constraints", "credentials.grants",
     "{tool: dict(held) for tool, held in self.tools.items() if", "{tool: {} for tool in self.tools if"),
    ("Narrower", "spending isn't charged to ancestors", CORE + "evolve",
     "call.agent.lineage()", "[call.agent]"),
    ("Narrower", "a resumed run's grants gain a minute", CORE + "lifecycle",
     "seconds=state.idle_seconds", "seconds=state.idle_seconds + 60"),
    ("Revoked", "a revocation does nothing", CORE + "lifecycle",
     "elif not state.agents[grant].ending:", 'elif reason != "revoked":'),
    ("Revoked", "other processes' relation writes aren't read", LOG + "tenant",
     "await self._streams.store.head(self._stream) != known", "not known.seq"),
    ("Revoked", "the wait for a thread comes after the check", RUNTIME + "calling",
     "if not tool.blocking:", "if not tool.blocking or await asyncio.sleep(0.05):"),
    ("Closed", "no answer from the host counts as yes", CORE + "calls",
     "if event.unanswered:", "if False:"),
    ("Closed", "a failed lookup counts as yes", CORE + "related",
     'return Refusal("host_unavailable", f"the lookup for {name} did not answer")', "continue"),
    ("Closed", "with no user, the gate is open", CORE + "gate",
     "    arguments = call.", "    if not state.user: return None\n    arguments = call."),
    ("Isolated", "tenants share one graph", LOG + "journal",
     "log.tenant(self.state.tenant)", 'log.tenant("default")'),
    ("Isolated", "a driver inherits its caller's context variables", RUNTIME + "dispatch",
     "work, context=fresh_context()", "work"),
    ("Isolated", "calls share the host's context", RUNTIME + "services",
     "deepcopy(request.context)", "request.context"),
    ("Isolated", "users share a session's name", LOG + "records",
     "[user.tenant, user.id, name]", "[name]"),
    ("Recorded", "effects start before the commit", RUNTIME + "driver",
     'self._start(only="call")', "self._start()"),
    ("Recorded", "a failed append is passed over", LOG + "streams",
     "await self.store.append(*(append for append, _ in sealed))",
     "try: await self.store.append(*(append for append, _ in sealed))\n"
     "        except db.Conflict: raise\n        except db.StoreError: pass"),
    ("Recorded", "a tool's token isn't redacted", RUNTIME + "calling",
     'text.replace(signature, "[redacted]")', "text"),
    ("Once", "an interrupted write is retried", CORE + "calls",
     "retry and (tool.read_only or tool.idempotent)", "retry"),
    ("Once", "an interrupted write is reported as a plain refusal", CORE + "calls",
     "code, message = 504, UNKNOWN", "pass"),
    ("Once", "a driver takes a rival's equal fence for its own", RUNTIME + "driver",
     "bool(batch) and ", ""),
    ("Exact", "replay judges by today's graph", "orchestrator.operations.recording",
     ".at(self.cause.revision)", ".at()"),
    ("Exact", "replay doesn't compare verdicts", "orchestrator.operations.replay",
     "recorded == derived or", "(recorded and derived) or"),
    ("Exact", "a decision reads something that isn't logged", CORE + "turns",
     "seconds = max(backoff,", 'seconds = __import__("random").random() / 100 + max(backoff,'),
    ("Results", "a stopped agent's queued calls get no result", CORE + "turns",
     'if call.phase == "settled":', 'if call.phase in ("settled", "queued", "waiting"):'),
    ("Results", "a malformed answer is taken", CORE + "turns",
     "elif event.problem is None:", "elif True:"),
    ("Results", "history is cut at a correction or a result", CORE + "requests",
     'if messages[start].role == "user" and not messages[start].correction:', "if True:"),
    ("Sessions", "a run doesn't wait for the one before it", RUNTIME + "sessions",
     "await self._clear(state.request.after)", "None"),
    ("Ends", "recovery skips runs that were running", RUNTIME + "recovery",
     "state.can_move(owner.log.now())", 'state.status == "waiting"'),
    ("Allowed", "every call is denied", CORE + "calls",
     "if event.unanswered:", "if True:"),
]]
# fmt: on


@cache
def _source(module):
    path = importlib.import_module(f"counterfoil.{module}").__file__
    return path, Path(path).read_text()


def _functions(code):
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from [inner] if inner.co_flags & inspect.CO_OPTIMIZED else _functions(inner)


def mutant(mutation):
    """The code of the one function that a mutation changes."""
    path, source = _source(mutation.module)
    assert source.count(mutation.old) == 1, f"{mutation.module} no longer has {mutation.old!r} just once"
    line = source[: source.index(mutation.old)].count("\n") + 1
    compiled = compile(source.replace(mutation.old, mutation.new), path, "exec")
    earlier = [code for code in _functions(compiled) if code.co_firstlineno <= line]
    return max(earlier, key=lambda code: code.co_firstlineno)


@contextmanager
def applied(mutation):
    code = mutant(mutation)
    place = code.co_filename, code.co_qualname
    gc.unfreeze()  # or what was imported before the tests began is not listed
    [function] = [
        found
        for found in gc.get_objects()
        if type(found) is FunctionType and (found.__code__.co_filename, found.__code__.co_qualname) == place
    ]
    original, function.__code__ = function.__code__, code
    try:
        yield
    finally:
        function.__code__ = original


def first_failure(mutation, seeds):
    """The first seed in which the mutation's own checker objects, and what it says."""
    with applied(mutation):
        for seed in seeds:
            try:
                Simulation(seed).run()
            except Violation as violation:
                if violation.checker == mutation.checker:
                    return seed, violation
    return None, None
