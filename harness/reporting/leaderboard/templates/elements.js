// The page's data, and helpers that create and format its elements.
// Labels are untrusted input, so they are inserted only as text nodes.
const $ = (id) => document.getElementById(id);
const { entries, boards, notes, outdated } = JSON.parse($("leaderboard").textContent);
const assets = JSON.parse($("assets").textContent);
const hasRuns = new Set(entries.map((entry) => entry.run)).size > 1;

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}
const createNote = (text) => text && createElement("small", {}, text);
const getDistinct = (values) => [...new Set(values)];
const toNumber = (value) => (value === null ? NaN : Number(value));
const formatMetricName = (name, { unit }) => (unit ? `${name} (${unit})` : name);
const getScoreTitle = (board) => (board.is_corruption ? "Mean" : "Worst case");
const formatBudget = (board) => (board.eps ? [board.norm, board.threat, board.budget].filter(Boolean).join(" ") : "clean");
const getBoundPrefix = (board, row, value) =>
  row.rank || value === null || board.is_certified || board.is_corruption ? "" : board.better === "higher" ? "≤ " : "≥ ";
const formatEntryName = (entry) => `${entry.model} / ${entry.defense}` + (hasRuns ? ` / ${entry.run}` : "");

function setOptions(select, options) {
  const selected = select.value;
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  if (options.some(([value]) => String(value) === selected)) select.value = selected;
}

function formatValue(value, unit) {
  const number = toNumber(value);
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "n/a" : "∞";
  if (unit === "%") return number.toFixed(1);
  return !unit ? number.toFixed(3) : Math.abs(number) >= 100 ? number.toFixed(0) : number.toPrecision(3);
}

function formatDuration(seconds) {
  const [size, unit] = seconds >= 7200 ? [3600, "h"] : seconds >= 120 ? [60, "min"] : [1, "s"];
  return `${formatValue(seconds / size, unit)} ${unit}`;
}

function createIntervalNote(low, high, unit) {
  return low !== null && high !== null && createNote(`${formatValue(low, unit)} to ${formatValue(high, unit)}`);
}

function createTable(header, rows, className) {
  const headerCells = header.map((content) => createElement("th", { scope: "col" }, content));
  const body = rows.map((cells) => createElement("tr", {}, cells));
  const table = createElement(
    "table",
    { className },
    createElement("thead", {}, createElement("tr", {}, headerCells)),
    createElement("tbody", {}, body),
  );
  return createElement("div", { className: "scroll", tabIndex: 0 }, table);
}
