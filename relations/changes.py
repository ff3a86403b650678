"""What one revision changes. These are stored formats: a field may be added, but never altered."""

from typing import Annotated, Any, TypeAlias

from pydantic import AwareDatetime, Field

from counterfoil.relations.sources import ModelSource, Stored, empty
from counterfoil.relations.tuples import Triple

MAX_LOAN_DEPTH = 25


class Loan(Stored):
    """`lender` lends `relation` on `object` to `borrower`, who may pass it on over `depth` further hops."""

    lender: str
    borrower: str
    relation: str
    object: str
    expires: AwareDatetime
    depth: int = Field(default=0, ge=0, le=MAX_LOAN_DEPTH, exclude_if=empty)
    # The lender had only borrowed it, so this loan is withdrawn with the loans that it came from.
    onward: bool = Field(default=False, exclude_if=empty)

    def __str__(self) -> str:
        what = f"{self.lender} lent {self.relation} on {self.object} to {self.borrower}"
        return f"{what} until {self.expires.isoformat()}, depth {self.depth}"


_Written: TypeAlias = Annotated[
    Triple | tuple[str, str, str, str, dict[str, Any]], Field(union_mode="left_to_right")
]


class Change(Stored):
    """One atomic step. Its parts take effect in the order of these fields."""

    at: AwareDatetime | None = Field(default=None, exclude_if=empty)
    model: ModelSource | None = Field(default=None, exclude_if=empty)
    delete: tuple[Triple, ...] = Field(default=(), exclude_if=empty)
    # (subject, relation, object), followed by the condition and its parameters if there is one
    write: tuple[_Written, ...] = Field(default=(), exclude_if=empty)
    # (lender, borrower, relation, object), the whole cascade included
    withdraw: tuple[tuple[str, str, str, str], ...] = Field(default=(), exclude_if=empty)
    lend: tuple[Loan, ...] = Field(default=(), exclude_if=empty)
