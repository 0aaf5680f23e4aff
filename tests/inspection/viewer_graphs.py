"""Graphs for the viewer's tests. Those in captures/ were recorded on an H100."""

import lzma
import random
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import unigraph as ug
from unigraph.inspection import NodeInfo, Profile

CAPTURES = Path(__file__).with_name("captures")


def captured(name, folder):
    path = CAPTURES / f"{name}.json"
    if not path.exists():
        path = folder / path.name
        path.write_bytes(lzma.decompress((CAPTURES / f"{name}.json.xz").read_bytes()))
    return ug.describe(path)


def kernels(names, edges=None):
    """A chain, unless it has edges. Each kernel takes 1 us, and the head 50."""
    nodes = tuple(NodeInfo("kernel", name, time_us=50 if name == "head" else 1) for name in names)
    edges = pairwise(range(len(nodes))) if edges is None else edges
    return ug.Description(nodes, tuple(edges), profile=Profile(5, 100, 0))


def with_nodes(description, **values):
    """Each keyword is a field, with its value for every node."""
    changes = (dict(zip(values, each, strict=True)) for each in zip(*values.values(), strict=True))
    nodes = (replace(node, **new) for node, new in zip(description.nodes, changes, strict=True))
    return replace(description, nodes=tuple(nodes))


def layers(count):
    return kernels(["embed", *[f"step{at}" for at in range(46)] * count, "head"])


def branches(count, names):
    join, edges = 1 + count * len(names), []
    for first in range(1, join, len(names)):
        edges += pairwise([0, *range(first, first + len(names)), join])
    return kernels(["fork", *names * count, "join"], edges)


def late_branches(count):
    """Its first node is a short branch, which is drawn far to the side of the long ones."""
    edges = [pair for at in range(count) for pair in pairwise(range(1 + 9 * at, 10 + 9 * at))]
    return kernels([f"step{at}" for at in range(1 + 9 * count)], edges)


def skips(count):
    """A chain with so many long edges that they fill the corner of its layout."""
    edges = [*pairwise(range(count)), *((at, count - 1 - at) for at in range(count * 2 // 5))]
    return kernels([f"step{at}" for at in range(count)], edges)


def tangle(seed):
    """Repeated blocks of random shapes, with random edges among them."""
    chance, names, edges = random.Random(seed), [], set()
    for block in range(12):
        length = chance.randint(1, 6)
        inner = [(chance.randrange(at), at) for at in range(1, length)]
        inner += [(at, length - 1) for at in range(length - 1)]
        for turn in range(chance.choice([1, 1, 4, 7])):
            start = len(names)
            names += [f"block{block}.{at}" for at in range(length)]
            edges |= {(start + earlier, start + later) for earlier, later in inner}
            if start:
                edges.add((start - 1 if turn else chance.randrange(start), start))
    edges |= {tuple(sorted(chance.sample(range(len(names)), 2))) for _ in range(4 * seed)}
    return kernels(names, sorted(edges))


def program(*steps):
    """A chain. A step is a kernel's name, or a conditional's with a list for each body."""
    nodes, edges = [], []

    def add(chain, parent=None, body=None):
        indices = []
        for step in chain:
            name, *bodies = [step] if isinstance(step, str) else step
            indices.append(at := len(nodes))
            kind = "conditional" if bodies else "kernel"
            nodes.append(NodeInfo(kind, name, parent=parent, body=body))
            for number, inner in enumerate(bodies):
                add(inner, at, number)
        edges.extend(pairwise(indices))

    add(steps)
    return ug.Description(tuple(nodes), tuple(edges))


NESTED = program(
    "before",
    (
        "while",
        ["step", ("if", ["accept"], ["shrink", ("switch", ["zero"], [], ["two"])]), "test"],
    ),
    ("if", [], ["otherwise"]),
    ("while", []),
    "after",
)


def nested_tangle(seed):
    """A tangle in which some kinds of node are conditionals, whose bodies fork and hold more."""
    outer, chance = tangle(seed), random.Random(seed)
    nodes, edges = list(outer.nodes), list(outer.edges)
    names = sorted({node.name for node in nodes})
    counts = {name: chance.randint(1, 6) for name in chance.sample(names, len(names) // 5)}

    def fill(parent, count, depth):
        nodes[parent] = replace(nodes[parent], kind="conditional", name="switch")
        for body in range(count):
            inner, first = branches(1 + body % 2, ["a"] * (1 + 4 * depth)), len(nodes)
            nodes.extend(replace(node, parent=parent, body=body) for node in inner.nodes)
            edges.extend((first + earlier, first + later) for earlier, later in inner.edges)
            if depth and body == 1:
                fill(first + 1, 2, depth - 1)

    for at, node in enumerate(outer.nodes):
        if node.name in counts:
            fill(at, counts[node.name], 1)
    return ug.Description(tuple(nodes), tuple(edges))
