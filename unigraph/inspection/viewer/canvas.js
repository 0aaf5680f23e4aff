// Which part of a layout is in view, and at what scale.

const LEAST_READABLE = 0.75, MOST_FITTED = 1.25, MOST_SCALE = 4, MARGIN = 16;
// Pixels drawn beyond each side, so that most frames of a pan only move what is there.
const OVERSCAN = 150;
// A graph opens at the earliest of its first boxes that brings this share of the fullest view's boxes into view.
const OPENING = { candidates: 200, share: 0.6 };

const contains = (outer, inner) =>
  inner.x >= outer.x && inner.x + inner.width <= outer.x + outer.width &&
  inner.y >= outer.y && inner.y + inner.height <= outer.y + outer.height;

class Canvas {
  x = 0;
  y = 0;
  scale = 1;
  // Whether the user has moved the view since it was opened.
  isMoved = false;

  constructor(svg, looks) {
    this.svg = svg;
    this.drawing = new Drawing(svgElement("g", {}, svg), looks);
    new ResizeObserver(() => this.schedule()).observe(svg);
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

  schedule() {
    this.pending ||= requestAnimationFrame(() => this.draw());
  }

  move(x, y) {
    Object.assign(this, { x, y, isMoved: true });
    this.schedule();
  }

  // Moves as near to a place as it can without leaving the layout. What fits the view is at its top, and centred.
  moveWithin(x, y) {
    const { svg, layout, scale } = this;
    const spareX = svg.clientWidth - layout.width * scale, spareY = svg.clientHeight - layout.height * scale;
    const clamped = (offset, spare) => Math.min(Math.max(offset, spare - MARGIN), MARGIN);
    this.move(spareX > 2 * MARGIN ? spareX / 2 : clamped(x, spareX), clamped(y, spareY));
  }

  boxesInView() {
    const area = this.area();
    return this.layout.boxes.filter((box) => contains(area, box));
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

  fit() {
    this.scale = this.fittingScale;
    this.moveWithin(MARGIN, MARGIN);
  }

  // Shows the start of the graph at a readable scale. Long edges or a short branch can leave the corner blank.
  open() {
    const scale = (this.scale = Math.max(this.fittingScale, LEAST_READABLE));
    const firsts = this.layout.boxes.slice(0, OPENING.candidates);
    const corners = [{ x: 0, y: least(firsts, (box) => box.y) }, ...firsts];
    const moveTo = ({ x, y }) => this.moveWithin(MARGIN - x * scale, MARGIN - (y - GAP.caption) * scale);
    const counts = corners.map((corner) => {
      moveTo(corner);
      return this.boxesInView().length;
    });
    const enough = OPENING.share * most(counts, Number);
    moveTo(corners[counts.findIndex((count) => count >= enough)]);
    this.isMoved = false;
  }

  reveal(box) {
    if (this.scale >= LEAST_READABLE && contains(this.area(), box)) return;
    const { svg } = this, scale = (this.scale = Math.max(this.scale, LEAST_READABLE));
    const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
    this.moveWithin(svg.clientWidth / 2 - x * scale, svg.clientHeight / 2 - y * scale);
  }

  // If the view is blank, brings the nearest box to its middle.
  leaveBlankSpace() {
    const { layout: { boxes }, scale } = this, area = this.area();
    if (!boxes.length || this.boxesInView().length) return;
    const offsetOf = (box) => [area.x - box.x + (area.width - box.width) / 2, area.y - box.y + (area.height - box.height) / 2];
    const [dx, dy] = boxes.map(offsetOf).reduce((best, each) => (Math.hypot(...each) < Math.hypot(...best) ? each : best));
    this.moveWithin(this.x + dx * scale, this.y + dy * scale);
  }

  // For when the layout or its looks have changed.
  redraw() {
    this.drawn = null;
    this.schedule();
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
