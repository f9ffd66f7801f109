// Elements are made only here, and strings only ever become text.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A label or a file's name, which may be long or run from right to left.
export const name = (text, className = "") => element("bdi", { className: `name ${className}`, title: text }, text);

export const stem = (file) => file.replace(/\.[^.]*$/, "");

export function counted(count, one, many = `${one}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? one : many}`;
}
