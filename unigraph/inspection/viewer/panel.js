// A node's details, and the table of kernels. All text goes in as text, never as markup.

const MOST_ROWS = 500;
const byId = (id) => document.getElementById(id);
const microseconds = (time) => time.toLocaleString("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 });

function htmlElement(tag, parent, text = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  return element;
}

function showDetails(node, index, alike) {
  const facts = {
    Node: `${index}${alike > 1 ? `, and ${alike - 1} folded with it` : ""}`,
    Kind: node.kind,
    Name: node.fullName,
    Operator: node.operator,
    Line: node.file && `${node.file}:${node.line ?? "?"}`,
    Grid: node.grid?.join(" \u00D7 "),
    Block: node.block?.join(" \u00D7 "),
    Shared: node.shared_bytes && `${node.shared_bytes.toLocaleString("en")} bytes`,
    Bytes: node.nbytes?.toLocaleString("en"),
    Segment: node.segment,
    Inside: node.parent !== undefined && `body ${node.body ?? 0} of node ${node.parent}`,
    Time: node.time_us !== undefined && `${microseconds(node.time_us)} \u00B5s`,
  };
  byId("details").replaceChildren();
  for (const [name, value] of Object.entries(facts))
    if (value) htmlElement("dt", byId("details"), name), htmlElement("dd", byId("details"), value);
}

function showKernels(graph, onChoose) {
  const groups = new Map();
  for (const { label, time_us } of graph.nodes) {
    if (!groups.has(label)) groups.set(label, { label, count: 0, total: 0 });
    const row = groups.get(label);
    row.count++;
    row.total += time_us ?? 0;
    row.mean = row.total / row.count;
  }
  const timed = graph.isTimed ? [["total", "\u00B5s", microseconds], ["mean", "Each", microseconds]] : [];
  const columns = [["label", "Kernel", String], ["count", "Count", String], ...timed];
  const { tHead, tBodies: [body] } = byId("kernels"), rows = [...groups.values()];

  function sortBy(key, header) {
    const now = header.ariaSort, rises = now ? now === "descending" : key === "label";
    for (const each of tHead.rows[0].cells) each.ariaSort = null;
    header.ariaSort = rises ? "ascending" : "descending";
    rows.sort((a, b) => (rises ? 1 : -1) * (key === "label" ? a.label.localeCompare(b.label) : a[key] - b[key]));
    body.replaceChildren();
    for (const row of rows.slice(0, MOST_ROWS)) {
      const line = Object.assign(htmlElement("tr", body), { title: row.label, onclick: () => onChoose(row.label) });
      for (const [name, , format] of columns) htmlElement("td", line, format(row[name]));
    }
    if (rows.length > MOST_ROWS) htmlElement("td", htmlElement("tr", body), `and ${rows.length - MOST_ROWS} more`);
  }

  for (const [key, title] of columns) {
    const header = htmlElement("th", tHead.rows[0]);
    htmlElement("button", header, title);
    header.onclick = () => sortBy(key, header);
  }
  tHead.rows[0].cells[graph.isTimed ? 2 : 1].click();
}
