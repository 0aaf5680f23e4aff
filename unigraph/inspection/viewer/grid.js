// Gives each box a row and a lane. Work that can run at once is side by side, and a chain keeps its lane.
// A tile is a rectangle of cells: one box, or a whole repeat.

const newTile = (rows, lanes) => ({ rows, lanes, earlier: new Set() });

// Splits the tiles into chains without gaps, the longest way through the graph first.
function chainsOf(tiles) {
  for (const tile of tiles) {
    tile.row = most([...tile.earlier], (earlier) => earlier.row + earlier.rows);
    tile.depth = tile.row + tile.rows;
    tile.heirs = [];
  }
  for (const tile of [...tiles].reverse())
    for (const earlier of tile.earlier) {
      if (earlier.row + earlier.rows < tile.row) continue;
      earlier.heirs.push(tile);
      earlier.depth = Math.max(earlier.depth, tile.depth);
    }
  const chains = [], taken = new Set();
  for (const first of [...tiles].sort((a, b) => b.depth - a.depth)) {
    const chain = [];
    for (let tile = first; tile && !taken.has(tile); ) {
      chain.push(tile);
      taken.add(tile);
      const free = tile.heirs.filter((heir) => !taken.has(heir)), deepest = most(free, (heir) => heir.depth);
      tile = free.findLast((heir) => heir.depth === deepest);
    }
    if (chain.length) chains.push(chain);
  }
  return chains;
}

// Puts each chain into the first lane that is free all along it. Returns a tile that holds them all.
function packTiles(tiles) {
  const chains = chainsOf(tiles), height = most(tiles, (tile) => tile.row + tile.rows);
  const rows = Array.from({ length: height }, () => ({ isTaken: [], firstFree: 0 }));
  const rowsOf = (tile) => rows.slice(tile.row, tile.row + tile.rows);
  const fits = (tile, lane) => rowsOf(tile).every((row) => !row.isTaken.slice(lane, lane + tile.lanes).includes(true));
  for (const chain of chains) {
    let lane = most(chain, (tile) => rows[tile.row].firstFree);
    while (!chain.every((tile) => fits(tile, lane))) lane++;
    for (const tile of chain) {
      tile.lane = lane;
      for (const row of rowsOf(tile)) {
        for (let offset = 0; offset < tile.lanes; offset++) row.isTaken[lane + offset] = true;
        while (row.isTaken[row.firstFree]) row.firstFree++;
      }
    }
  }
  return newTile(height, most(tiles, (tile) => tile.lane + tile.lanes));
}

// The cells of one repetition, which all of them share.
function packBlock(graph, { start, length }) {
  const cells = Array.from({ length }, () => newTile(1, 1));
  cells.forEach((cell, offset) => {
    for (const earlier of graph.nodes[graph.order[start + offset]].earlier)
      if (earlier.place >= start) cell.earlier.add(cells[earlier.place - start]);
  });
  return { ...packTiles(cells), cells };
}

// A box stands for one node, or for the same node of each repetition of a folded block.
// Its row and lane are at first those within its tile.
function makeBoxes(graph, repeats) {
  const boxes = [], tiles = [], boxOf = new Array(graph.nodes.length);
  const starting = new Map(repeats.map((repeat) => [repeat.start, repeat]));
  for (let start = 0; start < graph.order.length; ) {
    const repeat = starting.get(start), { length, count, isFolded } = repeat ?? { length: 1, count: 1 };
    const block = repeat ? packBlock(graph, repeat) : { rows: 1, lanes: 1, cells: [{ row: 0, lane: 0 }] };
    const tile = { ...newTile(block.rows * (isFolded ? 1 : count), block.lanes), repeat }, first = boxes.length;
    tiles.push(tile);
    for (let offset = 0; offset < length * count; offset++) {
      const turn = Math.floor(offset / length), cell = block.cells[offset % length];
      if (!isFolded || !turn) {
        const row = turn * block.rows + cell.row;
        boxes.push({ number: boxes.length, members: [], tile, repeat, row, lane: cell.lane, later: new Set() });
      }
      const index = graph.order[start + offset];
      boxOf[index] = boxes[first + (isFolded ? offset % length : offset)];
      boxOf[index].members.push(index);
    }
    tile.boxes = boxes.slice(first);
    start += length * count;
  }
  return { boxes, tiles, boxOf };
}

// Which repetition of its block a node is in, from 0.
const turnOf = (node, repeat) => Math.floor((node.place - repeat.start) / repeat.length);

function makeGrid(graph, repeats) {
  const { boxes, tiles, boxOf } = makeBoxes(graph, repeats);
  for (const [earlier, later] of graph.edges) {
    const from = boxOf[earlier], to = boxOf[later], { repeat } = from;
    if (from.tile !== to.tile) to.tile.earlier.add(from.tile);
    // A folded block's frame stands for the edges between its repetitions.
    else if (repeat.isFolded && turnOf(graph.nodes[earlier], repeat) !== turnOf(graph.nodes[later], repeat)) continue;
    from.later.add(to);
  }
  const { rows, lanes } = packTiles(tiles);
  for (const box of boxes) {
    box.row += box.tile.row;
    box.lane += box.tile.lane;
  }
  return { boxes, boxOf, rows, lanes, blocks: tiles.filter((tile) => tile.repeat) };
}
