// The run that the page shows. In the console, it is replaced as it grows.

let run, agents, events, pool, approvals, agentOf, denials;

function take(data) {
  ({ run, agents, events, pool, approvals } = data);
  agentOf = new Map(agents.map((agent, lane) => [agent.grant, Object.assign(agent, { lane })]));
  const empty = { arguments: [], detail: "", checklist: [], grants: [], revision: 0, relations: [], checks: 0 };
  for (const event of events) event.why &&= { ...empty, ...event.why };
  denials = events.filter((event) => event.tone === "denied");
}

const messagesIn = (request) =>
  request.saw.messages.flatMap(([start, end]) => agentOf.get(request.grant).messages.slice(start, end));

function link(name, event, ...children) {
  return Object.assign(el(name, children), { href: "#e" + event.seq });
}

take(JSON.parse(byId("data").textContent));
