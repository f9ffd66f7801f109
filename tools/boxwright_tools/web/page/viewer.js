// The picture with its overlay, on the screen and as a file, and the line beneath it.

import { byId } from "./dom.js";
import { drawAnswer, objectAt } from "./overlay.js";
import * as viewport from "./viewport.js";

// Lines and captions are lighter on a phone, where they would hide the picture.
const NARROW = 500;
const NARROW_WEIGHT = 0.8;
const REACH = 8; // how far from an object a finger may land, in pixels of the screen
// A saved picture's lines and captions look as they do in a picture this wide on the screen, unless its usual
// object would then be smaller than this.
const SAVED_LOOK = 1100;
const SAVED_OBJECT = 80;

const [stage, canvas, captions] = [byId("stage"), byId("canvas"), byId("captions")];
const view = { bitmap: null, answer: null, skeleton: [], highlighted: null };
let isPaintDue = false;

const hasCaptions = () => captions.ariaPressed === "true";
const size = () => view.answer ?? view.bitmap;

captions.onclick = () => {
  captions.ariaPressed = !hasCaptions();
  paint();
};
// On a phone, the picture stays in view while its toolbar scrolls away.
new ResizeObserver(() => byId("viewer").style.setProperty("--toolbar", `${stage.offsetTop}px`)).observe(byId("viewer"));

export const useSkeleton = (skeleton) => Object.assign(view, { skeleton });
export const setBusy = (busy) => byId("viewer").setAttribute("aria-busy", busy);
export const reveal = (object) => view.answer.task === "classify" || viewport.reveal(object.box);

// `callback` gets the object that is clicked or tapped, or undefined.
export function onPick(callback) {
  viewport.listen(paintSoon, (point) => view.answer && callback(objectAt(view.answer, point, REACH / viewport.current().scale)));
}

export function show(picture, answer, { afresh = false } = {}) {
  Object.assign(view, { bitmap: picture.bitmap, answer, highlighted: null });
  byId("empty").hidden = Boolean(size());
  byId("no-preview").hidden = Boolean(view.bitmap) || !answer;
  canvas.hidden = captions.disabled = byId("zoom").hidden = !size();
  byId("picture-name").textContent = picture.file.name;
  byId("picture-size").textContent = size() ? `${size().width} × ${size().height}` : "";
  const ms = (time) => `${Math.round(time).toLocaleString("en")} ms`;
  byId("timing").textContent = answer ? ms(answer.totalMs) : "";
  byId("server-timing").textContent = answer?.serverMs ? `${ms(answer.serverMs)} on the server` : "";
  if (!size()) return;
  stage.style.setProperty("--aspect", size().width / size().height);
  viewport.use(size(), afresh);
  paint();
}

export function highlight(object) {
  view.highlighted = object;
  paint();
}

// At the picture's own size. Null if the browser has no canvas that large, as on a phone.
export function asJpeg() {
  const { width, height, detections } = view.answer;
  const sides = detections.map(({ box: [left, top, right, bottom] }) => Math.max(right - left, bottom - top));
  const usual = sides.sort((first, second) => first - second)[sides.length >> 1] ?? Infinity;
  const weight = Math.max(1, Math.min(Math.max(width, height) / SAVED_LOOK, usual / SAVED_OBJECT));
  const saved = document.createElement("canvas");
  draw(saved, { scale: 1, size: [width, height], origin: [0, 0] }, 1, weight, null);
  return new Promise((done) => saved.toBlob(done, "image/jpeg", 0.92));
}

function paintSoon() {
  if (!isPaintDue) requestAnimationFrame(() => isPaintDue && paint());
  isPaintDue = true;
}

function paint() {
  isPaintDue = false;
  if (!size()) return;
  const shown = viewport.current();
  Object.assign(canvas.style, { width: `${shown.size[0]}px`, height: `${shown.size[1]}px` });
  byId("zoom-fit").textContent = `${Math.round(100 * shown.scale)}%`;
  draw(canvas, shown, devicePixelRatio, stage.clientWidth < NARROW ? NARROW_WEIGHT : 1, view.highlighted);
}

// `density` is the canvas's pixels for each of `shown`'s, and `weight` makes lines and captions larger.
function draw(target, shown, density, weight, highlighted) {
  [target.width, target.height] = shown.size.map((side) => Math.max(1, Math.round(side * density)));
  const pen = target.getContext("2d");
  if (!pen) return;
  const scale = shown.scale / weight;
  const [left, top] = shown.origin.map((start) => start * scale);
  pen.scale(density * weight, density * weight);
  pen.translate(-left, -top);
  pen.imageSmoothingQuality = "high";
  if (view.bitmap) pen.drawImage(view.bitmap, 0, 0, size().width * scale, size().height * scale);
  const bounds = [left, top, left + shown.size[0] / weight, top + shown.size[1] / weight];
  if (view.answer) drawAnswer(pen, view.answer, { scale, bounds, skeleton: view.skeleton, captions: hasCaptions(), highlighted });
}
