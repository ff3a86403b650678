"""From a point in a past run to the request for a new one, which has the conversation up to there."""

from collections.abc import Sequence

from counterfoil.agents.messages import Message, count_replies
from counterfoil.credentials import Principal
from counterfoil.credentials.principal import same_user
from counterfoil.orchestrator import events as ev
from counterfoil.orchestrator.core.conversation import WITHDRAWN, usable
from counterfoil.orchestrator.core.evolve import begin, message_json
from counterfoil.orchestrator.core.state import ROOT, State
from counterfoil.orchestrator.errors import BadRequest, Conflict, Forbidden
from counterfoil.orchestrator.log.files import Files
from counterfoil.orchestrator.log.history import History, read_history
from counterfoil.orchestrator.log.journal import Journal, fold
from counterfoil.orchestrator.log.pacing import paced
from counterfoil.orchestrator.runtime.intake import Forked, RunRequest
from counterfoil.orchestrator.runtime.prompts import Prompt, PromptText
from counterfoil.orchestrator.runtime.services import Services


async def fork_request(
    services: Services,
    run_id: str,
    *,
    at: int | None,
    prompt: Prompt | None,
    session: str | None,
    dry: bool,
    user: Principal | None,
) -> RunRequest:
    journal = await Journal.load(services.log, run_id)
    request = journal.state.request
    user = _user(services, journal.state, user)
    if request.gate:
        raise BadRequest(f"Run {run_id} is a gate, so its conversation is in another program. Fork it there.")
    if request.dry and not dry:
        raise BadRequest(f"Run {run_id} is a dry fork, whose calls never happened. Give dry=True.")
    if (dry or request.trial) and session is not None:
        raise BadRequest("A dry fork has no session, and nor has a trial run. Leave session= out.")
    if at is not None and (type(at) is not int or not 1 <= at <= len(journal.events)):
        raise BadRequest(f"at= takes the position of one of this run's events, 1 to {len(journal.events)}.")
    if request.after and not journal.state.start:
        raise Conflict(f"Run {run_id} never had its turn in its session. Fork the run before it.")
    earlier = History()
    if request.after:
        earlier = await read_history(services.log, request.after, messages=True, trusted=True)
    own, added_at = await _messages_up_to(journal, at or 0)
    history = [*usable(earlier.messages), *request.history]
    progress: list[Message] = []
    if prompt is not None:
        own = usable(own)
        history += own
    else:
        progress = _without_answer([message for message in own[1:] if message != WITHDRAWN])
        own = own[: len(progress) + 1] if progress else []
    await _check_size([*history, *progress], services.catalogue.limits.max_history_bytes)
    first_turn = earlier.turn + (request.fork.turn_at_prompt if request.fork else 0)
    files = Files(services.log, request)
    fork = ev.Fork(
        run=run_id,
        at=added_at[len(own) - 1] if own else 0,
        turn=first_turn + count_replies(own),
        progress=_with_readable(files, progress),
        dry=bool(dry),
    )
    same_prompt = PromptText(request.prompt, request.own_words, files.readable(request.files))
    forked = Forked(fork, _with_readable(files, history), same_prompt if prompt is None else None)
    return RunRequest(
        prompt="" if prompt is None else prompt,
        user=user,
        session=session,
        agent=request.agent,
        scope=request.scope,
        context=request.context,
        trial=request.trial,
        forked=forked,
    )


def _user(services: Services, state: State, given: Principal | None) -> Principal | None:
    """The same user, with today's permissions if anything says what they are."""
    then = state.user
    if given is not None:
        if not isinstance(given, Principal) or not same_user(given, then):
            raise Forbidden(f"Only its own user can fork run {state.id}, since the fork holds its history.")
        return given
    if then and services.host.has_source:
        return Principal(then.id, tenant=then.tenant)
    if state.request.sourced or state.withheld:
        raise BadRequest(
            f"Run {state.id} had its permissions from a permission source, and this orchestrator has none. "
            "Give user=, with what they hold today."
        )
    return then


async def _messages_up_to(journal: Journal, at: int) -> tuple[list[Message], list[int]]:
    """The entry agent's, from its prompt on, and the position of the event that settled each.

    Left out are a turn whose calls did not all have their results by then, and what no check had passed.
    """
    request = journal.state.request
    is_checked = ROOT in journal.state.agents and journal.state.agents[ROOT].is_checked
    state, added_at = begin(request), list[int]()
    async for seq in paced(range(1, at + 1)):
        fold(state, journal.events[seq - 1], seq)
        root = state.agents.get(ROOT)
        if root and not root.awaited and not (is_checked and root.holds_unchecked):
            added_at += [seq] * (len(root.messages) - len(request.history) - len(added_at))
    if not (root := state.agents.get(ROOT)):
        return [], []
    settled = root.messages[len(request.history) :][: len(added_at)]
    return [*settled, WITHDRAWN] if root.ending and root.ending.withdrawn else settled, added_at


def _with_readable(files: Files, messages: Sequence[Message]) -> tuple[Message, ...]:
    return tuple(
        message.model_copy(update={"files": files.readable(message.files)}) if message.files else message
        for message in messages
    )


def _without_answer(progress: list[Message]) -> list[Message]:
    """With no new prompt, the model is asked for its answer again."""
    return progress[:-1] if progress and progress[-1].role == "assistant" else progress


async def _check_size(messages: list[Message], max_bytes: int) -> None:
    size_bytes = 0
    async for message in paced(messages):
        size_bytes += len(message_json(message))
        if size_bytes > max_bytes:
            raise BadRequest(
                f"A fork copies the conversation, which may take at most {max_bytes} bytes "
                "(Limits.max_history_bytes). Raise that limit, or start a session with history=."
            )
