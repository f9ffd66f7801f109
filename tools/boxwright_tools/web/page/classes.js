// The class chooser, and the text of the `classes` parameter.

import { byId, element, name } from "./dom.js";
import { recall, remember } from "./memory.js";

const MOST_ROWS = 200;

const search = byId("class-search");
const list = byId("class-list");
// Each chosen label's own threshold, or "". Those that this model lacks are kept for the next.
const scores = new Map(recall("classes"));
let labels = [];

const chosen = () => labels.filter((label) => scores.has(label));

// The whole list is one stop of the Tab key, and the arrows move within it.
list.addEventListener("focusin", ({ target }) => makeTabStop(target.closest("li")));
list.onkeydown = (event) => {
  const row = event.target.closest("li");
  const moves = { ArrowDown: row.nextSibling, ArrowUp: row.previousSibling, Home: list.firstChild, End: list.lastChild };
  if (event.target.type !== "checkbox" || !(event.key in moves)) return;
  event.preventDefault();
  moves[event.key]?.querySelector("input").focus();
};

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
  search.value = "";
  listRows();
}

export function reset() {
  scores.clear();
  offer(labels);
}

export function parameter() {
  return chosen().map((label) => quoted(label) + (scores.get(label) && `=${scores.get(label)}`)).join(",");
}

function quoted(label) {
  return /^$|^[\s\p{Cc}]|[\s\p{Cc}]$|[,="]/u.test(label) ? `"${label.replaceAll('"', '""')}"` : label;
}

function listRows() {
  const wanted = search.value.trim().toLowerCase();
  const matching = labels.filter((label) => label.toLowerCase().includes(wanted));
  matching.sort((first, second) => scores.has(second) - scores.has(first));
  list.replaceChildren(...matching.slice(0, MOST_ROWS).map(row));
  makeTabStop(list.firstChild);
  const unlisted = matching.length - MOST_ROWS;
  const note = unlisted > 0 ? `Search to reach ${unlisted.toLocaleString("en")} more.` : "";
  byId("classes-unlisted").textContent = matching.length ? note : "No class has that name.";
  summarise();
}

function makeTabStop(row) {
  for (const input of list.querySelectorAll("input")) input.tabIndex = row.contains(input) ? 0 : -1;
}

function row(label) {
  const box = element("input", { type: "checkbox", checked: scores.has(label) });
  const score = element("input", { type: "number", min: 0, max: 1, step: "any", placeholder: "score" });
  Object.assign(score, { value: scores.get(label) ?? "", hidden: !box.checked, disabled: !box.checked, ariaLabel: `Score threshold of ${label}` });
  box.oninput = score.oninput = () => {
    if (box.checked) scores.set(label, score.value);
    else scores.delete(label);
    score.hidden = score.disabled = !box.checked;
    summarise();
  };
  return element("li", {}, element("label", {}, box, name(label)), score);
}

function summarise() {
  const [count, all] = [chosen().length, labels.length.toLocaleString("en")];
  byId("classes-chosen").textContent = labels.length ? (count ? `${count} of ${all}` : `All ${all}`) : "";
  remember("classes", [...scores]);
}
