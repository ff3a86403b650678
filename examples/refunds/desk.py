"""Takes claims and approvals, and publishes the keys: `uvicorn examples.refunds.desk:app --port 8000`."""

import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext
from typing import Annotated, Any

import anyio
import httpx
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

from counterfoil.credentials import Principal
from counterfoil.orchestrator import CounterfoilError, Orchestrator
from examples.refunds.workflow import Claim, Outcome, build_agent

USERS = {
    "ann": Principal("user:ann", permissions={"orders:read", "orders:refund"}),
    "boss": Principal("user:boss", permissions={"orders:read", "orders:refund", "orders:approve"}),
}


def logged_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Principal:
    """Not a real login: the bearer token is the user's name. Put your own here."""
    if bearer.credentials not in USERS:
        raise HTTPException(401, "Log in first.")
    return USERS[bearer.credentials]


User = Annotated[Principal, Depends(logged_in)]


class CallView(BaseModel):
    run_id: str
    id: str
    arguments: dict[str, Any]
    reason: str | None


class ClaimView(BaseModel):
    """A `Run` also holds what is meant for the operator, so it isn't sent whole."""

    id: str
    status: str
    output: Outcome | None
    pending: list[CallView]
    denials: list[CallView]
    unknown: list[CallView]


class Verdict(BaseModel):
    approved: bool
    reason: str = Field("", max_length=1000)


def create_app(clock: Callable[[], float] = time.time) -> FastAPI:
    payments = httpx.AsyncClient(base_url=os.environ.get("REFUNDS_PAYMENTS_URL", "http://127.0.0.1:8001"))
    desk = Orchestrator(
        build_agent(os.environ.get("REFUNDS_MODEL")),
        store=os.environ.get("REFUNDS_DB", "refunds.db"),
        deps=lambda ctx: nullcontext(payments),
        clock=clock,
    )

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with payments, desk, anyio.create_task_group() as background:
            # Not awaited: a recovered refund needs this server to be up, to publish its keys.
            background.start_soon(desk.recover)
            yield
            background.cancel_scope.cancel()

    app = FastAPI(title="Refunds desk", lifespan=lifespan)
    app.state.desk = desk

    @app.get("/.well-known/jwks.json")
    async def keys() -> dict[str, Any]:
        return await desk.jwks()

    @app.post("/claims", response_model=ClaimView)
    async def submit(claim: Claim, user: User) -> object:
        return await desk.run(claim, user=user)

    @app.get("/claims/{run_id}", response_model=ClaimView)
    async def look_up(run_id: str, user: User) -> object:
        run = await desk.get(run_id)  # `get` doesn't ask who is reading
        if run.user is None or (run.user.id, run.user.tenant) != (user.id, user.tenant):
            raise HTTPException(403, "This is someone else's claim.")
        return run

    @app.get("/approvals", response_model=list[CallView])
    async def inbox(user: User) -> object:
        return await desk.approvals(by=user)

    @app.post("/approvals/{run_id}/{call_id}", response_model=ClaimView)
    async def answer(run_id: str, call_id: str, verdict: Verdict, user: User) -> object:
        record = desk.approve if verdict.approved else desk.reject
        await record(run_id, call_id, by=user, reason=verdict.reason)
        return await desk.resume(run_id)

    @app.exception_handler(CounterfoilError)
    async def refused(request: Request, error: CounterfoilError) -> JSONResponse:
        if error.status >= 500:
            raise error  # its text is for the operator
        return JSONResponse({"detail": str(error)}, error.status)

    return app


app = create_app()
