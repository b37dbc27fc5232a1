// One row for each GPU, with its attempts over time.

import { allWorkers, get } from "./api.js";
import { choices, h } from "./dom.js";
import { filtered, noWorkers, workerFilters } from "./fleet.js";
import { duration, now, printable, words, workerState } from "./format.js";

const SPANS = [60, 300, 1800, 3 * 3600, 86400, 7 * 86400];
const LEGEND = ["RUNNING", "COMPLETED", "FAILED", "LOST", "INTERRUPTED", "CANCELLED"];
const USUAL_SPAN = 3 * 3600;
// With more rows than this, there are filters.
const FEW_ROWS = 16;
// Checkpoints closer together than this share of the width get one mark.
const CLOSEST_MARKS = 0.006;

export async function timelineView({ query }) {
  const chosen = SPANS.find((each) => each === +query.get("seconds"));
  const [workers, rows] = await Promise.all([allWorkers(), get(`/page/timeline?seconds=${chosen ?? USUAL_SPAN}`)]);
  // Unless one is chosen, a young cluster gets the shortest span that shows all of it.
  const history = now() - Math.min(...Object.values(rows).map((bars) => bars[0].start));
  const snug = SPANS.find((each) => each >= history);
  if (!chosen && snug < USUAL_SPAN) return timelineView({ query: new Map([...query, ["seconds", snug]]) });
  const span = chosen ?? USUAL_SPAN;
  const present = new Set(workers.map((worker) => worker.name));
  const departed = Object.keys(rows).filter((name) => !present.has(name)).sort();
  workers.push(...departed.map((name) => ({ name, node: rows[name][0].node || name, state: "DEPARTED" })));
  if (!workers.length) return [h("h1", {}, "Timeline"), noWorkers()];
  const [since, shown] = [now() - span, filtered(workers, query)];
  const keys = [
    LEGEND.map((state) => h("span", {}, h("i", { class: `bar ${state}` }), words(state))),
    h("span", {}, h("i", { class: "key lost" }), "time lost"),
    h("span", {}, h("i", { class: "key save" }), "checkpoint"),
    h("span", {}, "↻ a later attempt"),
  ];
  const count = { 300: 5, [7 * 86400]: 7 }[span] ?? 6;
  const ticks = Array.from({ length: count }, (_, i) => h("span", {}, `−${duration((span * (count - i)) / count)}`));
  const row = (worker, index) =>
    h(
      "div",
      { class: `row ${worker.node === shown[index - 1]?.node ? "" : "first"}`, "data-key": worker.name },
      h("a", { class: `name ${workerState(worker)}`, title: words(workerState(worker)), href: `#/jobs?on=${encodeURIComponent(worker.name)}&ever=1` }, worker.name),
      h("div", { class: "lane" }, (Object.hasOwn(rows, worker.name) ? rows[worker.name] : []).map((each) => bar(each, since, span))),
    );
  const longest = Math.max(...shown.map((worker) => worker.name.length), 8);
  return [
    h("h1", {}, "Timeline"),
    (workers.length > FEW_ROWS || shown.length < workers.length) && workerFilters(workers, query),
    h("div", { class: "toolbar", "data-key": "span" }, choices("Time shown", "seconds", SPANS.map((each) => [each, duration(each)]), span), h("div", { class: "legend" }, keys)),
    h("div", { class: "timeline", style: `--longest: ${longest}; --ticks: ${count}`, "data-key": "rows" }, h("div", { class: "row axis" }, h("span"), h("div", {}, ticks)), shown.map(row)),
    !shown.length && h("p", { class: "empty" }, "No worker matches."),
  ];
}

function bar(attempt, since, span) {
  const [state, end] = [attempt.state, attempt.end ?? now()];
  const percent = (time) => (100 * Math.min(Math.max(time - since, 0), span)) / span;
  const width = percent(end) - percent(attempt.start);
  const more = attempt.count > 1 ? ` and ${attempt.count - 1} more` : "";
  const name = printable(attempt.name);
  const story = [
    `job ${attempt.job} ${name}, attempt ${attempt.attempt}${more}: ${words(state)}${attempt.end ? " after" : " for"} ${duration(end - attempt.start)}`,
    attempt.lost_seconds > 0 && `${duration(attempt.lost_seconds)} lost`,
  ].filter(Boolean).join("; ");
  // What lies inside a bar is placed by its share of the part that shows.
  const inside = (time) => (100 * (percent(time) - percent(attempt.start))) / (width || 1);
  const hatch = ([from, until]) => until > since && h("i", { class: "lost", style: `left: ${inside(from).toFixed(2)}%; right: ${(100 - inside(until)).toFixed(2)}%` });
  const saves = new Map(attempt.saves.filter((time) => time > since).map((time) => [Math.floor(time / span / CLOSEST_MARKS), time]));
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
    attempt.lost.map(hatch),
    [...saves.values()].map((time) => h("i", { class: "save", style: `left: ${inside(time).toFixed(2)}%` })),
    width > 2 && h("span", {}, `${attempt.attempt > 1 ? "↻ " : ""}${attempt.job} ${name}${attempt.lost_seconds > 0 ? `, ${duration(attempt.lost_seconds)} lost` : ""}`),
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
