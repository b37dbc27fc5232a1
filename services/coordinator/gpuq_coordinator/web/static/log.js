// Follows a job's log into an element, as a terminal would have left it.

import { get, send } from "./api.js";
import { h } from "./dom.js";
import { printable, words } from "./format.js";

const KEPT_LINES = 2000;
const LONGEST_LINE = 10_000;
const COLOUR_OR_CURSOR = /\x1b\[[0-9;?]*[A-Za-z]/g;

let current = null;

// Called on every refresh, with the element if there is one. It starts again after a break.
export function followLog(element) {
  if (current?.element === element && !current.broken) {
    if (current.ended) restartIfRetried(current);
    return;
  }
  current?.abort.abort();
  current = element && { element, abort: new AbortController(), attempts: 0 };
  if (current) follow(current);
}

async function restartIfRetried(log) {
  const job = await get(`/jobs/${log.element.dataset.log}`).catch(() => null);
  if (job && (!job.finished_at || job.attempt > log.attempts)) log.broken = true;
}

async function follow(log) {
  try {
    const path = `/jobs/${log.element.dataset.log}/logs?follow&json&tail=${KEPT_LINES}`;
    const response = await send(path, { signal: log.abort.signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    const screen = new Screen(log.element);
    for (let rest = "", read; !(read = await reader.read()).done; ) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop();
      const parts = lines.map((line) => JSON.parse(line));
      log.attempts = parts.at(-1)?.attempt ?? log.attempts;
      screen.show(parts);
    }
    log.ended = true;
  } catch {
    log.broken = true;
  }
}

// It draws a few times a second, and never more than it keeps, however fast the job writes.
class Screen {
  constructor(element) {
    this.element = element;
    this.open = "";
    this.waiting = [];
    this.last = h("div");
    element.replaceChildren(this.last);
  }

  show(parts) {
    for (const { attempt, text, began, ended } of parts) {
      const lines = (this.open + text).split("\n");
      this.open = lastDrawing(lines.pop());
      if (ended && this.open) lines.push(this.open);
      if (ended) this.open = "";
      const mark = began ? `began on ${began.worker}` : ended && `ended: ${words(ended.outcome ?? "open")}`;
      if (mark) lines.push({ mark: `attempt ${attempt} ${mark}` });
      this.waiting = this.waiting.concat(lines.slice(-KEPT_LINES)).slice(-KEPT_LINES);
    }
    this.timer ??= setTimeout(() => this.draw(), this.pause ?? 0);
  }

  draw() {
    const [{ element }, began] = [this, performance.now()];
    if (this.last.parentNode !== element) return;
    const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 30;
    const row = (line) => (line.mark ? h("div", { class: "mark" }, line.mark) : h("div", {}, shown(line), "\n"));
    this.last.before(...this.waiting.splice(0).map(row));
    this.last.textContent = shown(this.open);
    for (let extra = element.childElementCount - KEPT_LINES - 1; extra > 0; extra--) element.firstChild.remove();
    if (atEnd) element.scrollTop = element.scrollHeight;
    [this.timer, this.pause] = [null, Math.max(100, 5 * (performance.now() - began))];
  }
}

// A carriage return at the very end has drawn nothing yet, so it is kept for the next part.
function lastDrawing(line) {
  let end = line.length;
  while (line[end - 1] === "\r") end--;
  const start = line.lastIndexOf("\r", Math.max(end - 1, 0)) + 1;
  const cut = end - start > LONGEST_LINE ? "…" : "";
  return cut + line.slice(Math.max(start, end - LONGEST_LINE), end + 1);
}

function shown(line) {
  return printable(lastDrawing(line).replace(/\r$/, "").replace(COLOUR_OR_CURSOR, ""));
}
