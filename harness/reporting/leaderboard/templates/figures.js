// The plots, with their downloads, and the gallery.
const PLOT_KINDS = {
  budget: "Against the budget",
  clean: "Against the clean score",
  latency: "Pareto front with latency",
};
const PNG_SCALE = 5;

async function convertToPng(svgUrl) {
  const image = createElement("img", { src: svgUrl });
  await image.decode();
  const canvas = createElement("canvas", { width: PNG_SCALE * image.width, height: PNG_SCALE * image.height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white" });
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.drawImage(image, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL();
}

function createDownloadButton(source, name, format) {
  const onclick = async () => {
    const svgUrl = `data:image/svg+xml,${encodeURIComponent(source)}`;
    const href = format === "PNG" ? await convertToPng(svgUrl) : svgUrl;
    createElement("a", { href, download: `${name}.${format.toLowerCase()}` }).click();
  };
  return createElement("button", { onclick, ariaLabel: `Download ${format}` }, format);
}

function renderPlots() {
  const board = boards[state.board];
  $("plots").replaceChildren(
    ...Object.entries(PLOT_KINDS).flatMap(([kind, title], position) => {
      const source = assets.plots[assets.plotIndices[state.board][position]];
      if (!source) return [];
      const scope = [board.dataset, board.metric, board.norm, board.threat, kind !== "budget" && board.budget, kind];
      const name = scope.filter(Boolean).join("_").replace(/[^\w.]+/g, "-");
      const buttons = ["SVG", "PNG"].map((format) => createDownloadButton(source, name, format));
      const heading = createElement("div", { className: "heading" }, createElement("h3", {}, title), buttons);
      const svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
      return [createElement("div", { className: "card" }, heading, svg)];
    }),
  );
}

function renderWorstSamples() {
  const board = boards[state.board];
  const samples = assets.worstSamples[state.board];
  const getPanels = (entry) =>
    (assets.galleries[entry] ?? []).filter((panel) => panel.norm === board.norm && panel.threat === board.threat);
  const rows = board.rows.filter((row) => samples[row.entry] || getPanels(row.entry).length);
  $("gallery").hidden = !rows.length;
  setOptions(
    $("gallery-entry"),
    rows.map((row) => [row.entry, formatEntryName(entries[row.entry])]),
  );
  const entry = $("gallery-entry").value;
  const formatHeading = (panel) => `Sample ${panel.id}, under ${panel.attack} at ${panel.budget}`;
  $("worst-samples").replaceChildren(samples[entry] ? createSampleTable(board, samples[entry]) : "");
  $("samples").replaceChildren(
    ...[...Map.groupBy(getPanels(entry), formatHeading)].flatMap(([heading, panels]) => [
      createElement("h3", {}, heading),
      createElement("div", { className: "panels" }, createPanels(panels)),
    ]),
  );
}

function createSampleTable(board, samples) {
  const header = board.eps ? ["Sample", getScoreTitle(board), "Clean"] : ["Sample", "Clean"];
  const rows = samples.map(([id, ...values]) =>
    [id, ...values.map((value) => formatValue(value, board.unit))]
      .slice(0, header.length)
      .map((text) => createElement("td", {}, text)),
  );
  return createTable(header, rows, "matrix samples");
}

// A clean panel and its perturbed counterpart form a pair, which is never split across lines.
function createPanels(panels) {
  const getSubject = (panel) => panel.title.replace(/^(clean|perturbed)(?=,|$)|, (clean|perturbed)$/, "*");
  const groups = [...Map.groupBy(panels, getSubject).values()];
  if (!isSmallImage(panels[0].image)) groups.sort((a, b) => b.length - a.length);
  return groups.map((group) =>
    group.length > 1 ? createElement("div", { className: "pair" }, group.map(createFigure)) : createFigure(group[0]),
  );
}

const isSmallImage = (image) => image.startsWith("data:image/png"); // large images are JPEG

function createFigure({ title, text, image }) {
  const caption = createElement("figcaption", {}, title);
  const parts = image ? [createElement("img", { src: image, alt: title }), caption] : [caption, createElement("b", {}, text)];
  return createElement("figure", { className: !image ? "" : isSmallImage(image) ? "small" : "large" }, parts);
}
