// The run as page_data.cc wrote it, decoded. Names are the user's text: they only ever become
// text nodes, and keys of a Map.
const run = JSON.parse(document.getElementById("data").textContent);

// The letters of comparer.h, from best to worst, and two that only the page knows.
const NOT_STORED = " ", NOT_RUN = "-", FUSED = "a", EQUAL = "b", WITHIN = "c", UNJUDGED = "d";
const SHOWN = "_", FOLLOWS = "e", ACCEPTED = "f", OVER = "g", MISMATCHED = "h", WRONG = "i";
const STANDINGS = new Map([
  [EQUAL, "equal"],
  [WITHIN, "within tolerance"],
  [OVER, "over tolerance"],
  [MISMATCHED, "missing or of another shape"],
  [WRONG, "both wrong by the referee"],
  [ACCEPTED, "accepted difference"],
  [FOLLOWS, "differs after the finding"],
  [UNJUDGED, "differs, no tolerance known"],
  [SHOWN, "differs, not compared"],
  [FUSED, "fused away"],
  [NOT_RUN, "not run"],
  [NOT_STORED, "not stored"],
]);

const columns = run.columns.map(([first, last, mode]) => ({ first, last, mode }));
const columnOf = (step) => columns.findIndex((column) => step <= column.last);
const findingColumn = run.finding ? columnOf(run.finding.step) : -1;

function parseNumber(text) {
  return text === "inf" ? Infinity : text === "-inf" ? -Infinity : Number(text ?? NaN);
}

function decodeBytes(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; ++i) bytes[i] = text.charCodeAt(i);
  return bytes;
}

// One tensor over all the columns.
class Series {
  constructor(packed) {
    Object.assign(this, { key: packed.key, phase: packed.phase, summary: packed.summary, packed });
    this.trainsOnly = ["backward", "sum", "optimizer"].includes(this.phase);
    this.ratios = new Float32Array(columns.length);
    const levels = decodeBytes(packed.ratios ?? "");
    if (levels.length === 0) return;
    this.eachStored((column, index) => {
      if (levels[index]) this.ratios[column] = 10 ** ((levels[index] - 160) / 20);
    });
  }

  eachStored(visit) {
    const { standings = "", first } = this.packed;
    for (let i = 0, index = 0; i < standings.length; ++i) {
      if (standings[i] !== NOT_STORED) visit(first + i, index++, standings[i]);
    }
  }

  standing(column) {
    const stored = this.packed.standings?.[column - this.packed.first] ?? NOT_STORED;
    if (stored !== NOT_STORED) return stored;
    return this.trainsOnly && columns[column].mode === "eval" ? NOT_RUN : NOT_STORED;
  }

  // For each side, a Map from column to summary.
  curves() {
    const { summaries = [] } = this.packed;
    return [summaries[0], summaries.at(-1)].map((base64) => {
      const floats = new DataView(decodeBytes(base64 ?? "").buffer);
      const curve = new Map();
      this.eachStored((column, index) => {
        if (this.standing(column) === FUSED) return;
        curve.set(column, floats.getFloat32(floats.byteLength === 4 ? 0 : 4 * index, true));
      });
      return curve;
    });
  }
}

const PHASES = ["observe", "forward", "backward", "sum", "optimizer", "start", "end"];

function isWorse(standing, ratio, than) {
  return standing === than.standing ? ratio > than.ratio : standing > than.standing;
}

class Layer {
  series = [];

  constructor(name) {
    this.name = name;
  }

  // Sets `cells`: for each column, the worst of the tensors that are stored.
  findWorst() {
    this.cells = new Array(columns.length).fill({ standing: NOT_STORED, ratio: 0, series: null });
    for (const series of this.series) {
      series.eachStored((column, _, standing) => {
        const ratio = series.ratios[column];
        if (isWorse(standing, ratio, this.cells[column])) {
          this.cells[column] = { standing, ratio, series };
        }
      });
    }
  }
}

function readLayers() {
  const inOrder = run.graph?.map((node) => node.name) ?? run.modules.map(([path]) => path);
  const layers = new Map(inOrder.map((name) => [name, new Layer(name)]));
  const known = new Set(run.series.map(({ key }) => key));
  const all = [...run.series];
  // Tensors that only a replay gave have no history, but can be looked at.
  for (const { key, layer, phase } of run.snapshots.flatMap((snapshot) => snapshot.tensors)) {
    if (!known.has(key)) all.push({ key, layer, phase });
    known.add(key);
  }
  for (const packed of all) {
    if (!layers.has(packed.layer)) layers.set(packed.layer, new Layer(packed.layer));
    layers.get(packed.layer).series.push(new Series(packed));
  }
  for (const layer of layers.values()) {
    if (!run.graph && layer.series.length === 0 && layer.name !== run.finding?.layer) layers.delete(layer.name);
    layer.series.sort((a, b) => PHASES.indexOf(a.phase) - PHASES.indexOf(b.phase));
    layer.findWorst();
  }
  return layers;
}

const layers = readLayers();

// What is picked. Each part of the page redraws itself when that changes.
const selection = { layer: null, column: 0, series: null, listeners: [] };

function select(layer, column, series = null) {
  if (!layer || columns.length === 0) return;
  column = Math.max(0, Math.min(columns.length - 1, column));
  series ??= layer.cells[column].series ?? layer.series[0] ?? null;
  Object.assign(selection, { layer, column, series });
  for (const listener of selection.listeners) listener();
}

function selectFinding() {
  const layer = layers.get(run.finding?.layer);
  if (layer) select(layer, findingColumn, layer.series.find((series) => series.packed.finding));
}
