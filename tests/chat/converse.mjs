// The official client, as an application would use it. It prints what it holds after each step.
import { HttpAgent, buildResumeArray } from "@ag-ui/client";

const [url, picture] = process.argv.slice(2);
const connect = (user, threadId) => new HttpAgent({ url, threadId, headers: { Authorization: `Bearer ${user}` } });

async function step(agent, parameters, subscriber) {
  await agent.runAgent(parameters, subscriber);
  const texts = agent.messages.map(({ content }) => (typeof content === "string" ? content : content[0].text));
  console.log(JSON.stringify({ texts, waits: agent.pendingInterrupts.map(({ reason }) => reason) }));
}

function say(agent, content, parameters) {
  agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
  return step(agent, parameters);
}

function answer(agent, payload, subscriber) {
  const [{ id }] = agent.pendingInterrupts;
  const resume = buildResumeArray(agent.pendingInterrupts, { [id]: { status: "resolved", payload } });
  return step(agent, { resume }, subscriber);
}

const boss = connect("boss", "first");
const image = { type: "image", source: { type: "data", value: picture, mimeType: "image/png" } };
await say(boss, [{ type: "text", text: "look" }, image]);
await say(boss, "refund");
await answer(boss, { approved: true });
await say(boss, "fit");
await answer(boss, "Large");
await step(connect("boss", "first"));
await say(connect("boss", "second"), "hello", { forwardedProps: { edit: boss.messages[2].id } });

const ann = connect("ann", "first");
await say(ann, "refund");
const waitingFor = ann.pendingInterrupts[0].id;
await answer(ann, undefined, { onRunStartedEvent: () => console.log(JSON.stringify({ waitingFor })) });
