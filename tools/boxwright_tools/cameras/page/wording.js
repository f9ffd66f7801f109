// Times, health and events, in words.

const STATES = { connecting: "Connecting", online: "Online", offline: "Offline", ended: "Ended" };
const EVENT_KEYS = new Set(
  "id source frame time clock event line direction zone seconds count reason track_id label box score snapshot clip".split(" "),
);

export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const figure = (number) => number.toLocaleString("en");
export const stateOf = (health) => STATES[health.state] ?? capital(health.state);

export const clockTime = (date, seconds = false) => date.toLocaleTimeString([], { timeStyle: seconds ? "medium" : "short" });
export const shortDay = (date) => date.toLocaleDateString([], { day: "numeric", month: "short" });

// By the calendar, since a day need not have 24 hours.
export const midnight = (date, daysOn = 0) => new Date(date.getFullYear(), date.getMonth(), date.getDate() + daysOn);

// To and from the value of a date field.
export const dayValue = (date) => new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 10);
export const dayFrom = (value) => new Date(`${value}T00:00`);

export function dayName(date) {
  const now = new Date();
  if (+midnight(date) === +midnight(now)) return "Today";
  if (+midnight(date) === +midnight(now, -1)) return "Yesterday";
  const year = date.getFullYear() === now.getFullYear() ? undefined : "numeric";
  return date.toLocaleDateString([], { weekday: "long", day: "numeric", month: "long", year });
}

export function since(health) {
  const date = new Date(health.since);
  return `since ${dayName(date) === "Today" ? "" : `${shortDay(date)}, `}${clockTime(date)}`;
}

export function duration(seconds) {
  const minutes = Math.round(seconds / 60);
  if (seconds < 90) return `${seconds < 1 ? +seconds.toFixed(1) : Math.round(seconds)} s`;
  if (minutes < 60) return `${minutes} min`;
  return `${Math.floor(minutes / 60)} h${minutes % 60 ? ` ${minutes % 60} min` : ""}`;
}

// The marks keep a name that runs from right to left from turning the sentence round.
const isolated = (text) => `\u2068${text}\u2069`;

export function headline(event) {
  const [who, place] = [isolated(capital(event.label ?? "something")), isolated(event.line ?? event.zone)];
  const sentences = {
    cross: () => `${who} crossed ${place}, ${event.direction}`,
    enter: () => `${who} entered ${place}`,
    exit: () => `${who} left ${place}`,
    appear: () => `${who} came into view`,
    leave: () => `${who} went out of view`,
    linger: () => `${who} stayed in ${place} for ${duration(event.seconds)}`,
    crowd: () => `Crowd of ${event.count} in ${place}`,
    online: () => "Camera came online",
    offline: () => "Camera went offline",
  };
  return sentences[event.event]?.() ?? capital(event.event);
}

// What a model's further stages said of the object, as [stage, text].
export function answers(event) {
  const textOf = (answer) => answer?.text ?? answer?.label;
  const said = Object.entries(event).map(([stage, answer]) => [stage, [answer].flat().map(textOf).filter(Boolean).join(", ")]);
  return said.filter(([stage, text]) => text && !EVENT_KEYS.has(stage));
}

export function wallSummary(cameras) {
  const states = [...Map.groupBy(cameras, (camera) => camera.health.state)];
  const all = states.length === 1 && cameras.length > 1 ? "All " : "";
  return all + states.map(([state, some]) => `${some.length} ${state}`).join(", ");
}
