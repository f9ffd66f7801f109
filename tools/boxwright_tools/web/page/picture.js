// A file, with the pixels to show for it.

import * as gateway from "./gateway.js";

const decode = (blob) => createImageBitmap(blob).catch(() => null);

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
