// Keeps a page up to date, and shows a refused change beside its form. Every page also works without it.
"use strict";

const PERIOD = 1500;
const PATIENCE = 6000;
const root = document.documentElement;
const used = new WeakSet();
const byId = (id) => document.getElementById(id);
const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

// Change only what differs, so that focus, selection, scrolling and typed text survive.
// Children are matched by id, or else in order. A form that has been used is left alone.
function update(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  if (used.has(node) || node.isEqualNode(fresh)) return;
  if (node.localName === "select" && node === document.activeElement) return;
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  const key = (child) => child.getAttribute?.("id") ?? child.nodeName;
  const unused = new Map();
  for (const child of node.childNodes) {
    if (!unused.has(key(child))) unused.set(key(child), []);
    unused.get(key(child)).push(child);
  }
  const pairs = [...fresh.childNodes].map((child) => [unused.get(key(child))?.shift(), child]);
  for (const child of [...unused.values()].flat()) child.remove();
  let next = node.firstChild;
  for (const [old, child] of pairs) {
    if (old) update(old, child);
    if (old && old === next) next = next.nextSibling;
    else node.insertBefore(old ?? child, next);
  }
}

function showContact(problem) {
  const text = problem && `${problem} This page is as it was at ${byId("clock").textContent}.`;
  if (byId("contact").textContent !== text) byId("contact").textContent = text;
  root.classList.toggle("stale", Boolean(problem));
}

async function refresh() {
  let response, page;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(PATIENCE) });
    page = await parse(response);
  } catch {
    return showContact("No contact with the coordinator. Trying again.");
  }
  if (response.status === 401) {
    if (!used.has(byId("rules"))) return location.reload();
    return showContact("You are signed out. Copy your unsaved rules, and load the page again.");
  }
  if (!response.ok) {
    return showContact(`Not up to date: ${page.getElementById("message")?.textContent ?? response.statusText}.`);
  }
  const focused = document.activeElement;
  for (const id of ["main", "clock"]) update(byId(id), page.getElementById(id));
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
  document.title = page.title;
  showContact("");
}

async function keepLive() {
  try {
    if (!document.hidden && !root.classList.contains("paused")) await refresh();
  } finally {
    setTimeout(keepLive, PERIOD);
  }
}

async function submit(event) {
  const form = event.target;
  if (form.method !== "post" || !byId("main").contains(form)) return;
  event.preventDefault();
  if (form.sending) return;
  form.sending = true;
  used.add(form);
  const action = event.submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  const body = new URLSearchParams(new FormData(form, event.submitter));
  let problem;
  try {
    const response = await fetch(action, { method: "POST", body });
    if (response.ok) return location.assign(response.url);
    problem = (await parse(response)).getElementById("message")?.textContent ?? response.statusText;
  } catch {
    problem = "No answer from the coordinator. The change may not have been made.";
  }
  form.sending = false;
  form.querySelector(".refusal")?.remove();
  const notice = Object.assign(document.createElement("p"), { className: "notice bad refusal", role: "alert" });
  form.appendChild(notice).textContent = problem;
}

function offer(id, act) {
  byId(id).hidden = false;
  byId(id).addEventListener("click", act);
}

root.dataset.theme = localStorage.getItem("theme") ?? "";
offer("theme", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = chosen === system ? "" : chosen;
  localStorage.setItem("theme", root.dataset.theme);
});
document.addEventListener("submit", submit);
document.addEventListener("input", (event) => event.target.form && used.add(event.target.form));
if (byId("main").hasAttribute("data-live")) {
  root.classList.add("live");
  offer("pause", () => (byId("pause").textContent = root.classList.toggle("paused") ? "Resume" : "Pause"));
  setTimeout(keepLive, PERIOD);
}
