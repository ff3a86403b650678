"""One subject's checks of many objects. They have one budget, which only shared work can keep to."""

from datetime import timedelta

import pytest

from counterfoil.relations import Graph, TooDeep, TooManySteps
from counterfoil.relations.excerpt import Recorder
from tests.relations.test_checks import NOON, chain, clique

MODEL = """
model
  schema 1.1
type user
type group
  relations
    define member: [user, group#member]
type doc
  relations
    define owner: [user]
    define viewer: [group#member] or owner
"""
DOCS = [f"doc:{n}" for n in range(150)]
TEAMS = [f"group:t{n:04}#member member group:all" for n in range(1000)]
SHARES = [f"group:all#member viewer {doc}" for doc in DOCS]
ANN_IN_LAST_TEAM = "user:ann member group:t0999"


def graph_of(*tuples):
    graph = Graph(MODEL)
    graph.write(item.split() for item in tuples)
    return graph


def test_a_large_group_is_searched_once_and_each_decision_has_its_whole_proof():
    checker = graph_of(*TEAMS, *SHARES, ANN_IN_LAST_TEAM).at().checker("user:ann")
    decisions = [checker.check("viewer", doc) for doc in DOCS]
    assert all(decisions)
    assert [str(item) for item in decisions[-1].tuples] == [ANN_IN_LAST_TEAM, TEAMS[-1], SHARES[-1]]


def test_the_subjects_own_teams_are_looked_at_first(monkeypatch):
    monkeypatch.setattr("counterfoil.relations.evaluation.MAX_STEPS", 10)
    graph = graph_of(*TEAMS, *SHARES, "group:inner#member member group:t0999", "user:ann member group:inner")
    assert graph.at().checker("user:ann").check("viewer", "doc:1")


def test_a_group_that_leads_nowhere_is_searched_once_even_if_it_has_a_cycle():
    owned = [f"user:ann owner {doc}" for doc in DOCS]
    graph = graph_of(*TEAMS, *SHARES, *owned, "group:all#member member group:t0000")
    checker = graph.at().checker("user:ann")
    assert all(checker.check("viewer", doc) for doc in DOCS)


def test_groups_that_all_contain_each_other_are_solved_once():
    shares = [f"group:0#member viewer {doc}" for doc in DOCS]
    checker = graph_of(*clique(40), *shares, "user:ann member group:9").at().checker("user:ann")
    assert all(checker.check("viewer", doc) for doc in DOCS)


def test_a_borrowed_membership_is_traced_for_every_object():
    graph = graph_of(*TEAMS, *SHARES, ANN_IN_LAST_TEAM)
    graph.lend("user:ann", "user:bob", "member", "group:t0999", expires=NOON + timedelta(1), now=NOON)
    checker = graph.at().checker("user:bob", now=NOON)
    assert all(checker.check("viewer", doc).proof.loans for doc in DOCS)


def test_extra_tuples_count_for_their_own_check_alone():
    checker = graph_of(*TEAMS).at().checker("user:ann")
    for doc, share in zip(DOCS, SHARES, strict=True):
        assert checker.check("viewer", doc, extra_tuples=[share.split(), ANN_IN_LAST_TEAM.split()])
    assert not checker.check("viewer", DOCS[-1], extra_tuples=[SHARES[-1].split()])
    assert not checker.check("viewer", DOCS[-1], extra_tuples=[ANN_IN_LAST_TEAM.split()])


def test_a_denial_is_explained_as_it_would_be_alone():
    snapshot = graph_of(*TEAMS[:2], *SHARES, "user:bob owner doc:0").at()
    checker = snapshot.checker("user:bob")
    assert checker.check("viewer", "doc:0")
    denial = checker.check("viewer", "doc:1")
    checker.check("viewer", "doc:2", extra_tuples=[("user:bob", "member", "group:t0000")])
    assert denial.explain() == snapshot.check("user:bob", "viewer", "doc:1").explain()


def test_the_checks_have_one_budget(monkeypatch):
    monkeypatch.setattr("counterfoil.relations.evaluation.MAX_STEPS", 100)
    snapshot = graph_of(*(f"user:ann owner {doc}" for doc in DOCS)).at()
    assert all(snapshot.check("user:ann", "viewer", doc) for doc in DOCS)
    checker = snapshot.checker("user:ann")
    with pytest.raises(TooManySteps):
        all(checker.check("viewer", doc) for doc in DOCS)


def test_what_an_earlier_check_found_does_not_stretch_the_depth_limit():
    snapshot = graph_of(*chain(25), "group:2#member viewer doc:1", "group:1#member viewer doc:2").at()
    checker = snapshot.checker("user:ann")
    assert checker.check("viewer", "doc:1")
    with pytest.raises(TooDeep, match="beyond a chain of 25 tuples"):
        checker.check("viewer", "doc:2")
    assert checker.check("viewer", "doc:1")


def test_the_filter_says_when_only_the_depth_limit_stands_in_the_way():
    snapshot = graph_of(*chain(30), "group:1#member viewer doc:1").at()
    with pytest.raises(TooDeep):
        snapshot.checker("user:ann").check_any("viewer", "doc")
    with pytest.raises(TooDeep):
        snapshot.checker("user:ann").could("viewer", "doc:1")
    assert not snapshot.checker("user:bob").check_any("viewer", "doc")
    assert (
        snapshot.altered(add=[("user:ann", "owner", "doc:2")]).checker("user:ann").check_any("viewer", "doc")
    )


def test_an_excerpt_of_a_check_made_alone_serves_a_checker_too():
    graph = graph_of(*TEAMS, *SHARES, ANN_IN_LAST_TEAM)
    graph.lend("user:ann", "user:bob", "member", "group:t0999", expires=NOON + timedelta(1), now=NOON)
    recorder = Recorder(graph)
    assert recorder.at().check("user:ann", "viewer", "doc:1", now=NOON)
    assert recorder.excerpt().at(graph.revision).checker("user:ann", now=NOON).check("viewer", "doc:1")


def test_a_graph_with_no_model_denies_everything():
    checker = Graph().at().checker("user:ann")
    assert not checker.check("viewer", "doc:1")
    assert not checker.could("viewer", "doc:1") and not checker.check_any("viewer", "doc")
