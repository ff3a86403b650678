"""The web application: `uvicorn examples.hr.main:app`."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi.sse import EventSourceResponse, ServerSentEvent
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel
from sqlalchemy import select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

from counterfoil.credentials import Principal
from counterfoil.orchestrator import CounterfoilError, Run, Stream
from counterfoil.orchestrator.web import service
from examples.hr.accounts import Accounts, hash_password
from examples.hr.assistant import build_assistant
from examples.hr.tables import Base, Employee, sample_rows
from examples.hr.tools import Id

PAGE = Path(__file__).with_name("page")
router = APIRouter()


class Credentials(BaseModel):
    tenant: str
    employee_id: Id
    password: str


class Question(BaseModel):
    text: str
    session: str | None = None


class Answer(BaseModel):
    """A `Run` also holds what is meant for the operator, so it isn't sent whole."""

    id: str
    status: str
    output: str | None


async def logged_in(
    request: Request, bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]
) -> Principal:
    user: Principal | None = await request.app.state.accounts.user_of(bearer.credentials)
    if user is None:
        raise HTTPException(401, "Log in first.")
    return user


User = Annotated[Principal, Depends(logged_in)]


@router.get("/", include_in_schema=False)
async def chat_page() -> FileResponse:
    return FileResponse(PAGE / "index.html")


@router.post("/login")
async def login(given: Credentials, request: Request) -> dict[str, str]:
    token = await request.app.state.accounts.log_in(given.tenant, given.employee_id, given.password)
    if token is None:
        raise HTTPException(401, "Wrong tenant, employee id or password.")
    return {"token": token}


@router.post("/chat", response_model=Answer)
async def chat(question: Question, user: User, request: Request) -> Run:
    run: Run = await request.app.state.assistant.run(question.text, user=user, session=question.session)
    return run


async def started(question: Question, user: User, request: Request) -> AsyncIterator[Stream]:
    """As a dependency, this runs before the response begins, so a refusal still gets its status code."""
    async with request.app.state.assistant.stream(
        question.text, user=user, session=question.session
    ) as stream:
        yield stream


@router.post("/chat/stream", response_class=EventSourceResponse)
async def chat_stream(stream: Annotated[Stream, Depends(started)]) -> AsyncIterator[ServerSentEvent]:
    async for update in stream:
        yield ServerSentEvent(event=update.type, data=update)
    run = await stream.result()
    yield ServerSentEvent(event="done", data=Answer.model_validate(run, from_attributes=True))


def create_app() -> FastAPI:
    folder = Path(os.environ.get("HR_DATA", "."))
    engine = create_async_engine(f"sqlite+aiosqlite:///{folder / 'hr.db'}")
    sessions = async_sessionmaker(engine)
    assistant = build_assistant(
        sessions,
        store=folder / "hr-runs.db",
        model=os.environ.get("HR_MODEL"),
        attendance=os.environ.get("HR_ATTENDANCE") != "off",
    )

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        try:
            async with engine.begin() as connection:
                await connection.run_sync(Base.metadata.create_all)
            async with sessions.begin() as db:
                if await db.scalar(select(Employee).limit(1)) is None:
                    db.add_all(sample_rows(hash_password("sample")))
            async with assistant:
                yield
        finally:
            await engine.dispose()

    accounts = Accounts(sessions)

    async def authenticate(request: Request) -> Principal | None:
        return await accounts.user_of(request.headers.get("authorization", "").removeprefix("Bearer "))

    url = os.environ.get("HR_URL", "http://127.0.0.1:8000").rstrip("/") + "/agents"
    app = FastAPI(title="HR assistant", lifespan=lifespan)
    app.state.accounts, app.state.assistant = accounts, assistant
    app.include_router(router)
    app.mount("/page", StaticFiles(directory=PAGE))
    app.mount("/agents", service(assistant, url=url, authenticate=authenticate, max_body_bytes=14_000_000))

    @app.exception_handler(CounterfoilError)
    async def refused(request: Request, error: CounterfoilError) -> JSONResponse:
        if error.status >= 500:
            raise error  # its text is for the operator
        return JSONResponse({"detail": str(error)}, error.status)

    return app


app = create_app()
