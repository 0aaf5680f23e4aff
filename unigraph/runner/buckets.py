"""Pads calls up to a few sizes, so that a few graphs serve them all."""

from __future__ import annotations

import bisect
import functools
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from unigraph import portable
from unigraph.backend import Array, Backend
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.runner import trees
from unigraph.runner.call import Arguments, overlapping
from unigraph.runner.report import Blocker


class Buckets:
    """Pad axis `dim` of the arguments `args` with `fill`, up to the next of `sizes`.

    By default every array that is not static and has that axis is padded. `fill` may map
    argument names to values. `masked` says that the padding adds nothing to gradients.
    """

    def __init__(
        self,
        sizes: Iterable[int],
        dim: int = 0,
        args: str | Iterable[str] | None = None,
        fill: float | Mapping[str, float] = 0,
        masked: bool = False,
    ) -> None:
        given = list(sizes) if isinstance(sizes, Iterable) else []
        if not given or not all(_is_integer(size) and size > 0 for size in given):
            raise ValueError(
                f"The bucket sizes are {sizes!r}. Give positive integers, as in [1, 2, 4]."
            )
        if not _is_integer(dim):
            raise ValueError(f"dim is {dim!r}. Give the number of the axis to pad.")
        self.sizes = tuple(sorted(set(map(int, given))))
        self.dim, self.fill, self.masked = int(dim), fill, masked
        self.args = None if args is None else (args,) if isinstance(args, str) else tuple(args)
        if self.args == () or not all(isinstance(name, str) for name in self.names()):
            raise ValueError(f"args is {args!r}. Give the names of the arguments to pad.")
        values = fill.values() if isinstance(fill, Mapping) else [fill]
        if not all(isinstance(value, numbers.Number) for value in values):
            raise ValueError(f"fill is {fill!r}. Give a number, or one for each argument's name.")

    def __repr__(self) -> str:
        return f"Buckets({list(self.sizes)}, dim={self.dim}, args={self.args}, fill={self.fill})"

    def names(self) -> list[str]:
        """The arguments that the options mention."""
        return [*(self.args or ()), *(self.fill if isinstance(self.fill, Mapping) else ())]


def _is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


class Padding:
    """One call, padded; or with `size`, resized to exactly that."""

    def __init__(
        self,
        buckets: Buckets,
        arguments: Arguments,
        static: Collection[str],
        size: int | None = None,
    ) -> None:
        self._buckets, self.original = buckets, arguments
        self.arguments = arguments
        self._pairs: dict[int, tuple[Operand, Any]] = {}
        chosen = self._chosen(static)
        lengths = {operand.layout.shape[buckets.dim] for operand in chosen.values()}
        if len(lengths) > 1:
            raise ValueError(
                f"The arguments to pad have different sizes on axis {buckets.dim}: "
                f"{sorted(lengths)}. Name those that share one size in Buckets(args=...)."
            )
        self._length = min(lengths, default=0)
        at = bisect.bisect_left(buckets.sizes, self._length)
        if size is None and at == len(buckets.sizes):
            raise Blocker(
                f"a size is beyond the largest bucket, {buckets.sizes[-1]}", "Add a larger bucket"
            )
        self._size = size or buckets.sizes[at]
        if not chosen or (self._size == self._length and size is None):
            return
        unique = {id(operand.array): number for number, operand in chosen.items()}
        extents = {number: chosen[number].layout.extent for number in unique.values()}
        if any(len(group) > 1 for _, group in overlapping(extents)):
            raise Blocker("arguments to pad share memory", "Pass separate arrays")
        leaves = list(arguments.leaves)
        for number in unique.values():
            self._pairs[number] = (
                chosen[number],
                self._resized(chosen[number], arguments.owners[number]),
            )
        for number, operand in chosen.items():
            leaves[number] = self._pairs[unique[id(operand.array)]][1]
        self.arguments = arguments.with_leaves(leaves)

    def _chosen(self, static: Collection[str]) -> dict[int, Operand]:
        names, chosen = self._buckets.args, {}
        for number, (leaf, name) in enumerate(
            zip(self.original.leaves, self.original.owners, strict=True)
        ):
            if name in static or (names and name not in names) or not (owner := find_owner(leaf)):
                continue
            operand = Operand.of(leaf)
            if self._has_axis(operand) and not owner.semantics.is_parameter(leaf):
                chosen[number] = operand
        return chosen

    def _has_axis(self, operand: Operand) -> bool:
        return -len(operand.layout.shape) <= self._buckets.dim < len(operand.layout.shape)

    def _shape(self, operand: Operand, size: int) -> tuple[int, ...]:
        shape = list(operand.layout.shape)
        shape[self._buckets.dim] = size
        return tuple(shape)

    def _head(self, operand: Operand, size: int) -> Any:
        backend = operand.backend
        return backend.semantics.view(
            operand.array, operand.layout._replace(shape=self._shape(operand, size))
        )

    def _resized(self, operand: Operand, name: str) -> Any:
        if self._length > self._size:
            operand = Operand.of(self._head(operand, self._size))
        fill = self._buckets.fill
        value = fill.get(name, 0) if isinstance(fill, Mapping) else fill
        array, backend, layout = operand
        shape = self._shape(operand, self._size)
        larger = backend.semantics.padded(array, shape, value)
        if larger is None:
            larger = portable.zeros(shape, like=array)
            target = Operand.of(larger)
            if value or np.signbit(np.real(value)):
                scalar = Operand.of(_scalar(backend, layout.device, layout.dtype, value))
                portable.copy(larger, _as(scalar, shape=shape, strides=(0,) * len(shape)))
            portable.copy(_as(target, shape=layout.shape), array)
        return larger

    def write_back(self, written: Collection[int] | None) -> None:
        """Hand the padded arguments' writes to the caller: `written` leaves, or all if unknown."""
        for operand, larger in self._pairs.values():
            aliases = {at for at, leaf in enumerate(self.arguments.leaves) if leaf is larger}
            may_be_written = written is None or aliases.intersection(written)
            if may_be_written and not operand.layout.repeats_elements:
                portable.copy(operand.array, _as(Operand.of(larger), shape=operand.layout.shape))

    def cut(self, result: Any) -> Any:
        """Cut back each new array whose axis has the bucket's size."""
        if not self._pairs:
            return result
        originals = {id(larger): operand.array for operand, larger in self._pairs.values()}
        kept = set(map(id, self.arguments.leaves))
        flattener = trees.Flattener(closed=kept, objects=False)
        form = flattener.add(result)
        for leaf in flattener.leaves:
            if id(leaf) not in kept and id(leaf) not in originals and find_owner(leaf):
                operand = Operand.of(leaf)
                if (
                    self._has_axis(operand)
                    and operand.layout.shape[self._buckets.dim] == self._size
                ):
                    originals[id(leaf)] = self._head(operand, self._length)
        return trees.rebuild(form, [originals.get(id(leaf), leaf) for leaf in flattener.leaves])


def _as(operand: Operand, **changes: Any) -> Array:
    return Array(operand.backend, operand.layout._replace(**changes), operand.storage)


@functools.cache
def _scalar(backend: Backend, device: int, dtype: str, value: float) -> Any:
    return portable.asarray(np.array([value]).astype(dtype), device=device, backend=backend)
