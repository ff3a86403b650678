"""Key sets, checkpoints and exports, as shells and editors save them."""

import json

import pytest

from tests.operations.support import cli, utility
from tests.world import ANN

pytestmark = pytest.mark.anyio


@pytest.fixture
async def kept(log):
    """By name: each file's text, and the words that make `verify` read it."""
    async with utility(log) as app:
        await app.run("Café", user=ANN, run_id="r")
        await app.export("r", export := log.with_name("r.json"))
        return {
            "keys": (json.dumps(await app.jwks(), indent=2), ["--db", log, "--jwks"]),
            "checkpoint": (f"{await app.checkpoint()}\n" * 2, ["--db", log, "--checkpoint"]),
            "export": (export.read_text(encoding="utf-8"), []),
        }


@pytest.fixture
def verify(kept, log):
    async def run(name, save):
        text, words = kept[name]
        data = save(text)
        (path := log.with_name("kept")).write_bytes(data if isinstance(data, bytes) else data.encode())
        return await cli("verify", *words, path)

    return run


async def test_what_windows_saves_reads_the_same(kept, verify):
    for name in kept:
        clean = await verify(name, str)
        assert clean.code == 0
        assert await verify(name, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")) == clean
        assert await verify(name, lambda text: text.replace("\n", "\r\n").encode("utf-16")) == clean


async def test_a_spoilt_file_is_refused_for_its_own_cause(verify):
    for names, save, cause in [
        ("keys checkpoint export", lambda text: "", "is empty"),
        ("keys checkpoint export", lambda text: f"{text} é".encode("cp1252"), "not UTF-8"),
        ("keys export", lambda text: f"```json\n{text}\n```", "Markdown fence"),
        (
            "keys export",
            lambda text: f"// ours\n{text}",
            "line 1: this is not valid JSON: remove the comment",
        ),
        ("keys export", lambda text: text.rstrip()[:-1] + ",}", "remove the comma"),
        ("export", lambda text: text[:-20].encode("utf-16"), "cut short"),
        ("checkpoint", lambda text: text[:-20], "Line 2 of"),
    ]:
        for name in names.split():
            result = await verify(name, save)
            assert result.code and cause in result.out + result.err, (name, cause)


async def test_a_key_that_is_ignored_is_named(verify):
    def with_a_slip(text):
        [key] = json.loads(text)["keys"]
        return json.dumps({"keys": [key, key | {"alg": "es256"}]})

    result = await verify("keys", with_a_slip)
    assert result.code == 0 and "Key 2 of" in result.err
