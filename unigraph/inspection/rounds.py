"""Names the parts of a `while_loop` whose body a graph holds more than once.

A body that returns new arrays is captured as `if`, `while` and `switch`: its first round, the later
ones, and a copy of the result. A body that swaps two arrays has its second round as an `if` inside
the `while`. Each round ends with the kernel `END_ROUND`, so a saved graph's shape tells all this.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from unigraph.driver.conditionals import END_ROUND
from unigraph.inspection.description import NodeInfo

WHY_COPIED = (
    "A loop's body appears more than once: a graph's addresses are fixed, so each set of arrays "
    "that holds the loop's state needs its own copy"
)
_WHY_ROUND = f"{WHY_COPIED}. Each round runs just one of the copies."
_WHY_RESULT = "It copies the loop's result from the set of arrays in which the last round left it."

Bodies = Mapping[int, Sequence[int]]
"""The nodes of each body, in order, by the body's number."""


class LoopPart(NamedTuple):
    """What one conditional node does for its loop."""

    title: str
    reason: str
    labels: Sequence[str]
    """When each of its bodies runs."""


def loop_parts(
    nodes: Sequence[NodeInfo], top: Sequence[int], held: Mapping[int, Bodies]
) -> dict[int, LoopPart]:
    """Return the parts of every loop that has several copies of its body, by node."""

    def is_conditional(at: int, name: str) -> bool:
        return (nodes[at].kind, nodes[at].name) == ("conditional", name)

    def is_round(at: int) -> bool:
        if not is_conditional(at, "if") or list(held[at]) != [0]:
            return False
        return nodes[held[at][0][-1]].name == END_ROUND

    def rounds_before(scope: Sequence[int], end: int) -> list[int]:
        return list(takewhile(is_round, (scope[place] for place in reversed(range(end)))))[::-1]

    parts: dict[int, LoopPart] = {}
    for scope in (top, *(body for bodies in held.values() for body in bodies.values())):
        for place, at in enumerate(scope):
            if not is_conditional(at, "while"):
                continue
            body = held[at].get(0, [])
            once, inside = rounds_before(scope, place), rounds_before(body, len(body))
            if once or inside:
                result = [e for e in scope[place + 1 : place + 2] if is_conditional(e, "switch")]
                parts.update(_parts(once, [at, *inside], result))
    return parts


def _parts(
    once: list[int], repeated: list[int], result: list[int]
) -> Iterator[tuple[int, LoopPart]]:
    def series(first: int) -> str:
        return f"{first}, {first + len(repeated)}, ..."

    copies = [*once, *repeated]
    for done, at in enumerate(copies):
        label = f"round {done + 1}, before the loop" if at in once else f"rounds {series(done + 1)}"
        yield at, LoopPart(f"loop body, copy {done + 1} of {len(copies)}", _WHY_ROUND, [label])
    ends = [str(done) if at in once else series(done) for done, at in enumerate(copies)]
    for at in result:
        yield at, LoopPart("loop result", _WHY_RESULT, [f"after round {end}" for end in ends])
