// The ways that a file arrives: picked, dropped, pasted, or one of the gateway's samples.

import { byId, element, stem } from "./dom.js";
import * as gateway from "./gateway.js";
import * as problem from "./problem.js";

export function onFile(callback) {
  const input = byId("file");
  byId("pick").onclick = byId("empty").onclick = () => input.click();
  input.onchange = () => {
    if (input.files.length) callback(input.files[0]);
    input.value = ""; // so that the same file can be picked again
  };
  document.addEventListener("paste", ({ clipboardData: { files } }) => files.length && callback(files[0]));

  const marked = (dragging) => document.body.classList.toggle("dragging", dragging);
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    marked(true);
  });
  document.addEventListener("dragleave", (event) => event.relatedTarget || marked(false));
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    marked(false);
    const [file] = event.dataTransfer.files;
    if (file) callback(file);
    else problem.show("That is not a file", "Links are never fetched. Save or copy the picture, and bring that.");
  });
}

// The first is opened at once.
export function offerSamples(names, callback) {
  const open = (number) => gateway.sample(number, names[number]).then(callback, problem.showError);
  const button = (name, number) => element("button", { className: "plain", onclick: () => open(number) }, stem(name));
  byId("samples").replaceChildren(...names.map(button));
  if (names.length) open(0);
}
