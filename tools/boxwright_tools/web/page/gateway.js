// Calls to the gateway. Addresses are relative, so the page also works under a proxy's prefix.

export const UNREACHABLE = 0;

export class GatewayError extends Error {
  constructor(status, cause) {
    super(cause);
    this.status = status;
  }
}

// Kept for this tab alone, and never put in an address. A browser that blocks cookies blocks this storage too.
let key = null;
try {
  key = sessionStorage.getItem("key");
} catch {}

export const hasKey = () => key !== null;

export function setKey(given) {
  key = given;
  try {
    sessionStorage.setItem("key", key);
  } catch {}
}

export function detectUrl(model, parameters) {
  // Commas and = need no escape in a value, and read better without.
  const escape = (value) => encodeURIComponent(value).replace(/%2C|%3D/g, decodeURIComponent);
  const query = Object.entries(parameters).map(([name, value]) => `${name}=${escape(value)}`);
  return new URL([`detect/${encodeURIComponent(model)}`, query.join("&")].filter(Boolean).join("?"), location).href;
}

// Sends the key, and gives a good response, or what `read` makes of it.
export async function request(url, options = {}, read = (response) => response) {
  let response, body;
  try {
    const headers = { ...options.headers, ...(hasKey() && { Authorization: `Bearer ${key}` }) };
    response = await fetch(url, { ...options, headers });
    if (response.ok) return await read(response);
    body = await response.blob();
  } catch (error) {
    if (options.signal?.aborted) throw error;
    throw new GatewayError(UNREACHABLE, "check that `boxwright web` is still running");
  }
  const cause = body.type === "application/json" && JSON.parse(await body.text()).error;
  throw new GatewayError(response.status, cause || `a proxy answered ${response.status} ${response.statusText}`);
}

const call = (url, options) => request(url, options, async (response) => ({ body: await response.blob(), headers: response.headers }));

function upload(model, file, parameters, signal) {
  const body = new FormData();
  body.append("image", file);
  return call(detectUrl(model, parameters), { method: "POST", body, signal });
}

const json = async (url) => JSON.parse(await (await call(url)).body.text());

export const setup = () => json("page/setup.json");
export const models = async () => (await json("models")).models;
export const sample = async (number, name) => new File([(await call(`page/samples/${number}`)).body], name);

export async function detect(model, file, parameters, signal) {
  const started = performance.now();
  const { body, headers } = await upload(model, file, parameters, signal);
  const totalMs = performance.now() - started;
  const serverMs = Number(/detect;dur=([\d.]+)/.exec(headers.get("Server-Timing"))?.[1]);
  return { ...JSON.parse(await body.text()), json: body, totalMs, serverMs };
}

export async function drawn(model, file, parameters, signal) {
  return (await upload(model, file, { ...parameters, format: "jpeg" }, signal)).body;
}

// The picture as the server sees it. Nothing scores above 1, so nothing is drawn on it.
export const rendition = (model, file, signal) => drawn(model, file, { score_threshold: 1 }, signal);

// Runs a task for the newest state, one at a time, so that answers cannot pile up or arrive out of order.
export function latest(task, onBusy) {
  let running = null;
  let again = false;

  // With `discard`, the run under way is of no more use, and is aborted.
  return async function run({ discard = false } = {}) {
    again = true;
    if (running) return discard && running.abort();
    onBusy(true);
    try {
      while (again) {
        [again, running] = [false, new AbortController()];
        await task(running.signal, () => again);
      }
    } finally {
      running = null;
      onBusy(false);
    }
  };
}
