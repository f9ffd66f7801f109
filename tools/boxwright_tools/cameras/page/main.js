// Shows the screen that the address names, and keeps it up to date.

import { byId, element } from "../page/dom.js";
import { UNREACHABLE, hasKey, setKey } from "../page/gateway.js";
import * as problem from "../page/problem.js";
import * as counts from "./counts.js";
import * as editor from "./editor.js";
import * as events from "./events.js";
import * as live from "./live.js";
import { explain, fill, link } from "./parts.js";
import { repeat, successiveSignals } from "./polling.js";
import { cameraNamed, known, refresh } from "./service.js";
import * as wall from "./wall.js";
import { capital, clockTime } from "./wording.js";

const POLL_MS = 1500;
const PATIENCE_MS = 15_000;
const UNAUTHORISED = 401;

// A screen's `show(query, signal)` may give a function, which is called whenever `known` is fresh.
const SCREENS = new Map(Object.entries({ cameras: wall, camera: live, editor, events, counts, missing: { show: showMissing } }));

const [nextScreenSignal, nextPollSignal] = [successiveSignals(), successiveSignals()];
let [showing, updateScreen, heardAt] = [null, null, null];

function wanted() {
  const [, screen, search] = /^#?([^?]*)\??(.*)/.exec(location.hash);
  const query = Object.fromEntries(new URLSearchParams(search));
  if (["camera", "editor"].includes(screen) && !cameraNamed(query.camera)) return ["missing", query];
  return [SCREENS.has(screen) ? screen : "cameras", query];
}

function showScreen(screen, query) {
  const signal = nextScreenSignal();
  showing = screen;
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  for (const each of SCREENS.keys()) byId(`${each}-screen`).hidden = each !== screen;
  const tab = ["events", "counts"].includes(screen) ? screen : "cameras";
  for (const anchor of document.querySelectorAll("nav a")) anchor.ariaCurrent = anchor.hash === link(tab) ? "page" : null;
  document.title = `${(tab === "cameras" && query?.camera) || capital(tab)} · Boxwright`;
  updateScreen = SCREENS.get(screen)?.show(query, signal);
  updateScreen?.();
}

function showMissing() {
  const back = element("a", { className: "button", href: link("cameras") }, "All cameras");
  explain(byId("missing"), "offline", "There is no such camera", "It may have been removed.", back);
}

async function poll(signal) {
  await refresh(AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]));
  heardAt = new Date();
  problem.clear();
  document.body.classList.remove("cut-off");
  byId("troubles").hidden = !known.status.problems.length;
  fill(byId("trouble-list"), ...known.status.problems.map((text) => element("li", {}, text)));
  if (wanted()[0] !== showing) showScreen(...wanted());
  else updateScreen?.();
}

function showFailure(error) {
  byId("troubles").hidden = true;
  if (error.status === UNAUTHORISED) {
    nextPollSignal();
    showScreen(null);
    const advice = "Open the link that `boxwright watch` printed, or enter its `BOXWRIGHT_API_KEY`.";
    return problem.show(hasKey() ? "That key was refused" : "This page needs its key", advice, { locked: true });
  }
  document.body.classList.add("cut-off");
  const silent = error.status === UNREACHABLE || error.name === "TimeoutError";
  const age = heardAt ? ` What you see is from ${clockTime(heardAt)}.` : "";
  const cause = silent ? `Check that \`boxwright watch\` is running.${age}` : error.message;
  problem.show(silent ? "Boxwright is not answering" : "Something went wrong", cause, { passing: true });
}

function connect() {
  repeat(POLL_MS, nextPollSignal(), poll, showFailure);
}

// The link that `watch` prints holds the key. It is taken out, so that it is not shared with the address.
function takeKey() {
  const key = new URLSearchParams(location.hash.slice(1)).get("key");
  if (key === null) return false;
  setKey(key);
  history.replaceState(null, "", link("cameras"));
  return true;
}

addEventListener("hashchange", () => {
  if (takeKey()) return connect();
  if (!showing) return;
  showScreen(...wanted());
  scrollTo(0, 0);
  document.querySelector(".screen:not([hidden]) h2")?.focus();
});
problem.onRetry(connect);
takeKey();
connect();
