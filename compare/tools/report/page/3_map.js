// The layer × step map. Each standing has a shape of its own, so it reads without colour.
const ROW_HEIGHT = 18, ZOOMED_COLUMNS = 40, WIDEST_CELL = 56;
const map = { rows: [], first: 0, count: columns.length, colors: {} };

function context(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d", { willReadFrequently: true }); // No GPU surface for each row.
  pen.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(pen, { textAlign: "center", font: "bold 12px sans-serif" });
}

function paintCell(pen, x, width, { standing, ratio }) {
  const { colors } = map, height = ROW_HEIGHT - 1;
  const box = (color, top = 0) => {
    pen.fillStyle = color;
    pen.fillRect(x, top, width, height - top);
  };
  const sign = (text, color) => {
    pen.fillStyle = color;
    if (width >= 8) pen.fillText(text, x + width / 2, 13);
    else pen.fillRect(x, 7, width, 3);
  };
  if (standing === EQUAL || standing === WITHIN) {
    box(colors.ground);
    // From a ten-thousandth of the tolerance up to all of it.
    const share = Math.min(1, Math.max(0, 1 + Math.log10(ratio) / 4));
    box(colors.bar, height - (standing === EQUAL ? 1 : 3 + share * (height - 5)));
  } else if (standing >= OVER) {
    [x, width] = [Math.max(0, x + Math.min(0, width - 3)), Math.max(3, width)];
    box(colors.bad);
    sign(standing === OVER ? "✕" : standing === WRONG ? "!" : "≠", colors.card);
  } else if (standing === FUSED || standing === SHOWN) {
    box(colors.card);
    sign(standing === FUSED ? "f" : "·", colors.dim);
  } else if (standing !== NOT_STORED) {
    box(colors.warn);
    sign(standing === ACCEPTED ? "~" : standing === FOLLOWS ? "↓" : "?", colors.card);
  }
}

function drawRow(row) {
  const pen = context(row.canvas, map.width, ROW_HEIGHT), width = map.width / map.count;
  const left = (column) => (column - map.first) * width;
  const cells = row.cells.slice(map.first, map.first + map.count), gap = width > 6 ? 1 : 0;
  // Failures last, as they may be drawn wider than their column.
  for (const failing of [false, true]) {
    for (let first = 0, end = 1; first < cells.length; first = end++) {
      const cell = cells[first];
      if (cell.standing >= OVER !== failing) continue;
      // Narrow cells that are alike are painted as one.
      while (gap === 0 && cells[end]?.standing === cell.standing && cells[end].ratio === cell.ratio) ++end;
      paintCell(pen, first * width, (end - first) * width - gap, cell);
    }
  }
  row.drawn = true;
  if (row.layer !== selection.layer) return;
  const frame = Math.max(width, 7);
  const x = Math.min(map.width - frame, Math.max(0, left(selection.column) - (frame - width) / 2));
  Object.assign(pen, { strokeStyle: map.colors.text, lineWidth: 2 });
  pen.strokeRect(x + 1, 1, frame - 2, ROW_HEIGHT - 2);
}

// Rows are drawn as they come into view, which keeps a large model quick to open.
function drawRowsInView() {
  const { scrollTop, clientHeight } = byId("map"), first = Math.floor(scrollTop / ROW_HEIGHT);
  const shown = map.rows.filter((row) => !row.element.hidden);
  for (const row of shown.slice(Math.max(0, first - 2), first + clientHeight / ROW_HEIGHT + 4)) {
    if (!row.drawn) drawRow(row);
  }
}

function drawAxis() {
  const pen = context(byId("axis").querySelector("canvas"), map.width, 26);
  const width = map.width / map.count, shown = columns.slice(map.first, map.first + map.count);
  Object.assign(pen, { font: "11px sans-serif", fillStyle: map.colors.dim });
  shown.forEach(({ mode }, i) => {
    if (mode === "eval") pen.fillRect(i * width, 20, Math.max(1, width - 1), 4);
  });
  for (const i of ticks(0, map.count - 1, Math.ceil(map.width / 60), 1)) {
    const text = String(shown[i].first), half = pen.measureText(text).width / 2;
    pen.fillText(text, Math.min(map.width - half, Math.max(half, (i + 0.5) * width)), 13);
  }
}

function drawLegend() {
  const used = new Set();
  for (const { cells } of map.rows) for (const { standing } of cells) used.add(standing);
  const item = (text, count, paint) => {
    const canvas = html("canvas", { style: `width: ${count * 14}px`, "aria-hidden": "true" });
    paint(context(canvas, count * 14, ROW_HEIGHT));
    return html("li", {}, canvas, text);
  };
  const items = [...STANDINGS].filter(([standing]) => used.has(standing)).map(([standing, text]) => {
    const ratios = standing === WITHIN ? [1e-4, 1e-2, 1] : [0];
    return item(standing === WITHIN ? `${text}: 0.0001, 0.01, 1 × it` : text, ratios.length, (pen) =>
      ratios.forEach((ratio, i) => paintCell(pen, i * 14, 14, { standing, ratio })));
  });
  if (columns.some(({ mode }) => mode === "eval")) {
    items.push(item("eval step, on the axis", 1, (pen) => {
      pen.fillStyle = map.colors.card;
      pen.fillRect(0, 0, 14, ROW_HEIGHT);
      pen.fillStyle = map.colors.dim;
      pen.fillRect(0, 12, 14, 4);
    }));
  }
  byId("legend").replaceChildren(...items);
}

function drawMap() {
  const style = getComputedStyle(document.documentElement);
  for (const name of ["ground", "bar", "bad", "warn", "card", "dim", "text"]) {
    map.colors[name] = style.getPropertyValue(`--${name}`);
  }
  byId("map-section").style.setProperty("--map-width", `${map.count * WIDEST_CELL}px`);
  map.width = byId("axis").querySelector("canvas").clientWidth;
  drawAxis();
  drawLegend();
  for (const row of map.rows) row.drawn = false;
  drawRowsInView();
}

function zoom(on) {
  byId("zoom").setAttribute("aria-pressed", on);
  map.count = Math.min(columns.length, on ? ZOOMED_COLUMNS : Infinity);
  map.first = Math.max(0, Math.min(columns.length - map.count, selection.column - (map.count >> 1)));
  drawMap();
}

function showSelectionInMap() {
  if (selection.column < map.first || selection.column >= map.first + map.count) zoom(true);
  for (const row of map.rows) {
    const picked = row.layer === selection.layer;
    if (!picked && !row.element.classList.contains("picked")) continue;
    row.element.classList.toggle("picked", picked);
    drawRow(row);
    if (!picked) continue;
    if (row.element.hidden) filterRows((byId("filter").value = ""));
    const box = byId("map"), top = row.element.offsetTop - box.scrollTop;
    if (top < 0 || top + ROW_HEIGHT > box.clientHeight) box.scrollTop += top - box.clientHeight / 2;
  }
}

function filterRows(text) {
  for (const { element, layer } of map.rows) {
    element.hidden = !layer.name.toLowerCase().includes(text.toLowerCase());
  }
  drawRowsInView();
}

function onMapKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const shown = map.rows.filter((row) => !row.element.hidden).map((row) => row.layer);
  const down = (rows) => {
    const index = Math.max(0, Math.min(shown.length - 1, shown.indexOf(selection.layer) + rows));
    select(shown[index], selection.column);
  };
  const to = (column) => select(selection.layer, column, selection.series);
  const page = Math.ceil(map.count / 10);
  const action = new Map([
    ["arrowup", () => down(-1)],
    ["arrowdown", () => down(1)],
    ["arrowleft", () => to(selection.column - 1)],
    ["arrowright", () => to(selection.column + 1)],
    ["pageup", () => to(selection.column - page)],
    ["pagedown", () => to(selection.column + page)],
    ["home", () => to(0)],
    ["end", () => to(columns.length)],
    ["enter", () => byId("tensors").querySelector("[aria-pressed=true]")?.focus()],
    ["z", () => byId("zoom").click()],
    ["f", selectFinding],
  ]).get(event.key.toLowerCase());
  if (!action) return;
  event.preventDefault();
  action();
}

function mapNote() {
  const notes = ["A cell is the worst of the tensors that the dumps hold of that layer."];
  if (columns.length < run.steps) {
    notes.push(`A column is the worst of ${Math.ceil(run.steps / columns.length)} steps.`);
  }
  if (run.plannedSteps > run.steps) {
    notes.push(`The run ended after ${run.steps} of ${run.plannedSteps} steps; the rest were not run.`);
  }
  return notes.join(" ");
}

function buildMap() {
  let longest = 4;
  for (const layer of layers.values()) {
    const canvas = html("canvas", { width: 0 });
    const onclick = ({ clientX }) => {
      const box = canvas.getBoundingClientRect();
      const column = map.first + Math.floor(((clientX - box.left) / box.width) * map.count);
      select(layer, clientX < box.left || clientX >= box.right ? selection.column : column);
    };
    const element = html("div", { class: "row", onclick },
      html("span", { class: "label", title: layer.name }, layer.name), canvas);
    element.classList.toggle("origin", layer.name === run.finding?.layer);
    map.rows.push({ layer, element, canvas, cells: layer.cells });
    byId("map").append(element);
    longest = Math.max(longest, layer.name.length);
  }
  byId("map-section").style.setProperty("--label-width", `calc(${Math.min(longest, 36)}ch + 12px)`);
  byId("map-note").textContent = mapNote();
  byId("map").addEventListener("keydown", onMapKey);
  byId("map").addEventListener("scroll", drawRowsInView);
  byId("filter").addEventListener("input", ({ target }) => filterRows(target.value));
  byId("zoom").addEventListener("click", () => zoom(map.count === columns.length));
  byId("zoom").hidden = columns.length <= ZOOMED_COLUMNS;
  byId("to-finding").addEventListener("click", selectFinding);
  byId("to-finding").hidden = !run.finding;
  selection.listeners.push(showSelectionInMap);
}
