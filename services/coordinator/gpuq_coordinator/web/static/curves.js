// One job's curves, with its checkpoints and restarts marked.

import { choices, h } from "./dom.js";
import { number, printable } from "./format.js";
import { colourOf, plots } from "./plots.js";

export function curves(job, query) {
  const isLog = query.get("scale") === "log";
  const plot = (series) => ({
    title: printable(series.name),
    note: `last ${number(series.values.at(-1))}${series.thinned ? " · thinned" : ""}`,
    height: 190,
    isLog,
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
    plots(`/page/series?ids=${job.id}`, JSON.stringify([job.metrics, job.state, job.last_output_at, job.saves]), (found) => found.map(plot)),
  ];
}

// A checkpoint is at the last point before it. A restart is where the points of the next attempt take over.
function marksOf(job, { steps, times, attempts }) {
  const marks = [];
  job.attempts.forEach(({ number: attempt, unsaved_since: wasLost }, index) => {
    for (const time of job.saves[index]) {
      const at = times.findLastIndex((each, i) => attempts[i] === attempt && each <= time + 0.05);
      if (at >= 0) marks.push({ kind: "save", step: steps[at] });
    }
    if (wasLost) marks.push({ kind: "restart", step: steps[Math.max(attempts.findLastIndex((each) => each <= attempt), 0)] });
  });
  return marks;
}
