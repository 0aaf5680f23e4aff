// What is folded, selected and picked out. Every change ends in `refresh`, so no part of the page goes stale.

function titleOf({ role, operator, label }) {
  const fused = fusedOperators(operator)?.flatMap(({ names }) => names.map((name) => name.replace(/^\w+::|\.\w+$/g, "")));
  return role ?? (fused ? [...new Set(fused)].join(", ") : operator) ?? label;
}

function noteOf(node) {
  if (node.bodies && node.where) return node.where.split("/").at(-1);
  if (node.operator && node.operator !== node.label) return node.label;
  if (node.grid) return `grid ${node.grid.join("×")}`;
  return node.nbytes ? counted(node.nbytes, "byte") : "";
}

class Viewer {
  selected = null;
  matches = null;

  constructor(graph) {
    this.graph = graph;
    this.repeats = graph.scopes.flatMap((scope) => (scope.repeats = findRepeats(scope)));
    this.kinds = new Set(graph.nodes.map((node) => node.kind));
    this.canvas = new Canvas(byId("graph"), this);
    this.isByTime = graph.isTimed;
    this.showsCriticalPath = false;
  }

  selectedBox() {
    return this.canvas.layout.boxOf[this.selected];
  }

  ofBox(box) {
    const node = this.graph.nodes[box.members[0]], { matches } = this;
    return {
      colour: this.isByTime ? heatColour(box.time / (this.longest || 1)) : kindColour(node.kind),
      title: titleOf(node),
      note: noteOf(node),
      figure: node.time_us === undefined ? "" : `${box.members.length > 1 ? "Σ " : ""}${microseconds(box.time)}`,
      remark: box.lines.size > 1 ? counted(box.lines.size, "line") : "",
      isCritical: this.showsCriticalPath && Boolean(box.criticalNext),
      isDimmed: matches !== null && !box.members.some((index) => matches.has(index)),
    };
  }

  ofEdge({ from, to }) {
    if (this.showsCriticalPath && from.criticalNext?.has(to)) return "critical";
    return [from, to].includes(this.selectedBox()) ? "selected" : "plain";
  }

  arrange() {
    const { graph, canvas } = this;
    canvas.layout = layOut(graph, canvas.svg.clientWidth / canvas.svg.clientHeight || 1);
    const { boxes, boxOf } = canvas.layout;
    for (const box of boxes) {
      box.nodes = box.members.map((index) => graph.nodes[index]);
      box.time = box.nodes.reduce((sum, node) => sum + (node.time_us ?? 0), 0);
      box.lines = groupBy(box.nodes, (node) => node.where);
    }
    this.longest = most(boxes, (box) => box.time);
    for (const chain of graph.critical)
      chain.forEach((index, at) => (boxOf[index].criticalNext ??= new Set()).add(boxOf[chain[at + 1]]));
    this.refresh();
  }

  refresh() {
    const { graph, matches, selected, kinds, longest, isByTime } = this;
    // Only the repeats in the picture count. A folded one hides those inside its later repetitions.
    const repeats = [...new Set(this.canvas.layout.frames.flatMap((frame) => frame.repeat ?? []))];
    const folded = repeats.filter((repeat) => repeat.isFolded).length;
    byId("fold").disabled = !repeats.length;
    byId("fold").checked = folded > 0 && folded === repeats.length;
    byId("fold").indeterminate = folded > 0 && folded < repeats.length;
    byId("heat").checked = isByTime;
    byId("critical").checked = this.showsCriticalPath;
    byId("matches").textContent = matches?.status(selected) ?? "";
    byId("previous").disabled = byId("next").disabled = !matches?.found.length;
    showDetails(graph.nodes[selected], this.selectedBox(), (index) => this.goTo(index));
    showLegend({ kinds, longest, isByTime, hasSums: graph.isTimed && folded, hasCriticalPath: this.showsCriticalPath });
    this.canvas.redraw();
  }

  change(state) {
    Object.assign(this, state);
    this.refresh();
  }

  pickOut(found) {
    this.change({ matches: found && new Matches(this.graph, found) });
  }

  // Of a folded box's nodes, the one that is selected already, or else the first match.
  selectBox({ members }) {
    if (members.includes(this.selected)) return;
    this.change({ selected: members.find((index) => this.matches?.has(index)) ?? members[0] });
  }

  goTo(index) {
    if (index === undefined) return;
    this.change({ selected: index });
    this.canvas.reveal(this.selectedBox());
  }

  stepMatch(direction) {
    this.goTo(this.matches?.from(this.selected, direction));
  }

  stepBox(direction) {
    const { boxes } = this.canvas.layout, number = this.selectedBox()?.number ?? (direction > 0 ? -1 : 0);
    this.goTo(boxes.at((number + direction) % boxes.length)?.members[0]);
  }

  foldAll(isFolded) {
    for (const repeat of this.repeats) repeat.isFolded = isFolded;
    this.open();
  }

  open() {
    this.arrange();
    this.canvas.open();
    if (this.selectedBox()) this.canvas.reveal(this.selectedBox());
  }

  // A window may get its size after the page has loaded. A view that the user chose is kept, unless it is now blank.
  resized() {
    if (this.canvas.isMoved) this.canvas.leaveBlankSpace();
    else this.open();
  }

  // The node `anchor` keeps its place on the screen, unless everything now fits.
  toggleFold(repeat, anchor = repeat.scope.order[repeat.start]) {
    const { canvas } = this, before = canvas.layout.boxOf[anchor];
    repeat.isFolded = !repeat.isFolded;
    this.arrange();
    const after = canvas.layout.boxOf[anchor];
    if (canvas.fittingScale >= LEAST_READABLE) canvas.fit();
    else canvas.pan((before.x - after.x) * canvas.scale, (before.y - after.y) * canvas.scale);
    canvas.reveal(after);
  }
}
