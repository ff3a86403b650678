"""The page, in headless Chromium."""

import asyncio
import html
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from counterfoil.agents import (
    Agent,
    ModelError,
    ModelReply,
    Related,
    SendBack,
    ToolCall,
    ask,
    call,
    delegate,
    tool,
)
from counterfoil.agents.testing import ScriptedModel
from counterfoil.credentials import OneOf, Principal
from counterfoil.orchestrator import Forbidden
from tests.browser import crowded_labels
from tests.incidents.support import (
    ANN,
    BOSS,
    MIA,
    TUPLES,
    clerk,
    cli,
    office,
    pay,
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


def nodes(page):
    return page.locator(".node").evaluate_all("(nodes) => nodes.map((node) => node.title)")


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


def test_the_page_works_in_a_notebooks_frame(run, open_page, db):
    page, notebook = open_page(run.id), db.with_name("notebook.html")
    source = html.escape(db.with_name("page.html").read_text())
    notebook.write_text(f'<iframe srcdoc="{source}" sandbox="allow-scripts" width=1200 height=800></iframe>')
    page.goto(notebook.as_uri())
    frame = page.frame_locator("iframe")
    expect(frame.locator(".verdict")).to_contain_text("employee_id must be")


def test_an_event_shows_the_grants_the_path_and_what_the_model_saw(run, open_page):
    page = open_page(run.id, f"#e{seqs(run, 'call.allowed')[0]}")
    assert page.locator("#names span").all_inner_texts() == ["supervisor", "clerk"]
    assert page.locator(".gave").first.inner_text() == "without pay_bonus"
    assert nodes(page) == ["user:mia", "department:sales", "employee:42"]
    assert page.locator(".arrow.proves").all_text_contents() == ["manager", "department"]
    assert page.locator(".message .role").all_inner_texts() == ["system", "user", "assistant", "tool"]
    assert page.locator(".tools summary code").all_inner_texts() == ["get_salary"]
    expect(page.locator(".hidden")).to_contain_text("scope: grant g2 does not hold pay_bonus")
    page.keyboard.press("n")
    assert page.locator(".arrow.missing").all_text_contents() == ["no manager or member", "no owner"]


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
    assert page.locator("#exchange dd").all_text_contents() == [HOSTILE, HOSTILE + "\\u202e\\ue0041"]
    tags = page.evaluate(
        """() => events.flatMap((event) => {
            select(event);
            document.querySelectorAll("details").forEach((node) => node.ontoggle());
            const filled = document.querySelectorAll(":is(header, #names, #tree, #rows, #detail) *");
            return [...filled].map((node) => node.localName);
        })"""
    )
    assert {"figure", "pre"} <= set(tags)
    assert not set(tags) & {"script", "img", "style", "svg", "i"}
    assert page.evaluate("[window.hit, document.scripts.length]") == [None, 2]
    page.goto(page.url.partition("#")[0] + f"#e{seqs(run, 'call.allowed')[0]}")
    expect(page.locator(".call")).to_contain_text("big=9007199254740993")
    assert "employee:<b>张伟</b>" in nodes(page)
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


def test_a_lent_relation_is_drawn_through_its_lenders(db, open_page):
    async def work():
        async with office(clerk([read(42), "Done."]), store=db) as app:
            await app.relations.write(TUPLES)
            what = {"relation": "manager", "object": "department:sales", "expires": timedelta(hours=1)}
            await app.relations.lend("user:mia", "user:zed", depth=1, **what)
            await app.relations.lend("user:zed", "user:bob", **what)
            return await app.run("Go.", user=Principal("user:bob", ANN.permissions))

    run = finish(work())
    page = open_page(run.id, f"#e{seqs(run, 'call.allowed')[0]}")
    assert nodes(page) == ["user:bob", "user:zed", "user:mia", "department:sales", "employee:42"]
    assert page.locator(".arrow.lent").all_text_contents() == ["borrows manager from"] * 2
    assert page.locator(".arrow.proves").all_text_contents() == ["manager", "department"]


@pytest.fixture
def approved(db):
    """Ann tries to answer, and may not. Then the boss approves."""

    async def work():
        async with office(clerk([pay(500), "Paid."]), store=db) as app:
            await app.relations.write(TUPLES)
            run = await app.run("Pay.", user=MIA)
            with pytest.raises(Forbidden):
                await app.approve(run.id, run.pending[0].id, by=ANN)
            await app.approve(run.id, run.pending[0].id, by=BOSS, reason="Well earned.")
            return await app.resume(run.id)

    return finish(work())


def test_a_refused_approver_is_not_an_agents_denial(approved, open_page):
    page = open_page(approved.id)
    assert "answer refused" in page.locator(".row .title").all_inner_texts()
    expect(page.locator("#denials")).to_contain_text("0 denials")
    assert page.locator(".hop .badge, .row.denied").count() == 0


def test_each_event_of_an_approval_shows_all_its_facts(approved, open_page):
    for kind in "approval.requested", "approval.refused", "call.returned":
        page = open_page(approved.id, f"#e{seqs(approved, kind)[0]}")
        names, texts = (page.locator(f".facts {part}").all_inner_texts() for part in ("dt", "dd > span"))
        facts = dict(zip(names, texts, strict=True))
        assert facts.pop("Expires").endswith(" UTC")
        assert facts == {
            "Asked": "pay_bonus(employee_id=42, amount=500), for user:mia",
            "Why it waits": 'It runs unasked only if "amount" is at most 100.',
            "Who may answer": "A holder of hr:approve, other than the requester",
            "Refused answer": "by user:ann: user:ann lacks hr:approve",
            "Approved": "by user:boss: Well earned.",
            "Started": "pay_bonus(employee_id=42, amount=500)",
            "Outcome": "it succeeded",
        }


def test_a_failed_run_opens_at_its_failure_and_a_waiting_one_at_its_request(db, open_page):
    def reply(request):
        if request.turn:
            raise ModelError("The key was refused.")
        return read(77)

    failed = finish(record(office(Agent("clerk", tools=clerk().tools, model=ScriptedModel(reply)), store=db)))
    assert failed.denials and selected(open_page(failed.id)) == seqs(failed, "model.failed")[0]
    waiting = finish(record(office(clerk([read(77), pay(500)]), store=db), MIA))
    assert selected(open_page(waiting.id)) == seqs(waiting, "approval.requested")[0]


def test_a_time_limit_reads_as_one_that_was_set(db, open_page):
    run = finish(record(office(supervisor(clerk(), asking={"ttl": 60}), store=db)))
    limit = open_page(run.id).locator(".gave")
    assert limit.all_inner_texts() == ["under a time limit"]
    assert limit.evaluate("(node) => getComputedStyle(node, '::before').content") == '"•"'


@pytest.fixture
def wordy(db):
    """The second run of a session. Its tool's result is long, and has quotes and backslashes at the end."""

    @tool(requires=Related("viewer", "employee:{employee_id}"))
    async def note(employee_id: int, path: str) -> str:
        return "filler " * 2000 + 'she said "stop" at D:\\share\\new'

    def reply(request):
        if request.messages[-1].content != "Second.":
            return "Noted."
        return call("note", employee_id=42, path="x" * 300 + ' "C:\\temp"')

    async def work():
        agent = Agent(
            "clerk", instructions="Never mention walruses.", tools=[note], model=ScriptedModel(reply)
        )
        async with office(agent, store=db) as app:
            await app.relations.write(TUPLES)
            for prompt in "My parrot is ill.", "Well?", "And?", "Second.":
                run = await app.run(prompt, user=MIA, session="s")
            return run

    return finish(work())


def test_search_finds_and_marks_whatever_the_page_can_show(wordy, open_page):
    page = open_page(wordy.id)
    for words, title in {
        'said "stop" at D:\\share\\new': "returned",
        '"C:\\temp"': "model replied",
        "walruses": "model asked",
        "parrot": "model asked",
        "user:mia manager department:sales": "allowed",
    }.items():
        page.locator("#search").fill(words.upper())
        assert page.locator(".row .title").first.inner_text() == title
        assert page.locator(".row mark").first.inner_text() == words
        page.locator(".row").first.click()
        expect(page.locator("#detail mark").first).to_be_visible()
    page.keyboard.press("Escape")
    assert page.locator("mark").count() == 0


def test_show_all_keeps_the_keyboards_focus(wordy, open_page):
    page = open_page(wordy.id, f"#e{seqs(wordy, 'model.requested')[1]}")
    for name, revealed in ("Show all", "D:"), ("earlier messages", "parrot"):
        page.get_by_role("button", name=name).press("Enter")
        expect(page.locator("#detail :focus")).to_contain_text(revealed)


@pytest.mark.parametrize("width", [360, 768, 1440])
def test_long_names_neither_overlap_nor_are_cut_off(db, open_page, width):
    uuid, name = (
        "0b9e6c1e-5f0a-4c57-9d3b-7f1a2c8e4d60",
        "accounts_payable_reconciliation_specialist_emea_region",
    )
    user = Principal(f"user:{uuid}", ANN.permissions, "north-atlantic-holdings")

    @tool(name=f"look_up_{name}"[:64], requires=Related("viewer", "employee:{path}"))
    async def look_up(path: str) -> str:
        return "found"

    async def work():
        paths = [f"europe/offices/2030/quarterly-reports/{end}" for end in (uuid, "other")]
        below = scripted(name, [*(call(look_up, path=path) for path in paths), "Done."], tools=[look_up])
        async with office(supervisor(below, asking={"ttl": 60}), store=db) as app:
            await app.relations.tenant(user.tenant).write(
                [(user.id, "manager", f"department:{uuid}")]
                + [(f"department:{uuid}", "department", f"employee:{paths[0]}")]
                + [(f"department:{n}{uuid}", "department", f"employee:{paths[1]}") for n in range(3)]
            )
            return await app.run("Go.", user=user, run_id=uuid * 3, session=uuid)

    run = finish(work())
    page = open_page(run.id)
    page.set_viewport_size({"width": width, "height": 800})
    for kind in "call.allowed", "call.denied":
        page.evaluate(f"select(events[{seqs(run, kind)[0] - 1}])")
        assert uuid in page.locator(".node b").all_inner_texts()
        assert crowded_labels(page) == []


def test_each_request_of_a_long_conversation_shows_the_messages_that_were_sent(db, open_page):
    """With imported history, a fallback, a question, summaries, a check, an edited approval and a fork."""

    def down(request):
        raise ModelError("It is down.")

    def polite(message, ctx):
        if message.content == "No.":
            raise SendBack("Be polite.")

    turns = [ask("Whose?"), *([f"Step {n}. " * 30, read(42)] for n in range(4)), pay(500), "No.", "Paid."]
    model = ScriptedModel(lambda request: turns.pop(0) if request.tools and turns else "In short.")
    options = {"asks": True, "checks": [polite], "max_history_tokens": 400}
    agent = Agent("clerk", tools=clerk().tools, model=[ScriptedModel(down), model], **options)
    history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]

    async def work():
        async with office(agent, store=db) as app:
            await app.relations.write(TUPLES)
            run = await app.run("Pay.", user=MIA, history=history)
            await app.answer(run.id, run.questions[0].id, "Employee 42.", by=MIA)
            [request] = (await app.resume(run.id)).pending
            await app.approve(run.id, request.id, by=BOSS, arguments={"amount": 250})
            return await app.resume(run.id), [*model.requests], await app.fork(run.id, dry=True)

    run, requests, fork = finish(work())
    page = open_page(run.id)
    shown = page.evaluate(
        """() => events.flatMap((event) => {
            select(event);
            [...document.querySelectorAll(".messages > .more")].forEach((more) => more.click());
            const messages = [...document.querySelectorAll(".messages .message > div")];
            return event.saw ? [messages.map((node) => node.textContent)] : [];
        })"""
    )
    for texts, request in zip(shown[1:], requests, strict=True):
        for text, message in zip(texts, request.messages, strict=True):
            assert text.startswith(message.content)
    titles = set(page.evaluate("events.map((event) => event.title)"))
    assert {"model fallback", "asks the user", "user answers", "summarized", "check failed"} <= titles
    page.evaluate(f"select(events[{seqs(run, 'approval.requested')[0] - 1}])")
    expect(page.locator(".facts")).to_contain_text("amount=500), for user:mia")
    expect(page.locator(".facts")).to_contain_text("Changed topay_bonus(employee_id=42, amount=250)")
    expect(open_page(fork.id).locator("#heading")).to_contain_text("dry: no tool runs")
