"""A provider on loopback that speaks three APIs, and refuses what the hosted ones refuse."""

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
    """For a stream: "silence", "reset", "error" or "stall" takes the place of its last events."""


@dataclass
class Raw:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


@dataclass
class Endless:
    """A body of 200 MB, unless the client hangs up first."""

    media_type: str
    start: str
    repeated: str


def fail(status, message="Something went wrong", headers=None, **error):
    body = {"type": "error", "error": {"type": "api_error", "message": message, **error}}
    return Raw(status, body, headers or {})


def chunks(*deltas, finish="stop"):
    last = {"choices": [{"delta": {}, "finish_reason": finish}]}
    return Raw(200, [{"choices": []}, *({"choices": [{"delta": delta}]} for delta in deltas), last])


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


def schemas_in(value):
    if isinstance(value, dict):
        if isinstance(value.get("type"), str) or "enum" in value or "const" in value:
            yield value
        value = list(value.values())
    for inner in value if isinstance(value, list) else ():
        yield from schemas_in(inner)


def check_openai_schemas(model, tools, output_format):
    """With Gemini's rules for a model of that name."""
    for schema in schemas_in(tools):
        need(schema.get("type") != "array" or "items" in schema, "array schema missing items")
        if "gemini" in model:
            need(schema.get("type") != "array" or schema["items"], "items: missing field")
            need(all(isinstance(v, str) for v in schema.get("enum", ())), "enum: only allowed for STRING")
            need("const" not in schema, "Unknown name const")
            need(all(name.isascii() for name in schema.get("properties", ())), "a bad parameter name")
    if output_format:
        need(NAME.fullmatch(output_format["name"]), "the format's name is bad")
        need(output_format["schema"].get("type") == "object", "the format must be an object")
        for schema in schemas_in(output_format["schema"]) if output_format["strict"] else ():
            need(not schema.keys() & {"default", "oneOf", "minLength", "uniqueItems"}, "a keyword")
            if schema.get("type") == "object":
                need(schema.get("additionalProperties") is False, "additionalProperties must be false")
                need(set(schema["required"]) == schema["properties"].keys(), "every field is required")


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
    """With DeepSeek's rule for reasoning, Gemini's for thought signatures and Mistral's for ids."""

    def __init__(self):
        self.reasoned = {}

    def key(self, headers):
        return headers.get("Authorization", "").removeprefix("Bearer ")

    def check(self, body):
        check_tools(
            body, [(t["function"]["name"], t["function"]["parameters"]) for t in body.get("tools", [])]
        )
        output_format = body.get("response_format", {}).get("json_schema")
        check_openai_schemas(body["model"], body.get("tools"), output_format)
        need(body.get("stream") or "stream_options" not in body, "stream_options without stream")
        ids, due = set(), []
        for message in body["messages"]:
            if message["role"] == "tool":
                need(message["tool_call_id"] in due, "a result without its call")
                need(isinstance(message["content"], str), "a tool's message takes only text")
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
                if "mistral" in body["model"]:
                    need(re.fullmatch("[A-Za-z0-9]{9}", call["id"]), "an id must be nine letters and digits")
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
        usage = {
            "prompt_tokens": 11,
            "completion_tokens": 7,
            "total_tokens": 18,
            "prompt_tokens_details": {"cached_tokens": 8},
            "completion_tokens_details": {"reasoning_tokens": 3},
        }
        return {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 1,
            "model": f"{body['model']}-0613",
            "choices": [{"index": 0, "message": message, "finish_reason": finish}],
            "usage": usage if say.usage else None,
        }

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
        head = whole | {"object": "chat.completion.chunk", "usage": None}
        first = [head | {"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        return first, [*(head | chunk for chunk in last), "[DONE]"]


class Responses:
    """It stores nothing, and ties each reasoning item to the item that followed it."""

    key = OpenAI.key

    def __init__(self):
        self.replies = 0
        self.reasoning_before = {}

    def sealed(self, model, text):
        return f"{text}|{hashlib.sha256(f'{model} {text}'.encode()).hexdigest()}"

    def check(self, body):
        tools = body.get("tools", [])
        check_tools(body, [(tool["name"], tool["parameters"]) for tool in tools])
        check_openai_schemas(body["model"], tools, body.get("text", {}).get("format"))
        need(all(tool["strict"] is False for tool in tools), "a strict tool has no optional arguments")
        need(body["store"] is False, "this organization may store nothing")
        need(not body["model"].startswith("gpt-4") or "include" not in body, "no encrypted content")
        ids, due, items = set(), [], body["input"]
        for before, item, after in zip([{}, *items], items, [*items[1:], {}], strict=False):
            need(None not in item.values(), "a field is null")
            if reasoning := self.reasoning_before.get(item.get("id")):
                need(before.get("id") == reasoning, "an item without its required reasoning item")
            if item["type"] == "reasoning":
                need("encrypted_content" in item, "items are not persisted when store is false")
                need("status" not in item and "summary" in item, "a reasoning item's fields")
                text = item["encrypted_content"].partition("|")[0]
                need(item["encrypted_content"] == self.sealed(body["model"], text), "could not be verified")
                need(self.reasoning_before.get(after.get("id")) == item["id"], "no required following item")
            elif item["type"] == "function_call":
                need(NAME.fullmatch(item["call_id"]) and item["call_id"] not in ids, "a call's id is bad")
                need(NAME.fullmatch(item["name"]), "a call's name is bad")
                need(is_object(item["arguments"]), "a call's arguments are no JSON object")
                ids.add(item["call_id"])
                due.append(item["call_id"])
            elif item["type"] == "function_call_output":
                need(item["call_id"] in due, "a result without its call")
                due.remove(item["call_id"])
            else:
                need(item["role"] == "assistant" or not due, "a call without its result")
                need(item["role"] == "user" or item["content"], "an empty assistant message")
                need("id" not in item or "phase" in item, "a message has lost its phase")
        need(not due, "a call without its result")

    def whole(self, say, body):
        self.replies += 1
        items = []
        if say.text:
            part = {"type": "output_text", "text": say.text, "annotations": []}
            part = {"type": "refusal", "refusal": say.text} if say.stop == "refusal" else part
            phase = "commentary" if say.calls else "final_answer"
            items.append({"type": "message", "role": "assistant", "content": [part], "phase": phase})
        for index, (name, arguments) in enumerate(say.calls):
            call = {"call_id": f"call_{index}", "name": name, "arguments": arguments}
            items.append({"type": "function_call", **call})
        items = [
            item | {"id": f"it_{self.replies}_{n}", "status": "completed"} for n, item in enumerate(items)
        ]
        if say.reasoning:
            asked = "reasoning.encrypted_content" in body.get("include", ())
            reasoning = {
                "type": "reasoning",
                "id": f"rs_{self.replies}",
                "status": "completed",
                "summary": [{"type": "summary_text", "text": say.reasoning}],
                "encrypted_content": self.sealed(body["model"], say.reasoning) if asked else None,
            }
            self.reasoning_before[f"it_{self.replies}_0"] = reasoning["id"]
            items.insert(0, reasoning)
        usage = {
            "input_tokens": 11,
            "output_tokens": 7,
            "total_tokens": 18,
            "input_tokens_details": {"cached_tokens": 8},
            "output_tokens_details": {"reasoning_tokens": 3},
        }
        return {
            "id": f"resp_{self.replies}",
            "object": "response",
            "created_at": 1,
            "model": f"{body['model']}-0613",
            "status": "incomplete" if say.stop == "length" else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if say.stop == "length" else None,
            "error": None,
            "output": items,
            "usage": usage if say.usage else None,
        }

    def events(self, say, body):
        whole = self.whole(say, body)
        begun = whole | {"status": "in_progress", "output": [], "usage": None}
        events = [{"type": "response.created", "response": begun}]
        for index, item in enumerate(whole["output"]):
            kind, text = {
                "reasoning": ("reasoning_summary_text", say.reasoning),
                "message": ("refusal" if say.stop == "refusal" else "output_text", say.text),
                "function_call": ("function_call_arguments", item.get("arguments")),
            }[item["type"]]
            place = {"output_index": index, "item_id": item["id"]}
            empty = item | {"arguments": "", "content": [], "summary": [], "encrypted_content": "half"}
            events.append({"type": "response.output_item.added", "item": empty, **place})
            events += [{"type": f"response.{kind}.delta", "delta": piece, **place} for piece in halves(text)]
            events.append({"type": "response.output_item.done", "item": item, **place})
        return events, [{"type": f"response.{whole['status']}", "response": whole}]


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
        for tool in body.get("tools", []):
            names = tool["input_schema"].get("properties", ())
            need(all(re.fullmatch("[A-Za-z0-9_.-]{1,64}", name) for name in names), "property keys")
        for schema in schemas_in(body.get("output_config", {}).get("format", {}).get("schema")):
            need(schema.get("type") != "object" or schema["additionalProperties"] is False, "an open object")
            need(not schema.keys() & {"minimum", "maximum", "minLength", "oneOf"}, "a keyword")
        need(body["max_tokens"] > 0, "max_tokens")
        system = body.get("system", "-")
        need((system if isinstance(system, str) else system[0]["text"]).strip(), "a blank system prompt")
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
        # Anthropic's own API always counts. Some compatible servers don't.
        uncounted = {"input_tokens": 0, "output_tokens": 0} if "claude" in body["model"] else None
        usage["output_tokens_details"] = {"thinking_tokens": 3}
        return {
            "id": "msg_1",
            "model": f"{body['model']}-0613",
            "type": "message",
            "role": "assistant",
            "content": blocks,
            "stop_reason": {"done": done, "length": "max_tokens", "refusal": "refusal"}[say.stop],
            "usage": usage | {"output_tokens": 7} if say.usage else uncounted,
        }

    def events(self, say, body):
        whole = self.whole(say, body)
        usage = whole["usage"] | {"output_tokens": 1} if say.usage else whole["usage"]
        start = whole | {"content": [], "stop_reason": None, "usage": usage}
        events, arguments = [{"type": "message_start", "message": start}], (raw for _, raw in say.calls)
        for index, block in enumerate(whole["content"]):
            texts = [name for name in ("text", "thinking", "signature") if name in block]
            deltas = [
                {"type": f"{name}_delta", name: piece} for name in texts for piece in halves(block[name])
            ]
            if "signature" in block and "claude" in body["model"]:  # Anthropic's own API sends it whole
                deltas[-2:] = [{"type": "signature_delta", "signature": block["signature"]}]
            empty = block | dict.fromkeys(texts, "")
            if block["type"] == "tool_use":
                empty["input"] = {}
                deltas = [{"type": "input_json_delta", "partial_json": p} for p in halves(next(arguments))]
            events.append({"type": "content_block_start", "index": index, "content_block": empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events += [{"type": "content_block_stop", "index": index}, {"type": "ping"}]
        usage = {"input_tokens": None, "output_tokens": 7} if say.usage else whole["usage"]
        delta = {"type": "message_delta", "delta": {"stop_reason": whole["stop_reason"]}, "usage": usage}
        return events, [delta, {"type": "message_stop"}]


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.apis = {
            "/v1/chat/completions": OpenAI(),
            "/v1/responses": Responses(),
            "/v1/messages": Anthropic(),
        }
        self.hung_up = threading.Event()
        self.script, self.bodies, self.keys, self.cookies, self.refusals = [], [], [], [], []

    def base_url(self, api):
        return self.url if api.endswith("anthropic") else f"{self.url}/v1"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_POST(self):
        provider = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = provider.apis[self.path.partition("?")[0]]
        provider.bodies.append(body)
        provider.keys.append(api.key(self.headers))
        provider.cookies += self.headers.get_all("Cookie", [])
        try:
            api.check(body)
            answer = provider.script.pop(0)
            answer = answer(body) if callable(answer) else answer
        except Refused as rule:
            provider.refusals.append(str(rule))
            answer = fail(400, str(rule), type="invalid_request_error")
        if isinstance(answer, Endless):
            self.pour(answer)
        elif isinstance(answer, Raw) and answer.status == 200 and isinstance(answer.body, list):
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
            self.stream(api, events + last, 100 if answer.ending in ("reset", "stall") else 0)
            if answer.ending == "stall":
                self.rfile.read(1)  # until the client hangs up
        else:
            self.send(200, json.dumps(api.whole(answer, body)), {"Content-Type": "application/json"})

    def pour(self, answer):
        hung_up, self.close_connection = self.server.hung_up, True
        self.send_response(200)
        self.send_header("Content-Type", answer.media_type)
        self.end_headers()
        try:
            self.wfile.write(answer.start.encode())
            for _ in range(200_000_000 // len(answer.repeated)):
                self.wfile.write(answer.repeated.encode())
        except OSError:
            hung_up.set()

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
