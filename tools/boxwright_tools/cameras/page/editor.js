// The editor of a camera's lines, zones and ignored areas.

import { byId, element, name } from "../page/dom.js";
import { Board } from "./board.js";
import { loadLabels, readOnlyNote } from "./camera-form.js";
import { explain, fill, icon, keyedList, link, paint } from "./parts.js";
import { repeat } from "./polling.js";
import * as service from "./service.js";
import { capital } from "./wording.js";

const KINDS = {
  lines: { word: "line", symbol: "line" },
  zones: { word: "zone", symbol: "zone" },
  ignore: { word: "ignored area", symbol: "ignore" },
};
const OPTIONS = ["classes", "linger_seconds", "crowd"];
const RETRY_MS = 1500;

const form = byId("place-form");
const fields = form.elements;
const tools = [...byId("tools").querySelectorAll("[value]")];

// By camera. Unsaved work outlasts a look at another screen.
const drafts = new Map();

const placesOf = (camera) =>
  Object.keys(KINDS).flatMap((kind) =>
    Object.entries(camera[kind] ?? {}).map(([name, { points, ...options }]) => {
      const pairs = points.flatMap((x, at) => (at % 2 ? [] : [[x, points[at + 1]]]));
      return { kind, name, savedName: name, points: pairs, options };
    }),
  );

function asSettings(places) {
  const entry = ({ name, points, options }) => [name.trim(), { points: points.flat(), ...options }];
  const ofKind = (kind) => Object.fromEntries(places.filter((place) => place.kind === kind).map(entry));
  return Object.fromEntries(Object.keys(KINDS).map((kind) => [kind, ofKind(kind)]));
}

const fingerprint = (places) => JSON.stringify(asSettings(places));
const isChanged = (draft) => fingerprint(draft.places) !== draft.saved;

export function show({ camera: cameraName }, signal) {
  const camera = service.cameraNamed(cameraName);
  if (!drafts.has(cameraName) || !isChanged(drafts.get(cameraName))) {
    drafts.set(cameraName, { places: placesOf(camera), saved: fingerprint(placesOf(camera)), size: camera.size });
  }
  const draft = drafts.get(cameraName);
  let [editing, pictured] = [false, false];

  function beginEditing() {
    if (!editing) edit(cameraName, draft, signal);
    editing = true;
    byId("board").hidden = false;
    byId("board-cover").hidden = true;
  }

  async function loadPicture(round) {
    if (pictured) return;
    const bitmap = await service.picture(cameraName, {}, round);
    round.throwIfAborted();
    draft.size ??= service.cameraNamed(cameraName).size ?? [bitmap.width, bitmap.height];
    paint(byId("board-canvas"), bitmap);
    [pictured, byId("board-canvas").hidden] = [true, false];
    beginEditing();
  }

  // What is already drawn can be changed without a picture.
  function doWithoutPicture(error) {
    if (draft.size && draft.places.length) beginEditing();
    else explain(byId("board-cover"), "offline", "There is no picture to draw on yet", capital(error.message));
  }

  fill(byId("editor-camera"), name(cameraName));
  fill(byId("editor-fault"), readOnlyNote());
  for (const id of ["drawn", "editor-hint"]) fill(byId(id));
  for (const part of [form, byId("board"), byId("board-canvas"), byId("finish")]) part.hidden = true;
  for (const button of [...tools, byId("editor-save")]) button.disabled = true;
  explain(byId("board-cover"), "camera", "Waiting for a picture…");
  byId("editor-cancel").onclick = () => leave(cameraName);
  loadLabels();
  repeat(RETRY_MS, signal, loadPicture, doWithoutPicture);
}

function leave(camera) {
  drafts.delete(camera);
  location.replace(link("camera", { camera }));
}

function edit(cameraName, draft, signal) {
  const { places } = draft;
  const board = new Board(draft.size, places, { onDrawn, onChange: render }, signal);
  const list = keyedList(byId("drawn"), (place) => place, (place) => element("li", {}, element("button", { onclick: () => board.choose(place) })));
  let inForm = null;

  function onDrawn({ kind, points }) {
    let number = 1;
    while (places.some((place) => place.name === `${KINDS[kind].word} ${number}`)) number += 1;
    places.push({ kind, name: `${KINDS[kind].word} ${number}`, points, options: {} });
    board.choose(places.at(-1));
    if (matchMedia("(pointer: fine)").matches) fields.name.select(); // a phone's keyboard would hide the picture
  }

  function render() {
    const { chosen, sketch } = board;
    board.render();
    for (const tool of tools) Object.assign(tool, { disabled: false, ariaPressed: tool.value === sketch?.kind });
    byId("finish").hidden = !board.canFinish;
    byId("editor-save").disabled = false;
    byId("tool-guide").hidden = places.length > 0;
    fill(byId("editor-hint"), ...hint(board));
    list(places).forEach(({ firstChild: button }, at) => {
      const { word, symbol } = KINDS[places[at].kind];
      button.ariaPressed = places[at] === chosen;
      fill(button, icon(symbol), name(places[at].name), element("span", { className: "quiet" }, word));
    });
    form.hidden = !chosen;
    if (chosen && chosen !== inForm) fillForm(chosen);
    inForm = chosen;
    byId("place-renamed").hidden = !chosen?.savedName || chosen.savedName === chosen.name.trim() || chosen.kind === "ignore";
  }

  async function save() {
    board.finish();
    if (board.chosen && !form.reportValidity()) return;
    const misnamed = places.find(({ name }, at) => !name.trim() || places.findIndex((other) => other.name.trim() === name.trim()) < at);
    if (misnamed) {
      board.choose(misnamed);
      fields.name.select();
      throw new Error("each line and zone needs a name of its own.");
    }
    const camera = await service.camera(cameraName);
    const [expected, found] = [draft.saved, fingerprint(placesOf(camera))];
    draft.saved = found;
    if (found !== expected) throw new Error("someone else has changed these meanwhile. Save again to replace their changes, or cancel.");
    await service.saveCamera(cameraName, { ...camera, ...asSettings(places), size: draft.size });
    await service.refresh();
    leave(cameraName);
  }

  for (const tool of tools) tool.onclick = () => board.begin(tool.value === board.sketch?.kind ? null : tool.value);
  byId("finish").onclick = () => board.finish();
  byId("editor-save").onclick = () => save().catch((error) => fill(byId("editor-fault"), capital(error.message)));
  byId("place-turn").onclick = () => {
    board.chosen.points.reverse();
    render();
  };
  byId("place-remove").onclick = () => {
    places.splice(places.indexOf(board.chosen), 1);
    board.choose(null);
    tools[0].focus();
  };
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = ({ target: { name, value, type } }) => {
    if (name === "name") board.chosen.name = value;
    else board.chosen.options[name] = value.trim() ? (type === "number" ? Number(value) : value.trim()) : undefined;
    render();
  };
  render();
}

function fillForm({ kind, name, options }) {
  fill(byId("place-title"), capital(KINDS[kind].word));
  byId("place-turn").hidden = kind !== "lines";
  for (const label of form.querySelectorAll("[data-for]")) label.hidden = !label.dataset.for.includes(kind);
  fields.name.value = name;
  for (const option of OPTIONS) fields[option].value = options[option] ?? "";
}

function hint({ sketch, chosen }) {
  const say = (text, keys = "") => [element("span", {}, text), element("span", { className: "quiet for-keyboards" }, keys)];
  const drawingKeys = "Or use the arrow keys and Enter. Esc gives up.";
  if (sketch?.kind === "lines") return say("Drag from one end of the line to the other, or press on each.", drawingKeys);
  if (sketch) return say("Press on each corner in turn, then on the first again.", drawingKeys);
  if (chosen?.kind === "lines") return say("What crosses the way of the arrow counts as forward.", "Tab to an end, and the arrow keys move it.");
  if (chosen) return say("Drag a corner to move it, or the dot on a side to add one.", "On a corner, use the arrow keys, + and Delete.");
  return say("Choose Line or Zone to draw one, or press on one to change it.");
}

addEventListener("beforeunload", (event) => [...drafts.values()].some(isChanged) && event.preventDefault());
