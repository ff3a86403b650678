"use strict";
// Shared with the console. A run's text reaches the page through `fill` alone, and only ever as text nodes.

const byId = (id) => document.getElementById(id);

// Control characters, and those that reorder what is around them or that only a model would see.
const UNSAFE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff\u{e0000}-\u{e007f}]/gu;
const visible = (text) => text.replace(UNSAFE, (c) => "\\u" + c.codePointAt(0).toString(16).padStart(4, "0"));

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) node.append(child);
    else if (child) node.append(visible(String(child)));
  }
  return node;
}

// el("span.chip.denied", ...children)
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.className = classes.join(" ");
  return fill(node, children);
}

const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
const clock = (at) => new Date(Math.round(at * 1000)).toISOString().replace("T", " ");

function duration(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"], [0.001, "ms"]];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? units.at(-1);
  return `${+(seconds / size).toFixed(unit === "ms" ? 1 : 2)} ${unit}`;
}
