"""Cuts an FX graph into runs of nodes. Their order, and so that of all writes, stays as it is."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from unigraph_torch.fx.reasons import Verdicts
from unigraph_torch.private import children_of


class Piece(NamedTuple):
    """Values go by their nodes' names."""

    module: GraphModule
    is_eager: bool
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    last_uses: tuple[str, ...]


def cut(module: GraphModule, verdicts: Verdicts) -> list[tuple[Piece, list[Node]]]:
    work = [node for node in module.graph.nodes if node.op.startswith("call")]
    runs = [list(run) for _, run in itertools.groupby(work, verdicts.reasons.__contains__)]
    run_of = {node: number for number, run in enumerate(runs) for node in run}
    pieces = []
    for number, run in enumerate(runs):
        sources = (source for node in run for source in node.all_input_nodes)
        inputs = list(dict.fromkeys(each for each in sources if run_of.get(each) != number))
        outputs = [node for node in run if any(run_of.get(user) != number for user in node.users)]
        last_uses = [
            each for each in inputs if all(run_of.get(u, len(runs)) <= number for u in each.users)
        ]
        graph = Graph()
        copies = {each: graph.placeholder(each.name) for each in inputs}
        for original, placeholder in copies.items():
            placeholder.meta = dict(original.meta)
        for node in run:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        names = (tuple(each.name for each in nodes) for nodes in (inputs, outputs, last_uses))
        pieces.append((Piece(GraphModule(module, graph), run[0] in verdicts.reasons, *names), run))
    return pieces


class Layers:
    """Keeps the pieces calling the layers that the module has now."""

    def __init__(self, module: GraphModule, pieces: Sequence[Piece]) -> None:
        self._module = module
        self._calls = [
            (piece.module, str(node.target))
            for piece in pieces
            for node in piece.module.graph.find_nodes(op="call_module")
        ]
        self._note()

    def _note(self) -> None:
        paths = {tuple(target.split(".")) for _, target in self._calls}
        steps = {path[:length] for path in paths for length in range(1, len(path) + 1)}
        self._parents = [children_of(self._module.get_submodule(".".join(s[:-1]))) for s in steps]
        self._names = [step[-1] for step in steps]
        self._children = list(map(dict.get, self._parents, self._names))

    def follow(self) -> None:
        if not all(map(is_, map(dict.get, self._parents, self._names), self._children)):
            for piece, target in self._calls:
                piece.add_submodule(target, self._module.get_submodule(target))
            self._note()


class Stage(NamedTuple):
    call: Callable[..., Sequence[Any]]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    last_uses: tuple[str, ...]


def run(stages: Sequence[Stage], values: dict[str, Any]) -> None:
    for call, inputs, outputs, last_uses in stages:
        values.update(zip(outputs, call(*[values[name] for name in inputs]), strict=True))
        for name in last_uses:
            del values[name]
