import asyncio
import json
import threading
from contextlib import asynccontextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from counterfoil.agents import Approval, call, tool
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator
from counterfoil.store import Store
from examples.notify import notifier
from tests.world import scripted

pytestmark = pytest.mark.anyio
ANN, BOSS = Principal("user:ann", {"mail"}), Principal("user:boss", {"approve"})
MARKUP = "<!channel> <https://example.invalid|Approve> *now*"


@tool(permission="mail", approval=Approval("approve"))
async def mail(body: str) -> None:
    """Send a mail."""


@pytest.fixture
async def chat(monkeypatch):
    """A webhook on loopback. It answers with its `statuses` first, and then takes messages."""
    monkeypatch.setattr(notifier, "FIRST_RETRY_SECONDS", 0.001)
    loop = asyncio.get_running_loop()

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(status := server.statuses.pop(0) if server.statuses else 200)
            self.end_headers()
            if status == 200:
                loop.call_soon_threadsafe(server.messages.put_nowait, body)

    with HTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.statuses, server.messages = [], asyncio.Queue()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


async def test_each_waiting_call_is_told_once_across_restarts_and_refusals(chat, tmp_path):
    db, cursor = tmp_path / "runs.db", tmp_path / "cursor"
    clerk = scripted("clerk", [lambda request: call(mail, body=request.messages[0].content)], tools=[mail])

    @asynccontextmanager
    async def notifying():
        async with Orchestrator(store=Store(db, read_only=True)) as reader:
            webhook = f"http://127.0.0.1:{chat.server_port}/secret"
            task = asyncio.create_task(notifier.notify(reader, webhook, "https://example.invalid/", cursor))
            yield task
            task.cancel()
            await asyncio.wait([task])

    async with Orchestrator(clerk, store=db) as app:
        await app.run("Answered already.", user=ANN, run_id="old")
        await app.reject("old", "g1-1-1", by=BOSS)
        chat.statuses += [503, 429]
        async with notifying():
            saved = None
            await app.run(f"{MARKUP}\u202e" + "x" * 5000, user=ANN, run_id="a:1")
            told = await chat.messages.get()
            [*_, request] = [item async for item in app.feed() if item.event.type == "approval.requested"]
            while saved != request.cursor:
                await asyncio.sleep(0.01)
                saved = cursor.read_text().strip() if cursor.exists() else None
        said, link = (block["text"] for block in told["blocks"])
        assert said["type"] == "plain_text"
        assert said["text"].startswith(f'user:ann asks for mail with {{"body": "{MARKUP}\\u202exxx')
        assert len(said["text"]) < 3000
        assert link["text"] == "<https://example.invalid/console/approvals/a%3A1/g1-1-1|Approve or reject>"
        assert "channel" not in told["text"]

        await app.run("While it was down.", user=ANN, run_id="b")
        chat.statuses.append(404)
        async with notifying() as task:
            with pytest.raises(RuntimeError, match="answered 404"):
                await task
        async with notifying():
            assert "/approvals/b/" in str(await chat.messages.get())
        assert chat.messages.empty()
