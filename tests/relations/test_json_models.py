"""A model in OpenFGA's JSON form is the same model as its text."""

import json

import pytest

from counterfoil.relations import Graph, InvalidModel
from counterfoil.relations.files import load_files
from counterfoil.relations.json_model import as_lines
from counterfoil.relations.language import parse

TEXT = """\
model
  schema 1.1

type user

type doc
  relations
    define owner: [user, user:* with small]
    define viewer: [doc#owner] or owner

condition small(x: int, tags: list<string>) {
  x < 10
}
"""
OWNER = {"computedUserset": {"object": "", "relation": "owner"}}
THIS = {"this": {}}


def served(viewer=None, expression="x < 10"):
    """With the blank fields that the server's API adds."""
    takes = {
        "owner": [{"type": "user", "condition": ""}, {"type": "user", "wildcard": {}, "condition": "small"}],
        "viewer": [{"type": "doc", "relation": "owner", "condition": ""}],
    }
    origin = {"module": "", "source_info": None}
    relations = {name: {"directly_related_user_types": types, **origin} for name, types in takes.items()}
    parameters = {
        "x": {"type_name": "TYPE_NAME_INT", "generic_types": []},
        "tags": {"type_name": "TYPE_NAME_LIST", "generic_types": [{"type_name": "TYPE_NAME_STRING"}]},
    }
    return {
        "id": "01GXSA8YR785C4FYS3C0RTG7B1",
        "schema_version": "1.1",
        "type_definitions": [
            {"type": "user", "relations": {}, "metadata": None},
            {
                "type": "doc",
                "relations": {"owner": THIS, "viewer": viewer or {"union": {"child": [THIS, OWNER]}}},
                "metadata": {"relations": relations, **origin},
            },
        ],
        "conditions": {
            "small": {"name": "small", "expression": expression, "parameters": parameters, "metadata": None}
        },
    }


JSON = json.dumps(served(), indent=2)


def meaning(*texts):
    """Each type's rules and each condition, whatever their order and their files."""
    types, conditions = {}, {}
    for document in map(parse, texts):
        for block in document.types:
            types.setdefault(block.name, {}).update({name: rule for name, _, rule in block.definitions})
        conditions |= {b.name: (dict(b.parameters), b.expression) for b in document.conditions}
    return types, conditions


def test_every_upstream_model_is_the_same_as_json_and_as_text(shared_data):
    paths = sorted((shared_data / "openfga" / "language").rglob("authorization-model.json"))
    invalid, without_text = [], []
    for path in paths:
        files = [*path.parent.glob("authorization-model.fga"), *path.parent.glob("module/*.fga")]
        expected = meaning(*(file.read_text() for file in files))
        try:
            text = load_files([path]).model.text
        except InvalidModel as refusal:
            # Upstream only parses these, and their text has the same faults.
            with pytest.raises(InvalidModel) as of_text:
                Graph(files[0])
            assert len(refusal.problems) == len(of_text.value.problems)
            assert all(problem.cause in str(refusal) for problem in of_text.value.problems)
            invalid.append(path.parent.name[:2])
            text = "\n".join(line.text for line in as_lines(json.loads(path.read_text())))
        if files:
            assert meaning(text) == expected, path
        else:
            without_text.append(path.parent.name)
    assert (len(paths), invalid, without_text) == (32, ["11", "14", "15"], ["06-complex-module"])


@pytest.mark.parametrize(
    "text",
    [
        JSON,
        "\ufeff" + JSON.replace("\n", "\r\n"),
        json.dumps({"authorization_model": served()}),
        json.dumps({"authorization_models": [served()], "continuation_token": ""}),
        JSON.replace("computedUserset", "computed_userset").replace("type_definitions", "typeDefinitions"),
        json.dumps(served({"union": {"child": [OWNER, THIS]}})),
    ],
    ids=["plain", "notepad", "one", "listed", "other spellings", "this last"],
)
def test_a_model_as_json_is_stored_as_its_text(tmp_path, text):
    (path := tmp_path / "model.json").write_bytes(text.encode())
    (store := tmp_path / "store.fga.yaml").write_text("model_file: model.json")
    sources = {Graph(text).at().source, Graph(path).at().source, load_files([path, store]).model}
    assert [source.text for source in sources] == [TEXT]


def nested(depth):
    rule = THIS
    for _ in range(depth):
        rule = {"union": {"child": [rule, OWNER]}}
    return rule


FAULTS = [
    (JSON.replace('"1.1"', '"1.0"'), "schema 1.0 is not supported"),
    (JSON.replace('"condition": "small"', '"conditon": "small"'), "conditon.: a model has no such key"),
    (JSON.replace('"owner": {', '"viewer": {', 1), "'viewer' is given twice"),
    (JSON.replace('"type": "user"', r'"type": "user\ntype spy"', 1), "can't spell 'user"),
    (
        JSON.replace('"relation": "owner"', '"relation": "ownr"', 1),
        "type doc, relation viewer: .*no relation 'ownr'",
    ),
    (JSON.replace('"name": "small"', '"name": "big"'), "condition big: it is listed under another name"),
    (JSON.replace("TYPE_NAME_INT", "TYPE_NAME_FLOAT"), "condition small: .*expected a parameter type"),
    (JSON[:-2], r"line \d+: .*ends too early"),
    (served(OWNER), "relation viewer: `this` and directly_related_user_types go together"),
    (served(THIS | OWNER), "relation viewer: a rule has exactly one of"),
    (served({"union": {"child": []}}), "relation viewer: .*has no child"),
    (served({"difference": {"base": OWNER, "subtract": THIS}}), "relation viewer: .*must come first"),
    (served(expression="x < 1 }\ncondition spy(x: int) { true"), "condition small: .*can't hold `}`"),
    (served(expression="x < 10 # && false"), "condition small: .*can't hold `}` or `#`"),
    ({"authorization_models": [served(), served()]}, "exactly one model"),
    (served(nested(100)), "relation viewer: .*more than 12 deep"),
    (served(nested(150)), "[Rr]ecursion"),
]


@pytest.mark.parametrize(("model", "cause"), FAULTS, ids=[cause for _, cause in FAULTS])
def test_a_fault_in_a_json_model_is_named_with_its_place(tmp_path, model, cause):
    (path := tmp_path / "model.json").write_text(model if isinstance(model, str) else json.dumps(model))
    with pytest.raises(InvalidModel, match=f"model.json.*{cause}"):
        Graph(path)
