"""The engine against a naive evaluator, on random models, tuples and loans."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from counterfoil.relations import ConditionError, Graph, InvalidModel, LoanRefused, RelationTuple
from counterfoil.relations.changes import Change
from counterfoil.relations.excerpt import Excerpt, Recorder
from counterfoil.relations.packed import PackedGraph, Packer
from tests.relations import naive
from tests.relations.naive import NAMES, NODES, TYPES, USERS, Naive

pytestmark = pytest.mark.long

START = datetime(2030, 1, 1, tzinfo=UTC)
NOW = START + timedelta(hours=2)
SUBJECTS = [*USERS, "user:*", "team:1#r", "doc:2#t"]
randoms = st.randoms(use_true_random=True)


def written(tuples):
    return [RelationTuple(*triple, None if own is None else "low", own) for triple, own in tuples.items()]


class World:
    """A graph with a random history, and what the naive evaluator needs to know of each revision."""

    def __init__(self, rng, steps=5):
        self.rng, self.graph, self.log, self.states = rng, Graph(), [], {}
        self.tuples, self.loans = {}, {}
        self.set_model()
        self.write(22)
        for _ in range(steps):
            self.step()

    def step(self):
        self.rng.choice(
            [self.write, self.write, self.lend, self.lend, self.lend, self.withdraw, self.set_model]
        )()

    def apply(self, change):
        note(change.model_dump_json())
        self.log.append(change.model_dump_json())
        revision = self.graph.apply(change)
        self.states[revision] = self.model, dict(self.tuples), list(self.loans.values())

    def set_model(self):
        for _ in range(1000):
            self.model = naive.random_model(self.rng)
            with suppress(InvalidModel):
                return self.apply(self.graph.plan(model=naive.text_of(self.model)))
        raise AssertionError("no random model was accepted")

    def write(self, count=5):
        gone = self.rng.sample(sorted(self.tuples), min(3, len(self.tuples)))
        new = naive.random_tuples(self.rng, self.model, count)
        self.tuples = {triple: own for triple, own in self.tuples.items() if triple not in gone} | new
        self.apply(self.graph.plan(write=written(new), delete=gone))

    def lend(self):
        """A chain of loans of one tuple, mostly starting with someone who has it."""
        held = [
            key for key in self.tuples if key[0] in USERS and "user" in naive.kinds_of(self.model, *key[1:])
        ]
        if not held:
            return
        lender, *node = self.rng.choice(held)
        for _ in range(4):
            borrower = self.rng.choice([user for user in USERS if user != lender])
            expires = START + timedelta(hours=self.rng.choice([1, 2, 3, 3, 3, 3]))
            with suppress(LoanRefused):
                change = self.graph.plan_lend(
                    lender, borrower, *node, expires=expires, depth=self.rng.randrange(3), now=START
                )
                self.loans[lender, borrower, *node] = change.lend[0]
                self.apply(change)
            lender = borrower

    def withdraw(self):
        if self.loans:
            key = self.rng.choice(sorted(self.loans))
            change = self.graph.plan_withdraw(*key)
            assert key in change.withdraw
            self.loans = {key: loan for key, loan in self.loans.items() if key not in change.withdraw}
            self.apply(change)

    def naive(self, revision, params):
        return Naive(*self.states[revision], params, NOW)

    def some_revision(self):
        return self.rng.choice([self.graph.revision, self.rng.randint(2, self.graph.revision)])


def answers(snapshot, subjects=USERS):
    """Everything that an operator or the orchestrator can learn about these subjects."""
    found = []
    for subject in subjects:
        for node in NODES:
            found.append(snapshot.check(subject, *node, params={"x": 1}, now=NOW).explain())
            found.append(snapshot.could(subject, *node, now=NOW))
        found += [snapshot.check_any(subject, name, type, now=NOW) for type in TYPES for name in NAMES]
    return [*found, snapshot.timeless]


@settings(max_examples=60)
@given(randoms, st.sampled_from([{}, {"x": 1}, {"x": 9}]))
def test_checks_agree_with_a_naive_evaluator_at_any_revision(rng, params):
    world = World(rng)
    revision = world.some_revision()
    expected = world.naive(revision, params)
    for subject in SUBJECTS:
        for node in NODES:
            try:
                decision = world.graph.check(subject, *node, params=params, revision=revision, now=NOW)
            except ConditionError:
                assert not params and not expected.allows(subject, node)
                continue
            assert decision.allowed == expected.allows(subject, node), decision.explain()
            if decision:
                borrowed = [(subject, loan.relation, loan.object) for loan in decision.proof.loans]
                assert all(item[:3] in expected.tuples or item[:3] in borrowed for item in decision.tuples)
                assert decision.tuples or subject.startswith(f"{node[1]}#")
            else:
                assert decision.proof.failures


@pytest.fixture(scope="module", autouse=True)
def few_links_are_many():
    """Or these small graphs would never have a checker choose the order of its links."""
    with patch("counterfoil.relations.evaluation.MANY_LINKS", 2):
        yield


def outcome(check, *question, **options):
    try:
        decision = check(*question, **options)
    except ConditionError:
        return "error"
    assert decision.allowed or decision.proof.failures
    return decision.allowed


@settings(max_examples=25)
@given(randoms, st.sampled_from([{}, {"x": 1}, {"x": 9}]))
def test_checks_that_share_their_work_agree_with_checks_made_alone(rng, params):
    world = World(rng)
    snapshot = world.graph.at()
    lookups = [[], [], *(written(naive.random_tuples(rng, world.model, 2)) for _ in range(3))]
    for subject in SUBJECTS:
        checker = snapshot.checker(subject, params=params, now=NOW)
        for node in rng.choices(NODES, k=30):
            extra = rng.choice(lookups)
            alone = outcome(snapshot.check, subject, *node, params=params, extra_tuples=extra, now=NOW)
            assert outcome(checker.check, *node, extra_tuples=extra) == alone
        checker = snapshot.checker(subject, now=NOW)
        for node in NODES:
            assert checker.could(*node) == snapshot.could(subject, *node, now=NOW)
            assert checker.check_any(node[0], "doc") == snapshot.check_any(subject, node[0], "doc", now=NOW)


@settings(max_examples=25)
@given(randoms)
def test_checks_that_share_their_work_go_the_same_way_over_an_excerpt(rng):
    world = World(rng)
    recorder, subject, nodes = Recorder(world.graph), rng.choice(USERS), rng.sample(NODES, 8)
    checker = recorder.at().checker(subject, params={"x": 1}, now=NOW)
    decisions = [checker.check(*node) for node in nodes]
    excerpt = Excerpt.model_validate_json(recorder.excerpt().model_dump_json())
    checker = excerpt.at(world.graph.revision).checker(subject, params={"x": 1}, now=NOW)
    assert [checker.check(*node).explain() for node in nodes] == [made.explain() for made in decisions]


@settings(max_examples=40)
@given(randoms, st.sampled_from([{"x": 1}, {"x": 9}]))
def test_listings_agree_with_a_naive_evaluator(rng, params):
    world = World(rng)
    revision = world.some_revision()
    expected, options = world.naive(revision, params), {"params": params, "revision": revision, "now": NOW}
    for name in NAMES:
        for subject in SUBJECTS:
            for type, objects in TYPES.items():
                allowed = [object for object in objects if expected.allows(subject, (name, object))]
                assert world.graph.list_objects(subject, name, type, **options) == allowed
    for name, object in NODES:
        listed = world.graph.list_users(object, name, "user", **options)
        assert all(expected.allows(user, (name, object)) for user in listed)
        for user in [*USERS, "user:*"]:
            covered = user in listed or ("user:*" in listed and user not in listed.excluded)
            assert covered == expected.allows(user, (name, object))
        usersets = [f"{team}#r" for team in TYPES["team"] if expected.allows(f"{team}#r", (name, object))]
        assert world.graph.list_users(object, name, "team#r", **options) == usersets


@settings(max_examples=40)
@given(randoms)
def test_the_filter_never_hides_what_some_parameter_would_allow(rng):
    world = World(rng)
    revision = world.some_revision()
    snapshot = world.graph.at(revision)
    low, high = world.naive(revision, {"x": 1}), world.naive(revision, {"x": 9})
    waits = {} in low.tuples.values()
    for subject in SUBJECTS:
        could = {node: snapshot.could(subject, *node, now=NOW) for node in NODES}
        for node in NODES:
            possible = low.allows(subject, node) or high.allows(subject, node)
            assert could[node] >= possible if waits else could[node] == possible
        for name in NAMES:
            for type, objects in TYPES.items():
                assert snapshot.check_any(subject, name, type, now=NOW) == any(
                    could[name, o] for o in objects
                )


@settings(max_examples=15)
@given(randoms)
def test_later_changes_never_alter_an_earlier_answer(rng):
    world = World(rng, steps=3)
    snapshot = world.graph.at()
    before = answers(snapshot)
    for _ in range(6):
        world.step()
    reopened = Graph()
    for stored in world.log:
        reopened.apply(Change.model_validate_json(stored))
    assert answers(snapshot) == before
    assert answers(reopened.at(snapshot.revision)) == before


@settings(max_examples=25)
@given(randoms)
def test_an_excerpt_answers_and_explains_as_the_graph_did(rng):
    world = World(rng)
    recorder, revision, subject = Recorder(world.graph), world.some_revision(), rng.choice(USERS)
    node = rng.choice(NODES)
    # Nothing is explained while recording, so this also shows that an explanation needs no further reads.
    recorder.at(revision).check(subject, *node, params={"x": 1}, now=NOW)
    alone = Excerpt.model_validate_json(recorder.excerpt().model_dump_json()).at(revision)
    expected = world.graph.check(subject, *node, params={"x": 1}, now=NOW, revision=revision).explain()
    assert alone.check(subject, *node, params={"x": 1}, now=NOW).explain() == expected

    recorded = answers(recorder.at(revision), [subject])
    excerpt = Excerpt.model_validate_json(recorder.excerpt().model_dump_json())
    assert (
        answers(excerpt.at(revision), [subject]) == recorded == answers(world.graph.at(revision), [subject])
    )


@settings(max_examples=15)
@given(randoms)
def test_an_altered_snapshot_answers_as_if_the_change_were_made(rng):
    world = World(rng, steps=3)
    before = world.graph.at()
    world.set_model()
    world.write()
    change = Change.model_validate_json(world.log[-1])
    altered = before.altered(model=naive.text_of(world.model), add=change.write, remove=change.delete)
    after = f"revision {world.graph.revision}"
    renumbered = [
        a.replace(f"revision {before.revision}", after) if isinstance(a, str) else a for a in answers(altered)
    ]
    assert renumbered == answers(world.graph.at())


def packed(graph, changes):
    packer = Packer(graph)
    for stored in changes:
        packer.begin_revision()
        packer.add(Change.model_validate_json(stored))
    return packer.graph()


def listings(snapshot):
    options = {"params": {"x": 1}, "now": NOW}
    objects = [snapshot.list_objects(user, name, "doc", **options) for user in USERS for name in NAMES]
    users = [snapshot.list_users(object, name, "user", **options) for name, object in NODES]
    return objects, [(found, found.excluded) for found in users]


@settings(max_examples=12)
@given(randoms)
def test_a_packed_graph_answers_and_plans_as_a_graph_does(rng):
    world = World(rng, steps=8)
    middle = rng.randint(1, world.graph.revision)
    newest = packed(packed(PackedGraph(), world.log[:middle]), world.log[middle:])
    past = packed(packed(PackedGraph(keeps_past=True), world.log[:middle]), world.log[middle:])
    for snapshot in newest.at(), past.at(middle):
        expected = world.graph.at(snapshot.revision)
        assert answers(snapshot) == answers(expected)
        assert listings(snapshot) == listings(expected)
    for key in world.loans:
        assert newest.plan_withdraw(*key) == world.graph.plan_withdraw(*key)
    assert past.revision_at(START - timedelta(1)) == world.graph.revision_at(START - timedelta(1))
