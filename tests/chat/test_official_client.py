import asyncio
import base64
import json
import shutil
from pathlib import Path

import pytest

from tests.chat.support import PNG, USERS
from tests.models.programs import installed

pytestmark = [pytest.mark.anyio, pytest.mark.long]


async def test_it_holds_a_conversation_through_approvals_a_question_and_an_edit(ann, app, shop, tmp_path):
    (tmp_path / "node_modules").symlink_to(installed("ag_ui", "node_modules"))
    script = shutil.copy(Path(__file__).with_name("converse.mjs"), tmp_path)
    command, pipe = (
        [installed("node", "bin/node"), script, ann.url, base64.b64encode(PNG)],
        asyncio.subprocess.PIPE,
    )
    node, steps = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe), []
    async for line in node.stdout:
        step = json.loads(line)
        if "waitingFor" in step:
            await app.approve(*step["waitingFor"].split("/"), by=USERS["boss"])
        else:
            steps.append((step["texts"], step["waits"]))
    _, warnings = await node.communicate()
    assert (node.returncode, warnings.decode()) == (0, "")  # it warns of anything that is not in the protocol

    whole = ["look", "Done.", "refund", "Done.", "fit", "Which size?", "Large", "Done."]
    assert steps == [
        (whole[:2], []),
        (whole[:3], ["confirmation"]),
        (whole[:4], []),
        (whole[:6], ["input_required"]),
        (whole, []),
        (whole, []),
        (["look", "Done.", "hello", "You said hello"], []),
        (["refund"], ["confirmation"]),
        (["refund", "Done."], []),
    ]
    assert len(shop.refunds) == 2
    assert await (await app.runs())[-1].files[0].read() == PNG
