// Searching, filtering and sorting the rows of a table. A row is its number, and a column is as page/__init__.py writes it.

const MOST_CHOICES = 40; // of a filter
const SCALES = { ns: 1e-3, µs: 1, ms: 1e3, s: 1e6, B: 1, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 };
const NAMESPACE = /^(?:(?:torch|ops|nn|functional|f|aten)(?:\.|::))+(?=\w)/;

const cellOf = (column, row) => column.cells[column.cells.length > 1 ? row : 0];
const choicesOf = (column, row) => cellOf(column, row).split(", ").filter(Boolean);

// The first quantity in a cell, for sorting a column that has no values of its own.
function amountIn(text) {
  const match = /([-+]?\d[\d,]*\.?\d*(?:e[-+]?\d+)?) ?([nµm]?s\b|[kMGT]?B\b)?/.exec(text);
  return match && match[1].replaceAll(",", "") * (SCALES[match[2]] ?? 1);
}

// Returns the rows in the order of a column. Empty cells come last in either direction.
function sortedBy(column, rows, isDescending) {
  const isNumber = column.style === "number";
  const compare = isNumber ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  const keyOf = (row) => (isNumber ? (column.values?.[row] ?? amountIn(cellOf(column, row))) : cellOf(column, row) || null);
  const keys = rows.map(keyOf);
  const before = (a, b) => (a == null || b == null ? (a == null) - (b == null) : (isDescending ? -1 : 1) * compare(a, b));
  return rows.toSorted((i, j) => before(keys[i], keys[j]));
}

// The words by which a column can be filtered, or none if there are too many, or if all rows are alike.
function filterChoices(column, rows) {
  if (column.style !== "choice" || column.cells.length === 1) return [];
  const choices = [...new Set(rows.flatMap((row) => choicesOf(column, row)))];
  return choices.length > MOST_CHOICES ? [] : choices.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
}

// What a search looks at in each row: its text without spaces, so that [8,8] finds [8, 8], and its operator's names.
function searchIndex(columns, rows) {
  const searched = columns.filter((column) => column.style !== "number");
  const code = columns.filter((column) => column.style === "code");
  return rows.map((row) => ({
    text: searched.map((column) => cellOf(column, row)).join("\n").toLowerCase().replaceAll(" ", ""),
    names: code.flatMap((column) => cellOf(column, row).toLowerCase().split("(", 1)[0].split(/\.|::/)),
  }));
}

// Returns the rows in which every word occurs. Those whose operator is one of the words come first, so that `ge`
// leads with ge and not with gelu. A word such as aten::mm finds the operator mm however its row spells it.
function matching(query, rows, index) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => [word, word.replace(NAMESPACE, "")]);
  const matches = rows.filter((row) =>
    words.every(([word, name]) => index[row].text.includes(word) || index[row].names.includes(name)),
  );
  const isNamed = (row) => words.some(([, name]) => index[row].names.includes(name));
  return [...matches.filter(isNamed), ...matches.filter((row) => !isNamed(row))];
}
