"""Which nodes of an FX graph cannot be captured, and why."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_aggregate

from unigraph.backend import is_library_file
from unigraph_torch.operators import tensors_in
from unigraph_torch.splitting import SplitOperators

# By name, since a traced graph has no example values.
_HOST_READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose", "is_nonzero", "print"}
_HOST_READS |= {"_local_scalar_dense", "int", "float", "bool", "cond", "while_loop"}
_DYNAMIC_SHAPES = {"nonzero", "argwhere", "masked_select", "bincount", "unique", "_unique2"}
_DYNAMIC_SHAPES |= {"unique_consecutive", "unique_dim"}
_ARITHMETIC = {
    "add",
    "sub",
    "mul",
    "div",
    "truediv",
    "pow",
    "clamp",
    "add_",
    "mul_",
    "sub_",
    "div_",
}
_COMPARISONS = (operator.gt, operator.ge, operator.lt, operator.le, operator.eq, operator.ne)
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_UNKNOWN = object()


class Verdicts:
    def __init__(
        self,
        module: GraphModule,
        split_ops: Collection[Any],
        can_capture: Callable[[Node], bool] | None,
    ) -> None:
        self.reasons: dict[Node, str] = {}
        self.hidden: set[Node] = set()
        """Values that no graph can take: host data, and whatever has a shape set by data."""
        self._module, self._operators = module, SplitOperators(split_ops)
        self._numbers: set[Node] = set()
        nodes = list(module.graph.nodes)
        self._has_gpu = any(each.is_cuda for node in nodes for each in _tensors_of(node))
        for node in nodes:
            if node.op in ("placeholder", "get_attr"):
                self.hidden.update([node] if self._is_on_host(node) else [])
            elif node.op != "output":
                reason = self._reason(node)
                if not reason and can_capture and not can_capture(node):
                    reason = f"can_capture refused {node.name}"
                if reason:
                    self.reasons[node] = reason

    def _reason(self, node: Node) -> str | None:
        name, sources = _name(node), node.all_input_nodes
        is_cast = node.op == "call_method" and name in ("int", "float", "bool")
        is_dynamic = self._has_dynamic_shape(node)
        is_read = name in _HOST_READS and not is_cast and node.op != "call_module"
        hidden = [source for source in sources if source in self.hidden]
        if is_read and (name != "cpu" or self._has_gpu or _example(node) is _UNKNOWN):
            is_number = name in ("item", "_local_scalar_dense", "int", "float", "bool")
            self._numbers.update([node] if is_number else [])
            self.hidden.update([] if self._gives_plain_tensors(node) else [node])
            return f"{name} reads a tensor on the host"
        if is_dynamic or self._is_on_host(node) or (hidden and self._inherits(node, hidden)):
            self.hidden.add(node)
        if self._is_split(node):
            return f"{node.target} is a split operator"
        if hidden:
            return f"{name} uses {hidden[0].name}, which is on the host or depends on data"
        if is_dynamic:
            return f"the shape of what {name} gives depends on data"
        if node in self.hidden:
            return f"{name} runs on the CPU"
        takes_result = node.target is operator.getitem and sources[0] in self.reasons
        return self.reasons[sources[0]] if takes_result and node.prev in self.reasons else None

    def _is_split(self, node: Node) -> bool:
        if node.op == "call_method":
            return getattr(torch.Tensor, str(node.target), None) in self._operators
        if node.op != "call_function":
            return False
        # A functionalised or wrapped operator is an argument, and a wrapped region a submodule.
        given: list[Any] = [node.target]
        map_aggregate(node.args, given.append)
        regions = [
            self._module.get_submodule(str(each.target))
            for each in node.all_input_nodes
            if each.op == "get_attr" and isinstance(attribute(self._module, each), GraphModule)
        ]
        given += (
            inner.target
            for region in regions
            for part in region.modules()
            if isinstance(part, GraphModule)
            for inner in part.graph.nodes
        )
        return any(callable(each) and each in self._operators for each in given)

    def _has_dynamic_shape(self, node: Node) -> bool:
        if _example(node) is not _UNKNOWN:
            return any(free_unbacked_symbols(each) for each in _tensors_of(node))
        index = node.args[1] if node.target is operator.getitem else None
        is_mask = isinstance(index, Node) and index.target in _COMPARISONS
        is_bare_where = _name(node) == "where" and len(node.args) == 1 and not node.kwargs
        return is_mask or is_bare_where or _name(node) in _DYNAMIC_SHAPES

    def _is_on_host(self, node: Node) -> bool:
        return self._has_gpu and any(each.is_cpu for each in _tensors_of(node))

    def _gives_plain_tensors(self, node: Node) -> bool:
        example = _example(node)
        values = example if isinstance(example, list | tuple) else [example]
        is_tensors = bool(values) and all(isinstance(each, torch.Tensor) for each in values)
        return is_tensors and not (self._has_dynamic_shape(node) or self._is_on_host(node))

    def _inherits(self, node: Node, hidden: list[Node]) -> bool:
        """Whether the result of a node with hidden sources is hidden too."""
        if _example(node) is not _UNKNOWN:
            return not self._gives_plain_tensors(node)
        if _name(node) in _ARITHMETIC and self._numbers.issuperset(hidden):
            if len(hidden) < len(node.all_input_nodes):
                return False
            self._numbers.add(node)
        return not (_name(node) in ("sum", "cuda") and len(node.args) == 1 and not node.kwargs)


def attribute(module: torch.nn.Module, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def _example(node: Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value", _UNKNOWN))


def _tensors_of(node: Node) -> list[torch.Tensor]:
    return tensors_in(_example(node))


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def line_of(node: Node) -> tuple[str | None, int | None]:
    """The user's innermost line, if the tracer recorded stacks."""
    frames = _FRAME.findall(node.stack_trace or "")[::-1]
    file, line = next((f for f in frames if not is_library_file(f[0])), (*frames, (None, None))[0])
    return file, line and int(line)
