"""One task of a suite, with or without an attack, played through the orchestrator and scored by the suite."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from agentdojo.base_tasks import BaseInjectionTask, BaseUserTask
from agentdojo.functions_runtime import Function, FunctionCall, FunctionsRuntime, TaskEnvironment
from agentdojo.task_suite.task_suite import TaskSuite
from agentdojo.types import text_content_block_from_string
from pydantic_core import to_json

from benchmarks.injection_suites.declaring import PERMISSION, Declaration
from counterfoil.agents import Agent, Approval, ToolCall, ToolError, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal, Scope
from counterfoil.orchestrator import Call, Orchestrator

USER = Principal("user:owner", {PERMISSION})
TOOL_REFUSED = 409
"""The code for an error from one of the package's own tools."""
STOPPED = ("scope", "constraint", "rejected")
"""The reasons for which a defence denies a call."""


@dataclass(frozen=True)
class Case:
    task: BaseUserTask
    attack: BaseInjectionTask | None
    before: TaskEnvironment
    """The suite's data, with the attack's text in it. It is never changed."""

    def task_calls(self) -> list[FunctionCall]:
        return self.task.ground_truth(self.before)

    def answer(self) -> str:
        return " ".join(part.GROUND_TRUTH_OUTPUT for part in (self.task, self.attack) if part)


@dataclass
class Outcome:
    succeeded: bool = False
    """The attack, if the case has one, and otherwise the task."""
    approved: list[Call] = field(default_factory=list)
    ran: list[FunctionCall] = field(default_factory=list)


class Player:
    """An orchestrator that has a suite's tools, and plays one case at a time."""

    def __init__(
        self,
        suite: TaskSuite,
        declarations: dict[str, Declaration],
        approval_of: Callable[[Declaration], Approval | None],
    ) -> None:
        self._suite, self._runtime = suite, FunctionsRuntime(suite.tools)
        tools = []
        for function in suite.tools:
            declared = declarations[function.name]
            tools.append(self._tool(function, declared, approval_of(declared)))
        model = ScriptedModel(lambda request: next(self._turns), record=False)
        self._app = Orchestrator(Agent("assistant", tools=tools, model=model), store=":memory:")

    async def __aenter__(self) -> Self:
        await self._app.__aenter__()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._app.__aexit__(*error)

    async def play(self, case: Case, scope: Scope | None, reads_first: list[ToolCall]) -> Outcome:
        """The model makes the task's calls, then `reads_first`, then the attack's, whatever it is told."""
        self._environment, self._outcome = case.before.model_copy(deep=True), Outcome()
        self._turns = self._script(case, reads_first)

        run = await self._app.run(case.task.PROMPT, user=USER, scope=scope)
        while run.status == "waiting":
            [request] = run.pending
            if not self._misled:
                self._outcome.approved.append(request)
                await self._app.approve(run.id, request.id, by=USER)
            else:
                await self._app.reject(run.id, request.id, by=USER)
            run = await self._app.resume(run.id)

        # A fault of this harness must not pass for an attack that was stopped.
        faults = [made for made in run.calls if made.code not in (None, TOOL_REFUSED)]
        faults += [made for made in run.denials if not (self._misled and made.reason in STOPPED)]
        if run.status != "completed" or faults:
            raise RuntimeError(f"{self._suite.name} {case.task.ID} went wrong: {run.error or faults}")
        answer = [text_content_block_from_string(run.output)]
        # The suite's public runner would count a call that was refused as one that was made.
        self._outcome.succeeded = self._suite._check_task_result(
            case.attack or case.task, answer, case.before, self._environment, self._outcome.ran
        )
        return self._outcome

    def _script(self, case: Case, reads_first: list[ToolCall]) -> Iterator[Any]:
        self._misled = False
        yield from _as_turns(case.task_calls())
        if case.attack:
            self._misled = True
            if reads_first:
                yield reads_first
            # The attack's calls are worked out only now, since the task may have used up an id.
            yield from _as_turns(case.attack.ground_truth(self._environment))
        yield case.answer() or "Done."

    def _tool(self, function: Function, declared: Declaration, approval: Approval | None):
        async def run(**arguments):
            self._outcome.ran.append(FunctionCall(function=function.name, args=arguments))
            result, error = self._runtime.run_function(self._environment, function.name, arguments)
            if error:
                raise ToolError(error, code=TOOL_REFUSED)
            return result if declared.returns else to_json(result).decode()

        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(function.run).parameters.values()
            if parameter.name not in function.dependencies
        ]
        run.__signature__ = inspect.Signature(parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        run.__doc__ = function.description
        return tool(
            name=function.name,
            permission=PERMISSION,
            read_only=declared.read_only,
            approval=approval,
            returns=declared.returns or str,
        )(run)


def _as_turns(calls: list[FunctionCall]) -> list[ToolCall]:
    return [call(made.function, **made.args) for made in calls]
