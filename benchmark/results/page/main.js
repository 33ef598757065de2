// The page: its heading, its charts, the view's own text, and the table.

const DRAW = { bars: drawBars, dots: drawDots, plot: drawPlot };
const MOST_OPTIONS = 1000,
  FEW_OPTIONS = 12,
  FIRST_LINES = 100;

// A plot is drawn for the width that it has, and again when that changes.
function frame(drawing) {
  const element = html("div", { style: "contain: inline-size" });
  let width = null;
  const draw = () => element.replaceChildren(DRAW[drawing.type](drawing, width));
  if (drawing.type !== "plot") draw();
  else {
    element.style.minHeight = `${HEIGHT + 24}px`;
    new ResizeObserver(() => {
      if (!element.clientWidth || element.clientWidth === width) return;
      width = element.clientWidth;
      requestAnimationFrame(draw);
    }).observe(element);
  }
  return element;
}

function chartCard(chart, names = Object.keys(chart.drawings)) {
  const holder = html("div", {}, frame(chart.drawings[names[0]]));
  const kind = chart.wide ? "wide" : chart.drawings[names[0]].type === "plot" ? "plotted" : "";
  let shown = names[0];
  function follow(now) {
    const wanted = now.get(`chart.${chart.title}`);
    const name = names.includes(wanted) ? wanted : names[0];
    if (name !== shown) holder.replaceChildren(frame(chart.drawings[(shown = name)]));
  }
  if (names.length > 1) followers.push(follow);
  const only = names.length === 1 && names[0] ? `${names[0]}. ` : "";
  return html(
    "section",
    { class: `card ${kind}` },
    html("div", { class: "top" }, html("h2", {}, chart.title), names.length > 1 && chooser(chart.title, names)),
    html("p", { class: "note" }, only, chart.note),
    holder,
  );
}

function chooser(title, names) {
  const key = `chart.${title}`;
  const choose = (name, typed) => changeView({ [key]: name }, typed);
  let offered = [];
  const select = html("select", { "aria-label": title, change: () => choose(offered[select.selectedIndex]) });
  function offer(text) {
    const found = names.filter((name) => name.toLowerCase().includes(text.toLowerCase()));
    offered = found.sort((a, b) => (b === text) - (a === text)).slice(0, MOST_OPTIONS);
    select.replaceChildren(...offered.map((name) => html("option", {}, name)));
  }
  function find(event) {
    offer(event.target.value);
    if (offered.length) choose(offered[0], key);
  }
  offer("");
  followers.push((now) => {
    const name = names.includes(now.get(key)) ? now.get(key) : names[0];
    if (!offered.includes(name)) offer(name);
    select.selectedIndex = offered.indexOf(name);
  });
  const search = html("input", { type: "search", placeholder: "find", "aria-label": `Find in ${title}`, input: find });
  return names.length > FEW_OPTIONS ? [search, select] : [select];
}

function chartsOfRow(row) {
  return DATA.charts.flatMap((chart) => {
    const holds = (name) =>
      chart.drawings[name].series.some((series) => series.points.some((point) => point[2] === row));
    const name = chart.in_rows ? Object.keys(chart.drawings).find(holds) : undefined;
    return name === undefined ? [] : [chartCard(chart, [name])];
  });
}

function documentTable({ headings, styles, cells, title, folded }) {
  if (!cells.length) return null;
  const lineOf = (line, tag) =>
    html(
      "tr",
      {},
      line.map((cell, place) =>
        html(tag, { class: tag === "th" && styles[place] !== "number" ? null : styles[place] }, cell),
      ),
    );
  const body = html(
    "tbody",
    {},
    cells.slice(0, FIRST_LINES).map((line) => lineOf(line, "td")),
  );
  function showAll(event) {
    fill(
      body,
      {},
      cells.slice(FIRST_LINES).map((line) => lineOf(line, "td")),
    );
    event.target.remove();
  }
  const more =
    cells.length > FIRST_LINES && html("button", { click: showAll }, `show all ${FORMATS.number(cells.length)}`);
  const table = html(
    "div",
    { class: "scroll" },
    html("table", {}, html("thead", {}, lineOf(headings, "th")), body),
    more,
  );
  return title ? html("details", { open: folded ? null : "" }, html("summary", {}, title), table) : table;
}

function documentPart(part) {
  return typeof part === "string" ? html("p", {}, part) : part.lines ? listing(part.lines) : documentTable(part);
}

function switchTheme() {
  const root = document.documentElement.style;
  const isDark = root.colorScheme ? root.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.colorScheme = isDark ? "light" : "dark";
}

function drawPage() {
  const controls = [
    html("span", { class: "faint" }, DATA.byline),
    DATA.count > 0 && html("button", { click: () => parts.search.focus() }, "search the rows"),
    html("button", { click: switchTheme }, "light / dark"),
  ];
  const figures = DATA.figures.map(([value, label, of]) =>
    html("div", { class: "card", style: tone(of) }, html("b", {}, value), label),
  );
  const text = DATA.parts.length > 0 && html("section", { class: "card" }, DATA.parts.map(documentPart));
  const table = DATA.count > 0 && drawTable();
  fill(document.getElementById("page"), {}, [
    html(
      "header",
      {},
      html("div", { class: "top" }, html("h1", {}, DATA.title), controls),
      DATA.intro.map(documentPart),
    ),
    DATA.notes.map((note) => html("p", { class: "warning" }, note)),
    figures.length > 0 && html("div", { class: "figures" }, figures),
    DATA.charts.length > 0 &&
      html(
        "div",
        { class: "charts" },
        DATA.charts.map((chart) => chartCard(chart)),
      ),
    DATA.partsFirst ? [text, table] : [table, text],
  ]);
}

drawPage();
followView();
document.querySelector('tr.row[aria-expanded="true"]')?.scrollIntoView();
