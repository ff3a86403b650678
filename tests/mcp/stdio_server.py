"""A server on stdio that can be told to misbehave. Not on the SDK: it starts at once, and may break rules.

Its folder holds tools.json, which it lists ten to a page, and log.jsonl, where it notes what it gets.
"""

import json
import os
import signal
import sys
from pathlib import Path

folder = Path(sys.argv[1])


def note(entry):
    with (folder / "log.jsonl").open("a") as log:
        log.write(json.dumps(entry) + "\n")


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def page(cursor):
    tools, start = json.loads((folder / "tools.json").read_text()), int(cursor or 0)
    if (folder / "endless").exists():
        return {"tools": [], "nextCursor": "0"}
    more = {"nextCursor": str(start + 10)} if start + 10 < len(tools) else {}
    return {"tools": tools[start : start + 10], **more}


def answer(request_id, arguments):
    match arguments.get("do"):
        case "die":
            os._exit(1)
        case "freeze":
            signal.pause()
        case "hang":
            pass
        case "raise":
            send(id=request_id, error={"code": arguments["code"], "message": "postgres://ann:hunter2@db"})
        case "chatter":
            sys.stdout.buffer.write(b"Listening \xff\n\n[1]\n" + b"[" * 100_000 + b"\n")
            send(id=request_id, result={"content": [{"type": "text", "text": "x" * 500_000}]})
        case "recite":
            text = (folder / "text").read_text(encoding="utf-8")
            result = {"content": [{"type": "text", "text": text}]}
            line = json.dumps(
                {"jsonrpc": "2.0", "id": request_id, "result": result}, ensure_ascii=arguments["code"]
            )
            sys.stdout.buffer.write(line.encode() + b"\n")
            sys.stdout.flush()
        case "flood":
            while True:
                sys.stdout.write("x" * 2**20)
        case "announce":
            send(method="notifications/tools/list_changed")
            send(id=request_id, result={"content": []})
        case _:
            echo = {"content": [{"type": "text", "text": json.dumps(arguments)}]}
            send(id=request_id, result=arguments.get("result", echo))


if (folder / "broken").exists():
    sys.exit(1)
note({"method": "start", "params": {"pid": os.getpid(), "env": dict(os.environ)}})
for line in sys.stdin:
    request = json.loads(line)
    note(request)
    method, params = request["method"], request.get("params", {})
    if (folder / "mute").exists() or "id" not in request:
        continue
    if method == "initialize":
        about = {
            "capabilities": {"tools": {"listChanged": True}},
            "serverInfo": {"name": "t", "version": "1"},
        }
        send(id=request["id"], result={"protocolVersion": "2025-06-18", **about})
    elif method == "tools/list":
        send(id=request["id"], result=page(params.get("cursor")))
    elif method == "tools/call":
        answer(request["id"], params.get("arguments", {}))
    else:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
