// The table of kernels.

const MOST_ROWS = 500;

function groupByKernel(graph) {
  const groups = new Map();
  for (const index of graph.order) {
    const { kind, label, time_us } = graph.nodes[index];
    const group = entryOf(groups, `${kind}|${label}`, () => ({ label, members: [], total: 0 }));
    group.count = group.members.push(index);
    group.total += time_us ?? 0;
    group.mean = group.total / group.count;
  }
  return [...groups.values()];
}

class KernelTable {
  chosen = null;
  lines = new Map();

  // `onChoose` gets the nodes of a row, or null when the chosen row is clicked again.
  constructor(table, graph, onChoose) {
    Object.assign(this, { table, onChoose, groups: groupByKernel(graph) });
    const times = graph.isTimed ? [["total", "Sum µs", tenths], ["mean", "Each", tenths]] : [];
    this.figures = [["count", "Count", whole], ...times];
    this.headers = new Map();
    for (const [key, title] of [["label", "Kernel"], ...this.figures]) {
      const header = htmlElement("th", table.tHead.rows[0]);
      htmlElement("button", header, title);
      header.addEventListener("click", () => this.sortBy(key));
      this.headers.set(key, header);
    }
    this.sortBy(graph.isTimed ? "total" : "count");
  }

  sortBy(key) {
    const header = this.headers.get(key), rises = header.ariaSort ? header.ariaSort === "descending" : key === "label";
    for (const each of this.headers.values()) each.ariaSort = null;
    header.ariaSort = rises ? "ascending" : "descending";
    const compare = key === "label" ? (a, b) => a.label.localeCompare(b.label) : (a, b) => a[key] - b[key];
    this.groups.sort((a, b) => (rises ? compare(a, b) : compare(b, a)));
    this.showRows();
  }

  showRows() {
    const [body] = this.table.tBodies, unshown = this.groups.length - MOST_ROWS;
    body.replaceChildren();
    this.lines.clear();
    for (const group of this.groups.slice(0, MOST_ROWS)) {
      const line = Object.assign(htmlElement("tr", body), { title: group.label });
      this.lines.set(group, htmlElement("button", htmlElement("td", line), group.label));
      for (const [key, , format] of this.figures) htmlElement("td", line, format(group[key]));
      line.addEventListener("click", () => {
        this.mark(group === this.chosen ? null : group);
        this.onChoose(this.chosen?.members ?? null);
      });
    }
    if (unshown > 0) htmlElement("td", htmlElement("tr", body), `and ${whole(unshown)} more`);
    this.mark(this.chosen);
  }

  mark(chosen) {
    this.chosen = chosen;
    for (const [group, button] of this.lines) button.ariaPressed = group === chosen;
  }
}
