from datetime import UTC, datetime, timedelta
from itertools import permutations

import pytest

from counterfoil.relations import (
    ConditionError,
    Graph,
    InvalidRequest,
    InvalidTuple,
    RelationTuple,
    TooDeep,
    TooManySteps,
)
from counterfoil.relations.changes import Change
from counterfoil.relations.tuples import valid_id

MODEL = """
model
  schema 1.1
type user
type group
  relations
    define member: [user, user:*, group#member]
type folder
  relations
    define blocked: [user, user with low, group#member]
    define viewer: [user, user:*, user with low, group:*, group#member] but not blocked
type doc
  relations
    define parent: [folder]
    define owner: [user]
    define viewer: [user] or owner or viewer from parent
condition low(x: int) { 10 / x > 1 }
"""
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def graph_of(*tuples):
    graph = Graph(MODEL)
    graph.write(item.split() if isinstance(item, str) else item for item in tuples)
    return graph


def chain(length):
    """ann is a member of group:1 through this many tuples."""
    links = [f"group:{n + 1}#member member group:{n}" for n in range(1, length)]
    return [*links, f"user:ann member group:{length}"]


def clique(size):
    return [f"group:{a}#member member group:{b}" for a, b in permutations(range(size), 2)]


def test_an_allow_gives_its_tuples_from_subject_to_object():
    path = ["user:ann member group:eng", "group:eng#member viewer folder:f", "folder:f parent doc:1"]
    decision = graph_of(*reversed(path), "user:bob owner doc:1").check("user:ann", "viewer", "doc:1")
    assert [str(item) for item in decision.tuples] == path
    assert decision.explain() == "\n  ".join(["allowed: user:ann viewer doc:1 at revision 2", *path])


def test_a_denial_gives_the_blocking_tuples():
    path = ["user:ann member group:out", "group:out#member blocked folder:f", "folder:f parent doc:1"]
    decision = graph_of(*path, "user:ann viewer folder:f").check("user:ann", "viewer", "doc:1")
    assert not decision
    assert [str(item) for item in decision.tuples] == path
    assert "blocked by `but not blocked`" in decision.explain()


def test_a_denial_gives_the_branches_that_failed_as_they_were_when_it_was_decided():
    graph = graph_of("user:bob owner doc:1")
    decision = graph.check("user:ann", "viewer", "doc:1")
    graph.write([("user:ann", "owner", "doc:1")])
    assert decision.tuples == ()
    assert decision.explain().splitlines() == [
        "denied: user:ann viewer doc:1 at revision 2",
        "  not viewer on doc:1, which is [user] or owner or viewer from parent",
        "    no tuple user:ann viewer doc:1",
        "    not owner on doc:1, which is [user]",
        "      no tuple user:ann owner doc:1",
        "    no folder is parent of doc:1",
    ]


def test_a_cycle_on_the_right_of_but_not_denies():
    graph = graph_of(*clique(2), "user:ann viewer folder:f", "group:0#member blocked folder:f")
    decision = graph.check("user:ann", "viewer", "folder:f")
    assert not decision and "leads into a cycle" in decision.explain()
    assert graph.list_objects("user:ann", "viewer", "folder") == []
    assert not graph.at().check_any("user:ann", "viewer", "folder")


@pytest.mark.parametrize(
    ("blocking", "error"),
    [
        ([RelationTuple("user:ann", "blocked", "folder:f", "low")], ConditionError),
        ([RelationTuple("user:ann", "blocked", "folder:f", "low", {"x": 0})], ConditionError),
        (["group:1#member blocked folder:f", *chain(30)[:-1]], TooDeep),
    ],
)
def test_an_error_on_the_right_of_but_not_never_allows(blocking, error):
    graph = graph_of("user:ann viewer folder:f", *blocking)
    with pytest.raises(error):
        graph.check("user:ann", "viewer", "folder:f")
    assert not graph.check("user:bob", "viewer", "folder:f")


def test_an_error_on_a_branch_that_does_not_matter_is_no_error():
    broken = RelationTuple("user:ann", "viewer", "folder:f", "low", {"x": 0})
    assert graph_of(broken, "user:* viewer folder:f").check("user:ann", "viewer", "folder:f")


def test_a_wildcard_does_not_match_a_userset():
    graph = graph_of("user:* viewer folder:f", "group:* viewer folder:f", "user:ann member group:eng")
    assert graph.check("user:ann", "viewer", "folder:f") and graph.check("group:eng", "viewer", "folder:f")
    assert not graph.check("group:eng#member", "viewer", "folder:f")
    assert graph.list_objects("group:eng#member", "viewer", "folder") == []


def test_a_chain_just_inside_the_depth_limit_is_allowed_and_one_past_it_is_an_error():
    assert len(graph_of(*chain(25)).check("user:ann", "member", "group:1").tuples) == 25
    assert len(graph_of(*chain(25)).list_objects("user:ann", "member", "group")) == 25
    graph = graph_of(*chain(26))
    for ask in (graph.check, graph.list_objects):
        with pytest.raises(TooDeep):
            ask("user:ann", "member", "group:1" if ask == graph.check else "group")
    with pytest.raises(TooDeep):
        graph.list_users("group:1", "member", "user")


def test_a_short_path_counts_although_a_long_one_reaches_the_same_group_first():
    graph = graph_of(*chain(40), "group:24#member member group:1")
    assert graph.check("user:ann", "member", "group:1")
    assert not graph.check("user:bob", "member", "group:1")


def test_computed_relations_add_no_depth():
    hops = "".join(f"    define r{n}: r{n + 1}\n" for n in range(1200))
    graph = Graph(f"model\n schema 1.1\ntype user\n relations\n{hops}    define r1200: [user]")
    graph.write([("user:ann", "r1200", "user:bob")])
    assert len(graph.check("user:ann", "r0", "user:bob").tuples) == 1
    assert graph.check("user:cy", "r0", "user:bob").explain().endswith("… and more branches")


@pytest.mark.parametrize("size", [10, 60])
def test_groups_that_all_contain_each_other_are_answered_within_the_step_budget(size):
    graph = graph_of(*clique(size), f"user:ann member group:{size - 1}")
    assert graph.check("user:ann", "member", "group:0")
    assert not graph.check("user:bob", "member", "group:0")
    assert len(graph.list_objects("user:ann", "member", "group")) == size


def test_past_the_step_budget_a_check_is_an_error_and_the_filter_says_maybe(monkeypatch):
    blocked = [f"user:ann {relation} folder:{n}" for n in range(60) for relation in ("viewer", "blocked")]
    snapshot = graph_of(*clique(10), *blocked).at()
    assert not snapshot.could("user:bob", "member", "group:0")
    assert not snapshot.check_any("user:ann", "viewer", "folder")
    monkeypatch.setattr("counterfoil.relations.evaluation.MAX_STEPS", 50)
    with pytest.raises(TooManySteps):
        snapshot.check("user:bob", "member", "group:0")
    assert snapshot.could("user:bob", "member", "group:0")
    assert snapshot.check_any("user:ann", "viewer", "folder")


def test_ids_are_case_sensitive():
    graph = graph_of("user:Ann owner doc:A", "user:张三 owner doc:水表")
    assert graph.check("user:Ann", "viewer", "doc:A") and graph.check("user:张三", "viewer", "doc:水表")
    assert not graph.check("user:ann", "viewer", "doc:A") and not graph.check("user:Ann", "viewer", "doc:a")
    assert graph.list_objects("user:ann", "viewer", "doc") == []


def test_a_listing_is_sorted_and_says_when_it_is_cut_off():
    graph = graph_of(*(f"user:{user} owner doc:{doc}" for user in "cba" for doc in "312"))
    for limit, truncated in [(None, False), (3, False), (2, True)]:
        objects = graph.list_objects("user:a", "viewer", "doc", limit=limit)
        users = graph.list_users("doc:1", "viewer", "user", limit=limit)
        assert (objects, objects.truncated) == (["doc:1", "doc:2", "doc:3"][:limit], truncated)
        assert (users, users.truncated) == (["user:a", "user:b", "user:c"][:limit], truncated)


def test_a_listing_past_its_step_budget_is_an_error_and_never_partial(monkeypatch):
    graph = graph_of(*(f"user:ann owner doc:{n}" for n in range(60)))
    monkeypatch.setattr("counterfoil.relations.listing.MAX_LISTING_STEPS", 50)
    with pytest.raises(TooManySteps):
        graph.list_objects("user:ann", "viewer", "doc")


def test_a_listed_wildcard_names_its_exceptions():
    listed = graph_of("user:* viewer folder:f", "user:eve blocked folder:f").list_users(
        "folder:f", "viewer", "user"
    )
    assert (listed, listed.excluded) == (["user:*"], ("user:eve",))


@pytest.mark.parametrize(
    "text", ["", "a#member", "a:b", "*", "a*", "a b", "a\n", "a\0", "a\xa0", "\u202ea", "\ud800"]
)
def test_text_that_could_change_what_a_name_means_is_no_id(text):
    assert not valid_id(text)
    assert valid_id("A-7_b@c.d/e|水")


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        (("ann", "viewer", "doc:1"), "is not a subject"),
        (("user:ann\n", "viewer", "doc:1"), "is not a subject"),
        (("user:ann", "viewer", "doc:*"), "is not an object"),
        (("user:ann", "viewer", "doc:1#owner"), "is not an object"),
        (("user:ann", "viewer", "doc:" + "x" * 513), "1 to 512 characters"),
        (("user:ann", "viewer", None), "is not an object"),
        (("user:ann", "veiwer", "doc:1"), "it has: owner, parent, viewer"),
    ],
)
def test_a_malformed_question_is_an_error_that_says_why(question, cause):
    with pytest.raises(InvalidRequest, match=cause):
        graph_of().check(*question)


def test_a_graph_without_a_model_denies_everything():
    graph = Graph()
    assert graph.revision == 0
    assert "no model" in graph.check("user:ann", "viewer", "doc:1").explain()
    assert not graph.check("user:ann", "viewer", "doc:1")
    assert not graph.at().check_any("user:ann", "viewer", "doc") and not graph.at().defines("doc", "viewer")
    with pytest.raises(InvalidTuple, match="no model"):
        graph.write([("user:ann", "viewer", "doc:1")])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (("group:g#member", "owner", "doc:1"), "doesn't take 'group#member'; it takes: user"),
        (RelationTuple("user:a", "owner", "doc:1", "low"), "doesn't take 'user with low'"),
        (RelationTuple("user:a", "viewer", "folder:f", "low", {"y": 1}), "no parameter 'y'"),
        (RelationTuple("user:a", "viewer", "folder:f", "low", {"x": "one"}), "x to be of type int"),
        (RelationTuple("user:a", "viewer", "folder:f", "low", {"x": float("nan")}), "not JSON data"),
        (RelationTuple("user:a", "viewer", "folder:f", "low", {"x": [1] * 20_000}), "32,768 bytes"),
        (RelationTuple("user:a", "viewer", "folder:f", None, {"x": 1}), "needs the condition's name"),
        (RelationTuple("user:ann", "viewer", "folder:f", "low"), "given twice"),
        ("user:a", "pass a list of them"),
    ],
)
def test_a_write_with_one_bad_tuple_changes_nothing(bad, cause):
    graph = graph_of("user:bob owner doc:1")
    with pytest.raises(InvalidTuple, match=cause):
        graph.write([("user:ann", "viewer", "folder:f"), bad], delete=[("user:bob", "owner", "doc:1")])
    assert graph.revision == 2
    assert graph.check("user:bob", "owner", "doc:1") and not graph.check("user:ann", "viewer", "folder:f")


def test_writes_and_deletes_are_idempotent_and_each_is_one_revision():
    graph, owns = Graph(MODEL), ("user:ann", "owner", "doc:1")
    verbs = [graph.write, graph.write, graph.delete, graph.delete, graph.write]
    assert [verb([owns]) for verb in verbs] == [2, 3, 4, 5, 6]
    assert graph.write([]) == 7
    assert [n for n in range(8) if graph.check(*owns, revision=n)] == [2, 3, 6, 7]
    assert graph.list_objects("user:ann", "owner", "doc") == ["doc:1"]
    with pytest.raises(InvalidRequest, match="from 0 to 7"):
        graph.at(8)


def test_a_misspelt_delete_is_refused():
    with pytest.raises(InvalidTuple, match="no relation 'ownr'"):
        graph_of("user:ann owner doc:1").delete([("user:ann", "ownr", "doc:1")])


def test_a_tuple_that_a_new_model_does_not_allow_is_ignored_and_can_be_deleted():
    graph = graph_of("user:ann owner doc:1")
    graph.set_model(MODEL.replace("owner: [user]", "owner: [group]"))
    assert not graph.check("user:ann", "viewer", "doc:1")
    assert graph.check("user:ann", "viewer", "doc:1", revision=2)
    graph.delete([("user:ann", "owner", "doc:1")])
    graph.set_model(MODEL)
    assert not graph.check("user:ann", "viewer", "doc:1")


def test_extra_tuples_count_for_one_question_only():
    graph, owns = graph_of(), [("user:ann", "owner", "doc:1")]
    assert graph.check("user:ann", "viewer", "doc:1", extra_tuples=owns)
    assert not graph.check("user:ann", "viewer", "doc:1")


def test_a_revision_can_be_found_by_time():
    graph, hour = Graph(MODEL), timedelta(hours=1)
    for time in (NOON, NOON + 2 * hour, NOON + hour):
        graph.write([], now=time)
    assert [graph.revision_at(NOON + n * hour) for n in (-1, 0, 1, 2)] == [1, 2, 2, 4]


def test_a_plan_changes_nothing_until_it_is_applied():
    graph = Graph()
    change = graph.plan(model=MODEL, write=[("user:ann", "owner", "doc:1")])
    assert graph.revision == 0 and not graph.check("user:ann", "owner", "doc:1")
    assert graph.apply(change) == 1 and graph.check("user:ann", "owner", "doc:1")


def test_the_stored_form_of_a_change_stays_the_same():
    graph = graph_of("user:a owner doc:1")
    changes = {
        '{"model":{"text":"model\\n schema 1.1"}}': graph.plan(model="model\n schema 1.1"),
        '{"delete":[["user:a","owner","doc:1"]],"write":[["user:a","viewer","folder:f","low",{"x":1}]]}': (
            graph.plan(
                write=[("user:a", "viewer", "folder:f", "low", {"x": 1})],
                delete=[("user:a", "owner", "doc:1")],
            )
        ),
        '{"at":"2030-01-01T12:00:00Z","lend":[{"lender":"user:a","borrower":"user:b","relation":"owner",'
        '"object":"doc:1","expires":"2030-01-02T12:00:00Z","depth":1}]}': graph.plan_lend(
            "user:a", "user:b", "owner", "doc:1", expires=NOON + timedelta(days=1), depth=1, now=NOON
        ),
    }
    for stored, change in changes.items():
        assert change.model_dump_json() == stored
        assert Change.model_validate_json(stored) == change


def test_a_neighbourhood_holds_the_tuples_and_loans_near_a_name():
    path = ["user:ann member group:eng", "group:eng#member viewer folder:f", "folder:f parent doc:1"]
    graph = graph_of(*path, "user:bob owner doc:2")
    graph.lend("user:ann", "user:cy", "member", "group:eng", expires=NOON + timedelta(days=1), now=NOON)
    near = graph.neighbourhood("user:ann")
    assert set(near.edges()) == {
        ("user:ann", "group:eng"),
        ("user:cy", "group:eng"),
        ("group:eng", "folder:f"),
    }
    assert [loan.lender for *_, loan in near.edges(data="loan") if loan] == ["user:ann"]
    assert [key for *_, key in graph.neighbourhood("doc:1", radius=9, revision=2).edges] == path[::-1]
    cut = graph.neighbourhood("user:ann", limit=2)
    assert cut.number_of_edges() == 2 and cut.graph["truncated"] and not near.graph["truncated"]
