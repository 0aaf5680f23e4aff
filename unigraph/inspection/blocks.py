"""A graph's nesting. A block is a conditional or child-graph node, with the bodies in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unigraph.inspection.description import (
    Description,
    NodeInfo,
    in_order,
    longest_chain,
    waited_for,
)
from unigraph.inspection.rounds import LoopPart, loop_parts

_CONDITIONALS = ("if", "switch", "while")
_LABELS = {("if", 0): "if", ("if", 1): "else", ("while", 0): "while"}


class Body(NamedTuple):
    label: str
    members: list[int]
    """Each after those that it waits for. What lies deeper is not among them."""


class Nesting(NamedTuple):
    top: list[int]
    blocks: dict[int, list[Body]]
    """By the index of the node that holds them."""
    loop_parts: dict[int, LoopPart]


def nesting_of(description: Description) -> Nesting:
    nodes, top = description.nodes, []
    held: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
    for at in in_order(len(nodes), description.edges):
        node = nodes[at]
        if node.parent is None:
            top.append(at)
        else:
            held[node.parent].setdefault(node.body or 0, []).append(at)
        if node.kind == "conditional" and node.name in _CONDITIONALS:
            held.setdefault(at, {})
    parts = loop_parts(nodes, top, held)
    blocks = {
        at: list(_bodies(nodes[at], held[at] or {0: []}, parts[at].labels if at in parts else ()))
        for at in held
    }
    return Nesting(top, blocks, parts)


def _bodies(
    holder: NodeInfo, members: dict[int, list[int]], rounds: Sequence[str]
) -> Iterator[Body]:
    """An empty body has no node to tell of it, so it shows only as a gap in the numbers."""
    expected = 0
    for number in sorted(members):
        if number > expected:
            others = f" to {number - 1}" * (number - 1 > expected)
            yield Body(_label(holder, expected) + others, [])
        when = f" ({rounds[number]})" if number < len(rounds) else ""
        yield Body(_label(holder, number) + when, members[number])
        expected = number + 1


def _label(holder: NodeInfo, number: int) -> str:
    if holder.kind != "conditional":
        return f"body {number}"
    if holder.name == "switch":
        return f"case {number}"
    return _LABELS.get((holder.name, number), f"body {number}")


def critical_chains(description: Description, nesting: Nesting) -> list[tuple[int, ...]]:
    """The critical path, and its way through each block on it: the chain of most nodes."""
    earlier_ones = waited_for(description)
    chains = [description.critical_path]
    for chain in chains:  # it grows as the blocks open
        for bodies in filter(None, map(nesting.blocks.get, chain)):
            members = [at for body in bodies for at in body.members]
            chains.append(longest_chain(members, earlier_ones, lambda _: 1))
    return chains
