"""Reading tuples by filter, and replacing an object's."""

import asyncio
from datetime import timedelta
from itertools import product

import pytest

from counterfoil.agents import Agent
from counterfoil.orchestrator import Orchestrator
from counterfoil.relations import InvalidRequest, InvalidTuple, RelationTuple
from tests.operations.stores import connect, database_server, location  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.anyio
MODEL = """\
model
  schema 1.1
type user
type team
  relations
    define member: [user]
type doc
  relations
    define view: [user, user:*, team#member, user with small]
    define viewer: [user]
type docs
  relations
    define view: [user]
condition small(size: int) {
  size < 10
}
"""
TUPLES = [
    RelationTuple(*parts)
    for parts in [
        *product(["user:an", "user:ann"], ["view", "viewer"], ["doc:1", "doc:10"]),
        ("user:ann", "view", "docs:1"),
        ("user:*", "view", "doc:1"),
        ("team:a#member", "view", "doc:1"),
        ("user:水", "view", "doc:1", "small", {"size": 3}),
    ]
]


def in_order(tuples):
    return sorted(tuples, key=lambda item: item[:3])


@pytest.fixture
async def relations():
    async with Orchestrator(Agent("clerk"), relation_model=MODEL) as app:
        await app.relations.write(TUPLES)
        await app.relations.lend("user:ann", "user:bob", "viewer", "doc:1", expires=timedelta(days=1))
        yield app.relations
        assert await app.relations.tenant("other").read() == []


async def test_every_filter_gives_its_matches_a_page_at_a_time(relations):
    subjects = None, "user:an", "user:ann", "user:bob", "user:*", "team:a#member"
    for subject, relation, object in product(subjects, [None, "view"], [None, "doc", "doc:1", "doc:2"]):
        expected = [
            item
            for item in TUPLES
            if subject in (None, item.subject)
            and relation in (None, item.relation)
            and object in (None, item.object, item.object.split(":")[0])
        ]
        found = []
        while page := await relations.read(subject, relation, object, after=(found or [None])[-1], limit=2):
            assert len(page) <= 2
            found += page
        assert in_order(found) == in_order(expected)


async def test_replacing_takes_one_revision_and_touches_nothing_else(relations):
    before = await relations.write([])
    new = [RelationTuple("user:ann", "view", "doc:1"), RelationTuple("user:cy", "view", "doc:1")]
    assert await relations.replace("doc:1", iter(new), relation="view") == before + 1
    others = [item for item in TUPLES if item[1:3] != ("view", "doc:1")]
    assert in_order(await relations.read()) == in_order(others + new)
    assert await relations.check("user:bob", "viewer", "doc:1")

    await relations.replace("doc:1", [])
    assert in_order(await relations.read()) == in_order(item for item in TUPLES if item.object != "doc:1")
    assert not await relations.check("user:bob", "viewer", "doc:1")


async def test_a_mistake_is_named_and_changes_nothing(relations):
    for object, tuples, relation, cause in [
        ("doc:1", [("user:ann", "view", "doc:2")], None, "only tuples of doc:1"),
        ("doc:1", [("user:ann", "viewer", "doc:1")], "view", "only tuples of view on doc:1"),
        ("doc:1", [("team:a", "viewer", "doc:1")], None, "team:a"),
        ("doc:1", [], "veiw", "no relation"),
        ("dco:1", [], None, "no type"),
        ("doc", [], None, "not an object"),
        (None, [], None, "not an object"),
    ]:
        with pytest.raises((InvalidRequest, InvalidTuple), match=cause):
            await relations.replace(object, tuples, relation=relation)
    for wrong in {"subject": "ann"}, {"relation": "~viewer"}, {"object": "doc:1 view"}, {"limit": 0}:
        with pytest.raises(InvalidRequest):
            await relations.read(**wrong)
    with pytest.raises(InvalidRequest, match="same filter"):
        await relations.read(object="docs", after=TUPLES[0])
    assert in_order(await relations.read()) == in_order(TUPLES)


async def test_of_two_processes_that_replace_at_once_one_wins_whole(connect):
    async with connect(Agent("clerk"), relation_model=MODEL) as one, connect() as two:
        await one.relations.write(TUPLES)
        await two.relations.read()
        sets = [{(f"user:{name}{n}", "view", "doc:1") for n in range(600)} for name in "ab"]
        revisions = await asyncio.gather(
            one.relations.replace("doc:1", sets[0]), two.relations.replace("doc:1", sets[1])
        )
        found = {item[:3] for item in await one.relations.read(object="doc:1", limit=2000)}
        assert found == sets[revisions.index(max(revisions))]
        assert (await one.verify()).ok
