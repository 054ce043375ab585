// A check's modules as a tree, in running order. A branch is built when it is first opened, which
// keeps a model of a thousand modules quick.
const ROOT = "(model)", OPEN_UP_TO = 40;

function readTree() {
  const nodes = new Map([[ROOT, { path: ROOT, name: ROOT, kind: "", children: [], size: 1 }]]);
  for (const [path, kind] of run.modules) {
    if (nodes.has(path)) {
      nodes.get(path).kind = kind;
      continue;
    }
    let outer = path;
    do outer = outer.slice(0, Math.max(0, outer.lastIndexOf("."))); while (outer && !nodes.has(outer));
    const parent = nodes.get(outer || ROOT);
    const node = { path, name: outer ? path.slice(outer.length + 1) : path, kind, parent, children: [], size: 1 };
    nodes.set(path, node);
    parent.children.push(node);
    for (let above = parent; above; above = above.parent) ++above.size;
  }
  return nodes;
}

function treeItem(node, towardsFinding, allOpen) {
  const isOrigin = node.path === run.finding?.layer;
  const onclick = (event) => {
    event.preventDefault();
    select(layers.get(node.path), selection.column);
    byId("map").focus();
  };
  const label = [
    layers.has(node.path) ? html("button", { type: "button", onclick }, nameOf(node.name)) : nameOf(node.name),
    html("span", { class: "note" }, ` ${node.kind}`, node.size > 2 && `, ${node.size - 1} modules`),
    isOrigin && html("span", { class: "standing failing" }, " ✕ starts here", run.finding.op && `: ${run.finding.op}`),
  ];
  const style = { class: isOrigin ? "module origin" : "module" };
  if (node.children.length === 0) return html("div", style, label);
  const branch = html("details", {}, html("summary", style, label));
  const build = () => {
    if (branch.children.length > 1) return;
    fill(branch, {}, node.children.map((child) => treeItem(child, towardsFinding, allOpen)));
  };
  branch.addEventListener("toggle", build);
  branch.open = allOpen || !node.parent || towardsFinding.has(node);
  if (branch.open) build();
  return branch;
}

function drawTree() {
  const nodes = readTree(), towardsFinding = new Set();
  for (let node = nodes.get(run.finding?.layer); node; node = node.parent) towardsFinding.add(node);
  const box = html("div", { id: "tree" }, treeItem(nodes.get(ROOT), towardsFinding, nodes.size <= OPEN_UP_TO));
  byId("graph").append(box);
  const origin = box.querySelector(".origin");
  if (origin) box.scrollTop = origin.offsetTop - box.clientHeight / 2;
  byId("graph-note").textContent = "The modules in running order. A click on a name opens it in the map.";
}
