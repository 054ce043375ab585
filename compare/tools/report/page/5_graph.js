// The model from left to right, with the path that the divergence takes through it.
const NODE = { height: 38, gapX: 26, gapY: 16, longest: 34 };

// Gives each node a depth, and the first lane that no other node or passing edge has taken.
function placeNodes() {
  const nodes = new Map();
  for (const each of run.graph) {
    const node = { ...each, from: each.inputs.map((name) => nodes.get(name)), to: [] };
    node.depth = Math.max(-1, ...node.from.map((input) => input.depth)) + 1;
    for (const input of node.from) input.to.push(node);
    nodes.set(node.name, node);
  }
  const all = [...nodes.values()];
  // A weight's quantizer has no input; it stands just before the layer that uses it.
  const isSource = (node) => node !== all[0] && node.from.length === 0 && node.to.length > 0;
  for (const node of all.filter(isSource)) node.depth = Math.min(...node.to.map((n) => n.depth)) - 1;
  const taken = new Set();
  const claim = (first, last) => {
    const depths = Array.from({ length: last - first + 1 }, (_, i) => first + i);
    let lane = 0;
    while (depths.some((depth) => taken.has(`${depth} ${lane}`))) ++lane;
    for (const depth of depths) taken.add(`${depth} ${lane}`);
    return lane;
  };
  for (const node of [...all.filter((n) => !isSource(n)), ...all.filter(isSource)]) {
    node.lane = claim(node.depth, node.depth);
  }
  const edges = all.flatMap((to) => to.from.map((from) =>
    ({ from, to, lane: to.depth - from.depth > 1 ? claim(from.depth + 1, to.depth - 1) : null })));
  return { nodes, edges };
}

// A wrong gradient flows to the layers before; any other wrong value, to those after.
function reachedFrom(origin) {
  const backward = ["backward", "sum"].includes(run.finding?.phase);
  const reached = new Set(origin ? [origin] : []);
  for (const node of reached) for (const next of backward ? node.from : node.to) reached.add(next);
  return { reached, backward };
}

function drawGraph() {
  const { nodes, edges } = placeNodes();
  const origin = nodes.get(run.finding?.layer), { reached, backward } = reachedFrom(origin);
  const clip = (text) => (text.length > NODE.longest ? `…${text.slice(1 - NODE.longest)}` : text);
  const widths = [], lefts = [4];
  for (const { depth, name, op } of nodes.values()) {
    widths[depth] = Math.max(widths[depth] ?? 0, 7 * clip(name).length + 20, 6.2 * op.length + 28);
  }
  for (const width of widths) lefts.push(lefts.at(-1) + (width ?? 0) + NODE.gapX);
  const middle = (lane) => 20 + lane * (NODE.height + NODE.gapY) + NODE.height / 2;
  const lanes = Math.max(...[...nodes.values(), ...edges].map(({ lane }) => lane ?? 0));
  const picture = svg("svg", { width: lefts.at(-1), height: middle(lanes) + NODE.height });

  for (const { from, to, lane } of edges) {
    const bend = (x, y0, y1) => `C${x - 13} ${y0} ${x - 13} ${y1} ${x} ${y1}`;
    const [start, via, end] = [from.lane, lane ?? to.lane, to.lane].map(middle);
    let d = `M${lefts[from.depth] + widths[from.depth]} ${start}`;
    d += bend(lefts[from.depth + 1], start, via);
    if (lane !== null) d += `H${lefts[to.depth] - NODE.gapX}${bend(lefts[to.depth], via, end)}`;
    picture.append(svg("path", { class: reached.has(from) && reached.has(to) ? "edge reached" : "edge", d }));
  }
  for (const node of nodes.values()) {
    const width = widths[node.depth], x = width / 2;
    const open = () => {
      select(layers.get(node.name), selection.column);
      byId("map").focus();
    };
    const state = node === origin ? " origin" : reached.has(node) ? " reached" : "";
    node.element = svg("g", {
      class: `node${state}`,
      transform: `translate(${lefts[node.depth]} ${middle(node.lane) - NODE.height / 2})`,
      onclick: open,
    }, svg("title", {}, `${node.name}\n${node.settings || node.op}`),
    svg("rect", { width, height: NODE.height, rx: node.quantizer ? 19 : 4 }),
    svg("text", { class: "name", x, y: 16 }, clip(node.name)), svg("text", { x, y: 30 }, node.op),
    node === origin && svg("text", { class: "flag", x, y: -5 }, "✕ starts here"));
    picture.append(node.element);
  }
  fill(byId("graph"), { tabindex: 0, role: "img", "aria-label": "The model's graph" }, [picture]);
  byId("graph-note").textContent = "Rounded boxes are quantizers. " + (origin
    ? `Dashed boxes are the layers ${backward ? "before it, which its gradient reaches"
      : "after it, which its output reaches"}. ` : "") + "A click opens a layer in the map.";
  selection.listeners.push(() => {
    for (const node of nodes.values()) {
      const picked = node.name === selection.layer.name;
      if (picked && !node.element.classList.contains("picked")) {
        const centre = lefts[node.depth] + widths[node.depth] / 2;
        byId("graph").scrollLeft = centre - byId("graph").clientWidth / 2;
      }
      node.element.classList.toggle("picked", picked);
    }
  });
}

function buildGraph() {
  if (run.graph) return drawGraph();
  if (run.modules.length > 0) return drawTree();
  byId("graph-note").textContent =
    "These dumps share no graph. The map lists their layers in the order they were recorded.";
}
