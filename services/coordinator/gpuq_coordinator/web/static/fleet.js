// Every GPU, by node.

import { allWorkers, get, getAll } from "./api.js";
import { addressWith, h } from "./dom.js";
import { age, badge, dollars, duration, now, plural, printable, sentence, size, words, workerState } from "./format.js";

// With more workers than this on show, the tiles are smaller.
const MOST_IN_FULL = 16;
const ORDER = ["BUSY", "IDLE", "OCCUPIED", "DRAINING", "DRAINED", "UNHEALTHY", "LOST", "LEFT"];

export async function fleetView({ query }, { worker_ttl: ttl }) {
  const [workers, running, pools] = await Promise.all([
    allWorkers(),
    getAll("/jobs?state=RUNNING,PENDING_REVIEW&with_specs=false"),
    get("/page/pools"),
  ]);
  if (!workers.length) return [h("h1", {}, "Fleet"), pools.length ? pools.map(pool) : noWorkers()];
  const jobs = new Map(running.map((job) => [job.id, job]));
  const shown = filtered(workers, query);
  const nodes = Map.groupBy(workers, (worker) => worker.node);
  const rentals = new Map(pools.flatMap((each) => each.machines.map((machine) => [machine.node, { ...machine, pool: each.name }])));
  const tileOf = (worker) => tile(worker, jobs.get(worker.job), ttl);
  const sections = [...Map.groupBy(shown, (worker) => worker.node)].map(([name, members]) => node(name, nodes.get(name), members.map(tileOf), rentals.get(name)));
  return [
    h("h1", {}, "Fleet ", h("span", { class: "muted" }, `${plural(workers.length, "worker")} on ${plural(nodes.size, "node")}`)),
    workerFilters(workers, query),
    pools.map(pool),
    h("div", { class: `nodes ${shown.length > MOST_IN_FULL ? "compact" : ""}`, "data-key": "nodes" }, sections),
    !shown.length && h("p", { class: "empty" }, "No worker matches."),
  ];
}

export function filtered(workers, query) {
  const [state, part] = [query.get("state"), (query.get("find") ?? "").toLowerCase()];
  const texts = (worker) => [worker.name, worker.node, ...(worker.classes ?? [])];
  return workers.filter(
    (worker) => (!state || workerState(worker) === state) && texts(worker).some((text) => text.toLowerCase().includes(part)),
  );
}

// The tally by state, in which each count is a link, and a field to find workers by name or class.
export function workerFilters(workers, query) {
  const [groups, current] = [Map.groupBy(workers, workerState), query.get("state")];
  const link = (state, label) =>
    h("a", { class: `chip ${state}`, href: addressWith({ state }), "aria-current": state === current && "true", "data-key": state ?? "all" }, label);
  const states = [...new Set([...ORDER, ...groups.keys()])].filter((state) => groups.has(state) || state === current);
  const field = h("input", { name: "find", value: query.get("find"), placeholder: "Node or class", "aria-label": "Node or class", autocomplete: "off" });
  return h(
    "div",
    { class: "toolbar", "data-key": "filters" },
    h("nav", { class: "chips", "aria-label": "States" }, link(null, "all"), states.map((state) => link(state, `${groups.get(state)?.length ?? 0} ${words(state)}`))),
    h("form", { role: "search", "data-own": true }, field),
  );
}

export function noWorkers() {
  const command = h("code", {}, "gpuqctl token create --role worker --name NAME");
  return h("p", { class: "empty" }, "No worker has joined. ", command, " prints how to add a node.");
}

function pool(each) {
  const facts = [
    each.provider,
    `${each.machines.length} of ${plural(each.max_nodes, "machine")}`,
    `${dollars(each.rate)}/h`,
    `${dollars(each.spent)}${each.budget ? ` of ${dollars(each.budget)}` : ""} spent`,
    each.removing && "being removed",
  ];
  // A machine that runs is shown below, as a node.
  const changing = each.machines.filter((machine) => machine.state !== "RUNNING");
  const machine = ({ node, id, state, offer, message }) =>
    h(
      "li",
      { class: "tile DRAINING", "data-key": node || id },
      h("div", { class: "top" }, h("b", { title: node }, printable(node || id)), badge(state)),
      node && h("div", { class: "job" }, `${offer.gpus} x ${printable(offer.gpu_model || "GPU")} at ${dollars(offer.price)}/h`),
      message && h("div", { class: "message" }, printable(message)),
    );
  return h(
    "section",
    { class: "node pool", "data-key": `pool ${each.name}` },
    h("h2", {}, `Pool ${each.name} `, h("span", { class: "muted" }, facts.filter(Boolean).join(" · "))),
    each.stopped && h("p", { class: "danger" }, sentence(`It has stopped renting, after ${each.stopped}. \`gpuqctl pool resume ${each.name}\` goes on.`)),
    each.error && h("p", { class: "danger" }, printable(each.error)),
    h("ul", { class: "tiles" }, changing.map(machine)),
  );
}

function node(name, members, tiles, rental) {
  const live = members.find((worker) => worker.state !== "LOST" && worker.uptime_seconds);
  const models = new Set(members.map((worker) => worker.gpu?.model.replace("NVIDIA ", "") ?? "no GPU"));
  const pinned = members.reduce((sum, worker) => sum + worker.pinned_jobs, members[0].node_pinned_jobs);
  const facts = [
    printable([...models].join(", ")),
    live && `up ${duration(live.uptime_seconds)}`,
    live && `${size(live.disk_free_bytes)} disk free`,
    pinned && `${plural(pinned, "pinned job")} waiting`,
  ];
  const about = facts.filter(Boolean).join(" · ");
  const title = h("a", { href: `#/jobs?on=${encodeURIComponent(name)}&ever=1` }, name);
  return h(
    "section",
    { class: `node ${members.length === 1 ? "single" : ""}`, style: `--tiles: ${tiles.length}`, "data-key": name },
    h("h2", { title: `${name}: ${about}` }, title, " ", h("span", { class: "muted" }, about)),
    h("ul", { class: "tiles" }, tiles),
    rental && h("p", { class: "rental" }, `rented by ${rental.pool} · ${dollars(rental.offer.price)}/h · for ${age(rental.created_at)} · ${dollars(rental.cost)} so far`),
  );
}

function tile(worker, job, ttl) {
  // A frozen node counts as busy until it is given up, and its last readings are no longer true.
  const isSilent = worker.state !== "LOST" && now() - Date.parse(worker.heartbeat_at) / 1000 > ttl / 2;
  const message = isSilent ? `silent for ${age(worker.heartbeat_at)}` : worker.message;
  const label = worker.name.startsWith(`${worker.node}-`) ? worker.name.slice(worker.node.length + 1) : worker.name;
  const title = `${worker.job} ${printable(job?.name ?? "")}`;
  const gpu = worker.state === "LOST" || isSilent ? null : worker.gpu;
  const reviewing = job?.state === "PENDING_REVIEW";
  const gib = (bytes) => Math.round(bytes / 2 ** 30);
  return h(
    "li",
    { class: `tile ${isSilent ? "SILENT" : reviewing ? job.state : workerState(worker)}`, "data-key": worker.name },
    h("div", { class: "top" }, h("b", { title: `${worker.name}: ${worker.classes.join(", ")}` }, label), badge(workerState(worker))),
    h("div", { class: "job" }, worker.job && h("a", { href: `#/jobs/${worker.job}`, title }, title)),
    gpu && gauge("use", gpu.utilization, 100, `${gpu.utilization}%`),
    gpu && gauge("mem", gpu.memory_used_bytes, gpu.memory_bytes, `${gib(gpu.memory_used_bytes)}/${gib(gpu.memory_bytes)}G`),
    (message || reviewing) && h("div", { class: "message" }, printable(message || "awaits review")),
  );
}

function gauge(label, value, most, text) {
  const fill = h("i", { style: `width: ${Math.min(Math.round((100 * value) / most) || 0, 100)}%` });
  return h("div", { class: "gauge" }, label, h("span", { class: "track" }, fill), h("span", {}, value === null ? "n/a" : text));
}
