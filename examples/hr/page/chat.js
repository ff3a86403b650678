// What users and models wrote only ever goes into `textContent`.

import { download, partOf, request, run, signOut } from "./client.js";

const MAX_FILE_BYTES = 10_000_000; // main.py allows a body with room for this much as base64
const PAGE_RUNS = 50;

const $ = (id) => document.getElementById(id);
const pictures = new Map();
let thread, messages, question, editing, attached, connection;

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const partsOf = ({ content }) => (typeof content === "string" ? [{ type: "text", text: content }] : content);
const textOf = (message) => partsOf(message)[0].text;
const filesOf = (message) => partsOf(message).slice(1);
const nameOf = (part) => part.metadata.filename ?? "File";

function showFile(part) {
  const url = part.source.value;
  if (part.type === "image") {
    const image = element("img", { alt: nameOf(part), onload: () => scrollDown(image.height) });
    if (!pictures.has(url)) pictures.set(url, download(url).then(URL.createObjectURL));
    pictures.get(url).then((src) => (image.src = src), () => pictures.delete(url));
    return image;
  }
  const save = async () => {
    element("a", { href: URL.createObjectURL(await download(url)), download: nameOf(part) }).click();
  };
  return element("button", { className: "file", textContent: nameOf(part), onclick: save });
}

function showMessage(message) {
  const text = element("p", { textContent: textOf(message) });
  const shown = element("article", { className: message.role }, ...filesOf(message).map(showFile), text);
  if (message.metadata?.editable) {
    shown.append(element("button", { className: "quiet", textContent: "Edit", onclick: () => draft(message) }));
  }
  return shown;
}

function showMessages(all) {
  messages = all;
  $("messages").replaceChildren(...all.map(showMessage));
  $("welcome").hidden = all.length > 0;
  $("earlier").hidden = new Set(all.map((message) => message.metadata?.run)).size < PAGE_RUNS;
}

// Unless the user has scrolled up to read. `grown` is how much the content has just grown by.
function scrollDown(grown) {
  const box = $("scroller");
  if (box.scrollHeight - box.scrollTop - box.clientHeight < grown + 80) box.scrollTop = box.scrollHeight;
}

function showStatus(text, { busy = false, answering = null } = {}) {
  question = answering;
  $("status").textContent = text;
  $("stop").hidden = !busy && !question;
  $("send").disabled = busy;
  $("text").placeholder = question ? "Type your answer" : "Ask about leave, people or the handbook";
}

function showAttached(parts) {
  attached = parts;
  const chip = (part) => element("button", {
    type: "button",
    className: "file",
    textContent: `× ${nameOf(part)}`,
    ariaLabel: `Remove ${nameOf(part)}`,
    onclick: () => showAttached(attached.filter((other) => other !== part)),
  });
  $("attached").replaceChildren(...parts.map(chip));
}

// Fills the composer with a message to edit, or empties it.
function draft(message) {
  editing = message;
  $("editing").hidden = !message;
  $("text").value = message ? textOf(message) : "";
  showAttached(message ? filesOf(message) : []);
  $("text").focus();
}

async function showThreads(before) {
  const page = await (await request(before ? `/threads?before=${before}` : "/threads")).json();
  const links = page.threads.map(({ id, preview, at }) => element(
    "a",
    { href: `#${encodeURIComponent(id)}`, ariaCurrent: id === thread ? "page" : null, onclick: () => showMenu(false) },
    element("span", { textContent: preview || "A file" }),
    element("small", { textContent: new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" }) }),
  ));
  $("threads")[before ? "append" : "replaceChildren"](...links);
  Object.assign($("more-threads"), { hidden: !page.before, onclick: () => showThreads(page.before) });
}

const showMenu = (open) => ($("menu").ariaExpanded = String(open));

function apply(event) {
  const height = $("scroller").scrollHeight;
  switch (event.type) {
    case "MESSAGES_SNAPSHOT": {
      const start = messages.findIndex(({ id }) => id === event.messages[0]?.id);
      showMessages([...messages.slice(0, Math.max(start, 0)), ...event.messages]);
      break;
    }
    case "TEXT_MESSAGE_START":
      $("messages").append(showMessage({ role: "assistant", content: "" }));
      break;
    case "TEXT_MESSAGE_CONTENT":
      $("messages").lastChild.querySelector("p").append(event.delta);
      break;
    case "STEP_STARTED":
      showStatus("Looking that up…", { busy: true });
      break;
    case "RUN_STARTED":
    case "STEP_FINISHED":
      showStatus("Working…", { busy: true });
      break;
    case "RECONNECTING":
      showStatus("The connection was lost. Reconnecting…", { busy: true });
      break;
    case "RUN_ERROR":
      showStatus(event.message);
      break;
    case "RUN_FINISHED":
      finish(event.outcome);
  }
  scrollDown($("scroller").scrollHeight - height);
}

function finish({ type, interrupts = [] }) {
  const asked = interrupts.findLast(({ reason }) => reason === "input_required");
  if (asked) {
    const isLast = asked.message === textOf(messages.at(-1));
    showStatus(isLast ? "Waiting for your answer" : `Waiting for your answer to: ${asked.message}`, { answering: asked });
  } else if (interrupts.length) {
    follow({ resume: interrupts.map(({ id }) => ({ interruptId: id, status: "resolved" })) }, () => {
      showStatus("Waiting for an approval…", { busy: true });
    });
  } else {
    showStatus(type === "cancelled" ? "Stopped" : "");
  }
}

// `accepted` is called once the server has the request, so a refused message stays in the composer.
async function follow(input, accepted) {
  connection?.abort();
  const { signal } = (connection = new AbortController());
  const asked = question;
  $("problem").textContent = "";
  showStatus("", { busy: true });
  try {
    for await (const event of run({ threadId: thread, ...input }, signal)) {
      if (signal.aborted) return;
      apply(event);
      if (event.type !== "RUN_STARTED") continue;
      accepted?.();
      accepted = null;
    }
    await showThreads();
  } catch (error) {
    if (signal.aborted) return;
    showStatus("", { answering: asked });
    $("problem").textContent = error.message;
  }
}

function send() {
  const text = $("text").value;
  if ($("send").disabled || (!text.trim() && !attached.length)) return;
  const content = [{ type: "text", text }, ...attached];
  const threadId = editing ? crypto.randomUUID() : thread;
  const input = question && !editing
    ? { resume: [{ interruptId: question.id, status: "resolved", payload: content }] }
    : { messages: [{ id: crypto.randomUUID(), role: "user", content }], forwardedProps: { edit: editing?.id } };
  follow({ threadId, ...input }, () => {
    if (threadId !== thread) history.pushState(null, "", `#${(thread = threadId)}`);
    draft(null);
    scrollDown(Infinity);
    showThreads();
  });
}

function openThread() {
  if (!location.hash) history.replaceState(null, "", `#${crypto.randomUUID()}`);
  [thread, question] = [decodeURIComponent(location.hash.slice(1)), null];
  showMenu(false);
  showMessages([]);
  draft(null);
  follow({}, showThreads);
}

async function attach() {
  const files = [...$("picker").files];
  const bytes = [...files, ...attached.map((part) => part.metadata)].reduce((sum, { size }) => sum + size, 0);
  $("problem").textContent = bytes > MAX_FILE_BYTES ? "A message's files may take 10 MB together." : "";
  if (bytes <= MAX_FILE_BYTES) showAttached([...attached, ...(await Promise.all(files.map(partOf)))]);
  $("picker").value = "";
}

async function showEarlier() {
  const asked = thread;
  const query = new URLSearchParams({ thread, before: messages[0].metadata.run });
  const page = await (await request(`/messages?${query}`)).json();
  if (asked !== thread) return;
  messages = [...page.messages, ...messages];
  $("messages").prepend(...page.messages.map(showMessage));
  $("earlier").hidden = !page.before;
}

async function signIn() {
  const body = JSON.stringify(Object.fromEntries(new FormData($("login"))));
  const response = await fetch("login", { method: "POST", headers: { "Content-Type": "application/json" }, body });
  $("login-problem").textContent = response.ok ? "" : "Wrong company, employee number or password.";
  if (!response.ok) return;
  sessionStorage.token = (await response.json()).token;
  start();
}

function start() {
  $("login").hidden = Boolean(sessionStorage.token);
  $("app").hidden = !sessionStorage.token;
  if (!sessionStorage.token) return;
  window.onhashchange = openThread;
  openThread();
}

const instead = (action) => (event) => {
  event.preventDefault();
  action();
};
$("login").onsubmit = instead(signIn);
$("composer").onsubmit = instead(send);
$("text").onkeydown = (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) instead(send)(event);
};
$("attach").onclick = () => $("picker").click();
$("picker").onchange = attach;
$("cancel-edit").onclick = () => draft(null);
$("earlier").onclick = showEarlier;
$("menu").onclick = () => showMenu($("menu").ariaExpanded === "false");
$("new").onclick = () => (location.hash = crypto.randomUUID());
$("sign-out").onclick = signOut;
$("stop").onclick = async () => {
  await request(`/run?${new URLSearchParams({ thread })}`, { method: "DELETE" });
  if (question) follow({});
};
for (const suggestion of $("welcome").querySelectorAll("button")) {
  suggestion.onclick = () => {
    $("text").value = suggestion.textContent;
    send();
  };
}
start();
