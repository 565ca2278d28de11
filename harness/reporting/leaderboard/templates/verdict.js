// The requirement check result, with the requirements that are not met first.
const VERDICT_TITLES = { passed: "Passed", missed: "Missed", failed: "Failed", unfinished: "Unfinished" };
const MAX_LISTED_ROWS = 5;
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

// Each of `items` is [name, reason]. Those beyond MAX_LISTED_ROWS are collapsed.
function createReasonList(items) {
  const createList = (subset) =>
    createElement(
      "ul",
      {},
      subset.map(([name, reason]) => createElement("li", {}, name && createElement("b", {}, `${name}: `), reason)),
    );
  const remaining = items.slice(MAX_LISTED_ROWS);
  const summary = createElement("summary", {}, `${remaining.length} more`);
  return [
    createList(items.slice(0, MAX_LISTED_ROWS)),
    remaining.length > 0 && createElement("details", {}, summary, createList(remaining)),
  ];
}

function createRequirementItem({ status, text, reason, rows }) {
  const items = rows.map((row) => [row.name, row.reason]);
  if (reason && !rows.some((row) => reason.endsWith(row.reason))) items.unshift(["", reason]);
  return createElement(
    "div",
    { className: `requirement ${status}` },
    createElement("span", { className: "status" }, status),
    createElement("code", {}, text),
    createReasonList(items),
  );
}

function renderVerdict() {
  const { status, requirements, failed_cells: failedCells, unfinished_cells: unfinishedCount } = assets.verdict;
  if (!requirements.length && !failedCells.length) return;
  const met = requirements.filter((result) => result.status === "met");
  const unmet = requirements.filter((result) => result.status !== "met");
  const facts = [
    unmet.length && `${unmet.length} of ${formatCount(requirements.length, "requirement")} not met`,
    !unmet.length && met.length && `${formatCount(met.length, "requirement")} met`,
    failedCells.length && `${formatCount(failedCells.length, "cell")} failed`,
    unfinishedCount && `${formatCount(unfinishedCount, "cell")} not run`,
  ];
  const failures = createElement(
    "div",
    { className: "requirement failed" },
    createElement("span", { className: "status" }, "failed cells"),
    createReasonList(failedCells.map((cell) => [cell.name, cell.error])),
  );
  Object.assign($("verdict"), { hidden: false, className: `card ${status}` }).append(
    createElement("h2", {}, `${VERDICT_TITLES[status]}: ${facts.filter(Boolean).join(", ")}`),
    ...unmet.map(createRequirementItem),
    failedCells.length ? failures : "",
    ...met.map(createRequirementItem),
  );
}
