// The table of kernels. A row holds the kernels of one short name, and opens into a row for each full name.

const MOST_ROWS = 500;

function totalsOf(label, nodes) {
  const times = nodes.flatMap((node) => node.time_us ?? []), total = times.reduce((sum, time) => sum + time, 0);
  const members = nodes.map((node) => node.index);
  return { label, members, count: nodes.length, total, mean: total / (times.length || 1), isTimed: times.length > 0 };
}

function groupByKernel({ nodes, order }) {
  const groups = groupBy(order.map((index) => nodes[index]), ({ kind, label }) => `${kind}|${label}`);
  return [...groups.values()].map((members) => {
    const variants = [...groupBy(members, (node) => node.fullName)].map(([name, alike]) => totalsOf(name, alike));
    return { ...totalsOf(members[0].label, members), variants, isOpen: false };
  });
}

// Returns what tells full names apart: the words that each has more often than another, such as a dtype.
// Where words are not enough, it returns the names themselves.
function differencesOf(names) {
  const tallies = names.map((name) => groupBy(name.match(/\w+\b(?!::)/g) ?? [], String));
  const fewestOf = new Map(), countIn = (tally, word) => tally.get(word)?.length ?? 0;
  const fewest = (word) => entryOf(fewestOf, word, () => least(tallies, (tally) => countIn(tally, word)));
  const texts = tallies.map((tally) => [...tally.keys()].filter((word) => countIn(tally, word) > fewest(word)).join(", "));
  return texts.includes("") || new Set(texts).size < texts.length ? names : texts.map((text) => `with ${text}`);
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
    for (const rows of [this.groups, ...this.groups.map((group) => group.variants)])
      rows.sort((a, b) => (rises ? compare(a, b) : compare(b, a)));
    this.showRows();
  }

  showRows() {
    this.table.tBodies[0].replaceChildren();
    this.lines.clear();
    this.addRows(this.groups, (group, name) => {
      // Without a label of its own, a screen reader would take each place to wrap for a space.
      appendWrapping(name, group.label).ariaLabel = group.label;
      if (group.variants.length > 1) this.addVariants(group, name.parentNode);
    });
    this.mark(this.chosen);
  }

  // `fill` gets each row's group, and the button for its name.
  addRows(groups, fill) {
    const [body] = this.table.tBodies, unshown = groups.length - MOST_ROWS;
    for (const group of groups.slice(0, MOST_ROWS)) {
      const line = htmlElement("tr", body), name = htmlElement("button", htmlElement("td", line));
      this.lines.set(group, name);
      for (const [key, , format] of this.figures)
        htmlElement("td", line, key === "count" || group.isTimed ? format(group[key]) : "–");
      line.addEventListener("click", () => {
        this.mark(group === this.chosen ? null : group);
        this.onChoose(this.chosen?.members ?? null);
      });
      fill(group, name);
    }
    if (unshown > 0) htmlElement("td", htmlElement("tr", body), `and ${whole(unshown)} more, which a search finds`);
  }

  addVariants(group, cell) {
    const { variants, isOpen } = group;
    group.opener = htmlElement("button", cell, `${isOpen ? "▾" : "▸"} ${counted(variants.length, "variant")}`);
    group.opener.ariaExpanded = isOpen;
    group.opener.addEventListener("click", (event) => {
      event.stopPropagation();
      group.isOpen = !isOpen;
      this.showRows();
      group.opener.focus();
    });
    if (!isOpen) return;
    const differences = differencesOf(variants.map((variant) => variant.label));
    this.addRows(variants, (variant, name) => {
      Object.assign(name.closest("tr"), { className: "variant", title: variant.label });
      appendWrapping(name, differences[variants.indexOf(variant)]);
    });
  }

  mark(chosen) {
    this.chosen = chosen;
    for (const [group, button] of this.lines) button.ariaPressed = group === chosen;
  }
}
