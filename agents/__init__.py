"""Agents, their tools, and what passes between them and a model."""

from counterfoil.agents.access import Approval, Related
from counterfoil.agents.agent import Agent
from counterfoil.agents.calls import ask, call, delegate
from counterfoil.agents.context import ToolContext, current_tenant, current_user
from counterfoil.agents.errors import DefinitionError, NotConnected, Refuse, SendBack, ToolError
from counterfoil.agents.external import ExternalTool
from counterfoil.agents.files import File
from counterfoil.agents.functions import tool
from counterfoil.agents.messages import (
    CallMade,
    Emit,
    Message,
    Model,
    ModelError,
    ModelReply,
    ModelRequest,
    ToolCall,
    ToolDefinition,
    Usage,
)
from counterfoil.agents.targets import Known, Quoted, Vouches
from counterfoil.agents.tools import Tool
from counterfoil.agents.workflows import CallResult, Workflow

__all__ = [
    "Agent",
    "Approval",
    "CallMade",
    "CallResult",
    "DefinitionError",
    "Emit",
    "ExternalTool",
    "File",
    "Known",
    "Message",
    "Model",
    "ModelError",
    "ModelReply",
    "ModelRequest",
    "NotConnected",
    "Quoted",
    "Refuse",
    "Related",
    "SendBack",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolDefinition",
    "ToolError",
    "Usage",
    "Vouches",
    "Workflow",
    "ask",
    "call",
    "current_tenant",
    "current_user",
    "delegate",
    "tool",
]

if __name__ == "agents":
    from counterfoil.agents.shadowing import give_way

    give_way()
