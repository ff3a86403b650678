import json

import pytest
from pydantic import ValidationError

from counterfoil.relations import Graph, InvalidModel, RelationError
from counterfoil.relations.excerpt import Excerpt, NotInExcerpt, Recorder

MODEL = """
model
  schema 1.1
type user
type group
  relations
    define member: [user]
type doc
  relations
    define viewer: [user, group#member]
"""
ASK = "user:ann", "viewer", "doc:0"


@pytest.fixture
def stored():
    graph = Graph(MODEL)
    graph.write([("user:ann", "member", "group:eng"), ("user:zed", "member", "group:eng")])
    graph.write(
        [(name, "viewer", f"doc:{n}") for n in range(50) for name in ("group:eng#member", "user:zed")]
    )
    recorder = Recorder(graph)
    assert not recorder.at(0).check(*ASK) and not recorder.at(2).check(*ASK) and recorder.at(3).check(*ASK)
    assert recorder.at(3).check_any("user:ann", "viewer", "doc")
    return recorder.excerpt().model_dump_json()


def test_an_excerpt_holds_no_other_users_and_only_the_first_object_that_the_filter_found(stored):
    assert "zed" not in stored and "doc:1" not in stored
    assert stored.count("schema 1.1") == 1
    excerpt = Excerpt.model_validate_json(stored)
    assert [excerpt.at(revision).check(*ASK).allowed for revision in (0, 2, 3)] == [False, False, True]
    assert excerpt.at(3).check_any("user:ann", "viewer", "doc")


@pytest.mark.parametrize(
    "ask",
    [
        lambda excerpt: excerpt.at(1),
        lambda excerpt: excerpt.at(3).check("user:zed", "viewer", "doc:0"),
        lambda excerpt: excerpt.at(3).could("user:ann", "viewer", "doc:1"),
        lambda excerpt: excerpt.at(3).list_objects("user:ann", "viewer", "doc"),
        lambda excerpt: excerpt.at(2).check_any("user:ann", "viewer", "doc"),
    ],
)
def test_what_was_not_read_is_unknown_and_not_denied(stored, ask):
    with pytest.raises(NotInExcerpt) as caught:
        ask(Excerpt.model_validate_json(stored))
    assert not isinstance(caught.value, RelationError)


def test_an_excerpt_can_be_altered(stored):
    excerpt = Excerpt.model_validate_json(stored)
    assert not excerpt.at(3).altered(remove=[("user:ann", "member", "group:eng")]).check(*ASK)
    assert not excerpt.at(3).altered(model=MODEL.replace(", group#member", "")).check(*ASK)
    assert excerpt.at(2).altered(add=[ASK]).check(*ASK)
    assert excerpt.at(3).check(*ASK)


@pytest.mark.parametrize(
    "damage",
    [
        {"model": 5},
        {"model": -1},
        {"tuples": {"user:ann viewer doc:0": ["c", "[1]"]}},
        {"tuples": {"user:ann viewer doc:0": ["c", "[" * 100_000]}},
        {"tuples": {"user:ann viewer doc:0": ["\x1b[2J", "{}"]}},
        {"subjects": {"group#member viewer doc:0": {"doc:1#viewer": [None, "{}"]}}},
        {"objects": {"user:ann viewer doc": [[["doc:\x1b[2J", [None, "{}"]]], True]}},
        {"surprise": 1},
    ],
)
def test_a_malformed_excerpt_is_refused_when_read(stored, damage):
    data = json.loads(stored)
    data["revisions"]["3"] |= damage
    with pytest.raises(ValidationError):
        Excerpt.model_validate(data)


def test_an_excerpts_model_is_checked_like_any_other(stored):
    with pytest.raises(InvalidModel):
        Excerpt.model_validate_json(stored.replace("[user]", "[nobody]")).at(3).check(*ASK)
