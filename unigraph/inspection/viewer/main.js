// Ties the controls and the keys to the viewer.

const ZOOM_STEP = 1.25, PAN_STEP = 80;

const graph = readGraph(byId("data").textContent);
const viewer = new Viewer(graph), { canvas } = viewer;
const on = (id, type, listener) => byId(id).addEventListener(type, listener);

const table = new KernelTable(byId("kernels"), graph, (members) => {
  holdDetailsHeight();
  byId("search").value = "";
  viewer.pickOut(members);
  viewer.goTo(members?.[0]);
});

// A narrow window has room for one pane.
function showPane(name) {
  releaseDetailsHeight();
  document.body.dataset.pane = name;
  for (const each of ["node", "kernels"]) byId(`show-${each}`).ariaPressed = each === name;
}

function search() {
  table.mark(null);
  viewer.pickOut(findNodes(graph, byId("search").value));
}

function stepMatch(direction) {
  viewer.stepMatch(direction);
  if (viewer.selectedBox()) showPane("node");
}

function stepBox(direction) {
  viewer.stepBox(direction);
  showPane("node");
}

function foldSelected() {
  let box = viewer.selectedBox();
  while (box && !box.repeat) box = box.holder;
  if (box) viewer.toggleFold(box.repeat, viewer.selected);
}

function clear() {
  byId("search").value = "";
  search();
  viewer.change({ selected: null });
}

const PAGE_KEYS = {
  "+": () => canvas.zoom(ZOOM_STEP),
  "=": () => canvas.zoom(ZOOM_STEP),
  "-": () => canvas.zoom(1 / ZOOM_STEP),
  "/": () => byId("search").select(),
  f: () => canvas.fit(),
  n: () => stepBox(1),
  p: () => stepBox(-1),
  u: foldSelected,
  Enter: (event) => stepMatch(event.shiftKey ? -1 : 1),
  Escape: clear,
  ArrowLeft: () => canvas.pan(PAN_STEP, 0),
  ArrowRight: () => canvas.pan(-PAN_STEP, 0),
  ArrowUp: () => canvas.pan(0, PAN_STEP),
  ArrowDown: () => canvas.pan(0, -PAN_STEP),
};
listenForKeys(PAGE_KEYS, { Enter: PAGE_KEYS.Enter, Escape: () => byId("graph").focus() });
listenForGestures(canvas, (shape) => {
  if (!shape.members) return viewer.toggleFold(shape.repeat);
  viewer.selectBox(shape);
  showPane("node");
});
addEventListener("resize", () => viewer.resized());
on("search", "input", search);
on("previous", "click", () => stepMatch(-1));
on("next", "click", () => stepMatch(1));
on("fold", "change", ({ target }) => viewer.foldAll(target.checked));
on("heat", "change", ({ target }) => viewer.change({ isByTime: target.checked }));
on("critical", "change", ({ target }) => viewer.change({ showsCriticalPath: target.checked }));
on("zoom-in", "click", PAGE_KEYS["+"]);
on("zoom-out", "click", PAGE_KEYS["-"]);
on("fit", "click", PAGE_KEYS.f);
on("show-node", "click", () => showPane("node"));
on("show-kernels", "click", () => showPane("kernels"));

byId("title").textContent = byId("title").title = graph.title;
for (const line of graph.headlines) htmlElement("li", byId("headlines"), line);
byId("heat").disabled = !graph.isTimed;
if (!graph.isTimed) byId("heat").parentNode.title = "Dump a profile() to have times.";
showPane("kernels");
watchDetailsOverflow();
viewer.foldAll(true);
canvas.draw();
