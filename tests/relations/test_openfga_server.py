"""OpenFGA's own check, list-objects and list-users assertions."""

import pytest
import yaml

from counterfoil.relations import ConditionError, Graph, InvalidRequest, InvalidTuple, RelationTuple, TooDeep

ERRORS = {
    2000: (InvalidRequest, ConditionError),
    2002: TooDeep,
    2021: InvalidRequest,
    2022: InvalidRequest,
    2027: InvalidTuple,
}
WORDING = {2021: "has no type", 2022: "has no relation"}


def tuples(items):
    return [
        RelationTuple(
            item["user"],
            item["relation"],
            item["object"],
            item.get("condition", {}).get("name"),
            item.get("condition", {}).get("context"),
        )
        for item in items or ()
    ]


@pytest.fixture(scope="module")
def stages(shared_data):
    """Each stage with its graph and revision, so that all but the last are asked about the past."""
    found = []
    for path in sorted((shared_data / "openfga" / "server").glob("*.yaml")):
        for test in yaml.load(path.read_text(), yaml.CSafeLoader)["tests"]:
            graph = Graph()
            for stage in test["stages"]:
                graph.set_model(stage["model"])
                found.append((test["name"], stage, graph, graph.write(tuples(stage.get("tuples")))))
    return found


def check(graph, assertion, **options):
    asked = assertion["tuple"]
    decision = graph.check(asked["user"], asked["relation"], asked["object"], **options)
    assert decision.explain().startswith("allowed" if decision else "denied")
    assert decision.allowed or decision.proof.failures
    return decision.allowed, assertion.get("expectation")


def list_objects(graph, assertion, **options):
    asked = assertion["request"]
    listed = graph.list_objects(asked["user"], asked["relation"], asked["type"], **options)
    return listed, sorted(assertion.get("expectation") or ())


def list_users(graph, assertion, **options):
    asked = assertion["request"]
    listed = graph.list_users(asked["object"], asked["relation"], *asked["filters"], **options)
    return listed, sorted(assertion.get("expectation") or ())


@pytest.mark.parametrize(
    ("key", "ask", "count"),
    [
        ("checkAssertions", check, 380),
        ("listObjectsAssertions", list_objects, 265),
        ("listUsersAssertions", list_users, 293),
    ],
)
def test_every_upstream_assertion_holds(stages, key, ask, count):
    held, wrong = 0, []
    for name, stage, graph, revision in stages:
        for assertion in stage.get(key) or ():
            extra, code = tuples(assertion.get("contextualTuples")), assertion.get("errorCode")
            try:
                got, expected = ask(
                    graph, assertion, params=assertion.get("context"), extra_tuples=extra, revision=revision
                )
                right = code is None and got == expected
            except Exception as error:
                got = error
                right = isinstance(error, ERRORS.get(code, ())) and WORDING.get(code, "") in str(error)
            held += right
            if not right:
                wrong.append(f"{name}: {assertion} gave {got!r}")
    assert not wrong, "\n".join(wrong)
    assert held == count
