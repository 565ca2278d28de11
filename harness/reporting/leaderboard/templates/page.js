// Selects the leaderboard, and keeps the selection, order and filters in the URL's fragment.
const PAGE_SIZE = 200;
const SELECTORS = {
  dataset: (board) => board.dataset,
  metric: (board) => board.metric,
  threat: (board) => `${board.norm} ${board.threat}`.trim() || "clean",
  budget: (board) => board.budget,
};
const FILTERS = { search: "value", model: "value", ranked: "checked", unflagged: "checked" };
const state = { board: 0, sort: "rank", direction: 1, rowLimit: PAGE_SIZE, expanded: new Set() };

function formatFragment() {
  const parameters = new URLSearchParams({ board: boards[state.board].id });
  if (state.sort !== "rank") parameters.set("sort", state.sort);
  if (state.direction < 0) parameters.set("order", "descending");
  for (const [id, property] of Object.entries(FILTERS)) if ($(id)[property]) parameters.set(id, $(id)[property]);
  return `#${parameters}`;
}

function applyTableChange() {
  history.replaceState(null, "", formatFragment());
  renderTable();
}

function applyFragment() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const board = boards.find((candidate) => candidate.id === parameters.get("board"));
  $("missing-board").hidden = Boolean(board) || location.hash.length < 2;
  state.sort = parameters.get("sort") ?? "rank";
  state.direction = parameters.get("order") === "descending" ? -1 : 1;
  selectBoard(board ?? boards[0]);
  for (const [id, property] of Object.entries(FILTERS)) $(id)[property] = parameters.get(id) ?? "";
  if ($("model").selectedIndex < 0) $("model").value = "";
  renderLeaderboard();
}

// Without `requested`, select the leaderboard that the selectors name.
function selectBoard(requested) {
  let candidates = boards;
  for (const [id, getOption] of Object.entries(SELECTORS)) {
    setOptions(
      $(id),
      getDistinct(candidates.map(getOption)).map((text) => [text, text]),
    );
    if (requested) $(id).value = getOption(requested);
    candidates = candidates.filter((board) => getOption(board) === $(id).value);
  }
  const [board] = candidates;
  Object.assign(state, { board: boards.indexOf(board), rowLimit: PAGE_SIZE });
  const models = getDistinct(board.rows.map((row) => entries[row.entry].model));
  setOptions($("model"), [["", "All models"], ...models.map((model) => [model, model])]);
}

function renderLeaderboard() {
  const board = boards[state.board];
  const attacks = getDistinct(board.rows.flatMap((row) => Object.keys(row.attacks)));
  $("title").textContent = `${board.dataset}: ${formatMetricName(board.metric, board)}, ${formatBudget(board)}`;
  $("summary").textContent =
    `${board.n} samples${board.n < 30 ? ", so the values are only indicative" : ""}; ${board.better} is better.` +
    (attacks.length ? ` ${board.is_corruption ? "Corruptions" : "Attacks"}: ${attacks.join(", ")}.` : "");
  $("lead").textContent = board.lead;
  renderPlots();
  renderTable();
  renderWorstSamples();
}

function renderNotes() {
  const outdatedNotes = outdated.map((run) => ({
    run,
    heading: "Not on a leaderboard",
    lines: [
      "An earlier release stored this run. report.md has its tables; running its grid again ranks it, and reuses its cells.",
    ],
  }));
  const otherNotes = notes.filter(({ heading }) => !["Requirements", "Failed"].includes(heading)); // see the verdict
  $("notes").append(
    ...[...outdatedNotes, ...otherNotes].map(({ run, heading, lines }) =>
      createElement(
        "div",
        { className: "card" },
        createElement("h2", {}, hasRuns || outdated.length ? `${heading}: ${run}` : heading),
        createElement(
          "ul",
          {},
          lines.map((line) => createElement("li", {}, line)),
        ),
      ),
    ),
  );
}

for (const id in SELECTORS) {
  $(id).onchange = () => {
    selectBoard();
    history.pushState(null, "", formatFragment());
    applyFragment();
  };
}
for (const id in FILTERS) $(id).oninput = applyTableChange;
$("gallery-entry").onchange = renderWorstSamples;
$("show-more").onclick = () => {
  state.rowLimit += 5 * PAGE_SIZE;
  renderTable();
};
$("boards").hidden = !boards.length;
renderVerdict();
renderNotes();
if (boards.length) {
  window.onhashchange = applyFragment;
  applyFragment();
}
