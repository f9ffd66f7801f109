// A COCO run-length mask as a path in the picture's pixels. `boxwright_client/rle.py` describes the code.

function runLengths(counts) {
  const runs = [];
  for (let at = 0; at < counts.length; ) {
    let [value, weight, digit] = [0, 1, 0];
    do {
      digit = counts.charCodeAt(at++) - 48;
      value += (digit & 0x1f) * weight;
      weight *= 32;
    } while (digit & 0x20);
    if (digit & 0x10) value -= weight;
    runs.push(value + (runs.length > 2 ? runs.at(-2) : 0));
  }
  return runs;
}

export function maskPath({ size: [height], counts }) {
  const path = new Path2D();
  let position = 0;
  for (const [index, length] of runLengths(counts).entries()) {
    const end = position + length;
    // Odd runs are the object. One may go on down the next columns.
    while (index % 2 && position < end) {
      const top = position % height;
      const rows = Math.min(height - top, end - position);
      path.rect((position - top) / height, top, 1, rows);
      position += rows;
    }
    position = end;
  }
  return path;
}
