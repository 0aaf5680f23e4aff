"""Runs one formula of a rule beside the framework's operator, and looks for a bit that differs.

A trial is a series of rounds in memory of its own. Each round fills the operands, runs the formula
and the operator, and compares their results on the device. Only the last round is waited for.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unigraph.driver.layout import Extent, Layout
from unigraph.driver.protocol import Device, KernelSource, Launch
from unigraph.fusion import samples
from unigraph.fusion.dataflow import ALIGNMENT, Step, View
from unigraph.fusion.expression import Expression, RowMoments, reads_in, scalars_in
from unigraph.fusion.kernel import Backend, arguments_of, code_of
from unigraph.fusion.lowering import Member, lower
from unigraph.fusion.samples import Bits
from unigraph.fusion.source import Source, header, source_of

CHUNK = 1 << 23
"""The elements of one round of an exhaustive trial. With fewer, launches would take the time."""
_GRANULE = 1 << 12  # elements; a multiple of what any block of a formula's kernel takes
_ELEMENTS_IN_ROWS = 1 << 21
_FAR_FROM_ZERO = 200.0  # among such values, an error in a mean is large beside their spread
_RANDOM_SINGLES = 64
_MOST_ORDINARY_ROUNDS, _ROUNDS_APART = 32, 1013  # the latter in elements of the samples
_NONE_FOUND = (1 << 64) - 1
_THREADS, _MOST_BLOCKS = 256, 1 << 13


def tool(name: str) -> KernelSource:
    return KernelSource(header("trial.cuh"), f"unigraph_{name}", None)


TOOLS = ("count_up", "tile", "compare")


class Operands(NamedTuple):
    """The layouts of the arrays that a rule is tried on, each at the start of its own buffer.

    An elementwise rule is tried on `CHUNK` elements in a row, whatever the user's shapes were.
    `singles` are the operands that have one element, which takes a new value in each round.
    """

    given: tuple[Layout, ...]
    target: Layout
    read: tuple[int, ...]
    singles: tuple[int, ...]
    is_flat: bool

    @classmethod
    def of(cls, step: Step) -> Operands:
        assert step.formula and step.formula.claim
        given, target = [each.layout for each in step.given], step.writes[0].layout
        reads = list(reads_in(step.formula.expression))
        read = tuple(sorted({each.slot for each in reads}))
        if not step.formula.claim.at_any_size:
            # Rounding to a half hides nearly every difference in a row's moments, so that takes
            # many rows. Their number changes no moment, though it may change the order of a sum.
            for slot in {each.slot for each in reads if isinstance(each, RowMoments)}:
                shape = _ELEMENTS_IN_ROWS // target.shape[-1], target.shape[-1]
                given[slot] = Layout.row_major(0, shape, given[slot].dtype, target.device)
                target = target._replace(shape=shape)
            moved = tuple(each._replace(address=each.address % ALIGNMENT) for each in given)
            dense = Layout.row_major(0, target.shape, target.dtype, target.device)
            return cls(moved, dense, read, (), is_flat=False)
        numbers = range(len(given) - len(step.formula.numbers), len(given))
        arrays = [at for at in read if at not in numbers]
        singles = tuple(numbers)
        # An array with no axes may count for less when mixed types are promoted, so it stays so.
        is_mixed = len({given[at].dtype for at in arrays} - {"bool"}) > 1
        if is_mixed and any(given[at].shape for at in arrays):
            singles = (*(at for at in arrays if not given[at].shape), *singles)
        return cls(
            tuple(_flat(each, CHUNK * (at not in singles)) for at, each in enumerate(given)),
            _flat(target, CHUNK),
            read,
            singles,
            is_flat=True,
        )

    @property
    def needs_counting(self) -> bool:
        """Whether there is one operand, of 32 bits. Samples hold every value of a narrower one."""
        sizes = [self.given[at].itemsize for at in self.read]
        return self.is_flat and not self.singles and sizes == [4]


def _flat(layout: Layout, count: int) -> Layout:
    """Returns `count` elements in a row, with the layout's rank; for 0, one element and no axes."""
    shape = (*[1] * (len(layout.shape) - 1), count) if count else ()
    return Layout.row_major(0, shape, layout.dtype, layout.device)


class Trial:
    """One formula of a step's rule. Each method returns the first difference in words, or None."""

    def __init__(
        self,
        step: Step,
        expression: Expression,
        backend: Backend,
        device: Device,
        flags: tuple[str, ...],
    ) -> None:
        assert step.formula and step.formula.claim
        self._reference = step.formula.claim.at_any_size or step.formula.reference
        self._limits = [largest for _, largest in step.formula.numbers]
        self.expression, self._operands = expression, Operands.of(step)
        self._backend, self._device, self._flags = backend, device, flags
        self._stream = backend.stream_handle(device.index)
        given, target = self._operands[:2]
        views = tuple(itertools.starmap(View, enumerate(given)))
        self._member = Member("trial", expression, views, View(len(given), target), True)
        self._lowered = lower([self._member])
        self._arrays: list[Any] = []

    @cached_property
    def _source(self) -> Source:
        return source_of(self._lowered, [self._member])

    @cached_property
    def code(self) -> KernelSource:
        return code_of(self._source, None, self._flags)

    def on_every_value(self) -> str | None:
        """Counts through all 2**32 values of the only operand."""
        (slot,) = self._operands.read

        def fill(given: Sequence[Layout], number: int) -> None:
            first = np.uint32(number * CHUNK)
            self._launch("count_up", CHUNK, given[slot], np.uint64(CHUNK), first)

        return self._run(CHUNK, (1 << 32) // CHUNK, fill)

    def on_samples(self) -> str | None:
        """Tries awkward values and random ones."""
        operands = self._operands
        scalars = list(scalars_in(self.expression))
        awkward = {at: samples.awkward(operands.given[at].dtype, scalars) for at in operands.read}
        count, rounds = (self._flat_rounds if operands.is_flat else self._shaped_rounds)(awkward)

        def fill(given: Sequence[Layout], number: int) -> None:
            for at, (start, stop) in rounds[number].items():
                size = given[at].extent.stop - given[at].address
                pattern = np.uint64(start), np.uint64(stop - start)
                self._launch("tile", size, given[at], np.uint64(size), *pattern)

        return self._run(count, len(rounds), fill)

    def _flat_rounds(self, awkward: Mapping[int, Bits]) -> tuple[int, list[dict[int, Extent]]]:
        """Returns the length of the arrays, and each round's patterns by slot.

        The arrays' awkward values meet in all pairings in each round; the singles' across rounds.
        """
        given, singles = self._operands.given, self._operands.singles
        arrays = [at for at in awkward if at not in singles]
        pairings = np.meshgrid(*(awkward[at] for at in arrays))
        count = math.prod(len(awkward[at]) for at in arrays) + samples.RANDOM_COUNT
        shared = {
            at: self._upload(np.append(each, samples.at_random(given[at].dtype, at)))
            for at, each in zip(arrays, pairings, strict=True)
        }
        special = [self._one_by_one(self._in_range(at, awkward[at])) for at in singles]
        stride = samples.RANDOM_COUNT // _RANDOM_SINGLES
        drawn = [
            self._one_by_one(self._in_range(at, samples.at_random(given[at].dtype, at)[::stride]))
            for at in singles
        ]
        values = itertools.chain(itertools.product(*special), zip(*drawn, strict=False))
        rounds = [shared | dict(zip(singles, each, strict=True)) for each in values]
        return -(-count // _GRANULE) * _GRANULE, rounds

    def _shaped_rounds(self, awkward: Mapping[int, Bits]) -> tuple[int, list[dict[int, Extent]]]:
        """Returns the same, for an operator that has to keep its shapes.

        One NaN hides a whole row, so most rounds have none. In the others, the first operand is
        one awkward value throughout, or has a few among ordinary ones, or has nothing else.
        """
        given, (first, *_) = self._operands.given, awkward
        count = math.prod(self._operands.target.shape)
        plain = {at: samples.ordinary(given[at].dtype, at % 4) for at in awkward}
        usual = {at: self._upload(each) for at, each in plain.items()}
        rounds = []
        for start in range(min(-(-_ELEMENTS_IN_ROWS // count), _MOST_ORDINARY_ROUNDS)):
            skipped = {at: start * _ROUNDS_APART * given[at].itemsize for at in usual}
            rounds.append({at: Extent(a + skipped[at], b) for at, (a, b) in usual.items()})
        shifted = samples.ordinary(given[first].dtype, 0, _FAR_FROM_ZERO)
        rounds.append(usual | {first: self._upload(shifted)})
        rounds += (usual | {first: each} for each in self._one_by_one(awkward[first]))
        sparse = plain[first].copy()
        sparse[1::_ROUNDS_APART] = np.resize(awkward[first], len(sparse[1::_ROUNDS_APART]))
        rounds.append(usual | {first: self._upload(sparse)})
        rounds.append({at: self._upload(np.roll(each, at)) for at, each in awkward.items()})
        return count, rounds

    def _in_range(self, slot: int, values: Bits) -> Bits:
        """Leaves out the values of a changing number for which the operator might raise."""
        given = self._operands.given
        if (number := slot - len(given) + len(self._limits)) < 0:
            return values
        sizes = np.abs(samples.numbers_of(values.copy(), given[slot].dtype).astype(np.float64))
        return np.compress(~np.isfinite(sizes) | (sizes <= self._limits[number]), values)

    def _run(
        self, count: int, rounds: int, fill: Callable[[Sequence[Layout], int], None]
    ) -> str | None:
        operands = self._operands

        def allocated(layout: Layout) -> Layout:
            layout = _flat(layout, count) if operands.is_flat and layout.shape else layout
            return layout._replace(address=self._allocate(layout.extent.stop) + layout.address)

        def play(number: int, with_operator: bool = True) -> None:
            fill(given, number)
            self._device.launch(self.code, launch, self._stream)
            if with_operator:  # last, since it may write to an operand
                self._reference(expected, given)

        got, expected, given = allocated(operands.target), allocated(operands.target), []
        for at, each in enumerate(operands.given):
            is_result = at not in operands.read and each == operands.target
            given.append(expected if is_result else allocated(each))
        origins = [each.address // ALIGNMENT * ALIGNMENT for each in (*given, got)]
        blocks = self._source.blocks * count // math.prod(operands.target.shape)
        arguments = arguments_of(self._lowered, dict(enumerate(origins)))
        launch = Launch((blocks, 1, 1), (self._source.threads, 1, 1), 0, arguments)
        found = self._upload(np.array([_NONE_FOUND], np.uint64))
        top = np.uint64(samples.INFINITY.get(got.dtype, _NONE_FOUND))
        compared = np.uint64(found.start), got, expected, np.uint64(count), np.int32(got.itemsize)
        try:
            for number in range(rounds):
                play(number)
                self._launch("compare", count, *compared, top, np.uint64(number * count))
            first = int(self._device.download(found, self._stream).view(np.uint64)[0])
            if first == _NONE_FOUND:
                return None
            number, index = divmod(first, count)
            play(number)
            results = f"{self._element(got, index)}, not {self._element(expected, index)}"
            if not (operands.is_flat and operands.read):
                return f"it gives {results}"
            play(number, with_operator=False)
            values = (self._element(given[at], index) for at in operands.read)
            return f"for {' and '.join(values)} it gives {results}"
        finally:
            self._arrays.clear()

    def _allocate(self, nbytes: int) -> int:
        self._arrays.append(self._backend.empty((nbytes,), "uint8", self._device.index))
        return self._backend.layout(self._arrays[-1]).address

    def _upload(self, values: Bits) -> Extent:
        address = self._allocate(values.nbytes)
        self._device.upload(address, values, self._stream)
        return Extent(address, address + values.nbytes)

    def _one_by_one(self, values: Bits) -> list[Extent]:
        starts = range(*self._upload(values), values.itemsize)
        return [Extent(each, each + values.itemsize) for each in starts]

    def _element(self, array: Layout, index: int) -> str:
        start = array.address + index * array.itemsize * bool(array.shape)
        data = self._device.download(Extent(start, start + array.itemsize), self._stream)
        return str(samples.numbers_of(data, array.dtype)[0])

    def _launch(self, name: str, count: int, *arguments: Any) -> None:
        blocks = min(-(-count // _THREADS), _MOST_BLOCKS)
        launch = Launch((blocks, 1, 1), (_THREADS, 1, 1), 0, arguments)
        self._device.launch(tool(name), launch, self._stream)
