// The nodes that a search or a row of the table picks out.

// Null for an empty query, which picks out nothing and dims nothing.
function findNodes(graph, typed) {
  const query = typed.trim().toLowerCase();
  if (!query) return null;
  const has = (text) => text?.toLowerCase().includes(query);
  const isNamed = graph.names.map(([fullName]) => has(fullName));
  return graph.order.filter((index) => {
    const { name, label, operator, where, role } = graph.nodes[index];
    return isNamed[name] || [label, operator, where, role].some(has);
  });
}

class Matches {
  // `found` holds nodes' indices, in the graph's order.
  constructor(graph, found) {
    Object.assign(this, { graph, found, ranks: new Map(found.map((index, rank) => [index, rank])) });
  }

  has(index) {
    return this.ranks.has(index);
  }

  // The match after a node or, with a `direction` of -1, before it. It goes round at the ends.
  from(index, direction) {
    const { found, graph: { nodes } } = this;
    const isBeyond = (other) => direction * (nodes[other].rank - nodes[index]?.rank) > 0;
    return direction > 0 ? found.find(isBeyond) ?? found[0] : found.findLast(isBeyond) ?? found.at(-1);
  }

  status(selected) {
    const count = whole(this.found.length);
    return this.has(selected) ? `${whole(this.ranks.get(selected) + 1)} of ${count}` : `${count} found`;
  }
}
