"""Pads one call up to its bucket, and cuts its results back."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Container, Mapping
from typing import Any

import numpy as np

from unigraph import portable, trees
from unigraph.backend import Array, Backend
from unigraph.backend.memory import Ranges, overlapping
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.runner.bucket_sizes import Buckets
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.signature.arguments import CARRIED, Arguments

Shapes = Mapping[int, tuple[int, ...]]
"""The shape of each array in a result, by its position among the leaves."""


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
        self._versions: list[int] = []
        chosen = self._chosen(static)
        lengths = {operand.layout.shape[buckets.dim] for operand in chosen.values()}
        if len(lengths) > 1:
            raise ValueError(
                f"The arguments to pad have different sizes on axis {buckets.dim}: "
                f"{sorted(lengths)}. Name those that share one size in Buckets(args=...)."
            )
        self.length = min(lengths, default=0)
        at = bisect.bisect_left(buckets.sizes, self.length)
        if size is None and at == len(buckets.sizes):
            raise refusal(
                Code.PADDING,
                f"a size is beyond the largest bucket, {buckets.sizes[-1]}",
                "Add a larger bucket",
            )
        self.size = size or buckets.sizes[at]
        if not chosen or (self.size == self.length and size is None):
            return
        unique = {id(operand.array): number for number, operand in chosen.items()}
        extents = {number: chosen[number].layout.extent for number in unique.values()}
        others = (each for each in arguments.leaves if id(each) not in unique and find_owner(each))
        memory = Ranges(each.layout.extent for each in map(_operand, others) if each)
        is_shared = any(len(group) > 1 for _, group in overlapping(extents))
        if is_shared or any(map(memory.overlaps, extents.values())):
            raise refusal(Code.PADDING, "arguments to pad share memory", "Pass separate arrays")
        leaves = list(arguments.leaves)
        for number in unique.values():
            self._pairs[number] = (
                chosen[number],
                self._resized(chosen[number], arguments.owners[number]),
            )
        for number, operand in chosen.items():
            leaves[number] = self._pairs[unique[id(operand.array)]][1]
        self.arguments = arguments.with_leaves(leaves)
        self._versions = [
            each.backend.semantics.version(copy) for each, copy in self._pairs.values()
        ]

    def _chosen(self, static: Collection[str]) -> dict[int, Operand]:
        names, chosen = self._buckets.args, {}
        for number, (leaf, name) in enumerate(
            zip(self.original.leaves, self.original.owners, strict=True)
        ):
            is_chosen = name not in static and name not in CARRIED and (not names or name in names)
            if not (is_chosen and (owner := find_owner(leaf))):
                continue
            if owner.semantics.is_parameter(leaf):
                continue
            if not ((operand := _operand(leaf)) and owner.semantics.can_copy(leaf)):
                reason = f"argument {self.original.paths()[number]} cannot be copied, to be padded"
                raise refusal(Code.PADDING, reason, "Pass a plain, dense array")
            if self._has_axis(operand):
                chosen[number] = operand
        return chosen

    def _has_axis(self, operand: Operand) -> bool:
        return -len(operand.layout.shape) <= self._buckets.dim < len(operand.layout.shape)

    def _shape(self, operand: Operand, size: int) -> tuple[int, ...]:
        shape = list(operand.layout.shape)
        shape[self._buckets.dim] = size
        return tuple(shape)

    def _fill(self, name: str) -> float:
        fill = self._buckets.fill
        return fill.get(name, 0) if isinstance(fill, Mapping) else fill

    def _resized(self, operand: Operand, name: str) -> Any:
        if self.length > self.size:
            operand = Operand.of(_head(operand, self._shape(operand, self.size)))
        value = self._fill(name)
        array, backend, layout = operand
        shape = self._shape(operand, self.size)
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
        for (operand, larger), version in zip(self._pairs.values(), self._versions, strict=True):
            aliases = {at for at, leaf in enumerate(self.arguments.leaves) if leaf is larger}
            semantics, shape = operand.backend.semantics, operand.layout.shape
            if operand.layout.repeats_elements:
                continue
            if semantics.version(larger) != version:  # autograd has to learn of the write
                operand.array[...] = larger[tuple(map(slice, shape))]
            elif written is None or aliases.intersection(written):
                portable.copy(operand.array, _as(Operand.of(larger), shape=shape))

    def originals(self) -> list[Operand]:
        """Return the caller's arrays that were padded."""
        return [operand for operand, _ in self._pairs.values()]

    def packing(self) -> tuple[bool, ...]:
        """Return which of `originals` are row-major, as all their padded copies are."""
        return tuple(each.layout.is_row_major for each in self.originals())

    def fills(self) -> list[float]:
        """Return the value that each of `originals` was padded with."""
        return [self._fill(self.original.owners[number]) for number in self._pairs]

    def shares_memory_with(self, memory: Ranges) -> bool:
        return any(memory.overlaps(operand.layout.extent) for operand in self.originals())

    def counterparts(self) -> dict[int, Any]:
        """Map the id of each padded array, and each copied container, to the caller's own."""
        containers = zip(self.arguments.containers, self.original.containers, strict=True)
        arrays = {id(larger): operand.array for operand, larger in self._pairs.values()}
        return arrays | {id(copy): original for copy, original in containers}

    def cut(self, result: Any, shapes: Shapes, state: Container[int]) -> Any:
        """Return a replay's result with its arrays cut to `shapes`, and the caller's arguments."""
        real = self.counterparts()
        flattener = trees.Flattener(closed=trees.AnyOf(real, state), objects=True)
        spec, leaves = flattener.add(result), flattener.leaves
        for at, shape in shapes.items():
            if isinstance(leaf := leaves[at], np.ndarray):
                head: Any = tuple(map(slice, shape))
                real.setdefault(id(leaf), leaf if leaf.shape == shape else leaf[head].copy("K"))
        new = {at: Operand.of(leaves[at]) for at in shapes if id(leaves[at]) not in real}
        groups = overlapping({id(each.array): each.layout.extent for each in new.values()})
        aliased = {key for _, group in groups if len(group) > 1 for key in group}
        for at, operand in new.items():
            key = id(operand.array)
            if key not in real and operand.layout.shape != shapes[at]:
                head = _head(operand, shapes[at])
                # Eager's result would have no gaps. Aliases must stay aliases, though.
                is_own = key not in aliased and not self._is_view_of_argument(operand)
                real[key] = _compact(head) if is_own and operand.layout.is_dense else head
        # `shapes` counts the leaves within the arguments' tuples, so those were opened above.
        tuples = dict(zip(map(id, self.arguments.tuples), self.original.tuples, strict=True))
        if any(id(each) in tuples for each in flattener.tuples):
            real |= tuples
            flattener = trees.Flattener(closed=trees.AnyOf(real, state), objects=True)
            spec, leaves = flattener.add(result), flattener.leaves
        if not any(id(leaf) in real for leaf in leaves):
            return result
        return trees.rebuild(spec, [real.get(id(leaf), leaf) for leaf in leaves])

    def _is_view_of_argument(self, operand: Operand) -> bool:
        arrays = filter(None, map(_operand, filter(find_owner, self.arguments.leaves)))
        return any(each.layout.extent.overlaps(operand.layout.extent) for each in arrays)


def _operand(array: Any) -> Operand | None:
    try:
        return Operand.of(array)
    except (TypeError, RuntimeError):  # it has no plain layout
        return None


def _head(operand: Operand, shape: tuple[int, ...]) -> Any:
    return operand.backend.semantics.view(operand.array, operand.layout._replace(shape=shape))


def _compact(array: Any) -> Any:
    _, backend, layout = Operand.of(array)
    if layout.is_dense:
        return array
    compact = backend.semantics.compact(array)
    if compact is None:
        compact = portable.empty(like=array)
        portable.copy(compact, array)
    return compact


def _as(operand: Operand, **changes: Any) -> Array:
    return Array(operand.backend, operand.layout._replace(**changes), operand.storage)


@functools.cache
def _scalar(backend: Backend, device: int, dtype: str, value: float) -> Any:
    return portable.asarray(np.array([value]).astype(dtype), device=device, backend=backend)
