import json
import os

import pytest

from counterfoil.relations import Graph, RelationError, RelationTuple, encode_id
from counterfoil.relations.files import load_files
from counterfoil.relations.store_tests import run_tests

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
READ = {
    "continuation_token": "",
    "tuples": [{"key": item, "timestamp": "2030-01-31T09:00:00Z"} for item in ITEMS],
}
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
    "title.csv": "Access list; by relation, user id\n\nExported:,today\n" + CSV,
    "sep.csv": "sep=;\n" + CSV.replace(",", ";"),
    "pipes.csv": "sep=|\n" + CSV.replace(",", "|"),
    "camel.csv": CSV.replace("object_type,object_id", "objectType,objectId"),
    "notes.csv": CSV.replace("_context", "_context,Notes,user_email").replace(
        "007,,", "007,,,new,a@b.example"
    ),
    "numbered.csv": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CSV.splitlines())),
    "joined.csv": CSV.replace("007,,\n", "007,,\n" + CSV.splitlines(keepends=True)[0]),
    "fga-tuple-read.json": json.dumps(READ, indent=2),
    "pages.jsonl": "\n".join(json.dumps({"tuples": [item]}) for item in READ["tuples"]),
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
    (
        "a.csv",
        CSV + "user,bob smith,,viewer,doc,1",
        "line 4: 'user:bob smith' is not a subject.*--encode-ids",
    ),
    ("a.csv", CSV + "user,,,viewer,doc,1", "line 4: user_id is empty"),
    ("a.csv", CSV + "user,1.23457E+17,,viewer,doc,1", "line 4: a spreadsheet has rounded user_id"),
    ("a.csv", CSV + "user,bob,,viewer,doc,1,,,extra", "line 4: 'extra' is under no column"),
    ("a.csv", CSV + 'user,"bob,,viewer,doc,1\n', "line 4: this is not valid CSV"),
    ("a.csv", CSV + "user,bob,,viewer,doc,1,in_land,{home}", "line 4: condition_context .*not valid JSON"),
    ("a.csv", CSV.replace("condition_name", "conditon"), "line 1: .*'conditon' looks like condition_name"),
    ("a.csv", CSV.replace("condition_name", "Cond."), "line 1: .*'Cond.' looks like condition_name"),
    (
        "a.csv",
        CSV.replace("condition_context", "context"),
        "line 1: .*'context' looks like condition_context",
    ),
    ("a.csv", CSV.replace("user_relation", "user_rel"), "line 1: .*'user_rel' looks like user_relation"),
    ("a.csv", CSV.replace("_context", "_context,conditon_name"), "line 1: .*looks like condition_name"),
    ("a.csv", CSV.replace("object_id", "page"), "line 1: the column object_id is missing"),
    ("a.csv", CSV.partition("\n")[2], "it has no header, and starts with 'group,eng"),
    (
        "a.csv",
        "user,bob,,viewer,doc,1\n" + CSV,
        "line 1: this row may be a tuple, but the header is on line 2",
    ),
    ("a.csv", CSV + "2 rows", "line 4: this row is no tuple, but holds only '2 rows'"),
    ("a.csv", "user_type,user_id,relation,object_type,object_id,note\nuser,a,viewer,doc,1,5,", "more cells"),
    ("a.csv", CSV.replace("group,", "group.,"), "line 2: .*'group.' is not the name of a type"),
    ("a.yaml", f"```yaml\n{YAML}```", "line 1: .*Markdown fence"),
    ("a.yaml", YAML.replace("object: ", "object:\xa0"), "no-break space"),
    ("a.json", "// staff\n" + JSON, "line 1: .*remove the comment"),
    ("a.json", json.dumps(READ)[:-1] + ",}", "line 1: .*comma"),
    ("a.json", json.dumps(READ).replace("doc:1", "dog:1"), "tuple 2: the model has no type 'dog'"),
    ("a.json", json.dumps(READ).replace("timestamp", "condition"), "tuple 1: .*but not 'key'"),
    ("a.json", json.dumps(READ | {"tests": []}), "'tests' can't stand beside `tuples`"),
    ("a.csv", CSV.encode("cp1252"), "line 3: this is not UTF-8"),
    ("a.csv", CSV.encode("utf-16"), "save the file as UTF-8"),
    ("a.yaml", YAML.replace("doc:1", "dog:1"), "line 4: the model has no type 'dog'"),
    ("a.yaml", YAML.replace("condition:", "conditon:"), "line 4: .*but not 'conditon'"),
    ("a.yaml", YAML.replace("- user: user", "  user: user"), "line 4: .*'user' is given twice"),
    ("a.yaml", YAML.replace("  object", "\tobject"), "line 3: .*not tabs"),
    ("a.json", JSON.replace("doc:1", "dog:1"), "line 7: the model has no type 'dog'"),
    ("a.json", JSON[:-1], "ends too early"),
    ("a.json", JSON.replace('"viewer"', "viewer"), "line 4: this is not valid JSON"),
    ("a.json", '{"type_definitions": []}', "schema_version: it is missing"),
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


def test_a_model_may_be_named_openfga(save, tmp_path):
    assert load_files([save("model.openfga", MODEL)]) == load_files([tmp_path / "model.fga"])


def test_an_ignored_column_is_named(save, caplog):
    path = save("a.csv", SAVED["notes.csv"])
    load_files([path])
    assert caplog.messages == [f"{path}, line 1: these columns are ignored: 'Notes', 'user_email'"]


@pytest.mark.parametrize(
    ("page", "warnings"),
    [(READ, 0), (READ | {"continuation_token": "NHw="}, 1), ({"tuples": READ["tuples"] * 500}, 1)],
)
def test_tuples_that_openfga_may_have_cut_short_load_with_a_warning(save, caplog, page, warnings):
    assert len(load_files([save("read.json", json.dumps(page))]).tuples) == len(page["tuples"])
    assert caplog.text.count("--max-pages 0") == warnings


def test_a_blank_assertion_is_false_or_empty_as_in_openfga_with_a_warning(save, caplog):
    store = """\
model_file: model.fga
tuples: [{user: "user:ann", relation: viewer, object: "doc:1"}]
tests:
  - check:
      - {users: [user:ann, user:bob], object: "doc:1", assertions: {viewer: }}
      - {user: "user:ann", object: "doc:1", assertions: }
      - {user: "user:ann", object: "doc:1", assertions: {viewer: yes}}
    list_users:
      - {object: "doc:2", user_filter: [{type: user}], assertions: {viewer: }}
"""
    outcomes = run_tests(path := save("store.fga.yaml", store))
    assert [(o.expected, o.passed) for o in outcomes] == [
        (False, False),
        (False, True),
        (True, True),
        ([], True),
    ]
    assert caplog.messages == [
        f"{path}, line 5: 'viewer' is blank, read as false",
        f"{path}, line 6: this check asserts nothing",
        f"{path}, line 9: 'viewer' is blank, read as none",
    ]


GUEST, ROLE, REPORT = "a_b.example#EXT#@c.example", "arn:aws:iam::1:role/x", "Annual Report"
RAW_IDS = [
    {"user": f"user:{GUEST}", "relation": "member", "object": f"group:{ROLE}"},
    {"user": f"group:{ROLE}#member", "relation": "viewer", "object": f"doc:{REPORT}"},
    {"user": "user:*", "relation": "viewer", "object": "doc:Annual%20Report"},
]
RAW_CSV = f"""\
user_type,user_id,user_relation,relation,object_type,object_id
user,{GUEST},,member,group,{ROLE}
group,{ROLE},member,viewer,doc,{REPORT}
user,*,,viewer,doc,Annual%20Report
"""


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", RAW_CSV), ("a.json", json.dumps(RAW_IDS)), ("a.yaml", json.dumps(RAW_IDS))],
    ids=["csv", "json", "yaml"],
)
def test_ids_in_a_file_are_encoded_on_request(save, name, content):
    assert [item[:3] for item in load_files([save(name, content)], encode_ids=True).tuples] == [
        (f"user:{encode_id(GUEST)}", "member", f"group:{encode_id(ROLE)}"),
        (f"group:{encode_id(ROLE)}#member", "viewer", f"doc:{encode_id(REPORT)}"),
        ("user:*", "viewer", "doc:Annual%20Report"),
    ]


def test_an_id_to_encode_is_not_trimmed_into_another(save):
    with pytest.raises(RelationError, match="line 3: the id 'Annual Report ' has white space at an end"):
        load_files([save("a.csv", RAW_CSV.replace(REPORT, REPORT + " "))], encode_ids=True)


def test_a_store_files_assertions_are_encoded_like_its_tuples(save):
    user, doc = f"user:{GUEST}", f"doc:{REPORT}"
    test = {
        "check": [{"user": user, "object": doc, "assertions": {"viewer": True}}],
        "list_objects": [{"user": user, "type": "doc", "assertions": {"viewer": [doc]}}],
        "list_users": [
            {"object": doc, "user_filter": [{"type": "user"}], "assertions": {"viewer": {"users": [user]}}}
        ],
    }
    path = save("a.fga.yaml", json.dumps({"model_file": "model.fga", "tuples": RAW_IDS[:2], "tests": [test]}))
    assert [outcome.passed for outcome in run_tests(path, encode_ids=True)] == [True] * 3


@pytest.fixture
def inner(tmp_path, save):
    """A folder for a store file, with files above it and links that lead to them."""
    (folder := tmp_path / "inner").mkdir()
    (folder / "link.csv").symlink_to(save("a.csv", CSV))
    (folder / "core.fga").symlink_to(save("core.fga", "module core\ntype user"))
    save("inner/fga.mod", "schema: '1.2'\ncontents: [core.fga]")
    return folder


@pytest.mark.parametrize(
    "line",
    [
        "model_file: ../model.fga",
        "model_file: {above}/model.fga",
        "model_file: fga.mod",
        "tuple_file: ../a.csv",
        "tuple_files: [link.csv]",
    ],
)
def test_a_file_outside_a_store_files_folder_is_read_only_if_allowed(save, inner, line):
    path = save("inner/store.fga.yaml", "name: x\n" + line.format(above=inner.parent))
    with pytest.raises(RelationError, match=r"line 2: .*leads out of .*--allow-external-files"):
        load_files([path])
    model, tuples = load_files([path], allow_external_files=True)
    assert model or tuples == TUPLES


def test_a_tests_own_tuple_file_may_not_lead_out_either(save, inner):
    save("inner/model.fga", MODEL)
    path = save("inner/store.fga.yaml", "model_file: ../inner/model.fga\ntests:\n  - tuple_file: ../a.csv")
    with pytest.raises(RelationError, match=r"line 3: .*leads out of"):
        run_tests(path)


@pytest.mark.parametrize(
    ("key", "name", "content"),
    [
        ("model_file", "secret", "hunter2"),
        ("model_file", "secret.json", '{"schema_version": "hunter2"}'),
        ("tuple_file", "secret.csv", "hunter2"),
        ("tuple_file", "secret.yaml", "- hunter2"),
        ("tuple_file", "secret.csv", CSV.replace("viewer", "hunter2")),
    ],
)
def test_an_error_never_quotes_a_file_outside_the_store_files_folder(save, inner, key, name, content):
    save(name, content)
    path = save("inner/store.fga.yaml", f"{key}: ../{name}")
    with pytest.raises(RelationError, match=f"{name}.*never quoted") as refusal:
        Graph(MODEL).write(load_files([path], allow_external_files=True).tuples)
    assert "hunter2" not in str(refusal.value)


def test_a_store_file_cannot_name_a_pipe(save, tmp_path):
    os.mkfifo(tmp_path / "pipe.csv")
    with pytest.raises(RelationError, match="not a regular file"):
        load_files([save("store.fga.yaml", "tuple_file: pipe.csv")])
