// The runs of a sweep, in one plot and one sortable table.

import { getPage } from "./api.js";
import { addressWith, choices, h, table } from "./dom.js";
import { badge, duration, jobState, number, params, plural, printable, runSeconds, timeTaken } from "./format.js";
import { filtersIn, form } from "./jobs.js";
import { colourOf, plots } from "./plots.js";

const MOST_LISTED = 1000;
const MOST_DRAWN = 50;
const OTHER_METRICS = 12;
const LOWER_IS_BETTER = /loss|err|perplex|ppl/i;
const HIGHER_IS_BETTER = /acc|auc|f1|reward|return|score|bleu|rouge|precision|recall|iou|dice|psnr|ssim|(^|[^a-z])m?ap([^a-z]|$)/i;

export async function compareView({ query }) {
  const filters = filtersIn(query);
  const top = [h("h1", {}, "Compare"), form(query)];
  let page;
  try {
    page = await getPage(`/jobs?${filters}&limit=${MOST_LISTED}&newest_first&with_specs=false`);
  } catch (error) {
    if (![400, 404].includes(error.status)) throw error;
    return [top, h("p", { class: "empty" }, error.message)];
  }
  // Without a filter, the jobs that were never meant to be compared would crowd out the runs.
  const names = new Set(page.items.filter((job) => Object.keys(job.metrics).length).map((job) => job.name));
  const jobs = page.items.filter((job) => filters.size || names.has(job.name)).reverse();
  const metrics = commonestFirst(jobs, "metrics");
  if (!metrics.length) return [top, noMetrics()];
  const metric = chosenMetric(metrics, query.get("metric"));
  const columns = columnsOf(commonestFirst(jobs, "params"), [metric, ...metrics.filter((name) => name !== metric).slice(0, OTHER_METRICS)]);
  const order = chosenOrder(metric, query.get("sort"));
  const sorted = sortBy(jobs, columns.find((column) => column.key === order.replace(/^-/, "")) ?? columns[0], order.startsWith("-"));
  const having = sorted.filter((job) => Object.hasOwn(job.metrics, metric));
  const drawn = having.slice(0, MOST_DRAWN);
  const colours = new Map(drawn.toSorted((a, b) => a.id - b.id).map((job, index) => [job.id, colourOf(index)]));
  const ids = [...colours.keys()].join();
  const isLog = query.get("scale") === "log";
  const describe = (series) => {
    const label = (id) => `${id} ${params(drawn.find((job) => job.id === id)) || printable(drawn.find((job) => job.id === id).name)}:`;
    const curves = series.map((each) => ({ ...each, label: label(each.job), colour: colours.get(each.job) }));
    const note = having.length > drawn.length ? `the first ${drawn.length} of ${having.length} runs` : plural(drawn.length, "run");
    return curves.length ? [{ title: printable(metric), note, height: 340, isLog, curves, marks: [] }] : [];
  };
  const option = (name) => h("option", { value: name, selected: name === metric }, printable(name));
  return [
    top,
    h(
      "div",
      { class: "toolbar", "data-key": "choices" },
      h("form", { "data-key": metric }, h("select", { name: "metric", "aria-label": "Metric" }, metrics.toSorted().map(option))),
      choices("Scale", "scale", [[null, "linear"], ["log", "log"]], isLog ? "log" : null),
      h("a", { href: `/series?ids=${ranges(having)}&metric=${encodeURIComponent(metric)}&csv`, download: true }, "Download CSV"),
    ),
    plots(`/page/series?ids=${ids}&metric=${encodeURIComponent(metric)}`, JSON.stringify(drawn.map((job) => [job.metrics, job.state])), describe),
    h("div", { class: "scrolls", "data-key": "table", tabindex: 0, role: "region", "aria-label": "Runs" }, runs(sorted, columns, order, colours)),
    page.next && h("p", { class: "muted" }, `Only the newest ${MOST_LISTED.toLocaleString("en")} jobs that match were looked at.`),
  ];
}

// The browser remembers the reader's choices. Until there is one, the plainest loss is shown.
function chosenMetric(metrics, asked) {
  const earlier = JSON.parse(localStorage.getItem("metrics") ?? "[]");
  if (metrics.includes(asked) && earlier[0] !== asked) localStorage.setItem("metrics", JSON.stringify([...new Set([asked, ...earlier])].slice(0, 50)));
  const losses = metrics.filter((name) => /loss/i.test(name)).sort((a, b) => a.length - b.length);
  return [asked, ...earlier, ...losses, ...metrics].find((name) => metrics.includes(name));
}

function chosenOrder(metric, asked) {
  if (asked?.replace(/^-/, "") === `m:${metric}`) localStorage.setItem(`order ${metric}`, asked);
  const isHigherBetter = !LOWER_IS_BETTER.test(metric) && HIGHER_IS_BETTER.test(metric);
  return asked ?? localStorage.getItem(`order ${metric}`) ?? `${isHigherBetter ? "-" : ""}m:${metric}`;
}

// A thousand single ids would make too long an address.
function ranges(jobs) {
  const runs = [];
  for (const id of jobs.map((job) => job.id).sort((a, b) => a - b)) {
    if (runs.at(-1)?.[1] === id - 1) runs.at(-1)[1] = id;
    else runs.push([id, id]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}-${last}`)).join();
}

function commonestFirst(jobs, field) {
  const groups = Map.groupBy(jobs.flatMap((job) => Object.keys(job[field])), (name) => name);
  return [...groups.keys()].sort().sort((a, b) => groups.get(b).length - groups.get(a).length);
}

function noMetrics() {
  const flag = h("code", {}, "--metric 'loss=loss ([0-9.]+)'");
  return h("p", { class: "empty" }, "No such job has metrics. They come from TensorBoard event files, and from patterns such as ", flag, ".");
}

// Each column has a key for the address, a title, a job's value to sort by, and its cell.
function columnsOf(paramNames, metricNames) {
  const own = (object, name) => (Object.hasOwn(object, name) ? object[name] : undefined);
  const link = (job, text) => h("a", { href: `#/jobs/${job.id}` }, text);
  const param = (name) => ({
    key: `p:${name}`,
    title: name,
    value: (job) => (Number.isFinite(+own(job.params, name)) ? +job.params[name] : own(job.params, name)),
    cell: (job) => printable(own(job.params, name) ?? ""),
  });
  const metric = (name) => ({
    key: `m:${name}`,
    title: printable(name),
    value: (job) => own(job.metrics, name),
    cell: (job) => (Object.hasOwn(job.metrics, name) ? number(job.metrics[name]) : ""),
  });
  const lost = (job) => job.attempts.reduce((sum, each) => sum + each.lost_seconds, 0);
  return [
    { key: "id", title: "Id", value: (job) => job.id, cell: (job) => link(job, job.id) },
    metric(metricNames[0]),
    ...paramNames.map(param),
    { key: "name", title: "Name", value: (job) => job.name, cell: (job) => link(job, printable(job.name)) },
    { key: "state", title: "State", value: (job) => job.state, cell: (job) => badge(jobState(job)) },
    { key: "time", title: "Time", value: runSeconds, cell: timeTaken },
    { key: "lost", title: "Lost", value: lost, cell: (job) => (lost(job) ? duration(lost(job)) : "") },
    ...metricNames.slice(1).map(metric),
  ];
}

// Numbers come before text, and values that are missing or not finite come last, in either direction.
// By a metric, completed runs come first, then unfinished ones, then those that broke off.
function sortBy(jobs, { key, value }, descending) {
  const kind = (each) => (each === undefined ? 3 : each === null ? 2 : typeof each === "string" ? 1 : 0);
  const progress = (job) => (!key.startsWith("m:") || job.state === "COMPLETED" ? 0 : job.finished_at ? 2 : 1);
  const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0) * (descending ? -1 : 1);
  const pairs = jobs.map((job) => [value(job), job]);
  return pairs.sort(([a, one], [b, other]) => kind(a) - kind(b) || progress(one) - progress(other) || compare(a, b)).map(([, job]) => job);
}

function runs(jobs, columns, order, colours) {
  const heading = ({ key, title }) => {
    const direction = order === key ? "ascending" : order === `-${key}` && "descending";
    return h("th", { scope: "col", "aria-sort": direction }, h("a", { href: addressWith({ sort: order === key ? `-${key}` : key }) }, title));
  };
  const swatch = (job) => h("i", { class: "swatch", style: `background: ${colours.get(job.id) ?? "none"}` });
  const row = (job) => h("tr", { "data-key": job.id }, columns.map(({ cell }, index) => h("td", {}, index === 0 && swatch(job), cell(job))));
  return table(columns.map(heading), jobs.map(row));
}
