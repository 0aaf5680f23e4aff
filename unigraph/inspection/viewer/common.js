"use strict";
// What the other scripts share. All text goes into the page as text, never as markup.

const byId = (id) => document.getElementById(id);
const whole = (number) => number.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const tenths = new Intl.NumberFormat("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 }).format;
const microseconds = (time) => `${tenths(time)} µs`;

// A long list cannot be spread into Math.max.
const most = (items, measure, floor = 0) => items.reduce((best, item) => Math.max(best, measure(item)), floor);
const least = (items, measure) => items.reduce((best, item) => Math.min(best, measure(item)), Infinity);

function entryOf(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) entryOf(groups, keyOf(item), () => []).push(item);
  return groups;
}

function htmlElement(tag, parent, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

// Appends a path that wraps at its slashes, or a name that wraps at its separators, and so not inside a word.
function appendWrapping(parent, text) {
  const separator = String(text).includes("/") ? /(?<=\/)/ : /(?<=[<(]|::|[^_]_)/;
  String(text).split(separator).forEach((part, at) => {
    if (at) htmlElement("wbr", parent);
    parent.append(part);
  });
  return parent;
}

function svgElement(tag, attributes, parent, text = "") {
  const element = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}
