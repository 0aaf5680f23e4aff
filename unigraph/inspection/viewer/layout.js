"use strict";
// Folds repeated blocks, and places what is left in rows that wrap into columns.

const BOX = { width: 236, height: 34 };
const GAP = { lane: 12, row: 9, column: 44, caption: 22, frame: 7 };
const MOST_LANES = 8, MOST_TRIES = 48, LONGEST_BLOCK = 5000;

// Runs of nodes that repeat back to back. `start` is a place in `order`.
function findRepeats(nodes, order) {
  const known = new Map();
  const kinds = order.map((index) => {
    const { kind, name, grid, block, nbytes, operator, parent } = nodes[index];
    const key = [kind, name, grid, block, nbytes, operator, parent].join("|");
    if (!known.has(key)) known.set(key, known.size);
    return known.get(key);
  });
  const nextAlike = new Array(kinds.length), latest = [];
  for (let at = kinds.length - 1; at >= 0; at--) {
    nextAlike[at] = latest[kinds[at]];
    latest[kinds[at]] = at;
  }
  const repeats = [];
  for (let start = 0; start < kinds.length; ) {
    let best = { start, length: 1, count: 1 };
    let other = nextAlike[start];
    for (let tries = 0; other - start <= LONGEST_BLOCK && tries < MOST_TRIES; tries++) {
      const length = other - start;
      let same = 0;
      while (other + same < kinds.length && kinds[start + same] === kinds[other + same]) same++;
      const count = 1 + Math.floor(same / length);
      if (count > 1 && (count - 1) * length > (best.count - 1) * best.length) best = { start, length, count };
      other = nextAlike[other];
    }
    const isWorthIt = (best.count - 1) * best.length >= 3;
    if (isWorthIt) repeats.push({ ...best, isFolded: true });
    start += isWorthIt ? best.length * best.count : 1;
  }
  return repeats;
}

// A box stands for one node, or for the same node of each repetition of a folded block.
function makeBoxes(order, repeats) {
  const boxes = [], boxOf = new Array(order.length);
  const starting = new Map(repeats.map((repeat) => [repeat.start, repeat]));
  for (let at = 0; at < order.length; ) {
    const repeat = starting.get(at), span = repeat ? repeat.length * repeat.count : 1;
    const shown = repeat?.isFolded ? repeat.length : span, first = boxes.length;
    for (let offset = 0; offset < span; offset++) {
      if (offset < shown) boxes.push({ number: boxes.length, members: [], repeat, earlier: new Set() });
      const box = (boxOf[order[at + offset]] = boxes[first + (offset % shown)]);
      box.members.push(order[at + offset]);
    }
    at += span;
  }
  return { boxes, boxOf };
}

// A row holds boxes that do not wait for each other. A repeated block has rows of its own.
function makeRows(boxes) {
  const rows = [];
  let floor = 0;
  for (const box of boxes) {
    if (box.repeat !== boxes[box.number - 1]?.repeat) floor = rows.length;
    box.row = floor;
    for (const earlier of box.earlier) box.row = Math.max(box.row, earlier.row + 1);
    while (rows[box.row]?.length >= MOST_LANES) floor = ++box.row;
    (rows[box.row] ??= []).push(box);
  }
  return rows;
}

function layOut(graph, repeats, aspect) {
  const { boxes, boxOf } = makeBoxes(graph.order, repeats);
  for (const [earlier, later] of graph.edges)
    if (boxOf[earlier].number < boxOf[later].number) boxOf[later].earlier.add(boxOf[earlier]);
  const rows = makeRows(boxes), frames = [];
  const step = BOX.height + GAP.row, lanes = Math.max(1, boxes.length / Math.max(rows.length, 1));
  const area = rows.length * step * (lanes * BOX.width + GAP.column);
  const columns = Math.max(1, Math.round(Math.sqrt(area * aspect) / (lanes * BOX.width + GAP.column)));
  const rowsInColumn = Math.max(12, Math.ceil(rows.length / columns));
  let x = 0, y = 0, right = 0, bottom = 0, frame;
  rows.forEach((row, number) => {
    const isTop = number % rowsInColumn === 0, { repeat } = row[0];
    if (isTop && number) [x, y] = [right + GAP.column, 0];
    if (isTop || repeat !== frame?.repeat) {
      if (frame && !isTop) y += GAP.frame;
      const isContinued = repeat === frame?.repeat;
      frame = repeat && { repeat, isContinued, x, y, width: 0, height: 0 };
      if (frame) frames.push(frame), (y += GAP.caption);
    }
    row.forEach((box, lane) => Object.assign(box, { x: x + lane * (BOX.width + GAP.lane), y }));
    const end = row.at(-1).x + BOX.width;
    if (frame) Object.assign(frame, { width: Math.max(frame.width, end - x), height: y + BOX.height - frame.y });
    right = Math.max(right, end);
    bottom = Math.max(bottom, y + BOX.height);
    y += step;
  });
  return { boxes, boxOf, frames, width: right, height: bottom };
}
