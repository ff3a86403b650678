"""A shop with a chat endpoint, and a client that checks the order of the events that it is sent."""

import asyncio
import base64
import json
import secrets
from contextlib import aclosing, asynccontextmanager

from ag_ui.core import Event
from pydantic import TypeAdapter

from counterfoil.agents import Agent, Approval, ModelError, ModelReply, call, delegate, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator.web import service
from tests.web.support import http_client, listening

USERS = {
    "ann": Principal("user:ann", {"shop:use", "order:refund"}),
    "bob": Principal("user:bob", {"shop:use", "order:refund"}),
    "other-ann": Principal("user:ann", {"shop:use"}, tenant="other"),
    "boss": Principal("user:boss", {"shop:use", "order:refund", "refund:approve"}),
    "guest": Principal("user:guest"),
}
PNG = b"\x89PNG\r\n\x1a\n not much of a picture"
EVENT = TypeAdapter(Event)


class Shop:
    """Its model does what the prompt's first word says. Nothing with SECRET in it is for the user."""

    def __init__(self):
        self.requests, self.refunds, self.go_on = [], [], asyncio.Event()

        @tool(permission="order:refund", approval=Approval("refund:approve", allow_self=True))
        def refund(account: str) -> str:
            """Pay an order back."""
            self.refunds.append(account)
            return "SECRET result"

        @tool(public=True, read_only=True)
        def look(shelf: str) -> str:
            """Look at a shelf."""
            return "SECRET result"

        script = ScriptedModel([call("ask_user", question="Which size?"), "SECRET of the fitter"])
        fitter = Agent("fitter", model=script, asks=True)
        self.agent = Agent(
            "clerk", model=self, tools=[refund, look], delegates=[fitter], permission="shop:use"
        )

    async def reply(self, request, emit=None):
        self.requests.append(request)
        last, emit = request.messages[-1], emit or (lambda kind, text: None)
        if last.role == "tool":
            emit("text", "Done.")
            return ModelReply(text="Done.", reasoning="SECRET thought")
        calls = {
            "refund": [call("refund", account="SECRET argument")],
            "look": [call("look", shelf="SECRET 1"), call("look", shelf="SECRET 2"), call("SECRET_tool")],
            "fit": [delegate("fitter", "SECRET task")],
        }
        if last.content in calls:
            return ModelReply(calls=tuple(calls[last.content]))
        if last.content == "fail":
            raise ModelError("SECRET cause")
        if last.content == "stumble" and len(self.requests) == 1:
            emit("text", "A false start")
            await self.go_on.wait()
            raise ModelError("SECRET cause", retryable=True)
        emit("text", "You said ")
        if last.content == "slow":
            await self.go_on.wait()
        emit("text", last.content)
        return ModelReply(text=f"You said {last.content}")


async def by_name(request):
    return USERS.get(request.headers.get("authorization", "").removeprefix("Bearer "))


@asynccontextmanager
async def chatting(app, **options):
    """Gives Ann's client."""
    async with (
        listening(lambda url: service(app, url=url, **{"authenticate": by_name, **options})) as url,
        http_client() as http,
    ):
        yield Client(http, f"{url}/chat", "ann")


def user_message(content, id=None):
    return {"id": id or secrets.token_hex(4), "role": "user", "content": content}


def attachment(data=PNG, media_type="image/png", name="receipt.png"):
    source = {"type": "data", "value": base64.b64encode(data).decode(), "mimeType": media_type}
    return {"type": "image", "source": source, "metadata": {"filename": name}}


def resolved(interrupt, payload=None):
    return [{"interruptId": interrupt["id"], "status": "resolved", "payload": payload}]


class Client:
    def __init__(self, http, url, user):
        self.http, self.url, self.headers = http, url, {"Authorization": f"Bearer {user}"}

    def as_user(self, user, path=""):
        return Client(self.http, self.url + path, user)

    async def get(self, path, **query):
        return await self.http.get(self.url + path, params=query, headers=self.headers)

    async def stop(self, thread="t"):
        response = await self.http.delete(f"{self.url}/run", params={"thread": thread}, headers=self.headers)
        assert response.status_code == 204

    def _request(self, content, thread, more):
        messages = [] if content is None else [user_message(content)]
        body = {"threadId": thread, "runId": "r", "messages": messages, **more}
        return {"method": "POST", "url": self.url, "json": body, "headers": self.headers}

    async def post(self, content=None, thread="t", **more):
        return await self.http.request(**self._request(content, thread, more))

    async def run(self, content=None, thread="t", **more):
        async with self.stream(content, thread, **more) as reply:
            return await reply.until()

    @asynccontextmanager
    async def stream(self, content=None, thread="t", **more):
        async with self.http.stream(**self._request(content, thread, more)) as response:
            assert response.status_code == 200, await response.aread()
            async with aclosing(response.aiter_lines()) as lines:
                yield Reply(lines)


class Reply:
    def __init__(self, lines):
        self._lines, self._open, self.events, self.messages = lines, set(), [], []

    async def until(self, kind=None):
        async for line in self._lines:
            if line.startswith("data: "):
                assert "SECRET" not in line
                EVENT.validate_json(line[6:])
                self._apply(event := json.loads(line[6:]))
                if event["type"] == kind:
                    return self
        assert kind is None and self.kinds[-1] in ("RUN_FINISHED", "RUN_ERROR")
        return self

    def _apply(self, event):
        kind, name = event["type"], event.get("messageId") or event.get("stepName")
        assert (kind == "RUN_STARTED") == (not self.events)
        self.events.append(event)
        if kind in ("TEXT_MESSAGE_START", "STEP_STARTED"):
            assert name not in self._open
            self._open.add(name)
        if kind in ("TEXT_MESSAGE_END", "STEP_FINISHED"):
            self._open.remove(name)
        if kind == "RUN_FINISHED":
            assert not self._open
        if kind == "MESSAGES_SNAPSHOT":
            self.messages = [dict(message) for message in event["messages"]]
        if kind == "TEXT_MESSAGE_START":
            self.messages.append({"id": name, "content": ""})
        if kind == "TEXT_MESSAGE_CONTENT":
            assert name in self._open
            self.messages[-1]["content"] += event["delta"]

    @property
    def kinds(self):
        return [event["type"] for event in self.events]

    @property
    def texts(self):
        return [
            m["content"] if isinstance(m["content"], str) else m["content"][0]["text"] for m in self.messages
        ]

    @property
    def outcome(self):
        return self.events[-1]["outcome"]["type"]

    @property
    def interrupt(self):
        [interrupt] = self.events[-1]["outcome"]["interrupts"]
        return interrupt
