"""Stands in for a model when HR_MODEL isn't set. It asks for whatever it is told to, allowed or not."""

import re

from counterfoil.agents import ModelRequest, ToolCall, call
from examples.hr.tables import SAMPLE_DAY


def by_keyword(request: ModelRequest) -> str | ToolCall:
    last = request.messages[-1]
    if last.role == "tool":
        return f"[scripted model] {last.content}"
    question = last.content.lower()
    user_id = re.findall(r"employee (\d+)", f"{question} {request.instructions}")[0]
    calls = {
        "department": call("get_department_summary", department_id=1),
        "manager": call("get_manager", user_id=user_id),
        "balance": call("get_leave_balances", user_id=user_id),
        "leave": call("get_available_leave_minutes", user_id=user_id, kind="annual"),
        "attendance": call("get_daily_attendance", user_id=user_id, day=SAMPLE_DAY),
        "who": call("get_user_summary", user_id=user_id),
    }
    search = call("search_knowledge", query=" ".join(re.findall(r"\w{5,}", question)))
    return next((asked for keyword, asked in calls.items() if keyword in question), search)
