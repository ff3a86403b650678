// The heading, the delegation tree and the list of events, and how a selection moves among them.

const rowHeight = () => parseInt(getComputedStyle(list).getPropertyValue("--row"));
const hasNamesakes = () => new Set(agents.map((agent) => agent.agent)).size < agents.length;
const list = byId("list"), search = byId("search"), routine = byId("routine");
const lanes = makeLanes(select);
let listed = [], selected = events[0], onlyGrant = null;

function showHeading() {
  document.title = visible(`Run ${run.id} · Counterfoil`);
  fill(byId("run"), run.id);
  const tone = { completed: "allowed", failed: "denied", cancelled: "denied" }[run.status] ?? "waiting";
  fill(byId("status"), el("span.badge." + tone, run.status),
    run.trial && el("span.badge.waiting", "trial"),
    run.dry && el("span.badge.waiting", "dry: no tool runs"),
    run.unknown && el("span.badge.waiting", `${count(run.unknown, "outcome")} unknown`));
  const facts = [
    run.user ?? "no user", run.tenant !== "default" && "tenant " + run.tenant, run.session && "session " + run.session,
    run.forked_from && "fork of " + run.forked_from,
    run.client && "client " + run.client,
    clock(events[0].at).slice(0, 19) + " UTC", duration(events.at(-1).at - events[0].at),
    count(run.calls, "call"), run.tokens && count(run.tokens, "token"),
  ];
  fill(byId("facts"), facts.filter(Boolean).map((fact) => el("span", fact)));
  const said = [["Prompt", run.prompt], [run.status === "completed" ? "Answer" : "Error", run.answer], ["Trial", run.trial]];
  fill(byId("exchange"), said.map(([name, words]) => words && [el("dt", name), Object.assign(el("dd", words.slice(0, 1000)), { title: visible(words.slice(0, 1000)) })]));
}

function showTree() {
  fill(byId("tree"), !agents.length && el("p.dim", "No agent was started."));
  const breakable = (phrase) => phrase.split(/(?<=_)/).map((part) => [part, el("wbr")]);
  for (const agent of agents) {
    const denied = denials.filter((event) => event.grant === agent.grant).length;
    const state = agent.outcome === "finished" ? "" : ` · ${agent.outcome ?? "at work"}`;
    agent.button = el("button.hop",
      el("span.who", el("span", breakable(agent.agent)), el("small", agent.grant), denied && el("span.badge.denied", denied + " denied")),
      el("span.dim", `holds ${count(agent.tools, "tool")}${state}`),
      agent.gave_up.map((phrase) => el("span.gave", breakable(phrase.slice(0, 400)))));
    agent.button.title = "List only this agent's events";
    agent.button.onclick = () => filter((onlyGrant = onlyGrant === agent.grant ? null : agent.grant));
    agent.branch = el(agent.parent ? "div.branch" : "div", agent.button);
    (agentOf.get(agent.parent)?.branch ?? byId("tree")).append(agent.branch);
  }
}

function filter() {
  seek(search.value.trim());
  listed = events.filter((event) =>
    (routine.checked || event.tone !== "routine") &&
    (!onlyGrant || event.grant === onlyGrant) &&
    (!sought || textsOf(event).some(hasMatch)));
  agents.forEach((agent) => (agent.button.ariaPressed = agent.grant === onlyGrant));
  fill(byId("matches"), sought || onlyGrant ? `${listed.length.toLocaleString("en")} found` : "");
  showRows();
}

// Only the rows in view exist.
function showRows() {
  const height = rowHeight(), namesakes = hasNamesakes();
  byId("rows").style.height = listed.length * height + "px";
  const first = Math.max(0, Math.floor(list.scrollTop / height) - 5);
  const rows = listed.slice(first, first + Math.ceil(list.clientHeight / height) + 10).map((event, index) => {
    const row = link("a.row." + event.tone, event, el("span.seq", event.seq),
      el("span.agent", namesakes && el("small", event.grant), agentOf.get(event.grant)?.agent),
      el("span.title", event.title), el("span.text", excerpt(event)));
    row.style.top = (first + index) * height + "px";
    row.tabIndex = -1;
    row.ariaCurrent = event === selected;
    return row;
  });
  fill(byId("rows"), listed.length ? rows : el("p.dim", "No event matches."));
  highlight(byId("rows"));
}

function showDenials() {
  const position = denials.indexOf(selected) + 1;
  fill(byId("denials"), position ? `Denial ${position} of ${denials.length}` : count(denials.length, "denial"), el("kbd", "n"));
  byId("denials").disabled = !denials.length;
}

function select(event) {
  if (!event) return;
  selected = event;
  if (!listed.includes(event)) {
    [search.value, onlyGrant] = ["", null];
    routine.checked ||= event.tone === "routine";
    filter();
  }
  const height = rowHeight(), top = listed.indexOf(event) * height, beyond = top + height - list.clientHeight;
  const inView = Math.max(Math.min(list.scrollTop, top), beyond);
  const wanted = Math.abs(inView - list.scrollTop) > height ? (top + beyond) / 2 : inView;
  if (wanted !== list.scrollTop) list.scrollTop = Math.ceil(wanted / height) * height;
  showDenials();
  // In a srcdoc frame, a bare fragment would be resolved against the outer page, and refused.
  history.replaceState(null, "", new URL("#e" + event.seq, location.href));
  showRows();
  showDetail(event);
  lanes.show(event);
}

const after = (among) => among.find((event) => event.seq > selected.seq);
const before = (among) => among.findLast((event) => event.seq < selected.seq);
const linked = () => events[/^#e(\d+)$/.exec(location.hash)?.[1] - 1];

function switchTheme() {
  const root = document.documentElement, dark = matchMedia("(prefers-color-scheme: dark)").matches;
  root.style.colorScheme = (root.style.colorScheme ? root.style.colorScheme === "dark" : dark) ? "light" : "dark";
  lanes.draw();
}

function newSearch() {
  filter();
  showDetail(selected);
}

const KEYS = new Map(Object.entries({
  j: () => select(after(listed)),
  k: () => select(before(listed)),
  ArrowDown: () => select(after(listed)),
  ArrowUp: () => select(before(listed)),
  n: () => select(after(denials) ?? denials[0]),
  p: () => select(before(denials) ?? denials.at(-1)),
  t: switchTheme,
  "/": () => search.select(),
  Escape: () => newSearch(([search.value, onlyGrant] = ["", null])),
}));

document.onkeydown = (press) => {
  if (press.ctrlKey || press.metaKey || press.altKey || press.isComposing || press.target.closest("form")) return;
  if (press.target === search) {
    if (press.key === "Enter") select(after(listed) ?? listed[0]);
    if (press.key === "Enter" || press.key === "Escape") list.focus();
    if (press.key !== "Escape") return;
  }
  if (!KEYS.has(press.key)) return;
  press.preventDefault();
  KEYS.get(press.key)();
};
search.oninput = () => newSearch((list.scrollTop = 0));
routine.onchange = filter;
list.onscroll = showRows;
window.onresize = showRows;
window.onhashchange = () => select(linked());
matchMedia("(prefers-color-scheme: dark)").onchange = lanes.draw;
byId("theme").onclick = switchTheme;
byId("denials").onclick = KEYS.get("n");

// The reader keeps their place, their search and their zoom.
function showRun() {
  const longestName = agents.reduce((most, agent) => Math.max(most, agent.agent.length), 6);
  list.style.setProperty("--names", Math.min(longestName + (hasNamesakes() ? 4 : 0), 24) + "ch");
  selected = events[selected.seq - 1];
  showHeading();
  showTree();
  lanes.update();
  filter();
  showDenials();
}

showRun();
select(linked() ?? events[run.opens_at - 1]);
