"""The page, in headless Chromium."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from counterfoil.agents import ModelReply, Related, ToolCall, call, delegate, tool
from counterfoil.credentials import OneOf, Principal
from counterfoil.orchestrator import Forbidden
from tests.incidents.support import (
    ANN,
    MIA,
    TUPLES,
    clerk,
    cli,
    office,
    read,
    record,
    scripted,
    seqs,
    supervisor,
)

pytestmark = pytest.mark.long

playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
expect = playwright.expect

HOSTILE = (
    "</script><script>window.hit = 1</script><!--<script><img src=x onerror='window.hit = 1'>"
    "<svg/onload=window.hit=1></style>$data ${style} &amp; 请查询张伟的水费"
)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium, as `chromium` on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser, db):
    """Any script error, refusal by the page's policy or further request fails the test."""
    context, problems = browser.new_context(viewport={"width": 1440, "height": 900}), []

    def open_page(run_id, fragment=""):
        path = db.with_name("page.html")
        cli("view", run_id, "-o", path)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        page.goto(path.as_uri() + fragment)
        return page

    open_page.problems = problems
    yield open_page
    context.close()
    assert problems == []


def finish(work):
    """In a thread, since Playwright has an event loop in this one."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()


@pytest.fixture
def run(db):
    asking = {"tools": ["get_salary"], "arguments": {"employee_id": OneOf([42, 77])}}
    return finish(record(office(supervisor(clerk(instructions="Be brief."), asking=asking), store=db), MIA))


def selected(page):
    return int(page.locator(".row[aria-current=true] .seq").inner_text())


def test_denials_are_one_key_press_apart_and_each_event_has_a_link(run, open_page):
    first, second = seqs(run, "call.denied")
    page = open_page(run.id)
    visited = [selected(page)]
    for key in "nnpk":
        page.keyboard.press(key)
        visited.append(selected(page))
    assert visited == [first, second, first, second, second - 2]
    assert page.url.endswith(f"#e{second - 2}")
    page.locator(".row.denied").first.click()
    expect(page.locator(".verdict")).to_contain_text("employee_id must be")
    [token, *_] = seqs(run, "token.issued")
    assert selected(open_page(run.id, f"#e{token}")) == token


def test_an_event_shows_the_grants_the_path_and_what_the_model_saw(run, open_page):
    page = open_page(run.id, f"#e{seqs(run, 'call.allowed')[0]}")
    assert page.locator("#names span").all_inner_texts() == ["supervisor", "clerk"]
    assert page.locator(".gave").first.inner_text() == "without pay_bonus"
    assert page.locator(".node title").all_text_contents() == ["user:mia", "department:sales", "employee:42"]
    assert page.locator(".arrow.proves text").all_text_contents() == ["manager", "department"]
    assert page.locator(".message .role").all_inner_texts() == ["system", "user", "assistant", "tool"]
    assert page.locator(".tools summary code").all_inner_texts() == ["get_salary"]
    expect(page.locator(".hidden")).to_contain_text("scope: grant g2 does not hold pay_bonus")
    page.keyboard.press("n")
    assert page.locator(".arrow.missing text").all_text_contents() == ["no owner", "no manager, member"]


def test_search_the_tree_and_the_lanes_lead_to_events(run, open_page):
    page = open_page(run.id)
    page.keyboard.press("/")
    page.keyboard.type("1042")
    assert page.locator(".row .title").all_inner_texts() == ["returned"]
    page.keyboard.press("Enter")
    assert selected(page) == seqs(run, "call.returned")[0]
    page.keyboard.press("Escape")
    page.locator(".hop").first.click()
    assert set(page.locator(".row .agent").all_inner_texts()) == {"supervisor"}
    page.locator("#by-step").click()
    box, denial = page.locator("canvas").bounding_box(), seqs(run, "call.denied")[1]
    x, y = box["x"] + box["width"] * (denial - 1) / (len(run.events) - 1), box["y"] + box["height"] * 0.75
    page.mouse.click(x, y)
    assert selected(page) == denial
    page.mouse.down()
    page.mouse.move(x - 200, y)
    page.mouse.up()
    expect(page.locator("#unzoom")).to_be_visible()


def test_the_page_follows_the_system_theme_and_can_be_switched(run, open_page):
    page = open_page(run.id)
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")
    page.keyboard.press("t")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_hostile_and_chinese_text_stays_text(db, open_page):
    @tool(requires=Related("viewer", "employee:{name}"))
    async def echo(name: str, text: str = HOSTILE, big: int = 2**53 + 1) -> str:
        return text

    async def work():
        calls = call("echo", name="<b>张伟</b>"), ToolCall(name=HOSTILE, arguments=json.dumps({HOSTILE: 1}))
        below = scripted(
            "b", [ModelReply(calls=calls, reasoning=HOSTILE), HOSTILE], tools=[echo], description=HOSTILE
        )
        top = scripted(
            "a",
            [delegate(below, HOSTILE), HOSTILE + "\u202e\U000e0041"],
            delegates=[below],
            instructions=HOSTILE,
        )
        async with office(top, store=db) as app:
            await app.relations.write([("user:<i>", "owner", "employee:<b>张伟</b>")])
            return await app.run(HOSTILE, user=Principal("user:<i>"), session=HOSTILE)

    run = finish(work())
    page = open_page(run.id, "#e1")
    assert page.locator("dd").all_text_contents() == [HOSTILE, HOSTILE + "\\u202e\\ue0041"]
    tags = page.evaluate(
        """() => events.flatMap((event) => {
            select(event);
            document.querySelectorAll("details").forEach((node) => node.ontoggle());
            const filled = document.querySelectorAll(":is(header, #names, #tree, #rows, #detail) *");
            return [...filled].map((node) => node.localName);
        })"""
    )
    assert {"svg", "pre"} <= set(tags)
    assert not set(tags) & {"script", "img", "style", "i"}
    assert page.evaluate("[window.hit, document.scripts.length]") == [None, 2]
    page.goto(page.url.partition("#")[0] + f"#e{seqs(run, 'call.allowed')[0]}")
    expect(page.locator(".call")).to_contain_text("big=9007199254740993")
    assert "employee:<b>张伟</b>" in page.locator(".node title").all_text_contents()
    page.locator("#search").fill("张伟的水费")
    assert page.locator(".row").count() >= 6
    assert open_page.problems == []
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<p>'")
    open_page.problems.clear()


def test_a_run_that_never_started_has_a_page(db, open_page):
    with pytest.raises(Forbidden):
        finish(record(office(clerk(permission="hr:clerk"), store=db), run_id="refused"))
    expect(open_page("refused").locator(".verdict")).to_contain_text("user:ann lacks hr:clerk")


def test_at_ten_thousand_events_the_page_holds_only_what_is_in_view(db, open_page):
    turns = [[call("absent")] * 100] * 98 + [read(77), "Done."]

    async def work():
        async with office(clerk(turns), store=db) as app:
            await app.relations.write(TUPLES)
            return await app.run("Go.", user=ANN)

    run = finish(work())
    assert len(run.events) > 10_000
    page = open_page(run.id)
    page.keyboard.press("p")
    assert selected(page) == seqs(run, "call.denied")[-1]
    assert page.locator("body *").count() < 600
    assert db.with_name("page.html").stat().st_size < 1000 * len(run.events)
