"""The examples in the README and the manual run, and their links lead somewhere."""

import ast
import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SLOW_TO_IMPORT = {"frameworks.md"}


@pytest.mark.anyio
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.long] if page.name in SLOW_TO_IMPORT else [])
        for page in PAGES
        if BLOCK.search(page.read_text())
    ],
)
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
