// A table of the document: searched, filtered and sorted in memory, and drawn a page at a time.

const PAGE_ROWS = 50;
const FEW_ROWS = 12; // which need no search, except in the page's largest table
const LONG_CELL = 32; // letters; a column without such a cell is never wrapped
const TONES = new Map(DATA.tones);
const tables = [];

// The table that holds a chart's link, and the row's number in it. Links count through the rows of all tables.
function locate(link) {
  const table = tables.findLast(({ firstLink }) => firstLink <= link);
  return [table, link - table.firstLink];
}

function reveal(link) {
  const [table, row] = locate(link);
  table.reveal(row);
}

function nameOfRow(link) {
  const [table, row] = locate(link);
  const naming = table.columns.filter((column) => column.style === "code").slice(0, 2);
  return (naming.length ? naming : table.columns.slice(0, 1)).map((column) => cellOf(column, row)).join(" ").trim();
}

class TableView {
  // In the address, the keys of the largest table are plain, and those of the others start with their number.
  constructor(part, isLargest) {
    const previous = tables.at(-1);
    Object.assign(this, part);
    this.firstLink = previous ? previous.firstLink + previous.count : 0;
    this.prefix = isLargest ? "" : `t${tables.length + 1}.`;
    this.all = Array.from({ length: this.count }, (_, row) => row);
    this.sectionOf = this.sections.flatMap((section) => Array(section.count).fill(section));
    this.canCopy = this.copied.some(Boolean);
    this.orders = new Map();
    for (const column of this.columns) {
      const isLong = column.cells.some((cell) => cell.length > LONG_CELL);
      column.classes = `${column.style} spare${Math.min(column.spare, 3)} ${isLong ? "long" : ""}`;
    }
    this.element = this.draw(isLargest || this.count > FEW_ROWS);
    tables.push(this);
    followers.push((now) => this.follow(now));
  }

  change(changes, typed = null) {
    const entries = Object.entries({ page: null, row: null, ...changes });
    changeView(Object.fromEntries(entries.map(([key, value]) => [this.prefix + key, value])), typed);
  }

  draw(hasControls) {
    const controls = this.drawControls();
    this.headings = this.columns.map((column) =>
      html(
        "th",
        { class: column.classes.replace("code", ""), title: column.meaning || null },
        html("button", { click: () => this.sortBy(column) }, column.heading),
      ),
    );
    this.body = html("tbody");
    const totals = this.columns[0]?.totals.map((_, line) =>
      html("tr", {}, this.columns.map((column) => html("td", { class: column.classes }, column.totals[line]))),
    );
    const head = html("tr", {}, this.headings, this.canCopy && html("th", { class: "copying" }));
    const grid = html("table", {}, html("thead", {}, head), this.body, html("tfoot", {}, totals));
    this.scroller = html("div", { class: "scroll" }, grid);
    new ResizeObserver(() => requestAnimationFrame(() => this.fit())).observe(this.scroller);
    const meanings = this.legend.map(([word, meaning]) => html("li", {}, html("b", {}, word), `: ${meaning}.`));
    this.leftOut = html("p", { class: "faint left-out" });
    const content = [hasControls && controls, this.scroller, this.leftOut, meanings.length > 0 && html("ul", { class: "meanings" }, meanings)];
    const { title, folded } = this.sections.length === 1 ? this.sections[0] : {};
    const attributes = { class: "table", id: this.prefix ? null : "rows" };
    if (!folded) return html("div", attributes, title && html("h2", {}, title), content);
    return html("details", attributes, html("summary", {}, html("h2", {}, title ?? "More")), content);
  }

  drawControls() {
    this.search = html("input", {
      type: "search",
      placeholder: "Search: every word must occur",
      "aria-label": "Search",
      input: () => this.change({ q: this.search.value }, `${this.prefix}q`),
    });
    this.filters = [...this.columns, ...this.details].flatMap((column) => this.drawFilter(column));
    this.counter = html("span", { class: "faint count", "aria-live": "polite" });
    this.previous = html("button", { click: () => this.change({ page: this.page }) }, "previous");
    this.next = html("button", { click: () => this.change({ page: this.page + 2 }) }, "next");
    const pages = html("div", { class: "pages" }, this.counter, this.count > PAGE_ROWS && [this.previous, this.next]);
    return html("div", { class: "controls" }, this.search, this.filters.map(({ select }) => select), pages);
  }

  drawFilter(column) {
    const choices = filterChoices(column, this.all);
    if (!choices.length) return [];
    const key = `only.${column.heading}`;
    const options = [`${column.heading}: all`, ...choices].map((text) => html("option", {}, text));
    const change = () => this.change({ [key]: choices[select.selectedIndex - 1] });
    const select = html("select", { "aria-label": column.heading, change }, options);
    return [{ column, choices, select, key }];
  }

  focusSearch() {
    this.element.open = true;
    this.search.focus();
  }

  // Hides the most spare columns while the table is too wide. An opened row still shows them.
  fit() {
    let hidden = [];
    for (const level of [Infinity, 3, 2, 1]) {
      this.scroller.dataset.hide = level;
      hidden = this.columns.filter(({ spare }) => Math.min(spare, 3) >= level).map(({ heading }) => heading);
      if (this.scroller.scrollWidth <= this.scroller.clientWidth) break;
    }
    this.leftOut.textContent = hidden.length ? `The window is too narrow for ${hidden.join(", ")}. Open a row to see them.` : "";
  }

  // Numbers start with the largest.
  sortBy(column) {
    const descends = this.sorted === column ? !this.descends : column.style === "number";
    this.change({ sort: column.heading, order: descends ? "descending" : null });
  }

  orderedRows() {
    if (!this.sorted) return this.all;
    const name = `${this.descends} ${this.sorted.heading}`;
    if (!this.orders.has(name)) this.orders.set(name, sortedBy(this.sorted, this.all, this.descends));
    return this.orders.get(name);
  }

  // Shows what the address asks of this table, unless that is what it shows already.
  follow(now) {
    const get = (key) => now.get(this.prefix + key);
    const asked = ["q", "sort", "order", "page", "row", ...this.filters.map(({ key }) => key)].map(get);
    if (JSON.stringify(asked) === this.shown) return;
    this.shown = JSON.stringify(asked);
    this.isAddressed = asked.some((value) => value != null);
    if (this.isAddressed) this.element.open = true;

    const query = get("q") ?? "";
    if (this.search.value !== query) this.search.value = query;
    this.sorted = this.columns.find((column) => column.heading === get("sort"));
    this.descends = get("order") === "descending";
    this.headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    this.headings[this.columns.indexOf(this.sorted)]?.setAttribute("aria-sort", this.descends ? "descending" : "ascending");

    this.rows = this.orderedRows();
    for (const { column, choices, select, key } of this.filters) {
      const choice = get(key);
      select.selectedIndex = choices.indexOf(choice) + 1;
      if (select.selectedIndex > 0) this.rows = this.rows.filter((row) => choicesOf(column, row).includes(choice));
    }
    if (query) {
      this.index ??= searchIndex([...this.columns, ...this.details], this.all);
      this.rows = matching(query, this.rows, this.index);
    }
    this.opened = get("row") == null ? null : Number(get("row"));
    const place = this.rows.indexOf(this.opened);
    const page = place < 0 ? (parseInt(get("page")) || 1) - 1 : Math.floor(place / PAGE_ROWS);
    this.showPage(Math.max(Math.min(page, Math.ceil(this.rows.length / PAGE_ROWS) - 1), 0), !query && !this.sorted);
  }

  // The titles of the sections stand between the rows only while those are in the document's order.
  showPage(page, isInOrder) {
    const start = page * PAGE_ROWS;
    const rows = this.rows.slice(start, start + PAGE_ROWS);
    const lines = rows.flatMap((row, place) => {
      const section = this.sectionOf[row];
      const isTitled = isInOrder && this.sections.length > 1 && section.title && section !== this.sectionOf[rows[place - 1]];
      const title = isTitled && html("tr", { class: "section" }, html("th", { colspan: this.columns.length + 1 }, section.title));
      return [title, this.drawLine(row), row === this.opened && this.drawOpened(row)];
    });
    this.page = page;
    this.body.replaceChildren(...lines.filter(Boolean));
    const [first, last, total] = [start + 1, start + rows.length, this.rows.length].map(FORMATS.number);
    this.counter.textContent = rows.length ? `${first} to ${last} of ${total}` : "No row matches";
    this.previous.disabled = page === 0;
    this.next.disabled = start + PAGE_ROWS >= this.rows.length;
    this.fit();
  }

  drawLine(row) {
    const cells = this.columns.map((column) => {
      const text = cellOf(column, row);
      return html("td", { class: column.classes, style: tone(TONES.get(text.split(":", 1)[0])) || null }, text);
    });
    const copied = this.copied[row];
    const copy = this.canCopy && html("td", { class: "copying" }, copied && copyButton(visibleLines(copied)));
    const toggle = () => getSelection().isCollapsed && this.toggle(row);
    const attributes = { class: "row", "data-row": row, "aria-expanded": row === this.opened, ...pressable(toggle) };
    return html("tr", attributes, cells, copy);
  }

  drawOpened(row) {
    const fields = [...this.columns, ...this.details]
      .filter((column) => cellOf(column, row))
      .map((column) =>
        html("div", { title: column.meaning || null }, html("dt", {}, column.heading), html("dd", {}, cellOf(column, row))),
      );
    const lines = this.copied[row];
    const charts = html("div", { class: "charts" }, chartsOfRow(this.firstLink + row));
    const content = html("div", {}, lines && listing({ lines }), html("dl", {}, fields), charts);
    return html("tr", { class: "opened" }, html("td", { colspan: this.columns.length + 1 }, content));
  }

  lineOf(row) {
    return this.body.querySelector(`[data-row="${row}"]`);
  }

  // The row stays where it is on the screen, though a row above it closes.
  toggle(row) {
    const top = this.lineOf(row).getBoundingClientRect().top;
    this.change(this.opened === row ? { page: this.page > 0 ? this.page + 1 : null } : { row });
    this.lineOf(row).focus({ preventScroll: true });
    scrollBy(0, this.lineOf(row).getBoundingClientRect().top - top);
  }

  // Opens a row and scrolls to it. If the search or a filter hides it, those are cleared.
  reveal(row) {
    const hiding = this.rows.includes(row) ? [] : ["q", ...this.filters.map(({ key }) => key)];
    this.change({ ...Object.fromEntries(hiding.map((key) => [key, null])), row });
    this.element.open = true;
    this.lineOf(row).focus({ preventScroll: true });
    this.lineOf(row).scrollIntoView({ block: "start" });
  }
}
