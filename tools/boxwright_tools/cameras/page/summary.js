// A camera's health and today's counts, as the wall and the live view show them.

import { element, name } from "../page/dom.js";
import { explain, icon } from "./parts.js";
import { known, total } from "./service.js";
import { capital, figure, since, stateOf } from "./wording.js";

const UNKNOWN = "–";

export const healthBadge = (health) => element("span", { className: `health ${health.state}` }, stateOf(health));

// Covers the picture with the reason that it is missing or old.
export function coverPicture(cover, health, hasPicture) {
  const reason = capital(health.reason ?? "");
  cover.parentElement.classList.toggle("stale", health.state !== "online");
  if (health.state === "offline") explain(cover, "offline", `Offline ${since(health)}`, reason);
  else if (health.state === "ended") explain(cover, "camera", "The recording has ended");
  else if (health.state === "connecting") explain(cover, "camera", "Connecting…", reason);
  else explain(cover, "camera", hasPicture ? "" : "Waiting for a picture…");
}

export function placeRows(camera) {
  const rows = known.today?.get(camera.name) ?? [];
  const today = (place, direction) => (known.today ? total(rows.filter((row) => row.place === place), direction) : UNKNOWN);
  const lines = Object.keys(camera.lines ?? {}).map((line) =>
    placeRow("line", line, { forward: today(line, "forward"), backward: today(line, "backward") }),
  );
  const zones = Object.keys(camera.zones ?? {}).map((zone) => {
    // Nobody knows what is in a zone that cannot be seen.
    const inside = camera.health.state === "online" ? (camera.counts[zone]?.inside ?? 0) : UNKNOWN;
    return placeRow("zone", zone, { entered: today(zone, "enter"), "inside now": inside });
  });
  return [...lines, ...zones];
}

function placeRow(symbol, place, figures) {
  const cells = Object.entries(figures).map(([what, count]) =>
    element("span", { className: "tally" }, element("b", {}, figure(count)), ` ${what}`),
  );
  return element("li", {}, icon(symbol), name(place), ...cells);
}
