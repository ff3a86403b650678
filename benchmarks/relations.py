"""The relation graph against Cedar, at two sizes, and its memory and loading time.

Run `python benchmarks/relations.py` after `pip install cedarpy`. Everything is CPU time, and the
contenders take turns, so the ratios hold on a busy machine. It exits with 1 if a target is missed.
"""

import gc
import json
import random
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from itertools import islice
from statistics import median
from time import process_time, thread_time_ns
from typing import Any

import cedarpy

from counterfoil.relations import Graph
from counterfoil.relations.changes import Change

USERS, GROUPS, DOCUMENTS, QUESTIONS = 10_000, 1_000, 100_000, 20_000

MODEL = """
model
  schema 1.1
type user
  relations
    define manager: [user]
    define superior: manager or superior from manager
type group
  relations
    define member: [user, group#member]
type document
  relations
    define owner: [user]
    define viewer: [group#member] or owner or superior from owner
"""
POLICY = """
permit (principal, action == Action::"view", resource)
when { principal in resource.viewers || resource.owner in principal.post };
"""

Triple = tuple[str, str, str]


class Company:
    """Each user has five reports, which puts six managers above the lowest. Groups nest three deep."""

    def __init__(self, documents: int) -> None:
        rng = random.Random(1)
        self.manager = {user: (user - 1) // 5 for user in range(1, USERS)}
        self.outer = {group: group // 10 for group in range(10, GROUPS)}
        self.group = [rng.randrange(100, GROUPS) for _ in range(USERS)]
        self.documents = [(rng.randrange(USERS), rng.randrange(GROUPS)) for _ in range(documents)]

    def tuples(self) -> Iterator[Triple]:
        yield from ((f"user:{boss}", "manager", f"user:{user}") for user, boss in self.manager.items())
        yield from ((f"group:{inner}#member", "member", f"group:{g}") for inner, g in self.outer.items())
        yield from ((f"user:{user}", "member", f"group:{group}") for user, group in enumerate(self.group))
        for document, (owner, group) in enumerate(self.documents):
            yield f"user:{owner}", "owner", f"document:{document}"
            yield f"group:{group}#member", "viewer", f"document:{document}"

    def entities(self) -> str:
        def uid(type: str, id: int) -> dict[str, str]:
            return {"type": type, "id": str(id)}

        def entity(type: str, id: int, parents: list[Any], **attrs: Any) -> dict[str, Any]:
            return {"uid": uid(type, id), "parents": parents, "attrs": attrs}

        # Cedar has one hierarchy. Were it to hold both trees, reports would join their managers' groups;
        # so a user's groups are its parents, and its place in the management tree is a Post of its own.
        entities = [
            entity("Group", group, [uid("Group", self.outer[group])] if group in self.outer else [])
            for group in range(GROUPS)
        ]
        for user, group in enumerate(self.group):
            entities.append(entity("Post", user, [uid("Post", self.manager[user])] if user else []))
            entities.append(entity("User", user, [uid("Group", group)], post={"__entity": uid("Post", user)}))
        for document, (owner, group) in enumerate(self.documents):
            links = {"owner": {"__entity": uid("Post", owner)}, "viewers": {"__entity": uid("Group", group)}}
            entities.append(entity("Document", document, [], **links))
        return json.dumps(entities)

    def questions(self) -> list[tuple[int, int]]:
        """Half ask about anyone, and are nearly all denied. The rest ask about a manager or a member."""
        rng = random.Random(2)
        members: dict[int, list[int]] = {}
        for user, group in enumerate(self.group):
            for enclosing in (group, group // 10, group // 100):
                members.setdefault(enclosing, []).append(user)
        asked = []
        for index in range(QUESTIONS):
            document = rng.randrange(len(self.documents))
            user, group = self.documents[document]
            if index % 2:
                user = rng.randrange(USERS)
            elif index % 4 and group in members:
                user = rng.choice(members[group])
            else:
                for _ in range(rng.randrange(7)):
                    user = self.manager.get(user, user)
            asked.append((user, document))
        return asked


def stored(tuples: Iterator[Triple]) -> list[str]:
    """The changes as a log would hold them."""
    graph = Graph(MODEL)
    changes = [graph.plan(model=MODEL).model_dump_json()]
    while batch := list(islice(tuples, 1000)):
        changes.append(graph.plan(write=batch).model_dump_json())
    return changes


def opened(changes: list[str]) -> Graph:
    graph = Graph()
    for change in changes:
        graph.apply(Change.model_validate_json(change))
    return graph


def ours(company: Company) -> tuple[Callable[[Any], bool], list[Any]]:
    graph = opened(stored(company.tuples()))
    asked = [(f"user:{user}", "viewer", f"document:{document}") for user, document in company.questions()]
    return lambda question: graph.check(*question).allowed, asked


def cedar(company: Company) -> tuple[Callable[[Any], bool], list[Any]]:
    policies = cedarpy.PolicySet.from_str(POLICY)
    entities = cedarpy.Entities.from_json_str(company.entities())
    asked = [
        {
            "principal": {"type": "User", "id": str(user)},
            "action": {"type": "Action", "id": "view"},
            "resource": {"type": "Document", "id": str(document)},
        }
        for user, document in company.questions()
    ]
    return lambda request: cedarpy.is_authorized(request, policies, entities).allowed, asked


def report(what: str, figures: str, value: float, target: float) -> bool:
    print(
        f"{what}: {figures}; {value:.2f} against at most {target}: {'met' if value <= target else 'MISSED'}"
    )
    return value <= target


def compare_checks() -> list[bool]:
    company = Company(DOCUMENTS)
    contenders = {"ours": ours(company), "cedar": cedar(company), "large": ours(Company(10 * DOCUMENTS))}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    answers: dict[str, list[bool]] = {name: [] for name in contenders}
    for start in range(0, QUESTIONS, 500):
        for name, (ask, questions) in contenders.items():
            for question in questions[start : start + 500]:
                before = thread_time_ns()
                answer = ask(question)
                times[name].append((thread_time_ns() - before) / 1000)
                answers[name].append(answer)
    if answers["ours"] != answers["cedar"]:
        sys.exit("Cedar and the graph disagree, so their times can't be compared.")
    print(f"{QUESTIONS:,} questions, {sum(answers['ours']):,} allowed; Cedar gives the same answers")
    for name in ("ours", "cedar"):
        allowed, denied = (
            median(time for time, answer in zip(times[name], answers[name], strict=True) if answer is wanted)
            for wanted in (True, False)
        )
        slow = sorted(times[name])[QUESTIONS * 99 // 100]
        print(f"  {name}: median allow {allowed:.0f} µs, denial {denied:.0f} µs; slowest 1% {slow:.0f} µs")
    small, theirs, large = (median(values) for values in times.values())
    return [
        report("Median check over cedarpy's", f"{small:.0f} µs and {theirs:.0f} µs", small / theirs, 1),
        report("With ten times the documents", f"{large:.0f} µs", large / small, 1.5),
    ]


def measure_opening() -> list[bool]:
    changes = stored(islice(Company(500_000).tuples(), 1_000_000))
    times: dict[int, list[float]] = {100: [], 1000: []}
    for count in [*times] * 3:
        gc.collect()
        before = process_time()
        graph = opened(changes[: count + 1])
        times[count].append(process_time() - before)
        del graph
    seconds = [median(values) for values in times.values()]
    tracemalloc.start()
    graph = opened(changes)
    size = tracemalloc.get_traced_memory()[0] / 1_000_000
    tracemalloc.stop()
    figures = f"{seconds[0]:.2f} s for 100,000 tuples and {seconds[1]:.2f} s for a million"
    return [
        report("Time a tuple to open ten times as many", figures, seconds[1] / seconds[0] / 10, 1.5),
        report("Bytes a tuple at a million", f"{graph.revision:,} revisions", size, 600),
    ]


if __name__ == "__main__":
    sys.exit(0 if all(measure_opening() + compare_checks()) else 1)
