// The selected event: why it went as it did, and what the model saw.

const LAST_MESSAGES = 4, MORE_MESSAGES = 200, LONG_TEXT = 3000;

// The button that was pressed is gone, so the keyboard goes on from what it revealed.
function reveal(node) {
  highlight(node);
  node.tabIndex = -1;
  node.focus({ preventScroll: true });
}

// A long text would hold up every key press, so its rest waits until it is asked for.
function text(name, content) {
  if (content.length <= LONG_TEXT) return el(name, content);
  const more = el("button.more", `Show all ${count(content.length, "character")}`);
  const start = Math.max(0, (sought ? content.search(sought) : 0) - LONG_TEXT / 2);
  const node = el(name, start && "…", content.slice(start, start + LONG_TEXT) + "… ", more);
  more.onclick = () => reveal(fill(node, content));
  return node;
}

function fold(summary, content, open = false) {
  const node = el("details", el("summary", summary));
  const expand = () => node.children.length === 1 && highlight(node.appendChild(el("div", content())));
  node.ontoggle = expand;
  if (open) expand((node.open = true));
  return node;
}

const section = (title, ...content) => el("section", title.length && el("h3", title), content);
const mark = (passed) => (passed === null ? el("b.mark", "–") : passed ? el("b.mark.yes", "✓") : el("b.mark.no", "✕"));
const check = (passed, name, content) =>
  el(passed === null ? "div.check.dim" : "div.check", mark(passed), el("span.name", name), el("div", content));
const note = (name, content) => el("div.check", el("span"), el("span.name", name), el("div", content));

function whyOf(why) {
  const pairs = why.arguments.map(([name, value], index) => [index && ", ", el("span.dim", name + "="), text("span", value)]);
  const chain = el("div.chain", why.grants.map((grant, index) => [
    index && el("span.dim", "→"),
    el(grant.holds ? "span.chip" : "span.chip.denied", grant.agent, el("small", grant.grant),
      !grant.holds && " lacks it", grant.limits.map((limit) => el("em", limit))),
  ]));
  const shownChecks = why.checks > why.relations.length ? `; the last ${why.relations.length} of ${why.checks} checks` : "";
  return [
    el("div.call", why.tool ?? "run", "(", pairs, ")"),
    why.reason && el("div.verdict", el("b", why.reason), text("span", why.detail),
      why.told && el("small", "The model was told: ", why.told)),
    el("div.checks",
      why.checklist.map((item) => check(item.passed, item.kind.replaceAll("_", " "), text("span", item.detail))),
      why.grants.length && note("grants", chain),
      why.checks && note("graph", el("span.dim", `at revision ${why.revision}${shownChecks}`))),
    why.relations.map((proof) => el("figure", picture(proof), fold("Proof as text", () => el("pre", proof.text), hasMatch(proof.text)))),
  ];
}

function messageOf(message) {
  return el("div.message." + message.role, el("span.role", message.role), el("div",
    message.reasoning && text("p.reasoning", message.reasoning),
    message.text && text(message.role === "tool" ? "pre" : "p", message.text),
    message.calls.map((call) => text("pre.asks", call))));
}

function messagesOf(all) {
  const node = el("div.messages");
  function showFrom(first) {
    const more = el("button.more", `${count(first, "earlier message")}…`);
    more.onclick = () => reveal(showFrom(Math.max(0, first - MORE_MESSAGES)));
    const match = sought && all.slice(0, first).findLast((message) => messageTexts(message).some(hasMatch));
    return fill(node, match && messageOf(match), first && more, all.slice(first).map(messageOf));
  }
  showFrom(Math.max(0, all.length - LAST_MESSAGES));
  return node;
}

function sawOf(request) {
  const { saw } = request, [shown, hidden] = [saw.tools, saw.hidden].map((list) => pool[list].map((item) => pool[item]));
  const tools = () => [
    shown.map(([name, description, schema]) =>
      fold([mark(true), el("code", name), el("span.dim", description)], () => [text("p", description), text("pre", schema)])),
    hidden.map(([kind, name, reason, detail]) =>
      el("div.hidden", mark(false), el("div", kind === "agent" && "agent ", el("code", name), el("div.dim", `${reason}: ${detail}`)))),
  ];
  const tally = `${shown.length} shown, ${hidden.length} hidden`;
  return [
    section(["What the model saw", link("a", request, "request #" + request.seq)],
      saw.missing && el("p.dim", "The session's earlier messages are missing here. ", saw.missing),
      pool[saw.instructions] && el("div.message", el("span.role", "system"), text("p", pool[saw.instructions])),
      messagesOf(messagesIn(request)),
      pool[saw.schema] && fold("The answer's schema", () => text("pre", pool[saw.schema]))),
    section(["Tools", el("span", tally)],
      el("div.tools", shown.length + hidden.length > 12 ? fold("List them", tools) : tools())),
  ];
}

const approvalOf = (facts) => section("Approval", el("dl.facts", facts.map(({ name, seq, text: words }, index) => [
  el("dt", name),
  el("dd", text("span", words), seq !== facts[index - 1]?.seq && link("a", events[seq - 1], el("time", `${clock(events[seq - 1].at)} #${seq}`))),
])));

function showDetail(event) {
  const agent = agentOf.get(event.grant), same = event.call ? events.filter((other) => other.call === event.call) : [];
  const until = (same[0] ?? event).seq, forward = event.type === "tools.offered";
  const request = agent && (forward
    ? events.find((other) => other.saw && other.grant === event.grant && other.seq > until)
    : events.findLast((other) => other.saw && other.grant === event.grant && other.seq <= until));
  const told = event.why || event.saw || "reply" in event;
  const body = el("div.body",
    event.why && section([], whyOf(event.why)),
    approvals[event.call] && approvalOf(approvals[event.call]),
    "reply" in event && section([], messageOf(agent.messages[event.reply])),
    !told && event.text && section([], el("p", event.text)),
    !told && event.raw && section("As recorded", text("pre", event.raw)),
    request && sawOf(request),
    same.length > 1 && section("This call", el("div.chain", same.map((other) => link("a.chip", other, other.title, el("small", "#" + other.seq))))),
    told && event.raw && section([], fold("As recorded", () => text("pre", event.raw))));
  body.tabIndex = 0;
  fill(byId("detail"),
    el("div.head", el("h2.badge." + event.tone, event.title), agent && el("span.who", agent.agent, el("small", agent.grant)),
      el("time", clock(event.at)), link("a", event, "#" + event.seq)),
    body);
  highlight(body);
  const unmarked = sought && !body.querySelector("mark") && textsOf(event).find(hasMatch);
  if (unmarked) highlight(body.insertBefore(section("Found", text("p", unmarked)), body.firstChild));
  const top = body.querySelector("mark")?.getBoundingClientRect().top - body.getBoundingClientRect().top;
  if (top > body.clientHeight - 30) body.scrollTop = top - body.clientHeight / 2;
}
