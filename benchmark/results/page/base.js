"use strict";
// Elements, quantities and colours. Text enters the page only as text nodes.

const DATA = JSON.parse(document.getElementById("data").textContent);
const CONTROL = /[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]/g;
const COLOURS = 8;

// Control characters could hide a part of a label, or of a command that is then pasted into a shell.
function visible(text) {
  return String(text).replace(CONTROL, (found) => "\\u" + found.charCodeAt(0).toString(16).padStart(4, "0"));
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat()) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const tone = (name) => (name ? `--tone: var(--${name});` : "");
const colour = (number) => `c${number % COLOURS}`;

function scaled(value, units) {
  let place = 0;
  for (; Math.abs(value) >= 999.5 && place < units.length - 1; place++) value /= 1000;
  const size = Math.abs(value);
  return `${value.toFixed(size >= 99.95 || place === 0 ? 0 : size >= 9.995 ? 1 : 2)} ${units[place]}`;
}

const FORMATS = {
  time: (us) => scaled(us * 1000, ["ns", "µs", "ms", "s"]),
  bytes: (count) => scaled(count, ["B", "kB", "MB", "GB", "TB"]),
  share: (share) => `${(share * 100).toFixed(Math.abs(share) < 0.1 ? 1 : 0)}%`,
  ratio: (ratio) => (ratio >= 0.1 && ratio < 10 ? ratio.toFixed(3) : String(+ratio.toPrecision(3))),
  number: (value) => (Number.isInteger(value) ? value.toLocaleString("en") : String(+value.toPrecision(4))),
  date: (value) =>
    (typeof value === "string" ? value : new Date(value * 1000).toISOString()).slice(0, 19).replace("T", " "),
};
const format = (unit, value) => (value == null ? "" : unit in FORMATS ? FORMATS[unit](value) : String(value));

const valueOf = (column, row) => column.values[column.varies ? row : 0];
const named = (name) => DATA.columns.find((column) => column.name === name);

function legend(entries) {
  return html(
    "div",
    { class: "legend" },
    entries.map(([name, of]) => html("span", { style: tone(of) }, html("i"), name)),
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

function listing(lines) {
  const block = html("pre");
  block.textContent = lines.map(visible).join("\n");
  return html("div", { class: "listing" }, block, copyButton(block.textContent));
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
  const margin = (high - low) * 0.05 || (log ? 0.1 : unit === "date" ? 60 : Math.abs(high) * 0.1 || 1);
  if (log || low !== 0) low -= margin;
  high += margin;
  const [first, last] = log ? [10 ** low, 10 ** high] : [low, high];
  const ticks = log && high - low > 0.9 ? logTicks(first, last, most) : evenTicks(first, last, most, unit);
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
      .find((found) => found.length <= most) ?? within([1]);
  return ticks.filter((_, place) => place % Math.ceil(ticks.length / most) === 0);
}

function evenTicks(first, last, most, unit) {
  const least = (last - first) / most,
    power = 10 ** Math.floor(Math.log10(least));
  const steps =
    unit === "date"
      ? [1, 5, 15, 30, 60, 120, 300, 900, 1800, 3600, 10800, 21600, 43200, 86400]
      : [1, 2, 5, 10].map((step) => step * power);
  const step = steps.find((one) => one >= least) ?? Math.ceil(least / 86400) * 86400;
  const start = Math.ceil(first / step);
  return Array.from({ length: most + 1 }, (_, place) => (start + place) * step).filter((value) => value <= last);
}

function tickLabel(unit, ticks) {
  const compacts = [3, 5, 9].map((digits) => new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: digits }));
  const compact = compacts.find((one) => new Set(ticks.map(one.format)).size === ticks.length) ?? compacts[0];
  if (unit === "date") {
    const inDays = ticks.every((value) => value % 86400 === 0);
    const [start, end] = inDays ? [0, 10] : ticks.every((value) => value % 60 === 0) ? [5, 16] : [11, 19];
    return (value) => format(unit, value).slice(start, end);
  }
  if (unit === "time") return (value) => (value ? format(unit, value).replace(/\.0+ |(\.\d*[1-9])0+ /, "$1 ") : "0");
  return (value) => (unit === "ratio" ? `${+value.toPrecision(4)}×` : compact.format(value));
}
