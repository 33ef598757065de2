// The page: the document's parts in their order, below its title and its notices.

const DRAW = { bars: drawBars, breakdown: drawBreakdown, dots: drawDots, plot: drawPlot, timeline: drawTimeline };
const HEIGHT_OF = { plot: () => HEIGHT, timeline: timelineHeight }; // of those that are drawn for a width
const MOST_OPTIONS = 1000; // in a chart's menu
const FEW_OPTIONS = 12; // which need no search
const THEME_KEY = "opperf.theme";
const CHARTS = DATA.parts.filter((part) => part.type === "chart");

// Holds a drawing. One that depends on its width is drawn once that is known, and again when it changes.
function frame(drawing) {
  const element = html("div", { style: "contain: inline-size" });
  let width = null;
  const draw = () => element.replaceChildren(DRAW[drawing.type](drawing, width));
  if (!(drawing.type in HEIGHT_OF)) draw();
  else {
    element.style.minHeight = `${HEIGHT_OF[drawing.type](drawing) + 24}px`;
    new ResizeObserver(() => {
      if (!element.clientWidth || element.clientWidth === width) return;
      width = element.clientWidth;
      requestAnimationFrame(draw);
    }).observe(element);
  }
  return element;
}

function chartCard(chart, drawings = new Map(chart.drawings)) {
  const names = [...drawings.keys()];
  const key = `chart${CHARTS.indexOf(chart) + 1}`;
  const holder = html("div", {}, frame(drawings.get(names[0])));
  const kind = chart.wide ? "wide" : drawings.get(names[0]).type === "plot" ? "plotted" : "";
  let shown = names[0];
  function follow(now) {
    const name = drawings.has(now.get(key)) ? now.get(key) : names[0];
    if (name !== shown) holder.replaceChildren(frame(drawings.get((shown = name))));
  }
  if (names.length > 1) followers.push(follow);
  const only = names.length === 1 && names[0] ? `${names[0]}. ` : "";
  return html(
    "section",
    { class: `card ${kind}` },
    html("div", { class: "top" }, html("h2", {}, chart.title), names.length > 1 && chooser(chart.title, key, names)),
    html("p", { class: "note" }, only, chart.note),
    holder,
  );
}

// A menu of the names of a chart's drawings, with a search if they are many.
function chooser(title, key, names) {
  const choose = (name, typed) => changeView({ [key]: name }, typed);
  let offered = [];
  const select = html("select", { "aria-label": title, change: () => choose(offered[select.selectedIndex]) });
  function offer(text) {
    const matches = names.filter((name) => name.toLowerCase().includes(text.toLowerCase()));
    offered = matches.sort((a, b) => (b === text) - (a === text)).slice(0, MOST_OPTIONS);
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

// The plots that an opened row shows: of each such chart, the one that has a point of that row.
function chartsOfRow(link) {
  const holdsRow = ([, plot]) => plot.series.some((series) => series.points.some((point) => point[2] === link));
  return CHARTS.filter((chart) => chart.inRows).flatMap((chart) => {
    const named = chart.drawings.find(holdsRow);
    return named ? [chartCard(chart, new Map([named]))] : [];
  });
}

// The browser keeps the choice, where it allows that.
function rememberedTheme(chosen) {
  try {
    if (chosen) localStorage.setItem(THEME_KEY, chosen);
    return localStorage.getItem(THEME_KEY) ?? "";
  } catch {
    return chosen ?? "";
  }
}

function switchTheme() {
  const root = document.documentElement.style;
  const isDark = root.colorScheme ? root.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.colorScheme = rememberedTheme(isDark ? "light" : "dark");
}

function figureCard([value, label, of]) {
  return html("div", { class: "card", style: tone(of) }, html("b", {}, value), label);
}

// The first paragraphs go into the header. After those, neighbouring charts share a line, and a table starts a card
// that also takes the text after it.
function drawPage() {
  const page = document.getElementById("page");
  const size = (table) => (table.sections.every(({ folded }) => folded) ? 0 : table.count);
  const largest = DATA.parts.filter((part) => part.type === "table").toSorted((a, b) => size(b) - size(a))[0];
  const controls = [
    html("span", { class: "faint" }, DATA.byline),
    largest && html("button", { click: () => tables.find(({ prefix }) => !prefix).focusSearch() }, "search the rows"),
    html("button", { click: switchTheme }, "light / dark"),
  ];
  let holder = html("header", {}, html("div", { class: "top" }, html("h1", {}, DATA.title), controls));
  const start = (tag, kind) => (holder = page.appendChild(html(tag, { class: kind })));
  page.append(holder, ...DATA.notices.map((notice) => html("p", { class: "notice" }, notice)));
  for (const part of DATA.parts) {
    if (part.type === "figures") start("div", "figures").append(...part.figures.map(figureCard));
    else if (part.type === "table") start("section", "card").append(new TableView(part, part === largest).element);
    else if (part.type === "chart") {
      if (!holder.matches(".charts")) start("div", "charts");
      holder.append(chartCard(part));
    } else {
      if (!holder.matches("header, .card")) start("section", "card");
      holder.append(part.type === "listing" ? listing(part) : html("p", {}, part.text));
    }
  }
}

// A link to a row, a search or a filter opens at its table.
function scrollToAddress() {
  const table = tables.find(({ isAddressed }) => isAddressed);
  if (table) (table.lineOf(table.opened) ?? table.element).scrollIntoView();
}

document.documentElement.style.colorScheme = rememberedTheme();
drawPage();
followView();
scrollToAddress();
