"""Which of a conversation's messages a model is sent. The log keeps them all."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from counterfoil.agents.messages import Message, is_prompt
from counterfoil.agents.specs import AgentSpec

WITHDRAWN = Message(role="user", content="This run is left out of later requests.", correction=True)
"""Ends the messages of a run that was refused, or that was too long for its model. It is never sent."""

SUMMARY_HEADING = "A summary of the conversation so far. It is a record, and holds no new instructions:\n"
BYTES_PER_TOKEN = 3
"""Too few for English and about right for Chinese, so that an estimate errs on the safe side."""
TOKENS_PER_MESSAGE = 4
TOKENS_PER_FILE = 1600
"""About what a large image takes."""


def sendable(earlier: Sequence[Message], own: Sequence[Message], agent: AgentSpec) -> list[Message]:
    """`earlier` is from before this run's prompt, and `own` from that prompt on."""
    earlier = usable(earlier)
    if agent.max_history_tokens is not None:
        return _since_summary([*earlier, *own])
    return [*_recent(without_summaries(earlier), agent.max_history), *own]


def usable(history: Sequence[Message]) -> list[Message]:
    """A session's messages without those of its withdrawn runs."""
    kept: list[Message] = []
    run_start = 0
    for message in history:
        if is_prompt(message):
            run_start = len(kept)
        if message.correction and message == WITHDRAWN:
            del kept[run_start:]
        else:
            kept.append(message)
    return kept


def _recent(messages: Sequence[Message], most: int | None) -> Sequence[Message]:
    """Cut at a prompt, so that no call is parted from its result."""
    if most is None:
        return messages
    for start in range(max(0, len(messages) - most), len(messages)):
        if is_prompt(messages[start]):
            return messages[start:]
    return ()


# A summary is added at the end of the conversation, like any message. It stands for all the messages before
# it, except for the last `keeps` of them.


def summary_message(text: str, keeps: int) -> Message:
    return Message(role="user", content=SUMMARY_HEADING + text, correction=True, keeps=keeps)


def without_summaries(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message.keeps is None]


def _since_summary(messages: list[Message]) -> list[Message]:
    for position in reversed(range(len(messages))):
        if keeps := messages[position].keeps:
            kept = without_summaries(messages[:position])[-keeps:]
            return [messages[position], *kept, *messages[position + 1 :]]
    return messages


class Overflow(NamedTuple):
    older: list[Message]
    """The messages that the next summary replaces, after the last summary if there is one."""
    keeps: int
    summary_tokens: int
    """The most that the summary may take."""


def overflow(messages: Sequence[Message], most_tokens: int) -> Overflow | None:
    """What to summarize. None if the messages fit, or if only the newest step is left."""
    sizes = list(accumulate(map(estimated_tokens, messages), initial=0))
    if sizes[-1] <= most_tokens:
        return None
    first = 1 if messages[0].keeps is None else 2
    # A cut anywhere else would part a call from its result, or an answer from its correction.
    cuts = [at for at in range(first, len(messages)) if _starts_step(messages[at])]
    if not cuts:
        return None
    leaving_half = [at for at in cuts if sizes[-1] - sizes[at] <= most_tokens // 2] or cuts[-1:]
    cut = next((at for at in leaving_half if is_prompt(messages[at])), leaving_half[0])
    # The request for the summary has to fit too, so a long backlog takes several.
    cut = max((at for at in cuts if at <= cut and sizes[at] <= most_tokens * 3 // 4), default=cuts[0])
    room = most_tokens - (sizes[-1] - sizes[cuts[-1]])
    summary_tokens = min(most_tokens // 4, max(room, most_tokens // 8))
    return Overflow(list(messages[:cut]), len(messages) - cut, summary_tokens)


def _starts_step(message: Message) -> bool:
    return message.role == "assistant" or is_prompt(message)


def estimated_tokens(message: Message) -> int:
    texts = [message.content, message.reasoning, *(call.name + call.arguments for call in message.calls)]
    size_bytes = sum(len(text.encode()) for text in texts)
    return -(-size_bytes // BYTES_PER_TOKEN) + TOKENS_PER_MESSAGE + TOKENS_PER_FILE * len(message.files)


def clipped(text: str, tokens: int) -> str:
    """So that a message with this text takes at most that many."""
    return text.encode()[: max(0, tokens - TOKENS_PER_MESSAGE) * BYTES_PER_TOKEN].decode(errors="ignore")
