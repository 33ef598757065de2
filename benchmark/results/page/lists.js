// Charts that are laid out as HTML: bars, a breakdown, and dots with intervals. results/charts.py has their fields.

// One labelled line of a chart. A click on it opens its row.
function itemLine(item, track) {
  const name = html(
    "div",
    { class: "name", title: visible([item.label, item.detail].filter(Boolean).join(", ")) },
    html("span", { class: "code" }, item.label),
    item.detail && html("span", { class: "faint" }, item.detail),
  );
  const attributes = { class: "item", "data-link": item.link, ...pressable(() => reveal(item.link)) };
  return html("div", attributes, name, track, html("div", { class: "number" }, item.text));
}

const sumOf = (segments) => segments.reduce((sum, [, value]) => sum + value, 0);

function segmentOf([name, value, text], place, full, attributes = {}) {
  const style = `${tone(colour(place))} width: ${percent(value / full)}`;
  return value > 0 && html("div", { class: "segment", style, title: visible(`${name}: ${text}`), ...attributes });
}

function drawBars({ items, full }) {
  const longest = full ?? Math.max(...items.map((item) => sumOf(item.segments)));
  const lines = items.map((item) => {
    const segments = item.segments.map((segment, place) => segmentOf(segment, place, longest));
    return itemLine(item, html("div", { class: full ? "track full" : "track" }, segments));
  });
  const used = items[0].segments
    .map(([name], place) => [name, colour(place)])
    .filter((_, place) => items.some((item) => item.segments[place][1] > 0));
  return html("div", {}, lines, items[0].segments.length > 1 && colourKey(used));
}

function drawBreakdown({ segments }) {
  const whole = sumOf(segments);
  const parts = segments.map((segment, place) => {
    const link = segment[3];
    return segmentOf(segment, place, whole, link == null ? {} : { "data-link": link, ...pressable(() => reveal(link)) });
  });
  const entries = segments.map(([name, , text], place) => [`${name}: ${text}`, colour(place)]);
  return html("div", {}, html("div", { class: "track breakdown" }, parts), colourKey(entries));
}

function drawDots({ items, unit, threshold }) {
  const isRatio = unit === "ratio";
  const origin = isRatio ? 1 : 0;
  const band = threshold ? [1 / (1 + threshold), 1 + threshold] : [];
  // One wide interval must not squeeze every dot into a corner, so it runs off the edge.
  const places = [origin, ...band, ...items.map((item) => item.value)];
  const reach = (Math.max(...places) - Math.min(...places)) / 2;
  const limits = isRatio
    ? [Math.min(...places) / 1.5, Math.max(...places) * 1.5]
    : [Math.min(...places) - reach, Math.max(...places) + reach];
  const ends = items.flatMap((item) => item.interval ?? []).map((end) => Math.min(Math.max(end, limits[0]), limits[1]));
  const axis = scale([...places, ...ends], isRatio, unit, 7);
  const at = (value) => Math.min(Math.max(axis.at(value) || 0, 0), 1);
  const stretch = (name, [low, high]) =>
    html("div", { class: name, style: `left: ${percent(at(low))}; width: ${percent(at(high) - at(low))}` });
  const cutEnds = ([low, high]) => `${axis.at(low) >= 0 ? "" : "cut-low"} ${axis.at(high) <= 1 ? "" : "cut-high"}`;
  const mark = (name, value, text) => html("div", { class: name, style: `left: ${percent(at(value))}` }, text);
  const lines = items.map((item) => {
    const title = item.interval?.map((end) => format(unit, end)).join(" to ");
    const marks = [
      threshold ? stretch("band", band) : null,
      mark("origin", origin),
      item.interval && stretch(`whisker ${cutEnds(item.interval)}`, item.interval),
    ];
    return itemLine(
      item,
      html("div", { class: "track", style: tone(item.tone), title }, marks, mark("dot", item.value)),
    );
  });
  const ticks = html(
    "div",
    { class: "track" },
    axis.ticks.map((value) => mark("tick", value, axis.label(value))),
  );
  return html("div", {}, lines, html("div", { class: "item" }, html("div"), ticks));
}
