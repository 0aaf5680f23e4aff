"""Chooses which operators share a kernel, and which of their results it has to store."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unigraph.fusion.dataflow import Dataflow, View, origin_of
from unigraph.fusion.lowering import Cut, Lowered, Member, lower

_MOST_MEMBERS = 256
_LARGEST_ALONE = 1 << 19  # elements


class Group(NamedTuple):
    """Its kernel is launched in place of its last step. Its buffers are numbered afresh."""

    steps: tuple[int, ...]
    members: tuple[Member, ...]
    origins: tuple[tuple[int, int], ...]
    """For each of its buffers: the capture's buffer, and an offset into that."""
    lowered: Lowered


def groups_of(flow: Dataflow) -> Iterator[Group]:
    known: dict[tuple[Member, ...], Lowered | int] = {}  # layers repeat themselves
    fed = {at for steps in flow.feeds.values() for at in steps}
    for run in _runs(flow):
        waiting = _independent_parts(flow, run)
        while waiting:
            members, origins = _members_of(flow, steps := waiting.pop())
            if len(steps) == 1 and fed.isdisjoint(steps) and not _gains_alone(members[0], steps[0]):
                continue
            if (outcome := known.get(members)) is None:
                try:
                    outcome = known[members] = lower(members)
                except Cut as cut:
                    outcome = known[members] = min(max(cut.member, 1), len(members) - 1)
            if not isinstance(outcome, int):
                yield Group(steps, members, origins, outcome)
            elif len(steps) > 1:
                waiting += steps[outcome:], steps[:outcome]


def _gains_alone(member: Member, step: int) -> bool:
    """If it can be dropped, or is small enough to start before the kernel ahead of it ends."""
    is_small = math.prod(member.target.layout.shape) <= _LARGEST_ALONE
    return not member.is_stored or (is_small and step > 0)


def stores_enough(group: Group, flow: Dataflow) -> bool:
    """For another capture of the same steps, in which arrays may have lived longer."""
    pairs = zip(group.members, _members_of(flow, group.steps)[0], strict=True)
    is_kept = all(planned.is_stored or not needed.is_stored for planned, needed in pairs)
    return is_kept and all(map(flow.is_fusible, group.steps))


def _runs(flow: Dataflow) -> Iterator[tuple[int, ...]]:
    """Steps that are fusible. Any other step between them can go ahead of those before it."""
    run: list[int] = []
    read: set[int] = set()
    written: set[int] = set()
    for at, step in enumerate(flow.steps):
        reads, writes = ({view.buffer for view in each} for each in (step.reads, step.writes))
        is_fusible = flow.is_fusible(at)
        must_wait = not is_fusible and (written & (reads | writes) or read & writes)
        if must_wait or step.follows_barrier or len(run) == _MOST_MEMBERS:
            yield tuple(run)
            run, read, written = [], set(), set()
        if is_fusible:
            run.append(at)
            read |= reads
            written |= writes
    yield tuple(run)


def _independent_parts(flow: Dataflow, run: Sequence[int]) -> list[tuple[int, ...]]:
    """One kernel for steps that are neither neighbours nor linked would join parallel branches."""
    written = {view.buffer for at in run for view in flow.steps[at].writes}
    parts: list[tuple[set[int], list[int]]] = []  # the written buffers that each uses; its steps
    for at in run:
        step = flow.steps[at]
        buffers, steps = written & {view.buffer for view in (*step.reads, *step.writes)}, [at]
        for part in [each for each in parts if each[0] & buffers or at - 1 in each[1]]:
            parts.remove(part)
            buffers, steps = buffers | part[0], steps + part[1]
        parts.append((buffers, steps))
    return [tuple(sorted(steps)) for _, steps in parts]


def _members_of(
    flow: Dataflow, numbers: Sequence[int]
) -> tuple[tuple[Member, ...], tuple[tuple[int, int], ...]]:
    steps = [flow.steps[at] for at in numbers]
    starts: dict[int, int] = {}
    for buffer, layout in (view for step in steps for view in (*step.given, step.writes[0])):
        start = origin_of(layout.address)
        starts[buffer] = min(starts.get(buffer, start), start)
    renumbered = {buffer: at for at, buffer in enumerate(starts)}

    def local(view: View) -> View:
        address = view.layout.address - starts[view.buffer]
        return View(renumbered[view.buffer], view.layout._replace(address=address))

    members: list[Member] = []
    later: dict[int, list[View]] = {}
    for step in reversed(steps):
        assert step.formula
        target = step.writes[0]
        is_overwritten = any(each.covers(target) for each in later.get(target.buffer, ()))
        # Branches hold all that a launch has used, so a capture with them could not show it dead.
        is_older = flow.first_write[target.buffer] not in numbers
        is_needed = is_older or flow.is_needed_after(target.buffer, numbers[-1])
        is_stored = is_needed and not is_overwritten
        later.setdefault(target.buffer, []).append(target)
        given = tuple(map(local, step.given))
        members.append(Member(step.name, step.formula.expression, given, local(target), is_stored))
    return tuple(reversed(members)), tuple(starts.items())
