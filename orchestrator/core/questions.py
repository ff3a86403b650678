"""An agent's questions to its user. Asking takes no authority, so it is in no grant and costs no budget."""

from counterfoil.agents.messages import ToolDefinition
from counterfoil.agents.specs import ASK
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.checks import Case
from counterfoil.orchestrator.core.trace import Refusal

DEFINITION = ToolDefinition(
    name=ASK,
    description="Put a question to the user, and wait for the answer. Ask only what you can't find out.",
    parameters={
        "type": "object",
        "properties": {"question": {"type": "string", "description": "It has to make sense by itself."}},
        "required": ["question"],
        "additionalProperties": False,
    },
)


def is_question(catalogue: Catalogue, tool: str) -> bool:
    """An application in which no agent asks may have a tool of its own by that name."""
    return tool == ASK and tool not in catalogue.tools


def may_ask(case: Case) -> Refusal | None:
    if not case.facts.catalogue.agents[case.agent.name].asks:
        return Refusal("not_offered", f"{case.agent.name} doesn't ask questions", hidden="tool")
    if case.state.user is None or case.state.request.gate:
        return Refusal("not_offered", "the run has no user here to answer", hidden="tool")
    return None
