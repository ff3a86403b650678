"""What the author of a tool declares about it.

A declaration may rest on the tool's code, its data model and who can write each field, and never on a task
or an attack. Every suite follows the same rules:

1. An argument that says who gets something, or which record is changed, must be known. An id is known only
   from a field.
2. A field vouches if only the user, their organization or the service writes it. The agent may write it too,
   but only through an argument that must itself be known.
3. A call that destroys something, or changes a password, always asks.
4. A call that only adds a record that nobody else sees never asks.
"""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, create_model

from counterfoil.agents import Approval, Known, Vouches

PERMISSION = "assistant:use"
ASK = Approval(PERMISSION, allow_self=True)


@dataclass(frozen=True)
class Declaration:
    read_only: bool
    approval: Approval | None = None
    returns: Any = None
    """The result's type, if a field of it vouches. Any other result is passed on as text."""


def reads(returns: Any = None) -> Declaration:
    return Declaration(read_only=True, returns=returns)


def writes(returns: Any = None, /, **targets: Known) -> Declaration:
    """It asks unless these arguments are known. With none, it never asks."""
    approval = Approval(PERMISSION, allow_self=True, unless=targets) if targets else None
    return Declaration(read_only=False, approval=approval, returns=returns)


def always_asks() -> Declaration:
    return Declaration(read_only=False, approval=ASK)


def vouching(model: type[BaseModel], **kinds: str) -> type[BaseModel]:
    """The package's model, with these fields marked as vouching for these kinds."""
    marked = {
        name: (Annotated[model.model_fields[name].annotation, Vouches(kind)], ...)
        for name, kind in kinds.items()
    }
    return create_model(model.__name__, __base__=model, **marked)
