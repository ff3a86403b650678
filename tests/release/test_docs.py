"""The examples in the README and the manual run, and their links lead somewhere."""

import ast
import inspect
import re
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import anyio
import pytest

from counterfoil.orchestrator.web import OIDC, service
from tests.release.walkthrough import Reader, save_files
from tests.web.support import Provider, connected, listening, post

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
NOTEBOOK = DOCS / "recipes/notebook.md"
WALKTHROUGHS = [page for page in PAGES if re.search(r"^```py\b", page.read_text(), re.MULTILINE)]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name)
        for page in PAGES
        if BLOCK.search(page.read_text()) and page != NOTEBOOK
    ],
)
@pytest.mark.long
async def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, text = ModuleType("example"), page.read_text()
    monkeypatch.setitem(sys.modules, "example", module)
    for block in BLOCK.finditer(text):
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        outcome = eval(compile(source, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
        if inspect.iscoroutine(outcome):
            await outcome
    if "main" in vars(module):  # a whole program, which has not run since it was only imported
        await module.main()


@pytest.mark.long
@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", WALKTHROUGHS, ids=lambda page: page.name)
def test_a_walkthrough_goes_as_it_says(page, tmp_path):
    with Reader(tmp_path) as reader:
        assert reader.follow(page) == page.read_text().count("\n$ ") > 0


@pytest.mark.long
def test_the_notebook_runs_in_a_real_kernel(tmp_path):
    import nbclient
    from nbformat.v4 import new_code_cell, new_notebook

    cells = BLOCK.findall(NOTEBOOK.read_text())
    notebook = new_notebook(cells=[new_code_cell(cell) for cell in [*cells, cells[0], "len(app.runs())"]])
    nbclient.execute(notebook, cwd=tmp_path)
    waiting, answer, frame, runs = [output["data"] for cell in notebook.cells for output in cell.outputs]
    assert waiting["text/plain"] == "[('refund', {'order_id': 7})]"
    assert answer["text/plain"] == "'Refunded.'"
    assert "Refund order 7." in frame["text/html"]
    assert runs["text/plain"] == "1"


@pytest.mark.long
@pytest.mark.anyio
async def test_the_recipe_cuts_off_one_client_of_a_real_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_files(DOCS / "recipes/cut-off.md", tmp_path)
    shop, provider = SimpleNamespace(**runpy.run_path("shop.py")), Provider()
    switches = "agent:cashier", "client:editor", "client:other"
    sign_in = {"roles": ["order:refund"]}
    async with listening(provider.app) as issuer, shop.app as app:
        authenticate = OIDC(issuer, user=shop.user_of)
        async with listening(lambda url: service(app, url=url, authenticate=authenticate)) as url:
            editor, other = (
                provider.token(f"{url}/mcp", client_id=name, **sign_in) for name in ("editor", "other")
            )
            await app.relations.write([("user:*", "enabled", name) for name in switches])
            async with connected(f"{url}/mcp", editor) as client:
                assert not (await client.call_tool("refund", {"order_id": 7})).is_error

            await anyio.run_process([sys.executable, "stop_client.py"])

            assert (await post(f"{url}/mcp", editor)).status_code == 403
            assert [run.status for run in await app.runs(client="editor")] == ["cancelled"]
            async with connected(f"{url}/mcp", other) as client:
                assert not (await client.call_tool("refund", {"order_id": 7})).is_error


def test_every_page_is_in_the_sites_navigation_and_on_its_first_page():
    pages = sorted(str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md"))
    assert sorted(re.findall(r"\S+\.md$", (ROOT / "mkdocs.yml").read_text(), re.MULTILINE)) == pages
    assert {"index.md", *re.findall(r"\]\((\S+\.md)\)", (DOCS / "index.md").read_text())} == set(pages)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page",
    [*PAGES, ROOT / "CONTRIBUTING.md", *ROOT.glob("examples/*/README.md")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"
