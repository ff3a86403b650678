"""Tells a chat's webhook of each call that waits for an approval, with its link in the console."""

import asyncio
import json
import logging
import os
from contextlib import aclosing
from pathlib import Path
from urllib.parse import quote

import httpx

from counterfoil.orchestrator import Call, Gone, Orchestrator
from counterfoil.store import Store

MOST_CHARACTERS = 2000
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 60.0

logger = logging.getLogger("notifier")


async def notify(app: Orchestrator, webhook: str, console: str, cursor_file: Path) -> None:
    """Until cancelled. The cursor is saved after the message is sent, so a crash can only repeat one."""
    after = cursor_file.read_text().strip() if cursor_file.exists() else None
    async with httpx.AsyncClient() as client, aclosing(app.feed(after=after, follow=True)) as items:
        async for item in items:
            if item.event.type == "approval.requested":
                if call := await still_waiting(app, item.run_id, item.event.call):
                    await send(client, webhook, message(call, console))
            elif item.event.type != "run.ended":  # once for each run keeps a restart short
                continue
            await asyncio.to_thread(save, cursor_file, item.cursor)


async def still_waiting(app: Orchestrator, run_id: str, call_id: str) -> Call | None:
    try:
        run = await app.get(run_id)
    except Gone:
        return None
    return next((call for call in run.pending if call.id == call_id), None)


def message(call: Call, console: str) -> dict[str, object]:
    """In Slack's format. A model wrote the arguments, so they go only where no markup or mention is read."""
    link = f"{console.rstrip('/')}/console/approvals/{quote(call.run_id, safe='')}/{quote(call.id, safe='')}"
    asker = call.user.id if call.user else "Nobody"
    text = f"{asker} asks for {call.tool} with {json.dumps(call.arguments, ensure_ascii=False)}"
    return {
        "text": "A call waits for an approval.",
        "blocks": [
            {"type": "section", "text": {"type": "plain_text", "text": visible(text), "emoji": False}},
            {"type": "section", "text": {"type": "mrkdwn", "text": f"<{link}|Approve or reject>"}},
        ],
        "unfurl_links": False,
    }


def visible(text: str) -> str:
    """Short enough to send, with no character that hides or reorders others."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[: MOST_CHARACTERS + 1])
    return shown if len(shown) <= MOST_CHARACTERS else shown[:MOST_CHARACTERS] + "…"


async def send(client: httpx.AsyncClient, webhook: str, body: dict[str, object]) -> None:
    """A webhook's address is a secret, so no message here names it."""
    seconds = FIRST_RETRY_SECONDS
    while True:
        try:
            status = (await client.post(webhook, json=body)).status_code
        except (httpx.NetworkError, httpx.TimeoutException, httpx.RemoteProtocolError) as error:
            logger.warning("The webhook can't be reached (%s). Trying again.", type(error).__name__)
        else:
            if 200 <= status < 300:
                return
            if status != 429 and status < 500:
                raise RuntimeError(f"The webhook answered {status}. Check NOTIFY_WEBHOOK, and start again.")
            logger.warning("The webhook answered %s. Trying again.", status)
        await asyncio.sleep(seconds)
        seconds = min(2 * seconds, LONGEST_RETRY_SECONDS)


def save(path: Path, cursor: str) -> None:
    draft = path.with_name(path.name + ".new")
    with draft.open("w") as file:
        print(cursor, file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(path)


async def main() -> None:
    names = "COUNTERFOIL_DB", "NOTIFY_WEBHOOK", "NOTIFY_CONSOLE"
    if missing := [name for name in names if not os.environ.get(name)]:
        raise SystemExit(f"Set {', '.join(missing)}. See examples/notify/README.md.")
    db, webhook, console = (os.environ[name] for name in names)
    async with Orchestrator(store=Store(db, read_only=True)) as app:
        await notify(app, webhook, console, Path(os.environ.get("NOTIFY_CURSOR", "notify.cursor")))


if __name__ == "__main__":
    asyncio.run(main())
