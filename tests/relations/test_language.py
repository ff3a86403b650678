"""Models are accepted and refused as OpenFGA's language tests say, and a refusal says where and why."""

import json
import re
import subprocess
import sys

import pytest
import yaml

from counterfoil.relations import Graph, InvalidModel, InvalidTuple, RelationError
from counterfoil.relations.language import parse
from counterfoil.relations.rules import Combined, Computed, Direct
from counterfoil.relations.sources import module_names, read_model

HEAD = "model\n  schema 1.1\ntype user\ntype doc\n  relations\n"


@pytest.fixture(scope="module")
def language(shared_data):
    return shared_data / "openfga" / "language"


def cases(path):
    return [case for case in yaml.load(path.read_text(), yaml.CSafeLoader) if not case.get("skip")]


def refused_lines(model):
    try:
        Graph(model)
    except InvalidModel as error:
        return {problem.line for problem in error.problems}
    return set()


def only_the_linter_refuses(error):
    return re.search("is a duplicate in the relation|condition is not used", error["msg"])


@pytest.mark.parametrize(("name", "count"), [("syntax", 81), ("semantic", 84)])
def test_upstream_cases_pass_or_are_faulted_at_a_line_that_upstream_names(language, name, count):
    found, wrong = cases(language / f"dsl-{name}-validation-cases.yaml"), []
    for case in found:
        expected = {error["line"]["start"] + 1 for error in case.get("expected_errors") or ()}
        lines = refused_lines(case["dsl"])
        if not lines:
            lines = {warning.line for warning in Graph(case["dsl"]).at().model.warnings}
            assert not lines or all(map(only_the_linter_refuses, case["expected_errors"])), case["name"]
        if bool(lines) != bool(expected) or (lines and not lines & expected):
            wrong.append((case["name"], lines, expected))
    assert wrong == []
    assert len(found) == count


def as_json(rule):
    if isinstance(rule, Combined):
        parts = [as_json(part) for part in rule.parts]
        if rule.operator == "but not":
            return {"difference": {"base": parts[0], "subtract": parts[1]}}
        return {"union" if rule.operator == "or" else "intersection": {"child": parts}}
    if isinstance(rule, Direct):
        return {"this": {}}
    computed = {"computedUserset": {"relation": rule.relation}}
    if isinstance(rule, Computed):
        return computed
    return {"tupleToUserset": computed | {"tupleset": {"relation": rule.through}}}


def test_models_parse_to_what_upstream_makes_of_them(language):
    folders = sorted((language / "transformer").iterdir())
    refused = []
    for folder in folders:
        document = parse((folder / "authorization-model.fga").read_text())
        expected = json.loads((folder / "authorization-model.json").read_text())
        assert {
            block.name: {name: as_json(rule) for name, _, rule in block.definitions}
            for block in document.types
        } == {type["type"]: type.get("relations") or {} for type in expected.get("type_definitions") or ()}
        assert {block.name: block.expression for block in document.conditions} == {
            name: condition["expression"].strip()
            for name, condition in expected.get("conditions", {}).items()
        }
        if refused_lines(folder / "authorization-model.fga"):
            refused.append(folder.name)
    assert len(folders) == 29
    # Upstream only parses these. 11 and 15 use names that they don't define, and 14 has a computed relation
    # after `from`, which upstream's semantic cases refuse.
    assert [name[:2] for name in refused] == ["11", "14", "15"]


def test_modules_are_joined_or_refused_in_the_files_that_upstream_names(language, tmp_path):
    folders = sorted(path.parent for path in language.glob("transformer-module/*/module"))
    for folder in folders:
        (here := tmp_path / folder.name).mkdir()
        (here / "module").symlink_to(folder / "module")
        names = sorted(f"module/{path.name}" for path in (folder / "module").iterdir())
        (here / "fga.mod").write_text(yaml.dump({"schema": "1.2", "contents": names}))
        if (folder / "expected_errors.json").exists():
            with pytest.raises(InvalidModel) as refusal:
                Graph(here / "fga.mod")
            errors = json.loads((folder / "expected_errors.json").read_text())
            expected = {
                (str(here / "module" / e["file"]), e["line"]["start"] + 1) for e in errors if "line" in e
            }
            places = {problem[:2] for problem in refusal.value.problems}
            assert {file for file, _ in places} >= {file for file, _ in expected}
            assert places & expected
        else:
            types = Graph(here / "fga.mod").at().model.types
            expected = json.loads((folder / "authorization-model.json").read_text())["type_definitions"]
            assert {
                type: {name: as_json(relation.rule) for name, relation in relations.items()}
                for type, relations in types.items()
            } == {type["type"]: type.get("relations") or {} for type in expected}
            for combined in folder.glob("combined*.fga"):
                assert Graph(combined).at().model.types.keys() == types.keys()
    assert len(folders) == 6


def test_manifests_are_accepted_or_refused_as_upstream_says(language, tmp_path):
    found, path = cases(language / "fga-mod-transformer-cases.yaml"), tmp_path / "fga.mod"
    for case in found:
        path.write_text(case["modFile"])
        if errors := case.get("expected_errors"):
            with pytest.raises(RelationError, match=f"fga.mod, line {errors[0]['line']['start'] + 1}: "):
                module_names(path)
        else:
            assert module_names(path) == [
                item["value"] for item in json.loads(case["json"])["contents"]["value"]
            ]
    assert len(found) == 9
    for name in yaml.safe_load(found[-1]["modFile"])["contents"][1:-1]:
        path.write_text(yaml.dump({"schema": "1.2", "contents": [name]}))
        with pytest.raises(RelationError, match="in this folder or below it"):
            Graph(path)


def test_ids_are_accepted_or_refused_as_upstream_says(language):
    found, graph = (
        cases(language / "object-id-validation-cases.yaml"),
        Graph(HEAD + "    define viewer: [user]"),
    )
    for case in found:
        triple = "user:ann", "viewer", f"doc:{case['object_id']}"
        if case["valid"]:
            graph.write([triple])
            assert graph.check(*triple)
        else:
            with pytest.raises(InvalidTuple):
                graph.write([triple])
    assert len(found) == 23


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("[usr]", "no type 'usr'; it has: doc, user"),
        ("[user] or ownr", "no relation 'ownr'; it has: owner, viewer"),
        ("[user] or owner and owner", "only with parentheses"),
        ("owner or [user]", "must come first"),
        ("[user", "expected .*`]`"),
        ("owner\x1b[2J", r"found '\\x1b\[2J'"),
        ("[user] or\xa0owner", "no-break space"),
        ("viewer", "nobody can have doc's viewer: it waits on itself"),
        ("[user] or " + "(owner or " * 5000 + "owner" + ")" * 5000, "nest more than 12 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_model_is_refused_with_file_line_and_cause(tmp_path, rule, cause):
    path = tmp_path / "docs.fga"
    path.write_text(f"{HEAD}    define owner: [user]\n    define viewer: {rule}\n")
    graph = Graph(HEAD + "    define editor: [user]")
    with pytest.raises(InvalidModel, match=f"docs.fga, line 7: .*{cause}"):
        graph.set_model(path)
    assert graph.revision == 1 and graph.at().defines("doc", "editor")


@pytest.mark.parametrize(
    ("rest", "warning"),
    [
        ("owner or owner", "line 7: `owner` is given twice"),
        ("owner and owner", "line 7: `owner` is given twice"),
        ("[user, user] or owner", "line 7: `user` is given twice"),
        ("owner\ncondition spare(x: int) { x < 1 }", "line 8: condition spare is not used by any relation"),
    ],
)
def test_what_only_openfgas_linter_refuses_loads_with_a_warning(tmp_path, caplog, rest, warning):
    (path := tmp_path / "docs.fga").write_text(f"{HEAD}    define owner: [user]\n    define viewer: {rest}\n")
    graph = Graph(path)
    graph.write([("user:ann", "owner", "doc:1")])
    assert graph.list_users("doc:1", "viewer", "user") == ["user:ann"]
    assert graph.check("user:ann", "viewer", "doc:1") and not graph.check("user:bob", "viewer", "doc:1")
    assert caplog.messages == [f"{path}, {warning}"]


def test_a_model_that_could_not_be_stored_is_refused():
    with pytest.raises(InvalidModel, match=r"line 2: .* is not a character"):
        Graph("model\n  schema 1.1 # \ud800")


def test_an_oversized_model_is_refused():
    with pytest.raises(InvalidModel, match="at most 262,144 characters"):
        Graph(HEAD + "# filler\n" * 30_000)


def test_a_model_is_the_same_source_however_it_was_saved(tmp_path):
    text = HEAD + "    define viewer: [user]\n"
    (path := tmp_path / "windows.fga").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_model(path) == read_model(text) == read_model(text.replace("\n", "\r\n"))


def test_a_files_name_given_as_text_says_what_to_pass():
    with pytest.raises(InvalidModel, match=r"pass Path\('model.fga'\)"):
        Graph("model.fga")


def test_conditions_without_their_extra_are_refused_with_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cel_expr_python", None)
    with pytest.raises(InvalidModel, match=r'line 7: .*pip install "\.\[conditions\]"'):
        Graph(HEAD + "    define viewer: [user with uninstalled]\ncondition uninstalled(x: int) { x < 1 }")


def test_importing_the_package_loads_no_heavy_library():
    heavy = {"lark", "networkx", "yaml", "cel_expr_python"}
    program = f"import sys, counterfoil.relations as r; r.Graph(); print(sys.modules.keys() & {heavy})"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
