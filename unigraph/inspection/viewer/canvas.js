// Draws the part of a layout that is in view, and pans and zooms it.

const KIND_COLOURS = new Map([["kernel", "#dbeafe"], ["memcpy", "#dcfce7"], ["memset", "#fef9c3"], ["eager", "#fecaca"]]);
const LEAST_READABLE = 0.75, LEAST_WITH_TEXT = 0.35, MARGIN = 24;

function svgElement(tag, attributes, parent, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent.appendChild(element);
}

const cut = (text, most) => (text.length > most ? text.slice(0, most - 1) + "\u2026" : text);

function edgePath(from, to) {
  const [x1, y1, x2, y2] = [from.x + BOX.width / 2, from.y + BOX.height, to.x + BOX.width / 2, to.y];
  if (y2 >= y1) return `M${x1} ${y1}C${x1} ${y2} ${x2} ${y1} ${x2} ${y2}`;
  // Into the next column, through the gutter.
  return `M${from.x + BOX.width} ${y1 - BOX.height / 2}H${to.x - GAP.column / 2}V${y2 + BOX.height / 2}H${to.x}`;
}

class Canvas {
  // `look(box)` gives its colour, classes and text. `onClick` gets a box or a repeat.
  constructor(svg, look, onClick) {
    Object.assign(this, { svg, look, onClick, x: 0, y: 0, scale: 1, targets: new WeakMap() });
    svg.addEventListener("wheel", (event) => {
      event.preventDefault();
      const { left, top } = svg.getBoundingClientRect();
      this.zoom(Math.exp(-event.deltaY / 500), event.clientX - left, event.clientY - top);
    }, { passive: false });
    svg.addEventListener("pointerdown", (event) => this.drag(event));
    svg.addEventListener("keydown", (event) => this.press(event));
    new ResizeObserver(() => this.redraw()).observe(svg);
  }

  drag(start) {
    const target = this.targets.get(start.target.closest(".node, .fold text"));
    const { x, y } = this, listening = new AbortController(), { signal } = listening;
    let hasMoved = false;
    addEventListener("pointermove", (event) => {
      const [dx, dy] = [event.clientX - start.clientX, event.clientY - start.clientY];
      hasMoved ||= Math.hypot(dx, dy) > 3;
      if (hasMoved) this.move(x + dx, y + dy);
    }, { signal });
    addEventListener("pointerup", () => {
      listening.abort();
      if (target && !hasMoved) this.onClick(target);
    }, { signal });
  }

  press({ key }) {
    const [dx, dy] = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] }[key] ?? [0, 0];
    this.move(this.x + 80 * dx, this.y + 80 * dy);
    this.zoom({ "+": 1.25, "=": 1.25, "-": 0.8 }[key] ?? 1, this.svg.clientWidth / 2, this.svg.clientHeight / 2);
  }

  move(x, y) {
    Object.assign(this, { x, y });
    this.redraw();
  }

  zoom(factor, x, y) {
    const scale = Math.min(Math.max(this.scale * factor, 0.005), 4), ratio = scale / this.scale;
    this.scale = scale;
    this.move(x - (x - this.x) * ratio, y - (y - this.y) * ratio);
  }

  fit(least = 0) {
    const { width, height } = this.layout, { clientWidth, clientHeight } = this.svg;
    const fitting = Math.min((clientWidth - 2 * MARGIN) / width, (clientHeight - 2 * MARGIN) / height, 1.25);
    this.scale = Math.max(fitting, least, 0.005);
    this.move(Math.max((clientWidth - width * this.scale) / 2, MARGIN), MARGIN);
  }

  reveal(box) {
    if (this.scale >= LEAST_READABLE && this.shows(box.x + BOX.width / 2, box.y + BOX.height / 2, 0, 0)) return;
    this.scale = Math.max(this.scale, LEAST_READABLE);
    const { svg, scale } = this;
    this.move(svg.clientWidth / 2 - (box.x + BOX.width / 2) * scale, svg.clientHeight / 2 - box.y * scale);
  }

  shows(x, y, width, height) {
    const [left, top] = [this.x + x * this.scale, this.y + y * this.scale];
    return left < this.size[0] && top < this.size[1] && left + width * this.scale > 0 && top + height * this.scale > 0;
  }

  redraw() {
    this.pending ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.pending = 0;
    this.size = [this.svg.clientWidth, this.svg.clientHeight];
    this.svg.replaceChildren();
    const root = svgElement("g", { transform: `translate(${this.x} ${this.y}) scale(${this.scale})` }, this.svg);
    const boxes = this.layout.boxes.filter((box) => this.shows(box.x, box.y, BOX.width, BOX.height));
    if (this.scale < LEAST_WITH_TEXT) return this.drawFromAfar(boxes, root);
    for (const frame of this.layout.frames)
      if (this.shows(frame.x, frame.y, frame.width, frame.height)) this.drawFrame(frame, root);
    this.drawEdges(root);
    for (const box of boxes) this.drawBox(box, root);
  }

  drawFromAfar(boxes, root) {
    const paths = new Map();
    for (const box of boxes) {
      const { colour, isDimmed } = this.look(box), fill = isDimmed ? "#f3f4f6" : colour;
      paths.set(fill, (paths.get(fill) ?? "") + `M${box.x} ${box.y}h${BOX.width}v${BOX.height}h${-BOX.width}z`);
    }
    for (const [fill, d] of paths) svgElement("path", { fill, d, stroke: "#9ca3af" }, root);
  }

  drawFrame({ repeat, isContinued, x, y, width, height }, root) {
    const group = svgElement("g", { class: "fold" }, root), pad = GAP.frame;
    svgElement("rect", { x: x - pad, y, width: width + 2 * pad, height: height + pad, rx: 8 }, group);
    const size = isContinued ? "continued" : `${repeat.length} node${repeat.length > 1 ? "s" : ""}`;
    const caption = `${repeat.isFolded ? "\u25B8" : "\u25BE"} \u00D7${repeat.count}, ${size}`;
    this.targets.set(svgElement("text", { x, y: y + 15 }, group, caption), repeat);
  }

  drawEdges(root) {
    const paths = { edges: "", "edges-critical": "" };
    for (const to of this.layout.boxes)
      for (const from of to.earlier) {
        const [x, y] = [Math.min(from.x, to.x), Math.min(from.y, to.y)];
        if (!this.shows(x, y, Math.abs(from.x - to.x) + BOX.width, Math.abs(from.y - to.y) + BOX.height)) continue;
        paths[this.look(from).isCritical && this.look(to).isCritical ? "edges-critical" : "edges"] += edgePath(from, to);
      }
    for (const [name, d] of Object.entries(paths)) svgElement("path", { class: name, d }, root);
  }

  drawBox(box, root) {
    const { colour, title, note, figure, isCritical, isSelected, isDimmed } = this.look(box);
    const classes = ["node", isCritical && "critical", isSelected && "selected", isDimmed && "dimmed"];
    const group = svgElement("g", { class: classes.filter(Boolean).join(" "), transform: `translate(${box.x} ${box.y})` }, root);
    svgElement("rect", { ...BOX, rx: 5, fill: colour }, group);
    svgElement("text", { x: 8, y: 14 }, group, cut(title, figure ? 24 : 33));
    svgElement("text", { x: 8, y: 28, class: "note" }, group, cut(note, 35));
    svgElement("text", { x: BOX.width - 8, y: 14, class: "note", "text-anchor": "end" }, group, figure);
    this.targets.set(group, box);
  }
}
