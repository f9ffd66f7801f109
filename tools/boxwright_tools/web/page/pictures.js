// How a picture arrives (picked, dropped, pasted or a sample), and how it is decoded for showing.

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

// Gives a function that opens the first, if there is one.
export function offerSamples(names, callback) {
  const open = (number) => gateway.sample(number, names[number]).then(callback, problem.showError);
  const button = (name, number) => element("button", { className: "plain", onclick: () => open(number) }, stem(name));
  byId("samples").replaceChildren(...names.map(button));
  return () => names.length && open(0);
}

export const isVideo = ({ type, name }) => type.startsWith("video/") || /\.(mp4|m4v|mov|mkv|webm|avi|wmv|mpe?g|m?ts|3gp|flv)$/i.test(name);

const decode = (blob) => createImageBitmap(blob).catch(() => null);

// The file, with the pixels to show for it.
export async function load(given) {
  // A copy, since the file on disk may change or go between requests.
  const bytes = await given.arrayBuffer();
  const file = new File([bytes], given.name);
  const [first, second] = new Uint8Array(bytes);
  return { file, bitmap: await decode(file), isJpeg: first === 0xff && second === 0xd8, checked: false };
}

export const fits = ({ bitmap }, { width, height }) => bitmap?.width === width && bitmap?.height === height;

// Browsers turn a JPEG upright as the server does. With other formats they may differ over orientation and
// transparency, and most cannot read HEIC or TIFF, so the gateway's pixels take the place of theirs.
// Returns whether the picture must be shown again.
export async function matchServer(picture, answer, model, signal) {
  if (picture.checked || (picture.isJpeg && fits(picture, answer))) return !fits(picture, answer);
  // 400 means that the gateway cannot decode what the server could.
  const theirs = await gateway.rendition(model, picture.file, signal).then(decode, (error) => {
    if (error.status !== 400) throw error;
  });
  picture.bitmap = theirs ?? (fits(picture, answer) ? picture.bitmap : null);
  picture.checked = true;
  return true;
}
