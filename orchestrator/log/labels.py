"""What runs and calls can be searched by. Labels follow from the events, so they can be checked."""

from counterfoil.agents.specs import DELEGATE
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.state import State

Labels = tuple[tuple[str, str], ...]
_NEVER_LABELLED = {ev.ModelRequested, ev.ModelReplied, ev.CallPrepared}
"""The commonest such events, which are spared the tests below."""


def key_label(run_id: str, grant: str, key: str) -> tuple[str, str]:
    return "key", f"{run_id} {grant} {key}"


def labels(event: ev.Event, state: State) -> tuple[Labels, Labels]:
    """The labels of an event that `state` already holds, and those that it adds to its run."""
    if type(event) in _NEVER_LABELLED:
        return (), ()
    if isinstance(event, ev.CallAllowed | ev.CallDenied):
        tool = ("tool", state.calls[event.call].tool)
        objects = (("object", name) for name in event.objects)
        if isinstance(event, ev.CallAllowed):
            return (("call", "allowed"), tool, *objects), (tool,)
        unknown = (("had", "unknown"),) if state.calls[event.call].unknown else ()
        own = (("call", "denied"), ("reason", event.reason), tool, *objects)
        return own, (tool, ("had", "denial"), *unknown)
    if isinstance(event, ev.CallInterrupted | ev.CallReturned) and state.calls[event.call].unknown:
        return (), (("had", "unknown"),)
    if isinstance(event, ev.CallOpened) and event.key is not None:
        return (key_label(state.id, event.grant, event.key),), ()
    if isinstance(event, ev.ApprovalRequested):
        return (), (("had", "approval"),)
    if isinstance(event, ev.GrantIssued) and event.call:
        return (), (("agent", event.grant.agent), ("tool", DELEGATE))
    if isinstance(event, ev.RunRequested):
        facts = {
            "tenant": state.tenant,
            "agent": event.agent,
            "user": event.user and event.user.id,
            "session": event.session,
            "client": event.client,
        }
        return (), tuple((key, value) for key, value in facts.items() if value)
    return (), ()
