"""Makes some processes behave as a program whose newest rules are version 1.

The library has no switch for that. So its table of versions is changed for each step that such a process
takes on the loop, and put back before any other runs.
"""

from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import asdict, fields, replace
from unittest.mock import patch

from counterfoil.orchestrator.core.rules import TODAY, VERSIONS
from counterfoil.orchestrator.core.state import AgentState
from tests.simulator.loop import VirtualLoop
from tests.simulator.patching import with_fields, wrapped

IS_OLDER = ContextVar("is_older", default=False)
"""Set in the first task of each request. Whatever that task starts inherits it."""
FIRST_RULES = asdict(VERSIONS[1])


class MixedLoop(VirtualLoop):
    def create_task(self, coro, *, context=None, **options):
        if context is not None and IS_OLDER not in context:  # the library gives its tasks empty contexts
            context.run(IS_OLDER.set, IS_OLDER.get())
        return super().create_task(coro, context=context, **options)

    def call_soon(self, callback, *args, context=None):
        if (copy_context() if context is None else context).get(IS_OLDER):
            return super().call_soon(_under_first_rules, callback, *args, context=context)
        return super().call_soon(callback, *args, context=context)


def _under_first_rules(callback, *args):
    with with_fields(TODAY, **FIRST_RULES), patch.dict(VERSIONS, {1: TODAY}, clear=True):
        callback(*args)


class _WithoutChain(AgentState):
    def lineage(self):
        return iter(())


def _ask_about_the_call_alone(real, services, catalogue, state, call, arguments):
    if IS_OLDER.get():
        agent = _WithoutChain(**{field.name: getattr(call.agent, field.name) for field in fields(AgentState)})
        call = replace(call, agent=agent)
        state = replace(state, request=state.request.model_copy(update={"trial": None}))
    return real(services, catalogue, state, call, arguments)


@contextmanager
def older_questions():
    """That program didn't ask the host about a call's agents, or about its trial."""
    with wrapped("orchestrator.runtime.asking:about_call", _ask_about_the_call_alone):
        yield
