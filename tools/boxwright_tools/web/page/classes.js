// The class chooser, and the text of the `classes` parameter.

import { byId, element, name } from "./dom.js";

const MOST_ROWS = 200;

const search = byId("class-search");
const scores = new Map(); // each chosen label's own threshold, or ""
let labels = [];

export function onChange(callback) {
  search.oninput = (event) => {
    event.stopPropagation(); // it changes no setting
    listRows();
  };
  byId("all-classes").onclick = () => {
    reset();
    callback();
  };
}

export function offer(modelLabels) {
  labels = [...new Set(modelLabels)];
  const kept = new Set(labels);
  for (const label of scores.keys()) if (!kept.has(label)) scores.delete(label);
  search.value = "";
  listRows();
}

export function reset() {
  scores.clear();
  offer(labels);
}

export function parameter() {
  return [...scores].map(([label, score]) => quoted(label) + (score && `=${score}`)).join(",");
}

function quoted(label) {
  return /^$|^[\s\p{Cc}]|[\s\p{Cc}]$|[,="]/u.test(label) ? `"${label.replaceAll('"', '""')}"` : label;
}

function listRows() {
  const wanted = search.value.trim().toLowerCase();
  const matching = labels.filter((label) => label.toLowerCase().includes(wanted));
  matching.sort((first, second) => scores.has(second) - scores.has(first));
  byId("class-list").replaceChildren(...matching.slice(0, MOST_ROWS).map(row));
  const unlisted = matching.length - MOST_ROWS;
  const note = unlisted > 0 ? `Search to reach ${unlisted.toLocaleString("en")} more.` : "";
  byId("classes-unlisted").textContent = matching.length ? note : "No class has that name.";
  summarise();
}

function row(label) {
  const box = element("input", { type: "checkbox", checked: scores.has(label) });
  const score = element("input", { type: "number", min: 0, max: 1, step: 0.01, placeholder: "score" });
  Object.assign(score, { value: scores.get(label) ?? "", hidden: !box.checked, ariaLabel: `Score threshold of ${label}` });
  box.oninput = score.oninput = () => {
    if (box.checked) scores.set(label, score.value);
    else scores.delete(label);
    score.hidden = !box.checked;
    summarise();
  };
  return element("li", {}, element("label", {}, box, name(label)), score);
}

function summarise() {
  const all = labels.length.toLocaleString("en");
  byId("classes-chosen").textContent = labels.length ? (scores.size ? `${scores.size} of ${all}` : `All ${all}`) : "";
}
