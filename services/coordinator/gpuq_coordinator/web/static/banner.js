// The line at the top that says what is wrong: an outage, or an action that was refused.

import { duration } from "./format.js";

const NOTICE_MS = 8000;
// The coordinator is said not to answer once a question to it has been open for this long.
const SILENCE_MS = 2500;

const element = document.querySelector("#trouble");
const troubles = { coordinator: "", view: "", store: "", notice: "" };
let [askedAt, drawnAt, noticeTimer] = [null, null, null];

export function noteQuestion() {
  askedAt = performance.now();
}

export function noteAnswer(coordinator, store) {
  askedAt = null;
  Object.assign(troubles, { coordinator, store });
  draw();
}

// Called after each try to draw the view, with the reason if that has failed.
export function noteView(trouble) {
  if (!trouble) drawnAt = performance.now();
  troubles.view = trouble;
  draw();
}

// Shows a message for a few seconds. An empty one takes it away.
export function notify(text) {
  clearTimeout(noticeTimer);
  if (text) noticeTimer = setTimeout(notify, NOTICE_MS, "");
  troubles.notice = text;
  draw();
}

function draw() {
  const isSilent = askedAt !== null && performance.now() - askedAt > SILENCE_MS;
  const outage = (isSilent && "the coordinator does not answer") || troubles.coordinator || troubles.view;
  const age = drawnAt === null ? "" : ` What you see is ${duration(Math.ceil((performance.now() - drawnAt) / 1000))} old.`;
  const text = [
    troubles.notice,
    outage && `Not up to date: ${outage}.${age} Trying again.`,
    !outage && troubles.store && `Logs, curves and downloads must wait: ${troubles.store}.`,
  ].filter(Boolean).join(" ");
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

setInterval(draw, 250);
