// One camera: its live picture, today's counts and its latest events.

import { byId, counted, element, name } from "../page/dom.js";
import { openCameraForm } from "./camera-form.js";
import { USUAL_KINDS, eventList } from "./event-list.js";
import { fill, link, paint } from "./parts.js";
import { repeat } from "./polling.js";
import { cameraNamed, events, liveFrames } from "./service.js";
import { coverPicture, healthBadge, placeRows } from "./summary.js";
import { since } from "./wording.js";

const RECONNECT_MS = 1000;
const EVENTS_MS = 1500;
const RECENT_MS = 15_000;
const LATEST_EVENTS = 6;
const LIMITS = {
  decoder: "Frames are skipped, because decoding cannot keep up",
  network: "Frames are skipped, because the model cannot keep up",
  cores: "Frames are skipped, because this machine is busy",
  start: "Frames are skipped while the cameras start",
};

export function show({ camera: cameraName }, signal) {
  const query = { camera: cameraName };
  const list = eventList(byId("latest-events"), signal, { brief: true });
  let playing = false;
  let drops = { count: cameraNamed(cameraName).health.dropped, at: 0 };

  function update() {
    const camera = cameraNamed(cameraName);
    if (!camera) return;
    const { health } = camera;
    if (health.dropped > drops.count) drops = { count: health.dropped, at: Date.now() };
    const isDropping = Date.now() - drops.at < RECENT_MS; // `limited_by` stays after the trouble has passed
    coverPicture(byId("live-cover"), health, playing);
    fill(byId("camera-health"), healthBadge(health), element("span", { className: "quiet" }, ` ${since(health)}`));
    fill(byId("camera-facts"), ...facts(camera, isDropping).map((fact) => element("span", {}, fact)));
    const rows = placeRows(camera);
    const invitation = element("li", { className: "quiet" }, "Draw a line or a zone, and its counts appear here.");
    fill(byId("camera-places"), ...(rows.length ? rows : [invitation]));
  }

  async function play(round) {
    try {
      for await (const jpeg of liveFrames(cameraName, round)) {
        const bitmap = await createImageBitmap(jpeg);
        round.throwIfAborted();
        byId("live").style.setProperty("--aspect", bitmap.width / bitmap.height);
        paint(byId("live-canvas"), bitmap);
        byId("live-canvas").hidden = false;
        if (playing) continue;
        playing = true;
        update();
      }
    } finally {
      playing = false;
    }
  }

  async function listEvents(round) {
    const latest = (await events({ ...query, event: USUAL_KINDS, limit: LATEST_EVENTS }, round)).events;
    list(latest);
    byId("no-latest-events").hidden = latest.length > 0;
  }

  fill(byId("camera-name"), name(cameraName));
  byId("live-canvas").hidden = true;
  byId("camera-draw").href = link("editor", query);
  byId("camera-counts").href = link("counts", query);
  byId("camera-events").href = link("events", query);
  byId("camera-settings").onclick = () => openCameraForm(cameraNamed(cameraName));
  repeat(RECONNECT_MS, signal, play);
  repeat(EVENTS_MS, signal, listEvents);
  return update;
}

function facts({ url, health }, isDropping) {
  const online = health.state === "online";
  return [
    name(url),
    online && `${+health.fps.toFixed(1)} frames a second`,
    health.reconnects && counted(health.reconnects, "reconnection"),
    isDropping && LIMITS[health.limited_by],
  ].filter(Boolean);
}
