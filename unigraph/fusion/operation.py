"""An operator as it is read back from a graph's node, where a framework shows it no other way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from unigraph.driver.layout import Layout
from unigraph.fusion.expression import Claim, Expression


class Operation(NamedTuple):
    """It touches no other memory. All its arrays have one shape, and no negative stride."""

    name: str
    expression: Expression
    target: Layout
    given: tuple[Layout, ...]
    arguments_for: Callable[[Layout, Sequence[Layout]], list[bytes]] | None = None
    """The kernel's, with the target and the given arrays at the addresses of these."""
    claim: Claim | None = None
    is_typed: bool = True
    """If not, it is a `Read` or a `Scalar` that only moves bytes, under any dtype of that size."""
