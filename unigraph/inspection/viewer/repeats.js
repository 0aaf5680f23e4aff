// Finds stretches that run several times, one after another. Like branches that run side by side are not repeats.
// A place is a position in a scope's order, in which every edge leads forwards.

const MOST_TRIES = 48, LONGEST_STRETCH = 5000, LEAST_HIDDEN = 3;
// A layer may start a little of its work early, such as making a mask, and still follow the layer before.
const LEAST_SHARE_WAITING = 0.75;

const hiddenBy = ({ length, count }) => (count - 1) * length;

function stepsOf({ nodes, order, edges }) {
  const steps = order.map((index) => ({ work: nodes[index].work, earlier: [], later: [] }));
  for (const [from, to] of edges) {
    const [earlier, later] = [nodes[from].place, nodes[to].place];
    steps[earlier].later.push(later);
    steps[later].earlier.push(earlier);
  }
  const latest = [];
  for (let place = steps.length - 1; place >= 0; place--) {
    steps[place].nextAlike = latest[steps[place].work];
    latest[steps[place].work] = place;
  }
  return steps;
}

// The places from `start` up to `end` that edges lead to from `origins`, in one direction.
function reachable(steps, origins, direction, start, end) {
  const found = new Set(origins);
  for (const place of found)
    for (const next of steps[place][direction]) if (next >= start && next < end) found.add(next);
  return found;
}

// Whether the next stretch has the same work and the same inner edges as the one at `start`.
function isCopied(steps, start, length) {
  const end = start + length;
  for (let place = start; place < end; place++) if (steps[place].work !== steps[place + length]?.work) return false;
  for (let place = start; place < end; place++) {
    const inner = steps[place].earlier.filter((earlier) => earlier >= start);
    const copied = steps[place + length].earlier.filter((earlier) => earlier >= end);
    if (inner.length !== copied.length || !inner.every((earlier) => copied.includes(earlier + length))) return false;
  }
  return true;
}

// Whether the next stretch waits for each last node of the one at `start`.
function isAwaited(steps, start, length) {
  const end = start + length, stretch = steps.slice(start, end);
  // Folded, a chain would show nothing of an overlap.
  const isChain = stretch.every((step, offset) => !offset || step.earlier.includes(start + offset - 1));
  const needed = isChain ? length : LEAST_SHARE_WAITING * length;
  return stretch.every((step, offset) => {
    if (step.later.some((later) => later < end)) return true;
    return reachable(steps, [start + offset], "later", end, end + length).size - 1 >= needed;
  });
}

function isRepeated(steps, start, length) {
  const end = start + length;
  const leadsOn = steps[end - 1].later.some((later) => later < end + length); // The cheapest test.
  return leadsOn && isCopied(steps, start, length) && isAwaited(steps, start, length);
}

function longestRun(steps, start) {
  let best = { start, length: 1, count: 1 }, other = steps[start].nextAlike;
  for (let tries = 0; other - start <= LONGEST_STRETCH && tries < MOST_TRIES; tries++) {
    const run = { start, length: other - start, count: 1 };
    const isMultiple = run.length % best.length === 0 && 2 * run.length <= best.count * best.length;
    while (!isMultiple && isRepeated(steps, start + hiddenBy(run), run.length)) run.count++;
    if (hiddenBy(run) > hiddenBy(best)) best = run;
    other = steps[other].nextAlike;
  }
  return best;
}

// A branch that leaves or joins midway runs beside a part of the run, so the run is cut there.
function cutAtBranches(steps, { start, length, count }) {
  const end = start + length * count, inside = steps.slice(start, end);
  const [firstSource, lastTarget] = [
    least(inside, (step) => least(step.earlier, Number)),
    most(inside, (step) => most(step.later, Number)),
  ];
  const placesFrom = (first) => Array.from({ length }, (_, offset) => first + offset);
  const before = reachable(steps, placesFrom(start), "earlier", firstSource, start);
  const after = reachable(steps, placesFrom(end - length), "later", end, lastTarget + 1);
  const isJoined = (place) => steps[place].earlier.some((earlier) => earlier < start && !before.has(earlier));
  const isLeft = (place) => steps[place].later.some((later) => later >= end && !after.has(later));
  const pieces = [{ start, length, count: 1 }];
  for (let next = start + length; next < end; next += length) {
    if (placesFrom(next - length).some(isLeft) || placesFrom(next).some(isJoined))
      pieces.push({ start: next, length, count: 1 });
    else pieces.at(-1).count++;
  }
  return pieces;
}

// Whether the repetitions come from different lines of the program, although they do the same.
function mixesLines({ nodes, order }, { start, length, count }) {
  const sources = order.slice(start, start + length * count).map((index) => nodes[index].source);
  return sources.some((source, offset) => source !== sources[offset % length]);
}

function findRepeats(scope) {
  const steps = stepsOf(scope), repeats = [];
  for (let start = 0; start < steps.length; ) {
    const run = longestRun(steps, start);
    if (hiddenBy(run) < LEAST_HIDDEN) {
      start++;
      continue;
    }
    for (const piece of cutAtBranches(steps, run))
      if (hiddenBy(piece) >= LEAST_HIDDEN)
        repeats.push({ ...piece, scope, isFolded: true, mixesLines: mixesLines(scope, piece) });
    start += run.length * run.count;
  }
  return repeats;
}
