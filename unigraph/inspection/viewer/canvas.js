// Which part of a layout is in view, and at what scale.

const LEAST_READABLE = 0.75, MOST_FITTED = 1.25, MOST_SCALE = 4, MARGIN = 16;
// Pixels drawn beyond each side, so that most frames of a pan only move what is there.
const OVERSCAN = 150;

const contains = (outer, inner) =>
  inner.x >= outer.x && inner.x + inner.width <= outer.x + outer.width &&
  inner.y >= outer.y && inner.y + inner.height <= outer.y + outer.height;

class Canvas {
  x = 0;
  y = 0;
  scale = 1;

  constructor(svg, looks) {
    this.svg = svg;
    this.drawing = new Drawing(svgElement("g", {}, svg), looks);
    new ResizeObserver(() => this.move(this.x, this.y)).observe(svg);
  }

  get fittingScale() {
    const room = (size) => Math.max(size - 2 * MARGIN, 1), { svg, layout } = this;
    return Math.min(room(svg.clientWidth) / layout.width, room(svg.clientHeight) / layout.height, MOST_FITTED);
  }

  // What is in view, and `margin` pixels round it, in the layout's units.
  area(margin = 0) {
    const { svg, scale } = this;
    const width = (svg.clientWidth + 2 * margin) / scale, height = (svg.clientHeight + 2 * margin) / scale;
    return { x: (-this.x - margin) / scale, y: (-this.y - margin) / scale, width, height };
  }

  // The box under a point of the view, or the frame whose caption is there.
  shapeAt(x, y) {
    const { left, top } = this.svg.getBoundingClientRect();
    const caption = document.elementFromPoint(left + x, top + y)?.closest(".caption");
    const point = { x: (x - this.x) / this.scale, y: (y - this.y) / this.scale, width: 0, height: 0 };
    return this.drawing.targets.get(caption) ?? this.layout.boxes.find((box) => contains(box, point));
  }

  move(x, y) {
    Object.assign(this, { x, y });
    this.pending ||= requestAnimationFrame(() => this.draw());
  }

  pan(dx, dy) {
    this.move(this.x + dx, this.y + dy);
  }

  zoom(factor, x = this.svg.clientWidth / 2, y = this.svg.clientHeight / 2) {
    const scale = Math.min(Math.max(this.scale * factor, Math.min(this.fittingScale / 2, this.scale)), MOST_SCALE);
    const ratio = scale / this.scale;
    this.scale = scale;
    this.move(x - (x - this.x) * ratio, y - (y - this.y) * ratio);
  }

  fit(leastScale = 0) {
    this.scale = Math.max(this.fittingScale, leastScale);
    this.move(Math.max((this.svg.clientWidth - this.layout.width * this.scale) / 2, MARGIN), MARGIN);
  }

  reveal(box) {
    if (this.scale >= LEAST_READABLE && contains(this.area(), box)) return;
    const { svg } = this, scale = (this.scale = Math.max(this.scale, LEAST_READABLE));
    const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
    this.move(svg.clientWidth / 2 - x * scale, svg.clientHeight / 2 - y * scale);
  }

  // For when the layout or its looks have changed.
  redraw() {
    this.drawn = null;
    this.move(this.x, this.y);
  }

  draw() {
    cancelAnimationFrame(this.pending);
    this.pending = 0;
    const { drawing, drawn, scale } = this;
    drawing.root.setAttribute("transform", `translate(${this.x} ${this.y}) scale(${scale})`);
    if (drawn?.scale === scale && contains(drawn.area, this.area())) return;
    this.drawn = { scale, area: this.area(OVERSCAN) };
    drawing.draw(this.layout, this.drawn.area, scale);
  }
}
