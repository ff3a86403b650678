"""A server's images and other files."""

import pytest

from counterfoil.agents import File
from tests.mcp.support import attempt, orchestrator, take
from tests.mcp.test_values import text

pytestmark = pytest.mark.anyio

IMAGE = {"type": "image", "data": "AAEC", "mimeType": "image/png"}
BLOB = {
    "type": "resource",
    "resource": {"uri": "file:///a/b.pdf", "blob": "JVBERg==", "mimeType": "application/pdf"},
}
LINK = {"type": "resource_link", "uri": "file:///a/c.png", "name": "c.png", "mimeType": "image/png"}
PNG, PDF = File(b"\0\1\2", "image/png"), File(b"%PDF", "application/pdf", name="b.pdf")
DESCRIPTION = {"name": None, "media_type": "image/png", "size": 3}


async def test_files_come_through_where_the_declared_type_has_them(folder):
    declared = {"one": File, "some": list[File], "mixed": list[str | File], "maybe": File | None}
    tools = [take("read", name=name, returns=returns) for name, returns in declared.items()]
    look_alike = {"content": [], "structuredContent": DESCRIPTION | {"sha256": PNG.sha256}}
    async with orchestrator(folder.server(*tools)) as app:
        for name, result, code, files in [
            ("one", {"content": [text("Here"), IMAGE]}, None, (PNG,)),
            ("one", {"content": [IMAGE, BLOB]}, 500, ()),
            ("one", look_alike, 500, ()),
            ("maybe", {"content": [LINK]}, None, ()),
            ("some", {"content": [IMAGE, text("Private"), BLOB]}, None, (PNG, PDF)),
            ("some", {"content": [IMAGE] * 21}, 500, ()),
            ("mixed", {"content": [text("Here"), IMAGE, LINK]}, None, (PNG,)),
        ]:
            run, seen = await attempt(app, name, result=result)
            assert (seen.get("code"), run.calls[0].files) == (code, files), name
            assert "Private" not in run.output
        assert seen["result"] == ["Here", DESCRIPTION, "[resource_link left out]"]
        assert await run.calls[0].files[0].read() == b"\0\1\2"
