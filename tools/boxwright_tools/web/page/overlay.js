// Draws an answer over its picture, in the hues that `boxwright detect` uses.

const SEEN = 0.5; // the confidence from which a keypoint is drawn
const COCO_POINTS = 17;
const TOP_CLASSES = 5;
const LONGEST_LABEL = 40;
const CAPTION_HEIGHT = 19;
const FADED = 0.3;
// In a crowd, the captions of small objects would hide their neighbours. Zooming in brings them back.
const CROWD = 30;
const SMALL = 40;
const TINY = 24; // a thick line would hide so small an object

const paths = new WeakMap();

const hueOf = (classId) => ((0.08 + classId * 0.618034) % 1) * 360;
// Blues are the only hues too dark for black text.
const inkOn = (classId) => (Math.abs(hueOf(classId) - 245) < 18 ? "#fff" : "#111");

export const colourOf = (classId) => `hsl(${hueOf(classId)} 100% 67.5%)`;

const longerSide = ({ box: [left, top, right, bottom] }) => Math.max(right - left, bottom - top);

// `pen` draws in pixels of the screen, of which the picture's pixels are `scale` wide. Only `bounds` are in view.
export function drawAnswer(pen, answer, { scale, bounds, skeleton, captions, highlighted }) {
  Object.assign(pen, { font: "600 12px Inter, system-ui, sans-serif", textBaseline: "middle" });
  pen.lineJoin = pen.lineCap = "round";
  if (answer.task === "classify") {
    const top = captions ? answer.detections.slice(0, TOP_CLASSES) : [];
    return top.forEach((row, at) => drawCaption(pen, row, [bounds[0] + 8, bounds[1] + 8 + at * (CAPTION_HEIGHT + 3)], bounds, []));
  }
  const objects = answer.detections.filter(({ box }) => [0, 1].every((axis) => box[axis] * scale <= bounds[axis + 2] && box[axis + 2] * scale >= bounds[axis]));
  for (const object of objects.toReversed()) {
    pen.globalAlpha = highlighted && object !== highlighted ? FADED : 1;
    pen.fillStyle = pen.strokeStyle = colourOf(object.class_id);
    pen.lineWidth = object === highlighted ? 3 : longerSide(object) * scale < TINY ? 1 : 2;
    if (object.mask) drawMask(pen, object.mask, scale);
    drawOutline(pen, corners(object, scale));
    if (object.keypoints) drawKeypoints(pen, object.keypoints, scale, skeleton);
  }
  pen.globalAlpha = 1;
  const taken = [];
  const captioned = objects.length > CROWD ? objects.filter((object) => longerSide(object) * scale > SMALL) : objects;
  for (const object of highlighted ? objects.filter((each) => each === highlighted) : captions ? captioned : []) {
    const [x, y] = corners(object, scale).reduce((best, corner) => (corner[1] < best[1] ? corner : best));
    drawCaption(pen, object, [x - 1, y - CAPTION_HEIGHT], bounds, taken);
  }
}

// The smallest object at a point of the picture or, if there is none, within `reach` of it.
export function objectAt(answer, [x, y], reach) {
  const outline = (object) => object.oriented_box ?? uprightBox(object.box);
  const holds = (margin) => (object) => {
    const [centreX, centreY, width, height, angle] = outline(object);
    const [dx, dy, cos, sin] = [x - centreX, y - centreY, Math.cos(angle), Math.sin(angle)];
    return Math.abs(dx * cos + dy * sin) <= width / 2 + margin && Math.abs(dy * cos - dx * sin) <= height / 2 + margin;
  };
  const area = (object) => outline(object)[2] * outline(object)[3];
  const near = answer.task === "classify" ? [] : answer.detections.filter(holds(reach));
  near.sort((first, second) => area(first) - area(second));
  return near.find(holds(0)) ?? near[0];
}

const uprightBox = ([left, top, right, bottom]) => [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top, 0];

function corners({ box, oriented_box: oriented }, scale) {
  const [x, y, width, height, angle] = oriented ?? uprightBox(box);
  const [cos, sin] = [Math.cos(angle), Math.sin(angle)];
  return [[-1, -1], [1, -1], [1, 1], [-1, 1]].map(([along, across]) => {
    const [dx, dy] = [(along * width) / 2, (across * height) / 2];
    return [(x + dx * cos - dy * sin) * scale, (y + dx * sin + dy * cos) * scale];
  });
}

function drawOutline(pen, points) {
  pen.beginPath();
  for (const point of points) pen.lineTo(...point);
  pen.closePath();
  pen.stroke();
}

function drawMask(pen, mask, scale) {
  if (!paths.has(mask)) paths.set(mask, maskPath(mask));
  pen.save();
  pen.scale(scale, scale);
  pen.globalAlpha *= 0.5;
  pen.fill(paths.get(mask));
  pen.restore();
}

function drawKeypoints(pen, keypoints, scale, skeleton) {
  const points = keypoints.map(([x, y, confidence]) => confidence >= SEEN && [x * scale, y * scale]);
  const [limbs, joints] = [new Path2D(), new Path2D()];
  for (const [from, to] of points.length === COCO_POINTS ? skeleton : []) {
    if (!points[from] || !points[to]) continue;
    limbs.moveTo(...points[from]);
    limbs.lineTo(...points[to]);
  }
  for (const [x, y] of points.filter(Boolean)) joints.roundRect(x - 2, y - 2, 4, 4, 2);
  // A dark edge sets them apart from whatever lies behind.
  pen.save();
  for (const [strokeStyle, lineWidth] of [["#0009", 4.5], [pen.strokeStyle, 2.5]]) {
    Object.assign(pen, { strokeStyle, lineWidth }).stroke(limbs);
  }
  Object.assign(pen, { strokeStyle: "#0009", lineWidth: 2, fillStyle: "#fff" }).stroke(joints);
  pen.fill(joints);
  pen.restore();
}

// What a chain's stages say of an object: each text or label, with its score.
export function answersOf(object) {
  const answers = Object.values(object).flatMap((value) => (value?.score || value?.[0]?.score ? value : []));
  return answers.map(({ text, label, score }) => ({ label: text ?? label, score })).filter(({ label }) => label);
}

function captionPart({ label, score }) {
  const characters = [...label];
  const short = characters.length > LONGEST_LABEL ? `${characters.slice(0, LONGEST_LABEL).join("")}…` : label;
  return `\u2068${short}\u2069 ${score.toFixed(2)}`; // isolated, in case it runs from right to left
}

// It moves to stay in view, and is left out where it would cover a better object's.
function drawCaption(pen, object, [wantedX, wantedY], [left, top, right, bottom], taken) {
  const text = [object, ...answersOf(object)].map(captionPart).join(" · ");
  const width = pen.measureText(text).width + 10;
  const x = Math.max(left, Math.min(wantedX, right - width));
  const y = Math.max(top, Math.min(wantedY, bottom - CAPTION_HEIGHT));
  if (taken.some((other) => x < other.x + other.width && other.x < x + width && Math.abs(y - other.y) < CAPTION_HEIGHT)) return;
  taken.push({ x, y, width });
  pen.fillStyle = colourOf(object.class_id);
  pen.beginPath();
  pen.roundRect(x, y, width, CAPTION_HEIGHT, 3);
  pen.fill();
  pen.fillStyle = inkOn(object.class_id);
  pen.fillText(text, x + 5, y + CAPTION_HEIGHT / 2 + 0.5);
}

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

function maskPath({ size: [height], counts }) {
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
