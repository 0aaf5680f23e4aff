"""Runs control flow on a host device, as a GPU's conditional nodes would."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from typing import Protocol

from unigraph.driver import flow
from unigraph.driver.flow import Block, Conditional, LoopTest, Piece
from unigraph.driver.layout import Layout
from unigraph.driver.protocol import Graph


class DivisibleGraph(Protocol):
    def part(self, nodes: Sequence[int]) -> Graph:
        """Those nodes, and the edges between them."""


class HostFlow:
    """An `Executable`."""

    handle = 0

    def __init__(self, flat: DivisibleGraph, block: Block) -> None:
        self._block = block
        pieces = (each for each in flow.items_in(block) if isinstance(each, Piece))
        self._parts = {id(each): flat.part(each.nodes).instantiate() for each in pieces}

    def launch(self, stream: int) -> None:
        self._run(self._block, stream)

    def update(self, graph: object) -> bool:
        return False

    def close(self) -> None:
        self._parts.clear()

    def _run(self, block: Block, stream: int) -> None:
        for item in block:
            if isinstance(item, Piece):
                self._parts[id(item)].launch(stream)
            elif isinstance(item, LoopTest):
                _end_round(item)
            else:
                self._choose(item, stream)

    def _choose(self, item: Conditional, stream: int) -> None:
        if item.kind == "while":
            while _value(item.selector):
                self._run(item.bodies[0], stream)
        elif item.kind == "switch":
            self._run(item.bodies[flow.clamped(_value(item.selector), len(item.bodies))], stream)
        elif (taken := 0 if _value(item.selector) else 1) < len(item.bodies):
            self._run(item.bodies[taken], stream)


def _value(selector: Layout) -> int:
    return flow.value_in(ctypes.string_at(selector.address, selector.itemsize), selector)


def _end_round(test: LoopTest) -> None:
    rounds = 0 if test.is_first else _value(test.progress.rounds) + 1
    goes_on = bool(_value(test.predicate)) and rounds < test.most_rounds
    for word, value in zip(test.progress, (rounds, goes_on, test.phase), strict=True):
        word.host_view()[...] = value
    for target, (start, stop) in itertools.chain(*test.carries):
        ctypes.memmove(target, start, stop - start)
