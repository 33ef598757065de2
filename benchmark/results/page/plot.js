// Charts with two axes. A series is one path however many points it has, which keeps large results quick.

const HEIGHT = 290,
  LEFT = 64,
  RIGHT = 12,
  TOP = 8,
  BOTTOM = 40;
const REACH = 24; // pixels within which the pointer finds a point
const MOST_NAMES = 16;

function drawPlot(plot, width) {
  const points = plot.series.flatMap((series) => series.points.map((point) => ({ series, point })));
  const isBlock = ({ series }) => series.shape === "blocks";
  const xs = points.flatMap((one) => (isBlock(one) ? [one.point[0], one.point[3]] : [one.point[0]]));
  const ys = points.map(({ point }) => point[1]);
  const levels = plot.guides.filter((guide) => guide[2] === 0).map((guide) => guide[1]);
  const tops = points
    .filter((one) => !isBlock(one))
    .map(({ point }) => Math.min(point[4] ?? 0, point[1] * 1.5) || null);
  const xAxis = scale(xs, plot.x.log, plot.x.unit, Math.max(Math.floor(width / (plot.x.unit === "date" ? 90 : 70)), 2));
  if (points.some(isBlock) || plot.x.names) xAxis.ticks = xAxis.ticks.filter(Number.isInteger);
  const feet = plot.guides.filter((guide) => guide[2]).map((guide) => Math.min(guide[1] * xAxis.first, guide[3] ?? Infinity));
  const yAxis = scale(
    [...ys, ...tops, ...feet, ...levels.map((level) => (plot.y.unit === "ratio" ? level : level * 1.6)), plot.y.log || !plot.y.from_zero ? null : 0],
    plot.y.log,
    plot.y.unit,
  );
  const floor = HEIGHT - BOTTOM,
    edge = width - RIGHT;
  const x = (value) => Math.round(2 * (LEFT + xAxis.at(value) * (edge - LEFT))) / 2;
  const y = (value) => Math.round(2 * Math.min(Math.max(floor - yAxis.at(value) * (floor - TOP), TOP), floor)) / 2;

  const names = [...new Set(plot.series.map((series) => series.name))];
  const toneOf = (series) => series.tone ?? colour(names.indexOf(series.name));
  const ring = svg("circle", { class: "ring", r: 6, visibility: "hidden" });
  const picture = svg(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": `${plot.y.label} against ${plot.x.label}` },
    xAxis.ticks.flatMap((value) => [
      svg("path", { class: "grid", d: `M${x(value)} ${TOP}V${floor}` }),
      svg("text", { x: x(value), y: floor + 15, "text-anchor": "middle" }, xAxis.label(value)),
    ]),
    yAxis.ticks.flatMap((value) => [
      svg("path", { class: "grid", d: `M${LEFT} ${y(value)}H${edge}` }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, yAxis.label(value)),
    ]),
    svg("text", { x: (LEFT + edge) / 2, y: HEIGHT - 6, "text-anchor": "middle" }, plot.x.label),
    svg("text", { transform: `translate(10 ${floor / 2}) rotate(-90)`, "text-anchor": "middle" }, plot.y.label),
    plot.series.map((series) => svg("g", { style: tone(toneOf(series)) }, seriesPaths(series, x, y, points.length))),
    plot.guides.flatMap((guide, place) => guideLine(guide, place, xAxis, yAxis, x, y)),
    ring,
  );
  const spots = points.filter((one) => one.series.shape !== "level").map((one) => ({
    ...one,
    x: x(isBlock(one) ? (one.point[0] + one.point[3]) / 2 : one.point[0]),
    y: y(one.point[1]),
  }));
  followPointer(picture, ring, spots, plot);
  const entries = names
    .filter(Boolean)
    .map((name) => [name, toneOf(plot.series.find((series) => series.name === name))]);
  return html("div", {}, picture, legend(entries.slice(0, MOST_NAMES)));
}

function seriesPaths({ points, shape }, x, y, crowd) {
  if (shape === "blocks") {
    const block = ([first, value, , end]) =>
      `M${x(first)} ${y(0)}V${y(value)}H${Math.max(x(end) - 1, x(first) + 1)}V${y(0)}Z`;
    return [svg("path", { class: "blocks", d: points.map(block).join("") })];
  }
  const places = [...new Set(points.map((point) => `${x(point[0])} ${y(point[1])}`))];
  if (shape === "level") return [svg("path", { class: "line", d: `M${places.join("L")}` })];
  const whiskers = points
    .filter((point) => point.length > 4)
    .map(([at, , , low, high]) => `M${x(at)} ${y(low)}V${y(high)}`);
  const dots = { "stroke-width": crowd > 3000 ? 2.5 : crowd > 200 ? 4.5 : 7, opacity: crowd > 200 ? 0.7 : 1 };
  return [
    shape !== "points" && svg("path", { class: shape, d: `M${places.join("L")}` }),
    whiskers.length > 0 && svg("path", { class: "line", d: whiskers.join(""), opacity: 0.6 }),
    svg("path", { class: "points", d: `M${places.join("h0M")}h0`, ...dots }),
  ];
}

// A level, or a diagonal that ends at its ceiling, as far as it lies within the axes.
function guideLine([label, factor, power, ceiling], place, xAxis, yAxis, x, y) {
  const first = power ? Math.max(xAxis.first, yAxis.first / factor) : xAxis.first;
  const last = power ? Math.min(xAxis.last, Math.min(yAxis.last, ceiling ?? Infinity) / factor) : xAxis.last;
  if (!(first < last)) return [];
  const [[x0, y0], [x1, y1]] = [first, last].map((value) => [x(value), y(factor * value ** power)]);
  const angle = (Math.atan2(y1 - y0, x1 - x0) * 180) / Math.PI;
  const shift = { x: power ? -34 : -4, y: power && place > 1 ? 13 : -5, "text-anchor": "end" };
  return [
    svg("path", { class: "guide", d: `M${x0} ${y0}L${x1} ${y1}` }),
    svg("text", { class: "label", transform: `translate(${x1} ${y1}) rotate(${angle})`, ...shift }, label),
  ];
}

function followPointer(picture, ring, spots, plot) {
  const tip = document.getElementById("tip");
  function nearest(event) {
    const box = picture.getBoundingClientRect();
    let best = null,
      least = REACH ** 2;
    for (const spot of spots) {
      const distance = (spot.x - event.clientX + box.left) ** 2 + (spot.y - event.clientY + box.top) ** 2;
      if (distance <= least) [best, least] = [spot, distance];
    }
    return best;
  }
  function show(spot, event) {
    tip.hidden = !spot;
    ring.setAttribute("visibility", spot ? "visible" : "hidden");
    picture.style.cursor = spot?.point[2] == null ? "" : "pointer";
    if (!spot) return;
    const [x, y, row, , text] = spot.point,
      isBlock = spot.series.shape === "blocks";
    const values = [
      !isBlock && `${plot.x.label}: ${plot.x.names?.[x - 1] ?? format(plot.x.unit, x)}`,
      `${plot.y.label}: ${format(plot.y.unit, y)}`,
    ];
    tip.replaceChildren(
      html("div", { class: "code" }, isBlock ? text : rowName(row)),
      ...[spot.series.name, ...values].filter(Boolean).map((line) => html("div", {}, line)),
    );
    fill(ring, { cx: spot.x, cy: spot.y }, []);
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - 460), 0)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
  }
  picture.addEventListener("pointermove", (event) => show(nearest(event), event));
  picture.addEventListener("pointerleave", () => show(null));
  picture.addEventListener("click", (event) => {
    const row = nearest(event)?.point[2];
    show(null);
    if (row != null) reveal(row);
  });
}
