"""Finds which of the caller's arrays each eager call of a capture can get at.

Any eager function may reach an argument through its own state. The gradients from before the call
are many, so they count only where code of the user's runs, which may hold one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from unigraph.backend import Extent, Layout, backend_of
from unigraph.backend.memory import Index, Ranges, family_of
from unigraph.capture.breaks import Break, EagerCall
from unigraph.capture.outcome import Given
from unigraph.capture.pool import resources_of
from unigraph.runner.fallback import Code, Refusal, refusal
from unigraph.runner.record.static_inputs import StaticInputs
from unigraph.runner.replay.breaks import CheckedBreak
from unigraph.runner.replay.caller_arrays import Access, CallerArrays, Copies, Part
from unigraph.runner.replay.executable import Executable


class Exposure:
    """Notes the arguments' copies that eager calls are given, and plans what replaces them."""

    def __init__(self, given: StaticInputs) -> None:
        self._given = given
        self._layouts = {leaf: given.operands[leaf].layout for leaf in given.copied_leaves()}
        self._layouts |= given.grad_buffers.buffers
        self._parts: dict[CheckedBreak, list[Part]] = {}
        self._index: Index[int] | None = None
        self._refusal: Refusal | None = None

    def note(self, step: CheckedBreak, call: EagerCall) -> None:
        """Note an eager call, while the capture still has the arrays that it is given."""
        index = self._index = self._index or Index((e.extent, n) for n, e in self._layouts.items())
        parts: dict[int, Part] = {}
        stand_ins: list[Any] = []
        freed = self._given.grad_buffers.dropped
        for at, (array, backend, layout) in enumerate(call.operands):
            if not (leaves := [n for n in index.overlapping(layout.extent) if n not in freed]):
                continue
            stand_ins = stand_ins or self._given.leaves()
            holders = [n for n in leaves if self._holds(n, layout) and backend.owns(stand_ins[n])]
            if not holders:
                self._refuse(step, "is given")
            elif id(array) in parts:
                parts[id(array)].positions.append(at)
            elif own := [n for n in holders if stand_ins[n] is array]:
                parts[id(array)] = Part(own[0], None, [at])
            else:
                base, start = stand_ins[holders[0]], self._layouts[holders[0]].address
                is_apart = family_of(backend, array) != family_of(backend_of(base), base)
                view = layout._replace(address=layout.address - start)
                parts[id(array)] = Part(holders[0], view, [at], is_apart)
        self._parts[step] = list(parts.values())

    def _holds(self, leaf: int, layout: Layout) -> bool:
        whole: Extent = self._layouts[leaf].extent
        return whole.start <= layout.extent.start and layout.extent.stop <= whole.stop

    def _refuse(self, step: Break, verb: str) -> None:
        reason = f"the eager function {step.name} {verb} a view that reaches beyond an argument"
        remedy = "Pass the whole array, or name it in static="
        self._refusal = self._refusal or refusal(Code.BREAK, reason, remedy, step.where)

    def plan(self, executable: Executable, may_borrow: bool) -> CallerArrays | None:
        """Return what keeps the caller's arrays and their copies alike, if there are any.

        `may_borrow` is whether any graph of the pool may give borrowed results.
        """
        buffers = {each.leaf: each.buffer for each in executable.inputs}
        accesses: dict[Break, Access] = {}
        for step, parts in self._parts.items():
            self._check_result(step, parts)
            leaves = self._in_reach(step, buffers, executable)
            lent = frozenset(each.leaf for each in parts if each.leaf in buffers) - leaves
            accesses[step] = Access(leaves, [each for each in parts if each.leaf in leaves], lent)
        if self._refusal:
            raise self._refusal
        program = executable.program
        pool = resources_of(program.pool).extents() if may_borrow and buffers else []
        if pool is None:
            reason = f"{program.backend.name} does not say if an argument lies in the graph's pool"
            raise refusal(Code.BREAK, reason, "With eager breaks, leave out outputs= and pool=")
        written = [each.leaf for each in executable.inputs if each.may_be_written]
        is_opaque = executable.allocations is None
        copies = Copies(
            buffers,
            written,
            executable.outlived,
            self._given.passed_containers(),
            is_opaque,
            Ranges(pool),
            any(each.runs_users_code for each in self._parts),
        )
        return CallerArrays(program, accesses, copies) or None

    def _in_reach(
        self, step: CheckedBreak, buffers: Mapping[int, Any], executable: Executable
    ) -> frozenset[int]:
        gradients, outlived = self._given.grad_buffers.buffers, executable.outlived
        if step.uses_only_arguments:
            return frozenset()
        if not step.runs_users_code:
            return frozenset(buffers).difference(gradients)
        return frozenset(n for n in buffers if n not in outlived or step in outlived[n])

    def _check_result(self, step: CheckedBreak, parts: list[Part]) -> None:
        """Refuse a result that lies beside an argument, since the graph has no copy of that."""
        by_position = {at: each for each in parts for at in each.positions}
        for source in step.outcome.sources if step.outcome else ():
            if isinstance(source, Given) and source.view and source.number in by_position:
                leaf, view, *_ = by_position[source.number]
                start = self._layouts[leaf].address + (view.address if view else 0)
                layout = source.view._replace(address=start + source.view.address)
                if layout.nbytes and not self._holds(leaf, layout):
                    self._refuse(step, "returns")
