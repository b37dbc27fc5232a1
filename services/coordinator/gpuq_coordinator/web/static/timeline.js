// One row for each GPU, with its attempts over time.

import { allWorkers, get } from "./api.js";
import { h } from "./dom.js";
import { noWorkers } from "./fleet.js";
import { duration, now, printable, words } from "./format.js";

const SPANS = [60, 300, 1800, 3 * 3600, 86400, 7 * 86400];
const LEGEND = ["RUNNING", "COMPLETED", "FAILED", "LOST", "INTERRUPTED", "CANCELLED"];
const USUAL_SPAN = 3 * 3600;
const TICKS = 5;

export async function timelineView({ query }) {
  const chosen = SPANS.find((each) => each === +query.get("seconds"));
  const [workers, rows] = await Promise.all([allWorkers(), get(`/page/timeline?seconds=${chosen ?? USUAL_SPAN}`)]);
  // Unless one is chosen, a young cluster gets the shortest span that shows all of it.
  const history = now() - Math.min(...Object.values(rows).map((bars) => bars[0].start));
  const snug = SPANS.find((each) => each >= history);
  if (!chosen && snug < USUAL_SPAN) return timelineView({ query: new Map([["seconds", snug]]) });
  const span = chosen ?? USUAL_SPAN;
  const present = new Set(workers.map((worker) => worker.name));
  const departed = Object.keys(rows).filter((name) => !present.has(name));
  workers.push(...departed.map((name) => ({ name, node: name.replace(/-[^-]*$/, ""), state: "DEPARTED" })));
  if (!workers.length) return [h("h1", {}, "Timeline"), noWorkers()];
  const since = now() - span;
  const choices = SPANS.map((each) =>
    h("a", { href: `#/timeline?seconds=${each}`, "aria-current": each === span && "true" }, duration(each)),
  );
  const keys = LEGEND.map((state) => h("span", {}, h("i", { class: `bar ${state}` }), words(state)));
  const ticks = Array.from({ length: TICKS }, (_, i) => h("span", {}, `−${duration(span * (1 - i / TICKS))}`));
  const row = (worker, index) =>
    h(
      "div",
      { class: `row ${worker.node === workers[index - 1]?.node ? "" : "first"}`, "data-key": worker.name },
      h("span", { class: `name ${worker.state}`, title: `${worker.name}: ${words(worker.state)}` }, worker.name),
      h("div", { class: "lane" }, (Object.hasOwn(rows, worker.name) ? rows[worker.name] : []).map((each) => bar(each, since, span))),
    );
  return [
    h("h1", {}, "Timeline"),
    h(
      "div",
      { class: "toolbar" },
      h("nav", { class: "choices", "aria-label": "Time shown" }, choices),
      h("div", { class: "legend" }, keys, h("span", {}, "↻ a later attempt")),
    ),
    h("div", { class: "timeline" }, h("div", { class: "row axis" }, h("span"), h("div", {}, ticks)), workers.map(row)),
  ];
}

function bar(attempt, since, span) {
  const [state, end] = [attempt.state, attempt.end ?? now()];
  const percent = (time) => (100 * Math.min(Math.max(time - since, 0), span)) / span;
  const width = percent(end) - percent(attempt.start);
  const more = attempt.count > 1 ? ` and ${attempt.count - 1} more` : "";
  const name = printable(attempt.name);
  const story = `job ${attempt.job} ${name}, attempt ${attempt.attempt}${more}: ${words(state)}, ${duration(end - attempt.start)}`;
  return h(
    "a",
    {
      class: `bar ${state} ${attempt.job === marked ? "marked" : ""}`,
      href: `#/jobs/${attempt.job}`,
      style: `right: ${(100 - percent(end)).toFixed(2)}%; width: ${width.toFixed(2)}%`,
      title: story,
      "aria-label": story,
      "data-key": `${attempt.job}.${attempt.attempt}`,
      "data-job": attempt.job,
    },
    width > 2 && `${attempt.attempt > 1 ? "↻ " : ""}${attempt.job} ${name}`,
  );
}

// Pointing at an attempt marks the others of its job.
let marked = 0;

function mark({ target }) {
  const job = +(target.dataset?.job ?? 0);
  if (job === marked) return;
  marked = job;
  for (const each of document.querySelectorAll(`.marked, [data-job="${job}"]`)) {
    each.classList.toggle("marked", +each.dataset.job === job);
  }
}

document.addEventListener("mouseover", mark);
document.addEventListener("focusin", mark);
