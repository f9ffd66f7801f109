// The picture on the screen: its size, its overlay, and the line beneath it.

import { byId } from "./dom.js";
import { drawAnswer } from "./overlay.js";

// Phones refuse a larger canvas.
const MOST_PIXELS = 4096 * 4096;
const ZOOM = 2.5;
// Lines and captions are lighter on a phone, where they would hide the picture.
const NARROW = 500;
const NARROW_WEIGHT = 0.8;
// A saved picture's lines and captions look as they do in a picture this wide on the screen.
const SAVED_LOOK = 1100;

const [stage, canvas] = [byId("stage"), byId("canvas")];
const view = { bitmap: null, answer: null, skeleton: [], highlighted: null };
const isOn = (id) => byId(id).getAttribute("aria-pressed") === "true";
const size = () => view.answer ?? view.bitmap;

new ResizeObserver(paint).observe(stage);
for (const id of ["captions", "zoom"]) {
  byId(id).onclick = () => {
    byId(id).setAttribute("aria-pressed", !isOn(id));
    stage.classList.toggle("zoomed", isOn("zoom"));
    stage.tabIndex = isOn("zoom") ? 0 : -1;
    paint();
    if (id === "zoom") stage.scrollTo((stage.scrollWidth - stage.clientWidth) / 2, (stage.scrollHeight - stage.clientHeight) / 2);
  };
}

export const useSkeleton = (skeleton) => Object.assign(view, { skeleton });
export const setBusy = (busy) => byId("viewer").setAttribute("aria-busy", busy);

export function show(picture, answer) {
  Object.assign(view, { bitmap: picture.bitmap, answer, highlighted: null });
  byId("empty").hidden = Boolean(size());
  byId("no-preview").hidden = Boolean(view.bitmap) || !answer;
  canvas.hidden = byId("captions").disabled = byId("zoom").disabled = !size();
  byId("picture-name").textContent = picture.file.name;
  byId("picture-size").textContent = size() ? `${size().width} × ${size().height}` : "";
  const ms = (time) => `${Math.round(time).toLocaleString("en")} ms`;
  byId("timing").textContent = answer ? ms(answer.totalMs) : "";
  byId("server-timing").textContent = answer?.serverMs ? `${ms(answer.serverMs)} on the server` : "";
  if (size()) stage.style.setProperty("--aspect", size().width / size().height);
  paint();
}

export function highlight(object) {
  view.highlighted = object;
  paint();
}

// At the picture's own size, as far as a canvas goes.
export function asJpeg() {
  const saved = document.createElement("canvas");
  const scale = Math.min(1, SAVED_LOOK / Math.max(size().width, size().height));
  draw(saved, scale, 1 / scale, null);
  return new Promise((done) => saved.toBlob(done, "image/jpeg", 0.92));
}

function paint() {
  if (!size()) return;
  const { width, height } = size();
  const room = stage.getBoundingClientRect();
  const fit = Math.min(room.width / width, room.height / height);
  const scale = isOn("zoom") ? Math.max(ZOOM * fit, 1 / devicePixelRatio) : fit;
  Object.assign(canvas.style, { width: `${width * scale}px`, height: `${height * scale}px` });
  const weight = room.width < NARROW ? NARROW_WEIGHT : 1;
  draw(canvas, scale / weight, devicePixelRatio * weight, view.highlighted);
}

function draw(target, scale, wantedDensity, highlighted) {
  const [width, height] = [size().width * scale, size().height * scale];
  const density = Math.min(wantedDensity, Math.sqrt(MOST_PIXELS / (width * height)));
  [target.width, target.height] = [width, height].map((side) => Math.max(1, Math.round(side * density)));
  const pen = target.getContext("2d");
  pen.imageSmoothingQuality = "high";
  if (view.bitmap) pen.drawImage(view.bitmap, 0, 0, target.width, target.height);
  pen.scale(density, density);
  if (view.answer) drawAnswer(pen, view.answer, { scale, skeleton: view.skeleton, captions: isOn("captions"), highlighted });
}
