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
    // An answer without gpuq's own text is a proxy's. HTTP/2 has no words for a status.
    const fromProxy = response.status >= 500 ? "the coordinator does not answer" : "the request was refused";
    throw new Refusal(response.status, body?.error?.message || `${fromProxy} (HTTP ${response.status})`);
  }
  return response;
}

export async function get(path, options) {
  return (await getPage(path, options)).items;
}

export async function getPage(path, options) {
  const response = await send(path, options);
  const items = await response.json().catch(() => {
    throw new Refusal(503, "the coordinator's answer broke off");
  });
  return { items, next: response.headers.get("Link")?.match(/<(.*)>/)[1] };
}

export async function getAll(path) {
  const page = await getPage(path);
  return page.next ? page.items.concat(await getAll(page.next)) : page.items;
}

export async function allWorkers() {
  const workers = await getAll("/workers");
  const { compare } = new Intl.Collator("en", { numeric: true });
  return workers.sort((a, b) => compare(a.node, b.node) || compare(a.name, b.name));
}
