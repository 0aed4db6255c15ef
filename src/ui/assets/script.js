// What the pages cannot do on the server: local times, live updates and selection. They work without it.

const main = /** @type {HTMLElement} */ (document.querySelector("main"));

/** The server's HTML for each child of `main`, by which an update tells what has changed.
 * @type {WeakMap<Element, string>} */
const sources = new WeakMap();

const clock = /** @type {const} */ ({ hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23" });
const thisYear = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", ...clock });
const anyYear = new Intl.DateTimeFormat(undefined, { year: "numeric", month: "short", day: "numeric", ...clock });
const relative = new Intl.RelativeTimeFormat("en");

/** @param {Date} date */
function age(date) {
  const seconds = Math.max(0, (Date.now() - date.getTime()) / 1000);
  if (seconds < 5) return "just now";
  if (seconds < 60) return relative.format(-Math.floor(seconds), "second");
  if (seconds < 7200) return relative.format(-Math.floor(seconds / 60), "minute");
  if (seconds < 172800) return relative.format(-Math.floor(seconds / 3600), "hour");
  return relative.format(-Math.floor(seconds / 86400), "day");
}

/** @param {Date} date */
function local(date) {
  return (date.getFullYear() === new Date().getFullYear() ? thisYear : anyYear).format(date);
}

/** @param {string} selector */
function showTimes(selector) {
  for (const element of main.querySelectorAll(selector)) {
    const date = new Date(element.getAttribute("datetime") ?? element.getAttribute("data-time") ?? "");
    const text = element.classList.contains("ago") ? age(date) : local(date);
    element.textContent = text + (element.getAttribute("data-after") ?? "");
  }
}

function showSelection() {
  const boxes = main.querySelectorAll("input[name=pick]").length;
  const picked = main.querySelectorAll("input[name=pick]:checked").length;
  const scope = main.querySelector("[data-scope]");
  if (scope) scope.textContent = picked ? `${picked} selected` : scope.getAttribute("data-scope");
  const all = main.querySelector("input[data-pick-all]");
  if (all instanceof HTMLInputElement) {
    all.hidden = false;
    all.checked = picked > 0 && picked === boxes;
    all.indeterminate = picked > 0 && picked < boxes;
  }
}

function enhance() {
  showTimes("time, [data-time]");
  showSelection();
}

/** Puts in the children that differ. The others keep their focus, their ticks and what was typed.
 * @param {HTMLElement} fresh */
function update(fresh) {
  const focused = document.activeElement;
  const ticked = new Set(
    [...main.querySelectorAll("input[name=pick]:checked")].map((box) => box.getAttribute("value")),
  );
  const old = new Map([...main.children].map((child) => [sources.get(child), child]));
  const children = [...fresh.children].map((child) => {
    const kept = old.get(child.outerHTML) ?? child;
    old.delete(child.outerHTML);
    sources.set(kept, child.outerHTML);
    return kept;
  });
  for (const child of [...main.children]) if (!children.includes(child)) child.remove();
  children.forEach((child, index) => {
    if (main.children[index] !== child) main.insertBefore(child, main.children[index] ?? null);
  });
  for (const box of main.querySelectorAll("input")) if (box.name === "pick") box.checked = ticked.has(box.value);
  if (focused && !focused.isConnected) {
    const twin = (/** @type {Element} */ control) => control.cloneNode().isEqualNode(focused.cloneNode());
    const control = [...main.querySelectorAll(focused.localName)].find(twin);
    if (control instanceof HTMLElement) control.focus({ preventScroll: true });
  }
  main.dataset.poll = fresh.dataset.poll ?? "";
  enhance();
}

async function poll() {
  const offline = /** @type {HTMLElement} */ (document.getElementById("offline"));
  while (Number(main.dataset.poll)) {
    await new Promise((resolve) => setTimeout(resolve, Number(main.dataset.poll)));
    if (document.hidden) continue;
    const html = await fetch(location.href)
      .then((response) => response.text())
      .catch(() => "");
    const page = new DOMParser().parseFromString(html, "text/html");
    // Only our own pages have the attribute. A login page in their place must not be put in.
    const fresh = page.querySelector("main[data-poll]");
    offline.hidden = fresh !== null;
    if (fresh instanceof HTMLElement) {
      document.title = page.title;
      update(fresh);
    }
  }
}

main.addEventListener("change", ({ target }) => {
  if (target instanceof HTMLInputElement && target.hasAttribute("data-pick-all")) {
    for (const box of main.querySelectorAll("input")) if (box.name === "pick") box.checked = target.checked;
  }
  showSelection();
});

// Keeps a filter's address short, and makes a typed time mean the same to whoever opens it.
main.addEventListener("formdata", (event) => {
  const { target, formData } = /** @type {FormDataEvent} */ (event);
  if (!(target instanceof HTMLFormElement) || target.role !== "search") return;
  const fields = [...formData];
  for (const [name] of fields) formData.delete(name);
  for (const [name, value] of fields) {
    const typed =
      /^(since|until)$/.test(name) && /^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::\d\d)?))?$/.exec(`${value}`.trim());
    const time = typed && new Date(`${typed[1]}T${typed[2] ?? "00:00"}`).toJSON();
    if (value !== "") formData.append(name, time ? time.replace(".000", "") : value);
  }
});

document.addEventListener("keydown", (event) => {
  const search = main.querySelector("[role=search] input[type=search]");
  const typing = event.target instanceof Element && event.target.matches("input, textarea, select");
  if (event.key === "/" && !typing && search instanceof HTMLElement) {
    event.preventDefault();
    search.focus();
  }
});

for (const child of main.children) sources.set(child, child.outerHTML);
for (const zone of document.querySelectorAll("[data-zone]")) zone.textContent = thisYear.resolvedOptions().timeZone;
enhance();
// The browser restores ticks after Back, later than this script runs.
addEventListener("pageshow", showSelection);
setInterval(() => showTimes("time.ago"), 1000);
poll();
