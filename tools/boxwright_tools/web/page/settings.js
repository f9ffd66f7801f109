// The settings form, as a request's parameters.

import * as classes from "./classes.js";
import { byId } from "./dom.js";

// A classifier's runners-up score far below a detector's threshold.
const FOR_CLASSIFIERS = { score_threshold: 0, max_detections: 5 };
const USUAL_TILE = 640;
const SLIDERS = ["score_threshold", "iou_threshold"];
const NUMBERS = [...SLIDERS, "max_detections"];

const form = byId("settings");
const tiles = byId("tiles");
let defaults, model;

const classifying = () => model?.task === "classify";

export function onChange(callback) {
  const changed = () => {
    showValues();
    callback();
  };
  form.oninput = changed;
  form.onsubmit = (event) => event.preventDefault();
  byId("reset").onclick = () => {
    restore();
    classes.reset();
    changed();
  };
  classes.onChange(changed);
}

export function adopt(chosen, gatewayDefaults) {
  const [first, wasClassifying] = [!model, classifying()];
  [model, defaults] = [chosen, gatewayDefaults];
  if (first || classifying() !== wasClassifying) restore();
  for (const [name, value] of first ? new URLSearchParams(location.search) : []) {
    if (NUMBERS.includes(name)) byId(name).value = value;
  }
  form.classList.toggle("classifying", classifying());
  classes.offer(model.labels);
  showValues();
}

// Those that differ from the gateway's defaults, and always the score, which people change first.
export function parameters() {
  const given = Object.fromEntries(NUMBERS.map((name) => [name, byId(name).valueAsNumber]));
  if (tiles.checked) given.tile_size = byId("tile_size").valueAsNumber;
  given.classes = classes.parameter();
  const matters = ([name, value]) => name === "score_threshold" || ![defaults[name], NaN, ""].includes(value);
  return Object.fromEntries(Object.entries(given).filter(matters));
}

function restore() {
  const values = { ...defaults, ...(classifying() && FOR_CLASSIFIERS) };
  for (const name of NUMBERS) byId(name).value = values[name] ?? "";
  tiles.checked = false;
  byId("tile_size").value = Math.max(...(model?.input_size ?? [USUAL_TILE]));
}

function showValues() {
  for (const name of SLIDERS) byId(`${name}-shown`).textContent = byId(name).valueAsNumber.toFixed(2);
  byId("tile_size").disabled = !tiles.checked;
}
