"""The console in Chromium, behind a real OpenID provider, on two replicas that share one address."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from starlette.responses import HTMLResponse

from counterfoil.agents import File, Quoted, call
from counterfoil.orchestrator.web import OIDC, SignIn, service
from tests.browser import crowded_labels
from tests.console.desk import HOSTILE, MIA, PEOPLE, Desk, look, mail, refund, request_path
from tests.gateway.support import real_provider, serving
from tests.models.programs import installed
from tests.servers import free_port
from tests.web.support import listening

pytestmark = pytest.mark.long

playwright = pytest.importorskip("playwright.sync_api", reason="needs Playwright")
expect = playwright.expect
COMMAND = sys.executable, "-m", "counterfoil.orchestrator.cli"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium, as `chromium` on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def issuer(tmp_path_factory):
    with real_provider(tmp_path_factory.mktemp("provider")) as url:
        yield url


@pytest.fixture
def site(browser, issuer, tmp_path):
    """Requests go to the replicas in turn. Any script error or request to another host fails the test."""
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal())

        def enter(manager):
            return stack.enter_context(portal.wrap_async_context_manager(manager))

        async def balance(scope, receive, send):
            await next(replicas)(scope, receive, send)

        url, desk = enter(listening(lambda _: balance)), enter(Desk(store=tmp_path / "log.db").opened())
        client = httpx2.post(f"{issuer}/reg", json={"redirect_uris": [f"{url}/console/callback"]}).json()
        site = SimpleNamespace(url=f"{url}/console", desk=desk, enter=enter, client=client, problems=[])
        site.do = lambda work, *given, **named: portal.call(partial(work, *given, **named))
        site.ask = partial(site.do, desk.ask)

        def start(user=lambda claims: PEOPLE.get(site.signing_in), secret=client["client_secret"], **options):
            nonlocal replicas
            console = SignIn(client["client_id"], secret, **options)
            made = [
                service(desk.app, url=url, authenticate=OIDC(issuer, user=user), console=console)
                for _ in "12"
            ]
            replicas = itertools.cycle(made)

        def sign_in(person, path="", account="ann", **options):
            """The provider has two accounts. This site's `user=` makes any person of them."""
            site.signing_in = person
            page = stack.enter_context(browser.new_context(**options)).new_page()
            page.set_default_timeout(15_000)
            page.on("pageerror", site.problems.append)
            page.on(
                "console", lambda said: "Content Security" in said.text and site.problems.append(said.text)
            )
            page.on(
                "request", lambda sent: sent.url.startswith("http://127.0.0.1:") or site.problems.append(sent)
            )
            page.goto(site.url + path, wait_until="commit")
            page.get_by_role("link", name=account).click()
            page.wait_for_url(f"{site.url}**")
            return page

        replicas, site.start, site.sign_in = None, start, sign_in
        start()
        yield site
    assert site.problems == []


def serious_violations(page):
    page.evaluate(Path(installed("axe", "node_modules/axe-core/axe.min.js")).read_text() + ";0")
    found = page.evaluate("axe.run({ resultTypes: ['violations'], preload: false })")["violations"]
    serious = [each for each in found if each["impact"] in ("serious", "critical")]
    return [(each["id"], each["nodes"][0]["html"], each["nodes"][0]["failureSummary"]) for each in serious]


def test_a_manager_follows_a_link_on_a_phone_signs_in_and_answers(site):
    edited, rejected, approved = site.ask(refund(500)), site.ask(look(), mail()), site.ask(refund(300))
    page = site.sign_in("mia", request_path(edited), viewport={"width": 390, "height": 800})
    page.get_by_role("link", name="Edit first").click()
    page.get_by_label("amount").fill("half")
    page.get_by_role("button", name="Approve with changes").click()
    expect(page.get_by_role("alert")).to_contain_text("Write amount as JSON")
    page.get_by_label("amount").fill("250")
    page.get_by_role("button", name="Approve with changes").click()
    expect(page.get_by_role("status")).to_contain_text("The call was made, and succeeded.")
    for run, button, outcome in (rejected, "Reject", "was not made"), (approved, "Approve", "succeeded"):
        page.get_by_role("link", name="← Approvals").click()
        page.locator("tbody tr").first.click()
        page.get_by_label("Reason").fill("I called the shop.")
        page.get_by_role("button", name=button).click()
        expect(page.get_by_role("status")).to_contain_text(outcome)
        assert page.url == site.url + request_path(run)
    assert site.desk.refunds == [(7, 250, ""), (7, 300, "")]
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_text("You have signed out.")).to_be_visible()
    assert serious_violations(page) == [] and page.request.get(site.url).status == 401


def test_a_run_is_found_followed_live_and_stopped(site):
    site.ask(look(9), prompt="Another.")
    run = site.ask(call("restock"), refund(), prompt="Restock.", submit=True)
    page = site.sign_in("oli", "/runs")
    page.get_by_label("Status").select_option("running")
    page.get_by_role("button", name="Search").click()
    expect(page).to_have_url(f"{site.url}/runs?status=running")
    page.locator("tbody tr").click()
    page.locator("#search").fill("restock")
    expect(page.locator("#status")).to_have_text("running")
    site.do(site.desk.shelves_full.set)
    expect(page.locator("#status")).to_have_text("waiting")
    expect(page.locator(".row", has_text="returned")).to_be_visible()
    expect(page.locator("#search")).to_have_value("restock")
    page.get_by_role("button", name="Stop").click()
    page.get_by_label("Reason").press_sequentially("jk/ not now")
    page.get_by_label("one agent").select_option("g2")
    assert serious_violations(page) == []
    page.get_by_role("button", name="Revoke its grant").click()
    expect(page.locator("#status")).to_have_text("completed")
    expect(page.locator(".row", has_text="by user:oli: jk/ not now")).to_be_visible()
    expect(page.locator("#stop")).to_be_hidden()
    page.goto(f"{site.url}/runs/{site.ask(refund()).id}")
    page.get_by_role("button", name="Stop").click()
    page.get_by_role("button", name="Cancel the whole run").click()
    expect(page.locator("#status")).to_have_text("cancelled")
    assert site.do(site.desk.app.get, run.id).denials[0].reason == "revoked"


LISTS = "/approvals", "/runs", "/calls", "/overview"
QUESTIONS = {
    "/access?user=user&relation=viewer&object=order:7": "user:bob",
    "/access/check?user=user:zed&relation=viewer&object=order:7": "borrows manager from",
    "/access/tools?user=user:ann": "lacks orders:serve",
    "/access/what-if?remove=user:ann+staff+store:harbour": "would change",
    "/access/check?user=ann": "Fill in the relation",
}


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_every_page_is_accessible_and_legible_with_hostile_text_in_it(site, scheme, width):
    page = site.sign_in("oli", color_scheme=scheme, viewport={"width": width, "height": 800})

    def examine(path, saying):
        page.goto(site.url + path)
        expect(page.locator("body")).to_contain_text(saying)
        assert (path, crowded_labels(page), serious_violations(page)) == (path, [], [])
        assert page.evaluate("[window.hit, document.querySelectorAll('[onerror]').length]") == [None, 0]

    for path, saying in zip(
        LISTS, ["Nothing waits", "No runs yet", "No calls yet", "No call was"], strict=True
    ):
        examine(path, saying)
    loan = "user:mia", "user:zed", "manager", "store:harbour"
    site.do(site.desk.app.relations.tenant("north").lend, *loan, expires=timedelta(hours=1))
    answered = site.ask(refund(note=HOSTILE))
    site.do(site.desk.app.approve, answered.id, answered.pending[0].id, by=MIA, reason=HOSTILE)
    site.do(site.desk.app.resume, answered.id)
    prompt = [HOSTILE, Quoted(HOSTILE), File(b"", "text/html", name=HOSTILE)]
    run = site.ask(look(9), call(HOSTILE), mail(HOSTILE + "x" * 90), prompt=prompt, run_id="r" * 128)
    request = request_path(run)
    for path in *LISTS[:3], request, request + "?edit=1", request_path(answered), f"/runs/{run.id}":
        examine(path, "</textarea></script>")
    for path, saying in (QUESTIONS | {"/overview?span=30d": "unknown_tool", "/absent": "Not found"}).items():
        examine(path, saying)


def test_each_refusal_is_a_page_that_says_why(site):
    run = site.ask(refund(), prompt="A private matter.")
    for person, path, saying in [
        ("stranger", f"/runs/{run.id}", "There is no run"),
        ("max", request_path(run), "may not answer this request"),
        ("mia", f"/runs/{run.id}", "needs the permission counterfoil:audit"),
        ("unknown", "", "may not use this service"),
    ]:
        page = site.sign_in(person, path)
        expect(page.get_by_role("alert")).to_contain_text(saying)
        assert "private" not in page.content()
    page = site.sign_in("ada", f"/runs/{run.id}")
    expect(page.locator("#exchange")).to_contain_text("A private matter.")
    assert page.locator("#stop").count() == 0
    assert (
        page.evaluate("fetch(location.pathname + '/cancel', { method: 'POST' }).then((r) => r.status)") == 403
    )
    assert site.do(site.desk.app.get, run.id).status == "waiting"


def test_another_page_can_neither_frame_the_console_nor_send_its_forms_and_a_file_is_only_saved(site):
    run = site.ask(refund(), prompt=["Go.", File(b"<title>hit</title>", "text/html", name="page.html")])
    target = site.url + request_path(run)
    page = site.sign_in("mia", request_path(run))
    with page.expect_download() as download:
        page.evaluate("location.href += '/files/0'")
    assert download.value.suggested_filename == "page.html" and page.url == target
    # It differs only in its port, so the browser sends the cookie.
    form = f'<form method="post" action="{target}"><button name="answer" value="approve">Win</button></form>'
    page.goto(site.enter(listening(lambda _: HTMLResponse(f'<iframe src="{target}"></iframe>{form}'))))
    assert page.frames[1].url.startswith("chrome-error:")
    page.get_by_role("button", name="Win").click()
    expect(page.get_by_role("alert")).to_contain_text("Only the console's own pages")
    assert site.do(site.desk.app.get, run.id).status == "waiting"
    site.problems.clear()  # the browser's word on the frame


def test_a_sign_in_counts_only_in_the_browser_that_began_it_and_with_our_cookie(site):
    site.start(user=None, scopes=["files:read", "files:write"])
    page = site.sign_in(None, "/runs?status=failed#end", account="bob")
    assert page.url == f"{site.url}/runs?status=failed#end"
    expect(page.locator(".person")).to_contain_text("user:bob")
    with httpx2.Client() as other:
        asked = other.get(f"{site.url}/sign-in?page=https://elsewhere.example").headers["location"]
        assert "code_challenge_method=S256" in asked and "nonce=" in asked
        with page.expect_response(re.compile("/console/callback")) as callback:
            page.goto(asked)
        assert callback.value.status == 400
        assert other.get(callback.value.url).headers["location"] == site.url
        again = other.get(f"{site.url}/sign-in").headers["location"]
        used_code = re.sub(r"state=[^&]*", re.search(r"state=[^&]*", again)[0], callback.value.url)
        assert other.get(used_code).status_code == 403
    [cookie] = [each for each in page.context.cookies() if "counterfoil-session" in each["name"]]
    assert cookie["httpOnly"] and cookie["sameSite"] == "Lax"
    for value, status in (cookie["value"], 200), (cookie["value"].swapcase(), 401):
        assert httpx2.get(site.url, cookies={cookie["name"]: value}).status_code == status
    site.start(secret="another secret, of some length")
    assert page.request.get(site.url).status == 401


def test_serve_takes_the_consoles_client_from_its_flags(browser, issuer, tmp_path):
    url = f"http://127.0.0.1:{free_port()}"
    client = httpx2.post(f"{issuer}/reg", json={"redirect_uris": [f"{url}/console/callback"]}).json()
    (tmp_path / "myapp.py").write_text("from tests.console.desk import Desk\napp = Desk(store='log.db').app")
    command = [*COMMAND, "serve", "myapp:app", "--url", url, "--issuer", issuer]
    added = {
        "COUNTERFOIL_CONSOLE_SECRET": client["client_secret"],
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    with (
        serving([*command, "--console-client", client["client_id"]], cwd=tmp_path, env=os.environ | added),
        browser.new_page() as page,
    ):
        page.goto(f"{url}/console", wait_until="commit")
        page.get_by_role("link", name="bob").click()
        expect(page.locator(".person")).to_contain_text("user:bob")


def test_the_commands_link_works_once(site, browser, tmp_path):
    run = site.ask(mail())
    command = [*COMMAND, "console", "--db", "log.db", "--as", "user:oli"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            link = next(line for line in process.stdout if line.startswith("http://127.0.0.1:")).strip()
            home = link.partition("/enter")[0]
            assert [httpx2.get(url).status_code for url in (home, link + "x")] == [401, 403]
            with browser.new_page() as page, browser.new_page() as second:
                page.goto(link)
                expect(page.locator(".stat").first).to_have_text("Runs1")
                second.goto(link)
                expect(second.get_by_role("alert")).to_contain_text("has been used")
                assert second.goto(home).status == 401
                page.goto(home + request_path(run))
                page.get_by_role("button", name="Approve").click()
                expect(page.get_by_role("status")).to_contain_text(f"counterfoil resume {run.id}")
        finally:
            process.terminate()
    assert process.returncode == 0
    assert site.do(site.desk.app.resume, run.id).calls[0].result == "sent"
