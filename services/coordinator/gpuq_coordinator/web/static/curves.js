// One job's curves, with its checkpoints and restarts marked.

import { choices, h } from "./dom.js";
import { number, printable } from "./format.js";
import { colourOf, plots } from "./plots.js";

const SAME_STEP_SECONDS = 0.02;

export function curves(job, query) {
  const isLog = query.get("scale") === "log";
  const plot = (series) => ({
    title: printable(series.name),
    isTimed: Boolean(series.unit),
    note: `last ${number(series.values.at(-1))}${series.unit ? ` ${series.unit}` : ""}${series.thinned ? " · thinned" : ""}`,
    height: series.unit ? 120 : 190,
    isLog: isLog && !series.unit,
    curves: [{ ...series, label: "", colour: colourOf(0) }],
    marks: marksOf(job, series),
  });
  const legend = [["save", "checkpoint"], ["restart", "lost or requeued"]].map(([kind, text]) => h("span", {}, h("i", { class: `key ${kind}` }), text));
  return [
    h(
      "div",
      { class: "toolbar" },
      h("div", { class: "legend" }, legend),
      choices("Scale", "scale", [[null, "linear"], ["log", "log"]], isLog ? "log" : null),
      job.sweep && h("a", { href: `#/compare?ids=${job.sweep}` }, "Compare its sweep"),
      h("a", { href: `/series?ids=${job.id}&csv`, download: true }, "Download CSV"),
    ),
    plots(`/page/series?ids=${job.id}`, JSON.stringify([job.metrics, job.readings, job.state, job.last_output_at, job.saves]), (found) => found.map(plot)),
  ];
}

// A checkpoint is at the last point that it holds, by the rule of count_before_save() in the coordinator.
// A restart is where the points of the next attempt take over.
function marksOf(job, { steps, times, attempts }) {
  const marks = [];
  job.attempts.forEach(({ number: attempt, unsaved_since: wasLost }, index) => {
    for (const time of job.saves[index]) {
      const isOwn = (i) => attempts[i] === attempt;
      const before = times.findLastIndex((each, i) => isOwn(i) && each <= time);
      const next = times.findIndex((each, i) => isOwn(i) && each > time);
      const isBeside = next >= 0 && times[next] - time <= Math.min(SAME_STEP_SECONDS, before < 0 ? Infinity : (time - times[before]) / 2);
      const at = isBeside ? next : before;
      if (at >= 0) marks.push({ kind: "save", step: steps[at] });
    }
    if (wasLost) marks.push({ kind: "restart", step: steps[Math.max(attempts.findLastIndex((each) => each <= attempt), 0)] });
  });
  return marks;
}
