// Chooses the view by the address, and refreshes it.

import { handleButtons } from "./actions.js";
import { Refusal, get } from "./api.js";
import { noteAnswer, noteQuestion, noteView, notify } from "./banner.js";
import { compareView } from "./compare.js";
import { h, update } from "./dom.js";
import { fleetView } from "./fleet.js";
import { sentence, setNow } from "./format.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { followLog } from "./log.js";
import { drawPlots } from "./plots.js";
import { timelineView } from "./timeline.js";
import { usageView } from "./usage.js";

const REFRESH_MS = 1500;
const VIEWS = { fleet: fleetView, timeline: timelineView, jobs: jobsView, job: jobView, compare: compareView, usage: usageView };
const TABS = { fleet: "Fleet", timeline: "Timeline", jobs: "Jobs", compare: "Compare", usage: "Usage" };
const BAD_LINKS = new Map([
  ["used-link", "That link has been used, or has expired."],
  ["revoked-link", "The token that made that link has been revoked."],
]);
const [header, main] = ["header", "main"].map((name) => document.querySelector(name));

let turn = 0;
let timer;
let shown = "";
let drawn = null;
let asking = null;
let wasEmptied = false;
// Where the reader was in each list, for the way back from a job.
const left = new Map();

function place() {
  const [path, query] = location.hash.slice(2).split("?");
  const [name, id] = path.split("/");
  const view = name === "jobs" && id ? "job" : Object.hasOwn(TABS, name) ? name : "fleet";
  return { view, id, path, query: new URLSearchParams(query) };
}

// The summary is also asked for between the refreshes of a costly view, so that an outage shows soon.
function getSummary() {
  if (!asking) {
    noteQuestion();
    asking = get("/page/summary").finally(() => (asking = null));
    asking.then(
      (summary) => noteAnswer("", summary.store),
      (error) => noteAnswer(error.status < 500 ? "" : error.message, ""),
    );
  }
  return asking;
}

async function refresh() {
  clearTimeout(timer);
  const [mine, here] = [++turn, place()];
  let [summary, content, outage, took] = [null, null, "", 0];
  try {
    summary = await getSummary();
    setNow(summary.now);
    const began = performance.now();
    content = await VIEWS[here.view](here, summary);
    took = performance.now() - began;
  } catch (error) {
    if (!(error instanceof Refusal)) reportError(error);
    if (error.status === 401) [summary, content] = [null, signInHelp(here)];
    else if (!(error.status < 500)) outage = error.message;
    else content = [h("h1", {}, "Nothing to show"), h("p", {}, sentence(error.message)), h("a", { href: "#/jobs" }, "All jobs")];
  }
  if (mine !== turn) return;
  if (content) show(here, summary, content);
  if (summary && BAD_LINKS.has(here.path)) {
    notify(`${BAD_LINKS.get(here.path)} You are still signed in as ${summary.caller.name}.`);
    history.replaceState(null, "", "#/fleet");
  }
  noteView(outage);
  // A view that is costly to make is asked for less often.
  if (!document.hidden) timer = setTimeout(refresh, Math.min(Math.max(REFRESH_MS, 8 * took), 20_000));
}

function show(here, summary, content) {
  update(header, navigation(here, summary));
  const [moved, acting] = [shown !== here.path, document.activeElement.closest(".actions")];
  if (moved) main.replaceChildren();
  update(main, content);
  // Another order or choice within one view leaves the reader where they are.
  if (drawn !== location.hash && drawn !== null && (moved || here.view === "jobs")) {
    const { top = 0, link } = left.get(location.hash) ?? {};
    const origin = [...main.querySelectorAll("a")].findLast((each) => each.href === link);
    if (moved) (origin ?? main).focus({ preventScroll: true });
    scrollTo(0, top);
  } else if (acting && document.activeElement === document.body) {
    acting.focus();
  }
  [shown, drawn] = [here.path, location.hash];
  document.title = `${main.querySelector("h1").textContent} · gpuq`;
  followLog(main.querySelector("[data-log]"));
  drawPlots(main.querySelector("[data-plots]"));
}

function navigation(here, summary) {
  const brand = h("a", { class: "brand", href: "#/fleet" }, "gpuq");
  if (!summary) return brand;
  const current = here.view === "job" ? "jobs" : here.view;
  const tabs = Object.entries(TABS).map(([name, label]) =>
    h("a", { href: `#/${name}`, "aria-current": name === current && "page" }, label),
  );
  const counts = [["RUNNING", "running"], ["QUEUED", "queued"], ["PENDING_REVIEW", "to review"]]
    .filter(([state]) => summary.jobs[state] || state !== "PENDING_REVIEW")
    .map(([state, label]) =>
      h("a", { class: `count ${state}`, href: `#/jobs?state=${state}` }, `${summary.jobs[state].toLocaleString("en")} ${label}`),
    );
  const signOut = h("button", { class: "quiet", "data-send": "POST /logout", "data-failure": "You are still signed in" }, "Sign out");
  return [
    brand,
    h("nav", { "aria-label": "Views" }, tabs),
    h("div", { class: "counts" }, counts),
    h("div", { class: "who" }, summary.caller.name, signOut),
  ];
}

function signInHelp(here) {
  const why = BAD_LINKS.has(here.path) ? `${BAD_LINKS.get(here.path)} ` : "";
  const how = [why, "Run ", h("code", {}, "gpuqctl dashboard"), " and open the link that it prints."];
  return h("div", { class: "empty" }, h("h1", {}, "Sign in"), h("p", {}, how));
}

// A form replaces its own fields in the address, and what depends on them. Other choices stay.
function applyFilters(event) {
  event.preventDefault();
  wasEmptied = event.type === "input";
  const { path, query } = place();
  for (const name of ["before", "after"]) query.delete(name);
  if (event.target.name === "metric") query.delete("sort");
  for (const [name, value] of new FormData(event.target.closest("form"))) {
    if (value.trim()) query.set(name, value.trim());
    else query.delete(name);
  }
  location.hash = `#/${path}?${query}`;
}

history.scrollRestoration = "manual";
handleButtons(refresh);
document.addEventListener("submit", applyFilters);
document.addEventListener("change", (event) => event.target.matches("select") && applyFilters(event));
document.addEventListener("input", (event) => event.target.matches("form input") && !event.target.value && applyFilters(event));
document.addEventListener("visibilitychange", () => {
  followLog(main.querySelector("[data-log]"));
  refresh();
});
addEventListener("hashchange", () => {
  notify("");
  if (place().view === "job") left.set(drawn, { top: scrollY, link: location.href });
  else if (!shown.startsWith("jobs/")) left.clear();
  for (const field of main.querySelectorAll("form[data-own] [name]")) {
    // What the reader has typed since emptying a field stays.
    const value = place().query.get(field.name) ?? "";
    if (value || field !== document.activeElement || !wasEmptied) field.value = value;
  }
  wasEmptied = false;
  refresh();
});
setInterval(() => document.hidden || getSummary().catch(() => null), REFRESH_MS);
refresh();
