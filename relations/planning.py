"""Validating a change against a graph's newest revision."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from counterfoil.relations.changes import MAX_LOAN_DEPTH, Change, Loan
from counterfoil.relations.errors import InvalidRequest, InvalidTuple, LoanRefused, quoted
from counterfoil.relations.loans import Inquiry, cascade
from counterfoil.relations.model import Model
from counterfoil.relations.snapshot import Snapshot
from counterfoil.relations.sources import ModelLike, compiled, read_model
from counterfoil.relations.tuples import (
    GIVEN_TWICE,
    OBJECT,
    Triple,
    TupleLike,
    aware,
    kind_of,
    refusal,
    split,
)

_SHARDS = 64


class Planner(ABC):
    """A graph for which changes can be planned. Planning changes nothing."""

    @abstractmethod
    def at(self, revision: int | None = None) -> Snapshot:
        """The graph at a revision, by default the newest."""

    @abstractmethod
    def _may_have_held(self, subject: str, relation: str, object: str) -> bool:
        """False only if this tuple was never written."""

    @abstractmethod
    def _ever_lent(self, lender: str, borrower: str, relation: str, object: str) -> bool:
        """Whether this loan was ever made, withdrawn or not."""

    @abstractmethod
    def _loans_around(self, loan: Loan) -> Iterable[Loan]:
        """Standing loans of its relation and object: at least all that a chain connects to this one."""

    def plan(
        self,
        *,
        model: ModelLike | None = None,
        write: Iterable[TupleLike] = (),
        delete: Iterable[TupleLike] = (),
        now: datetime | None = None,
    ) -> Change:
        """Validate a change without making it. With a `model`, the tuples are held to that one."""
        source = None if model is None else read_model(model)
        rules = compiled(source) if source else self.at().model
        written = rules.admit(write)
        return Change(
            at=_utc(now),
            model=source,
            delete=tuple(dict.fromkeys(self._deletable(rules, item) for item in delete)),
            write=tuple(
                (*triple, terms.condition, json.loads(terms.params)) if terms.condition else triple
                for triple, terms in written.items()
            ),
        )

    def plan_in_pieces(
        self, write: Iterable[Sequence[TupleLike]], delete: Iterable[Sequence[TupleLike]], now: datetime
    ) -> Iterator[Change]:
        """`plan` for batches of tuples, so that the caller can pause. The pieces make one change."""
        yield self.plan(now=now)
        for batch in delete:
            yield self.plan(delete=batch)
        # Many dicts, since one with a million keys is slow to grow and to free.
        seen: list[dict[str, str]] = [{} for _ in range(_SHARDS)]
        for batch in write:
            piece = self.plan(write=batch)
            for row in piece.write:
                key, terms = " ".join(row[:3]), repr(row[3:])
                if seen[hash(key) % _SHARDS].setdefault(key, terms) != terms:
                    item = next(item for item in batch if tuple(item[:3]) == row[:3])
                    raise refusal(item, InvalidTuple(GIVEN_TWICE))
            yield piece
        while seen:
            if seen.pop():
                yield Change()

    def _deletable(self, model: Model, item: TupleLike) -> Triple:
        try:
            subject, name, object = triple = split(item)[0]
            # A misspelt delete that passed in silence would leave the access in place.
            if not self._may_have_held(*triple):
                relation = model.relation_on(object, name)
                if kind_of(subject) not in relation.assignable:
                    raise InvalidTuple(f"no such tuple can exist: {name} is defined as `{relation.rule}`")
        except (InvalidTuple, InvalidRequest) as error:
            raise refusal(item, error) from None
        return triple

    def plan_lend(
        self,
        lender: str,
        borrower: str,
        relation: str,
        object: str,
        *,
        expires: datetime,
        depth: int = 0,
        now: datetime,
        extra_tuples: Iterable[TupleLike] = (),
    ) -> Change:
        """`extra_tuples` show that the lender holds the relation, where the graph itself doesn't."""
        question = self.at().question(None, extra_tuples, aware(now, "now"))
        _require_individuals(lender, borrower)
        question.model.require_subject(lender)
        question.model.admit([(borrower, relation, object)])
        if lender == borrower:
            raise LoanRefused(f"{lender} is both the lender and the borrower")
        if aware(expires, "expires") <= now:
            raise LoanRefused(
                f"the loan would expire at {expires.isoformat()}, which is not after {now.isoformat()}"
            )
        if type(depth) is not int or not 0 <= depth <= MAX_LOAN_DEPTH:
            raise LoanRefused(f"depth must be a whole number from 0 to {MAX_LOAN_DEPTH}, not {quoted(depth)}")
        node = question.model.relation_on(object, relation), object
        inquiry = Inquiry(question, lender, node, maybe=True)
        if not inquiry.passed:
            raise LoanRefused(f"{lender} doesn't have {relation} on {object}, and so can't lend it")
        if inquiry.backing and not inquiry.trace(lender, node, hops=1):
            raise LoanRefused(f"{lender} has only borrowed {relation} on {object}, and may not pass it on")
        loan = Loan(
            lender=lender,
            borrower=borrower,
            relation=relation,
            object=object,
            expires=expires.astimezone(UTC),
            depth=depth,
            onward=inquiry.backing is not None,
        )
        return Change(at=_utc(now), lend=(loan,))

    def plan_withdraw(
        self, lender: str, borrower: str, relation: str, object: str, *, now: datetime | None = None
    ) -> Change:
        """Withdrawing twice is harmless. A loan that was never made is refused, as a likely typo."""
        _require_individuals(lender, borrower)
        at = _utc(now)
        split((borrower, relation, object))
        if not self._ever_lent(lender, borrower, relation, object):
            raise InvalidRequest(f"{lender} has never lent {relation} on {object} to {borrower}")
        ended = [loan for loan in self.at().reader.loans(borrower, relation, object) if loan.lender == lender]
        if ended:
            ended += cascade(self._loans_around(ended[0]), ended[0], at)
        return Change(at=at, withdraw=tuple((loan.lender, loan.borrower, relation, object) for loan in ended))


def require_revision(revision: int, newest: int) -> None:
    if type(revision) is not int or not 0 <= revision <= newest:
        raise InvalidRequest(f"there is no revision {quoted(revision)}: they run from 0 to {newest}")


def _utc(now: datetime | None) -> datetime | None:
    return None if now is None else aware(now, "now").astimezone(UTC)


def _require_individuals(*subjects: str) -> None:
    for subject in subjects:
        if not isinstance(subject, str) or not OBJECT.fullmatch(subject):
            raise InvalidRequest(
                f"a loan is between two single subjects such as user:ann, not {quoted(subject)}"
            )
