// The page's data, linked up. A scope is the top level or one body, and no edge leaves it.
// A node's `place` is its position in its scope's order, and its `rank` that in the whole graph's.

function readGraph(text) {
  const graph = Object.assign(JSON.parse(text), { order: [], scopes: [] }), { nodes } = graph;
  nodes.forEach((node, index) => {
    const [fullName, shortName] = graph.names[node.name];
    const label = node.kind === "kernel" ? shortName || "kernel" : `${node.kind} ${shortName}`.trim();
    const where = node.file ? `${node.file}:${node.line ?? "?"}` : "", [role, reason] = graph.loopParts[index] ?? [];
    Object.assign(node, { index, fullName, shortName, label, where, role, reason, earlier: [], later: [] });
  });
  graph.top = openScope(graph, "", graph.top);
  // A description made by hand may hold a cycle, whose nodes are in no scope.
  graph.edges = graph.edges.filter(([from, to]) => nodes[from].scope && nodes[from].scope === nodes[to].scope);
  for (const [earlier, later] of graph.edges) {
    nodes[earlier].scope.edges.push([earlier, later]);
    nodes[earlier].later.push(nodes[later]);
    nodes[later].earlier.push(nodes[earlier]);
  }
  for (const index of graph.critical.flat()) nodes[index].isCritical = true;
  numberWork(graph);
  return graph;
}

function openScope(graph, label, order) {
  const scope = { nodes: graph.nodes, label, order, edges: [] };
  graph.scopes.push(scope);
  order.forEach((index, place) => {
    const node = Object.assign(graph.nodes[index], { scope, place, rank: graph.order.push(index) - 1 });
    node.bodies = graph.blocks[index]?.map((body) => openScope(graph, ...body));
  });
  return scope;
}

// Nodes that do the same get the same `work`. Two blocks do only if their bodies agree place by place.
// Likewise, nodes that come from the same lines get the same `source`.
function numberWork({ nodes, order }) {
  const known = new Map(), numberOf = (...traits) => entryOf(known, JSON.stringify(traits), () => known.size);
  const placesOf = (others) => others.map((other) => other.place).sort();
  const shapeOf = (body) => [body.label, body.order.map((index) => [nodes[index].work, placesOf(nodes[index].earlier)])];
  for (const index of [...order].reverse()) {
    const { kind, name, grid, block, shared_bytes, nbytes, operator, where, bodies } = nodes[index];
    nodes[index].work = numberOf(kind, name, grid, block, shared_bytes, nbytes, operator, bodies?.map(shapeOf));
    nodes[index].source = numberOf(where, bodies?.map((body) => body.order.map((inner) => nodes[inner].source)));
  }
}
