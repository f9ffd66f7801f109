// The picture on which places are drawn and moved, by pointer or by keyboard. Points are in the camera's pixels.

import { byId, element } from "../page/dom.js";
import { keyedList, svg } from "./parts.js";

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const [KEY_STEP, FINE_KEY_STEP] = [0.02, 0.002]; // of the picture's width
// In the screen's pixels:
const NEAR = 12;
const ARROW_LENGTH = 40;
const SHORTEST_SIDE_TO_SPLIT = 70;

const surface = byId("board");

export class Board {
  chosen = null;
  sketch = null; // the place that is being drawn
  #cursor = null;
  #drag = null;
  #handles = keyedList(byId("handles"), (at) => at, (at) => this.#makeHandle(at));

  // A place is {kind, name, points: [[x, y], ...]}. `onDrawn` gets each new one, and `onChange` follows all else.
  constructor(size, places, { onDrawn, onChange }, signal) {
    Object.assign(this, { size, places, onDrawn, onChange });
    surface.style.setProperty("--aspect", size[0] / size[1]);
    surface.onpointerdown = (event) => this.#press(event);
    surface.onpointermove = (event) => this.#move(event);
    surface.onpointerup = surface.onpointercancel = (event) => this.#release(event);
    surface.onkeydown = (event) => this.sketch && this.#drawByKey(event);
    const resizing = new ResizeObserver(() => this.render());
    resizing.observe(surface);
    signal.addEventListener("abort", () => resizing.disconnect());
  }

  // With no kind, it gives up the sketch.
  begin(kind) {
    [this.sketch, this.chosen] = [kind && { kind, points: [] }, null];
    this.#cursor = this.size.map((side) => Math.round(side / 2));
    this.onChange();
    if (kind) surface.focus();
  }

  choose(place) {
    [this.sketch, this.chosen] = [null, place];
    this.onChange();
  }

  get canFinish() {
    return this.sketch?.points.length >= (this.sketch?.kind === "lines" ? 2 : 3);
  }

  finish() {
    if (this.canFinish) this.onDrawn(this.sketch);
  }

  render() {
    const scaled = (place) => ({ ...place, points: place.points.map((point) => this.#onScreen(point)) });
    const drawn = this.places.map((place, at) => outline(scaled(place), { "data-place": at }, place === this.chosen));
    if (this.sketch) drawn.push(...sketchMarks(scaled(this.sketch), this.#onScreen(this.#cursor)));
    else if (this.chosen && this.chosen.kind !== "lines") drawn.push(...splitters(scaled(this.chosen).points));
    byId("shapes").replaceChildren(...drawn);
    surface.classList.toggle("drawing", Boolean(this.sketch));
    const points = this.chosen?.points ?? [];
    this.#handles([...points.keys()]).forEach((handle, at) => {
      const [x, y] = this.#onScreen(points[at]);
      handle.style.translate = `${x}px ${y}px`;
      handle.ariaLabel = `Point ${at + 1} of ${this.chosen.name}, at ${points[at].join(", ")}`;
    });
  }

  get #scale() {
    return surface.clientWidth / this.size[0];
  }

  #onScreen = (point) => point.map((value) => value * this.#scale);
  #inside = (point) => point.map((value, axis) => Math.round(Math.max(0, Math.min(value, this.size[axis]))));
  #near = (one, other) => one && Math.hypot(one[0] - other[0], one[1] - other[1]) * this.#scale < NEAR;

  // A point near an edge goes onto it, so that nothing slips past the end of a line.
  #pointAt({ clientX, clientY }) {
    const { left, top } = surface.getBoundingClientRect();
    const reach = NEAR / 2 / this.#scale;
    const point = [clientX - left, clientY - top].map((value) => value / this.#scale);
    return this.#inside(point.map((value, axis) => (value < reach ? 0 : value > this.size[axis] - reach ? Infinity : value)));
  }

  #press(event) {
    if (event.button) return;
    const [point, { corner, side, place }] = [this.#pointAt(event), event.target.closest("[data-place]")?.dataset ?? event.target.dataset];
    surface.setPointerCapture(event.pointerId);
    if (this.sketch) {
      this.#cursor = point;
      // A line can be dragged out. Every other point is set on release, so that a finger can first slide to it.
      if (this.sketch.kind === "lines") this.sketch.points[0] ??= point;
      this.#drag = {};
    } else if (corner) this.#drag = { corner: Number(corner) };
    else if (side) {
      this.#drag = { corner: Number(side) + 1 };
      this.chosen.points.splice(this.#drag.corner, 0, point);
    } else {
      this.chosen = this.places[place] ?? null;
      this.#drag = this.chosen && { from: point, points: this.chosen.points };
    }
    this.onChange();
  }

  #move(event) {
    const [point, drag] = [this.#pointAt(event), this.#drag];
    if (this.sketch) this.#cursor = point;
    else if (drag?.from) {
      drag.begun ||= !this.#near(drag.from, point); // a tap only chooses
      if (drag.begun) this.chosen.points = this.#shifted(drag.points, point.map((value, axis) => value - drag.from[axis]));
    } else if (drag) this.chosen.points[drag.corner] = point;
    else return;
    this.render();
  }

  #release(event) {
    if (this.sketch && this.#drag && event.type === "pointerup") this.#addPoint(this.#pointAt(event));
    else this.onChange();
    this.#drag = null;
  }

  #shifted(points, offset) {
    const allowed = offset.map((wanted, axis) => {
      const values = points.map((point) => point[axis]);
      return Math.max(-Math.min(...values), Math.min(wanted, this.size[axis] - Math.max(...values)));
    });
    return points.map((point) => point.map((value, axis) => value + allowed[axis]));
  }

  // A zone ends with a second press on its first or last corner.
  #addPoint(point) {
    const { kind, points } = this.sketch;
    const again = this.#near(points[0], point) || this.#near(points.at(-1), point);
    if (!again) points.push(point);
    if (this.canFinish && (again || kind === "lines")) this.finish();
    else this.onChange();
  }

  #nudged(point, { key, shiftKey }) {
    const step = Math.max(1, this.size[0] * (shiftKey ? FINE_KEY_STEP : KEY_STEP));
    return this.#inside(point.map((value, axis) => value + ARROWS[key][axis] * step));
  }

  #drawByKey(event) {
    if (event.key in ARROWS) this.#cursor = this.#nudged(this.#cursor, event);
    else if (event.key === "Enter" || event.key === " ") this.#addPoint(this.#cursor);
    else if (event.key === "Backspace") this.sketch.points.pop();
    else if (event.key === "Escape") this.begin(null);
    else return;
    event.preventDefault();
    this.onChange();
  }

  #makeHandle(at) {
    const handle = element("button", { className: "handle" });
    handle.dataset.corner = at;
    handle.onkeydown = (event) => {
      const { kind, points } = this.chosen;
      const isArea = kind !== "lines";
      if (event.key in ARROWS) points[at] = this.#nudged(points[at], event);
      else if (isArea && event.key === "+") points.splice(at + 1, 0, this.#inside(middle(points[at], points[(at + 1) % points.length])));
      else if (isArea && points.length > 3 && ["Delete", "Backspace"].includes(event.key)) {
        points.splice(at, 1);
        handle.previousSibling?.focus();
      } else return;
      event.preventDefault();
      this.onChange();
    };
    return handle;
  }
}

const middle = (one, other) => one.map((value, axis) => (value + other[axis]) / 2);

// From here on, points are in the screen's pixels.

function outline({ kind, name, points }, attributes, isChosen) {
  const path = `M${points.join("L")}${kind === "lines" ? "" : "Z"}`;
  const centre = [0, 1].map((axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length);
  return svg(
    "g",
    { class: `${kind} ${isChosen ? "chosen" : ""}`, ...attributes },
    ...["grip", "shadow", "edge"].map((layer) => svg("path", { class: layer, d: path })),
    ...(kind === "lines" ? arrow(...points, name) : [caption(name, centre)]),
  );
}

// As the service counts: `forward` is along (y2 - y1, x1 - x2).
function arrow([x1, y1], [x2, y2], name) {
  const length = Math.hypot(x2 - x1, y2 - y1) || 1;
  const [dx, dy] = [(y2 - y1) / length, (x1 - x2) / length];
  const at = (ahead, aside = 0) => [(x1 + x2) / 2 + dx * ahead - dy * aside, (y1 + y2) / 2 + dy * ahead + dx * aside];
  const path = `M${at(0)}L${at(ARROW_LENGTH)}M${at(ARROW_LENGTH - 9, 7)}L${at(ARROW_LENGTH)}L${at(ARROW_LENGTH - 9, -7)}`;
  const anchor = (across) => (Math.abs(across) < 0.4 ? "middle" : across > 0 ? "start" : "end");
  return [
    ...["shadow", "edge"].map((layer) => svg("path", { class: layer, d: path })),
    caption("forward", at(ARROW_LENGTH + 11), anchor(dx), "direction"),
    caption(name, at(-15), anchor(-dx)),
  ];
}

function caption(text, [x, y], anchor = "middle", className = "") {
  return svg("text", { x, y, "text-anchor": anchor, class: className }, text);
}

function sketchMarks({ kind, points }, [x, y]) {
  const corners = points.map(([cx, cy]) => svg("circle", { class: "corner", cx, cy, r: 5 }));
  const cross = ["shadow", "edge"].map((layer) => svg("path", { class: layer, d: `M${x - 10},${y}h20M${x},${y - 10}v20` }));
  const shape = points.length ? [outline({ kind, name: "", points: [...points, [x, y]] }, {}, true)] : [];
  return [...shape, ...corners, svg("g", { class: "cursor" }, ...cross)];
}

// Dragging the middle of a side makes a new corner.
function splitters(points) {
  return points.flatMap((point, side) => {
    const next = points[(side + 1) % points.length];
    const [cx, cy] = middle(point, next);
    const isLong = Math.hypot(next[0] - point[0], next[1] - point[1]) > SHORTEST_SIDE_TO_SPLIT;
    return isLong ? [svg("circle", { class: "splitter", cx, cy, r: 4, "data-side": side })] : [];
  });
}
