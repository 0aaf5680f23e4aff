// What there is to say about a node, and about the others that a fold puts in its box.

// One source line's part of a fused kernel's `operator`, which reads "add, tanh (a.py:3); mul (a.py:4)".
const FUSED_PART = /([^\s,;()]+(?:, [^\s,;()]+)*)(?: \((.+?:\d+)\))?(?:; |$)/gy;

// Returns a fused kernel's operators by source line, or null for any other node.
function fusedOperators(operator = "") {
  const parts = [...operator.matchAll(FUSED_PART)];
  if (!operator.includes(" ") || parts.map(([text]) => text).join("") !== operator) return null;
  return parts.map(([, names, where]) => ({ names: names.split(", "), where }));
}

// The lowest and highest value among a box's nodes, or nothing if they agree.
function rangeIn({ nodes }, measure, format) {
  const low = least(nodes, measure), high = most(nodes, measure);
  return low < high && `${format(low)} to ${format(high)}`;
}

function timesOf(node, box) {
  if (node.time_us === undefined) return {};
  if (box.nodes.length === 1) return { Time: microseconds(node.time_us) };
  return {
    Time: `${microseconds(node.time_us)} for this node`,
    Sum: `${microseconds(box.time)} for all ${whole(box.nodes.length)} in the box`,
    Range: rangeIn(box, (each) => each.time_us ?? 0, microseconds),
  };
}

function placeOf(node, { repeat }) {
  const turn = repeat ? `, in repeat ${whole(turnOf(node, repeat) + 1)} of ${whole(repeat.count)}` : "";
  return { Node: `${node.index}${turn}`, Kind: node.kind };
}

function launchOf(node, box) {
  const segments = rangeIn(box, (each) => each.segment, whole), { length } = box.nodes;
  const critical = box.nodes.filter((each) => each.isCritical).length;
  return {
    Grid: node.grid?.join(" × "),
    Block: node.block?.join(" × "),
    Shared: node.shared_bytes && counted(node.shared_bytes, "byte"),
    Bytes: node.nbytes?.toLocaleString("en"),
    Segment: segments ? `${whole(node.segment)}; ${segments} in the box` : node.segment,
    Critical: critical && critical < length && `${node.isCritical ? "yes" : "no"}; ${critical} of ${length} in the box are`,
    Inside: node.parent !== undefined && `${node.scope.label} of node ${node.parent}`,
  };
}

function neighboursOf({ earlier, later, parent, bodies = [], scope: { nodes } }) {
  const firsts = bodies.flatMap((body) => body.order.slice(0, 1)).map((index) => nodes[index]);
  return { "Waits for": earlier, "Leads to": later, "Held by": parent === undefined ? [] : [nodes[parent]], Bodies: firsts };
}
