// GPU time, cost and lost time, by user, node or job.

import { get } from "./api.js";
import { choices, h, table } from "./dom.js";
import { dollars, duration, printable } from "./format.js";

const GROUPINGS = [[null, "by user"], ["node", "by node"], ["job", "by job"]];
const SPANS = [["1d", "1d"], ["7d", "7d"], [null, "30d"], ["0", "all time"]];
const SUMMED = ["gpu_seconds", "lost_seconds", "cost", "lost_cost", "restarts", "waiting_seconds"];
const MOST_SHOWN = 500;
// Each answer reads every job's record, so it is kept for a while.
const KEPT_MS = 10_000;

let last = { path: "" };

export async function usageView({ query }) {
  const chosen = (options, name) => options.find(([value]) => value === query.get(name))?.[0] ?? null;
  const [by, since] = [chosen(GROUPINGS, "by"), chosen(SPANS, "since")];
  const path = `/usage?by=${by ?? "user"}&since=${since ?? "30d"}`;
  if (last.path !== path || performance.now() > last.until) {
    const began = performance.now();
    last = { path, rows: await get(path), until: performance.now() + Math.max(KEPT_MS, 20 * (performance.now() - began)) };
  }
  const used = last.rows.filter((row) => !row.pool).sort((a, b) => b.gpu_seconds - a.gpu_seconds);
  const shown = [...used.slice(0, MOST_SHOWN), ...last.rows.filter((row) => row.pool)];
  const total = Object.fromEntries(SUMMED.map((name) => [name, last.rows.reduce((sum, row) => sum + row[name], 0)]));
  const most = Math.max(...shown.map((row) => row.gpu_seconds));
  const headings = [{ node: "Node", job: "Job" }[by] ?? "User", "GPU time", "", "Cost", "Restarts", "Lost", "Lost cost", "Waited"];
  return [
    h("h1", {}, "Usage"),
    h("div", { class: "toolbar" }, choices("Rows", "by", GROUPINGS, by), choices("Time counted", "since", SPANS, since)),
    shown.length
      ? table(headings, [line(total, h("b", {}, "Total")), ...shown.map((row) => line(row, label(row), most))])
      : h("p", { class: "empty" }, "No GPU time was used."),
    used.length > MOST_SHOWN && h("p", { class: "muted" }, `These are the ${MOST_SHOWN} largest of ${used.length.toLocaleString("en")} rows. The total is of all.`),
    shown.length > 0 && h("p", { class: "muted" }, "Lost time is work that was not saved, and the time to start again. Waiting for a GPU afterwards is shown apart."),
  ];
}

function label(row) {
  if (row.pool) return h("span", { class: "muted" }, `pool ${row.pool}, ${row.unused}`);
  if (row.job) return [h("a", { href: `#/jobs/${row.job}` }, `${row.job} ${printable(row.name)}`), " ", h("span", { class: "muted" }, row.user)];
  return h("a", { href: `#/jobs?${new URLSearchParams(row.node ? { on: row.node } : { user: row.user })}` }, row.node ?? row.user);
}

function line(row, name, most) {
  const lostShare = row.lost_seconds / row.gpu_seconds || 0;
  const lost = h("i", { class: "lost", style: `right: 0; width: ${(100 * lostShare).toFixed(1)}%` });
  const bar = most > 0 && h("span", { class: `amount ${row.pool ? "QUEUED" : "BUSY"}`, style: `width: ${((100 * row.gpu_seconds) / most).toFixed(1)}%` }, lost);
  const cells = [
    row.cost > 0 && dollars(row.cost),
    row.restarts > 0 && row.restarts.toLocaleString("en"),
    row.lost_seconds > 0 && `${hours(row.lost_seconds)} (${Math.round(100 * lostShare)}%)`,
    row.lost_cost > 0 && dollars(row.lost_cost),
    row.waiting_seconds > 0 && duration(row.waiting_seconds),
  ];
  return h("tr", {}, h("td", { class: "wide" }, name), h("td", {}, hours(row.gpu_seconds)), h("td", { class: "share" }, bar), cells.map((cell) => h("td", {}, cell)));
}

// GPU time is priced by the hour, so it is never given in days.
function hours(seconds) {
  return seconds >= 3600 ? `${(seconds / 3600).toLocaleString("en", { maximumFractionDigits: 1 })}h` : duration(seconds);
}
