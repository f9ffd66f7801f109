// What was found, as counts and a list. Pointing at a row, or reaching it with the arrows, picks out its object.

import { byId, counted, element, name, stem } from "./dom.js";
import { colourOf } from "./overlay.js";
import { asJpeg } from "./viewer.js";

const MOST_ROWS = 300;
const MOST_COUNTS = 12;
const KEEP_MS = 60_000; // time for a download to start

const list = byId("objects");
let objects = [];
let selected = -1;

export function onHighlight(callback) {
  const select = (index) => {
    if (index === selected) return;
    list.children[selected]?.setAttribute("aria-selected", false);
    list.children[index]?.setAttribute("aria-selected", true);
    list.setAttribute("aria-activedescendant", list.children[index]?.id ?? "");
    selected = index;
    callback(objects[index]);
  };
  list.onmousemove = ({ target }) => select([...list.children].indexOf(target.closest("li")));
  list.onmouseleave = list.onblur = () => select(-1);
  list.onkeydown = (event) => {
    const last = list.children.length - 1;
    const moves = { ArrowDown: Math.min(selected + 1, last), ArrowUp: Math.max(selected - 1, 0), Home: 0, End: last, Escape: -1 };
    if (!(event.key in moves)) return;
    event.preventDefault();
    select(moves[event.key]);
    list.children[selected]?.scrollIntoView({ block: "nearest" });
  };
}

export function show(answer) {
  [objects, selected] = [answer?.detections ?? [], -1];
  const classifying = answer?.task === "classify";
  const found = classifying ? counted(objects.length, "top class", "top classes") : counted(objects.length, "object");
  const title = answer ? (objects.length ? found : "Nothing found") : "Results";
  if (byId("results-title").textContent !== title) byId("results-title").textContent = title;
  byId("capped").hidden = !answer?.capped;
  byId("capped").textContent = answer?.capped ? capNote(answer) : "";
  byId("counts").replaceChildren(...(classifying ? [] : counts()));
  list.replaceChildren(...objects.slice(0, MOST_ROWS).map(row));
  byId("results-note").textContent = note(answer);
}

function note(answer) {
  if (!answer) return "What the model finds is listed here.";
  if (!objects.length) return "Try a lower score threshold.";
  return objects.length > MOST_ROWS ? `The JSON has ${(objects.length - MOST_ROWS).toLocaleString("en")} more.` : "";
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
  const { second, score } = object;
  const made = item(
    object,
    second ? name(`${second.label} ${second.score.toFixed(2)}`, "quiet") : "",
    element("span", { className: "meter" }),
    element("span", { className: "figure" }, score.toFixed(2)),
  );
  made.style.setProperty("--share", `${100 * score}%`);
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
  byId("save-picture").onclick = async () => save(await asJpeg(), `${stem(answer.source)}-detected.jpg`);
}

function save(blob, download) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_MS);
}
