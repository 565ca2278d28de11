// Tables with a row for each visible entry, and a column for each slice or each part of a metric.

// A column is {name, note, cells}, where `cells` has [value, low, high, clean value] by entry.
function createBreakdown(title, note, metricBoard, columns, rows) {
  const { unit, better, eps } = metricBoard;
  const shownRows = rows.filter((row) => columns.some((column) => column.cells[row.entry]));
  if (!shownRows.length) return "";
  const values = columns.flatMap((column) => Object.values(column.cells).map(([value]) => toNumber(value)));
  const sorted = values.filter(Number.isFinite).sort((a, b) => (better === "higher" ? b - a : a - b));
  const getSeverity = (value) => Math.min(1, (toNumber(value) - sorted[0]) / (sorted.at(-1) - sorted[0])) || 0;
  const createCell = ([value, low, high, clean], row, column) =>
    createElement(
      "td",
      { style: `--severity:${getSeverity(value)}` },
      createElement("small", { className: "narrow-title" }, [column.name, column.note].filter(Boolean).join(", ")),
      createElement("b", {}, getBoundPrefix(metricBoard, row, value) + formatValue(value, unit)),
      createIntervalNote(low, high, unit),
      eps !== 0 && clean !== null && createNote(`clean ${formatValue(clean, unit)}`),
    );
  const table = createTable(
    ["Entry", ...columns.map((column) => [column.name, createNote(column.note)])],
    shownRows.map((row) => [
      createElement("th", { scope: "row" }, formatEntryName(entries[row.entry])),
      ...columns.map((column) =>
        column.cells[row.entry] ? createCell(column.cells[row.entry], row, column) : createElement("td", {}),
      ),
    ]),
    "matrix",
  );
  const legend = `${eps ? `${getScoreTitle(metricBoard)} at ${formatBudget(metricBoard)}` : "Clean"}; darker is worse. ${note}`;
  const heading = [createElement("h2", {}, title), createElement("p", { className: "muted" }, legend)];
  return createElement("div", { className: "card" }, heading, table);
}

function createSliceBreakdowns(board, rows) {
  return assets.slices[state.board].map(({ tag, count, columns }) => {
    const note = count > columns.length ? `The ${columns.length} worst of ${count} slices; slices.csv has all.` : "";
    const named = columns.map((column) => ({ ...column, note: `n = ${column.n}` }));
    return createBreakdown(`${formatMetricName(board.metric, board)} by ${tag}`, note, board, named, rows);
  });
}

// They are shown for every metric that has parts, whichever metric is selected.
function createPartBreakdowns(board, rows) {
  const isSameCell = (other) => ["dataset", "norm", "threat", "eps"].every((key) => other[key] === board[key]);
  const parts = boards.filter((other) => other.parent && isSameCell(other));
  return [...Map.groupBy(parts, (part) => part.parent)].map(([parent, partBoards]) => {
    const columns = partBoards.map((part) => ({
      name: part.part,
      cells: Object.fromEntries(part.rows.map((row) => [row.entry, [row.value, row.ci_low, row.ci_high, row.clean]])),
    }));
    const kind = columns.every((column) => /^[\d.]+-[\d.]+/.test(column.name)) ? "range" : "part";
    return createBreakdown(`${formatMetricName(parent, partBoards[0])} by ${kind}`, "", partBoards[0], columns, rows);
  });
}

function renderBreakdowns(rows) {
  const board = boards[state.board];
  $("breakdowns").replaceChildren(...createSliceBreakdowns(board, rows), ...createPartBreakdowns(board, rows));
}
