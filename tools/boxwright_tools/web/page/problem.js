// The notice that says what went wrong, and offers the way on.

import { byId, element } from "./dom.js";
import { GatewayError, UNREACHABLE, hasKey, setKey } from "./gateway.js";

const RETRY_MS = 3000;
const TITLES = {
  [UNREACHABLE]: "The gateway is not answering",
  400: "That could not be used",
  404: "The model is gone",
  413: "That file is too large",
  503: "The server is not answering",
  504: "The server took too long",
};

let retry, timer;
let notices = 0;

export function onRetry(callback) {
  retry = callback;
  byId("retry").onclick = () => retry();
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    setKey(byId("key").value.trim());
    retry();
  };
}

// `passing` is for what may mend by itself, and is tried again until it has.
export function show(title, cause, { retriable = false, passing = false, locked = false } = {}) {
  notices += 1;
  clearTimeout(timer);
  if (passing) timer = setTimeout(retry, RETRY_MS);
  byId("problem").hidden = false;
  byId("retry").hidden = !(retriable || passing);
  byId("key-form").hidden = !locked;
  // Written again, it would be read aloud at every try.
  if (byId("problem-title").textContent !== title || !passing) {
    byId("problem-title").textContent = title;
    const parts = (cause.charAt(0).toUpperCase() + cause.slice(1)).split("`");
    byId("problem-cause").replaceChildren(...parts.map((part, at) => (at % 2 ? element("code", {}, part) : part)));
  }
  if (locked) byId("key").select();
}

export function showError(error) {
  if (!(error instanceof GatewayError)) return show("Something went wrong", error.message, { retriable: true });
  const { status, message } = error;
  if (status === 401) {
    const title = hasKey() ? "That key was refused" : "This gateway needs its key";
    return show(title, "Enter the `BOXWRIGHT_API_KEY` that it was started with.", { locked: true });
  }
  const passing = [UNREACHABLE, 404, 503].includes(status);
  show(TITLES[status] ?? "The request failed", message, { retriable: status >= 500, passing });
}

// Gives a function that clears the present notice, but none that comes after it.
export function clearLater() {
  const seen = notices;
  return () => notices === seen && clear();
}

export function clear() {
  clearTimeout(timer);
  byId("problem").hidden = true;
  byId("problem-title").textContent = "";
}
