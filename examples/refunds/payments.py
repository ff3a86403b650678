"""A separate service that pays refunds: `uvicorn examples.refunds.payments:app --port 8001`.

It shares no secret and no database with the desk. All that it trusts is the desk's public keys.
"""

import os
import time
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

from counterfoil.credentials import TokenError, Verifier


class Refund(BaseModel):
    order_id: int
    amount: Decimal = Field(gt=0)


class Payment(Refund):
    user: str | None
    agents: tuple[str, ...]
    reference: str


def create_app(clock: Callable[[], float] = time.time) -> FastAPI:
    keys = os.environ.get("REFUNDS_JWKS_URL", "http://127.0.0.1:8000/.well-known/jwks.json")
    verifier = Verifier(keys, audience="payments")
    ledger: dict[tuple[str | None, int], Payment] = {}
    app = FastAPI(title="Payments")
    app.state.ledger = ledger

    @app.post("/refunds")  # not async: fetching the keys blocks, so this has to run in a thread
    def pay(
        refund: Refund, bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]
    ) -> Payment:
        try:
            claims = verifier.verify(
                bearer.credentials,
                tool="refund",
                arguments=refund.model_dump(),
                permission="orders:refund",
                now=clock(),
            )
        except TokenError as error:
            raise HTTPException(error.status, str(error)) from error
        reference = f"{claims.task}/{claims.call}"  # the same on every attempt at one call
        payment = Payment(**refund.model_dump(), user=claims.sub, agents=claims.agents, reference=reference)
        paid = ledger.setdefault((claims.tenant, refund.order_id), payment)
        if paid.reference != reference:
            raise HTTPException(409, "This order has already been refunded.")
        return paid

    return app


app = create_app()
