"""What a capture did, in a form that is the same for two captures that did the same."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable
from contextlib import suppress
from typing import Any

from unigraph import trees
from unigraph.backend import Backend, Extent
from unigraph.backend.operand import Operand
from unigraph.backend.wrappers import unwrap
from unigraph.runner.host.tracing import example_of
from unigraph.runner.host.value_tracers import Unknown
from unigraph.values import is_plain_type, token


class Outline:
    """A capture's own blocks go by their order, since another capture may put them elsewhere."""

    def __init__(self, outside: Container[Extent]) -> None:
        self._outside = outside
        self.items: list[object] = []
        self._numbers: dict[Extent, int] = {}
        self._count = 0

    def add(self, item: object) -> None:
        self.items.append(item)

    def add_blocks(self, blocks: Iterable[Extent]) -> None:
        for block in blocks:
            self._numbers[block], self._count = self._count, self._count + 1

    def add_work(self, name: str, operands: Iterable[Operand]) -> None:
        self.items.append((name, *map(self.name_of, operands)))

    def ending_in(self, result: Any, backend: Backend, state: Container[int]) -> list[object]:
        flattener = trees.Flattener(closed=state, objects=True, unwrap=unwrap)
        self.add(flattener.add(result))
        for leaf in map(example_of, flattener.leaves):
            if is_plain_type(type(leaf)):
                self.add(token(leaf))
            elif backend.owns(leaf):
                with suppress(TypeError, RuntimeError):  # such a result is refused anyway
                    self.add(self.name_of(Operand.of(leaf)))
            elif type(leaf) is Unknown:  # where a plain capture has the object itself
                self.add(leaf.kind)
            else:
                self.add(id(leaf) if id(leaf) in state else type(leaf))
        return self.items

    def name_of(self, operand: Operand) -> Hashable:
        block, layout = operand.storage.extent, operand.layout
        if not layout.nbytes:
            return layout.shape, layout.dtype
        name = block if block in self._outside else self._numbers.get(block)
        return name, layout.address - block.start, *layout[1:]
