"""`partition`, the module that it gives, and the `torch.compile` backend."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

import unigraph as ug
from unigraph_torch import private
from unigraph_torch.fx import pieces
from unigraph_torch.fx.pieces import Stage
from unigraph_torch.fx.reasons import Verdicts, attribute, line_of
from unigraph_torch.fx.whole import Whole
from unigraph_torch.splitting import overloads_of

Wrapper = Callable[[GraphModule, int, int], Callable[..., Any]]


class Split(NamedTuple):
    """Why a piece runs eagerly. `node` names its first node."""

    node: str
    reason: str
    file: str | None
    line: int | None

    def __str__(self) -> str:
        return f"{self.reason} ({self.file}:{self.line})" if self.file else self.reason


class Partitioned(torch.nn.Module):
    """Called as the original is, which is `module`. `pieces` are the parts that can be captured."""

    def __init__(
        self,
        module: GraphModule,
        verdicts: Verdicts,
        wrapper: Wrapper | None,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.module = module
        cut = pieces.cut(module, verdicts)
        parts = [part for part, _ in cut]
        firsts = [nodes[0] for part, nodes in cut if part.is_eager]
        self.splits = [Split(node.name, verdicts.reasons[node], *line_of(node)) for node in firsts]
        self.pieces = [part.module for part in parts if not part.is_eager]
        hidden = frozenset(node.name for node in verdicts.hidden)
        self._whole = None if wrapper else Whole(parts, hidden, dict(options))
        self._wrapped = [
            wrapper(piece, len(self.pieces), index) if wrapper else ug.graphed(piece, **options)
            for index, piece in enumerate(self.pieces)
        ]
        calls = iter(self._wrapped)
        self._stages = [Stage(p.module if p.is_eager else next(calls), *p[2:]) for p in parts]
        nodes = list(module.graph.nodes)
        self._inputs = [node for node in nodes if node.op == "placeholder"]
        self._attributes = [node for node in nodes if node.op == "get_attr"]
        self._output = nodes[-1].args[0]
        self._fixed = {node.name for node in self._attributes}
        self._fixed |= {node.name for node in self._inputs if private.is_marked_static(node)}
        module.code  # noqa: B018 (Dynamo's modules make their forward only when asked)
        self._signature = inspect.signature(module.forward)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        values = self._bind(args, kwargs)
        values |= {node.name: attribute(self.module, node) for node in self._attributes}
        if self._whole and not self._trains(values):
            values = self._whole(values, self._fixed)
        else:  # gradients cannot pass through a break, so each piece is graphed by itself
            pieces.run(self._stages, values)
        result = _rebuild(self._output, values)
        return self.module.graph.process_outputs(result)

    def stats(self) -> ug.Stats:
        """Summed over all that it has graphed."""
        functions = [*([self._whole.graphed] if self._whole else []), *self._wrapped]
        parts = [vars(ug.Graphed.stats(f)) for f in functions if isinstance(f, ug.Graphed)]
        totals: dict[str, Any] = {
            name: sum(part[name] for part in parts)
            for name in ug.Stats.__annotations__
            if name != "reasons"
        }
        reasons = {reason: count for part in parts for reason, count in part["reasons"].items()}
        return ug.Stats(reasons=reasons, **totals)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = args
        if kwargs or len(args) != len(self._signature.parameters) or self._is_variadic():
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = tuple(bound.arguments.values())
        flat = self.module.graph.process_inputs(*given)
        return {node.name: value for node, value in zip(self._inputs, flat, strict=True)}

    def _is_variadic(self) -> bool:
        return any(str(node.target).startswith("*") for node in self._inputs)

    def _trains(self, values: dict[str, Any]) -> bool:
        if not (self.splits and torch.is_grad_enabled()):
            return False
        tensors = (*values.values(), *self.module.parameters())
        return any(getattr(each, "requires_grad", False) for each in tensors)


def _rebuild(output: Any, values: dict[str, Any]) -> Any:
    """FX keeps the result's containers in immutable ones."""
    if isinstance(output, list):
        return [_rebuild(each, values) for each in output]
    if isinstance(output, dict):
        return {key: _rebuild(each, values) for key, each in output.items()}
    if type(output) is tuple:
        return tuple([_rebuild(each, values) for each in output])
    return map_arg(output, lambda node: values[node.name])


def partition(
    gm: GraphModule | torch.export.ExportedProgram,
    split_ops: Collection[Any] = (),
    can_capture: Callable[[Node], bool] | None = None,
    wrapper: Wrapper | None = None,
    **options: Any,
) -> Partitioned:
    """Split a module where it cannot be captured, and graph the rest.

    `wrapper(submodule, count, index)` gives what to call in place of each capturable piece.
    `options` are `graphed`'s.
    """
    module = gm.module() if isinstance(gm, torch.export.ExportedProgram) else gm
    if not isinstance(module, GraphModule):
        raise TypeError(
            f"partition takes an FX module, and got a {type(gm).__name__}. Make one with "
            "torch.export.export or torch.fx.symbolic_trace, or use ug.graphed(split_ops=...)."
        )
    for option in {"static", "buckets", "outputs"}.intersection(options):
        raise ValueError(f"partition decides {option} itself. Leave it out.")
    names = split_ops if isinstance(split_ops, list | tuple | set | frozenset) else [split_ops]
    for name in names:
        if not overloads_of(name):
            message = f"split_ops names {name!r}, which is no operator. Write 'namespace::name'."
            warnings.warn(message, ug.UnigraphWarning, stacklevel=2)
    return Partitioned(module, Verdicts(module, names, can_capture), wrapper, options)


def compile_backend(
    gm: GraphModule, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """`torch.compile(backend="unigraph", options=...)`, whose options are `partition`'s."""
    return partition(gm, **(options or {})).forward
