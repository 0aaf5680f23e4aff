"""An FX module's way of being called, around another body.

FX's own generated code binds the arguments and builds the result, and the module's hooks run.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.node import map_arg

from unigraph_torch import private
from unigraph_torch.fx.reasons import attribute

Body = Callable[[dict[str, Any]], dict[str, Any]]
"""It takes the inputs and attributes, and gives the outputs, by their nodes' names."""

# Given at each call: FX modules die only in a collection, and must not hold the body's graphs.
_body: ContextVar[Body] = ContextVar("body")


class Shell:
    def __init__(self, module: GraphModule) -> None:
        nodes = list(module.graph.nodes)
        inputs = [node for node in nodes if node.op == "placeholder"]
        attributes = [node for node in nodes if node.op == "get_attr"]
        outputs = nodes[-1].all_input_nodes
        self.fixed = {
            node.name for node in (*attributes, *filter(private.is_marked_static, inputs))
        }
        """The values that stay where they are from call to call."""
        self.boundary = {node.name for node in (*inputs, *attributes, *outputs)}
        names = [node.name for node in inputs]

        def run_body(*given: Any) -> Any:
            values = dict(zip(names, given, strict=True))
            return _body.get()(values | {node.name: attribute(module, node) for node in attributes})

        graph = copy.deepcopy(module.graph)  # which keeps how it takes and gives nested values
        copies = list(graph.nodes)
        name_of = {twin: node.name for twin, node in zip(copies, nodes, strict=True)}
        output = copies[-1]
        with graph.inserting_before(output):
            values = graph.call_function(run_body, tuple(graph.find_nodes(op="placeholder")))
            output.args = map_arg(
                output.args,
                lambda node: graph.call_function(operator.getitem, (values, name_of[node])),
            )
        for node in reversed(copies[:-1]):
            if node.op != "placeholder":
                graph.erase_node(node)
        forward = GraphModule(torch.nn.Module(), graph).forward
        forward.__globals__["__name__"] = __name__  # or warnings would take it for the user's code
        hooks = {name: property(partial(_hooks_of, module, name)) for name in private.MODULE_HOOKS}
        kind = type("Shell", (type(module),), {"forward": staticmethod(forward), **hooks})
        self._stand_in: Any = object.__new__(kind)
        object.__setattr__(self._stand_in, "__dict__", vars(module))

    def call(self, body: Body, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = _body.set(body)
        try:
            return torch.nn.Module.__call__(self._stand_in, *args, **kwargs)
        finally:
            _body.reset(token)


def _hooks_of(module: GraphModule, name: str, _stand_in: object) -> dict[int, Any]:
    """Each is given the module itself."""
    return {key: partial(_call_hook, hook, module) for key, hook in getattr(module, name).items()}


def _call_hook(hook: Callable[..., Any], module: GraphModule, _stand_in: object, *args: Any) -> Any:
    return hook(module, *args)
