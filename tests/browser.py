"""What a page looks like, asked of the browser."""

_CROWDED_LABELS = """async () => {
    for (const _ of "123") await new Promise(requestAnimationFrame);
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), shown = [], found = [];
    while (walker.nextNode()) {
        const node = walker.currentNode, parent = node.parentElement, words = node.data.trim().slice(0, 60);
        if (!words || !parent.checkVisibility() || parent.closest(".unseen")) continue;
        const range = document.createRange();
        range.selectNodeContents(node);
        for (let { left, right, top, bottom } of range.getClientRects()) {
            for (let box = parent; box; box = box.parentElement) {
                const style = getComputedStyle(box), edge = box.getBoundingClientRect();
                if (style.overflowX === "visible" && box !== document.documentElement) continue;
                const isCut = left < edge.left - 1 || right > edge.right + 1;
                if (isCut && style.textOverflow !== "ellipsis") found.push(`cut off: ${words}`);
                [left, right] = [Math.max(left, edge.left), Math.min(right, edge.right)];
                if (style.overflowY !== "visible") {
                    [top, bottom] = [Math.max(top, edge.top), Math.min(bottom, edge.bottom)];
                }
                if (left >= right) break;
            }
            shown.push({ node, words, left, right, top, bottom });
        }
    }
    shown.forEach((a, index) => shown.slice(index + 1).forEach((b) => {
        const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
        if (a.node !== b.node && across > 1 && down > 4) found.push(`${a.words} overlaps ${b.words}`);
    }));
    return found;
}"""


def crowded_labels(page):
    """The texts that lie on one another, or that leave their box or the screen with no ellipsis to say so."""
    return page.evaluate(_CROWDED_LABELS)
