// Small comforts. Apart from the picture of a proof, every page works without them.

for (const holder of document.querySelectorAll("[data-proof]")) holder.prepend(picture(JSON.parse(holder.dataset.proof)));

for (const time of document.querySelectorAll("time.relative")) {
  const seconds = (Date.parse(time.dateTime) - Date.now()) / 1000;
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => Math.abs(seconds) >= size) ?? [];
  time.title = time.textContent;
  if (unit) time.textContent = new Intl.RelativeTimeFormat("en").format(Math.round(seconds / size), unit);
  else time.textContent = seconds > 0 && time.matches(".ahead") ? "within a minute" : "just now";
}

// An address to pass on holds only the fields that were filled in.
for (const form of document.querySelectorAll("form:not([method])")) {
  form.onformdata = ({ formData }) => [...formData].forEach(([name, value]) => value || formData.delete(name));
}

// On a phone, filters that are not in use stay out of the way.
if (matchMedia("(max-width: 760px)").matches) document.querySelector(".filters.unused")?.removeAttribute("open");

const reload = document.querySelector("[data-reload-ms]");
if (reload) setTimeout(() => location.reload(), reload.dataset.reloadMs);

const signIn = document.querySelector("a.at-once");
if (signIn) location.replace(signIn.href + encodeURIComponent(location.hash));
