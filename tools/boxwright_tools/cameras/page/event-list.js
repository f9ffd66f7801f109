// A list of events, each of which opens.

import { element, name } from "../page/dom.js";
import { openEvent } from "./event-dialog.js";
import { icon, keyedList, paint } from "./parts.js";
import { file } from "./service.js";
import { answers, clockTime, dayName, headline, shortDay } from "./wording.js";

export const USUAL_KINDS = "cross,enter,exit,linger,crowd,online,offline";

const ALERTS = ["linger", "crowd", "offline"];
const SYMBOLS = { appear: "object", leave: "object", online: "camera" };
const THUMBNAIL_WIDTH = 240;

// Gives the function that shows events, newest first. A brief list is of one camera, and has no headings.
export function eventList(parent, signal, { brief = false } = {}) {
  const snapshots = new WeakMap();
  const sight = new IntersectionObserver((changes) => {
    for (const { target } of changes.filter((change) => change.isIntersecting)) {
      sight.unobserve(target);
      showThumbnail(target, snapshots.get(target), signal).catch(() => {}); // its symbol stays
    }
  });
  signal.addEventListener("abort", () => sight.disconnect());

  function make(item) {
    if (!item.id) return element("li", { className: "day" }, element("h3", {}, item.day));
    const thumbnail = element("span", { className: "thumbnail" }, icon(SYMBOLS[item.event] ?? item.event));
    thumbnail.classList.toggle("alert", ALERTS.includes(item.event));
    if (item.snapshot) {
      snapshots.set(thumbnail, item.snapshot);
      sight.observe(thumbnail);
    }
    return element("li", {}, element("button", { onclick: () => openEvent(item) }, thumbnail, description(item, brief)));
  }

  const list = keyedList(parent, (item) => item.id ?? item.day, make);
  return (events) => {
    const days = Map.groupBy(events, (event) => dayName(new Date(event.clock)));
    list(brief ? events : [...days].flatMap(([day, some]) => [{ day }, ...some]));
  };
}

function description(event, brief) {
  const date = new Date(event.clock);
  const day = brief && dayName(date) !== "Today" ? `${shortDay(date)}, ` : "";
  const details = [
    element("time", { dateTime: event.clock }, day + clockTime(date, true)),
    !brief && name(event.source),
    event.reason && name(event.reason),
    ...answers(event).map(([, text]) => name(text, "answer")),
  ];
  return element(
    "span",
    { className: "description" },
    element("span", { className: "headline" }, headline(event)),
    element("span", { className: "details quiet" }, ...details.filter(Boolean)),
  );
}

async function showThumbnail(thumbnail, path, signal) {
  const canvas = element("canvas");
  paint(canvas, await createImageBitmap(await file(path, { width: THUMBNAIL_WIDTH }, signal)));
  thumbnail.prepend(canvas);
}
