import pytest

from counterfoil.agents import Agent, ModelError, ModelReply, call
from counterfoil.agents.testing import ScriptedModel
from counterfoil.orchestrator import Limits
from tests.world import ANN, of_type

pytestmark = pytest.mark.anyio


class Failing:
    def __init__(self, **how):
        self.how, self.asked = how, 0

    async def reply(self, request, emit):
        self.asked += 1
        if emit:
            emit("text", "Half an ans")
        raise ModelError("It is down.", **self.how)


@pytest.mark.parametrize("how", [{"retryable": True, "retry_after": 3600}, {}, {"too_long": True}])
async def test_the_next_model_answers_at_once_and_keeps_the_run(serve, office, how):
    first, second = Failing(**how), ScriptedModel([call(office.get, order_id=7), "Done.", "Again."])
    async with serve(Agent("clerk", model=[first, second], tools=office.tools)) as app:
        async with app.stream("Look.", user=ANN, session="chat") as stream:
            types = [update.type async for update in stream]
        run = await stream.result()
        assert (run.output, first.asked, types[:2]) == ("Done.", 1, ["text", "retry"])
        assert [event.model for event in of_type(run, "model.switched")] == [1]
        assert ((await app.run("More.", user=ANN, session="chat")).output, first.asked) == ("Again.", 2)


@pytest.mark.parametrize(("retryable", "rounds"), [(True, 3), (False, 1)])
async def test_all_are_tried_again_while_any_failure_may_pass(serve, retryable, rounds):
    models = [Failing(retryable=retryable), Failing()]
    limits = Limits(max_model_attempts=3, backoff_seconds=0.001)
    async with serve(Agent("clerk", model="openai:unused"), models={"clerk": models}, limits=limits) as app:
        run = await app.run("Look.", user=ANN)
        assert (run.reason, [model.asked for model in models]) == ("model_error", [rounds, rounds])
        waits = [event.seconds for event in of_type(run, "model.postponed")]
        assert waits == [0, 0.001, 0, 0.002, 0][: 2 * rounds - 1]


async def test_a_refusal_is_not_taken_to_another_model(serve):
    second = ScriptedModel(["Sure."])
    async with serve(Agent("clerk", model=[ScriptedModel([ModelReply(stop="refusal")]), second])) as app:
        assert ((await app.run("Do harm.", user=ANN)).reason, second.requests) == ("refusal", [])
