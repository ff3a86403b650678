"""Stands in for a model when HR_MODEL isn't set. It asks for whatever it is told to, allowed or not."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import Literal

from counterfoil.agents import ModelReply, ModelRequest, ToolCall, ask, call, delegate
from counterfoil.agents.testing import ScriptedModel
from examples.hr.tables import SAMPLE_DAY

Emit = Callable[[Literal["text", "reasoning"], str], None]


class TypingModel(ScriptedModel):
    """Streams its text word by word, as a hosted model would."""

    async def reply(self, request: ModelRequest, emit: Emit | None = None) -> ModelReply:
        reply = await super().reply(request)
        if emit:
            for word in re.findall(r"\s*\S+", reply.text):
                emit("text", word)
                await between_words()
        return reply


async def between_words() -> None:
    await asyncio.sleep(0.03)


def by_keyword(request: ModelRequest) -> str | ToolCall:
    last = request.messages[-1]
    if last.role == "tool":
        was_delegated = request.messages[-2].calls[0].name == "delegate"
        answer = json.loads(last.content).get("result") if was_delegated else None
        return f"[scripted model] {answer or last.content}"
    if last.files:
        names = ", ".join(file.name or "a file" for file in last.files)
        return f"[scripted model] Thank you, I have {names}. A script can't read files, but a real model can."
    question = last.content.lower()
    user_id = re.findall(r"employee (\d+)", f"{question} {request.instructions}")[0]
    calls = {
        "plan": delegate("planner", f"Help employee {user_id} to plan time off."),
        "department": call("get_department_summary", department_id=1),
        "manager": call("get_manager", user_id=user_id),
        "balance": call("get_leave_balances", user_id=user_id),
        "leave": call("get_available_leave_minutes", user_id=user_id, kind="annual"),
        "attendance": call("get_daily_attendance", user_id=user_id, day=SAMPLE_DAY),
        "who": call("get_user_summary", user_id=user_id),
    }
    search = call("search_knowledge", query=" ".join(re.findall(r"\w{5,}", question)))
    return next((asked for keyword, asked in calls.items() if keyword in question), search)


def plan_leave(request: ModelRequest) -> str | ToolCall:
    task, last = request.messages[0].content, request.messages[-1].content
    if request.turn == 0:
        return ask("Is this annual leave or sick leave?")
    if request.turn == 1:
        kind = "sick" if "sick" in last.lower() else "annual"
        return call("get_available_leave_minutes", user_id=re.findall(r"\d+", task)[0], kind=kind)
    minutes = json.loads(last).get("result")
    return "I can't see that balance." if minutes is None else f"You can still take {minutes / 480:g} days."
