// Calls to the coordinator.

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export async function send(path, options = {}) {
  let response;
  try {
    response = await fetch(path, { signal: AbortSignal.timeout(30_000), ...options });
  } catch {
    throw new Refusal(503, "the coordinator does not answer");
  }
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Refusal(response.status, body?.error?.message ?? response.statusText);
  }
  return response;
}

export async function get(path) {
  return (await send(path)).json();
}

export async function getPage(path) {
  const response = await send(path);
  const next = response.headers.get("Link")?.match(/<(.*)>/)[1];
  return { items: await response.json(), next };
}

export async function allWorkers() {
  const workers = [];
  for (let path = "/workers"; path; ) {
    const page = await getPage(path);
    workers.push(...page.items);
    path = page.next;
  }
  const { compare } = new Intl.Collator("en", { numeric: true });
  return workers.sort((a, b) => compare(a.node, b.node) || compare(a.name, b.name));
}
