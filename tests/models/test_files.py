"""Files in each provider's own form."""

import json
import random
from base64 import b64encode

import pytest

from counterfoil.agents import File, tool
from tests.models.provider import Say, fail
from tests.models.support import ANN, get_order, orchestrator, order

pytestmark = pytest.mark.anyio

PNG, PDF = random.Random(2).randbytes(200_001), b"%PDF-1.7"
FILES = [
    File(PNG, "image/png"),
    File(PDF, "application/pdf", name="bill"),
    File("\ufeff名,sum\r\n".encode(), "text/csv", name="sums.csv"),
]
ARCHIVE = File(b"PK", "application/zip", name="all.zip")


@tool(public=True)
async def scan() -> list[File]:
    """Scan the papers."""
    return [*FILES, ARCHIVE]


def media(api):
    """The image and the PDF, as the types of the API's SDK describe them."""
    png, pdf = b64encode(PNG).decode(), b64encode(PDF).decode()
    if api.endswith("anthropic"):
        return [
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}},
            {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": pdf}},
        ]
    png, pdf = f"data:image/png;base64,{png}", f"data:application/pdf;base64,{pdf}"
    if api == "responses":
        return [
            {"type": "input_image", "image_url": png, "detail": "auto"},
            {"type": "input_file", "filename": "bill.pdf", "file_data": pdf},
        ]
    name = "bill.pdf" if api == "openai" else "filename.pdf"
    return [
        {"type": "image_url", "image_url": {"url": png}},
        {"type": "file", "file": {"filename": name, "file_data": pdf}},
    ]


def without_text(parts):
    return [part for part in parts if "text" not in part]


async def test_files_in_a_prompt_and_in_a_result_arrive_in_the_providers_form(adapter, api, provider):
    provider.script = [
        Say(calls=[("scan", "{}"), order(7)], reasoning="Scan first."),
        Say(calls=[order(8)], reasoning="One more."),
        Say("Paid."),
    ]
    async with orchestrator(adapter(api), tools=[scan, get_order]) as app:
        run = await app.run(FILES, user=ANN)
        assert (run.output, (await app.replay(run.id)).identical) == ("Paid.", True)
    body = provider.bodies[1]
    prompt, *rest = [item for item in body.get("input") or body["messages"] if item.get("role") != "system"]
    if api == "responses":
        result = rest[-2]["output"]
    elif api.endswith("anthropic"):
        result = rest[-1]["content"][0]["content"]
    else:  # a tool's message takes only text
        assert [item["role"] for item in rest] == ["assistant", "tool", "tool", "user"]
        result = rest[-1]["content"]
    assert without_text(prompt["content"]) == without_text(result) == media(api)
    assert prompt["content"][-1]["text"] == "名,sum\r\n"
    assert "can't be shown to you" in json.dumps(rest)
    assert "One more." in json.dumps(provider.bodies[2])  # reasoning still goes back behind files


@pytest.mark.parametrize(
    ("file", "answer", "why"),
    [
        (ARCHIVE, None, "only PNG, JPEG"),
        (File("名".encode("gbk"), "text/csv"), None, "not saved as UTF-8"),
        (File(b"", "image/png"), None, "it is empty"),
        (FILES[1], fail(400, "unknown variant `file`, expected `text`"), "use another model"),
        (FILES[1], fail(500, "image input is not supported - hint: provide the mmproj"), "use another model"),
    ],
    ids=["kind", "encoding", "empty", "400", "500"],
)
async def test_a_file_that_the_model_cannot_take_fails_one_run_and_no_more(
    adapter, api, provider, file, answer, why
):
    provider.script = [answer, Say("Hello.")] if answer else [Say("Hello.")]
    async with orchestrator(adapter(api)) as app:
        failed = await app.run(["Read this", file], user=ANN, session="s")
        after = await app.run("Hi", user=ANN, session="s")
    assert (failed.reason, after.output) == ("model_error", "Hello.")
    assert why in failed.error
    assert "Read this" not in json.dumps(provider.bodies[-1])
