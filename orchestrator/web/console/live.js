// Keeps the viewer up to date until its run has ended.

const hasEnded = () => ["completed", "failed", "cancelled"].includes(run.status);

function showControls() {
  byId("live").hidden = hasEnded();
  if (!byId("stop")) return;
  byId("stop").hidden = hasEnded();
  const choice = byId("grant"), chosen = choice.value, atWork = agents.filter((agent) => !agent.outcome);
  fill(choice, atWork.map(({ agent, grant }) =>
    Object.assign(el("option", `${agent} (${grant})`), { value: grant, selected: grant === chosen })));
  // If the chosen agent has finished, no other takes its place unnoticed.
  if (chosen && choice.value !== chosen) choice.value = "";
}

async function follow() {
  let pause = 500;
  while (!hasEnded()) {
    await new Promise((resolve) => setTimeout(resolve, pause));
    if (document.hidden) continue;
    const began = performance.now();
    const response = await fetch(`${location.pathname}/data?events=${events.length}`).catch(() => null);
    if (response?.status === 200) {
      const factsShown = approvals[selected.call]?.length;
      take(await response.json());
      showRun();
      if (approvals[selected.call]?.length !== factsShown) showDetail(selected);
      showControls();
    }
    const isRefused = [401, 403, 404].includes(response?.status);
    fill(byId("live"), isRefused ? "No longer live: load the page again" : response?.ok ? "Live" : "Reconnecting");
    byId("live").className = response?.ok ? "badge allowed" : "badge waiting";
    if (isRefused) return;
    // A long run is asked for less often, so that watching it takes a fifth of a server at most.
    pause = Math.max(run.status === "running" && response?.ok ? 1000 : 2000, 4 * (performance.now() - began));
  }
}

showControls();
follow();
