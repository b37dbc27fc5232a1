// Chooses the view by the address, refreshes it, and carries out its buttons.

import { Refusal, get, send } from "./api.js";
import { h, update } from "./dom.js";
import { fleetView } from "./fleet.js";
import { sentence, setNow } from "./format.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { followLog } from "./log.js";
import { timelineView } from "./timeline.js";

const REFRESH_MS = 1500;
const VIEWS = { fleet: fleetView, timeline: timelineView, jobs: jobsView, job: jobView };
const TABS = { fleet: "Fleet", timeline: "Timeline", jobs: "Jobs" };
const [header, trouble, main] = ["header", "#trouble", "main"].map((s) => document.querySelector(s));

let turn = 0;
let timer;
let shown = "";
let drawn = null;
let refused = "";
// Where the reader was in each list, for the way back from a job.
const left = new Map();
function place() {
  const [path, query] = location.hash.slice(2).split("?");
  const [name, id] = path.split("/");
  const view = name === "jobs" && id ? "job" : Object.hasOwn(TABS, name) ? name : "fleet";
  return { view, id, path, query: new URLSearchParams(query) };
}

async function refresh() {
  clearTimeout(timer);
  const [mine, began, here] = [++turn, performance.now(), place()];
  let [summary, content, outage] = [null, null, ""];
  try {
    summary = await get("/page/summary");
    setNow(summary.now);
    content = await VIEWS[here.view](here, summary);
  } catch (error) {
    if (!(error instanceof Refusal)) reportError(error);
    if (error.status === 401) [summary, content] = [null, signInHelp(here)];
    else if (!(error.status < 500)) outage = `Not up to date: ${error.message}. Trying again.`;
    else content = [h("h1", {}, "Nothing to show"), h("p", {}, sentence(error.message)), h("a", { href: "#/jobs" }, "All jobs")];
  }
  if (mine !== turn) return;
  if (content) show(here, summary, content);
  trouble.textContent = outage || refused;
  trouble.hidden = !trouble.textContent;
  // A view that is costly to make is asked for less often.
  const pause = Math.min(Math.max(REFRESH_MS, 8 * (performance.now() - began)), 20_000);
  if (!document.hidden) timer = setTimeout(refresh, pause);
}

function show(here, summary, content) {
  update(header, navigation(here, summary));
  const [moved, acting] = [shown !== here.path, document.activeElement.closest(".actions")];
  if (moved) main.replaceChildren();
  update(main, content);
  if (drawn !== location.hash && drawn !== null) {
    const { top = 0, link } = left.get(location.hash) ?? {};
    const origin = [...main.querySelectorAll("a")].find((each) => each.href === link);
    if (moved) (origin ?? main).focus({ preventScroll: true });
    scrollTo(0, top);
  } else if (acting && document.activeElement === document.body) {
    acting.focus();
  }
  [shown, drawn] = [here.path, location.hash];
  document.title = `${main.querySelector("h1").textContent} · gpuq`;
  followLog(document.hidden ? null : main.querySelector("[data-log]"));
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
  const signOut = h("button", { class: "quiet", "data-send": "POST /logout" }, "Sign out");
  return [
    brand,
    h("nav", { "aria-label": "Views" }, tabs),
    h("div", { class: "counts" }, counts),
    h("div", { class: "who" }, summary.caller.name, signOut),
  ];
}

function signInHelp(here) {
  const why = here.path === "used-link" ? "That link has been used, or has expired. " : "";
  const how = [why, "Run ", h("code", {}, "gpuqctl dashboard"), " and open the link that it prints."];
  return h("div", { class: "empty" }, h("h1", {}, "Sign in"), h("p", {}, how));
}

document.addEventListener("click", async ({ target }) => {
  const { send: order, confirm: question } = target.closest("[data-send]")?.dataset ?? {};
  if (!order || (question && !confirm(question))) return;
  const [method, path] = order.split(" ");
  refused = await send(path, { method }).then(() => "", (error) => `Refused: ${error.message}`);
  refresh();
});

function applyFilters(event) {
  event.preventDefault();
  const filled = [...new FormData(event.target.closest("form"))].filter(([, value]) => value.trim());
  location.hash = `#/${place().path}?${new URLSearchParams(filled)}`;
}

history.scrollRestoration = "manual";
document.addEventListener("submit", applyFilters);
document.addEventListener("change", (event) => event.target.matches("select") && applyFilters(event));
document.addEventListener("visibilitychange", refresh);
addEventListener("hashchange", () => {
  refused = "";
  if (place().view === "job") left.set(drawn, { top: scrollY, link: location.href });
  else if (!shown.startsWith("jobs/")) left.clear();
  for (const field of main.querySelectorAll("form [name]")) {
    field.value = place().query.get(field.name) ?? "";
  }
  refresh();
});
refresh();
