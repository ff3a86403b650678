// A lane for each agent. It is a canvas, since a long run has thousands of bars.

function makeLanes(select) {
  const HEIGHT = 26, MARGIN = 14;
  const STILL_WAITING = ["approval.answered", "approval.refused", "question.answered", "answer.refused", "call.parked"];
  const canvas = byId("canvas"), pen = canvas.getContext("2d");
  let laned, spans;
  let byTime = events.at(-1).at > events[0].at, zoom = null, drag = null, selected = events[0];

  function findSpans() {
    const found = [], open = new Map();
    const close = (key, event) => {
      if (open.has(key)) open.get(key).to = event;
      open.delete(key);
    };
    const begin = (key, grant, kind, event) => {
      close(key, event);
      found.push({ lane: agentOf.get(grant).lane, kind, from: event, to: events.at(-1) });
      open.set(key, found.at(-1));
    };
    for (const event of laned) {
      const { type, grant, call } = event;
      if (event.child) begin("life " + event.child, event.child, "life", event);
      else if (type === "model.requested") begin(grant, grant, "model", event);
      else if (type === "call.allowed") begin(call, grant, "tool", event);
      else if (type === "approval.requested" || type === "question.asked") begin(call, grant, "wait", event);
      else if (type === "model.replied" || type === "model.failed") close(grant, event);
      else if (type === "agent.ended") [grant, "life " + grant].forEach((key) => close(key, event));
      else if (call && !STILL_WAITING.includes(type)) close(call, event);
    }
    return found;
  }

  const place = (event) => (byTime ? event.at - events[0].at : event.seq);
  const range = () => zoom ?? [place(events[0]), Math.max(place(events.at(-1)), place(events[0]) + 0.001)];

  function scale() {
    const [low, high] = range(), perUnit = (canvas.clientWidth - 2 * MARGIN) / (high - low);
    return { toX: (value) => MARGIN + (value - low) * perUnit, fromX: (x) => low + (x - MARGIN) / perUnit };
  }

  function ticks() {
    const [low, high] = range(), wanted = (high - low) / Math.max(2, canvas.clientWidth / 130);
    const unit = (byTime && [86400, 3600, 60].find((size) => wanted >= size)) || 1;
    const power = unit * 10 ** Math.floor(Math.log10(wanted / unit));
    const step = Math.max(byTime ? 0.001 : 1, [1, 2, 5, 10].find((times) => times * power >= wanted) * power);
    const found = [];
    for (let index = Math.ceil(low / step); index * step <= high; index++) found.push(index * step);
    return found;
  }

  function draw() {
    const width = canvas.clientWidth, height = Math.max(1, agents.length) * HEIGHT;
    if (width <= 2 * MARGIN) return;
    const density = Math.min(devicePixelRatio, 16000 / height), { toX } = scale();
    canvas.style.height = height + "px";
    Object.assign(canvas, { width: width * density, height: height * density });
    pen.scale(density, density);
    const colour = {};
    for (const name of ["line", "life", "model", "tool", "wait", "deny", "panel", "accent"]) {
      canvas.style.color = `var(--${name})`;
      colour[name] = getComputedStyle(canvas).color;
    }
    const box = (name, x, y, w, h) => {
      pen.fillStyle = colour[name];
      if (w < 6) return pen.fillRect(x, y, w, h);
      pen.beginPath();
      pen.roundRect(x, y, w, h, 2.5);
      pen.fill();
    };
    fill(byId("ticks"), ticks().map((value) => {
      box("line", Math.round(toX(value)), 0, 1, height);
      const label = el("span", byTime ? duration(value) : "#" + value);
      label.style.left = toX(value) + "px";
      return label;
    }));
    const last = byId("ticks").lastChild;
    if (last && last.offsetLeft + last.offsetWidth > width) last.remove();
    for (const { lane, kind, from, to } of spans) {
      const left = Math.max(-9, toX(place(from))), right = Math.min(width + 9, toX(place(to)));
      const thickness = kind === "life" ? 4 : 14, top = lane * HEIGHT + (HEIGHT - thickness) / 2;
      if (right >= left) box(kind, left, top, Math.max(2, right - left - 1), thickness);
    }
    const lastMark = new Map();
    for (const event of laned.filter((event) => event.tone === "denied")) {
      const x = toX(place(event)), y = (agentOf.get(event.grant).lane + 0.5) * HEIGHT;
      if (x - lastMark.get(y) < 5) continue; // any closer, and their outlines would hide them
      lastMark.set(y, x);
      pen.beginPath();
      [[0, -8], [8, 0], [0, 8], [-8, 0]].forEach(([dx, dy]) => pen.lineTo(x + dx, y + dy));
      pen.closePath();
      Object.assign(pen, { fillStyle: colour.deny, strokeStyle: colour.panel, lineWidth: 1.5 });
      pen.fill();
      pen.stroke();
    }
    pen.globalAlpha = 0.2;
    if (drag) box("accent", Math.min(...drag), 0, Math.abs(drag[1] - drag[0]), height);
    byId("by-time").ariaPressed = byTime;
    byId("by-step").ariaPressed = !byTime;
    byId("unzoom").hidden = !zoom;
    moveCursor();
  }

  function moveCursor() {
    byId("cursor").style.left = scale().toX(place(selected)) + "px";
  }

  function nearest(x, y) {
    const lane = Math.floor(y / HEIGHT), { toX } = scale();
    const distance = (event) => Math.abs(toX(place(event)) - x) - (event.tone === "denied" ? 8 : 0);
    const own = laned.filter((event) => agentOf.get(event.grant).lane === lane && event.tone !== "routine");
    return own.reduce((best, event) => (distance(event) < distance(best) ? event : best), own[0]);
  }

  canvas.onpointerdown = (pointer) => {
    drag = [pointer.offsetX, pointer.offsetX];
    canvas.setPointerCapture(pointer.pointerId);
  };
  canvas.onpointermove = (pointer) => drag && draw((drag[1] = pointer.offsetX));
  canvas.onpointercancel = () => draw((drag = null));
  canvas.onpointerup = (pointer) => {
    if (!drag) return;
    const [from, to] = [drag[0], pointer.offsetX].sort((a, b) => a - b), { fromX } = scale();
    drag = null;
    if (to - from <= 6) select(nearest(from, pointer.offsetY) ?? selected);
    else zoom = [fromX(from), Math.max(fromX(to), fromX(from) + (byTime ? 0.002 : 2))];
    draw();
  };
  byId("unzoom").onclick = () => draw((zoom = null));
  byId("by-time").onclick = () => draw(([byTime, zoom] = [true, null]));
  byId("by-step").onclick = () => draw(([byTime, zoom] = [false, null]));
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(byId("ticks"));

  function update() {
    laned = events.filter((event) => agentOf.has(event.grant));
    spans = findSpans();
    fill(byId("names"), agents.map((agent) => {
      const name = el("div", el("span", agent.agent), el("small", agent.grant));
      name.style.setProperty("--level", Math.min(agent.level, 6));
      name.title = agent.agent;
      return name;
    }));
    draw();
  }

  function show(event) {
    selected = event;
    if (zoom && (place(event) < zoom[0] || place(event) > zoom[1])) {
      const half = (zoom[1] - zoom[0]) / 2;
      zoom = [place(event) - half, place(event) + half];
      draw();
    }
    moveCursor();
    const tracks = byId("plot").parentNode, top = (agentOf.get(event.grant)?.lane ?? 0) * HEIGHT;
    tracks.scrollTop = Math.max(Math.min(tracks.scrollTop, top), top + HEIGHT - tracks.clientHeight);
  }
  return { draw, show, update };
}
