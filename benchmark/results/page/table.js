// The table of every row: searched, filtered and sorted in memory, and drawn a page at a time.

const PAGE_ROWS = 50,
  MOST_CHOICES = 40;
const TEXT_STYLES = ["text", "code", "date"];
const ALL_ROWS = Array.from({ length: DATA.count }, (_, row) => row);
const FIRST_ORDER = DATA.order ?? ALL_ROWS;
const SCALES = { ns: 1e-3, µs: 1, ms: 1e3, s: 1e6, B: 1, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 };
const state = { rows: FIRST_ORDER, page: 0, opened: null, texts: null, orders: new Map() };
const parts = { filters: [] };

const isText = (column) => TEXT_STYLES.includes(column.style);
const cellClass = (column) => `${isText(column) ? column.style : "number"} spare${Math.min(column.spare ?? 0, 2)}`;

// The cells of the text tables where the result has such, and otherwise some of its fields.
const SHOWN = DATA.table
  ? DATA.table.headings.map((heading, place) => {
      const style = DATA.table.styles[place];
      const text = (row) => DATA.table.cells[row][place];
      const toned = named({ verdict: "verdict", notes: "status" }[heading]);
      const key = (row) => (style === "number" ? amountIn(text(row)) : text(row) || null);
      return { heading, style, spare: DATA.table.spare[place], text, key, toned };
    })
  : DATA.columns
      .filter((column) => column.place != null)
      .sort((a, b) => a.place - b.place)
      .map((column) => {
        const key = (row) => valueOf(column, row);
        return { heading: column.heading, style: column.style, text: (row) => format(column.style, key(row)), key, toned: column };
      });

function amountIn(text) {
  const found = /([-+]?\d[\d,]*\.?\d*(?:e[-+]?\d+)?) ?([nµm]?s|[kMGT]?B)?/.exec(text);
  return found && found[1].replaceAll(",", "") * (SCALES[found[2]] ?? 1);
}

const commandOf = (row) => named("command") && valueOf(named("command"), row);

function rowName(row) {
  const columns = named("case") ? [named("case")] : ["op", "shape", "rung"].map(named).filter(Boolean);
  return columns
    .map((column) => valueOf(column, row))
    .filter(Boolean)
    .join(" ");
}

function drawTable() {
  parts.search = html("input", {
    type: "search",
    placeholder: "Search: every word must occur",
    "aria-label": "Search",
    input: () => changeView({ q: parts.search.value, page: null, row: null }, "q"),
  });
  parts.filters = DATA.columns.map(filterOf).filter(Boolean);
  parts.headings = SHOWN.map((column) =>
    html(
      "th",
      { class: cellClass(column).replace("code", "") },
      html("button", { click: () => sortBy(column) }, column.heading),
    ),
  );
  parts.body = html("tbody");
  parts.count = html("span", { class: "faint", id: "count", "aria-live": "polite" });
  parts.turns = [
    ["previous", -1],
    ["next", 1],
  ].map(([name, step]) => html("button", { click: () => changeView({ page: state.page + step + 1, row: null }) }, name));
  const head = html("thead", {}, html("tr", {}, parts.headings, named("command") && html("th", {}, "command")));
  const section = html(
    "section",
    { class: "card", id: "rows" },
    html("div", { class: "top" }, html("h2", {}, "Every row"), parts.count, parts.turns),
    html(
      "div",
      { class: "controls" },
      parts.search,
      parts.filters.map((filter) => filter.select),
    ),
    html("div", { class: "scroll" }, html("table", {}, head, parts.body)),
  );
  followers.push(showView);
  return section;
}

// A row may have several flags.
function choicesOf(column, row) {
  const value = valueOf(column, row);
  return value == null ? [] : column.name === "flags" ? value.split(" ") : [String(value)];
}

function filterOf(column) {
  const isChoice = column.style === "text" || column.style === "date" || column.name.endsWith("threads");
  if (!isChoice || !column.varies || ["reason", "explanation", "caveat"].includes(column.name)) return null;
  const choices = [...new Set(ALL_ROWS.flatMap((row) => choicesOf(column, row)))];
  if (choices.length > MOST_CHOICES || (choices.length < 2 && column.name !== "flags")) return null;
  choices.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const options = [html("option", {}, `${column.label}: all`), ...choices.map((value) => html("option", {}, value))];
  const key = `only.${column.name}`;
  const change = () => changeView({ [key]: choices[select.selectedIndex - 1], page: null, row: null });
  const select = html("select", { "aria-label": column.label, change }, options);
  return { column, choices, select, key };
}

// Without spaces, so that [8,8] finds [8, 8].
function searchedTexts() {
  const searched = DATA.columns.filter((column) => isText(column) && column.name !== "command");
  const textOf = (row) => searched.map((column) => valueOf(column, row) ?? "").join("\n");
  return (state.texts ??= ALL_ROWS.map((row) => textOf(row).toLowerCase().replaceAll(" ", "")));
}

// Empty cells come last in either direction.
function orderBy(column, sign) {
  const name = `${sign} ${column.heading}`;
  if (!state.orders.has(name)) {
    const compare = isText(column) ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
    const keys = ALL_ROWS.map(column.key);
    const before = (a, b) => (a == null || b == null ? (a == null) - (b == null) : sign * compare(a, b));
    state.orders.set(name, ALL_ROWS.toSorted((i, j) => before(keys[i], keys[j])));
  }
  return state.orders.get(name);
}

function showView(now) {
  const query = now.get("q") ?? "";
  if (parts.search.value !== query) parts.search.value = query;
  for (const { select, choices, key } of parts.filters) select.selectedIndex = choices.indexOf(now.get(key)) + 1;
  const chosen = parts.filters.filter(({ select }) => select.selectedIndex > 0);
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  const sorted = SHOWN.find((column) => column.heading === now.get("sort"));
  const direction = now.get("order") === "descending" ? "descending" : "ascending";
  parts.headings.forEach((heading) => heading.removeAttribute("aria-sort"));
  parts.headings[SHOWN.indexOf(sorted)]?.setAttribute("aria-sort", direction);
  state.rows = (sorted ? orderBy(sorted, direction === "descending" ? -1 : 1) : FIRST_ORDER).filter(
    (row) =>
      chosen.every(({ column, key }) => choicesOf(column, row).includes(now.get(key))) &&
      words.every((word) => searchedTexts()[row].includes(word)),
  );
  state.opened = now.has("row") ? Number(now.get("row")) : null;
  const place = state.rows.indexOf(state.opened);
  const page = place < 0 ? (parseInt(now.get("page")) || 1) - 1 : Math.floor(place / PAGE_ROWS);
  showPage(Math.max(Math.min(page, Math.ceil(state.rows.length / PAGE_ROWS) - 1), 0));
}

// Numbers start with the largest.
function sortBy(column) {
  const now = view();
  const descends = now.get("sort") === column.heading ? now.get("order") !== "descending" : !isText(column);
  changeView({ sort: column.heading, order: descends ? "descending" : null, page: null, row: null });
}

function showPage(page) {
  const start = page * PAGE_ROWS,
    rows = state.rows.slice(start, start + PAGE_ROWS),
    total = state.rows.length;
  state.page = page;
  parts.body.replaceChildren(...rows.flatMap((row) => (row === state.opened ? [line(row), opened(row)] : [line(row)])));
  const [first, last, all] = [start + 1, start + rows.length, total].map(FORMATS.number);
  parts.count.textContent = total ? `${first} to ${last} of ${all}` : "No row matches";
  parts.turns[0].disabled = page === 0;
  parts.turns[1].disabled = start + PAGE_ROWS >= total;
}

function line(row) {
  const cells = SHOWN.map((column) => {
    const [, of, meaning] = column.toned?.terms?.find(([word]) => word === valueOf(column.toned, row)) ?? [];
    return html("td", { class: cellClass(column), style: tone(of) || null, title: meaning }, column.text(row));
  });
  const copy = named("command") && html("td", {}, commandOf(row) && copyButton(visible(commandOf(row))));
  const toggle = () => getSelection().isCollapsed && openRow(state.opened === row ? null : row, row);
  return html(
    "tr",
    { class: "row", "data-row": row, "aria-expanded": row === state.opened, ...pressable(toggle) },
    cells,
    copy,
  );
}

function opened(row) {
  const fields = DATA.columns
    .filter((column) => column.name !== "command" && valueOf(column, row) != null)
    .map((column) =>
      html("div", {}, html("dt", {}, column.label), html("dd", {}, format(column.style, valueOf(column, row)))),
    );
  const content = [
    commandOf(row) && listing([commandOf(row)]),
    html("dl", {}, fields),
    html("div", { class: "charts" }, chartsOfRow(row)),
  ];
  return html("tr", { class: "opened" }, html("td", { colspan: SHOWN.length + 1 }, html("div", {}, content)));
}

function openRow(row, focused, changes = {}) {
  changeView({ ...changes, row, page: row == null && state.page > 0 ? state.page + 1 : null });
  const element = parts.body.querySelector(`[data-row="${focused}"]`);
  element.focus({ preventScroll: true });
  return element;
}

function reveal(row) {
  const hiding = state.rows.includes(row) ? [] : ["q", ...parts.filters.map(({ key }) => key)];
  openRow(row, row, Object.fromEntries(hiding.map((key) => [key, null]))).scrollIntoView({ block: "start" });
}
