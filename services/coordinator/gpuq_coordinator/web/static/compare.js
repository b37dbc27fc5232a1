// The runs of a sweep, in one plot and one sortable table.

import { getPage } from "./api.js";
import { addressWith, choices, h, table } from "./dom.js";
import { badge, duration, number, params, plural, printable, runSeconds } from "./format.js";
import { filtersIn, form } from "./jobs.js";
import { colourOf, plots } from "./plots.js";

const MOST_LISTED = 1000;
const MOST_DRAWN = 50;
const OTHER_METRICS = 12;
const HIGHER_IS_BETTER = /acc|auc|f1|reward|score|bleu|precision|recall|iou/i;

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
  const jobs = page.items.filter((job) => Object.keys(job.metrics).length).reverse();
  if (!jobs.length) return [top, noMetrics()];
  const metrics = commonestFirst(jobs, "metrics");
  const metric = metrics.find((name) => name === query.get("metric")) ?? metrics.find((name) => /loss/i.test(name)) ?? metrics[0];
  const columns = columnsOf(commonestFirst(jobs, "params"), [metric, ...metrics.filter((name) => name !== metric).slice(0, OTHER_METRICS)]);
  const order = query.get("sort") ?? `${HIGHER_IS_BETTER.test(metric) ? "-" : ""}m:${metric}`;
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
      h("a", { href: `/series?ids=${ids}&metric=${encodeURIComponent(metric)}&csv`, download: true }, "Download CSV"),
    ),
    plots(`/page/series?ids=${ids}&metric=${encodeURIComponent(metric)}`, JSON.stringify(drawn.map((job) => [job.metrics, job.state])), describe),
    h("div", { class: "scrolls", "data-key": "table", tabindex: 0, role: "region", "aria-label": "Runs" }, runs(sorted, columns, order, colours)),
    page.next && h("p", { class: "muted" }, `Only the newest ${MOST_LISTED.toLocaleString("en")} jobs that match were looked at.`),
  ];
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
    { key: "state", title: "State", value: (job) => job.state, cell: (job) => badge(job.state) },
    { key: "time", title: "Time", value: runSeconds, cell: (job) => duration(runSeconds(job)) },
    { key: "lost", title: "Lost", value: lost, cell: (job) => (lost(job) ? duration(lost(job)) : "") },
    ...metricNames.slice(1).map(metric),
  ];
}

// Numbers come before text, and values that are missing or not finite come last, in either direction.
function sortBy(jobs, { value }, descending) {
  const kind = (each) => (each === undefined ? 3 : each === null ? 2 : typeof each === "string" ? 1 : 0);
  const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0) * (descending ? -1 : 1);
  const pairs = jobs.map((job) => [value(job), job]);
  return pairs.sort(([a], [b]) => kind(a) - kind(b) || compare(a, b)).map(([, job]) => job);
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
