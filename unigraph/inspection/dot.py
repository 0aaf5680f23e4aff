"""Graphviz's DOT language, and the pictures that Graphviz draws from it."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import textwrap
from collections import defaultdict
from collections.abc import Iterator

from unigraph.errors import UnigraphError, UnsupportedError
from unigraph.inspection.description import Description, NodeInfo, entries
from unigraph.inspection.names import printable

_LINE_WIDTH = 72
_LONGEST_TEXT = 2000  # Graphviz refuses strings of 16 KiB, and template names grow past that
_PATIENCE = 120  # seconds
_COLOURS = {"kernel": "#dbeafe", "memcpy": "#dcfce7", "memset": "#fef9c3", "eager": "#fecaca"}
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(description: Description) -> str:
    nodes = description.nodes
    has_breaks = any(node.kind == "eager" for node in nodes)
    groups: defaultdict[tuple[int | None, int | None], list[int]] = defaultdict(list)
    for at, node in enumerate(nodes):
        is_in_segment = has_breaks and node.kind != "eager"
        top = (None, node.segment if is_in_segment else None)
        groups[top if node.parent is None else (node.parent, node.body or 0)].append(at)
    lines = ["digraph unigraph {"]
    for number, ((parent, part), members) in enumerate(groups.items()):
        body = [f"  n{at} [{_attributes(nodes[at])}];" for at in members]
        label = f"segment {part}" if parent is None else f"body {part}"
        cluster = [f'  subgraph cluster_{number} {{ label="{label}";', *body, "  }"]
        lines += body if part is None else cluster
    lines += (f"  n{earlier} -> n{later};" for earlier, later in description.edges)
    lines += (f"  n{parent} -> n{first} [style=dashed];" for parent, first in entries(description))
    return "\n".join([*lines, "}\n"])


def _attributes(node: NodeInfo) -> str:
    label = "\\n".join(_label(node))
    colour = _COLOURS.get(node.kind, "#e5e7eb")
    return f'label="{label}", shape=box, style="rounded,filled", fillcolor="{colour}"'


def _label(node: NodeInfo) -> Iterator[str]:
    yield _text(node.name if node.kind == "kernel" else f"{node.kind} {node.name}")
    if node.grid and node.block:
        yield f"grid {node.grid}, block {node.block}"
    if node.shared_bytes:
        yield f"{node.shared_bytes} shared bytes"
    if node.nbytes is not None:
        yield f"{node.nbytes} bytes"
    if node.operator and node.operator != node.name:
        yield _text(node.operator)
    if node.file:
        yield _text(f"{os.path.basename(node.file)}:{node.line or '?'}")
    if node.time_us is not None:
        yield f"{node.time_us:.1f} us"


@functools.lru_cache(maxsize=4096)
def _text(text: str) -> str:
    cut = printable(text[:_LONGEST_TEXT]) + "..." * (len(text) > _LONGEST_TEXT)
    lines = textwrap.wrap(cut, _LINE_WIDTH, break_on_hyphens=False)
    return "\\n".join(line.translate(_ESCAPES) for line in lines)


def render(dot: str, kind: str) -> bytes:
    """`kind` is "svg" or "png"."""
    program = shutil.which("dot")
    if program is None:
        raise UnsupportedError(
            f"A .{kind} dump needs Graphviz. Install it (apt install graphviz, brew install "
            "graphviz, or conda install -c conda-forge graphviz), or dump to .html."
        )
    remedy = "Dump to .html, which suits large graphs."
    try:
        done = subprocess.run(
            [program, f"-T{kind}"],
            input=dot.encode(errors="replace"),
            capture_output=True,
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        raise UnigraphError(f"Graphviz did not finish in {_PATIENCE} s. {remedy}") from None
    if done.returncode:
        complaint = printable(done.stderr.decode(errors="replace").strip()[:200])
        raise UnigraphError(f"Graphviz failed with status {done.returncode}: {complaint}. {remedy}")
    return done.stdout
