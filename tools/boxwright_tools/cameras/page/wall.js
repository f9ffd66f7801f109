// The wall: every camera, with a recent picture, its health and today's counts.

import { byId, element, name } from "../page/dom.js";
import { openCameraForm } from "./camera-form.js";
import { explain, fill, keyedList, link, paint } from "./parts.js";
import { repeat } from "./polling.js";
import { cameraNamed, known, picture } from "./service.js";
import { coverPicture, healthBadge, placeRows } from "./summary.js";
import { wallSummary } from "./wording.js";

const PICTURE_MS = 2000;
const PICTURE_WIDTH = 640;
const MOST_PLACES = 3;
const SEARCH_FROM = 7; // cameras

export function show(query, signal) {
  const inView = new Set();
  const sight = new IntersectionObserver((changes) => {
    for (const { target, isIntersecting } of changes) inView[isIntersecting ? "add" : "delete"](target);
  });
  signal.addEventListener("abort", () => sight.disconnect());
  const list = keyedList(byId("wall"), (camera) => camera.name, (camera) => {
    const tile = makeTile(camera.name);
    sight.observe(tile);
    return tile;
  });

  function update() {
    const search = byId("wall-search");
    search.hidden = known.cameras.length < SEARCH_FROM && !search.value;
    const wanted = search.value.trim().toLowerCase();
    const cameras = known.cameras.filter((camera) => `${camera.name} ${camera.health.state}`.toLowerCase().includes(wanted));
    list(cameras).forEach((tile, at) => updateTile(tile, cameras[at]));
    fill(byId("wall-summary"), wallSummary(known.cameras));
    byId("add-camera").hidden = byId("wall-note").hidden = !known.cameras.length;
    explainEmptiness(cameras.length);
  }

  // One at a time, since a browser has only six connections to a host.
  async function loadPictures(round) {
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve))); // the observer reports after a frame
    for (const tile of [...inView]) {
      const camera = cameraNamed(tile.dataset.camera);
      if (camera?.health.state !== "online") continue;
      const bitmap = await picture(camera.name, { width: PICTURE_WIDTH, quick: true }, round).catch(() => null);
      if (!bitmap) continue;
      paint(tile.querySelector("canvas"), bitmap);
      tile.classList.add("painted");
      updateTile(tile, cameraNamed(camera.name) ?? camera);
    }
  }

  byId("add-camera").onclick = () => openCameraForm();
  byId("wall-search").oninput = update;
  repeat(PICTURE_MS, signal, loadPictures);
  return update;
}

function makeTile(camera) {
  const title = element("a", { href: link("camera", { camera }) }, name(camera));
  const tile = element(
    "li",
    { className: "card tile" },
    element("div", { className: "picture" }, element("canvas"), element("div", { className: "cover" })),
    element("div", { className: "caption" }, element("h3", {}, title), element("span", { className: "state" })),
    element("ul", { className: "places", ariaLabel: "Today" }),
  );
  tile.dataset.camera = camera;
  return tile;
}

function updateTile(tile, camera) {
  coverPicture(tile.querySelector(".cover"), camera.health, tile.classList.contains("painted"));
  fill(tile.querySelector(".state"), healthBadge(camera.health));
  const rows = placeRows(camera);
  const more = rows.splice(MOST_PLACES).length;
  const note = more ? `and ${more} more` : rows.length ? "" : "No lines or zones yet";
  fill(tile.querySelector(".places"), ...rows, ...(note ? [element("li", { className: "quiet" }, note)] : []));
}

function explainEmptiness(shown) {
  const empty = byId("wall-empty");
  if (known.cameras.length) return explain(empty, "camera", shown ? "" : "No camera has that name");
  const add = element("button", { className: "primary", onclick: () => openCameraForm() }, "Add a camera");
  const steps = "Give its address, draw a line across the door or a zone round the till, and Boxwright counts from then on.";
  explain(empty, "camera", "Add your first camera", steps, add);
}
