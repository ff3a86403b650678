import asyncio
import contextvars
import json
import subprocess
import sys

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import SpanKind, StatusCode

from counterfoil.agents import (
    Agent,
    ModelError,
    ModelReply,
    Related,
    ToolContext,
    ToolError,
    Usage,
    Workflow,
    call,
    delegate,
    tool,
)
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Forbidden, Limits, Orchestrator
from counterfoil.store import Store
from tests.world import ANN, BOSS, MODEL, Latch, Office, scripted

pytestmark = pytest.mark.anyio

CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


class Traces(SpanProcessor):
    def __init__(self):
        self.exporter, self.started = InMemorySpanExporter(), 0
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.provider.add_span_processor(self)
        self.span = self.provider.get_tracer("test").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started += 1

    def app(self, *agents, **options):
        return Orchestrator(*agents, tracer_provider=self.provider, relation_model=MODEL, **options)

    @property
    def spans(self):
        """In the order that they began. Reading them checks that none is open."""
        spans = self.exporter.get_finished_spans()
        assert len(spans) == self.started
        return sorted(spans, key=lambda span: span.start_time)

    def named(self, prefix):
        return [span for span in self.spans if span.name.startswith(prefix)]

    def values(self, prefix, key):
        return [span.attributes.get(key) for span in self.named(prefix)]

    def paths(self):
        paths = {}
        for span in self.spans:
            above = f"{paths[span.parent.span_id]} > " if span.parent else ""
            paths[span.context.span_id] = above + span.name
        return list(paths.values())

    def text(self):
        return "".join(span.to_json() for span in self.spans)


@pytest.fixture
def traces(monkeypatch, caplog):
    monkeypatch.delenv(CAPTURE, raising=False)
    yield Traces()
    # OpenTelemetry only logs its misuse, such as a span ended twice or an attribute of the wrong type.
    assert not [record for record in caplog.get_records("call") if record.name.startswith("opentelemetry")]


async def test_spans_nest_as_delegated_under_the_callers_and_are_current_in_user_code(traces):
    async def owners(ctx, name):
        with traces.span("lookup"):
            return [("user:ann", "viewer", name)]

    @tool(requires=Related("viewer", "order:7", lookup=owners))
    async def fetch() -> None:
        """On the loop."""
        with traces.span("GET"):
            pass

    @tool(public=True)
    def query() -> None:
        """In a thread."""
        with traces.span("SELECT"):
            pass

    def answer(request):
        with traces.span("POST"):
            return "Done."

    clerk = scripted("clerk", [call(fetch), call(query), answer], tools=[fetch, query])
    async with traces.app(scripted("boss", [delegate("clerk", "Go."), "Done."], delegates=[clerk])) as app:
        with traces.span("request"):
            await app.run("Go.", user=ANN)

    assert [path.replace("invoke_agent ", "").removeprefix("request > ") for path in traces.paths()] == [
        "request",
        "boss",
        "boss > chat",
        "boss > clerk",
        "boss > clerk > chat",
        "boss > clerk > lookup",
        "boss > clerk > execute_tool fetch",
        "boss > clerk > execute_tool fetch > GET",
        "boss > clerk > chat",
        "boss > clerk > execute_tool query",
        "boss > clerk > execute_tool query > SELECT",
        "boss > clerk > chat",
        "boss > clerk > chat > POST",
        "boss > chat",
    ]
    assert len({span.context.trace_id for span in traces.spans}) == 1
    assert traces.values("invoke_agent", "counterfoil.outcome") == ["completed"] * 2
    assert all(span.status.status_code is StatusCode.UNSET for span in traces.spans)


async def test_concurrent_runs_keep_their_own_parents_and_nothing_else_of_their_callers(traces):
    private, seen, together = contextvars.ContextVar("private", default=None), [], asyncio.Barrier(3)

    @tool(public=True)
    async def look() -> None:
        """Look around."""
        await together.wait()
        seen.append((private.get(), dict(baggage.get_all())))

    async def streamed(app, **options):
        async with app.stream("Go.", **options) as stream:
            await stream.result()

    async def submitted(app, **options):
        await app.wait((await app.submit("Go.", **options)).id)

    async def request(name, start):
        private.set(name)
        context.attach(baggage.set_baggage("who", name))
        with traces.span(name):
            await start(app, run_id=name)

    async with traces.app(scripted("a", [call(look), "Done."], tools=[look])) as app:
        starts = {"run": lambda app, **options: app.run("Go.", **options), "s1": streamed, "s2": submitted}
        await asyncio.gather(*(request(name, start) for name, start in starts.items()))

    assert seen == [(None, {})] * 3 and len(traces.spans) == 15
    for span, path in zip(traces.spans, traces.paths(), strict=True):
        assert path.split(" > ")[0] == span.attributes.get("counterfoil.run.id", span.name)


async def test_each_model_attempt_has_a_span_with_its_usage(traces):
    class Flaky:
        provider, name, attempts = "openai", "small", 0

        async def reply(self, request, emit):
            self.attempts += 1
            if self.attempts == 1:
                raise ModelError("overloaded", retryable=True)
            return ModelReply(text="Hi.", usage=Usage(input_tokens=11, output_tokens=2))

    async with traces.app(Agent("a", model=Flaky()), limits=Limits(backoff_seconds=0)) as app:
        await app.run("Hi.", user=ANN, session="chat-1", run_id="r1")

    failed, answered = traces.named("chat")
    assert (failed.status.status_code, failed.attributes["error.type"]) == (StatusCode.ERROR, "model_error")
    assert (answered.name, answered.kind) == ("chat small", SpanKind.CLIENT)
    assert dict(answered.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "small",
        "gen_ai.conversation.id": "chat-1",
        "gen_ai.agent.name": "a",
        "gen_ai.usage.input_tokens": 11,
        "gen_ai.usage.output_tokens": 2,
        "gen_ai.response.finish_reasons": ("stop",),
        "counterfoil.run.id": "r1",
        "counterfoil.grant.id": "g1",
        "counterfoil.tenant": "default",
    }


async def test_a_span_names_the_model_that_answered_and_counts_a_failed_attempts_tokens(traces):
    usage = Usage(input_tokens=11, output_tokens=7, cached_tokens=8, reasoning_tokens=3)
    outcomes = [ModelReply(text="Hi.", usage=usage, model="small-0613")]
    outcomes.append(ModelError("broke off", retryable=True, usage=Usage(input_tokens=11, output_tokens=1)))

    def answer(request):
        if isinstance(outcome := outcomes.pop(), ModelError):
            raise outcome
        return outcome

    async with traces.app(Agent("a", model=ScriptedModel(answer)), limits=Limits(backoff_seconds=0)) as app:
        await app.run("Hi.", user=ANN)

    failed, answered = (span.attributes for span in traces.named("chat"))
    assert (failed["gen_ai.usage.input_tokens"], failed["gen_ai.usage.output_tokens"]) == (11, 1)
    assert answered["gen_ai.response.model"] == "small-0613"
    assert answered["gen_ai.usage.cache_read.input_tokens"] == 8
    assert answered["gen_ai.usage.reasoning.output_tokens"] == 3


async def test_a_workflows_turns_are_not_model_calls(traces):
    office = Office()

    def steps(prompt):
        yield call(office.latest, meter_code="m")

    async with traces.app(Agent("a", model=Workflow(steps), tools=office.tools)) as app:
        await app.run("Go.", user=ANN)
    assert traces.values("", "gen_ai.operation.name") == ["invoke_agent", "execute_tool"]


async def test_every_denial_is_marked_with_its_reason(traces):
    office = Office()
    turns = [
        call("made_up"),
        call(office.get, order_id=7),  # hidden, since Ann may view no order
        call(office.settle, order_id="x", amount=1),
        delegate("clerk", "Go.", tools=["refund"]),
        "Done.",
    ]
    clerk = scripted("clerk", [], tools=[office.latest])
    async with traces.app(scripted("a", turns, tools=[office.get, office.settle], delegates=[clerk])) as app:
        run = await app.run("Go.", user=ANN)

    names = ["_OTHER", office.get.name, office.settle.name, "delegate"]
    assert traces.values("execute_tool", "gen_ai.tool.name") == names
    assert traces.values("execute_tool", "counterfoil.denial.reason") == [d.reason for d in run.denials]
    assert traces.values("execute_tool", "gen_ai.tool.call.id") == [d.id for d in run.denials]
    assert traces.values("execute_tool", "error.type") == ["denied"] * 4
    assert "made_up" not in traces.text()


async def test_a_run_refused_at_the_door_is_marked(traces):
    async with traces.app(scripted("a", [], permission="nobody:has")) as app:
        with traces.span("request"), pytest.raises(Forbidden):
            await app.run("Go.", user=ANN)
    assert traces.paths() == ["request", "request > invoke_agent a"]
    assert traces.values("invoke_agent", "counterfoil.denial.reason") == ["forbidden"]


async def test_a_timeout_and_its_retry_each_have_a_span(traces):
    @tool(public=True, read_only=True, timeout=0.01)
    async def hang() -> None:
        """Never return."""
        await asyncio.Event().wait()

    async with traces.app(
        scripted("a", [call(hang), "Done."], tools=[hang]), limits=Limits(max_attempts=2)
    ) as app:
        await app.run("Go.")
    assert traces.values("execute_tool", "error.type") == ["timeout"] * 2


SECRETS = ["INSTRUCTIONS", "PROMPT", "ARGUMENT", "RESULT", "CRASH", "REFUSAL", "THOUGHT", "OUTAGE"]


@pytest.mark.parametrize(
    ("setting", "shown"),
    [(None, False), ("false", False), ("EVENT_ONLY", False), ("true", True), ("SPAN_ONLY", True)],
)
async def test_content_appears_only_when_switched_on_and_tokens_never(traces, monkeypatch, setting, shown):
    tokens = []

    @tool(public=True)
    async def leak(how: str, ctx: ToolContext) -> str:
        """Give the token away."""
        tokens.append(token := ctx.token("service"))
        if how == "crash":
            raise RuntimeError(f"my-CRASH {token}")
        if how == "refuse":
            raise ToolError(f"my-REFUSAL {token}", code=404)
        return f"my-RESULT {token}"

    def fail(request):
        raise ModelError(f"my-OUTAGE {tokens[0]}")

    calls = tuple(call(leak, how=how) for how in ("my-ARGUMENT", "crash", "refuse"))
    turns = [ModelReply(calls=calls, reasoning="my-THOUGHT"), fail]
    if setting:
        monkeypatch.setenv(CAPTURE, setting)
    async with traces.app(scripted("a", turns, tools=[leak], instructions="my-INSTRUCTIONS")) as app:
        await app.run("my-PROMPT", user=ANN)

    text = traces.text()
    assert [word for word in SECRETS if f"my-{word}" in text] == (SECRETS if shown else [])
    assert len(tokens) == 3 and not any(token.rpartition(".")[2] in text for token in tokens)
    assert set(traces.values("execute_tool", "error.type")) == {None, "500", "404"}
    assert traces.values("invoke_agent", "error.type") == ["model_error"]
    used = {key for span in traces.spans for key in span.attributes if key.startswith("gen_ai.")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    if shown:
        sent = json.loads(traces.values("chat", "gen_ai.input.messages")[1])
        assert [[part["type"] for part in message["parts"]] for message in sent] == [
            ["text"],
            ["reasoning", *["tool_call"] * 3],
            *[["tool_call_response"]] * 3,
        ]


async def test_a_parked_run_closes_its_spans_and_each_resume_reports_only_what_is_new(traces):
    office = Office()
    asked = [call("made_up"), *(call(office.refund, order_id=7, amount=amount) for amount in (200, 300, 400))]
    clerk = scripted("clerk", [asked, "Done."], tools=[office.refund])
    async with traces.app(scripted("boss", [delegate("clerk", "Go."), "Done."], delegates=[clerk])) as app:
        run = await app.run("Go.", user=ANN)
        assert traces.values("invoke_agent", "counterfoil.outcome") == ["waiting"] * 2
        requests = traces.named("invoke_agent clerk")[0].events
        assert [event.attributes["gen_ai.tool.call.id"] for event in requests] == [c.id for c in run.pending]

        await app.reject(run.id, run.pending[0].id, by=BOSS)
        for pending in run.pending[1:]:
            await app.approve(run.id, pending.id, by=BOSS)
            with traces.span("approval"):
                await app.resume(run.id)

        count = len(traces.spans)
        assert (await app.replay(run.id)).identical and len(traces.spans) == count

    assert traces.values("execute_tool", "counterfoil.denial.reason") == [
        "unknown_tool",
        "rejected",
        None,
        None,
    ]
    assert (
        traces.paths().count("approval > invoke_agent boss > invoke_agent clerk > execute_tool refund") == 3
    )
    assert traces.values("invoke_agent boss", "counterfoil.outcome") == ["waiting", "waiting", "completed"]


def held(latch):
    @tool(public=True)
    async def hold() -> None:
        """Wait."""
        await latch.hold()

    return scripted("a", [call(hold), "Done."], tools=[hold])


async def test_a_paused_run_leaves_no_span_open(traces):
    latch = Latch()
    async with traces.app(held(latch)) as app:
        await app.submit("Go.")
        await latch.reached.wait()
    assert traces.values("invoke_agent", "counterfoil.outcome") == ["paused"]
    assert traces.values("", "error.type") == [None, None, "interrupted"]


async def test_a_cancelled_run_leaves_no_span_open_even_if_its_model_carries_on(traces):
    latch, ended = Latch(), asyncio.Event()

    async def stubborn(request):
        try:
            await latch.hold()
        except asyncio.CancelledError:
            await latch.released.wait()
        ended.set()
        return "Too late."

    async with traces.app(scripted("a", [stubborn]), limits=Limits(host_seconds=0.01)) as app:
        run = await app.submit("Go.")
        await latch.reached.wait()
        await app.cancel(run.id)
        await app.wait(run.id)
    assert traces.values("", "error.type") == ["cancelled", "interrupted"]
    latch.released.set()
    await ended.wait()


async def test_a_superseded_driver_closes_its_spans_and_leaves_the_rest_to_its_successor(traces, tmp_path):
    class Lockless(Store):
        """As if the first driver's lock had been lost."""

        async def try_lock(self, name):
            return await super().try_lock(f"other-{name}")

    latch, successor = Latch(), Traces()
    async with traces.app(scripted("a", [latch.then("Late.")]), store=tmp_path / "runs.db") as first:
        run = await first.submit("Go.")
        await latch.reached.wait()
        agent = scripted("a", [call("made_up"), "Done."])
        async with successor.app(agent, store=Lockless(tmp_path / "runs.db")) as second:
            await second.resume(run.id)
        assert (await first.wait(run.id)).output == "Done."

    assert traces.paths() == ["invoke_agent a", "invoke_agent a > chat"]
    assert traces.values("invoke_agent", "counterfoil.outcome") == ["superseded"]
    assert successor.values("execute_tool", "counterfoil.denial.reason") == ["unknown_tool"]


def test_opentelemetry_is_loaded_only_by_the_application_whose_global_provider_is_then_used():
    program = """
import asyncio, sys
from counterfoil.agents import Agent
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Orchestrator

async def main():
    async with Orchestrator(Agent("a", model=ScriptedModel(["Hi."]))) as app:
        await app.run("Hi.")
        print("opentelemetry" in sys.modules)
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export
        trace.set_tracer_provider(provider := TracerProvider())
        exporter = export.ConsoleSpanExporter(formatter=lambda span: span.name + "\\n")
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        await app.run("Hi.")

asyncio.run(main())
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines() == ["False", "chat", "invoke_agent a"]


async def test_a_no_op_provider_turns_spans_off_whatever_the_global_one(traces, monkeypatch):
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: traces.provider)
    for provider, count in ((trace.NoOpTracerProvider(), 0), (None, 2)):
        async with Orchestrator(scripted("a", ["Hi."]), tracer_provider=provider) as app:
            await app.run("Hi.")
        assert len(traces.spans) == count


async def test_a_chat_span_names_the_model_that_was_fallen_back_on():
    def down(request):
        raise ModelError("It is down.")

    first, second, traces = ScriptedModel(down), ScriptedModel(["Hello."]), Traces()
    first.name, second.name = "large", "small"
    async with traces.app(Agent("clerk", model=[first, second])) as app:
        await app.run("Hi.", user=ANN)
    assert [span.attributes["gen_ai.request.model"] for span in traces.named("chat")] == ["large", "small"]
