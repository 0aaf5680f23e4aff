// The mouse and fingers on the canvas: drag, pinch, scroll and tap.

const TAP_SLACK = { mouse: 3, other: 10 }, PIXELS_IN_LINE = 30;

// The middle of the pointers, and how far the first is from it.
function gripOf(pointers) {
  const points = [...pointers.values()];
  const mean = (axis) => points.reduce((sum, point) => sum + point[axis], 0) / points.length;
  const x = mean("x"), y = mean("y");
  return { x, y, spread: Math.hypot(points[0].x - x, points[0].y - y) };
}

function listenForGestures(canvas, onTap) {
  const { svg } = canvas, pointers = new Map();
  let mayBeTap = false;

  function pointOf(event) {
    const { left, top } = svg.getBoundingClientRect();
    return { x: event.clientX - left, y: event.clientY - top };
  }

  svg.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    // A redraw removes the element that was touched.
    svg.setPointerCapture(event.pointerId);
    pointers.set(event.pointerId, pointOf(event));
    mayBeTap = pointers.size === 1;
  });

  svg.addEventListener("pointermove", (event) => {
    const last = pointers.get(event.pointerId);
    if (!last) return;
    const point = pointOf(event), slack = TAP_SLACK[event.pointerType] ?? TAP_SLACK.other;
    if (mayBeTap && Math.hypot(point.x - last.x, point.y - last.y) <= slack) return;
    mayBeTap = false;
    const before = gripOf(pointers), after = gripOf(pointers.set(event.pointerId, point));
    canvas.pan(after.x - before.x, after.y - before.y);
    if (before.spread && after.spread) canvas.zoom(after.spread / before.spread, after.x, after.y);
  });

  svg.addEventListener("pointerup", (event) => {
    const point = pointers.get(event.pointerId);
    pointers.delete(event.pointerId);
    const shape = point && mayBeTap && canvas.shapeAt(point.x, point.y);
    if (shape) onTap(shape);
  });

  svg.addEventListener("pointercancel", (event) => pointers.delete(event.pointerId));

  svg.addEventListener("wheel", (event) => {
    event.preventDefault();
    const { x, y } = pointOf(event), unit = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? 1 : PIXELS_IN_LINE;
    if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) canvas.pan(-event.deltaX * unit, 0);
    else canvas.zoom(Math.exp((-event.deltaY * unit) / 500), x, y);
  }, { passive: false });
}
