"""Random constraints, chains and calls, judged by an oracle that shares no code with the package."""

from datetime import UTC, date, datetime, timedelta, timezone
from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.credentials import Grant, Issuer, Keys, OneOf, Range, Scope, Under, meet
from counterfoil.credentials.constraints import admits, admits_fitted, fit

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
# Few enough values that every one is tried against every constraint.
VALUES = {
    "integer": [-1, 0, 1, 2, 3, 2**53, 2**53 + 1],
    "number": [-0.5, 0, 0.1, 1, 1.0, 2.5, 1e23],
    "decimal": ["-1", "0.1", "0.10", "0.10000000000000000001", "1", "1.0", "1E+1", "12.50"],
    "date": [str(date(2030, 1, day)) for day in (1, 2, 10, 31)],
    "datetime": [
        (NOON + timedelta(hours=later)).astimezone(timezone(timedelta(hours=zone))).isoformat()
        for later in (0, 1, 5)
        for zone in (-3, 8)
    ],
    "string": ["/", "/a", "/a/b", "/a/b/c", "/ab", "/b", "a", "7", "007", "/a/../b"],
    "boolean": [True, False],
}
MEANING = {"date": date.fromisoformat, "datetime": datetime.fromisoformat, "string": str, "boolean": bool}
KINDS = {
    "get": {"id": "integer"},
    "pay": {"id": "integer", "sum": "decimal"},
    "read": {"path": "string"},
    "plan": {"id": "integer", "day": "date"},
}
ISSUER = Issuer(Keys.generate())


def meaning(kind):
    return MEANING.get(kind, lambda value: Fraction(str(value)))


def oracle(constraint, value, kind):
    read = meaning(kind)
    if isinstance(value, list):
        return bool(value) and all(oracle(constraint, item, kind) for item in value)
    if isinstance(constraint, OneOf):
        if value is None:
            return None in constraint.one_of
        return read(value) in [read(listed) for listed in constraint.one_of if listed is not None]
    if value is None:
        return False
    if isinstance(constraint, Under):
        root, parts = constraint.under.rstrip("/").split("/"), value.split("/")
        return parts[: len(root)] == root and ".." not in parts
    low, high = constraint.min, constraint.max
    return (low is None or read(low) <= read(value)) and (high is None or read(value) <= read(high))


def constraints(kind):
    value = st.sampled_from(VALUES[kind])
    listed = st.lists(st.sampled_from([*VALUES[kind], None]), min_size=1, max_size=5).map(OneOf)
    if kind == "boolean":
        return listed
    if kind == "string":
        return listed | st.sampled_from(VALUES[kind][:7]).map(Under)
    both = st.tuples(value, value).map(lambda ends: Range(*sorted(ends, key=meaning(kind))))
    return listed | both | value.map(Range) | value.map(lambda high: Range(max=high))


def everything(kind):
    return [*VALUES[kind], None, [], VALUES[kind][:2], VALUES[kind][1:3]]


TRIPLES = st.one_of([st.tuples(st.just(kind), *[constraints(kind)] * 3) for kind in VALUES])
KEYS = {"id": "integer", "pay.id": "integer", "pay.sum": "decimal", "read.path": "string", "plan.day": "date"}
ARGUMENT = st.one_of([st.tuples(st.just(key), constraints(kind)) for key, kind in KEYS.items()])
LIMIT = st.none() | st.integers(1, 9)
SCOPES = st.builds(
    Scope,
    tools=st.none() | st.sets(st.sampled_from(list(KINDS)), min_size=2),
    arguments=st.lists(ARGUMENT, max_size=3).map(dict),
    ttl=st.none() | st.floats(5, 100),
    depth=LIMIT,
    max_calls=LIMIT,
    max_tokens=LIMIT,
    totals=st.dictionaries(st.just("sum"), st.sampled_from(VALUES["decimal"][1:])),
)
CALLS = [
    *[("get", {"id": id}) for id in everything("integer")],
    *[("read", {"path": path}) for path in everything("string")],
    *[("pay", {"id": id, "sum": sum}) for id in VALUES["integer"][:5] for sum in VALUES["decimal"]],
    *[("plan", {"id": id, "day": day}) for id in VALUES["integer"][:5] for day in VALUES["date"]],
]


def allowed(grant):
    return {
        place
        for place, (tool, arguments) in enumerate(CALLS)
        if tool in grant.tools and grant.violation(tool, arguments, KINDS[tool]) is None
    }


def wished(scope, tool, arguments):
    if scope.tools is not None and tool not in scope.tools:
        return False
    if scope.tools is None and "id" in scope.arguments and "id" not in arguments:
        return False
    return all(
        oracle(scope.arguments[key], value, KINDS[tool][name])
        for name, value in arguments.items()
        for key in (name, f"{tool}.{name}")
        if key in scope.arguments
    )


@settings(max_examples=400)
@given(TRIPLES)
def test_the_meet_is_the_true_intersection(drawn):
    kind, a, b, _ = drawn
    both = meet(fit(a, kind), fit(b, kind))
    for value in everything(kind):
        assert admits(a, value, kind) == admits_fitted(fit(a, kind), value) == oracle(a, value, kind)
        expected = oracle(a, value, kind) and oracle(b, value, kind)
        assert (both is not None and admits(both, value, kind)) == expected


@settings(max_examples=200)
@given(TRIPLES)
def test_the_order_of_narrowing_does_not_matter(drawn):
    kind, *three = drawn
    a, b, c = (fit(constraint, kind) for constraint in three)
    ab, bc = meet(a, b), meet(b, c)
    assert meet(a, a) == a == fit(a, kind)
    assert repr(ab) == repr(meet(b, a))
    assert (ab and meet(ab, c)) == (bc and meet(a, bc))
    assert ab is None or meet(ab, a) == ab == meet(ab, b)


@settings(max_examples=120)
@given(st.lists(SCOPES, min_size=2, max_size=4))
def test_no_child_admits_a_call_that_an_ancestor_refuses(scopes):
    chain = [Grant.root("g0", "agent0", KINDS, depth=4)]
    calls = [allowed(chain[0])]
    token = ISSUER.mint(None, chain[0], task="run", permissions=[], now=0.5)
    for hop, scope in enumerate(scopes, 1):
        if chain[-1].depth == 0:
            break
        child = chain[-1].child(f"g{hop}", f"agent{hop}", KINDS).narrow(scope, KINDS, hop, strict=False)
        admitted = allowed(child)
        assert admitted == {place for place in calls[-1] if wished(scope, *CALLS[place])}
        for ancestor, its_calls in zip(chain, calls, strict=True):
            assert admitted <= its_calls
            assert child.within(ancestor) and not ancestor.within(child)
            for name in ("expires_at", "depth", "max_calls", "max_tokens"):
                assert getattr(ancestor, name) is None or getattr(child, name) <= getattr(ancestor, name)
            assert all(child.totals[name] <= total for name, total in ancestor.totals.items())
        assert Grant.model_validate_json(child.model_dump_json()) == child
        parent, token = token, ISSUER.exchange(token, child, permissions=[], now=hop)
        assert token.claims.tools == child.tools
        assert token.claims.exp <= min(parent.claims.exp, child.expires_at or parent.claims.exp)
        chain.append(child)
        calls.append(admitted)


@settings(max_examples=150)
@given(st.lists(ARGUMENT, max_size=2), st.lists(ARGUMENT, max_size=4))
def test_within_is_never_true_of_a_grant_that_admits_more(first, second):
    root = Grant.root("g", "agent", KINDS, depth=1)
    a, b = (root.narrow(Scope(arguments=dict(drawn)), KINDS, 0, strict=False) for drawn in (first, second))
    assert not b.within(a) or allowed(b) <= allowed(a)
    assert not a.within(b) or allowed(a) <= allowed(b)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3
)


@given(TRIPLES, st.sampled_from([*VALUES, "other"]), JSON)
def test_admits_answers_for_any_value_and_kind(drawn, kind, value):
    assert admits(drawn[1], value, kind) in (True, False)
