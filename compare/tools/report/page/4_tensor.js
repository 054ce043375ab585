// The panel beside the map: a layer's tensors at one step, and one of them in depth.
const PANEL_WIDTH = 420;

function standingText(standing, ratio) {
  // The history keeps a ratio to 6%, and only up to about 50,000.
  const measured = (standing === WITHIN || standing === OVER) && ratio > 0 && ratio < 5e4;
  return html("span", { class: standing >= OVER ? "standing failing" : "standing" },
    standing >= OVER && "✕ ", STANDINGS.get(standing), measured && ` (≈${short(ratio, 2)}×)`);
}

function shortKey(series) {
  const prefix = `${selection.layer.name}/`;
  return series.key.startsWith(prefix) ? series.key.slice(prefix.length) : series.key;
}

// The step in depth that holds the tensor and is nearest to the selection.
function nearestSnapshot(key) {
  const distance = ({ snapshot }) =>
    Math.abs(columnOf(snapshot.step) - selection.column) - (snapshot.step === run.finding?.step) / 2;
  return run.snapshots
    .map((snapshot) => ({ snapshot, tensor: snapshot.tensors.find((each) => each.key === key) }))
    .filter(({ tensor }) => tensor)
    .sort((a, b) => distance(a) - distance(b))[0];
}

function inDepth({ snapshot, tensor }) {
  const sides = [tensor.sides[0], tensor.sides.at(-1)];
  const sideNames = run.sides.map(nameOf);
  const figures = sides.map((side, index) => [sideNames[index], ...(side
    ? [side.shape + side.type,
      ...[side.min, side.mean, side.max].map((text) => short(parseNumber(text), 4)), side.notFinite]
    : [tensor.standing === FUSED ? "fused away" : "missing", "", "", "", ""])]);
  const worst = tensor.worst.map(([place, a, b, bound]) =>
    [place === "[]" ? "value" : place, a, b, bound === null ? "unknown" : short(parseNumber(bound), 2)]);
  const isScalar = sides.every((side) => side?.shape === "[]" && !side.type);
  const elsewhere = columnOf(snapshot.step) !== selection.column;
  return [
    html("h3", { id: "depth" }, `Values at step ${snapshot.step} (${snapshot.mode})`),
    note(elsewhere ? "The nearest step that this page holds in depth: " : "Source: ",
      snapshot.source, "."),
    histogram(tensor, sides, PANEL_WIDTH),
    !(isScalar && worst.length > 0) && table(["", "shape", "min", "mean", "max", "not finite"], figures),
    worst.length > 0 &&
      table([isScalar ? "" : "worst elements", ...run.sides.map(nameOf), "tolerance"], worst),
  ];
}

function drawPanel() {
  const { layer, column, series } = selection;
  const hadFocus = byId("tensors").contains(document.activeElement);
  byId("place").replaceChildren(nameOf(layer.name), `, ${stepsText(column)}`);
  byId("tensors").replaceChildren(...layer.series.map((each) => html("button",
    { type: "button", "aria-pressed": each === series, onclick: () => select(layer, column, each) },
    nameOf(shortKey(each)), standingText(each.standing(column), each.ratios[column]))));
  const list = byId("tensors"), picked = list.querySelector("[aria-pressed=true]");
  if (picked) list.scrollTop = picked.offsetTop - list.firstChild.offsetTop - 70;
  if (hadFocus) picked?.focus();
  byId("tensor").replaceChildren();
  if (!series) return byId("tensor").append(note("The dumps hold no tensor of this layer."));
  const nearest = nearestSnapshot(series.key);
  fill(byId("tensor"), {}, [
    series.key.endsWith("@probe") && note("This is of a probe's built input, not of the data."),
    series.packed.standings?.length > 1 && curveChart(series, PANEL_WIDTH),
    nearest && inDepth(nearest),
  ]);
}

function buildPanel() {
  byId("panel").addEventListener("keydown", (event) => {
    if (event.key === "Escape") byId("map").focus();
    const move = event.key === "ArrowDown" ? 1 : event.key === "ArrowUp" ? -1 : 0;
    const { layer, column, series } = selection;
    const next = layer.series[layer.series.indexOf(series) + move];
    if (move === 0 || !next) return;
    event.preventDefault();
    select(layer, column, next);
  });
  selection.listeners.push(drawPanel);
}
