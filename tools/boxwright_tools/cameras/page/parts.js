// Pieces that several screens are made of.

import { element } from "../page/dom.js";

export function svg(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

export const icon = (id) => svg("svg", { class: "icon", "aria-hidden": true }, svg("use", { href: `icons.svg#${id}` }));

export function link(screen, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  return given.size ? `#${screen}?${given}` : `#${screen}`;
}

// Leaves alone what has not changed, so that it keeps its focus and selection, and is not read aloud again.
export function fill(parent, ...children) {
  const wanted = element("div", {}, ...children).childNodes;
  const present = parent.childNodes;
  const same = wanted.length === present.length && [...wanted].every((node, at) => node.isEqualNode(present[at]));
  if (!same) parent.replaceChildren(...wanted);
}

// Says why there is nothing to show, or with no title, hides.
export function explain(parent, symbol, title, text, ...actions) {
  parent.hidden = !title;
  if (title) fill(parent, icon(symbol), element("strong", {}, title), element("p", {}, text ?? ""), ...actions);
}

// Gives a function that makes the children of `parent` match a list. Those that stay are not made again.
export function keyedList(parent, keyOf, make) {
  let nodes = new Map();
  parent.replaceChildren();
  return (items) => {
    const earlier = nodes;
    nodes = new Map(items.map((item) => [keyOf(item), earlier.get(keyOf(item)) ?? make(item)]));
    for (const [key, node] of earlier) if (!nodes.has(key)) node.remove();
    let next = parent.firstChild;
    for (const node of nodes.values()) {
      if (node === next) next = next.nextSibling;
      else parent.insertBefore(node, next);
    }
    return [...nodes.values()];
  };
}

// `chosen` is offered even if it is gone, as a removed camera is.
export function offer(select, values, chosen, anyText) {
  const options = [...new Set([...values, chosen])].filter(Boolean).map((value) => new Option(value, value));
  fill(select, ...(anyText ? [new Option(anyText, "")] : []), ...options);
  select.value = chosen || (select.options[0]?.value ?? "");
}

export function paint(canvas, bitmap) {
  Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
  canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
}

export function openDialog(dialog) {
  for (const button of dialog.querySelectorAll(".close")) button.onclick = () => dialog.close();
  dialog.showModal();
}
