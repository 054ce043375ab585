// The calls around the finding, the source of those to blame, and the trail that leads to them.
function callCell(call) {
  if (!call) return html("span", { class: "note" }, "no such call");
  return html("div", { title: call.text }, nameOf(call.op),
    call.kernel && html("span", { class: "note" }, " in ", nameOf(call.kernel)),
    call.source && html("div", { class: "note" }, nameOf(call.source), " ", html("code", {}, call.code)));
}

function sourceFigure(call, side) {
  const lines = call.around.map(([number, text]) =>
    html(number === call.line ? "mark" : "span", {}, `${String(number).padStart(4)}  ${text}\n`));
  return html("figure", {}, html("figcaption", {}, nameOf(side), ", ", nameOf(call.source)),
    html("pre", {}, lines));
}

function buildCalls() {
  byId("calls-section").hidden = byId("calls-link").hidden = !run.calls;
  if (!run.calls) return;
  const { title, trail, stops, kernels } = run.calls;
  const blamed = stops.filter((stop) => stop.blamed);
  const sources = run.sides.map((side, index) => {
    const call = blamed.map((stop) => stop.sides[index]).find((each) => each?.around.length > 0);
    return call && sourceFigure(call, side);
  });
  const list = table(["", "layer", "stage", ...run.sides.map(nameOf)], stops.map((stop) =>
    [stop.blamed ? "✕" : "", nameOf(stop.layer), stop.stage, ...stop.sides.map(callCell)]));
  stops.forEach((stop, index) => list.tBodies[0].rows[index].classList.toggle("blamed", stop.blamed));
  fill(byId("calls"), {}, [
    html("div", { class: "sources" }, sources),
    html("h3", {}, "The trail back from ", nameOf(title)),
    html("dl", {}, trail.map(([label, text]) => [html("dt", {}, label), html("dd", {}, text)])),
    html("h3", {}, "In running order"),
    list,
    kernels.map(([name, code]) =>
      html("details", {}, html("summary", {}, "The generated code of ", nameOf(name)), html("pre", {}, code))),
  ]);
}
