import json

import pytest

from counterfoil.relations import Graph, RelationError, RelationTuple
from counterfoil.relations.files import load_files, run_tests

MODEL = """\
model
  schema 1.1
type user
type group
  relations
    define member: [user]
type doc
  relations
    define viewer: [user, user with in_land, group#member]
condition in_land(land: string, home: string) { land == home }
"""
TUPLES = [
    RelationTuple("group:eng#member", "viewer", "doc:007"),
    RelationTuple("user:zoë", "viewer", "doc:1", "in_land", {"home": "NO"}),
]
CSV = """\
user_type,user_id,user_relation,relation,object_type,object_id,condition_name,condition_context
group,eng,member,viewer,doc,007,,
user,zoë,,viewer,doc,1,in_land,"{""home"": ""NO""}"
"""
YAML = """\
- user: group:eng#member
  relation: viewer
  object: doc:007
- user: user:zoë
  relation: viewer
  object: doc:1
  condition: {name: in_land, context: {home: NO}}
"""
ITEMS = [
    {"user": "group:eng#member", "relation": "viewer", "object": "doc:007"},
    {"user": "user:zoë", "relation": "viewer", "object": "doc:1"}
    | {"condition": {"name": "in_land", "context": {"home": "NO"}}},
]
JSON = json.dumps(ITEMS, indent="\t")
STORE = """\
model_file: model.fga
tuples:
  - {user: "user:ann", relation: viewer, object: "doc:1"}
tests:
  - name: first
    tuples:
      - {user: "user:bob", relation: viewer, object: "doc:1"}
    check:
      - users: [user:ann, user:bob]
        object: doc:1
        assertions:
          viewer: true
  - name: second
    check:
      - user: user:bob
        object: doc:1
        assertions:
          viewer: true
          editor: false
    list_objects:
      - user: user:ann
        type: doc
        assertions:
          viewer: [doc:2]
"""


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    save("model.fga", MODEL)
    return save


def test_every_sample_store_passes_its_own_tests(shared_data):
    paths = sorted((shared_data / "openfga" / "stores").rglob("*.fga.yaml"))
    outcomes = [outcome for path in paths for outcome in run_tests(path)]
    assert [outcome for outcome in outcomes if not outcome.passed] == []
    assert (len(paths), len(outcomes)) == (25, 304)


def test_each_assertion_has_an_outcome_with_its_line_and_reason(save):
    outcomes = run_tests(save("store.fga.yaml", STORE))
    assert [(o.test, o.line, o.question, o.actual, o.passed) for o in outcomes] == [
        ("first", 12, "check user:ann viewer doc:1", True, True),
        ("first", 12, "check user:bob viewer doc:1", True, True),
        ("second", 18, "check user:bob viewer doc:1", False, False),
        ("second", 19, "check user:bob editor doc:1", None, False),
        ("second", 24, "list_objects user:ann viewer doc", ["doc:1"], False),
    ]
    assert "no tuple user:bob viewer doc:1" in outcomes[2].detail
    assert "no relation 'editor'" in outcomes[3].detail
    assert outcomes[4].detail == "missing: doc:2\nunexpected: doc:1"


def test_a_store_file_without_assertions_does_not_pass(save):
    with pytest.raises(RelationError, match="no assertions"):
        run_tests(save("store.fga.yaml", "model_file: model.fga"))


SAVED = {
    "clean.csv": CSV,
    "excel.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": CSV.replace(",", ";"),
    "tabs.tsv": CSV.replace(",", "\t"),
    "padded.csv": "\n" + CSV.replace(",", ", ").replace("\n", ",,\n") + ",,,\n\n",
    "titles.csv": CSV.replace("user_type,user_id", "User Type,USER_ID"),
    "short-rows.csv": CSV.replace("007,,", "007"),
    "clean.yaml": YAML,
    "notepad.yml": "\ufeff---\r\n" + YAML.replace("\n", "\r\n"),
    "clean.json": JSON,
    "notepad.json": "\ufeff" + JSON.replace("\n", "\r\n") + "\r\n",
    "lines.jsonl": "\n\n".join(map(json.dumps, ITEMS)),
    "store.fga.yaml": "tuples:\n" + YAML,
}


@pytest.mark.parametrize("name", SAVED)
def test_tuples_load_the_same_however_they_were_saved(save, tmp_path, name):
    model, tuples = load_files([save(name, SAVED[name]), tmp_path / "model.fga"])
    assert tuples == TUPLES
    graph = Graph(model)
    graph.write(tuples)
    assert graph.check("user:zoë", "viewer", "doc:1", params={"land": "NO"})


FAULTS = [
    ("a.csv", CSV + "\nuser,bob,,editor,doc,1", "line 5: type doc has no relation 'editor'"),
    ("a.csv", CSV + "user,bob smith,,viewer,doc,1", "line 4: 'user:bob smith' is not a subject"),
    ("a.csv", CSV + "user,,,viewer,doc,1", "line 4: user_id is empty"),
    ("a.csv", CSV + "user,1.23457E+17,,viewer,doc,1", "line 4: a spreadsheet has rounded user_id"),
    ("a.csv", CSV + "user,bob,,viewer,doc,1,,,extra", "line 4: 'extra' is under no column"),
    ("a.csv", CSV + 'user,"bob,,viewer,doc,1\n', "line 4: this is not valid CSV"),
    ("a.csv", CSV + "user,bob,,viewer,doc,1,in_land,{home}", "line 4: condition_context is not valid JSON"),
    ("a.csv", CSV.replace("condition_name", "conditon"), "line 1: .*'conditon' is not one"),
    ("a.csv", "Access list\n" + CSV, "line 1: the first row must name the columns"),
    ("a.csv", CSV.encode("cp1252"), "line 3: this is not UTF-8"),
    ("a.csv", CSV.encode("utf-16"), "save the file as UTF-8"),
    ("a.yaml", YAML.replace("doc:1", "dog:1"), "line 4: the model has no type 'dog'"),
    ("a.yaml", YAML.replace("condition:", "conditon:"), "line 4: .*but not 'conditon'"),
    ("a.yaml", YAML.replace("- user: user", "  user: user"), "line 4: .*'user' is given twice"),
    ("a.yaml", YAML.replace("  object", "\tobject"), "line 3: .*not tabs"),
    ("a.json", JSON.replace("doc:1", "dog:1"), "line 7: the model has no type 'dog'"),
    ("a.json", JSON[:-1], "ends too early"),
    ("a.json", JSON.replace('"viewer"', "viewer"), "line 4: this is not valid JSON"),
    ("a.json", '{"type_definitions": []}', "as a .fga file"),
    ("a.csv", "\n", "the file is empty"),
    ("a.xlsx", "", r"\.csv"),
    ("a.fga.yaml", STORE.replace("relation: viewer", "relation: owner"), "line 3: type doc has no relation"),
    ("a.fga.yaml", STORE.replace("list_objects", "list_object"), "line 20: 'list_object': .*no such key"),
    ("a.fga.yaml", STORE.replace("editor: false", "editor: 0"), "line 19: 'editor': .*boolean"),
    ("a.fga.yaml", "name: x\nmodel: |\n  model\n    schema 1.1\n  typo user", "line 5: expected"),
    ("a.fga", "model\n  schema 1.1", "hold different models"),
]


@pytest.mark.parametrize(("name", "content", "cause"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_fault_is_reported_with_its_file_line_and_cause(save, tmp_path, name, content, cause):
    with pytest.raises(RelationError, match=f"{name}.*{cause}"):
        model, tuples = load_files([tmp_path / "model.fga", save(name, content)])
        Graph().plan(model=model, write=tuples)


def test_a_missing_file_is_named(save):
    with pytest.raises(RelationError, match=r"absent\.fga: No such file"):
        load_files([save("store.fga.yaml", "model_file: absent.fga")])
