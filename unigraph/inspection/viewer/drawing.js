// Draws an area of a layout as SVG.

const LEAST_WITH_TEXT = 0.35, CORNER = 5, PADDING = 8, LONGEST_SHOWN = 80, ENDING = 8;
const FONT = { title: "12px system-ui, sans-serif", note: "10.5px system-ui, sans-serif", body: "600 12px system-ui, sans-serif" };
const DIMMED_COLOUR = "#f3f4f6";
const SELECTION_RING = { least: 16, padding: 1.5 }; // In pixels of the screen.

const ruler = document.createElement("canvas").getContext("2d"), shortened = new Map();

function widthOf(text, font) {
  ruler.font = font;
  return ruler.measureText(text).width;
}

// Cuts a text that is too wide in the middle, since library kernels differ in their last letters.
function shorten(text, font, room) {
  return entryOf(shortened, `${font}|${room}|${text}`, () => {
    if (text.length <= LONGEST_SHOWN && widthOf(text, font) <= room) return text;
    const letters = [...text], ending = letters.splice(-ENDING).join(""), start = letters.slice(0, LONGEST_SHOWN);
    while (start.length && widthOf(`${start.join("")}…${ending}`, font) > room) start.pop();
    return `${start.join("")}…${ending}`;
  });
}

const overlaps = (a, b) => a.x <= b.x + b.width && b.x <= a.x + a.width && a.y <= b.y + b.height && b.y <= a.y + a.height;
const outlineOf = ({ x, y, width, height }) => `M${x} ${y}h${width}v${height}h${-width}z`;
const sharpPath = ({ points }) => `M${points.join("L")}`;

// Round corners tell an edge that joins another from one that crosses it.
function roundedPath({ points }) {
  const towards = ([x, y], [otherX, otherY]) => {
    const share = Math.min(CORNER / Math.hypot(otherX - x, otherY - y), 0.5);
    return [x + (otherX - x) * share, y + (otherY - y) * share];
  };
  const corners = points.slice(1, -1).map((corner, at) => {
    return `L${towards(corner, points[at])}Q${corner} ${towards(corner, points[at + 2])}`;
  });
  return `M${points[0]}${corners.join("")}L${points.at(-1)}m-2.5 -4l2.5 4l2.5 -4`;
}

function captionOf({ repeat, isContinued, label, isEmpty }) {
  if (!repeat) return { text: isEmpty ? `${label}: empty` : label, tip: "Select" };
  const size = isContinued ? "continued" : counted(repeat.length, "node");
  if (!repeat.isFolded) return { text: `▾ ×${repeat.count}, ${size}`, tip: "Fold" };
  return { text: `▸ ×${repeat.count}, ${size}${repeat.mixesLines ? ", lines differ" : ""}`, tip: "Unfold" };
}

class Drawing {
  targets = new WeakMap();

  // `looks` has `ofBox(box)`, `ofEdge(edge)` and `selectedBox()`.
  constructor(root, looks) {
    Object.assign(this, { root, looks });
  }

  draw(layout, area, scale) {
    const inArea = (shapes) => shapes.filter((shape) => overlaps(shape, area));
    const isNear = scale >= LEAST_WITH_TEXT, boxes = inArea(layout.boxes), frames = inArea(layout.frames);
    this.root.replaceChildren();
    this.root.classList.toggle("afar", !isNear);
    for (const frame of frames) this.drawFrame(frame);
    this.drawEdges(inArea(layout.edges), isNear ? roundedPath : sharpPath);
    if (isNear) {
      for (const frame of frames) if (frame.kind !== "block") this.drawCaption(frame);
      for (const box of boxes) this.drawBox(box);
    } else this.drawFromAfar(boxes);
    const selected = this.looks.selectedBox();
    if (selected) this.drawSelection(selected, scale);
  }

  drawEdges(edges, pathOf) {
    const paths = { plain: "", critical: "", selected: "" };
    for (const edge of edges) paths[this.looks.ofEdge(edge)] += pathOf(edge);
    for (const [look, d] of Object.entries(paths)) if (d) svgElement("path", { class: `edges ${look}`, d }, this.root);
  }

  drawFrame({ kind, holder, x, y, width, height }) {
    const rect = svgElement("rect", { class: `frame ${kind}`, x, y, width, height, rx: holder ? CORNER : 8 }, this.root);
    if (kind === "block") rect.classList.toggle("critical", this.looks.ofBox(holder).isCritical);
  }

  // A click on a repeat's caption folds it, and one on a body's selects its block.
  drawCaption(frame) {
    const { kind, holder, x, y, width } = frame, { text, tip } = captionOf(frame);
    const group = svgElement("g", { class: `caption ${kind}`, transform: `translate(${x} ${y})` }, this.root);
    svgElement("rect", { width, height: GAP.caption, rx: 8 }, group);
    svgElement("title", {}, group, tip);
    svgElement("text", { x: PADDING, y: 15 }, group, text);
    this.targets.set(group, holder ?? frame);
  }

  drawBox(box) {
    const { colour, title, note, figure, remark, isCritical, isDimmed } = this.looks.ofBox(box);
    const group = svgElement("g", { class: "node", transform: `translate(${box.x} ${box.y})` }, this.root);
    group.classList.toggle("critical", isCritical);
    group.classList.toggle("dimmed", isDimmed);
    svgElement("rect", { ...BOX, rx: CORNER, fill: isDimmed ? DIMMED_COLOUR : colour }, group);
    // Each of the two rows has a text on the left, in the room that the one on the right leaves.
    const drawRow = (y, look, text, aside, asideLook) => {
      const room = BOX.width - 2 * PADDING - (aside ? Math.ceil(widthOf(aside, FONT.note)) + PADDING : 0);
      svgElement("text", { x: PADDING, y, class: look }, group, shorten(text, FONT[look], room));
      if (aside) svgElement("text", { x: BOX.width - PADDING, y, class: `note ${asideLook}` }, group, aside);
    };
    drawRow(14, "title", title, figure, "figure");
    drawRow(28, "note", note, remark, "remark");
    svgElement("title", {}, group, `${title}\n${note}`.trim());
  }

  // Too small for text, and too many for an element each.
  drawFromAfar(boxes) {
    const paths = new Map();
    let critical = "";
    for (const box of boxes) {
      const { colour, isCritical, isDimmed } = this.looks.ofBox(box), fill = isDimmed ? DIMMED_COLOUR : colour;
      paths.set(fill, (paths.get(fill) ?? "") + outlineOf(box));
      if (isCritical) critical += outlineOf(box);
    }
    for (const [fill, d] of paths) svgElement("path", { class: "boxes", fill, d }, this.root);
    if (critical) svgElement("path", { class: "boxes critical", d: critical }, this.root);
  }

  drawSelection(box, scale) {
    const grown = (size) => Math.max(size + (2 * SELECTION_RING.padding) / scale, SELECTION_RING.least / scale);
    const width = grown(box.width), height = grown(box.height);
    const x = box.x - (width - box.width) / 2, y = box.y - (height - box.height) / 2;
    svgElement("rect", { id: "selection", x, y, width, height, rx: CORNER / scale }, this.root);
  }
}
