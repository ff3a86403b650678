"""What the server refuses, whatever the pages offer."""

import re

import pytest

from counterfoil.agents import DefinitionError, File, call
from counterfoil.orchestrator.web import OIDC, Anonymous, SignIn, service
from counterfoil.orchestrator.web.console.site import PAGES
from tests.console.desk import (
    HOSTILE,
    INSTRUCTIONS,
    NOTE,
    PEOPLE,
    URL,
    by_cookie,
    look,
    mail,
    refund,
    request_path,
    visitor,
    words,
)

pytestmark = pytest.mark.anyio
PAGE = File(b"<script>window.hit=1</script>", "text/html", name='a"\r\nX-Evil: 1 页.html')
FORM = {"answer": "approve", "grant": "g2"}


@pytest.fixture
async def run(desk):
    return await desk.ask(look(), look(9), refund(), prompt=["A private matter.", PAGE])


def routes(run_id, call_id):
    """Every one, so that a new page can't be left out."""
    for method, path, _ in PAGES:
        yield method, path.replace("{number:int}", "0").format(run=run_id, call=call_id)


async def send(client, method, path, **options):
    return await client.request(method, path, data=FORM if method == "POST" else None, **options)


async def test_no_page_opens_without_a_sign_in_or_can_be_framed(desk, run):
    for method, path in routes(run.id, run.pending[0].id):
        response = await send(visitor(desk.app, "nobody"), method, path)
        assert response.status_code == 401 and "private" not in response.text
    oli = visitor(desk.app, "oli")
    for method, path in [*routes(run.id, run.pending[0].id), ("GET", "/absent"), ("GET", "/assets/run.js")]:
        policy = (await send(oli, method, path)).headers["content-security-policy"]
        assert "frame-ancestors 'none'" in policy and "default-src 'none'" in policy
        assert not re.search(r"unsafe|\*|https?:", policy)


async def test_another_tenants_run_is_as_one_that_does_not_exist(desk, run):
    call_id = run.pending[0].id
    for person in "stranger", "namesake":
        other = visitor(desk.app, person)
        for (method, path), (_, absent) in zip(
            routes(run.id, call_id), routes("absent", call_id), strict=True
        ):
            response = await send(other, method, path, params={"tenant": "north"})
            assert "private" not in response.text
            if run.id in path:
                assert response.status_code == 404
                assert response.text.replace(run.id, "absent") == (await send(other, method, absent)).text
            else:
                assert run.id not in response.text
        for path in f"/runs?before={run.id}", f"/approvals?after={run.id}/{call_id}":
            assert (await other.get(path)).status_code == 404
    stranger = visitor(desk.app, "stranger")
    assert "Runs 0 Calls allowed 0" in words(await stranger.get("/overview"))
    assert "in 0 runs" in words(await stranger.get("/access/what-if?without=orders:serve"))
    assert (await desk.app.get(run.id)).events == run.events


async def test_others_runs_and_the_auditors_pages_need_the_audit_permission(desk, run):
    bob, ada = visitor(desk.app, "bob"), visitor(desk.app, "ada")
    paths = [path for method, path in routes(run.id, "") if method == "GET" and not path.startswith("/appr")]
    for path in {*paths, "/runs?user=user:ann", "/calls?user=user:ann"} - {"", "/", "/runs", "/calls"}:
        refused = await bob.get(path)
        assert refused.status_code == 403 and "counterfoil:audit" in refused.text
        assert (await ada.get(path)).status_code == 200
    for path in "/runs", "/calls", "/calls?object=order:7":
        assert run.id not in (await bob.get(path)).text and run.id in (await ada.get(path)).text


async def test_a_user_sees_their_own_run_without_what_is_for_operators(desk, run):
    paths = f"/runs/{run.id}", f"/runs/{run.id}/data", "/calls"
    own, audited = [
        "".join([(await visitor(desk.app, who).get(path)).text for path in paths]) for who in ("ann", "ada")
    ]
    assert "A private matter." in own and "get_order(order_id=9) · relation" in own
    for internal in INSTRUCTIONS, NOTE, "store:airport", "is not viewer of":
        assert internal in audited and internal not in own


@pytest.mark.parametrize("action", ["cancel", "revoke"])
async def test_stopping_anothers_run_needs_the_operate_permission(desk, action):
    for allowed in "oli", "ann":
        run = await desk.ask(refund())
        path, form = f"/runs/{run.id}/{action}", {"grant": "g2", "reason": "Wrong order."}
        for person in "ada", "mia", "bob":
            refused = await visitor(desk.app, person).post(path, data=form)
            assert refused.status_code == 403 and "counterfoil:operate" in refused.text
        assert (await visitor(desk.app, allowed).post(path, data=form)).status_code == 200
        stopped = await desk.app.wait(run.id)
        assert stopped.status == {"cancel": "cancelled", "revoke": "completed"}[action]
        command = stopped.events[len(run.events)]
        assert (command.by, command.reason, desk.refunds) == (PEOPLE[allowed].id, "Wrong order.", [])


@pytest.mark.parametrize("origin", ["https://chat.example.com", "http://127.0.0.1:8001", "null", None])
async def test_a_form_from_any_other_page_is_refused(desk, run, origin):
    oli = visitor(desk.app, "oli", origins=["https://chat.example.com"])
    oli.headers = {"Origin": origin} if origin else {}
    for method, path in routes(run.id, run.pending[0].id):
        if method == "POST":
            assert (await send(oli, method, path)).status_code == 403
            await oli.get(path, params=FORM)
    assert (await desk.app.get(run.id)).events == run.events


async def test_an_uploaded_file_is_never_served_as_a_page(desk, run):
    for person, path in ("mia", request_path(run)), ("ann", f"/runs/{run.id}"):
        client = visitor(desk.app, person)
        response = await client.get(f"{path}/files/0")
        assert response.content == await PAGE.read() and "x-evil" not in response.headers
        assert response.headers["content-type"] == "application/octet-stream"
        assert response.headers["x-content-type-options"] == "nosniff"
        assert response.headers["content-disposition"].startswith("attachment; filename*=UTF-8''a%22%0D%0A")
        assert response.headers["content-security-policy"].startswith("sandbox")
        assert (await client.get(f"{path}/files/1")).status_code == 404
    assert (await visitor(desk.app, "max").get(f"{request_path(run)}/files/0")).status_code == 403


async def test_hostile_text_in_any_field_is_text_and_no_error_of_ours(desk):
    calls = call(HOSTILE, **{HOSTILE: HOSTILE}), refund(5, note=HOSTILE), mail(HOSTILE + "@x")
    run = await desk.ask(*calls, prompt=[HOSTILE, File(b"", "text/html", name=HOSTILE)], session=HOSTILE)
    oli, question = visitor(desk.app, "oli"), {"user": "user:ann", "relation": "viewer", "object": "order:7"}
    responses = [await oli.get(path) for method, path in routes(run.id, run.pending[0].id) if method == "GET"]
    responses.append(await oli.get(request_path(run), params={"edit": 1}))
    responses.append(await oli.post(request_path(run), data={"answer": "reject", "reason": HOSTILE}))
    for path, usual, names in [
        ("/approvals", {}, "after"),
        ("/runs", {}, "user agent tool session status had since before"),
        ("/calls", {}, "object reason verdict until before"),
        ("/access", question | {"object": "order"}, "user relation object params"),
        ("/access/check", question, "user relation object params"),
        ("/access/tools", question, "user permissions"),
        ("/access/what-if", {"without": "orders:serve"}, "add remove without user runs"),
        ("/overview", {}, "span"),
    ]:
        for name in names.split():
            for text in HOSTILE, "user:<img>\0 <img> order:<img>":
                responses.append(await oli.get(path, params=usual | {name: text}))
    for response in responses:
        assert response.status_code < 500, response.url
        page = re.sub(
            r'<img src="/console/assets|<script (defer|type="application/json")[^<]*', "", response.text
        )
        if response.headers["content-type"].startswith("text/html"):
            assert not re.search("<img|<script|\u202e|\0|onerror='", page), response.url


async def test_the_limits_on_requests_hold_for_the_console(desk, run):
    mia = visitor(desk.app, "mia", max_body_bytes=100, requests_per_minute=2)
    assert (await mia.post(request_path(run), data=FORM | {"reason": "x" * 100})).status_code == 413
    assert (await mia.post(request_path(run), content=b"answer=approve&reason=%ff")).status_code == 400
    assert (await mia.get("/approvals")).status_code == 429


@pytest.mark.parametrize(
    ("authenticate", "console", "message"),
    [
        (Anonymous(), True, "an agent could approve itself"),
        (OIDC("https://id.example.com"), True, "SignIn"),
        (by_cookie, SignIn("console", "s" * 32), "True with your own"),
    ],
)
async def test_a_console_that_could_not_tell_people_from_agents_is_refused(
    desk, authenticate, console, message
):
    with pytest.raises(DefinitionError, match=message):
        service(desk.app, url=URL, authenticate=authenticate, console=console)
