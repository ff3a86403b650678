"""Known targets: whether the values that a call is aimed at came from the user, or from a field that vouches.

A run's own prompt and results are searched here. What its session's earlier runs hold comes in with the call.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from unicodedata import ucd_3_2_0

from counterfoil.agents.specs import KnownSpec, ToolSpec
from counterfoil.orchestrator.catalogue import Catalogue
from counterfoil.orchestrator.core.state import CallState, State
from counterfoil.orchestrator.core.words import Words
from counterfoil.orchestrator.events import RunRequested, Target, UserPrompted

MOST_TRACED = 10
"""How many of a call's unknown targets are traced to where they first appeared."""
_BETWEEN_PARTS = re.compile(r"""[\s,;:<>()\[\]"'|=]+""")


def aimed_at(tool: ToolSpec, call: CallState, arguments: Mapping[str, Any]) -> list[tuple[Target, KnownSpec]]:
    """Each distinct value that has to be known, as a target that has not been looked for yet."""
    found = []
    for name, need in tool.approval.known.items() if tool.approval else ():
        if not _is_left_out(tool, call, name, arguments):
            value = arguments.get(name)
            items = value if isinstance(value, list) and value else [value]
            for text in dict.fromkeys(_as_text(item) or "" for item in items):
                found.append((Target(argument=name, kind=need.kind, value=text), need))
    return found


def _is_left_out(tool: ToolSpec, call: CallState, name: str, arguments: Mapping[str, Any]) -> bool:
    if name in tool.parameters.get("required", ()):
        return False
    if name not in arguments:
        return True
    value, schema = arguments[name], tool.parameters["properties"].get(name)
    if not isinstance(schema, dict) or "default" not in schema:
        return value is None or value == []
    sent_blank = isinstance(value, str) and not value.strip() and name in call.sent
    return value == schema["default"] and not sent_blank


def _as_text(value: Any) -> str | None:
    return str(value) if type(value) in (str, int) else None


def targets_of(
    state: State, catalogue: Catalogue, call: CallState, earlier: Sequence[Target]
) -> tuple[Target, ...]:
    """The call's targets, each with where it came from."""
    wanted = aimed_at(catalogue.tools[call.tool], call, call.arguments or {})
    if len(wanted) > catalogue.limits.max_objects:
        return (wanted[0][0].model_copy(update={"value": "", "source": "too_many"}),)
    here, targets, traced = sources(state, catalogue), [], 0
    before = {(target.argument, target.kind, target.value): target for target in earlier}
    for target, need in wanted:
        old = before.get((target.argument, target.kind, target.value))
        if found := here.vouching(target, need):
            target = found
        elif old and old.source and (not old.known or _still_vouches(old, need, catalogue)):
            target = old
        elif traced < MOST_TRACED:
            target, traced = here.first_appearance(target) or target, traced + 1
        targets.append(target)
    return tuple(targets)


def _still_vouches(target: Target, need: KnownSpec, catalogue: Catalogue) -> bool:
    """A what-if may have other declarations than those that the earlier runs were searched under."""
    if target.source == "prompt":
        return need.prompt
    tool = catalogue.tools.get(target.tool or "")
    return tool is not None and any(field.kind == need.kind for field in tool.vouches)


class _Prompt(NamedTuple):
    seq: int
    text: str
    own_texts: Sequence[str]
    own_words: Words

    @classmethod
    def of(cls, seq: int, event: RunRequested | UserPrompted) -> "_Prompt":
        own_texts = [event.prompt] if event.own_words is None else event.own_words
        return cls(seq, event.prompt, own_texts, Words(own_texts))


class Sources:
    """Where one run has met values, under one catalogue. It follows the run as results come in."""

    def __init__(self, state: State, catalogue: Catalogue) -> None:
        self.catalogue, self._results, self._later_prompts = catalogue, state.results, state.prompts
        self._prompts = [_Prompt.of(1, state.request)]
        self._vouched: dict[tuple[str, str], tuple[int, str]] = {}
        """By kind and value: the first event that vouched for it, and its tool."""
        self._results_read = 0

    def vouching(self, target: Target, need: KnownSpec) -> Target | None:
        self._read_new_results()
        if found := self._vouched.get((need.kind, target.value)):
            return _found(target, "field", *found, known=True)
        for prompt in self._all_prompts() if need.prompt else ():
            if target.value in prompt.own_words:
                return _found(target, "prompt", prompt.seq, known=True)
        return None

    def _all_prompts(self) -> list[_Prompt]:
        self._prompts += [_Prompt.of(*later) for later in self._later_prompts[len(self._prompts) - 1 :]]
        return self._prompts

    def _read_new_results(self) -> None:
        for seq, call, returned in self._results[self._results_read :]:
            tool = self.catalogue.tools.get(call.tool)
            if tool is None or not tool.vouches or returned.code is not None:
                continue
            # A tool that writes often returns what it was given, and the model wrote that.
            given = [] if tool.read_only else list((call.arguments or {}).values())
            echoes = {echo for text in _texts_in(given) for echo in _echoes_of(text)}
            for field in tool.vouches:
                for value in _values_at(returned.result, field.path):
                    if value.strip() and _tidied(value) not in echoes:
                        self._vouched.setdefault((field.kind, value), (seq, tool.name))
        self._results_read = len(self._results)

    def first_appearance(self, target: Target) -> Target | None:
        """For the approver. Any occurrence counts, whole or not."""
        value = target.value
        if not value.strip():
            return None
        for prompt in self._all_prompts():
            if value in prompt.text:
                own = any(value in text for text in prompt.own_texts)
                return _found(target, "prompt" if own else "quoted", prompt.seq)
        escaped = json.dumps(value, ensure_ascii=False)[1:-1]
        for seq, call, _ in self._results:
            if call.result and escaped in call.result.content:
                return _found(target, "result", seq, call.tool)
        for tool in self.catalogue.tools.values():
            if value in tool.description:
                return _found(target, "description", None, tool.name)
        return None


def sources(state: State, catalogue: Catalogue) -> Sources:
    # The entry keeps its catalogue alive, so no other can come to have the same id.
    return state.cached(id(catalogue), lambda: Sources(state, catalogue))


def _found(
    target: Target, source: str, event: int | None, tool: str | None = None, *, known: bool = False
) -> Target:
    return target.model_copy(update={"source": source, "event": event, "tool": tool, "known": known})


def _values_at(value: Any, path: Sequence[str]) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _values_at(item, path)
    elif not path:
        if (text := _as_text(value)) is not None:
            yield text
    elif isinstance(value, dict):
        for part in value.values() if path[0] == "*" else [value.get(path[0])]:
            yield from _values_at(part, path[1:])


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        yield from _texts_in([*value.keys(), *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif (text := _as_text(value)) is not None:
        yield text


def _echoes_of(text: str) -> set[str]:
    """A tool may return a text, or an address from within it. A number in it may equal a new id by chance."""
    parts = map(_tidied, {*text.split(), *_BETWEEN_PARTS.split(text)})
    return {_tidied(text), *(part for part in parts if not part.isdigit())}


def _tidied(text: str) -> str:
    """Only its letters and digits, in one case and form, by tables that are the same in every Python."""
    plain = ucd_3_2_0.normalize("NFKD", text)
    dropped = {ord(each): None for each in set(plain) if ucd_3_2_0.category(each)[0] not in "LN"}
    return plain.translate(dropped).upper().casefold()


def in_words(targets: Iterable[Target]) -> str:
    """Where each target came from, for an approver or an auditor."""
    sentences = [_origin(target) for target in targets]
    more = [f"and {len(sentences) - MOST_TRACED} more"] if len(sentences) > MOST_TRACED else []
    return "; ".join(sentences[:MOST_TRACED] + more)


def _origin(target: Target) -> str:
    if target.source == "too_many":
        return "it has more targets than can be checked (Limits.max_objects)"
    if not target.value.strip():
        return f"{target.argument} is blank"
    what = f"{target.argument} {json.dumps(target.value[:200], ensure_ascii=False)}"
    where = f" (event {target.event}{f' of run {target.run}' if target.run else ''})" if target.event else ""
    if target.known:
        how = (
            "is in the user's own words" if target.source == "prompt" else f"is vouched for by {target.tool}"
        )
        return f"{what} {how}{where}"
    places = {
        "prompt": "it is in the prompt, but not as a known target",
        "quoted": "it first appeared in a quoted part of the prompt",
        "result": f"it first appeared in a result of {target.tool}",
        "description": f"it appears in the description of {target.tool}",
        None: "it is in no prompt or result",
    }
    return f"{what} is not a known {target.kind}: {places[target.source]}{where}"
