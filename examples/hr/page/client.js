// A small client of the chat endpoint. With a build step, @ag-ui/client does this part.

const ENDPOINT = "agents/chat";

export class Refusal extends Error {}

export async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, "Content-Type": "application/json" };
  const response = await fetch(ENDPOINT + path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) signOut();
  if (response.status > 500) throw new Error("The service is unavailable.");
  throw new Refusal((await response.json()).error);
}

export function signOut() {
  sessionStorage.clear();
  location.reload();
}

export async function download(url) {
  return (await request(url.slice(url.lastIndexOf("/files/")))).blob();
}

// Yields a run's events. A request counts once, so after a lost connection it is simply sent again.
export async function* run(input, signal) {
  const following = { threadId: input.threadId, runId: crypto.randomUUID(), messages: [] };
  let body = JSON.stringify({ ...following, ...input });
  for (let seconds = 1; ; seconds = Math.min(seconds * 2, 15)) {
    try {
      for await (const event of eventsOf(await request("", { method: "POST", body, signal }))) {
        if (event.code === "disconnected") break;
        body = JSON.stringify(following); // the server has the input
        yield event;
        if (event.type === "RUN_FINISHED" || event.type === "RUN_ERROR") return;
      }
    } catch (error) {
      if (error instanceof Refusal) throw error;
    }
    if (signal.aborted) return;
    yield { type: "RECONNECTING" };
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
  }
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}

export async function partOf(file) {
  const reader = new FileReader();
  await new Promise((resolve, reject) => {
    Object.assign(reader, { onload: resolve, onerror: () => reject(reader.error) }).readAsDataURL(file);
  });
  const source = { type: "data", value: reader.result.split(",")[1] ?? "", mimeType: file.type || "text/plain" };
  const type = file.type.startsWith("image/") ? "image" : "document";
  return { type, source, metadata: { filename: file.name, size: file.size } };
}
