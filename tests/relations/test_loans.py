import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from counterfoil.relations import Graph, InvalidRequest, InvalidTuple, LoanRefused

MODEL = """
model
  schema 1.1
type user
  relations
    define deputy: [user]
type doc
  relations
    define owner: [user]
    define blocked: [user]
    define cleared: [user]
    define viewer: [user] or owner
    define can_view: viewer but not blocked
    define can_export: viewer and cleared
    define can_sign: deputy from owner
"""
NOW = datetime(2030, 1, 1, tzinfo=UTC)
END = NOW + timedelta(hours=1)


@pytest.fixture
def graph():
    graph = Graph(MODEL)
    graph.write([("user:ann", "owner", "doc:1"), ("user:amy", "owner", "doc:1")])
    return graph


def lend(graph, lender, borrower, relation="viewer", **options):
    graph.lend(
        f"user:{lender}", f"user:{borrower}", relation, "doc:1", **{"expires": END, "now": NOW} | options
    )


def withdraw(graph, lender, borrower):
    graph.withdraw(f"user:{lender}", f"user:{borrower}", "viewer", "doc:1", now=NOW)


def borrowers(graph, relation="can_view", now=NOW, revision=None):
    """Who passes besides the owners, having made sure that every way of asking agrees."""
    snapshot, passing = graph.at(revision), []
    listed = snapshot.list_users("doc:1", relation, "user", now=now)
    for name in ("bob", "cy", "di"):
        user = f"user:{name}"
        allowed = snapshot.check(user, relation, "doc:1", now=now).allowed
        assert allowed == (user in listed) == snapshot.check_any(user, relation, "doc", now=now)
        assert snapshot.list_objects(user, relation, "doc", now=now) == ["doc:1"] * allowed
        passing += [name] * allowed
    return passing


def why(graph, name, now=NOW):
    return graph.check(f"user:{name}", "can_view", "doc:1", now=now).explain()


def test_a_loan_lasts_until_it_expires_and_needs_the_time(graph):
    assert graph.at().timeless
    lend(graph, "ann", "bob")
    assert not graph.at().timeless
    assert borrowers(graph, now=END - timedelta(microseconds=1)) == ["bob"]
    assert borrowers(graph, now=END) == [] and "it has expired" in why(graph, "bob", END)
    assert borrowers(graph, now=None) == [] and "no `now`" in why(graph, "bob", None)
    assert borrowers(graph, "owner") == []


def test_the_proof_shows_the_chain(graph):
    lend(graph, "ann", "bob", depth=1)
    lend(graph, "bob", "cy")
    assert why(graph, "cy").splitlines() == [
        "allowed: user:cy can_view doc:1 at revision 4",
        "  user:cy viewer doc:1 (borrowed)",
        "  borrowed through:",
        "    user:ann owner doc:1",
        "    user:ann lent viewer on doc:1 to user:bob until 2030-01-01T01:00:00+00:00, depth 1",
        "    user:bob lent viewer on doc:1 to user:cy until 2030-01-01T01:00:00+00:00, depth 0",
    ]


def test_one_hop_too_many_is_refused_whatever_depth_a_borrower_wrote(graph):
    lend(graph, "ann", "bob", depth=1)
    lend(graph, "bob", "cy", depth=9)
    with pytest.raises(LoanRefused, match="may not pass it on"):
        lend(graph, "cy", "di")
    assert borrowers(graph) == ["bob", "cy"]


def test_lending_again_with_less_depth_cuts_the_chain(graph):
    lend(graph, "ann", "bob", depth=1)
    lend(graph, "bob", "cy")
    lend(graph, "ann", "bob", depth=0)
    assert borrowers(graph) == ["bob"] and "can't be passed on that far" in why(graph, "cy")


def test_a_loan_does_not_outlive_the_one_it_came_from(graph):
    lend(graph, "ann", "bob", depth=1)
    lend(graph, "bob", "cy", expires=END + timedelta(days=9))
    assert borrowers(graph, now=END) == []


def test_a_loan_gives_nothing_once_the_lender_loses_the_relation(graph):
    lend(graph, "ann", "bob", depth=5)
    lend(graph, "bob", "cy", depth=5)
    lend(graph, "cy", "bob", depth=5)  # a ring of borrowers can't keep itself going
    graph.delete([("user:ann", "owner", "doc:1")])
    assert borrowers(graph) == [] and "user:ann doesn't have viewer on doc:1" in why(graph, "cy")
    assert borrowers(graph, revision=graph.revision - 1) == ["bob", "cy"]


@pytest.mark.parametrize(("blocked", "left"), [("ann", []), ("bob", []), ("cy", ["bob"])])
def test_a_loan_never_escapes_a_but_not_on_anyone_in_its_chain(graph, blocked, left):
    lend(graph, "ann", "bob", depth=1)
    lend(graph, "bob", "cy")
    graph.write([(f"user:{blocked}", "blocked", "doc:1")])
    assert borrowers(graph) == left
    blocking = graph.check("user:cy", "can_view", "doc:1", now=NOW).tuples
    assert [str(item) for item in blocking] == [f"user:{blocked} blocked doc:1"]


def test_a_loan_never_gives_what_its_lender_lacks(graph):
    graph.write([("user:bob", "cleared", "doc:1")])
    lend(graph, "ann", "bob")
    assert borrowers(graph, "can_export") == []
    graph.write([("user:ann", "cleared", "doc:1")])
    assert borrowers(graph, "can_export") == ["bob"]


def test_two_loans_do_not_add_up(graph):
    graph.write([("user:ann", "cleared", "doc:1")])
    lend(graph, "ann", "bob")
    lend(graph, "ann", "bob", "cleared")
    assert borrowers(graph, "can_export") == []


def test_a_lent_tuple_counts_after_a_from(graph):
    graph.write([("user:ann", "deputy", "user:ann"), ("user:bob", "deputy", "user:bob")])
    lend(graph, "ann", "bob", "owner")
    assert borrowers(graph, "can_sign") == ["bob"]


def test_withdrawal_cascades_and_lending_again_does_not_revive_the_rest(graph):
    lend(graph, "ann", "bob", depth=2)
    lend(graph, "bob", "cy", depth=1)
    lend(graph, "cy", "di")
    withdraw(graph, "ann", "bob")
    withdraw(graph, "ann", "bob")
    assert borrowers(graph) == [] and graph.at().timeless
    lend(graph, "ann", "bob", depth=2)
    assert borrowers(graph) == ["bob"]


@pytest.mark.parametrize(("depth", "left"), [(2, ["bob", "cy", "di"]), (1, ["bob", "cy"]), (0, ["bob"])])
def test_withdrawal_spares_only_what_another_loan_still_carries(graph, depth, left):
    lend(graph, "ann", "bob", depth=2)
    lend(graph, "amy", "bob", depth=depth)
    lend(graph, "bob", "cy", depth=1)
    lend(graph, "cy", "di")
    withdraw(graph, "ann", "bob")
    assert borrowers(graph) == left
    lend(graph, "ann", "bob", depth=2)
    assert borrowers(graph) == left


def test_a_snapshot_reads_the_same_while_another_thread_writes_and_lends(graph):
    lend(graph, "ann", "bob")
    revision, interval = graph.revision, sys.getswitchinterval()

    def change():
        for n in range(300):
            graph.write([(f"user:{n}", "owner", "doc:1"), ("user:bob", "viewer", f"doc:x{n}")])
            lend(graph, n, "bob")

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor() as pool:
            writer = pool.submit(change)
            while not writer.done():
                assert borrowers(graph, revision=revision) == ["bob"]
            writer.result()
    finally:
        sys.setswitchinterval(interval)


def test_a_misspelt_withdrawal_is_refused(graph):
    lend(graph, "ann", "bob")
    with pytest.raises(InvalidRequest, match="never lent"):
        withdraw(graph, "bob", "ann")


def test_the_lenders_relation_may_come_from_the_hosts_own_tables(graph):
    owns = [("user:di", "owner", "doc:1")]
    lend(graph, "di", "bob", extra_tuples=owns)
    assert graph.check("user:bob", "can_view", "doc:1", extra_tuples=owns, now=NOW)
    assert not graph.check("user:bob", "can_view", "doc:1", now=NOW)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "cause"),
    [
        (("bob", "cy"), {}, LoanRefused, "doesn't have viewer"),
        (("ann", "ann"), {}, LoanRefused, "both the lender and the borrower"),
        (("ann", "*"), {}, InvalidRequest, "two single subjects"),
        (("ann", "bob#deputy"), {}, InvalidRequest, "two single subjects"),
        (("ann", "bob", "can_view"), {}, InvalidTuple, "takes no tuples"),
        (("ann", "bob"), {"expires": NOW}, LoanRefused, "not after"),
        (("ann", "bob"), {"expires": END.replace(tzinfo=None)}, InvalidRequest, "time zone"),
        (("ann", "bob"), {"depth": -1}, LoanRefused, "from 0 to 25"),
    ],
)
def test_a_bad_loan_is_refused_and_changes_nothing(graph, arguments, options, error, cause):
    with pytest.raises(error, match=cause):
        lend(graph, *arguments, **options)
    assert graph.revision == 2
