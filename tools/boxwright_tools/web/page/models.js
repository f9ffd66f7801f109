// The model chooser.

import { byId, counted, element } from "./dom.js";
import { recall, remember } from "./memory.js";

const FINDERS = { detect: "Boxes", segment: "Masks", pose: "Keypoints", oriented: "Oriented boxes" };
const TASKS = { ...FINDERS, classify: "Classifier", text: "Text reader", embedding: "Embedding" };

const select = byId("model");
let served = [];
let wanted = new URLSearchParams(location.search).get("model") ?? recall("model");

export const chosen = () => served.find((model) => model.name === select.value);

export function onChange(callback) {
  select.onchange = () => {
    wanted = select.value;
    history.replaceState(null, "", `?${new URLSearchParams({ model: wanted })}`);
    describe();
    callback();
  };
}

// Returns whether the chosen model is now another, or was rebuilt.
export function list(models) {
  if (models.length && JSON.stringify(models) === JSON.stringify(served)) return false;
  const before = JSON.stringify(chosen());
  served = models;
  // A classifier draws nothing, so it is a poor first sight.
  const first = served.find(({ name }) => name === wanted) ?? served.find(({ task }) => task in FINDERS);
  select.replaceChildren(...served.map(({ name }) => element("option", { value: name, selected: name === first?.name }, name)));
  select.disabled = !served.length;
  if (served.length) wanted = select.value;
  else select.append(element("option", {}, "No models"));
  describe();
  return JSON.stringify(chosen()) !== before;
}

export function showUnknown() {
  if (!served.length) select.replaceChildren(element("option", {}, "Not connected"));
}

function describe() {
  const model = chosen();
  if (model) remember("model", model.name);
  const facts = model && [
    TASKS[model.task],
    model.prompting ? "any words" : counted(model.labels.length, "class", "classes"),
    model.second_labels.length && `then ${counted(model.second_labels.length, "class", "classes")}`,
    model.input_size && `${model.input_size[1]} × ${model.input_size[0]}`,
  ];
  byId("model-facts").textContent = facts?.filter(Boolean).join(" · ") ?? "";
}
