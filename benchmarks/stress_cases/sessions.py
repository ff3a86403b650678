"""Many sessions at once, and one that has grown long."""

import asyncio
import gc
import time
import tracemalloc

from benchmarks.stress_cases.harness import Trial, case
from counterfoil.agents import Agent, ModelReply
from counterfoil.agents.messages import Emit, ModelRequest
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Limits, Orchestrator

ANN = Principal("user:ann")


class Talker:
    """Unlike a scripted model it keeps no requests, which would be most of the memory."""

    def __init__(self, characters: int = 200) -> None:
        self.characters, self.messages_sent = characters, 0

    async def reply(self, request: ModelRequest, emit: Emit | None) -> ModelReply:
        self.messages_sent = len(request.messages)
        return ModelReply(text=f"Reply {request.turn}.".ljust(self.characters, "."))


def serve(trial: Trial, model: Talker, max_history: int | None = None, **limits: int) -> Orchestrator:
    agent = Agent("talker", model=model, max_history=max_history)
    return Orchestrator(agent, store=trial.folder / "runs.db", limits=Limits(**limits))


async def fill(app: Orchestrator, sessions: int, runs: int) -> None:
    for _ in range(runs):
        await asyncio.gather(*(app.run("Go on.", user=ANN, session=f"s{n}") for n in range(sessions)))


async def take_turns(trial: Trial, sessions: int, **limits: int) -> None:
    """Measures 270 messages that go round the sessions, which is the worst order for a cache."""
    async with serve(trial, Talker(), **limits) as app:
        await fill(app, sessions, runs=30)
        started = time.process_time()
        async with trial.measured():
            for number in range(270):
                await app.run("Go on.", user=ANN, session=f"s{number % sessions}")
        trial.figures["CPU ms a message"] = (time.process_time() - started) * 1000 / 270


@case("27 live sessions of 30 runs", most_growth=1.5)
async def live_sessions(trial: Trial) -> None:
    await take_turns(trial, 27 * trial.factor)


@case("27 live sessions of 30 runs, in a cache that holds about 50", most_growth=3)
async def sessions_past_the_cache(trial: Trial) -> None:
    await take_turns(trial, 27 * trial.factor, max_session_cache_bytes=800_000)


async def cold_messages(trial: Trial, max_history: int | None) -> None:
    """Measures 11 messages, each to an orchestrator that has not seen the session."""
    model, seconds = Talker(), 0.0
    async with serve(trial, model, max_history) as app:
        await fill(app, sessions=1, runs=300 * trial.factor)
    for _ in range(11):
        async with serve(trial, model, max_history) as app:
            await app.run("Warm up.", user=ANN)
            async with trial.measured():
                started = time.process_time()
                await app.run("Go on.", user=ANN, session="s0")
                seconds += time.process_time() - started
    trial.figures |= {"CPU ms a message": seconds * 1000 / 11, "messages sent": model.messages_sent}


@case("a session of 300 runs, with max_history=40", most_growth=1.5)
async def cold_message(trial: Trial) -> None:
    await cold_messages(trial, max_history=40)


@case("a session of 300 runs, all of which is sent", most_growth=10)
async def cold_message_with_whole_history(trial: Trial) -> None:
    await cold_messages(trial, max_history=None)


@case("26 idle sessions of 2 MB")
async def idle_sessions(trial: Trial) -> None:
    async with serve(trial, Talker(characters=500_000)) as app:
        await app.run("Warm up.", user=ANN)
        tracemalloc.start()
        async with trial.measured():
            for number in range(26 * trial.factor):
                for _ in range(4):
                    await app.run("Go on.", user=ANN, session=f"s{number}")
        gc.collect()
        trial.figures["MB held"] = tracemalloc.get_traced_memory()[0] / 1e6
        tracemalloc.stop()
