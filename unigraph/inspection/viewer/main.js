// Ties the controls, the canvas and the panel together.

const graph = JSON.parse(byId("data").textContent);
for (const node of graph.nodes) {
  const [fullName, shortName] = graph.names[node.name];
  Object.assign(node, { fullName, label: node.kind === "kernel" ? shortName : `${node.kind} ${shortName}`.trim() });
}
const repeats = findRepeats(graph.nodes, graph.order), critical = new Set(graph.critical);
let selected, matches = null, longest = 0;

function heatColour(time) {
  const heat = Math.round(12 * Math.sqrt(time / (longest || 1))) / 12;
  return `hsl(${48 - 42 * heat} 95% ${96 - 30 * heat}%)`;
}

function look(box) {
  const node = graph.nodes[box.members[0]], isTimed = node.time_us !== undefined;
  const sizes = node.grid ? `grid ${node.grid.join("\u00D7")}` : node.nbytes ? `${node.nbytes} bytes` : "";
  const inside = node.parent !== undefined && `in body ${node.body ?? 0} of node ${node.parent}`;
  return {
    colour: byId("heat").checked ? heatColour(box.time) : KIND_COLOURS.get(node.kind) ?? "#e5e7eb",
    title: node.operator ?? node.label,
    note: inside || (node.operator && node.operator !== node.label ? node.label : sizes),
    figure: isTimed ? `${microseconds(box.time)} \u00B5s` : "",
    isCritical: byId("critical").checked && box.isCritical,
    isSelected: box === canvas.layout.boxOf[selected],
    isDimmed: matches !== null && !box.members.some((index) => matches.has(index)),
  };
}

function arrange() {
  const { clientWidth, clientHeight } = canvas.svg;
  canvas.layout = layOut(graph, repeats, clientWidth / clientHeight || 1);
  longest = 0;
  for (const box of canvas.layout.boxes) {
    box.time = box.members.reduce((sum, index) => sum + (graph.nodes[index].time_us ?? 0), 0);
    box.isCritical = box.members.some((index) => critical.has(index));
    longest = Math.max(longest, box.time);
  }
  canvas.fit(LEAST_READABLE);
  canvas.draw();
}

function select(index) {
  selected = index;
  showDetails(graph.nodes[index], index, canvas.layout.boxOf[index].members.length);
  canvas.redraw();
}

function search() {
  const query = byId("search").value.trim().toLowerCase();
  const has = (text) => text?.toLowerCase().includes(query);
  const named = graph.names.map(([name]) => has(name));
  const isMatch = (node) => named[node.name] || [node.label, node.operator, node.file && `${node.file}:${node.line}`].some(has);
  matches = query ? new Set(graph.order.filter((index) => isMatch(graph.nodes[index]))) : null;
  byId("matches").textContent = matches ? `${matches.size} found` : "";
  canvas.redraw();
}

function goToNextMatch() {
  const { boxes, boxOf } = canvas.layout, after = boxOf[selected]?.number ?? -1;
  const found = boxes.filter((box) => box.members.some((index) => matches?.has(index)));
  const next = found.find((box) => box.number > after) ?? found[0];
  if (next) select(next.members.find((index) => matches.has(index))), canvas.reveal(next);
}

const canvas = new Canvas(byId("graph"), look, (target) => {
  if (target.members) return select(target.members[0]);
  target.isFolded = !target.isFolded;
  arrange();
  canvas.reveal(canvas.layout.boxOf[graph.order[target.start]]);
});

byId("title").textContent = graph.title;
for (const line of graph.headlines) htmlElement("li", byId("headlines"), line);
Object.assign(byId("heat"), { checked: graph.isTimed, disabled: !graph.isTimed });
byId("heat").parentNode.title = graph.isTimed ? "" : "Dump a profile() to have times.";
byId("heat").onchange = byId("critical").onchange = () => canvas.redraw();
byId("fold").onchange = ({ target }) => (repeats.forEach((each) => (each.isFolded = target.checked)), arrange());
byId("fit").onclick = () => canvas.fit();
byId("search").oninput = search;
byId("search").onkeydown = ({ key }) => key === "Enter" && goToNextMatch();
showKernels(graph, (label) => ((byId("search").value = label), search(), goToNextMatch()));
arrange();
