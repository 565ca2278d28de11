// The leaderboard's table: its columns, filters, order and expanded rows.
const getFlags = (row) => assets.flags[state.board][row.entry];

function createColumns(board) {
  const hasField = (name) => board.rows.some((row) => entries[row.entry][name]);
  const hardware = getDistinct(board.rows.map((row) => entries[row.entry].hardware));
  const formatInterval = (low, high) => createIntervalNote(low, high, board.unit);
  const upperBounds = board.rows.flatMap((row) => [row.value, row.ci_high].map(toNumber)).filter(Number.isFinite);
  const maximum = upperBounds.reduce((a, b) => Math.max(a, b), 1e-30);
  const toPercent = (value) => Math.min(100, Math.max(0, (100 * toNumber(value)) / maximum)) || 0;
  const createSegment = (className, from, to) =>
    createElement("i", { className, style: `left:${toPercent(from)}%;width:${toPercent(to) - toPercent(from)}%` });
  const hasCertificates = !board.is_certified && board.rows.some((row) => row.certified !== null);
  const bestFirst = board.better === "higher" ? -1 : 1;
  return [
    { key: "rank", title: "Rank", renderCell: (row) => row.rank ?? "–" },
    {
      key: "model",
      title: "Model",
      getSortKey: (_, entry) => entry.model,
      renderCell: (_, entry) => [entry.model, hasRuns && createNote(entry.run)],
    },
    {
      key: "defense",
      title: "Defense",
      getSortKey: (_, entry) => entry.defense,
      renderCell: (_, entry) => entry.defense,
    },
    {
      key: "value",
      title: board.is_certified ? "Certified" : board.eps ? getScoreTitle(board) : "Score",
      isNumeric: true,
      initialDirection: bestFirst,
      getSortKey: (row) => toNumber(row.value),
      renderCell: (row) => [
        createElement("b", {}, getBoundPrefix(board, row, row.value) + formatValue(row.value, board.unit)),
        formatInterval(row.ci_low, row.ci_high),
      ],
    },
    {
      key: "bar",
      renderCell: (row) =>
        createElement(
          "div",
          { className: "track" },
          createSegment("fill", 0, row.value),
          createSegment("interval", row.ci_low, row.ci_high),
        ),
    },
    hasCertificates && {
      key: "certified",
      title: "Certified",
      isNumeric: true,
      initialDirection: bestFirst,
      getSortKey: (row) => toNumber(row.certified),
      renderCell: (row) =>
        row.certified !== null && [
          formatValue(row.certified, board.unit),
          formatInterval(row.certified_low, row.certified_high),
        ],
    },
    board.eps && {
      key: "clean",
      title: "Clean",
      isNumeric: true,
      initialDirection: bestFirst,
      getSortKey: (row) => toNumber(row.clean),
      renderCell: (row) => [formatValue(row.clean, board.unit), formatInterval(row.clean_low, row.clean_high)],
    },
    hasField("latency") && {
      key: "latency",
      title: "Latency",
      isNumeric: true,
      getSortKey: (_, entry) => toNumber(entry.latency),
      renderCell: (_, entry) =>
        entry.latency && [`${formatValue(entry.latency, "ms")} ms`, hardware.length > 1 && createNote(entry.hardware)],
    },
    hasField("training_seconds") && {
      key: "training",
      title: "Training",
      isNumeric: true,
      getSortKey: (_, entry) => toNumber(entry.training_seconds),
      renderCell: (_, entry) => entry.training_seconds && formatDuration(entry.training_seconds),
    },
    hasField("author") && {
      key: "author",
      title: "Author",
      getSortKey: (_, entry) => entry.author,
      renderCell: (_, entry) => [entry.author, createPaperLink(entry)],
    },
    board.rows.some((row) => row.flags.length || !row.rank) && {
      key: "notes",
      title: "Reliability",
      getSortKey: (row) => row.flags.length + !row.rank,
      renderCell: (row) => [
        ...Object.entries(getFlags(row)).map(([flag, title]) => createElement("span", { className: "flag", title }, flag)),
        createNote(row.unranked_because && `Unranked: ${row.unranked_because}`),
      ],
    },
  ].filter(Boolean);
}

function createPaperLink(entry) {
  const isLink = /^https?:\/\/\S+$/i.test(entry.paper);
  return createNote(isLink ? createElement("a", { href: entry.paper, rel: "noreferrer" }, "paper") : entry.paper);
}

function formatFlowYaml(value) {
  if (Array.isArray(value)) return `[${value.map(formatFlowYaml).join(", ")}]`;
  if (value && typeof value === "object")
    return `{${Object.entries(value)
      .map(([key, item]) => `${formatFlowYaml(key)}: ${formatFlowYaml(item)}`)
      .join(", ")}}`;
  const isUnquoted =
    typeof value === "string" && /^([a-z][\w./-]*|[\d.]+\/255)$/i.test(value) && !/^(true|false|null)$/i.test(value);
  return isUnquoted ? value : JSON.stringify(value);
}

function formatYaml(grid) {
  const isSection = (value) => Array.isArray(value) && typeof value[0] === "object";
  const formatSection = (value) =>
    isSection(value) ? value.map((item) => `\n  - ${formatFlowYaml(item)}`).join("") : ` ${formatFlowYaml(value)}`;
  return Object.entries(grid)
    .map(([key, value]) => `${key}:${formatSection(value)}`)
    .join("\n");
}

function createGridPane(grid) {
  const source = createElement("pre", {}, formatYaml(grid));
  const button = createElement("button", { ariaLive: "polite" }, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(`${source.textContent}\n`);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no access to the clipboard.
      getSelection().selectAllChildren(source);
      button.textContent = "Press Ctrl+C";
    }
  };
  const title = createElement("h3", {}, "A grid that reproduces it");
  return [createElement("div", { className: "heading" }, title, button), source];
}

function createDetails(board, row, columnCount) {
  const entry = entries[row.entry];
  const createList = (title, items, format) =>
    Object.keys(items).length > 0 &&
    createElement(
      "div",
      {},
      createElement("h3", {}, title),
      createElement(
        "dl",
        {},
        Object.entries(items).flatMap(([name, value]) => [
          createElement("dt", {}, name),
          createElement("dd", {}, format(value)),
        ]),
      ),
    );
  const panes = createElement(
    "div",
    { className: "panes" },
    createElement(
      "div",
      {},
      createList(board.is_corruption ? "Each corruption" : "Each attack at this budget", row.attacks, (value) =>
        value === null ? "failed" : formatValue(value, board.unit),
      ),
      createList("Flags", getFlags(row), String),
      createList("Versions and hardware", { ...entry.versions, ...entry.environment }, String),
    ),
    createElement(
      "div",
      {},
      createList("Resolved options", entry.options, formatFlowYaml),
      createGridPane(entry.grid),
    ),
  );
  return createElement("tr", { className: "details" }, createElement("td", { colSpan: columnCount }, panes));
}

function filterRows(board) {
  const words = $("search").value.toLowerCase().split(/\s+/);
  return board.rows.filter((row) => {
    const entry = entries[row.entry];
    const text = [entry.model, entry.defense, entry.author, entry.paper, hasRuns ? entry.run : ""]
      .join(" ")
      .toLowerCase();
    return (
      words.every((word) => text.includes(word)) &&
      ["", entry.model].includes($("model").value) &&
      !($("ranked").checked && !row.rank) &&
      !($("unflagged").checked && row.flags.length)
    );
  });
}

function sortRows(rows, column) {
  if (column.key === "rank") return state.direction > 0 ? rows : rows.reverse();
  const pairs = rows.map((row) => [column.getSortKey(row, entries[row.entry]), row]);
  const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : (a > b) - (a < b));
  pairs.sort(([a], [b]) => Number.isNaN(a) - Number.isNaN(b) || state.direction * compare(a, b));
  return pairs.map(([, row]) => row);
}

function renderTable() {
  const board = boards[state.board];
  const columns = createColumns(board);
  const sortColumn = columns.find((column) => column.key === state.sort) ?? columns[0];
  const getClassName = (column) => column.key + (column.isNumeric ? " number" : "");
  $("head").replaceChildren(
    ...columns.map((column) => {
      const onclick = () => {
        state.direction = column === sortColumn ? -state.direction : (column.initialDirection ?? 1);
        state.sort = column.key;
        applyTableChange();
        document.querySelector("th[aria-sort] button").focus();
      };
      const ariaSort = column === sortColumn ? (state.direction > 0 ? "ascending" : "descending") : null;
      return createElement(
        "th",
        { className: getClassName(column), scope: "col", ariaSort },
        column.title && createElement("button", { onclick }, column.title),
      );
    }),
  );
  const rows = sortRows(filterRows(board), sortColumn);
  $("rows").replaceChildren(
    ...rows.slice(0, state.rowLimit).flatMap((row) => {
      const cells = columns.map((column) => {
        const content = column.renderCell(row, entries[row.entry]);
        const cell = createElement("td", { className: getClassName(column) }, content);
        cell.dataset.title = column.title ?? ""; // narrow screens show it beside the content
        return cell;
      });
      const isExpanded = state.expanded.has(row.entry);
      const tableRow = createElement(
        "tr",
        { className: row.rank ? "entry" : "entry unranked", tabIndex: 0, ariaExpanded: String(isExpanded) },
        cells,
      );
      tableRow.onclick = (event) => {
        if (event.target.closest("a")) return;
        if (state.expanded.delete(row.entry)) tableRow.nextSibling.remove();
        else state.expanded.add(row.entry) && tableRow.after(createDetails(board, row, columns.length));
        tableRow.ariaExpanded = String(state.expanded.has(row.entry));
      };
      tableRow.addEventListener("keydown", (event) => {
        if (event.target !== tableRow || !["Enter", " "].includes(event.key)) return;
        event.preventDefault();
        tableRow.click();
      });
      return isExpanded ? [tableRow, createDetails(board, row, columns.length)] : [tableRow];
    }),
  );
  $("count").textContent =
    `${Math.min(rows.length, state.rowLimit)} of ${board.rows.length} entries. Open a row for its attacks, options and grid.`;
  $("show-more").hidden = rows.length <= state.rowLimit;
  renderBreakdowns(rows.slice(0, state.rowLimit));
  const visibleEntries = new Set(rows.map((row) => String(row.entry)));
  for (const group of $("plots").querySelectorAll("[data-entry]"))
    group.classList.toggle("dim", !visibleEntries.has(group.dataset.entry));
}
