"use strict";
// Elements, quantities and colours. Text enters the page only as text nodes.

const DATA = JSON.parse(document.getElementById("data").textContent);
const CONTROL = /[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]/g;
const COLOURS = 8;

// Control characters could hide a part of a label, or of a command that is then pasted into a shell.
function visible(text) {
  return String(text).replace(CONTROL, (control) => "\\u" + control.charCodeAt(0).toString(16).padStart(4, "0"));
}

// Gives an element attributes and children. An attribute whose value is a function is a listener.
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const tone = (name) => (name ? `--tone: var(--${name});` : "");
const colour = (number) => `c${number % COLOURS}`;

const percent = (share) => `${(share * 100).toFixed(2)}%`;
const rounded = (value, digits = 3) => value.toLocaleString("en", { maximumSignificantDigits: digits });

function timeText(us) {
  const units = ["ns", "µs", "ms", "s"];
  let value = us * 1000;
  let place = 0;
  for (; Math.abs(value) >= 999.5 && place < units.length - 1; place++) value /= 1000;
  const size = Math.abs(value);
  if (place === 0) return `${size < 10 ? rounded(value) : value.toFixed(0)} ns`;
  return `${value.toFixed(size >= 99.95 ? 0 : size >= 9.995 ? 1 : 2)} ${units[place]}`;
}

// For ticks, and for the point under the pointer. They follow base/units.py, which writes the cells.
const FORMATS = {
  time: timeText,
  ratio: (ratio) => (ratio >= 0.1 && ratio < 10 ? ratio.toFixed(3) : rounded(ratio)),
  number: (value) => (Number.isInteger(value) ? value.toLocaleString("en") : rounded(value)),
};
const format = (unit, value) => (value == null ? "" : FORMATS[unit](value));

// The legend of a chart. An entry is a name, its tone, and optionally the class of its mark.
function colourKey(entries) {
  return html(
    "div",
    { class: "legend" },
    entries.map(([name, of, mark]) => html("span", { style: tone(of) }, html("i", { class: mark }), name)),
  );
}

function copyButton(text) {
  async function copy(event) {
    event.stopPropagation();
    const button = event.currentTarget;
    let done = true;
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // A page that is served over plain HTTP has no navigator.clipboard.
      const area = document.body.appendChild(html("textarea", { style: "position: fixed; opacity: 0" }));
      area.value = text;
      area.select();
      done = document.execCommand("copy");
      area.remove();
    }
    button.textContent = done ? "copied" : "cannot copy";
    setTimeout(() => (button.textContent = "copy"), 1500);
  }
  return html("button", { class: "copy", title: text, click: copy }, "copy");
}

// Control characters show as escapes, but the lines stay lines.
const visibleLines = (lines) => lines.map(visible).join("\n");

function listing({ lines, comments = [] }) {
  const block = html("pre");
  block.textContent = visibleLines(lines);
  return html(
    "div",
    { class: "listing" },
    comments.map((comment) => html("p", { class: "comment" }, comment)),
    lines.length > 0 && html("div", {}, block, copyButton(block.textContent)),
  );
}

// Attributes that make an element act as a button.
function pressable(action) {
  function keydown(event) {
    if (!["Enter", " "].includes(event.key) || event.target !== event.currentTarget) return;
    event.preventDefault();
    action();
  }
  return { tabindex: 0, click: action, keydown };
}

// Maps values to the range from 0 to 1, with a margin around `values`, and offers round ones for ticks.
function scale(values, log, unit, most = 6) {
  const forth = log ? Math.log10 : (value) => value;
  let low = Infinity,
    high = -Infinity;
  for (const value of values) {
    if (value == null || !Number.isFinite(forth(value))) continue;
    low = Math.min(low, forth(value));
    high = Math.max(high, forth(value));
  }
  if (low > high) low = high = 0;
  const margin = (high - low) * 0.05 || (log ? 0.1 : Math.abs(high) * 0.1 || 1);
  if (log || low !== 0) low -= margin;
  high += margin;
  const [first, last] = log ? [10 ** low, 10 ** high] : [low, high];
  const ticks = log && high - low > 0.9 ? logTicks(first, last, most) : evenTicks(first, last, most);
  return { at: (value) => (forth(value) - low) / (high - low), first, last, ticks, label: tickLabel(unit, ticks) };
}

function logTicks(first, last, most) {
  const powers = [];
  for (let power = Math.floor(Math.log10(first)); power <= Math.min(Math.log10(last), 300); power++) powers.push(power);
  const within = (steps) =>
    powers.flatMap((p) => steps.map((step) => step * 10 ** p)).filter((v) => v >= first && v <= last);
  const ticks =
    [
      [1, 2, 5],
      [1, 3],
    ]
      .map(within)
      .find((values) => values.length <= most) ?? within([1]);
  return ticks.filter((_, place) => place % Math.ceil(ticks.length / most) === 0);
}

function evenTicks(first, last, most) {
  const least = (last - first) / most;
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((size) => size >= least);
  const start = Math.ceil(first / step);
  return Array.from({ length: most + 1 }, (_, place) => (start + place) * step).filter((value) => value <= last);
}

// Returns the function that labels a tick, with as few digits as tell the ticks apart.
function tickLabel(unit, ticks) {
  const compacts = [3, 5, 9].map((digits) => new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: digits }));
  const compact = compacts.find((style) => new Set(ticks.map(style.format)).size === ticks.length) ?? compacts[0];
  if (unit === "time") return (value) => (value ? format(unit, value).replace(/\.0+ |(\.\d*[1-9])0+ /, "$1 ") : "0");
  return (value) => (unit === "ratio" ? `${rounded(value, 4)}×` : compact.format(value));
}
