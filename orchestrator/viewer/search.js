// What a search looks through: all that the page can show of an event, as its reader would type it.

let sought = null;
const hasMatch = (text) => Boolean(sought?.test(text));

// Arguments and results are JSON, often inside other JSON, where quotes and backslashes are escaped.
function textsIn(value) {
  if (typeof value !== "string") return value && typeof value === "object" ? Object.values(value).flatMap(textsIn) : [];
  if (!value.includes("\\")) return [value];
  try {
    return [value, ...textsIn(JSON.parse(value))];
  } catch {
    return [value];
  }
}

const messageTexts = (message) => textsIn([message.text, message.reasoning, message.calls]);

// Each request repeats the instructions and the session's history, so they count only for an agent's first.
function sawTexts(event) {
  const agent = agentOf.get(event.grant), { saw } = event;
  agent.firstRequest ??= events.find((other) => other.saw && other.grant === event.grant);
  if (event !== agent.firstRequest) return [];
  return [pool[saw.instructions], ...messagesIn(event).flatMap(messageTexts)];
}

function whyTexts(why) {
  const paths = why.relations.flatMap((proof) => [proof.text, ...proof.tuples.map((tuple) => tuple.join(" "))]);
  return [...paths, ...textsIn(why.arguments), ...why.checklist.map((check) => check.detail)];
}

function textsOf(event) {
  return (event.texts ??= [
    event.text, event.title, agentOf.get(event.grant)?.agent, event.type,
    ...(event.why ? whyTexts(event.why) : []), ...(event.saw ? sawTexts(event) : []), ...textsIn(event.raw).reverse(),
  ].filter(Boolean));
}

// A row's own text or, if the match is elsewhere in the event, the words around it.
function excerpt(event) {
  const BEFORE = 16, AFTER = 200;
  const text = sought && textsOf(event).find(hasMatch);
  if (!text || hasMatch(event.title)) return event.text;
  const start = Math.max(0, text.search(sought) - BEFORE);
  return (start ? "…" : "") + text.slice(start, start + AFTER);
}

function highlight(root) {
  if (!sought) return;
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT), found = [];
  while (walker.nextNode()) found.push(walker.currentNode);
  for (const node of found.filter((node) => node.parentNode.localName !== "mark" && hasMatch(node.data))) {
    // The pattern is one group, so every second part is a match.
    node.replaceWith(el("span", node.data.split(sought).map((part, index) => (index % 2 ? el("mark", part) : part))));
  }
}

function seek(words) {
  sought = words ? new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
}
