"""Divides a listing into the lines of a graph, and steps that run as they were written.

Every partition begins and ends with a step, the head and the tail, which run outside the graph.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from unigraph.runner.policy import thresholds
from unigraph.runner.sizes.listing import Line, Listing, Same, Value, values_in


@dataclass(eq=False)
class Step:
    """Neighbouring lines that run outside the graph, as one Python function."""

    lines: list[Line] = field(default_factory=list)


class Partition(NamedTuple):
    """A listing's lines, divided into those ahead of the graph, within it, and after it."""

    head: Step
    body: list[Line | Step]
    tail: Step
    inside: Set[Value]
    """The values that lie in the graph's memory once the step that makes them has ended."""
    is_steady: bool
    """Whether the body has one set of layouts. If not, each size needs a graph of its own."""


def by_steadiness(listing: Listing) -> Partition | None:
    """Put the lines whose layouts never change in the graph, if that saves enough calls."""
    forced: set[Line] = set()
    outside: set[Value] = set()
    while True:
        runs, steady = _runs(listing, forced, outside)
        graphed = [line for is_graph, run in runs for line in run if is_graph]
        short = (run for is_graph, run in runs if is_graph and len(run) < thresholds.LEAST_LINES)
        new = {line for run in short for line in run}
        used = {each for line in graphed for each in (*line.operands, *line.targets)}
        unused = {each for each in steady - used if not each.is_argument}
        if not (new or unused):
            break
        forced, outside = forced | new, outside | unused
    steps = sum(not is_graph for is_graph, _ in runs)
    least = max(thresholds.LEAST_LISTED + thresholds.LINES_A_STEP * steps, _work_in(listing) // 2)
    if len(graphed) < least:
        return None
    parts: list[Line | Step] = []
    for is_graph, run in runs:
        parts += run if is_graph else [Step(run)]
    head = parts.pop(0) if type(parts[0]) is Step else Step()
    tail = parts.pop() if type(parts[-1]) is Step else Step()
    assert isinstance(head, Step) and isinstance(tail, Step)
    made = {each for line in head.lines for each in line.targets if not each.is_written}
    inside = {each for each in steady - made if not each.is_argument}
    partition = Partition(head, parts, tail, inside, is_steady=True)
    _add_questions(listing, partition, steady)
    return partition if _add_views(listing, partition) else None


def _is_question(line: Line) -> bool:
    """Return whether a line gives no new array and writes none, as a `to` that does nothing."""
    is_idle = all(type(each) is Same for each in line.results) and not line.writes
    return line.is_question or (is_idle and len(line.operands) < 2 and not line.is_ungraphable)


def _work_in(listing: Listing) -> int:
    return sum(not _is_question(each) for each in listing.lines)


def _runs(
    listing: Listing, forced: Set[Line], outside: Set[Value]
) -> tuple[list[tuple[bool, list[Line]]], set[Value]]:
    """Return the runs of lines, each with whether it is the graph's; and the steady values.

    A step's view is never steady, since a copy of it would not share the memory.
    """
    steady = {each for each in listing.arguments if each.is_steady}
    sides = []
    for line in listing.lines:
        if _is_question(line):
            continue
        is_graph = steady.issuperset(line.operands) and all(e.is_steady for e in line.targets)
        is_graph &= not (line.is_ungraphable or line in forced)
        viewed = {each.source for each in line.targets}
        for each in line.targets:
            if is_graph or (each.blank and not (each in viewed or each in outside)):
                steady.add(each)
        sides.append((is_graph, line))
    groups = groupby(sides, lambda each: each[0])
    return [(is_graph, [line for _, line in run]) for is_graph, run in groups], steady


def steps_of(partition: Partition) -> list[Step]:
    between = [each for each in partition.body if type(each) is Step]
    return [partition.head, *between, partition.tail]


def _add_questions(listing: Listing, partition: Partition, steady: set[Value]) -> None:
    """Put each question in the step that makes its latest operand, and so as early as can be.

    One about steady arrays alone always has the same answer, and is left out.
    """
    steps, home = steps_of(partition), dict.fromkeys(listing.arguments, 0)
    own = {line: at for at, step in enumerate(steps) for line in step.lines}
    in_body = set(partition.body)
    for step in steps:
        step.lines = []
    following = 1  # the step that comes after the latest line of the graph's
    for line in listing.lines:
        if line in in_body:
            home |= dict.fromkeys(line.targets, following)
            continue
        if line in own:
            at, following = own[line], own[line] + 1
        elif line.targets or not steady.issuperset(line.operands):
            at = max(map(home.__getitem__, line.operands), default=0)
        else:
            continue
        steps[at].lines.append(line)
        home |= dict.fromkeys(line.targets, at)


def _add_views(listing: Listing, partition: Partition) -> bool:
    """Have each step make its own views of the graph's memory, which it must not keep.

    Return False if that could give other values, since the memory is written.
    """
    makers = {each: line for line in listing.lines for each in line.targets}

    def is_borrowed(value: Value) -> bool:
        source, inside = value.source, partition.inside
        return value not in inside and bool(source and (source in inside or is_borrowed(source)))

    def remade(values: list[Value], known: set[Value]) -> Iterator[Line]:
        for value in values:
            if value not in known and is_borrowed(value):
                known.update((line := makers[value]).targets)
                yield from remade(line.operands, known)
                yield line

    for step in steps_of(partition):
        known = {each for line in step.lines for each in line.targets}
        wanted = [each for line in step.lines for each in line.operands]
        wanted += values_in(listing.outcome) if step is partition.tail else ()
        lines = list(remade(wanted, known))
        if any(each.root.is_written for line in lines for each in line.operands):
            return False
        if any(line.is_ungraphable for line in lines):
            return False
        step.lines[:0] = lines
    return True


def by_size(listing: Listing) -> Partition | None:
    """Put the longest run of lines that a graph can hold in one, if that is most of them."""
    groups = groupby(listing.lines, lambda line: line.is_ungraphable)
    runs = [(not is_outside, list(run)) for is_outside, run in groups]
    work = [sum(not _is_question(each) for each in run) * is_free for is_free, run in runs]
    if max(work, default=0) < max(thresholds.LEAST_LISTED, _work_in(listing) * 2 // 3):
        return None
    at = work.index(max(work))
    head, tail = (Step([e for _, run in each for e in run]) for each in (runs[:at], runs[at + 1 :]))
    body: list[Line] = []
    early = {*listing.arguments, *(each for line in head.lines for each in line.targets)}
    for line in runs[at][1]:
        # A call that takes another path should find that out before it is captured.
        is_early = line.is_question and early.issuperset(line.operands)
        (head.lines if is_early else body).append(line)
        early.update(line.targets if is_early else ())
    inside = {each for line in body for each in line.targets}
    later = {*values_in(listing.outcome), *(e for line in tail.lines for e in line.operands)}
    if not _free_numbers(listing).isdisjoint(e for line in body for e in line.operands):
        return None  # each of their values would need a graph
    # The graph works on copies of what it is given, and its results are copied out.
    if any(each not in inside for line in body for each in line.writes):
        return None
    if any(each.root.is_old and each.root in inside for each in later):
        return None
    return Partition(head, list(body), tail, inside, is_steady=False)


def _free_numbers(listing: Listing) -> set[Value]:
    """Return the changing numbers that come from an argument or a read, and not from sizes."""
    free = {each for each in listing.arguments if not each.form}
    for line in listing.lines:
        if not (line.is_question and free.isdisjoint(line.operands)):
            free.update(each for each in line.targets if not each.form)
    return free
