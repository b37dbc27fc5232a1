// The queue, and the jobs that have left it.

import { get, getPage } from "./api.js";
import { h, table } from "./dom.js";
import { badge, jobState, params, plural, printable, saved, sentence, timeTaken, words } from "./format.js";

const PAGE = 50;
const UNFINISHED = ["QUEUED", "PENDING_REVIEW", "RUNNING"];
const STATES = [...UNFINISHED, "COMPLETED", "FAILED", "CANCELLED"];
const FILTERS = { search: "Name or param", user: "User", on: "Worker or node", ids: "Ids" };
const HEADINGS = ["Id", "Name", "User", "State", "Worker", "Try", "Time", "Saved", "Detail"];

export async function jobsView({ query }) {
  // The queue reads from its front, and history from its end.
  const ascending = (query.get("state") ?? "").split(",").every((state) => UNFINISHED.includes(state));
  const backwards = query.has("before");
  const asked = filtersIn(query);
  const filters = asked.toString();
  asked.set("limit", PAGE + 1);
  asked.set("newest_first", ascending === backwards);
  asked.set("page_token", query.get("before") ?? query.get("after") ?? "");
  let found, tally;
  try {
    [{ items: found }, tally] = await Promise.all([getPage(`/jobs?${asked}&with_specs=false`), get(`/page/count?${filters}`)]);
  } catch (error) {
    if (![400, 404].includes(error.status)) throw error;
    return [h("h1", {}, "Jobs"), form(query), h("p", { class: "empty" }, error.message)];
  }
  const [jobs, more] = [found.slice(0, PAGE), found.length > PAGE];
  if (backwards) jobs.reverse();
  const paged = backwards || query.has("after");
  const link = (label, wanted, rest) =>
    h("a", { class: "button", "data-key": label, href: wanted && `#/jobs?${filters}${rest}` }, label);
  const pager = h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    link("First", paged, ""),
    link("Previous", jobs.length > 0 && (backwards ? more : paged), `&before=${jobs[0]?.id}`),
    link("Next", jobs.length > 0 && (backwards || more), `&after=${jobs.at(-1)?.id}`),
  );
  const nothing = filters || paged ? "No job matches." : ["No jobs yet. Submit one with ", h("code", {}, "gpuqctl submit train.sh"), "."];
  return [
    h("h1", {}, "Jobs ", h("span", { class: "muted" }, `${tally.is_cut ? "at least " : ""}${plural(tally.count, "job")}`)),
    form(query),
    h("div", { class: "toolbar", "data-key": "bulk" }, filters ? bulk(jobs, filters, tally) : h("span"), (paged || more) && pager),
    jobs.length ? table(HEADINGS, jobs.map(row)) : h("p", { class: "empty" }, nothing),
    (paged || more) && pager.cloneNode(true),
  ];
}

// The part of the address that chooses jobs.
export function filtersIn(query) {
  const names = ["state", "name", ...Object.keys(FILTERS), ...(query.get("on") ? ["ever"] : [])];
  return new URLSearchParams([...query].filter(([name]) => names.includes(name)));
}

// These act on all that the filters match, and not only on this page.
function bulk(jobs, filters, tally) {
  const applies = (states) => tally.own_states.some((state) => states.includes(state));
  const button = (label, route, extra) => h("button", { "data-key": label, "data-send": `POST /page/${route}?${filters}`, "data-ask": true, ...extra }, label);
  return h(
    "div",
    { class: "actions", tabindex: -1 },
    jobs.some((job) => Object.keys(job.metrics).length) && h("a", { class: "button", "data-key": "compare", href: `#/compare?${filters}` }, "Compare these"),
    applies(["FAILED", "CANCELLED"]) && button("Retry these", "retry"),
    applies(UNFINISHED) && button("Cancel these", "cancel", { class: "danger" }),
  );
}

export function form(query) {
  const choices = [["", "all"], [UNFINISHED.join(), "unfinished"], ...STATES.map((s) => [s, words(s)])];
  const options = choices.map(([value, label]) => h("option", { value, selected: value === query.get("state") }, label));
  const hints = { search: "train seed=17", ids: "7 12-19" };
  return h(
    "form",
    { class: "toolbar", role: "search", "data-key": "filters", "data-own": true },
    h("label", {}, "State", h("select", { name: "state" }, options)),
    Object.entries(FILTERS).map(([name, label]) =>
      h("label", {}, label, h("input", { name, value: query.get(name), placeholder: hints[name], autocomplete: "off" })),
    ),
    h("button", {}, "Filter"),
  );
}

export function exportTrouble(job) {
  return job.export?.state === "failing" ? `its export fails, and is tried again: ${job.export.message}` : "";
}

function row(job) {
  const link = h("a", { href: `#/jobs/${job.id}` }, printable(job.name));
  return h(
    "tr",
    { "data-key": job.id },
    h("td", {}, h("a", { href: `#/jobs/${job.id}` }, job.id)),
    h("td", { class: "wide" }, link, " ", h("span", { class: "muted" }, params(job))),
    h("td", {}, job.user),
    h("td", {}, badge(jobState(job))),
    h("td", { class: "wraps" }, job.worker && job.attempts.at(-1).members.map((each) => each.worker).join(" + ")),
    h("td", {}, job.attempt),
    h("td", {}, timeTaken(job)),
    h("td", {}, saved(job)),
    h("td", { class: "wide muted" }, sentence(job.message || exportTrouble(job) || (job.notes.at(-1) ?? ""))),
  );
}
