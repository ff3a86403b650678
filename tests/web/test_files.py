"""A tool's files on their way to an MCP client."""

from base64 import b64decode

import pytest

from counterfoil.agents import Agent
from counterfoil.orchestrator import Orchestrator
from tests.orchestrator.test_files import INVOICE, PIXELS, scan
from tests.web.support import signed_in

pytestmark = pytest.mark.anyio


async def test_a_client_gets_an_image_as_an_image_and_another_file_as_a_resource(provider):
    async with Orchestrator(Agent("office", tools=[scan])) as app, signed_in(app, provider, "") as client:
        result = await client.call_tool("scan")
    text, pdf, image = result.content
    assert "发票.pdf" in text.text and result.structured_content["title"] == "Papers"
    assert (image.type, image.mime_type, b64decode(image.data)) == ("image", "image/png", PIXELS)
    assert (pdf.resource.mime_type, b64decode(pdf.resource.blob)) == ("application/pdf", await INVOICE.read())
