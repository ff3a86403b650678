// A relation check as a picture: a box for each name, and an arrow for each tuple or loan.
// The browser lays it out as nested boxes, so no label can cover another.

function arrowsOf(proof) {
  const arrows = new Map();
  function add(kind, from, to, label) {
    const key = [kind, from, to].join(" ");
    if (!arrows.has(key)) arrows.set(key, { kind, from, to, labels: [] });
    arrows.get(key).labels.push(label);
  }
  const addTuple = (kind, holder) => ([subject, relation, to]) => {
    const [name, userset] = subject.split("#"), everyone = name.endsWith(":*");
    if (everyone && kind === "missing" && arrows.has([kind, holder, to].join(" "))) return;
    add(kind, everyone ? holder : name, to, everyone ? `${relation} (everyone)` : userset ? `${userset}: ${relation}` : relation);
  };
  // The user has no tuple for what they borrow. Their way leads through its lenders.
  const borrowed = proof.loans.map(({ borrower, relation, object }) => [borrower, relation, object].join(" "));
  const own = proof.tuples.filter((tuple) => !borrowed.includes(tuple.join(" ")));
  own.forEach(addTuple(proof.allowed ? "proves" : proof.blocked ? "blocks" : "followed", proof.subject));
  proof.lender_tuples.forEach(addTuple("proves", proof.loans[0]?.lender));
  proof.loans.forEach((loan) => add("lent", loan.borrower, loan.lender, `borrows ${loan.relation} from`));
  proof.missing.forEach(addTuple("missing", proof.subject));
  if (!arrows.size && !proof.allowed) add("missing", proof.subject, proof.object, proof.relation);
  return [...arrows.values()];
}

function picture(proof) {
  const arrows = arrowsOf(proof), drawn = new Set();

  // A name, and all that leads to it. A name that comes up again stands alone.
  function branch(name) {
    const inward = drawn.has(name) ? [] : arrows.filter((arrow) => arrow.to === name);
    drawn.add(name);
    const ways = inward.map(({ kind, from, labels }) => {
      const names = [...new Set(labels)], label = kind === "missing" ? "no " + names.join(" or ") : names.join(", ");
      const words = el("span", label);
      words.dataset.to = visible(name);
      return el("div.way", branch(from), el("div.arrow." + kind, words));
    });
    const [type, ...id] = name.split(":"), isEnd = name === proof.subject || name === proof.object;
    const node = el(isEnd ? "div.node.end" : "div.node", el("small", type), el("b", id.join(":")));
    node.title = visible(name);
    return el(ways.length > 1 ? "div.paths.several" : "div.paths", ways.length && el("div.ways", ways), node);
  }

  const drawing = branch(proof.object), frame = el("div.picture", drawing);
  Object.assign(frame, { role: "img", ariaLabel: visible(proof.text) });
  // It runs from left to right where there is room, and otherwise downward.
  let wideWidth = 0;
  const fit = () => frame.classList.toggle("tall", (wideWidth ||= drawing.offsetWidth) > frame.clientWidth);
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(frame);
  queueMicrotask(fit);
  return frame;
}
