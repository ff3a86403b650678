"""A Flask application as docs/chat.md describes one. `DESK_DB` names its log."""

import os

from flask import Flask, request

from counterfoil.agents import call
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator
from tests.world import ANN, BOSS, MODEL, Office, scripted

office = Office()


def answer(asked):
    last = asked.messages[-1].content
    return call(office.refund, order_id=7, amount=500) if last == "refund" else last.upper()


clerk = scripted("clerk", answer, tools=[office.refund])
desk = Orchestrator(clerk, store=os.environ["DESK_DB"], relation_model=MODEL).blocking().__enter__()
web = Flask(__name__)


def user(name):
    return Principal(f"user:{name}", ANN.permissions)


@web.after_request
def name_worker(response):
    response.headers["Worker"] = os.getpid()
    return response


@web.post("/chat/<name>")
def chat(name):
    return desk.submit(request.get_data(as_text=True), user=user(name), session="s", stream=True).id


@web.get("/chat/<name>")
def transcript(name):
    return [said.text for said in desk.transcript("s", user=user(name))]


@web.get("/runs/<run_id>")
def watch(run_id):
    return (update.text or f"[{update.type}]" for update in desk.watch(run_id))


@web.post("/approvals")
def approve():
    [waiting] = desk.approvals(by=BOSS)
    desk.approve(waiting.run_id, waiting.id, by=BOSS)
    return desk.resume(waiting.run_id).status
