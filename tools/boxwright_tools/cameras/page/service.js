// Calls to `boxwright watch`, and what it last said of its cameras.

import * as gateway from "../page/gateway.js";
import { midnight } from "./wording.js";

const HEADER_END = "\r\n\r\n";
const LONGEST_HEADER = 256;

export const known = { cameras: [], status: { problems: [] }, today: new Map() };

export const cameraNamed = (name) => known.cameras.find((camera) => camera.name === name);

const cameraPath = (name) => `/cameras/${encodeURIComponent(name)}`;

async function request(path, { query = {}, ...options }, read) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  try {
    return await gateway.request(`..${path}?${given}`, options, read);
  } catch (error) {
    if (error.status === gateway.UNREACHABLE) error.message = "Boxwright is not answering.";
    throw error;
  }
}

const json = (path, query, signal) => request(path, { query, signal }, (response) => response.json());

export const file = (path, query, signal) => request(path, { query, signal }, (response) => response.blob());
export const models = async () => (await json("/models")).models;
export const events = (query, signal) => json("/events", query, signal);
export const camera = (name) => json(cameraPath(name));
export const removeCamera = (name) => request(cameraPath(name), { method: "DELETE" });

// Hours and days begin by this browser's clock.
const inLocalTime = (query) => ({ ...query, zone: Intl.DateTimeFormat().resolvedOptions().timeZone });

export const counts = (query, signal) => json("/counts", inLocalTime(query), signal);
export const total = (rows, direction) => rows.reduce((sum, row) => (row.direction === direction ? sum + row.count : sum), 0);
export const countsCsv = (query) => file("/counts", inLocalTime({ ...query, format: "csv" }));

export async function refresh(signal) {
  const [listing, status, rows] = await Promise.all([
    json("/cameras", {}, signal),
    json("/status", {}, signal),
    counts({ by: "day", since: midnight(new Date()).toISOString() }, signal).catch((error) => error),
  ]);
  signal?.throwIfAborted();
  // The cameras can be watched even if the history cannot be read.
  const today = rows instanceof Error ? null : Map.groupBy(rows, (row) => row.camera);
  if (!today) status.problems.push(`today's counts cannot be read: ${rows.message}`);
  Object.assign(known, { cameras: listing.cameras, status, today });
}

export function saveCamera(name, settings, { isNew = false } = {}) {
  const headers = { "Content-Type": "application/json", ...(isNew && { "If-None-Match": "*" }) };
  return request(cameraPath(name), { method: "PUT", headers, body: JSON.stringify(settings) });
}

export async function picture(name, query, signal) {
  return createImageBitmap(await file(`${cameraPath(name)}/latest.jpg`, query, signal));
}

// The JPEGs of a live view. An <img> could read them itself, but cannot send the key.
export async function* liveFrames(name, signal) {
  const reader = (await request(`${cameraPath(name)}/live`, { signal })).body.getReader();
  let held = new Uint8Array();
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const joined = new Uint8Array(held.length + chunk.value.length);
    joined.set(held);
    joined.set(chunk.value, held.length);
    held = joined;
    let newest = null; // a slow device skips frames, and does not fall behind
    for (let part; (part = firstPart(held)); held = held.subarray(part.end)) {
      newest = held.subarray(part.start, part.end);
    }
    if (newest) yield new Blob([newest], { type: "image/jpeg" });
  }
}

function firstPart(bytes) {
  const text = String.fromCharCode(...bytes.subarray(0, LONGEST_HEADER));
  const start = text.indexOf(HEADER_END) + HEADER_END.length;
  const end = start + Number(/content-length: (\d+)/i.exec(text.slice(0, start))?.[1]);
  return end <= bytes.length ? { start, end } : null;
}
