"""A captured call, and its replay: copy in, launch, copy back, copy out."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from unigraph import trees
from unigraph.backend import Extent, Layout, Stream, backend_of
from unigraph.backend.memory import Ranges, apart
from unigraph.capture import Pool
from unigraph.capture.program import Program, Step
from unigraph.driver import events
from unigraph.runner.autograd.backward import Backward
from unigraph.runner.fallback import Code, Fallback, Refusal, refusal
from unigraph.runner.host.script import Frame, GuardFailure, Script, SideExit
from unigraph.runner.nesting import inline
from unigraph.runner.replay import stalls
from unigraph.runner.replay.breaks import CheckedBreak, ReplayDiverged
from unigraph.runner.replay.caller_arrays import CallerArrays
from unigraph.runner.replay.host_calls import leave_all
from unigraph.runner.replay.outputs import Outputs
from unigraph.runner.replay.playback import NO_SUBSTITUTES, Playback, Substitutes
from unigraph.runner.replay.races import Races
from unigraph.runner.replay.snapshot import Snapshot
from unigraph.runner.signature.call import Call
from unigraph.runner.state import edits, gradients

_STALLED = Fallback(Code.LIMIT, "another thread's replay is waiting in a host call", may_pass=True)


class Input(NamedTuple):
    """An argument's place in the pool. It is free between replays, like a temporary's."""

    leaf: int
    buffer: Layout
    may_be_written: bool


class ReplayFailed(GuardFailure):
    """An operator raised in a replay, whose work has been undone.

    The fast path takes this for any other stop, and hands the call on. `Executable.replay` then
    meets it again, and has the call made eagerly.
    """

    def __init__(self, fallback: Fallback) -> None:
        super().__init__(Script(), SideExit(0, None, fallback.reason), ())
        self.fallback = fallback


@dataclass(eq=False)
class Executable:
    program: Program
    pool: Pool
    """The program's pool, or the one whose saved-tensor pool that is."""
    inputs: list[Input]
    outputs: Outputs | None  # None for a call that raised
    borrows: bool
    carried: gradients.Carried
    versioned: list[int]
    """The arguments whose version a call raises."""
    versioned_state: list[Any]
    outside: Ranges
    """The memory, other than the pool's, that the graph may use."""
    written: Ranges
    """The part of that which it may write."""
    allocations: list[Extent] | None
    """Every block that a program with breaks allocates, in order, if they are all known."""
    uses_raw_pointers: bool
    uses_libraries: bool
    uses_collectives: bool
    edits_arguments: bool = False
    has_eager_calls: bool = False
    races: Races | None = None
    """What settles other threads' writes to carried slots. None if it carries no slot."""
    unset_gradients: Sequence[int] = ()
    """The carried gradients that the call at most writes in place, by position."""
    outlived: Mapping[int, Container[Step]] = field(default_factory=dict)
    """The gradients that the call drops, by leaf, each with the steps at which it is still held."""
    caller_arrays: CallerArrays | None = None
    """The arguments to update around eager calls. With any, a frame ends with the call's parts."""
    playback: Playback | None = None
    backward: Backward | None = None
    retained: Sequence[int] = ()
    """The arguments that the call tells to keep their gradients."""
    kinds: tuple[Hashable, ...] = ()
    """`Call.kinds` at the capture, if the graph depends on them."""
    rollback: Callable[[Executable, Frame, Stream], AbstractContextManager[object]] | None = None
    """Surrounds a launch whose operators may raise."""
    fused: tuple[str, ...] = ()
    """The operators and lines of each fused kernel."""
    replays: int = 0

    def __post_init__(self) -> None:
        self.has_effects = bool(self.carried or self.edits_arguments)
        """If so, what is carried and the edits follow the result, in a tuple."""
        self.writes_inputs = any(each.may_be_written for each in self.inputs)
        self.bytes_copied_back = sum(e.buffer.nbytes for e in self.inputs if e.may_be_written)
        self.buffers = Ranges(each.buffer.extent for each in self.inputs)
        if self.outputs and not self.borrows:
            self.outputs.arrays.clear()
        elif self.outputs and (autograd := self.program.backend.semantics.autograd):
            for array in self.outputs.arrays.values():
                autograd.note_borrowed(array)

    @property
    def may_write_unseen(self) -> bool:
        """Whether the graph may write what no guard reaches, such as a guest's generator."""
        return self.uses_raw_pointers or bool(self.program.guests)

    @property
    def awaits_backward(self) -> bool:
        return self.backward is not None and self.backward.is_awaited

    @property
    def is_second_order(self) -> bool:
        """Whether a replay's backward has been differentiated, which ends its use."""
        return self.backward is not None and self.backward.second_order.is_seen

    @property
    def reserved_bytes(self) -> int:
        """Beyond its pool's."""
        return 0 if self.program.pool is self.pool else self.program.pool.reserved_bytes

    def entangled(self, call: Call) -> list[int]:
        """The arguments whose copies would miss a write, since they share memory with state."""
        found = {
            leaf
            for leaf, _, may_be_written in self.inputs
            if (self.outside if may_be_written else self.written).overlaps(
                call.copied[leaf].layout.extent
            )
        }
        return [leaf for _, group in call.groups if found.intersection(group) for leaf in group]

    def replay(self, call: Call, is_dry_run: bool = False) -> Any:
        program, outputs = self.program, self.outputs
        backend, fence = program.backend, program.fence
        frame = self.playback.start(call.arguments.leaves) if self.playback else []
        if self.caller_arrays:
            frame.append(call.arguments.parts)
        pairs = [
            (each, each.buffer._replace(address=call.copied[each.leaf].layout.address))
            for each in self.inputs
        ]
        if not stalls.acquire(fence.lock):
            raise Refusal(_STALLED)
        try:
            if self.awaits_backward:
                raise refusal(Code.GRADIENTS, "another thread's call awaits its backward")
            stream = backend.current_stream(program.device.index)
            copy = partial(program.device.copy, stream=stream.handle)
            with program.among_guests(stream), fence.passed_by(stream):
                self._copy_in(pairs, copy)
                try:
                    _held_until_finished = self.launch(stream, frame)
                except ReplayFailed as failed:
                    raise Refusal(failed.fallback) from None
                arrays = {}
                if outputs:
                    arrays = (
                        outputs.arrays
                        if self.borrows and not is_dry_run
                        else outputs.allocate(copy)
                    )
                for each, argument in pairs:
                    # A borrowed result that is passed back in expired with this replay.
                    if each.may_be_written and not self._is_borrowed(argument):
                        copy(argument, each.buffer)
            self.replays += 1
        finally:
            fence.lock.release()
        return self.finish(call.arguments.parts, arrays, frame, is_dry_run)

    def launch(self, stream: Stream, frame: Frame, instead: Substitutes = NO_SUBSTITUTES) -> object:
        """Within the fence, once the inputs are in place. Hold what it gives until `finish`."""
        playback, rollback = self.playback, self.rollback
        if not (self.has_eager_calls or rollback):
            playback.run(frame, stream, instead) if playback else self.program.run(stream)
        else:
            if (caller_arrays := self.caller_arrays) is not None:
                caller_arrays.begin(frame[-1])
            entered = playback.script.entered if playback else None
            try:
                with inline(), rollback(self, frame, stream) if rollback else nullcontext():
                    playback.run(frame, stream, instead) if playback else self.program.run(stream)
            except ReplayDiverged as raised:
                with ExitStack() as on_failure:
                    on_failure.callback(leave_all, frame, entered)
                    raised.saved = raised.saved or SavedIntermediates(self, raised, stream)
                    on_failure.pop_all()
                raise
            except BaseException:
                leave_all(frame, entered)
                raise
            finally:
                if caller_arrays is not None:
                    caller_arrays.end()
        return self.backward.claim() if self.backward else None

    def mark_written(self, leaves: list[Any]) -> None:
        if written := [*map(leaves.__getitem__, self.versioned), *self.versioned_state]:
            if not self.program.guests:
                self.program.backend.semantics.mark_written(written)
                return
            for array in written:
                backend_of(array).semantics.mark_written([array])

    def finish(
        self, leaves: list[Any], arrays: dict[int, Any], frame: Frame, is_dry_run: bool = False
    ) -> Any:
        """A dry run's result has no history, and its effects are not applied."""
        if not is_dry_run:
            self.mark_written(leaves)
            for event in (program := self.program).events:
                events.record(event, program.backend.stream_handle(program.device.index))
            if self.retained and (autograd := self.program.backend.semantics.autograd):
                for number in self.retained:
                    autograd.retain_gradient(leaves[number])
        if not self.outputs:
            return None
        made = self.outputs.leaves(leaves, arrays, frame)
        if self.backward and not is_dry_run:
            made = self.backward.attach(leaves, made)
        result = self.outputs.build(made)
        if not self.has_effects or is_dry_run:
            return result
        races = self.races
        given = races.expected(leaves, frame) if races else None
        contested = self.carried.write(result[1], given, self.unset_gradients)
        if contested and races:
            races.settle(self.carried.slots, contested, frame)
        edits.apply(result[2])
        return result[0]

    def _is_borrowed(self, argument: Layout) -> bool:
        if not (self.borrows and self.outputs):
            return False
        return any(each.extent.overlaps(argument.extent) for each in self.outputs.copies.values())

    def _copy_in(self, pairs: list[tuple[Input, Layout]], copy: Any) -> None:
        backend, staged = self.program.backend, []
        sources = [argument for _, argument in pairs]
        for at, source in enumerate(sources):
            # Another graph's borrowed result may lie where this one's inputs go.
            if self.buffers.overlaps(source.extent):
                staged.append(backend.empty(source.shape, source.dtype, source.device))
                sources[at] = backend.layout(staged[-1])
                copy(sources[at], source)
        for (each, _), source in zip(pairs, sources, strict=True):
            copy(each.buffer, source)


class SavedIntermediates:
    """Copies of what a stopped replay has computed, made before any other can overwrite it."""

    def __init__(self, executable: Executable, stop: ReplayDiverged, stream: Stream) -> None:
        self.executable = executable
        is_after = stop.is_check and isinstance(stop.step, CheckedBreak)
        count = stop.step.allocations_after if is_after else stop.step.allocations  # type: ignore[union-attr]
        is_known = stop.can_resume and executable.allocations is not None
        self.blocks = (executable.allocations or [])[:count] if is_known else None
        arrays = executable.caller_arrays
        self._inputs = [
            each
            for each in executable.inputs
            # The rest of the call may keep a gradient that the captured path goes on to drop.
            if each.may_be_written or stop.step in executable.outlived.get(each.leaf, ())
            if not (arrays and arrays.is_stale(each.leaf))
        ]
        self._device = executable.program.device.index
        self._snapshot = Snapshot(executable.program.backend, self._device)
        wanted = Ranges([*(self.blocks or ()), *(each.buffer.extent for each in self._inputs)])
        self._snapshot.add(wanted.extents, stream)
        self.gradients: dict[int, Any] = {}
        """Those that the call has set so far, by position, if it has to end here."""
        if not is_known and isinstance(stop.step, CheckedBreak) and stop.step.gradients:
            spec, layouts = stop.step.gradients
            owners = [each for each in executable.carried.owners() if each is not None]
            if owners:  # any of them tells the kind of array
                copies = [each and _copy_of(each, owners[0], stream) for each in layouts]
                self.gradients = trees.rebuild(spec, copies)

    def write_back(self, leaves: list[Any]) -> None:
        """Give the caller's arguments what the replay has written to its copies of them."""
        for leaf, buffer, _ in self._inputs:
            address = backend_of(leaves[leaf]).layout(leaves[leaf]).address
            self._snapshot.restore_into(buffer._replace(address=address), buffer)

    def fits(self, blocks: Sequence[Extent]) -> bool:
        return [b - a for a, b in blocks] == [b - a for a, b in self.blocks or ()]

    def fill(self, blocks: Sequence[Extent], stream: Stream) -> None:
        """In order, so that a live block is written after any dead one that it overlaps."""
        for pair in zip(blocks, self.blocks or (), strict=True):
            new, old = (Layout.of_bytes(each, self._device) for each in pair)
            self._snapshot.restore_into(new, old, stream)


def _copy_of(layout: Layout, like: Any, stream: Stream) -> Any:
    """Return a new array with a layout's contents and strides."""
    backend, extent = backend_of(like), layout.extent
    count = (extent.stop - extent.start) // layout.itemsize
    flat = backend.empty((count,), layout.dtype, layout.device, like)
    target = layout._replace(address=backend.layout(flat).address)
    backend.device(layout.device).copy(target, layout, stream.handle)
    return apart(backend, backend.semantics.view(flat, target))
