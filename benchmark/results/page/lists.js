// Charts with one labelled line an item: bars, and dots with intervals.

const percent = (share) => `${(share * 100).toFixed(2)}%`;

function itemLine(item, track) {
  const action = item.row == null ? {} : pressable(() => reveal(item.row));
  const name = html(
    "div",
    { class: "name", title: visible([item.label, item.detail].filter(Boolean).join(", ")) },
    html("span", { class: "code" }, item.label),
    item.detail && html("span", { class: "faint" }, item.detail),
  );
  return html("div", { class: "item", ...action }, name, track, html("div", { class: "number" }, item.text));
}

function drawBars({ items, legend: names, most }) {
  const full = most ?? Math.max(...items.map((item) => item.values.reduce((sum, value) => sum + value, 0)));
  const lines = items.map((item) => {
    const parts = item.values.map((value, place) =>
      html("div", { style: `${tone(item.tone ?? colour(place))} width: ${percent(value / full)}` }),
    );
    return itemLine(item, html("div", { class: most ? "track full" : "track" }, parts));
  });
  return html("div", {}, lines, names.length > 0 && legend(names.map((name, place) => [name, colour(place)])));
}

function drawDots({ items, unit, threshold }) {
  if (!items.length) return html("p", {}, "None.");
  const isRatio = unit === "ratio",
    origin = isRatio ? 1 : 0;
  const band = threshold ? [1 / (1 + threshold), 1 + threshold] : [];
  // One wide interval must not squeeze every dot into a corner, so it runs off the edge.
  const places = [origin, ...band, ...items.map((item) => item.values[0])];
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
      html("div", { class: "track", style: tone(item.tone ?? "c0"), title }, marks, mark("dot", item.values[0])),
    );
  });
  const ticks = html(
    "div",
    { class: "track" },
    axis.ticks.map((value) => mark("tick", value, axis.label(value))),
  );
  return html("div", {}, lines, html("div", { class: "item" }, html("div"), ticks));
}
