// Carries out the buttons. A button's data-send is its request, and data-ask makes it ask first.

import { get, send } from "./api.js";
import { notify } from "./banner.js";

const ACTION_MS = 10_000;
let isBusy = false;

export function handleButtons(refresh) {
  document.addEventListener("click", async (event) => {
    const button = event.target.closest("[data-send]");
    // By the second click of a double click, the button may stand for another review or attempt.
    if (!button || isBusy || event.detail > 1) return;
    isBusy = true;
    notify("");
    try {
      await act(button.dataset);
    } catch (error) {
      const failure = button.dataset.failure ?? (error.status < 500 ? "Refused" : "Not confirmed");
      notify(`${failure}: ${error.message}.`);
    }
    isBusy = false;
    refresh();
  });
}

async function act({ send: order, ask }) {
  const [method, path] = order.split(" ");
  const options = () => ({ method, signal: AbortSignal.timeout(ACTION_MS) });
  const url = new URL(path, location);
  if (ask !== undefined) {
    const { question, ids } = await get(`${path}&dry_run`, options());
    if (!confirm(question)) return;
    // Jobs that have come to match while the question was open are left alone.
    url.searchParams.set("ids", ids);
  }
  await send(url, options());
}
