// One event, with its snapshot and its clip.

import { byId, element } from "../page/dom.js";
import { explain, fill, link, openDialog } from "./parts.js";
import { successiveSignals } from "./polling.js";
import { cameraNamed, file } from "./service.js";
import { answers, capital, clockTime, dayName, dayValue, duration, headline } from "./wording.js";

const NOT_FOUND = 404;

const dialog = byId("event-dialog");
const nextSignal = successiveSignals();

export function openEvent(event) {
  fill(byId("event-title"), headline(event));
  const terms = facts(event).map(([term, value]) =>
    element("div", {}, element("dt", {}, term), element("dd", { dir: "auto" }, value)),
  );
  fill(byId("event-facts"), ...terms);
  byId("event-media").hidden = byId("event-files").hidden = !event.snapshot;
  byId("event-no-media").hidden = Boolean(event.snapshot) || ["online", "offline"].includes(event.event);
  for (const choice of byId("event-showing").elements) {
    choice.checked = choice.value === "snapshot";
    choice.parentElement.hidden = !event[choice.value];
    choice.onchange = () => showMedia(event, choice.value);
  }
  if (event.snapshot) showMedia(event, "snapshot");
  openDialog(dialog);
}

function facts(event) {
  const [date, camera] = [new Date(event.clock), event.source];
  const score = event.score ? `, ${Math.round(event.score * 100)}% sure` : "";
  return [
    ["When", `${dayName(date)}, ${clockTime(date, true)}`],
    ["Camera", cameraNamed(camera) ? element("a", { href: link("camera", { camera }) }, camera) : camera],
    ["Object", event.label && `${event.label} #${event.track_id}${score}`],
    ["Stay", event.event === "exit" && event.seconds && duration(event.seconds)],
    ["Reason", event.reason && capital(event.reason)],
    ...answers(event).map(([stage, text]) => [capital(stage), text]),
  ].filter(([, value]) => value);
}

async function showMedia(event, kind) {
  const [signal, cover, download] = [nextSignal(), element("div", { className: "cover" }), byId("event-download")];
  byId("event-media").replaceChildren(cover);
  download.hidden = true;
  explain(cover, "camera", `Loading the ${kind}…`);
  let url;
  try {
    url = URL.createObjectURL(await file(event[kind], {}, signal));
  } catch (error) {
    const cause = error.status === NOT_FOUND ? "It was removed to make room, or the camera stopped first." : error.message;
    return explain(cover, "offline", `The ${kind} is not available`, capital(cause));
  }
  signal.addEventListener("abort", () => URL.revokeObjectURL(url));
  const date = new Date(event.clock);
  const stamp = `${dayValue(date)} ${date.toTimeString().slice(0, 8).replaceAll(":", ".")}`;
  const fileName = `${event.source} ${stamp}.${kind === "clip" ? "mp4" : "jpg"}`;
  Object.assign(download, { href: url, download: fileName, hidden: false });
  const media =
    kind === "clip"
      ? element("video", { src: url, controls: true, autoplay: true, muted: true, playsInline: true })
      : element("img", { src: url, alt: `Snapshot: ${headline(event)}` });
  media.onerror = () => {
    explain(cover, "offline", `This browser cannot show the ${kind}`, "Download it, and open it in a player such as VLC.");
    media.replaceWith(cover);
  };
  cover.replaceWith(media);
}

dialog.addEventListener("click", ({ target }) => target === dialog && dialog.close()); // on the backdrop
dialog.onclose = () => {
  nextSignal();
  byId("event-media").replaceChildren();
};
