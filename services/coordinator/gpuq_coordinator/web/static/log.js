// Follows a job's log into an element. After a break, or while the tab was hidden, it goes on where it was.

import { get, send } from "./api.js";
import { Screen } from "./screen.js";

let current = null;

// Called on every refresh, with the element if the view has one.
export function followLog(element) {
  if (current?.element !== element) {
    current?.abort?.abort();
    current?.screen.close();
    current = element && { element, screen: new Screen(element), attempt: 0, offset: 0, began: 0, ended: 0 };
  }
  if (!current) return;
  if (document.hidden) current.abort?.abort();
  else if (!current.abort) follow(current);
}

async function follow(log) {
  const { log: job, rank } = log.element.dataset;
  const { signal } = (log.abort = new AbortController());
  try {
    if (log.isWhole && (await get(`/jobs/${job}`)).attempts.length <= log.ended) return;
    log.isWhole = false;
    // The last lines come first, and there is no place to go on from until all of them have arrived.
    if (log.isInTail) log.attempt = 0;
    const response = await send(`/page/jobs/${job}/log?rank=${rank}&attempt=${log.attempt}&offset=${log.offset}`, { signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = "", read; !(read = await reader.read()).done; ) {
      const lines = (rest + read.value).split("\n");
      rest = lines.pop();
      for (const line of lines) await show(log, JSON.parse(line));
    }
    log.isWhole = true;
  } catch (error) {
    // The banner says why the connection broke, and the next refresh tries again.
    if (!(error.status || signal.aborted || error instanceof TypeError)) reportError(error);
  } finally {
    log.abort = null;
  }
}

async function show(log, { attempt, offset, kind, data, mark, is_cut: isCut, starts_anew: startsAnew }) {
  if (kind === "end of tail") return void (log.isInTail = false);
  if (startsAnew) {
    log.screen.clear();
    [log.began, log.isInTail] = [0, true];
  }
  if (kind === "data") await log.screen.write(Uint8Array.from(atob(data), (character) => character.charCodeAt(0)));
  else if (kind === "ended" || attempt > log.began) log.screen.mark(mark);
  if (isCut) log.screen.noteCut();
  [log.attempt, log.offset, log.began] = kind === "ended" ? [attempt + 1, 0, attempt] : [attempt, offset, attempt];
  if (kind === "ended") log.ended = attempt;
}
