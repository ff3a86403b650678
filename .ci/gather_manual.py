"""Copies docs/ to build/manual, from which the site is built.

A page may link to a source file or an example, which a site of docs/ alone would lack. Each of those becomes
a page under source/, and the link is pointed there.
"""

import os
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DOCS, MANUAL = ROOT / "docs", ROOT / "build/manual"
CODE_OR_LINK = re.compile(r"^```.*?^```$|\]\((?!\w+:)([^)#\s]+)", re.MULTILINE | re.DOTALL)
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"
SHOWN_OF_A_FOLDER = {".py", ".fga", ".html", ".js"}


def gather(path: Path) -> Path:
    """Put a file or a folder of the checkout in the manual, with all that it links to, and say where."""
    if path.is_relative_to(DOCS):
        return MANUAL / path.relative_to(DOCS)
    page = MANUAL / "source" / (str(path.relative_to(ROOT)).replace("/", "-").lstrip(".") + ".md")
    if not page.exists():
        page.touch()  # so that pages which link to each other are gathered once
        page.write_text(UNSEARCHED + as_page(path, page), "utf-8")
    return page


def as_page(path: Path, page: Path) -> str:
    if path.suffix == ".md":
        return relinked(path, page)
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_file():
        return title + listing(path)
    readme = path / "README.md"
    files = [file for file in sorted(path.iterdir()) if file.suffix in SHOWN_OF_A_FOLDER]
    opening = relinked(readme, page) if readme.exists() else title
    return opening + "".join(f"\n## {file.name}\n\n{listing(file)}" for file in files)


def listing(file: Path) -> str:
    return f"````{file.suffix[1:]}\n{file.read_text('utf-8')}\n````\n"


def relinked(source: Path, page: Path) -> str:
    def relink(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0]
        target = (source.parent / found[1]).resolve()
        if not target.exists():
            raise SystemExit(f"{source.relative_to(ROOT)} links to {found[1]}, which doesn't exist.")
        return "](" + os.path.relpath(gather(target), page.parent)

    return CODE_OR_LINK.sub(relink, source.read_text("utf-8"))


shutil.rmtree(MANUAL, ignore_errors=True)
shutil.copytree(DOCS, MANUAL)
shutil.copy(ROOT / "orchestrator/web/console/icon.svg", MANUAL / "images")
(MANUAL / "source").mkdir()
for source in DOCS.rglob("*.md"):
    gather(source).write_text(relinked(source, gather(source)), "utf-8")
