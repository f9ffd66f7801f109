// Which part of the picture is in view, and the mouse, fingers and keys that move it.

import { byId } from "./dom.js";

const STEP = 1.6;
const MOST_SCALE = 16; // pixels of the screen for one of the picture's
const WHEEL_PIXELS = 300; // for zooming by e
const WHEEL_LINE = 30;
const ARROW_PIXELS = 60;
const TAP_PIXELS = 5;
// An object that is revealed is made at least this large, and at most this share of the view.
const REVEALED_PIXELS = 64;
const REVEALED_SHARE = 0.8;

const [stage, canvas] = [byId("stage"), byId("canvas")];
const pointers = new Map();
let picture = [1, 1];
let centre = [0.5, 0.5];
let zoom = 1; // at 1, the whole picture just fits
let changed = () => {};

const each = (make) => [0, 1].map(make);
const clamp = (value, least, most) => Math.max(least, Math.min(value, most));
const room = () => [stage.clientWidth || 1, stage.clientHeight || 1];
const fit = () => Math.min(...each((axis) => room()[axis] / picture[axis]));
const mostZoom = () => Math.max(STEP ** 2, MOST_SCALE / fit());

// The canvas has `size` on the screen, and its top left corner shows the picture's point `origin`.
export function current() {
  const scale = fit() * zoom;
  const size = each((axis) => Math.min(room()[axis], picture[axis] * scale));
  const origin = each((axis) => clamp(centre[axis] - size[axis] / scale / 2, 0, picture[axis] - size[axis] / scale));
  return { scale, size, origin };
}

// A picture of the same size, such as the webcam's next, keeps the view unless `afresh`.
export function use({ width, height }, afresh) {
  if (!afresh && width === picture[0] && height === picture[1]) return;
  [picture, zoom] = [[width, height], 1];
  showZoom();
}

export function reveal([left, top, right, bottom]) {
  const { scale, size, origin } = current();
  const [start, end] = [[left, top], [right, bottom]];
  const sides = each((axis) => Math.max(1, end[axis] - start[axis]));
  const isInView = each((axis) => start[axis] >= origin[axis] - 1 && end[axis] <= origin[axis] + size[axis] / scale + 1);
  const least = REVEALED_PIXELS / Math.max(...sides);
  if (isInView.every(Boolean) && scale >= least) return;
  const most = REVEALED_SHARE * Math.min(...each((axis) => room()[axis] / sides[axis]));
  move(Math.min(Math.max(scale, least), most) / fit(), each((axis) => start[axis] + sides[axis] / 2));
}

function move(wantedZoom, wantedCentre) {
  [zoom, centre] = [clamp(wantedZoom, 1, mostZoom()), wantedCentre];
  centre = middle();
  showZoom();
  changed();
}

function showZoom() {
  stage.classList.toggle("zoomed", zoom > 1);
  byId("zoom-out").ariaDisabled = byId("zoom-fit").ariaDisabled = zoom === 1;
  byId("zoom-in").ariaDisabled = zoom === mostZoom();
}

function middle() {
  const { scale, size, origin } = current();
  return each((axis) => origin[axis] + size[axis] / scale / 2);
}

function pointAt({ clientX, clientY }) {
  const [{ scale, origin }, { left, top }] = [current(), canvas.getBoundingClientRect()];
  return [origin[0] + (clientX - left) / scale, origin[1] + (clientY - top) / scale];
}

// The picture's point `fixed` stays where it is on the screen.
function zoomBy(factor, fixed = middle()) {
  const [before, gain] = [middle(), clamp(zoom * factor, 1, mostZoom()) / zoom];
  move(zoom * factor, each((axis) => fixed[axis] + (before[axis] - fixed[axis]) / gain));
}

function panBy(...pixels) {
  const [before, { scale }] = [middle(), current()];
  move(zoom, each((axis) => before[axis] + pixels[axis] / scale));
}

const KEYS = {
  "+": () => zoomBy(STEP),
  "=": () => zoomBy(STEP),
  "-": () => zoomBy(1 / STEP),
  0: () => zoomBy(0),
  ArrowLeft: () => panBy(-ARROW_PIXELS, 0),
  ArrowRight: () => panBy(ARROW_PIXELS, 0),
  ArrowUp: () => panBy(0, -ARROW_PIXELS),
  ArrowDown: () => panBy(0, ARROW_PIXELS),
};

// `onTap` gets the picture's point.
export function listen(onChange, onTap) {
  changed = onChange;
  new ResizeObserver(onChange).observe(stage);
  byId("zoom-in").onclick = KEYS["+"];
  byId("zoom-out").onclick = KEYS["-"];
  byId("zoom-fit").onclick = KEYS[0];
  canvas.onkeydown = (event) => {
    const scrollsPage = zoom === 1 && event.key.startsWith("Arrow");
    if (!KEYS[event.key] || event.ctrlKey || event.metaKey || event.altKey || scrollsPage) return;
    event.preventDefault();
    KEYS[event.key]();
  };
  canvas.onwheel = (event) => {
    if (zoom === 1 && event.deltaY > 0 && !event.ctrlKey) return; // it scrolls the page
    event.preventDefault();
    zoomBy(Math.exp((-event.deltaY * (event.deltaMode ? WHEEL_LINE : 1)) / WHEEL_PIXELS), pointAt(event));
  };
  canvas.ondblclick = (event) => zoomBy(STEP ** 2, pointAt(event));
  followPointers(onTap);
}

function followPointers(onTap) {
  let travelled = 0;
  const apart = (first, second) => Math.hypot(first.clientX - second.clientX, first.clientY - second.clientY);
  canvas.onpointerdown = (event) => {
    if (event.button) return;
    travelled = pointers.size ? Infinity : 0;
    pointers.set(event.pointerId, event);
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    const before = pointers.get(event.pointerId);
    if (!before) return;
    pointers.set(event.pointerId, event);
    travelled += apart(before, event);
    // A pinch scales about the finger that stays, and a drag carries the picture along.
    const other = [...pointers.values()].find((pointer) => pointer !== event);
    if (other) zoomBy(apart(event, other) / Math.max(1, apart(before, other)), pointAt(other));
    else panBy(before.clientX - event.clientX, before.clientY - event.clientY);
  };
  canvas.onpointerup = (event) => pointers.delete(event.pointerId) && travelled < TAP_PIXELS && onTap(pointAt(event));
  canvas.onpointercancel = (event) => pointers.delete(event.pointerId);
}
