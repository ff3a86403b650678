"""A provider on loopback that speaks both APIs, and refuses what the hosted ones refuse."""

import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
THINKING = ("thinking", "redacted_thinking")


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)
    """Pairs of a name and raw arguments. Every reply uses the same ids again, as some models do."""
    reasoning: str = ""
    stop: str = "done"
    usage: bool = True
    ending: str | None = None
    """For a stream: "silence", "reset" or "error" takes the place of its last events."""


@dataclass
class Raw:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


def fail(status, message="Something went wrong", headers=None, **error):
    body = {"type": "error", "error": {"type": "api_error", "message": message, **error}}
    return Raw(status, body, headers or {})


class Refused(Exception):
    pass


def need(condition, rule):
    if not condition:
        raise Refused(rule)


def halves(text):
    return [part for part in (text[: len(text) // 2], text[len(text) // 2 :]) if part]


def is_object(text):
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)
    except ValueError:
        return False


def check_tools(body, tools):
    need(body.get("tools") != [], "tools: an empty list")
    need(tools or not body.keys() & {"tool_choice", "parallel_tool_calls"}, "tool_choice without tools")
    need(len({name for name, _ in tools}) == len(tools), "tools: a name is repeated")
    for name, schema in tools:
        need(NAME.fullmatch(name), "tools: bad name")
        need(
            schema["type"] == "object" and not schema.keys() & {"oneOf", "anyOf", "allOf"},
            "tools: bad schema",
        )


class OpenAI:
    """With DeepSeek's rule for reasoning and Gemini's for thought signatures."""

    def __init__(self):
        self.reasoned = {}

    def key(self, headers):
        return headers.get("Authorization", "").removeprefix("Bearer ")

    def check(self, body):
        check_tools(
            body, [(t["function"]["name"], t["function"]["parameters"]) for t in body.get("tools", [])]
        )
        need(body.get("stream") or "stream_options" not in body, "stream_options without stream")
        ids, due = set(), []
        for message in body["messages"]:
            if message["role"] == "tool":
                need(message["tool_call_id"] in due, "a result without its call")
                due.remove(message["tool_call_id"])
                continue
            need(not due, "a call without its result")
            need(message.get("tool_calls") != [], "tool_calls: an empty list")
            known = {"role", "content", "tool_calls"}
            need(body["model"] in self.reasoned or message.keys() <= known, "an unknown field")
            if message["role"] == "assistant":
                need(message.get("content") or message.get("tool_calls"), "an empty assistant message")
            for index, call in enumerate(message.get("tool_calls", [])):
                need(call["id"] and call["id"] not in ids, "a call's id is repeated")
                need(NAME.fullmatch(call["function"]["name"]), "a call's name is bad")
                need(is_object(call["function"]["arguments"]), "a call's arguments are no JSON object")
                ids.add(call["id"])
                due.append(call["id"])
                reasoning = self.reasoned.get(body["model"], {}).get(call["function"]["arguments"])
                if reasoning and not index:
                    need(message.get("reasoning_content") == reasoning, "reasoning_content must come back")
                    need(call.get("extra_content") == self.signature(reasoning), "no thought_signature")
        need(not due, "a call without its result")

    def signature(self, reasoning):
        return {"google": {"thought_signature": hashlib.sha256(reasoning.encode()).hexdigest()}}

    def whole(self, say, body):
        calls = [
            {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(say.calls)
        ]
        message = {"role": "assistant", "content": say.text or None, "tool_calls": calls or None}
        if say.reasoning:
            message["reasoning_content"] = say.reasoning
            reasoned = self.reasoned.setdefault(body["model"], {})
            if calls:
                reasoned[say.calls[0][1]] = say.reasoning
                calls[0]["extra_content"] = self.signature(say.reasoning)
        if say.stop == "refusal":
            message |= {"content": None, "refusal": say.text}
        finish = "length" if say.stop == "length" else "tool_calls" if calls else "stop"
        usage = {"prompt_tokens": 11, "completion_tokens": 7} if say.usage else None
        return {"choices": [{"index": 0, "message": message, "finish_reason": finish}], "usage": usage}

    def events(self, say, body):
        whole = self.whole(say, body)
        (choice,) = whole["choices"]
        message = choice["message"]
        deltas = [{"role": "assistant"}]
        for name in ("reasoning_content", "content", "refusal"):
            deltas += [{name: piece} for piece in halves(message.get(name) or "")]
        calls = list(enumerate(message["tool_calls"] or []))
        for index, call in calls:
            deltas.append(
                {"tool_calls": [call | {"index": index, "function": {"name": call["function"]["name"]}}]}
            )
        for half in (0, 1):  # the pieces of parallel calls may alternate
            for index, call in calls:
                for piece in halves(call["function"]["arguments"])[half : half + 1]:
                    deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        last = [{"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}]
        if body.get("stream_options", {}).get("include_usage"):
            last.append({"choices": [], "usage": whole["usage"]})
        return [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas], [*last, "[DONE]"]


class Anthropic:
    """It binds each thinking block to what came before it, and to the thinking block before it."""

    def key(self, headers):
        return headers.get("X-Api-Key", "") + headers.get("Authorization", "").removeprefix("Bearer ")

    def signature(self, body, before, text):
        prefix = [block for block in before if block["type"] not in THINKING]
        chain = [block for block in before if block["type"] in THINKING][-1:]
        bound = [body["model"], body.get("system"), body.get("tools"), prefix, chain, text]
        return hashlib.sha256(json.dumps(bound, sort_keys=True).encode()).hexdigest()

    def check(self, body):
        check_tools(body, [(tool["name"], tool["input_schema"]) for tool in body.get("tools", [])])
        need(body["max_tokens"] > 0, "max_tokens")
        need(body.get("system", "-").strip(), "a blank system prompt")
        messages = body["messages"]
        need(len(messages) % 2, "the last message must be the user's")
        ids, due, before, opening = set(), [], [], None
        for position, message in enumerate(messages):
            blocks = message["content"]
            need(message["role"] == ("user", "assistant")[position % 2], "roles must alternate")
            need(blocks, "an empty message")
            need([block.get("tool_use_id") for block in blocks[: len(due)]] == due, "results must come first")
            need(all(block["type"] != "tool_result" for block in blocks[len(due) :]), "a stray result")
            if message["role"] == "assistant":
                opening = opening or blocks[0]["type"]
            elif not due:
                opening = None
            due = []
            for block in blocks:
                if block["type"] == "text":
                    need(block["text"].strip(), "a blank text block")
                elif block["type"] == "tool_use":
                    need(NAME.fullmatch(block["id"]) and block["id"] not in ids, "a call's id is repeated")
                    need(NAME.fullmatch(block["name"]), "a call's name is bad")
                    need(isinstance(block["input"], dict), "a call's input is no object")
                    ids.add(block["id"])
                    due.append(block["id"])
                elif block["type"] in THINKING:
                    signed = self.signature(body, before, block.get("thinking"))
                    need(block.get("signature", block.get("data")) == signed, "bound to another conversation")
                before.append(block)
        if body.get("thinking", {}).get("type") == "enabled":
            need(opening in (None, *THINKING), "the turn must start with a thinking block")

    def whole(self, say, body):
        before = [block for message in body["messages"] for block in message["content"]]
        blocks = []
        if say.reasoning:
            signature = self.signature(body, before, say.reasoning)
            blocks.append({"type": "thinking", "thinking": say.reasoning, "signature": signature})
        if say.text:
            blocks.append({"type": "text", "text": say.text})
        for index, (name, arguments) in enumerate(say.calls):
            if say.reasoning and index:
                blocks.append(
                    {"type": "redacted_thinking", "data": self.signature(body, before + blocks, None)}
                )
            given = json.loads(arguments) if is_object(arguments) else arguments
            blocks.append({"type": "tool_use", "id": f"toolu_{index}", "name": name, "input": given})
        done = "tool_use" if say.calls else "end_turn"
        usage = {"input_tokens": 2, "cache_read_input_tokens": 8, "cache_creation_input_tokens": 1}
        return {
            "type": "message",
            "role": "assistant",
            "content": blocks,
            "stop_reason": {"done": done, "length": "max_tokens", "refusal": "refusal"}[say.stop],
            "usage": usage | {"output_tokens": 7} if say.usage else None,
        }

    def events(self, say, body):
        whole = self.whole(say, body)
        usage = whole["usage"] and whole["usage"] | {"output_tokens": 1}
        start = whole | {"content": [], "stop_reason": None, "usage": usage}
        events, arguments = [{"type": "message_start", "message": start}], (raw for _, raw in say.calls)
        for index, block in enumerate(whole["content"]):
            texts = [name for name in ("text", "thinking", "signature") if name in block]
            deltas = [
                {"type": f"{name}_delta", name: piece} for name in texts for piece in halves(block[name])
            ]
            empty = block | dict.fromkeys(texts, "")
            if block["type"] == "tool_use":
                empty["input"] = {}
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in halves(next(arguments))]
            events.append({"type": "content_block_start", "index": index, "content_block": empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events += [{"type": "content_block_stop", "index": index}, {"type": "ping"}]
        usage = {"input_tokens": None, "output_tokens": 7} if say.usage else None
        delta = {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": usage}
        return events, [delta, {"type": "message_stop"}]


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.apis = {"/v1/chat/completions": OpenAI(), "/v1/messages": Anthropic()}
        self.script, self.bodies, self.keys, self.cookies, self.refusals = [], [], [], [], []

    def base_url(self, api):
        return f"{self.url}/v1" if api == "openai" else self.url


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        provider = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = provider.apis[self.path]
        provider.bodies.append(body)
        provider.keys.append(api.key(self.headers))
        provider.cookies += self.headers.get_all("Cookie", [])
        try:
            api.check(body)
            answer = provider.script.pop(0)
        except Refused as rule:
            provider.refusals.append(str(rule))
            answer = fail(400, str(rule), type="invalid_request_error")
        if isinstance(answer, Raw) and isinstance(answer.body, list):
            self.stream(api, answer.body, 0)
        elif isinstance(answer, Raw):
            is_text = isinstance(answer.body, str)
            kind = {"Content-Type": "text/html" if is_text else "application/json"}
            self.send(
                answer.status, answer.body if is_text else json.dumps(answer.body), kind | answer.headers
            )
        elif body.get("stream"):
            events, last = api.events(answer, body)
            overloaded = fail(529, "Overloaded", type="overloaded_error").body
            last = {None: last, "error": [overloaded]}.get(answer.ending, [])
            self.stream(api, events + last, 100 if answer.ending == "reset" else 0)
        else:
            self.send(200, json.dumps(api.whole(answer, body)), {"Content-Type": "application/json"})

    def stream(self, api, events, missing):
        lines = []
        for event in events:
            name = f"event: {event['type']}\n" if isinstance(api, Anthropic) else ""
            lines.append(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n")
        self.send(200, "".join(lines), {"Content-Type": "text/event-stream"}, missing)

    def send(self, status, text, headers, missing=0):
        data = text.encode()
        self.send_response(status)
        for name, value in (
            headers | {"Content-Length": len(data) + missing, "Set-Cookie": "who=you"}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)
        self.close_connection = bool(missing)
