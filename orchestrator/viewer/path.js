// A relation check as a picture: the user on the left, the object on the right, a tuple for each arrow.

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, children);
}

function arrowsOf(proof) {
  const arrows = new Map();
  const add = (kind) => ([subject, relation, to]) => {
    const [name, userset] = subject.split("#"), everyone = name.endsWith(":*");
    const from = everyone ? proof.subject : name, key = [kind, from, to].join(" ");
    if (!arrows.has(key)) arrows.set(key, { kind, from, to, labels: [] });
    if (everyone && kind === "missing" && arrows.get(key).labels.length) return;
    arrows.get(key).labels.push(everyone ? `${relation} (everyone)` : userset ? `${userset}: ${relation}` : relation);
  };
  proof.tuples.forEach(add(proof.allowed ? "proves" : proof.blocked ? "blocks" : "followed"));
  proof.missing.forEach(add("missing"));
  if (!arrows.size && !proof.allowed) add("missing")([proof.subject, proof.relation, proof.object]);
  return [...arrows.values()];
}

function picture(proof) {
  const ROW = 58, TALL = 38, arrows = arrowsOf(proof);
  const cut = (text, most) => ([...text].length > most ? [...text].slice(0, most - 1).join("") + "…" : text);
  const wide = (text, each) => [...visible(text)].reduce((sum, c) => sum + (c > "\u2e7f" ? 1.7 : 1) * each, 0);

  // A node's column is its distance from the object. The user gets one of their own.
  const depths = new Map([[proof.object, 0]]);
  for (const [name, depth] of depths) {
    for (const { from, to } of arrows) {
      if (to === name && from !== proof.subject && !depths.has(from)) depths.set(from, depth + 1);
    }
  }
  const last = Math.max(...depths.values()) + 1, columns = Array.from({ length: last + 1 }, () => []);
  const nodeAt = (name, column) => {
    const [type, id = ""] = name.split(":").map((part) => cut(part, 18));
    columns[column].push({ name, type, id, column, row: columns[column].length });
    return columns[column].at(-1);
  };
  const user = nodeAt(proof.subject, 0);
  const nodes = new Map([...depths].map(([name, depth]) => [name, nodeAt(name, last - depth)]));
  const drawn = arrows
    .map((arrow) => ({
      kind: arrow.kind,
      from: arrow.from === proof.subject ? user : nodes.get(arrow.from),
      to: nodes.get(arrow.to),
      text: cut((arrow.kind === "missing" ? "no " : "") + arrow.labels.join(", "), 30),
    }))
    .filter(({ from, to }) => from && to);
  const isStraight = ({ from, to }) => to.column === from.column + 1;

  let x = 1;
  columns.forEach((column, index) => {
    const labels = drawn.filter((arrow) => isStraight(arrow) && arrow.to.column === index);
    x += index && Math.max(44, ...labels.map(({ text }) => wide(text, 6.2) + 24));
    const width = Math.max(52, ...column.flatMap(({ type, id }) => [wide(type, 5.8) + 16, wide(id, 7.4) + 16]));
    column.forEach((node) => Object.assign(node, { x, width, y: 4 + node.row * ROW }));
    x += width;
  });

  // Arrows that skip a column, and second arrows between two nodes, go round underneath.
  let floor = Math.max(...columns.map((column) => column.length)) * ROW - ROW + TALL + 4;
  const taken = new Set();
  const lines = drawn.map((arrow) => {
    const { from, to, kind, text } = arrow, pair = from.name + " " + to.name;
    let d, head, label;
    if (isStraight(arrow) && !taken.has(pair)) {
      const [x1, y1, x2, y2] = [from.x + from.width, from.y + TALL / 2, to.x - 1, to.y + TALL / 2];
      const middle = (x1 + x2) / 2;
      taken.add(pair);
      d = `M${x1} ${y1}C${middle} ${y1} ${middle} ${y2} ${x2 - 6} ${y2}`;
      head = `M${x2} ${y2}l-7 -4v8z`;
      label = { x: middle - 2, y: y1 === y2 ? y1 - 6 : (y1 + y2) / 2 + 4 };
    } else {
      const covered = to.row < columns[to.column].length - 1, side = to.y + TALL - 8;
      const [x1, x2] = [from.x + from.width / 2 - 4, covered ? to.x - 16 : to.x + to.width / 2 + 4];
      const turn = x2 > x1 ? 8 : -8, end = covered ? `V${side + 8}q0 -8 9 -8` : `V${to.y + TALL + 7}`;
      floor += 22;
      d = `M${x1} ${from.y + TALL}V${floor - 8}q0 8 ${turn} 8H${x2 - turn}q${turn} 0 ${turn} -8${end}`;
      head = covered ? `M${to.x - 1} ${side}l-7 -4v8z` : `M${x2} ${to.y + TALL + 1}l-4 7h8z`;
      label = { x: (x1 + x2) / 2, y: floor - 5 };
    }
    return svg("g", { class: "arrow " + kind }, svg("path", { d }), svg("path", { d: head, class: "tip" }), svg("text", label, text));
  });
  const boxes = columns.flat().map(({ name, type, id, x, y, width, column }) =>
    svg("g", { class: column === 0 || column === last ? "node end" : "node" },
      svg("title", {}, name),
      svg("rect", { x, y, width, height: TALL, rx: 6 }),
      svg("text", { x: x + width / 2, y: y + 14, class: "type" }, type),
      svg("text", { x: x + width / 2, y: y + 30 }, id)));
  const size = { viewBox: `0 0 ${x + 1} ${floor + 4}`, width: x + 1, role: "img", "aria-label": proof.text };
  const drawing = svg("svg", size, lines, boxes);
  drawing.style.minWidth = 0.8 * x + "px";
  return el("div.picture", drawing);
}
