"""A sorted map of text to text that never changes, kept as pages of lines in a B-tree.

A million tuples as dicts and lists are millions of objects. The garbage collector stops every thread while
it walks them, and so does growing or freeing a dict of that size. As pages they are thousands of strings,
and storing or loading them needs no parsing. An update copies only the pages that it touches.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple, TypeAlias

PAGE_CHARACTERS = 1024
BRANCH_CHILDREN = 32

Page: TypeAlias = str
"""A line break, and then lines of `key<tab>value<line break>`. No key has a character below the space."""
_EMPTY_PAGE = "\n"


class _Branch(NamedTuple):
    keys: tuple[str, ...]  # the first key in each child
    children: "tuple[_Branch | Page, ...]"


_Node: TypeAlias = _Branch | Page
Update: TypeAlias = tuple[str, str | None]
_KEY = itemgetter(0)


class SortedLines:
    __slots__ = ("_root",)

    def __init__(self, nodes: Sequence[_Node] = ()) -> None:
        """`nodes` are in order, such as the results of `nodes_of`."""
        while len(nodes) > 1:
            nodes = _branches([*map(_first_key, nodes)], nodes)
        self._root = nodes[0] if nodes else _EMPTY_PAGE

    def get(self, key: str) -> str | None:
        node = self._root
        while not isinstance(node, str):
            keys, children = node
            node = children[bisect_right(keys, key, 1) - 1]
        start = node.find(f"\n{key}\t")
        if start < 0:
            return None
        start += len(key) + 2
        return node[start : node.index("\n", start)]

    def scan(self, prefix: str, start: str = "") -> Iterator[tuple[str, str]]:
        """What follows `prefix` in each key that has it, with the value. It begins at `prefix + start`."""
        first, length = prefix + start, len(prefix)
        for page in _pages_from(self._root, first):
            lines = page.split("\n")[1:-1]
            for line in lines[bisect_left(lines, first) :]:
                if not line.startswith(prefix):
                    return
                rest, _, value = line[length:].partition("\t")
                yield rest, value

    def updated(self, updates: Sequence[Update]) -> "SortedLines":
        """`updates` are sorted, and name each key once. A value of None removes its key."""
        return SortedLines(_updated(self._root, updates))

    def texts(self, characters: int) -> Iterator[str]:
        """All the lines, in pieces of about this size."""
        pages: list[str] = []
        size = 0
        for page in _pages_from(self._root, ""):
            pages.append(page[1:])
            size += len(page)
            if size >= characters:
                yield "".join(pages)
                pages, size = [], 0
        if text := "".join(pages):
            yield text


def nodes_of(text: str) -> Sequence[_Node]:
    """One of `SortedLines.texts`, as part of a tree again."""
    pages = _pages(_EMPTY_PAGE + text)
    return _branches([*map(_first_key, pages)], pages)


def _first_key(node: _Node) -> str:
    return node[1 : node.index("\t")] if isinstance(node, str) else node.keys[0]


def _pages_from(root: _Node, key: str) -> Iterator[Page]:
    """The page where `key` belongs, and all that follow it."""
    above: list[tuple[tuple[_Node, ...], int]] = []  # each branch's children, and which of them is next
    node = root
    while True:
        while not isinstance(node, str):
            keys, children = node
            index = bisect_right(keys, key, 1) - 1
            above.append((children, index + 1))
            node = children[index]
        yield node
        while above and above[-1][1] == len(above[-1][0]):
            above.pop()
        if not above:
            return
        children, index = above.pop()
        above.append((children, index + 1))
        node = children[index]


def _updated(node: _Node, updates: Sequence[Update]) -> Sequence[_Node]:
    """The nodes that take this one's place: none if it became empty, and several if it became too large."""
    if isinstance(node, str):
        return _pages(_updated_text(node, updates))
    keys, children = list(node.keys), list(node.children)
    end = len(updates)
    while end:  # from the right, so that a child that splits moves none of those that are still to come
        index = bisect_right(node.keys, updates[end - 1][0], 1) - 1
        start = bisect_left(updates, keys[index], 0, end, key=_KEY) if index else 0
        replacements = _updated(children[index], updates[start:end])
        children[index : index + 1] = replacements
        keys[index : index + 1] = map(_first_key, replacements)
        end = start
    return _branches(keys, children)


def _updated_text(page: Page, updates: Iterable[Update]) -> str:
    lines = page.split("\n")[1:-1]
    for key, value in updates:
        opening = key + "\t"
        index = bisect_left(lines, opening)
        if index < len(lines) and lines[index].startswith(opening):
            del lines[index]
        if value is not None:
            lines.insert(index, opening + value)
    return "\n".join(["", *lines, ""])


def _pages(text: str) -> list[Page]:
    """Cut at line breaks. A page may grow to twice its size before it is cut."""
    pages, start = [], 0
    while len(text) - start > 2 * PAGE_CHARACTERS:
        end = text.index("\n", start + PAGE_CHARACTERS)
        pages.append(text[start : end + 1])
        start = end
    if text[start:] != _EMPTY_PAGE:
        pages.append(text[start:])
    return pages


def _branches(keys: Sequence[str], children: Sequence[_Node]) -> list[_Node]:
    """As with pages, a branch may grow to twice its size before it is cut."""
    size = BRANCH_CHILDREN if len(children) > 2 * BRANCH_CHILDREN else 2 * BRANCH_CHILDREN
    return [
        _Branch(tuple(keys[start : start + size]), tuple(children[start : start + size]))
        for start in range(0, len(children), size)
    ]
