// Saving the answer, and the picture with the answer drawn on it.

import { byId, element, stem } from "./dom.js";
import { asJpeg } from "./viewer.js";

const KEEP_MS = 60_000;

// Null while what is shown does not answer the settings.
export function offer(answer) {
  byId("save-json").disabled = byId("save-picture").disabled = !answer;
  byId("save-json").onclick = () => save(answer.json, `${stem(answer.source)}.json`);
  byId("save-picture").onclick = async () => save(await asJpeg(), `${stem(answer.source)}-detected.jpg`);
}

function save(blob, download) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_MS);
}
