// One job: what can be done with it, its attempts, its checkpoints, its log and what it runs.

import { get } from "./api.js";
import { curves } from "./curves.js";
import { choices, h, table } from "./dom.js";
import { age, badge, duration, jobState, params, printable, sentence, size, words } from "./format.js";
import { exportTrouble } from "./jobs.js";

const SHOWN_ATTEMPTS = 50;

export async function jobView({ id, query }, { caller }) {
  const job = await get(`/page/jobs/${encodeURIComponent(id)}`);
  const section = (title, content) => content && h("section", { "data-key": title }, h("h2", {}, title), content);
  const isPrivate = job.redacted && !job.shared;
  const hasRun = job.attempts.length > 0 && job.state !== "PENDING_REVIEW" && !isPrivate;
  const parts = [
    section("Metrics", Object.keys({ ...job.metrics, ...job.readings }).length > 0 && curves(job, query)),
    section("Attempts", job.attempts.length > 0 && attempts(job)),
    section("Checkpoints", hasRun && checkpoints(job)),
    section("Log", hasRun && log(job, query)),
    section(job.redacted ? "What it needs" : "What it runs", spec(job)),
  ];
  return [
    h("h1", {}, `Job ${job.id}: ${printable(job.name)}`),
    h("div", { class: "toolbar", "data-key": "state" }, h("p", {}, badge(jobState(job)), " ", sentence(job.message)), actions(job, caller)),
    h("p", { class: "muted" }, [params(job), `submitted by ${job.user}, ${age(job.submitted_at)} ago`, job.state === "RUNNING" && job.last_output_at && `last printed ${age(job.last_output_at)} ago`].filter(Boolean).join(" · ")),
    job.cost && h("p", { "data-key": "cost" }, `Cost ${job.cost}.`),
    job.lost && h("p", { "data-key": "lost" }, `Lost ${job.lost}.`),
    job.verdicts.at(-1) && h("p", { "data-key": "verdict" }, `Attempt ${job.attempt}: ${printable(job.verdicts.at(-1))}.`),
    job.resumes && job.state !== "COMPLETED" && h("p", { "data-key": "resumes" }, `Will resume: ${printable(job.resumes)}.`),
    job.export && h("p", { "data-key": "export", class: exportTrouble(job) && "note" }, sentence(`Export to ${job.export.url}: ${[job.export.state, job.export.message].filter(Boolean).join("; ")}.`)),
    isPrivate && h("p", { "data-key": "private" }, `Its command, files and log are for ${job.user} and admins.`),
    job.has_unstored_files && h("p", { class: "note" }, `Its node has files that could not be stored. gpuqctl ${job.result_is_unstored ? "fetch" : "exec"} ${job.id} reaches them.`),
    job.notes.map((note) => h("p", { class: "note" }, printable(note))),
    job.state === "PENDING_REVIEW" ? parts.reverse() : parts,
  ];
}

function actions(job, caller) {
  const [admin, path] = [caller.role === "admin", `/jobs/${job.id}`];
  const mine = admin || caller.name === job.user;
  const button = (label, order, extra) => h("button", { "data-key": label, "data-send": order, ...extra }, label);
  const result = job.finished_at && job.result;
  const output = result || (job.state !== "COMPLETED" && job.checkpoint);
  const which = result ? (mayBeTorn(job) ? "last files" : "result") : `checkpoint ${output?.number}`;
  return h(
    "div",
    { class: "actions", tabindex: -1 },
    admin && job.state === "PENDING_REVIEW" && [
      button("Approve", `POST ${path}/approve?attempt=${job.attempt}`, { class: "primary" }),
      button("Reject", `POST ${path}/reject?attempt=${job.attempt}`),
    ],
    output && h("a", { class: "button", "data-key": "Download", href: `${path}/artifact${result ? "" : `?checkpoint=${output.number}`}`, download: true }, `Download ${which} (${size(output.bytes)})`),
    mine && ["FAILED", "CANCELLED"].includes(job.state) && button("Retry", `POST ${path}/retry`),
    mine && !job.finished_at && button("Cancel", `POST /page/cancel?ids=${job.id}`, { class: "danger", "data-ask": true }),
  );
}

function attempts(job) {
  const rows = job.attempts.slice(-SHOWN_ATTEMPTS).map((attempt) => {
    const late = attempt.refused_writes && `late writes refused: ${attempt.refused_writes}`;
    const cells = [
      attempt.number,
      attempt.members.map((each) => [each.worker, ...each.partners].join(", ")).join(" + "),
      badge(attempt.outcome ?? job.state),
      new Date(attempt.started_at).toLocaleString(),
      age(attempt.started_at, attempt.finished_at),
      attempt.lost_seconds > 0 && duration(attempt.lost_seconds),
      attempt.exit_code,
    ];
    const first = attempt.first_rank !== null && `rank ${attempt.first_rank} went first`;
    const detail = printable([job.verdicts[attempt.number - 1], attempt.message, first, late].filter(Boolean).join("; "));
    return h("tr", {}, cells.map((cell, index) => h("td", { class: index === 1 && "wraps" }, cell)), h("td", { class: "wide muted" }, detail));
  });
  return table(["Try", "Worker", "Outcome", "Began", "Time", "Lost", "Exit code", "Detail"], rows);
}

// The files that a job has left count as a checkpoint only if it ended between two saves.
function mayBeTorn(job) {
  return job.state !== "COMPLETED" && job.result.number === null;
}

function checkpoints(job) {
  const about = (each) => {
    if (each.damaged) return "damaged in the store";
    const resumes = each.number === job.checkpoint.number && job.state !== "COMPLETED";
    return [resumes ? "a whole save, which the job would resume from" : "a whole save", each.unread && "never read, so kept"].filter(Boolean).join("; ");
  };
  const kinds = job.checkpoints.map((each) => [`checkpoint ${each.number}`, `?checkpoint=${each.number}`, about(each), each]);
  if (job.finished_at && job.result) {
    const [kind, text] = mayBeTorn(job) ? ["last files", "as the job left them; a save may be cut off"] : ["result", "what the job ended with"];
    kinds.unshift([kind, "", text, job.result]);
  }
  if (!kinds.length) return h("p", { class: "muted" }, "Nothing saved. gpuq keeps the files that a job writes in its own folder.");
  const rows = kinds.map(([kind, choice, text, each]) => {
    const link = h("a", { href: `/jobs/${job.id}/artifact${choice}`, download: true }, kind);
    const cells = [link, `${age(each.created_at)} ago`, each.attempt, each.files, size(each.bytes), size(each.uploaded_bytes)];
    return h("tr", {}, cells.map((cell) => h("td", {}, cell)), h("td", { class: "wide muted" }, text));
  });
  return table(["Download", "Saved", "Try", "Files", "Size", "Sent", "What it is"], rows);
}

function log(job, query) {
  const ranks = Array.from({ length: job.spec.nodes ?? 1 }, (_, rank) => [rank ? `${rank}` : null, `rank ${rank}`]);
  const chosen = ranks.find(([value]) => value === query.get("rank"))?.[0] ?? null;
  const rank = chosen ?? 0;
  const marks = { "data-key": `log ${rank}`, "data-own": true, "data-log": job.id, "data-rank": rank, tabindex: 0, role: "log", "aria-label": "Log" };
  const file = `job-${job.id}${ranks.length > 1 ? `-rank-${rank}` : ""}.log`;
  return [
    ranks.length > 1 && h("div", { class: "toolbar" }, choices("Rank", "rank", ranks, chosen)),
    h("pre", { class: "log", ...marks }),
    h("a", { "data-key": "download", href: `/jobs/${job.id}/logs?marks&rank=${rank}`, download: file }, "Download the whole log"),
  ];
}

function spec(job) {
  const { name, script, command = [], requirements, ...options } = job.spec;
  const quoted = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const line = [...(script ? [script.name] : []), ...command].map(quoted).join(" ");
  const entry = ([key, value]) => [
    h("dt", {}, words(key.replace(/_(seconds|bytes)$/, ""))),
    h("dd", {}, h(["command", "env", "setup", "on_resume", "metrics"].includes(key) ? "code" : "span", {}, printable(describe(key, value)))),
  ];
  const texts = { requirements, script: script?.content };
  return h(
    "dl",
    {},
    Object.entries(job.redacted ? options : { command: line, ...options }).map(entry),
    Object.entries(texts).map(([title, text]) => text && [h("dt", {}, title), h("dd", {}, h("pre", { tabindex: 0 }, printable(text)))]),
  );
}

function describe(key, value) {
  if (key.endsWith("_seconds")) return value ? duration(value) : key === "grace_seconds" ? "0s" : "off";
  if (key.endsWith("_bytes")) return size(+value);
  if (key === "on_resume") return value.join(" ");
  if (key === "secrets") return Object.keys(value).join(", ");
  if (key === "env" || key === "metrics") return Object.entries(value).map((pair) => pair.join("=")).sort().join("\n");
  if (key === "inputs") return value.map((each) => each.name + (each.job_id ? ` (job ${each.job_id})` : each.url ? ` (${each.url})` : "")).join(", ");
  return value === true ? "yes" : [value].flat().join(", ");
}
