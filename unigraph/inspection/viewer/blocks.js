// Nests layouts. Each body is laid out on its own, and the scope round it sees its block as one large box.
// So no edge can pass through a block.

const BLOCK_PADDING = 8, LEAST_BODIES_IN_ROW = 4;

function shift(shapes, dx, dy) {
  for (const shape of shapes) {
    shape.x += dx;
    shape.y += dy;
    if (shape.points) shape.points = shape.points.map(([x, y]) => [x + dx, y + dy]);
  }
}

const shapesOf = ({ boxes, frames, edges }) => boxes.concat(frames, edges);

function joined(layouts) {
  const all = (part) => layouts.flatMap((layout) => layout[part] ?? []);
  return { boxes: all("boxes"), frames: all("frames"), edges: all("edges") };
}

// One body in its frame, which comes first among the frames and starts at the origin.
function layOutBody(copies, holder, aspect) {
  const inner = layOutScope(copies, aspect), shapes = shapesOf(inner), isEmpty = !shapes.length;
  shift(shapes, BLOCK_PADDING, GAP.caption - least(shapes, (shape) => shape.y));
  const { label } = copies[0], captionWidth = Math.ceil(widthOf(captionOf({ label, isEmpty }).text, FONT.body));
  const width = Math.max(isEmpty ? BOX.width / 2 : inner.width, captionWidth) + 2 * BLOCK_PADDING;
  const height = most(shapes, (shape) => shape.y + shape.height, GAP.caption) + BLOCK_PADDING;
  const frame = { kind: "body", label, holder, isEmpty, x: 0, y: 0, width, height };
  return joined([{ frames: [frame] }, inner]);
}

// What is below a block's own box: its bodies, side by side, in rows if there are many. Sets the box's `extent`.
function layOutBlock(box, nodes, aspect) {
  const { length } = nodes[box.members[0]].bodies, inRow = Math.max(LEAST_BODIES_IN_ROW, Math.ceil(Math.sqrt(length)));
  const bodies = [];
  let x, y, right = BOX.width, bottom = BOX.height;
  for (let number = 0; number < length; number++) {
    const copies = box.members.map((index) => nodes[index].bodies[number]);
    const body = layOutBody(copies, box, aspect / Math.min(length, 2)), [frame] = body.frames;
    if (number % inRow === 0) [x, y] = [BLOCK_PADDING, bottom + BLOCK_PADDING];
    shift(shapesOf(body), x, y);
    x += frame.width + BLOCK_PADDING;
    right = Math.max(right, x);
    bottom = Math.max(bottom, y + frame.height);
    bodies.push(body);
  }
  box.extent = { width: right, height: bottom + BLOCK_PADDING };
  return joined([{ frames: [{ kind: "block", holder: box, x: 0, y: 0, ...box.extent }] }, ...bodies]);
}

// `copies` are the scopes that a fold shows as one. Outer frames come first, and boxes are in reading order.
function layOutScope(copies, aspect) {
  const grid = makeGrid(copies), [{ nodes }] = copies, insides = new Map();
  for (const box of grid.boxes) if (nodes[box.members[0]].bodies) insides.set(box, layOutBlock(box, nodes, aspect));
  const { frames, edges, width, height } = layOutGrid(grid, aspect);
  for (const [box, inside] of insides) {
    shift(shapesOf(inside), box.x, box.y);
    for (const inner of inside.boxes) inner.holder ??= box;
  }
  const parts = grid.boxes.flatMap((box) => [{ boxes: [box] }, insides.get(box) ?? {}]);
  return { ...joined([{ frames, edges }, ...parts]), width, height };
}

// Boxes, frames and edges all come out with `x`, `y`, `width` and `height`.
function layOut(graph, aspect) {
  const layout = layOutScope([graph.top], aspect), boxOf = new Array(graph.nodes.length);
  layout.boxes.forEach((box, number) => {
    box.number = number;
    for (const index of box.members) boxOf[index] = box;
  });
  return { ...layout, boxOf };
}
