// What was found, as counts and a list. A row leads to its object in the picture, and an object to its row.

import { byId, counted, element, name, stem } from "./dom.js";
import { answersOf, colourOf } from "./overlay.js";
import * as viewer from "./viewer.js";

const MOST_COUNTS = 12;
const KEEP_MS = 60_000; // time for a download to start

const list = byId("objects");
let objects = [];
let selected = -1;
let pointed = -1; // it is highlighted in place of the selected one, for as long as the mouse is on it

const rowOf = ({ target }) => Number(target.closest("li")?.dataset.index ?? -1);

list.onpointermove = (event) => event.pointerType === "mouse" && point(rowOf(event));
list.onpointerleave = () => point(-1);
list.onclick = (event) => selectAndReveal(rowOf(event) === selected ? -1 : rowOf(event));
list.onkeydown = (event) => {
  const last = objects.length - 1;
  const moves = { ArrowDown: Math.min(selected + 1, last), ArrowUp: Math.max(selected - 1, 0), Home: 0, End: last, Escape: -1 };
  if (!(event.key in moves)) return;
  event.preventDefault();
  selectAndReveal(moves[event.key]);
};
viewer.onPick((object) => select(objects.indexOf(object)));

function point(index) {
  if (index !== pointed) viewer.highlight(objects[index] ?? objects[selected]);
  pointed = index;
}

function select(index) {
  list.children[selected]?.setAttribute("aria-selected", false);
  list.children[index]?.setAttribute("aria-selected", true);
  list.setAttribute("aria-activedescendant", list.children[index]?.id ?? "");
  list.children[index]?.scrollIntoView({ block: "nearest" });
  [selected, pointed] = [index, -1];
  viewer.highlight(objects[index]);
}

function selectAndReveal(index) {
  if (objects[index]) viewer.reveal(objects[index]);
  select(index);
}

export function show(answer) {
  [objects, selected, pointed] = [answer?.detections ?? [], -1, -1];
  const classifying = answer?.task === "classify";
  const found = classifying ? counted(objects.length, "top class", "top classes") : counted(objects.length, "object");
  const title = answer ? (objects.length ? found : "Nothing found") : "Results";
  if (byId("results-title").textContent !== title) byId("results-title").textContent = title;
  byId("capped").hidden = !answer?.capped;
  byId("capped").textContent = answer?.capped ? capNote(answer) : "";
  byId("counts").replaceChildren(...(classifying ? [] : counts()));
  list.replaceChildren(...objects.map(row));
  byId("results-note").textContent = note(answer);
}

function note(answer) {
  if (!answer) return "What the model finds is listed here.";
  if (objects.length) return "";
  const { classes, score_threshold: score } = answer.parameters;
  if (classes) return "Only the classes ticked under Classes are kept. Clear them, or try lower score thresholds.";
  return score > 0 ? "Try a lower score threshold." : "This model finds nothing in this picture.";
}

function capNote({ parameters }) {
  if (objects.length === parameters.max_detections) return "That is the maximum. Raise it or clear it to find more.";
  const remedy = parameters.tile_size ? "Try smaller tiles or a higher score threshold." : "Try tiles or a higher score threshold.";
  return `There may be more: the model reached a limit of its own, or the file has more pages than the first. ${remedy}`;
}

function counts() {
  const groups = new Map();
  for (const object of objects) groups.set(object.label, { object, count: (groups.get(object.label)?.count ?? 0) + 1 });
  const commonest = [...groups.values()].sort((first, second) => second.count - first.count).slice(0, MOST_COUNTS);
  const items = commonest.map(({ object, count }) => item(object, element("span", { className: "figure" }, count)));
  return groups.size > MOST_COUNTS ? [...items, element("li", {}, `${groups.size - MOST_COUNTS} more`)] : items;
}

function row(object, index) {
  const { score } = object;
  const answers = answersOf(object).map((each) => `${each.label} ${each.score.toFixed(2)}`);
  const made = item(
    object,
    answers.length ? name(answers.join(" · "), "quiet") : "",
    element("span", { className: "meter" }),
    element("span", { className: "figure" }, score.toFixed(2)),
  );
  made.style.setProperty("--share", `${100 * score}%`);
  made.dataset.index = index;
  return Object.assign(made, { id: `object-${index}`, role: "option" });
}

function item(object, ...rest) {
  const made = element("li", {}, element("span", { className: "dot" }), name(object.label), ...rest);
  made.style.setProperty("--colour", colourOf(object.class_id));
  return made;
}

// `answer` is null while what is shown does not answer the settings.
export function offerDownloads(answer) {
  byId("save-json").disabled = byId("save-picture").disabled = !answer;
  byId("save-json").onclick = () => save(answer.json, `${stem(answer.source)}.json`);
  byId("save-picture").onclick = async () => save((await viewer.asJpeg()) ?? (await answer.drawnByGateway()), `${stem(answer.source)}-detected.jpg`);
}

function save(blob, download) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_MS);
}
