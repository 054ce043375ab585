// Elements, numbers and charts.
const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child || child === 0) element.append(child);
  return element;
}

function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const nameOf = (text) => html("span", { class: "name" }, text);
const note = (...text) => html("p", { class: "note" }, text);

function table(heads, rows) {
  const row = (tag, cells) => html("tr", {}, cells.map((cell) => html(tag, {}, cell)));
  return html("table", {}, html("thead", {}, row("th", heads)),
    html("tbody", {}, rows.map((cells) => row("td", cells))));
}

function short(value, digits = 3) {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  const rounded = Number(value.toPrecision(digits)), size = Math.abs(rounded);
  return size !== 0 && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

function stepsText(column) {
  const { first, last, mode } = columns[column];
  return `${first === last ? `step ${first}` : `steps ${first} to ${last}`} (${mode})`;
}

// Round numbers that cover a range, about `count` of them.
function ticks(low, high, count, least = 0) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, [1, 2, 5, 10].map((m) => m * power).find((each) => each >= rough));
  if (!(gap > 0)) return [low];
  const first = Math.ceil(low / gap);
  return Array.from({ length: count + 1 }, (_, i) => (first + i) * gap).filter((x) => x <= high);
}

// The sides differ in dash and marker as well as in colour.
function sideKey(texts = []) {
  return html("div", { class: "key" }, run.sides.map((side, index) => html("span", {},
    svg("svg", { width: 22, height: 8, "aria-hidden": "true" },
      svg("path", { class: `side${index}`, d: "M0 4h22" })),
    nameOf(side), texts[index] && ` ${texts[index]}`)));
}

// A frame with axes. It returns the picture and the scales to draw in it with.
function plot(label, width, [left, right], [low, high], wholeX) {
  const height = 124, margin = { left: 54, right: 14, top: 8, bottom: 18 };
  const scale = (from, to, start, end) => (value) =>
    to > from ? start + ((value - from) / (to - from)) * (end - start) : (start + end) / 2;
  const x = scale(left, right, margin.left, width - margin.right);
  const y = scale(low, high, height - margin.bottom, margin.top);
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label });
  for (const tick of ticks(low, high, 5)) {
    picture.append(
      svg("path", { class: "rule", d: `M${margin.left} ${y(tick)}H${width - margin.right}` }),
      svg("text", { x: margin.left - 6, y: y(tick) + 4, "text-anchor": "end" }, short(tick, 5)));
  }
  for (const tick of ticks(left, right, 5, wholeX ? 1 : 0)) {
    picture.append(svg("text", { x: x(tick), y: height - 3, "text-anchor": "middle" },
      wholeX ? String(tick) : short(tick, 4)));
  }
  const upright = (at, style) =>
    svg("path", { class: style, d: `M${x(at)} ${margin.top - 4}V${height - margin.bottom}` });
  return { picture, x, y, upright };
}

function curveChart(series, width, title = series.key) {
  const curves = series.curves();
  const finite = curves.flatMap((curve) => [...curve.values()]).filter(Number.isFinite);
  if (finite.length === 0) return null;
  const { picture, x, y, upright } = plot(`${series.key} by step`, width,
    [columns[0].first, columns.at(-1).last], [Math.min(...finite), Math.max(...finite)], true);
  if (run.finding) picture.append(upright(run.finding.step, "found"));
  if (selection.column !== findingColumn) {
    picture.append(upright(columns[selection.column].first, "cursor"));
  }
  curves.forEach((curve, side) => {
    let path = "", pen = "M";
    for (const [column, value] of curve) {
      if (!Number.isFinite(value)) {
        pen = "M";
        continue;
      }
      const [px, py] = [x(columns[column].first), y(value)].map((n) => Number(n.toFixed(1)));
      path += `${pen}${px} ${py}`;
      pen = "L";
      if (column !== selection.column && curve.size > 3) continue;
      const style = `side${side} dot`;
      picture.append(side === 0 ? svg("circle", { class: style, cx: px, cy: py, r: 4 })
        : svg("path", { class: style, d: `M${px - 4} ${py - 4}l8 8m0 -8l-8 8` }));
    }
    picture.append(svg("path", { class: `side${side}${curve.size > 200 ? " dense" : ""}`, d: path }));
  });
  const values = curves.map((curve) =>
    curve.has(selection.column) ? short(curve.get(selection.column), 7) : "");
  const what = series.summary === "value" ? "" : `, ${series.summary}`;
  return html("figure", { class: "curve" },
    html("figcaption", {}, nameOf(title), what, " by step"), picture, sideKey(values));
}

function histogram(tensor, sides, width) {
  const counts = sides.map((side) => side?.bins ?? []);
  if (counts.every((bins) => bins.length < 2)) return null;
  const [low, high] = [tensor.low, tensor.high].map(parseNumber);
  if (!Number.isFinite((high - low) * counts[0].length)) return note("The range is too wide to draw.");
  const { picture, x, y } = plot(`Histogram of ${tensor.key}`, width, [low, high],
    [0, Math.max(4, ...counts.flat())], false);
  counts.forEach((bins, side) => {
    const edge = (i) => x(low + ((high - low) * i) / bins.length);
    const outline = bins.map((count, i) => `V${y(count)}H${edge(i + 1)}`).join("");
    picture.append(svg("path", { class: `side${side} area`, d: `M${x(low)} ${y(0)}${outline}V${y(0)}` }));
  });
  return html("figure", { class: "histogram" }, picture, sideKey());
}
