// One job: what can be done with it, its attempts, its checkpoints, its log and what it runs.

import { get } from "./api.js";
import { h, table } from "./dom.js";
import { age, badge, duration, params, printable, sentence, size, words } from "./format.js";

const SHOWN_ATTEMPTS = 50;

export async function jobView({ id }, { caller }) {
  const job = await get(`/page/jobs/${encodeURIComponent(id)}`);
  const section = (title, content) => content && h("section", { "data-key": title }, h("h2", {}, title), content);
  const parts = [
    section("Attempts", job.attempts.length > 0 && attempts(job)),
    section("Checkpoints", job.attempts.length > 0 && job.state !== "PENDING_REVIEW" && checkpoints(job)),
    section("Log", job.attempts.length > 0 && job.state !== "PENDING_REVIEW" && log(job)),
    section("What it runs", spec(job)),
  ];
  return [
    h("h1", {}, `Job ${job.id}: ${printable(job.name)}`),
    h("div", { class: "toolbar", "data-key": "state" }, h("p", {}, badge(job.state), " ", sentence(job.message)), actions(job, caller)),
    h("p", { class: "muted" }, [params(job), `submitted by ${job.user}, ${age(job.submitted_at)} ago`, job.state === "RUNNING" && job.last_output_at && `last printed ${age(job.last_output_at)} ago`].filter(Boolean).join(" · ")),
    job.notes.map((note) => h("p", { class: "note" }, printable(note))),
    job.state === "PENDING_REVIEW" ? parts.reverse() : parts,
  ];
}

function actions(job, caller) {
  const [admin, path] = [caller.role === "admin", `/jobs/${job.id}`];
  const mine = admin || caller.name === job.user;
  const button = (label, order, extra) => h("button", { "data-key": label, "data-send": order, ...extra }, label);
  const output = (job.finished_at && job.result) || (job.state !== "COMPLETED" && job.checkpoint);
  return h(
    "div",
    { class: "actions", tabindex: -1 },
    admin && job.state === "PENDING_REVIEW" && [
      button("Approve", `POST ${path}/approve?attempt=${job.attempt}`, { class: "primary" }),
      button("Reject", `POST ${path}/reject?attempt=${job.attempt}`),
    ],
    output && h("a", { class: "button", "data-key": "Download", href: `${path}/artifact`, download: true }, `Download (${size(output.bytes)})`),
    mine && ["FAILED", "CANCELLED"].includes(job.state) && button("Retry", `POST ${path}/retry`),
    mine && !job.finished_at && button("Cancel", `DELETE ${path}`, { class: "danger", "data-confirm": `Cancel job ${job.id}? Its output is kept.` }),
  );
}

function attempts(job) {
  const rows = job.attempts.slice(-SHOWN_ATTEMPTS).map((attempt) => {
    const late = attempt.refused_writes && `late writes refused: ${attempt.refused_writes}`;
    const cells = [
      attempt.number,
      [attempt.worker, ...attempt.partners].join(", "),
      badge(attempt.outcome ?? job.state),
      new Date(attempt.started_at).toLocaleString(),
      age(attempt.started_at, attempt.finished_at),
      attempt.exit_code,
    ];
    const detail = printable([attempt.message, late].filter(Boolean).join("; "));
    return h("tr", {}, cells.map((cell) => h("td", {}, cell)), h("td", { class: "wide muted" }, detail));
  });
  return table(["Try", "Worker", "Outcome", "Began", "Time", "Exit code", "Detail"], rows);
}

function checkpoints(job) {
  const kinds = job.checkpoints.map((each) => [`${each.damaged ? "damaged" : "checkpoint"} ${each.number}${each.unread ? ", never read" : ""}`, each]);
  if (job.finished_at && job.result) kinds.unshift(["result", job.result]);
  if (!kinds.length) return h("p", { class: "muted" }, "Nothing saved. gpuq keeps output/, the model files that a job writes, and the paths given to --save.");
  const rows = kinds.map(([kind, each]) => {
    const cells = [kind, `${age(each.created_at)} ago`, each.attempt, each.files, size(each.bytes), size(each.uploaded_bytes)];
    return h("tr", {}, cells.map((cell) => h("td", {}, cell)));
  });
  return table(["Kind", "Saved", "Try", "Files", "Size", "Sent"], rows);
}

function log(job) {
  const marks = { "data-key": "log", "data-own": true, "data-log": job.id, tabindex: 0, role: "log", "aria-label": "Log" };
  return [
    h("pre", { class: "log", ...marks }),
    h("a", { href: `/jobs/${job.id}/logs`, download: `job-${job.id}.log` }, "Download the whole log"),
  ];
}

function spec(job) {
  const { name, script, command = [], requirements, ...options } = job.spec;
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const line = [...(script ? [script.name] : []), ...command].map(quoted).join(" ");
  const entry = ([key, value]) => [
    h("dt", {}, words(key.replace(/_(seconds|bytes)$/, ""))),
    h("dd", {}, h(["command", "env", "setup", "on_resume"].includes(key) ? "code" : "span", {}, printable(describe(key, value)))),
  ];
  const texts = { requirements, script: script?.content };
  return h(
    "dl",
    {},
    Object.entries({ command: line, ...options }).map(entry),
    Object.entries(texts).map(([title, text]) => text && [h("dt", {}, title), h("dd", {}, h("pre", { tabindex: 0 }, printable(text)))]),
  );
}

function describe(key, value) {
  if (key.endsWith("_seconds")) return value ? duration(value) : key === "grace_seconds" ? "0s" : "off";
  if (key.endsWith("_bytes")) return size(+value);
  if (key === "on_resume") return value.join(" ");
  if (key === "secrets") return Object.keys(value).join(", ");
  if (key === "env") return Object.entries(value).map((pair) => pair.join("=")).sort().join("\n");
  if (key === "inputs") return value.map((each) => each.name + (each.job_id ? ` (job ${each.job_id})` : "")).join(", ");
  return value === true ? "yes" : [value].flat().join(", ");
}
