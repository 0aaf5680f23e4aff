"""What a capture leaves behind: steps to launch, and all that they need kept alive."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Protocol

from unigraph.backend import Extent, Stream
from unigraph.backend.capture_lock import capture_lock
from unigraph.backend.guests import Guest, all_on, ordered_with, other_streams
from unigraph.capture.ops import Buffer, Op, shared
from unigraph.capture.pool import Pool, resources_of
from unigraph.capture.segment import Segment
from unigraph.driver.protocol import CaptureStatus
from unigraph.errors import GraphStateError
from unigraph.location import Location

_NOTHING = nullcontext()


class EagerStep(Protocol):
    """A step that is a call, made under the framework's `modes`, unless those are None."""

    name: str
    where: Location | None
    modes: Hashable

    def launch(self, stream: Stream) -> None: ...


Step = Segment | EagerStep
StepLauncher = Callable[[Step, Stream], None]


def _launch_step(step: Step, stream: Stream) -> None:
    step.launch(stream)


class Program:
    """A capture is a list of steps; a plain one has a single segment."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.steps: list[Step] = []
        self.has_breaks = False
        self.hazards: list[Callable[[], str | None]] = []
        self.launched: list[Step] = []
        self.aside: list[Step] = []
        """Segments that are no steps, and have to live as long."""
        self.ops: list[Op] = []
        self.buffers: list[Buffer] = []
        """Those that the capture is known to have allocated, in order."""
        self.kept: dict[Extent, object] = {}
        self.retained: list[object] = []
        self.events: list[int] = []
        """The handles of the user's events that a replay of a graphed call has to record."""
        self.guests: list[Guest] = []
        """Those that are known to have work in it."""
        resources = resources_of(pool)
        self.backend, self.device, self.fence = resources.backend, resources.device, resources.fence
        self._stream_handle = partial(self.backend.stream_handle, self.device.index)
        self._only: Segment | None = None
        close = partial(_close, pool, (self.aside, self.steps), self.kept, self.retained)
        capture_lock.after_death(self, close)

    def has_untraced_nodes(self) -> bool:
        nodes = sum(len(segment.graph) for segment in self.segments)
        return nodes != sum(len(op.nodes) for op in self.ops)

    def add_guest(self, guest: Guest) -> None:
        self.guests += [guest] * (guest not in self.guests)

    def guests_apart(self) -> set[int] | None:
        """The guests' current streams, if any is not the leader's."""
        return other_streams(self.guests, self.device.index, self._stream_handle()) or None

    def keep(self, extent: Extent, owner: object) -> None:
        """Keep a block from outside the capture alive."""
        # A second owner may be the real one, where the first only wraps a raw pointer.
        if self.kept.setdefault(shared(extent), owner) is not owner:
            self.retained.append(owner)

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]

    @property
    def caveat(self) -> str | None:
        """How replays would differ from eager runs, and the remedy, if a backend knows that."""
        return next((each.caveat for each in self.segments if each.caveat), None)

    def seal(self) -> None:
        """Note that no more steps will come."""
        first, *others = self.steps
        self.has_breaks = bool(others)
        self.hazards = [each.hazard for each in self.segments if each.hazard]
        self.launched = [s for s in self.steps if not (isinstance(s, Segment) and s.is_empty)]
        if isinstance(first, Segment) and not (others or first.replayer or first.is_empty):
            self._only = first

    @property
    def executable_handle(self) -> int:
        """The one executable graph that is the whole replay, or 0 if there is more to it."""
        return self._only.executable.handle if self._only and self._only.executable else 0

    def damage(self) -> str | None:
        """What has made it unsafe to launch, if anything has."""
        for hazard in self.hazards:
            if cause := hazard():
                return cause
        return None

    def launch(self, stream: Stream | None = None, by: StepLauncher | None = None) -> None:
        fence, only = self.fence, self._only
        with fence.lock:
            if self.hazards and (cause := self.damage()):
                raise GraphStateError(f"{cause}. Call reset(), and capture again.")
            handle = self._stream_handle() if stream is None else stream.handle
            if only and handle == fence.resident and not (by or self.guests):
                only.executable.launch(handle)  # type: ignore[union-attr]
                return
            if stream is None:
                stream = self.backend.current_stream(self.device.index)
            if self.device.capture_status(handle) is not CaptureStatus.NONE:
                raise replay_inside_capture()
            with self.among_guests(stream), fence.passed_by(stream):
                self.run(stream, by or _launch_step)

    def among_guests(self, stream: Stream) -> AbstractContextManager[None]:
        """Surrounds a replay, which uses what guests have computed on their own streams."""
        return ordered_with(self.guests, self.device, stream) if self.guests else _NOTHING

    def run(self, stream: Stream, launch: StepLauncher = _launch_step) -> None:
        """Launch each step, for a caller that has passed the fence."""
        if not self.has_breaks:
            for step in self.launched:
                launch(step, stream)
            return
        backend, semantics = self.backend, self.backend.semantics
        is_current = stream.handle == self._stream_handle()
        modes = semantics.local_modes()
        with (
            self.fence.reserved(),
            all_on(self.guests, self.device, stream) if self.guests else _NOTHING,
            nullcontext() if is_current else backend.use_stream(stream, self.device.index),
        ):
            for step in self.launched:
                if isinstance(step, Segment) or step.modes in (None, modes):
                    launch(step, stream)
                else:
                    with semantics.under(step.modes):
                        launch(step, stream)


def replay_inside_capture() -> GraphStateError:
    return GraphStateError(
        "A graph cannot be replayed inside a capture. End the capture first, or run the "
        "graph's work itself, so that it is recorded."
    )


def _close(
    pool: Pool, lists: Sequence[list[Step]], *held: dict[Extent, object] | list[object]
) -> None:
    resources = resources_of(pool)
    with resources.device.relaxed():
        resources.fence.wait()  # or an allocator could hand out memory that a replay still uses
        for steps in lists:
            while steps:
                if isinstance(step := steps.pop(), Segment):
                    step.close()
        for objects in held:
            objects.clear()
