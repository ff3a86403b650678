"""The HR example's chat page, in Chromium."""

import asyncio
import shutil
from contextlib import asynccontextmanager

import pytest

from examples.hr.main import create_app
from tests.browser import crowded_labels
from tests.examples.serving import address, assert_all_replay

playwright = pytest.importorskip("playwright.async_api")
expect = playwright.expect
pytestmark = [pytest.mark.anyio, pytest.mark.long]

MARKUP = "<img src=x onerror=alert(1)>"
THANKS = f"[scripted model] Thank you, I have {MARKUP}.png. A script can't read files, but a real model can."


@pytest.fixture
def typing(monkeypatch):
    """While it is clear, the model stops after a word."""
    event = asyncio.Event()
    monkeypatch.setattr("examples.hr.script.between_words", event.wait)
    return event


@pytest.fixture
def signed_in(tmp_path, monkeypatch):
    """A script's error, a dialog or a request to another host fails the test."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium, as `chromium` on the PATH")
    monkeypatch.setenv("HR_DATA", str(tmp_path))
    monkeypatch.delenv("HR_MODEL", raising=False)
    expect.set_options(timeout=30_000)

    @asynccontextmanager
    async def signed_in():
        with address() as where:
            monkeypatch.setenv("HR_URL", where.url)
            app, problems, urls = create_app(), [], []
            async with where.serve(app), playwright.async_playwright() as driver:
                page = await (await driver.chromium.launch(executable_path=chromium)).new_page()
                page.on("pageerror", lambda error: problems.append(error))
                page.on("dialog", lambda dialog: problems.append(dialog))
                page.on("request", lambda request: urls.append(request.url))
                await page.goto(where.url)
                await page.get_by_label("Password").fill("sample")
                await page.get_by_role("button", name="Sign in").click()
                yield page, app.state.assistant
                await assert_all_replay(app.state.assistant)
            assert problems == []
            assert all(url.removeprefix("blob:").startswith(where.url) for url in urls)

    return signed_in


async def say(page, text):
    await page.get_by_label("Message", exact=True).fill(text)
    await page.get_by_role("button", name="Send").click()


async def shows(page, *texts):
    await expect(page.locator("article p")).to_have_text(list(texts))


async def test_an_image_a_reload_a_sub_agents_question_and_an_edit(signed_in, typing, tmp_path):
    async with signed_in() as (page, assistant):
        picture = await page.locator("#welcome").screenshot()
        upload = {"name": f"{MARKUP}.png", "mimeType": "image/png", "buffer": picture}
        await page.locator("#picker").set_input_files(upload)
        await expect(page.locator("#attached button")).to_have_count(1)
        await say(page, MARKUP)
        await shows(page, MARKUP, "[scripted")

        await page.reload()
        await shows(page, MARKUP, "[scripted")
        typing.set()
        await shows(page, MARKUP, THANKS)
        await expect(page.locator("img")).to_have_js_property("naturalWidth", int.from_bytes(picture[16:20]))
        [run] = await assistant.runs()
        assert await run.files[0].read() == picture

        await say(page, "Help me plan time off")
        asked = [MARKUP, THANKS, "Help me plan time off", "Is this annual leave or sick leave?"]
        await shows(page, *asked)
        await page.reload()
        await expect(page.get_by_role("status")).to_have_text("Waiting for your answer")
        await say(page, "Annual")
        first_chat = [*asked, "Annual", "[scripted model] You can still take 23 days."]
        await shows(page, *first_chat)
        await expect(page.get_by_role("button", name="Send")).to_be_enabled()
        for width in 375, 1280:
            await page.set_viewport_size({"width": width, "height": 800})
            assert await crowded_labels(page) == []
            await page.screenshot(path=tmp_path / f"{width}.png")

        await page.get_by_role("button", name="Edit").last.click()
        await say(page, "Who is my manager?")
        await expect(page.locator("article p").last).to_contain_text('"Director"')
        assert (await page.locator("article p").all_inner_texts())[:-1] == [
            MARKUP,
            THANKS,
            "Who is my manager?",
        ]
        fork, original, _ = await assistant.runs()
        assert fork.forked_from == original.id
        await page.get_by_role("link", name="Help me plan time off").click()
        await shows(page, *first_chat)


async def test_a_lost_response_is_asked_for_again_and_a_run_can_be_stopped(signed_in, typing):
    async def lose_the_response(route):
        await route.fetch()
        await route.abort()

    async with signed_in() as (page, assistant):
        await expect(page.get_by_role("button", name="Send")).to_be_enabled()
        await page.route("**/agents/chat", lose_the_response, times=1)
        await say(page, "Help me plan time off")
        await expect(page.get_by_role("status")).to_have_text("Waiting for your answer")
        await say(page, "Annual")
        await expect(page.locator("article p").last).to_have_text("[scripted")
        await page.get_by_role("button", name="Stop").click()
        await expect(page.get_by_role("status")).to_have_text("Stopped")
        assert [run.status for run in await assistant.runs()] == ["cancelled"]
