// The curves, the table of quantizers, the theme, and the start.
function buildCurves() {
  const hasCourse = (series) => series.packed.standings?.trim().length > 0;
  const isLoss = (series) => /^\(?loss\)?(\/output)?$/i.test(series.key) && hasCourse(series);
  // With no graph there are only names to tell state from results by.
  const isState = (series) => hasCourse(series) && !isLoss(series) && !series.key.includes("@") &&
    (run.graph ? series.phase === "observe" : !/\.grad$|\.float64$|[/.](input|output)(?![a-z_])[^/]*$/.test(series.key));
  const all = [...layers.values()];
  const loss = all.flatMap((layer) => layer.series).find(isLoss);
  const stateful = all.filter((layer) => layer.series.some(isState));
  const choice = byId("curve-layer");
  fill(choice, {}, stateful.map((layer) => html("option", {}, layer.name)));
  choice.hidden = stateful.length === 0;
  const draw = () => {
    const shown = [loss, ...(stateful[choice.selectedIndex]?.series.filter(isState) ?? [])];
    const charts = shown.map((series) => series && curveChart(series, 320)).filter(Boolean);
    byId("curves").replaceChildren(...charts);
    if (charts.length === 0) byId("curves").append(note("The dumps hold no loss and no state."));
  };
  choice.addEventListener("change", draw);
  selection.listeners.push(() => {
    // A layer with no state of its own shows that of its quantizer.
    const own = stateful.indexOf(selection.layer);
    const part = stateful.findIndex(({ name }) => name.startsWith(`${selection.layer.name}.`));
    if (own >= 0 || part >= 0) choice.selectedIndex = own >= 0 ? own : part;
    draw();
  });
}

function quantizerRow({ layer, kind, sides }, step) {
  const meter = (text, share) => html("span", {}, text, html("span",
    { class: "meter", style: `--share: ${100 * Math.min(1, share || 0)}%`, "aria-hidden": "true" }));
  const percent = (share) => meter(`${short(100 * share, 2)}%`, Math.sqrt(share));
  const saturation = sides.map((side) =>
    side.saturation === null ? "–" : percent(parseNumber(side.saturation)));
  const error = sides.map((side) => {
    if (side.error === null) return "–";
    const error = parseNumber(side.error);
    return percent(error === 0 ? 0 : error / parseNumber(side.signal));
  });
  const onclick = () => {
    select(layers.get(layer), columnOf(step));
    byId("map").focus();
  };
  return [[html("button", { type: "button", onclick }, nameOf(layer)), " ",
    html("span", { class: "note" }, kind)], ...saturation, ...error];
}

function buildQuantizers() {
  const choice = byId("quantizer-step"), { snapshots } = run;
  fill(choice, {}, snapshots.map(({ step, mode }) => html("option", {}, `step ${step} (${mode})`)));
  const found = snapshots.findIndex(({ step }) => step === run.finding?.step);
  choice.selectedIndex = found >= 0 ? found : snapshots.length - 1;
  const draw = () => {
    const { step, source, quantizers } = snapshots[choice.selectedIndex];
    const heads = ["clipped", "error"].flatMap((what) =>
      run.sides.map((side) => [`${what}, `, nameOf(side)]));
    byId("quantizer-note").textContent = `Step ${step}: ${source}. ` + (quantizers.length === 0
      ? "It holds no quantizer's input and output."
      : "Clipped is the share of the input beyond the range. Error is the root mean square of " +
        "output − input, over that of the input. A dash is a figure that the step does not give.");
    byId("quantizers").replaceChildren(quantizers.length === 0 ? ""
      : table(["quantizer", ...heads], quantizers.map((each) => quantizerRow(each, step))));
  };
  choice.addEventListener("change", draw);
  draw();
}

function buildTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)"), root = document.documentElement;
  const apply = (dark) => {
    root.classList.toggle("dark", dark);
    byId("theme").textContent = dark ? "Light" : "Dark";
    if (map.rows.length > 0) drawMap();
  };
  system.addEventListener("change", () => apply(system.matches));
  byId("theme").addEventListener("click", () => apply(!root.classList.contains("dark")));
  apply(system.matches);
}

// With no finding, the cell that came closest to being one.
function selectWorstCell() {
  let worst = null;
  for (const { layer, cells } of map.rows) {
    cells.forEach(({ standing, ratio }, column) => {
      if (!worst || isWorse(standing, ratio, worst)) worst = { layer, column, standing, ratio };
    });
  }
  select(worst.layer, worst.column);
}

buildTheme();
if (columns.length > 0 && layers.size > 0) {
  document.documentElement.classList.add("ready");
  buildCalls();
  buildMap();
  buildPanel();
  buildCurves();
  buildGraph();
  buildQuantizers();
  drawMap();
  selectFinding();
  if (!selection.layer) selectWorstCell();
  addEventListener("resize", drawMap);
}
