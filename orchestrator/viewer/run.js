// The run that the page shows. In the console, it is replaced as it grows.

let run, agents, earlier, events, pool, approvals, agentOf, denials;

function take(data) {
  ({ run, agents, history: earlier, events, pool, approvals } = data);
  agentOf = new Map(agents.map((agent, lane) => [agent.grant, Object.assign(agent, { lane })]));
  const empty = { arguments: [], detail: "", checklist: [], grants: [], revision: 0, relations: [], checks: 0 };
  for (const event of events) event.why &&= { ...empty, ...event.why };
  denials = events.filter((event) => event.tone === "denied");
}

function link(name, event, ...children) {
  return Object.assign(el(name, children), { href: "#e" + event.seq });
}

take(JSON.parse(byId("data").textContent));
