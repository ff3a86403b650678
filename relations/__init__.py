"""OpenFGA's models over a revisioned graph, with loans and a reason for every answer."""

from counterfoil.relations.decision import Decision
from counterfoil.relations.errors import (
    ConditionError,
    InvalidModel,
    InvalidRequest,
    InvalidTuple,
    LoanRefused,
    RelationError,
    TooDeep,
    TooManySteps,
)
from counterfoil.relations.graph import Graph
from counterfoil.relations.ids import decode_id, encode_id
from counterfoil.relations.tuples import RelationTuple

__all__ = [
    "ConditionError",
    "Decision",
    "Graph",
    "InvalidModel",
    "InvalidRequest",
    "InvalidTuple",
    "LoanRefused",
    "RelationError",
    "RelationTuple",
    "TooDeep",
    "TooManySteps",
    "decode_id",
    "encode_id",
]
