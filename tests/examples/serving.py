"""Real HTTP servers on loopback, inside the test's event loop."""

import asyncio
import socket
from contextlib import asynccontextmanager, contextmanager

import httpx
import uvicorn
from fastapi import FastAPI


class Server(uvicorn.Server):
    def __init__(self, app):
        super().__init__(uvicorn.Config(app, log_config=None, lifespan="on", ws="none"))
        self.ready = asyncio.Event()

    async def startup(self, sockets=None):
        await super().startup(sockets)
        self.ready.set()

    @contextmanager
    def capture_signals(self):
        yield


class Address:
    """A port that stays ours while servers on it come and go."""

    def __init__(self, listener):
        self._listener = listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    @asynccontextmanager
    async def serve(self, app):
        """Gives a client for the app."""
        server = Server(app)
        serving = asyncio.create_task(server.serve([self._listener.dup()]))
        serving.add_done_callback(lambda _: server.ready.set())
        try:
            await server.ready.wait()
            assert server.started
            async with httpx.AsyncClient(base_url=self.url, verify=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            await serving


@contextmanager
def address():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        yield Address(listener)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def assert_all_replay(orchestrator):
    for run in await orchestrator.runs(limit=1000):
        assert (await orchestrator.replay(run.id)).identical


@asynccontextmanager
async def hosted_model(monkeypatch, answer):
    """Points the OpenAI SDK at a server of our own. `answer` makes a message from a request's body."""
    app = FastAPI()

    @app.post("/chat/completions")
    async def complete(body: dict):
        return {"choices": [{"message": await answer(body), "finish_reason": "stop"}]}

    with address() as where:
        monkeypatch.setenv("OPENAI_BASE_URL", where.url)
        monkeypatch.setenv("OPENAI_API_KEY", "not-a-key")
        async with where.serve(app):
            yield


def tool_calls(name, *arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": text}} for text in arguments]
    return {"tool_calls": [call | {"id": f"c{number}"} for number, call in enumerate(calls)]}
