"""The driver's own DOT dump."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from unigraph.driver.api import call

_HANDLES_AND_BODIES = 1 << 10 | 1 << 15
_NODE = re.compile(r'^"(\w+)"\[.*?node handle[:|]\s*(0x\w+)(.*?)"\];', re.M | re.S)
_EDGE = re.compile(r'^"(\w+)" -> "(\w+)"', re.M)


def text(graph: int, flags: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.dot")
        call("cuGraphDebugDotPrint", graph, os.fsencode(path), flags)
        return path.read_text(errors="replace")


class Outline(NamedTuple):
    nodes: list[int]
    edges: list[tuple[int, int]]


class Conditional(NamedTuple):
    kind: str
    bodies: list[Outline]


def conditionals(graph: int) -> dict[int, Conditional]:
    """Those at any depth, by handle. Before CUDA 13.2, only this dump leads to their bodies."""
    parts = re.split(r"^subgraph cluster_(\d+) ", text(graph, _HANDLES_AND_BODIES), flags=re.M)
    outlines: dict[str, Outline] = {}
    labels: dict[int, str] = {}
    for number, cluster in zip(parts[1::2], parts[2::2], strict=True):
        nodes = {name: (int(handle, 16), rest) for name, handle, rest in _NODE.findall(cluster)}
        place = {name: at for at, name in enumerate(nodes)}
        pairs = ((a, b) for a, b in _EDGE.findall(cluster) if a in place and b in place)
        edges = sorted((place[earlier], place[later]) for earlier, later in pairs)
        outlines[number] = Outline([handle for handle, _ in nodes.values()], edges)
        labels.update(nodes.values())
    return {
        handle: Conditional(
            kind[1].lower(),
            [outlines.get(body, Outline([], [])) for body in re.findall(r"graph_(\d+)", label)],
        )
        for handle, label in labels.items()
        if (kind := re.search(r"Conditional Type\|\s*(\w+)", label))
    }
