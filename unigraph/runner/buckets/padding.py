"""Pads one call up to its bucket, and cuts its results back."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Container, Mapping
from functools import partial
from typing import Any

import numpy as np

from unigraph import portable, trees
from unigraph.backend import Array, Backend
from unigraph.backend.memory import Ranges, overlapping
from unigraph.backend.operand import Operand
from unigraph.backend.registry import find_owner
from unigraph.location import warn
from unigraph.runner.bucket_sizes import Buckets
from unigraph.runner.fallback import Code, refusal
from unigraph.runner.inputs.arguments import CARRIED, Arguments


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
            raise refusal(
                Code.PADDING,
                f"a size is beyond the largest bucket, {buckets.sizes[-1]}",
                "Add a larger bucket",
            )
        self._size = size or buckets.sizes[at]
        if not chosen or (self._size == self._length and size is None):
            return
        unique = {id(operand.array): number for number, operand in chosen.items()}
        extents = {number: chosen[number].layout.extent for number in unique.values()}
        if any(len(group) > 1 for _, group in overlapping(extents)):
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

    def _chosen(self, static: Collection[str]) -> dict[int, Operand]:
        names, chosen = self._buckets.args, {}
        for number, (leaf, name) in enumerate(
            zip(self.original.leaves, self.original.owners, strict=True)
        ):
            is_chosen = name not in static and name not in CARRIED and (not names or name in names)
            if not (is_chosen and (owner := find_owner(leaf))):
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

    def shares_memory_with(self, memory: Ranges) -> bool:
        return any(memory.overlaps(operand.layout.extent) for operand, _ in self._pairs.values())

    def finish(self, result: Any, state: Container[int]) -> Any:
        """The result cut back to size. Changes to the arguments' containers reach the caller."""
        if not self._pairs:
            return result
        padded = self.arguments
        originals = {id(larger): operand.array for operand, larger in self._pairs.values()}
        pairs = list(zip(self.original.containers, padded.containers, strict=True))
        originals |= {id(copy): original for original, copy in pairs}
        cut = partial(self._cut, originals, _Either({*map(id, padded.leaves), *originals}, state))
        if padded.changed():
            for original, copy in pairs:
                trees.overwrite(original, copy, cut)
        return cut(result)

    def _cut(self, originals: dict[int, Any], older: Container[int], value: Any) -> Any:
        """Cut back each new array whose axis has the bucket's size."""
        flattener = trees.Flattener(closed=older, objects=True)
        spec = flattener.add(value)
        new = {
            id(leaf): Operand.of(leaf)
            for leaf in flattener.leaves
            if not (id(leaf) in older or id(leaf) in originals) and find_owner(leaf)
        }
        groups = overlapping({key: each.layout.extent for key, each in new.items()})
        aliased = {key for _, group in groups if len(group) > 1 for key in group}
        for key, operand in new.items():
            shape = operand.layout.shape
            if self._has_axis(operand) and shape[self._buckets.dim] == self._size:
                head = self._head(operand, self._length)
                # Eager's result would have no gaps. Aliases must stay aliases, though.
                is_own = key not in aliased and not self._is_view_of_argument(operand)
                originals[key] = _compact(head) if is_own and operand.layout.is_dense else head
            elif self._size in shape and not all(map(trees.is_data, trees.kinds_in(spec))):
                warn(
                    "The result holds an object, such as a cache, with arrays that may be padded "
                    "on another axis, and those are not cut back. Do not return it."
                )
        if not any(id(leaf) in originals for leaf in flattener.leaves):
            return value
        return trees.rebuild(spec, [originals.get(id(leaf), leaf) for leaf in flattener.leaves])

    def _is_view_of_argument(self, operand: Operand) -> bool:
        arrays = (Operand.of(each) for each in self.arguments.leaves if find_owner(each))
        return any(each.layout.extent.overlaps(operand.layout.extent) for each in arrays)


def _compact(array: Any) -> Any:
    _, backend, layout = Operand.of(array)
    if layout.is_dense:
        return array
    compact = backend.semantics.compact(array)
    if compact is None:
        compact = portable.empty(like=array)
        portable.copy(compact, array)
    return compact


class _Either:
    def __init__(self, *sets: Container[int]) -> None:
        self._sets = sets

    def __contains__(self, item: object) -> bool:
        return any(item in each for each in self._sets)


def _as(operand: Operand, **changes: Any) -> Array:
    return Array(operand.backend, operand.layout._replace(**changes), operand.storage)


@functools.cache
def _scalar(backend: Backend, device: int, dtype: str, value: float) -> Any:
    return portable.asarray(np.array([value]).astype(dtype), device=device, backend=backend)
