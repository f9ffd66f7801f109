// The settings form, as a request's parameters.

import * as classes from "./classes.js";
import { byId } from "./dom.js";
import { recall, remember } from "./memory.js";

// A classifier's runners-up score far below a detector's threshold.
const FOR_CLASSIFIERS = { score_threshold: 0, max_detections: 5 };
const USUAL_TILE = 640;
const SLIDERS = ["score_threshold", "iou_threshold"];
const NUMBERS = [...SLIDERS, "max_detections"];
// A number or a prompt that is being typed counts after a pause, or a longer one if it is not yet allowed.
const TYPING_MS = 800;
const TYPING_WRONG_MS = 2500;

const form = byId("settings");
const [tiles, tileSize] = [byId("tiles"), byId("tile_size")];
// What has been changed from the defaults, apart for detectors, classifiers and models that read text.
const changes = recall("settings") ?? { objects: {}, classes: {} };
let defaults, model, typingTimer, endTyping;
let latest; // the parameters that were last given out, as JSON
let typing = null;

const classifying = () => model?.task === "classify";
const ownChanges = () => (changes[model?.prompting ? "prompts" : classifying() ? "classes" : "objects"] ??= {});

export class SettingError extends Error {
  constructor(title, remedy) {
    super(remedy);
    this.title = title;
  }
}

// While a slider is dragged, the request under way is still worth showing. Other changes discard it.
export function onChange(callback) {
  const changed = ({ discard = true } = {}) => {
    remember("settings", changes);
    showValues();
    callback({ discard });
  };
  form.oninput = ({ target }) => {
    if (target.id) ownChanges()[target.id] = target === tiles ? tiles.checked : target.value;
    if (target.type === "number" || target.id === "prompts") startTyping(target);
    changed({ discard: target.type !== "range" });
  };
  form.onchange = ({ target }) => {
    stopTyping();
    if (target.type === "range" && JSON.stringify(current()) !== latest) changed();
  };
  form.onsubmit = (event) => event.preventDefault();
  byId("reset").onclick = () => {
    for (const name in ownChanges()) delete ownChanges()[name];
    restore();
    classes.reset();
    stopTyping();
    changed();
  };
  classes.onChange(() => changed());
}

function startTyping(input) {
  typing ??= new Promise((resolve) => (endTyping = resolve));
  clearTimeout(typingTimer);
  typingTimer = setTimeout(stopTyping, input.validity.valid ? TYPING_MS : TYPING_WRONG_MS);
}

function stopTyping() {
  clearTimeout(typingTimer);
  endTyping?.();
  typing = null;
}

export function adopt(chosen, setup) {
  const isFirst = !model;
  [model, defaults] = [chosen, { ...setup.defaults, ...chosen.prompting }];
  for (const [name, [min, max]] of Object.entries(setup.limits)) Object.assign(byId(name) ?? {}, { min, max });
  // An address's values count once, or going back to it would undo later changes.
  if (isFirst && recall("address") !== location.search) {
    const given = [...new URLSearchParams(location.search)].filter(([name]) => NUMBERS.includes(name));
    Object.assign(ownChanges(), Object.fromEntries(given));
    remember("settings", changes);
    remember("address", location.search);
  }
  restore();
  form.classList.toggle("classifying", classifying());
  form.classList.toggle("prompting", Boolean(model.prompting));
  classes.offer(model.labels);
  showValues();
}

// Those that differ from the gateway's defaults, and always the score, which people change first.
// It waits until a number has been typed in full.
export async function parameters() {
  await typing;
  check();
  latest = JSON.stringify(current());
  return current();
}

function current() {
  const given = Object.fromEntries(NUMBERS.map((name) => [name, byId(name).valueAsNumber]));
  if (tiles.checked) given.tile_size = tileSize.valueAsNumber;
  given.classes = model?.prompting ? byId("prompts").value.trim() : classes.parameter();
  const matters = ([name, value]) => name === "score_threshold" || ![defaults?.[name], NaN, ""].includes(value);
  return Object.fromEntries(Object.entries(given).filter(matters));
}

function check() {
  const wrong = form.querySelector("input:invalid");
  if (!wrong) return;
  const name = wrong.ariaLabel ?? wrong.labels[0].textContent;
  const [least, most] = [wrong.min, wrong.max].map((limit) => Number(limit).toLocaleString("en"));
  const remedy = `Give a ${wrong.step ? "" : "whole "}number from ${least} to ${most}${wrong.required ? "" : ", or clear it"}.`;
  throw new SettingError(wrong.value ? `${name} cannot be ${wrong.value}` : `${name} needs a number`, remedy);
}

function restore() {
  const usual = { tile_size: Math.max(...(model?.input_size ?? [USUAL_TILE])), ...(classifying() && FOR_CLASSIFIERS) };
  const values = { ...defaults, ...usual, ...ownChanges() };
  for (const name of [...NUMBERS, "tile_size"]) byId(name).value = values[name] ?? "";
  tiles.checked = Boolean(values.tiles);
  byId("prompts").value = values.prompts ?? (model?.labels.length ? "" : "person");
}

function showValues() {
  for (const name of SLIDERS) byId(`${name}-shown`).textContent = byId(name).valueAsNumber.toFixed(2);
  tileSize.disabled = !tiles.checked;
}
