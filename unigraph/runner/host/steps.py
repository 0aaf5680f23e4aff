"""The steps that a script puts between two segments."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from unigraph.backend import Backend, GpuDevice, Layout, Stream
from unigraph.backend.memory import without_broadcast
from unigraph.backend.operand import Operand
from unigraph.capture.outcome import Outcome
from unigraph.capture.session import Capture
from unigraph.driver.api import DriverError
from unigraph.driver.mailbox import FORMATS, Mailbox, has_mailboxes
from unigraph.errors import CaptureError, UnsupportedError
from unigraph.location import Location
from unigraph.runner.host.script import Frame, Site
from unigraph.runner.host.tracing import examples_in, getter


class HostStep:
    """An operator that runs eagerly, since it waits for the device or takes a changing value.

    Unlike an eager function it has no effect but on its arguments, so it can be undone.
    """

    def __init__(
        self,
        backend: Backend,
        name: str,
        where: Location | None,
        modes: Hashable,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.name, self.where, self.modes = name, where, modes
        self.example: tuple[Site, Outcome] | None = None
        """For a read: what it gave in the warm-up."""
        self.register: int | None = None
        """Takes what it read: a host value, or the layouts of its new arrays."""
        self.buffers: dict[int, Layout] = {}
        """Where the next segment reads those arrays, by their place in the result."""
        self.mailbox: Mailbox | None = None
        """For a read of one number: where the segment before has posted it."""
        self.allocations = 0
        """How many blocks the capture had allocated before it."""
        self.operators = 0
        """How many operators the call had run before it."""
        self._copies: list[Layout] = []
        self._outline: Hashable = ()
        self._backend, self._function = backend, function
        self._get_args, self._get_kwargs = getter(args), getter(kwargs)
        self._args: tuple[Any, ...] = () if self._get_args else examples_in(args)
        self._kwargs = {} if self._get_kwargs else kwargs

    @property
    def reads_item(self) -> bool:
        """Whether all that it does is read one number."""
        return bool(self.example) and self._backend.semantics.reads_item(self._function)

    def reading(self, alias: Callable[[Any], Any], mailbox: Mailbox | None) -> HostStep:
        """Return the same read of one number, from the array that `alias` gives for its own."""
        step = copy.copy(self)
        step._args, step.mailbox = (alias(self._args[0]),), mailbox
        return step

    def set_buffers(self, buffers: dict[int, Layout]) -> None:
        self.buffers, self._outline = buffers, outline(buffers.values())
        self._copies = list(map(without_broadcast, buffers.values()))

    def write_into(self, array: Any) -> bool:
        """Have the operator put its one result straight into that array, if it can."""
        if writer := self._backend.semantics.with_output(self._function):
            self._function = partial(writer, array)
        return bool(writer)

    def launch(self, stream: Stream) -> None:
        raise UnsupportedError(
            f"The graph needs the host for {self.name} ({self.where}), so it can only run as part "
            "of a call. Profile a function that ends before that line."
        )

    def run(self, frame: Frame, stream: Stream) -> None:
        if self.mailbox and self.register is not None:
            try:
                frame[self.register] = self.mailbox.read(stream.handle)
                return
            except DriverError:
                pass  # a kernel has failed, and the framework should say so in its own way
        args = self._get_args(frame) if self._get_args else self._args
        kwargs = self._get_kwargs(frame) if self._get_kwargs else self._kwargs
        result = self._function(*args, **kwargs)
        if self.buffers:
            result = self._carry(arrays_of(result), stream)
        if self.register is not None:
            frame[self.register] = result

    def _carry(self, arrays: Any, stream: Stream) -> Hashable:
        layouts = [self._backend.layout(arrays[at]) for at in self.buffers]
        found = outline(layouts)
        if found == self._outline:
            for target, layout in zip(self._copies, layouts, strict=True):
                source = target._replace(address=layout.address)
                self._backend.device(target.device).copy(target, source, stream.handle)
        elif self.register is None:
            raise CaptureError(
                f"{self.name} ({self.where}) gave an array of another type than at the capture. "
                "Keep the numbers that it is given of one type."
            )
        return found


def post(capture: Capture, operand: Operand) -> Mailbox | None:
    """Have the open segment write an array's one number to a mailbox, if that is possible."""
    device, stream = capture.device, capture.backend.stream_handle(capture.device.index)
    is_possible = operand.layout.dtype in FORMATS and stream == capture.stream.handle
    if not (is_possible and isinstance(device, GpuDevice) and has_mailboxes(device)):
        return None
    with capture.memory_tracker.work(None, stream, [operand], []):
        mailbox = Mailbox(device, operand.layout, stream)
    capture.program.retained.append(mailbox)
    return mailbox


def arrays_of(result: Any) -> Any:
    return result if isinstance(result, tuple | list) else (result,)


def outline(layouts: Any) -> Hashable:
    """All that later work relies on. The stride of an axis with one element means nothing."""
    return tuple(
        [
            (shape, dtype, *[step for size, step in zip(shape, strides, strict=True) if size > 1])
            for _, shape, strides, dtype, _ in layouts
        ]
    )
