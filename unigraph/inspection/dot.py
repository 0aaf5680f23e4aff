"""Graphviz's DOT language."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence

from unigraph.driver.protocol import Node, Topology
from unigraph.inspection.demangle import demangle

_LINE_WIDTH = 72
_LONGEST_NAME = 2000  # Graphviz refuses strings of 16 KiB, and template names grow past that
_COLOURS = {"kernel": "#dbeafe", "memcpy": "#dcfce7", "memset": "#fef9c3"}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(steps: Sequence[Topology | str]) -> str:
    """A string is an eager call's name."""
    lines = ["digraph unigraph {"]
    first, last = 0, None
    for number, step in enumerate(steps):
        nodes, edges = Topology([Node("eager", step)], []) if isinstance(step, str) else step
        body = [f"  n{first + at} [{_attributes(node)}];" for at, node in enumerate(nodes)]
        body += (f"  n{first + earlier} -> n{first + later};" for earlier, later in edges)
        if nodes and len(steps) > 1 and not isinstance(step, str):
            body = [f'  subgraph cluster_{number} {{ label="segment {number // 2}";', *body, "  }"]
        if nodes:
            lines += body if last is None else [*body, f"  n{last} -> n{first};"]
            first += len(nodes)
            last = first - 1
    return "\n".join([*lines, "}\n"])


def _attributes(node: Node) -> str:
    label = "\\n".join(line.translate(_ESCAPES) for line in _label(node))
    colour = _COLOURS.get(node.kind, "#e5e7eb")
    return f'label="{label}", shape=box, style="rounded,filled", fillcolor="{colour}"'


def _label(node: Node) -> Iterator[str]:
    name = demangle(node.name) if node.kind == "kernel" else f"{node.kind} {node.name}"
    name = re.sub(r"[\x00-\x1f\x7f]", " ", name)
    if len(name) > _LONGEST_NAME:
        name = name[:_LONGEST_NAME] + "..."
    yield from textwrap.wrap(name, _LINE_WIDTH, break_on_hyphens=False)
    if node.grid and node.block:
        yield f"grid {node.grid}, block {node.block}"
    if node.shared_bytes:
        yield f"{node.shared_bytes} shared bytes"
    if node.nbytes is not None:
        yield f"{node.nbytes} bytes"
