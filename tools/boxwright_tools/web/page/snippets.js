// The page's request as curl and as Python. File names and labels are quoted for each.

import { byId } from "./dom.js";
import { detectUrl, hasKey } from "./gateway.js";

const COPIED_MS = 1500;

const [snippet, copyLabel] = [byId("snippet"), byId("copy").lastChild];
let request;

const forShell = (word) => (/^[\w@=./:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
// In -F, curl gives meanings to commas, semicolons, quotes and spaces at the ends.
const forForm = (file) => (/[,;"]|^\s|\s$/.test(file) ? `"${file.replace(/["\\]/g, "\\$&")}"` : file);
const forPython = JSON.stringify;

function curl({ model, file, parameters }) {
  const key = hasKey() ? ' -H "Authorization: Bearer $BOXWRIGHT_API_KEY"' : "";
  return `curl -F ${forShell(`image=@${forForm(file)}`)}${key} \\\n  ${forShell(detectUrl(model, parameters))}`;
}

function python({ model, file, parameters }) {
  const pairs = Object.entries(parameters).map((pair) => pair.map((part) => forPython(part)).join(": "));
  return [
    ...(hasKey() ? ["import os"] : []),
    "import requests",
    "",
    `with open(${forPython(file)}, "rb") as image:`,
    "    response = requests.post(",
    `        ${forPython(detectUrl(model, {}))},`,
    `        params={${pairs.join(", ")}},`,
    ...(hasKey() ? ['        headers={"Authorization": "Bearer " + os.environ["BOXWRIGHT_API_KEY"]},'] : []),
    '        files={"image": (image.name, image)},',
    "    )",
    "print(response.json())",
  ].join("\n");
}

export function show(model, file, parameters) {
  request = { model, file, parameters };
  write();
}

function write() {
  if (request) snippet.textContent = { curl, python }[byId("language").querySelector(":checked").value](request);
}

byId("language").onchange = write;
byId("copy").onclick = async () => {
  try {
    await navigator.clipboard.writeText(snippet.textContent);
    copyLabel.textContent = "Copied";
  } catch {
    // Over plain HTTP to another machine, a page has no clipboard.
    getSelection().selectAllChildren(snippet);
    copyLabel.textContent = "Selected";
  }
  setTimeout(() => (copyLabel.textContent = "Copy"), COPIED_MS);
};
