// Charts that are drawn as SVG: plots with two axes, and timelines. results/charts.py has their fields.
// A series is one path however many points it has, which keeps large results quick.

const HEIGHT = 290;
const LEFT = 64;
const RIGHT = 12;
const TOP = 8;
const BOTTOM = 40;
const LANE = 22; // the height of a timeline's lane
const LETTER = 6.2; // the usual width of a letter in a label
const REACH = 24; // pixels within which the pointer finds a mark
const MOST_NAMES = 16; // in a legend
const LONGEST_NAME = 20; // letters, at a tick or before a lane

const shortened = (name) => (name.length > LONGEST_NAME ? `${name.slice(0, LONGEST_NAME - 1)}…` : name);
const halves = (pixels) => Math.round(2 * pixels) / 2;

// The horizontal scale. Where its places have names, the ticks show those, as many as there is room for.
function xScale(plot, points, width) {
  const { log, unit, names } = plot.x;
  const places = points.flatMap(([x, , , , end]) => [x, end]);
  const axis = scale(names ? places.concat(1, names.length) : places, log, unit, Math.max(Math.floor(width / 70), 2));
  if (names) {
    const room = LETTER * Math.max(...names.map((name) => shortened(name).length)) + 16;
    const step = Math.ceil(room / ((width - LEFT - RIGHT) / (axis.last - axis.first)));
    const isInside = (place) => LEFT + axis.at(place) * (width - LEFT - RIGHT) + room / 2 <= width + 24;
    axis.ticks = names.map((_, place) => place + 1).filter((place) => (place - 1) % step === 0 && isInside(place));
    axis.label = (place) => shortened(names[place - 1]);
  } else if (plot.series.some((series) => series.shape === "blocks")) axis.ticks = axis.ticks.filter(Number.isInteger);
  return axis;
}

// The vertical scale, with room for the guides. A very wide interval runs off its top.
function yScale(plot, points, xAxis) {
  const { log, unit, from_zero: fromZero } = plot.y;
  const values = points.flatMap(([, y, , interval]) => (interval ? [y, Math.min(interval[1], y * 1.5)] : [y]));
  for (const [, factor, power, ceiling] of plot.guides) {
    if (power) values.push(Math.min(factor * xAxis.first, ceiling ?? Infinity));
    else values.push(unit === "ratio" ? factor : factor * 1.6);
  }
  if (fromZero && !log) values.push(0);
  return scale(values, log, unit);
}

function drawPlot(plot, width) {
  const points = plot.series.flatMap((series) => series.points);
  const xAxis = xScale(plot, points, width);
  const yAxis = yScale(plot, points, xAxis);
  const floor = HEIGHT - BOTTOM;
  const edge = width - RIGHT;
  const x = (value) => halves(LEFT + xAxis.at(value) * (edge - LEFT));
  const y = (value) => halves(Math.min(Math.max(floor - yAxis.at(value) * (floor - TOP), TOP), floor));

  const byName = new Map(plot.series.map((series) => [series.name, series]));
  const toneOf = (series) => series.tone ?? colour([...byName.keys()].indexOf(series.name));
  const picture = svg(
    "svg",
    { width, height: HEIGHT, role: "img", "aria-label": `${plot.y.label} against ${plot.x.label}` },
    xTicks(xAxis, x, floor),
    yAxis.ticks.map((value) => [
      svg("path", { class: "grid", d: `M${LEFT} ${y(value)}H${edge}` }),
      svg("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, yAxis.label(value)),
    ]),
    svg("text", { x: (LEFT + edge) / 2, y: HEIGHT - 6, "text-anchor": "middle" }, plot.x.label),
    svg("text", { transform: `translate(10 ${floor / 2}) rotate(-90)`, "text-anchor": "middle" }, plot.y.label),
    plot.series.map((series) => svg("g", { style: tone(toneOf(series)) }, seriesPaths(series, x, y, points.length))),
    plot.guides.map((guide, place) => guideLine(guide, place, xAxis, yAxis, x, y)),
  );
  const marks = plot.series
    .filter((series) => series.shape !== "level")
    .flatMap((series) =>
      series.points.map(([across, up, link, , end]) => ({
        left: x(across),
        right: x(end ?? across),
        y: y(up),
        link,
        describe: () => [
          series.name,
          end == null && `${plot.x.label}: ${plot.x.names?.[across - 1] ?? format(plot.x.unit, across)}`,
          `${plot.y.label}: ${format(plot.y.unit, up)}`,
        ],
      })),
    );
  followPointer(picture, marks);
  const entries = [...byName]
    .filter(([name]) => name)
    .map(([name, series]) => [name, toneOf(series), series.shape === "dashes" ? "hollow" : null]);
  return html("div", {}, picture, colourKey(entries.slice(0, MOST_NAMES)));
}

function xTicks(axis, x, floor) {
  return axis.ticks.map((value) => [
    svg("path", { class: "grid", d: `M${x(value)} ${TOP}V${floor}` }),
    svg("text", { class: "x", x: x(value), y: floor + 15, "text-anchor": "middle" }, axis.label(value)),
  ]);
}

// `crowd` is the number of points in the whole plot: the more there are, the smaller each is drawn.
function seriesPaths({ points, shape }, x, y, crowd) {
  if (shape === "blocks") {
    const block = ([first, value, , , end]) =>
      `M${x(first)} ${y(0)}V${y(value)}H${Math.max(x(end) - 1, x(first) + 1)}V${y(0)}Z`;
    return [svg("path", { class: "blocks", d: points.map(block).join("") })];
  }
  const places = [...new Set(points.map(([across, up]) => `${x(across)} ${y(up)}`))];
  if (shape === "level") return [svg("path", { class: "line", d: `M${places.join("L")}` })];
  const whiskers = points
    .filter(([, , , interval]) => interval)
    .map(([across, , , [low, high]]) => `M${x(across)} ${y(low)}V${y(high)}`);
  const size = crowd > 3000 ? 2.5 : crowd > 200 ? 4.5 : 7.5;
  const dots = `M${places.join("h0M")}h0`;
  return [
    shape !== "points" && svg("path", { class: shape, d: `M${places.join("L")}` }),
    whiskers.length > 0 && svg("path", { class: "line", d: whiskers.join(""), opacity: 0.6 }),
    svg("path", { class: "points", d: dots, "stroke-width": size, opacity: crowd > 200 ? 0.7 : 1 }),
    shape === "dashes" && svg("path", { class: "holes", d: dots, "stroke-width": size * 0.55 }),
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

const lanesOf = ({ spans }) => [...new Set(spans.map(([lane]) => lane))];
const timelineHeight = (timeline) => TOP + LANE * lanesOf(timeline).length + 20;

function drawTimeline(timeline, width) {
  const { spans } = timeline;
  const lanes = lanesOf(timeline);
  const kinds = [...new Set(spans.map(([, , , kind]) => kind))];
  const left = 12 + LETTER * Math.max(...lanes.map((lane) => shortened(lane).length));
  const axis = scale(spans.flatMap(([, start, end]) => [start, end]), false, "time", Math.max(Math.floor(width / 90), 2));
  const x = (value) => halves(left + axis.at(value) * (width - RIGHT - left));
  const middle = (lane) => TOP + LANE * (lanes.indexOf(lane) + 0.5);
  // The shortest span still gets half a pixel.
  const box = ([lane, start, end]) => `M${x(start)} ${middle(lane) - 8}H${Math.max(x(end), x(start) + 0.5)}v16H${x(start)}Z`;
  const picture = svg(
    "svg",
    { width, height: timelineHeight(timeline), role: "img", "aria-label": "a timeline" },
    xTicks(axis, x, TOP + LANE * lanes.length),
    lanes.map((lane) => svg("text", { x: left - 6, y: middle(lane) + 4, "text-anchor": "end" }, shortened(lane))),
    kinds.map((kind, place) => {
      const boxes = new Set(spans.filter((span) => span[3] === kind).map(box));
      return svg("path", { class: "spans", style: tone(colour(place)), d: [...boxes].join("") });
    }),
  );
  const marks = spans.map(([lane, start, end, kind, label, link]) => ({
    left: x(start),
    right: x(end),
    y: middle(lane),
    link,
    describe: () => [label, `${lane}: ${kind}`, `${timeText(end - start)}, starting at ${timeText(start)}`],
  }));
  followPointer(picture, marks);
  return html("div", {}, picture, colourKey(kinds.map((kind, place) => [kind, colour(place)])));
}

// Describes the mark that is nearest to the pointer, and opens its row on a click.
function followPointer(picture, marks) {
  const tip = document.getElementById("tip");
  const ring = picture.appendChild(svg("circle", { class: "ring", r: 6, visibility: "hidden" }));
  function nearest(event) {
    const box = picture.getBoundingClientRect();
    const [x, y] = [event.clientX - box.left, event.clientY - box.top];
    let best = null;
    let least = REACH ** 2;
    for (const mark of marks) {
      const distance = Math.max(mark.left - x, x - mark.right, 0) ** 2 + (mark.y - y) ** 2;
      if (distance <= least) [best, least] = [mark, distance];
    }
    return best;
  }
  function show(mark, event) {
    tip.hidden = !mark;
    ring.setAttribute("visibility", mark ? "visible" : "hidden");
    picture.style.cursor = mark?.link == null ? "" : "pointer";
    if (!mark) return;
    const lines = mark.describe().filter(Boolean);
    if (mark.link != null) tip.replaceChildren(html("div", { class: "code" }, nameOfRow(mark.link)));
    else tip.replaceChildren();
    tip.append(...lines.map((line) => html("div", {}, line)));
    fill(ring, { cx: (mark.left + mark.right) / 2, cy: mark.y }, []);
    tip.style.left = `${Math.max(Math.min(event.clientX + 14, innerWidth - 460), 0)}px`;
    tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight)}px`;
  }
  picture.addEventListener("pointermove", (event) => show(nearest(event), event));
  picture.addEventListener("pointerleave", () => show(null));
  picture.addEventListener("click", (event) => {
    const link = nearest(event)?.link;
    show(null);
    if (link != null) reveal(link);
  });
}
