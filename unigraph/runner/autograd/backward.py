"""The backward of a graphed forward pass: a graphed function of the outputs' gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Protocol

from unigraph.backend import Link, Tape
from unigraph.backend.capture_lock import capture_lock
from unigraph.capture.program import Program
from unigraph.capture.session import current_capture
from unigraph.runner.autograd.lending import lending
from unigraph.runner.autograd.second_order import SecondOrder
from unigraph.runner.fallback import Code, Fallback
from unigraph.runner.stats import Report


class Child(Protocol):
    report: Report

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def freeze(self) -> None: ...


class _Lease:
    """Alive while a backward may still read what a replay saved."""


class Backward:
    """The backward of one captured forward pass, which is attached to each replay's results.

    An int among `inputs` and `saved` is an argument's leaf; anything else is state.

    `copies` has the buffers of the copied arguments that the backward reads, by their leaves.
    """

    def __init__(
        self,
        tape: Tape,
        inputs: Sequence[Any],
        saved: Sequence[Any],
        copies: Mapping[int, Any],
        positions: Sequence[int],
        objects: Sequence[int],
    ) -> None:
        self._tape, self._inputs, self._saved, self._copies = tape, inputs, saved, copies
        self._positions, self._objects = positions, objects
        self._lease: Callable[[], object] = lambda: None

    def start(
        self, program: Program, forward: Callable[..., Any], make_child: Callable[[Any], Child]
    ) -> None:
        self._exclusive = partial(_exclusive, program)
        self.second_order = SecondOrder(program.backend.semantics)
        self.child = make_child(partial(_differentiate, self._tape, self._exclusive, forward))

    @property
    def is_awaited(self) -> bool:
        return self._lease() is not None

    def claim(self) -> object:
        """Under the pool's lock, for a replay. Hold what it gives until `attach`."""
        lease = _Lease()
        self._lease = weakref.ref(lease)
        return lease

    def attach(self, arguments: list[Any], results: list[Any]) -> list[Any]:
        inputs, saved = (
            [arguments[each] if type(each) is int else each for each in arrays]
            for arrays in (self._inputs, self._saved)
        )
        objects = tuple([arguments[number] for number in self._objects])
        copies = [(buffer, arguments[number]) for number, buffer in self._copies.items()]
        backward = partial(self._replay, objects)
        link = Link(inputs, saved, copies, backward, self._eagerly, [self._lease()])
        outputs = [results[position] for position in self._positions]
        with lending.kept_off:
            attached = dict(zip(map(id, outputs), self._tape.attach(outputs, link), strict=True))
        return [attached.get(id(leaf), leaf) for leaf in results]

    def _replay(self, objects: tuple[Any, ...], gradients: tuple[Any, ...], *options: Any) -> Any:
        return self.child.call((gradients, objects, *options), {})

    @contextmanager
    def _eagerly(self, reason: str) -> Iterator[None]:
        self.second_order.note_backward()
        with self._exclusive():
            yield
        # Not before: a backward that raises as eager's does needs no warning beside that.
        self.child.report.fall_back(Fallback(Code.GRADIENTS, reason))


def _differentiate(
    tape: Tape,
    exclusive: Callable[[], AbstractContextManager[object]],
    forward: object,
    gradients: tuple[Any, ...],
    objects: object,
    *options: Any,
) -> tuple[Any, ...]:
    """`forward` and its `objects` are here to be guarded: hooks and custom backwards read them."""
    with exclusive():
        return tape.differentiate(gradients, *options)


@contextmanager
def _exclusive(program: Program) -> Iterator[None]:
    """The tape works on the stream that it was captured on, also when it runs eagerly."""
    if current_capture():
        yield
        return
    with capture_lock:
        yield
    stream = program.backend.current_stream(program.device.index)
    with program.fence.lock, program.fence.passed_by(stream):
        pass  # so that the next replay waits for it
