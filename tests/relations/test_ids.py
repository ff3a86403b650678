from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from counterfoil.agents import Agent, Related, call, tool
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import Principal
from counterfoil.orchestrator import Orchestrator
from counterfoil.relations import Graph, InvalidRequest, InvalidTuple, decode_id, encode_id
from counterfoil.relations.tuples import valid_id

MODEL = "model\n schema 1.1\ntype user\ntype doc\n relations\n  define viewer: [user, user:*, doc#viewer]"
ENCODED = {
    "arn:aws:iam::1:role/x": "arn%:3Aaws%:3Aiam%:3A%:3A1%:3Arole/x",
    "a_b.example#EXT#@c.example": "a_b.example%:23EXT%:23@c.example",
    "Annual Report": "Annual%:20Report",
    "1,5\xa0%": "1%:2C5%:C2%:A0%",
    "*x": "%:2Ax",
}
texts = st.lists(
    st.sampled_from([*"%:20a#*, \n\0é水\u200d\ud83d\ude00", "%20", "%:20"]), min_size=1, max_size=8
)


@pytest.mark.parametrize("text", ENCODED)
def test_an_awkward_id_works_once_encoded_and_its_refusal_says_so(text):
    graph, id = Graph(MODEL), encode_id(text)
    assert id == ENCODED[text]
    user = Principal(f"user:{id}")
    graph.write([(user.id, "viewer", f"doc:{id}"), (f"doc:{id}#viewer", "viewer", "doc:1")])
    assert graph.check(user.id, "viewer", "doc:1")
    assert not graph.check("user:bob", "viewer", "doc:1")
    names = graph.list_objects(user.id, "viewer", "doc")
    assert {decode_id(name.partition(":")[2]) for name in names} == {"1", text}
    with pytest.raises(InvalidTuple, match="encode_id"):
        graph.write([(f"user:{text}", "viewer", "doc:1")])
    with pytest.raises(InvalidRequest, match="encode_id"):
        graph.check("user:ann", "viewer", f"doc:{text}")


@pytest.mark.parametrize("id", ["ann", "auth0|5f", "zoë@example.com", "a/b", "100%", quote("Annual Report")])
def test_an_ordinary_id_is_its_own_encoding(id):
    assert encode_id(id) == decode_id(id) == id


@settings(max_examples=200, derandomize=True, deadline=None)
@given(texts.map("".join), texts.map("".join))
def test_two_ids_never_become_one(text, more):
    id = encode_id(text)
    assert decode_id(id) == text
    assert id == text or not valid_id(id)  # so a template that doesn't encode can't be given it
    assert encode_id(text + more) == id + encode_id(more)
    graph = Graph(MODEL)
    graph.write([(Principal(f"user:{id}").id, "viewer", "doc:1")])
    assert graph.check(f"user:{encode_id(more)}", "viewer", "doc:1").allowed == (more == text)


@pytest.mark.parametrize("id", ["doc:1", "%:41", "%:C2", "a%:2"])
def test_what_was_not_encoded_is_not_decoded(id):
    with pytest.raises(InvalidRequest, match="not an id that encode_id gives"):
        decode_id(id)


@pytest.mark.anyio
@pytest.mark.parametrize(("encode", "opened"), [(True, ["Annual Report"]), (False, [])])
async def test_a_tool_reaches_an_encoded_object_only_by_its_own_id(tmp_path, encode, opened):
    titles = []

    @tool(permission="doc:read", requires=Related("viewer", "doc:{title}", encode=encode))
    def read(title: str) -> str:
        """Read a document."""
        titles.append(title)
        return "text"

    asked = ["Annual Report", "Annual%20Report", encode_id("Annual Report")]
    model = ScriptedModel([*(call(read, title=title) for title in asked), "Done."])
    user = Principal(f"user:{encode_id('a#EXT#@c.example')}", {"doc:read"})
    agent = Agent("reader", tools=[read], model=model)
    async with Orchestrator(agent, store=tmp_path / "log.db", relation_model=MODEL) as app:
        await app.relations.write([(user.id, "viewer", f"doc:{encode_id('Annual Report')}")])
        run = await app.run("Read it.", user=user)
        assert titles == opened
        assert [denial.reason for denial in run.denials] == ["relation"] * (3 - len(opened))
        assert encode or "encode=True" in run.denials[0].detail
        assert (await app.replay(run.id)).identical
