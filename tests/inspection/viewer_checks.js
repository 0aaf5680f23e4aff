// Checks of geometry, which test_viewer.py runs in the page.

// Walks along the edges as they are drawn.
function pointsBehindBoxes() {
  const path = document.querySelector(".edges"), toScreen = path.getScreenCTM();
  const boxes = [...document.querySelectorAll(".node rect")].map(each => each.getBoundingClientRect());
  const points = Array.from({ length: path.getTotalLength() / 8 }, (_, at) => path.getPointAtLength(8 * at));
  return points.map(point => point.matrixTransform(toScreen)).filter(({ x, y }) =>
    boxes.some(box => x > box.left && x < box.right && y > box.top + 1 && y < box.bottom - 1)).length;
}

// Covers the whole layout, also what is out of view.
function layoutFaults() {
  const { boxes, edges, frames, boxOf } = canvas.layout, faults = [];
  const meets = ([x1, y1], [x2, y2], { x, y, width, height }) =>
    Math.max(x1, x2) > x + 0.1 && Math.min(x1, x2) < x + width - 0.1 &&
    Math.max(y1, y2) > y + 0.1 && Math.min(y1, y2) < y + height - 0.1;
  const touches = ([x, y], box, side) => Math.abs(y - box.y - side) < 0.1 && x > box.x && x < box.x + box.width;
  const holdersOf = box => box.holder ? [box.holder, ...holdersOf(box.holder)] : [];
  const bodiesRound = box => frames.filter(frame => frame.kind === "body" && contains(frame, { ...box, ...box.extent }));
  for (const edge of edges) {
    const { from, to, points } = edge;
    if (!touches(points[0], from, from.extent.height) || !touches(points.at(-1), to, 0)) faults.push("loose edge");
    for (let at = 1; at < points.length; at++)
      if (boxes.some(box => meets(points[at - 1], points[at], box))) faults.push("edge behind a box");
    for (const block of frames.filter(frame => frame.kind === "block" && !holdersOf(from).includes(frame.holder)))
      if (points.slice(1).some((point, at) => meets(points[at], point, block))) faults.push("edge through a block");
    if (from.holder && !bodiesRound(from).every(body => contains(body, edge))) faults.push("edge leaves a body");
  }
  for (const box of boxes) {
    const covers = other => meets([box.x, box.y], [box.x + box.width, box.y + box.height], other);
    if (boxes.filter(covers).length > 1) faults.push("boxes overlap");
    const chain = [box, ...holdersOf(box)].reverse(), round = kind => frames.filter(frame => frame.kind === kind && covers(frame));
    const agree = (found, wanted) => found.length === wanted.length && found.every((each, at) => each === wanted[at]);
    if (!agree(round("repeat").map(frame => frame.repeat), chain.flatMap(each => each.repeat ?? []))) faults.push("wrong frame");
    if (!agree(round("block").map(frame => frame.holder), chain.filter(each => each.extent !== BOX))) faults.push("wrong block");
    const labels = chain.slice(1).map(each => graph.nodes[each.members[0]].scope.label);
    if (!agree(bodiesRound(box).map(frame => frame.label), labels)) faults.push("wrong body");
  }
  const drawn = new Set(edges.map(({ from, to }) => `${from.number} ${to.number}`));
  for (const [from, to] of graph.edges.map(ends => ends.map(index => boxOf[index])))
    if (!drawn.has(`${from.number} ${to.number}`) && !(from.repeat?.isFolded && from.repeat === to.repeat))
      faults.push("missing edge");
  return faults;
}
