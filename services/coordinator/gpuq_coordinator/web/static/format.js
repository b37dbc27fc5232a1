// Times, sizes and states, as the command line words them. tests/web/test_wording.py holds the two together.

import { h } from "./dom.js";

let skew = 0;

// Ages count by the coordinator's clock, whatever this machine's says.
export function setNow(seconds) {
  skew = seconds - Date.now() / 1000;
}

export function now() {
  return Date.now() / 1000 + skew;
}

export function duration(seconds) {
  if (seconds < 10) return `${+Math.max(seconds, 0).toFixed(1)}s`;
  let left = Math.round(seconds);
  const parts = [];
  for (const [unit, length] of [["d", 86400], ["h", 3600], ["m", 60], ["s", 1]]) {
    const count = Math.floor(left / length);
    left %= length;
    if (count || parts.length) parts.push(count ? count + unit : "");
  }
  return parts.slice(0, 2).join("");
}

export function age(from, until) {
  return duration((until ? Date.parse(until) / 1000 : now()) - Date.parse(from) / 1000);
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  const value = bytes / 1024 ** power;
  return `${+value.toFixed(value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function plural(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

export function words(name) {
  return name.toLowerCase().replaceAll("_", " ");
}

export function badge(state) {
  return h("span", { class: `badge ${state}` }, words(state));
}

// Spells out the characters that are invisible, or that reorder the text around them.
export function printable(text) {
  return text.replace(/[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, (character) => {
    const code = character.charCodeAt(0);
    return code < 256 ? `\\x${code.toString(16).padStart(2, "0")}` : `\\u${code.toString(16)}`;
  });
}

// One of gpuq's messages, which quote commands in backticks.
export function sentence(text) {
  return printable(text).split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

export function jobState(job) {
  return job.reason === "STOPPED_EARLY" ? job.reason : job.state;
}

export function params(job) {
  return printable(Object.entries(job.params).map((pair) => pair.join("=")).join(" "));
}

export function saved(job) {
  if (job.redacted && !job.shared) return "";
  if (job.finished_at && job.result) return size(job.result.bytes);
  if (job.checkpoint && job.state !== "COMPLETED") return `${age(job.checkpoint.created_at)} ago`;
  return job.attempts.length && job.state !== "PENDING_REVIEW" ? "nothing saved" : "";
}

// How long the job's attempts have run, or how long it has waited for its first.
export function runSeconds(job) {
  const seconds = (time) => (time ? Date.parse(time) / 1000 : now());
  if (!job.attempts.length) return job.finished_at ? null : now() - seconds(job.submitted_at);
  const ran = job.attempts.filter((each) => each.outcome !== "REJECTED");
  return ran.reduce((sum, each) => sum + seconds(each.finished_at) - seconds(each.started_at), 0);
}

export function timeTaken(job) {
  return runSeconds(job) === null ? "" : duration(runSeconds(job));
}

export function dollars(amount) {
  const digits = amount > 0 && amount < 0.1 ? 3 : 2;
  return `$${amount.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

// A metric's value. JSON has null in place of NaN and infinity.
export function number(value) {
  if (value === null) return "not finite";
  if (Number.isInteger(value) && Math.abs(value) < 1e12) return `${value}`;
  const [digits, power] = value.toExponential(4).split("e");
  return power < -4 || power > 4 ? `${+digits}e${power.replace(/\b\d$/, "0$&")}` : `${+value.toPrecision(5)}`;
}

// A worker that has shut down in good order is LOST to the scheduler, but not to its owner.
export function workerState(worker) {
  return worker.has_left ? "LEFT" : worker.state;
}
