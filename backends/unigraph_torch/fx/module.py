"""`partition`, the module that it gives, and the `torch.compile` backend."""

from __future__ import annotations

import copy
import itertools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

import unigraph as ug
from unigraph_torch.fx import pieces
from unigraph_torch.fx.pieces import Stage
from unigraph_torch.fx.reasons import Verdicts, line_of
from unigraph_torch.fx.shell import Shell
from unigraph_torch.fx.whole import Whole
from unigraph_torch.splitting import overloads_of

Wrapper = Callable[[GraphModule, int, int], Callable[..., Any]]

_compiled: weakref.WeakValueDictionary[int, Partitioned] = weakref.WeakValueDictionary()
_numbers = itertools.count()

_TABLES = ("reasons", "fused", "costs")  # the fields of `Stats` that are no numbers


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
        split_ops: Collection[Any],
        can_capture: Callable[[Node], bool] | None,
        wrapper: Wrapper | None,
        options: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.module = module
        self._settings = split_ops, can_capture, wrapper, options
        verdicts = Verdicts(module, split_ops, can_capture)
        cut = pieces.cut(module, verdicts)
        parts = [part for part, _ in cut]
        firsts = [nodes[0] for part, nodes in cut if part.is_eager]
        self.splits = [Split(node.name, verdicts.reasons[node], *line_of(node)) for node in firsts]
        self.pieces = [part.module for part in parts if not part.is_eager]
        self._wrapped = [
            wrapper(piece, len(self.pieces), index) if wrapper else ug.graphed(piece, **options)
            for index, piece in enumerate(self.pieces)
        ]
        calls = iter(self._wrapped)
        self._stages = [Stage(p.module if p.is_eager else next(calls), *p[2:]) for p in parts]
        self._shell = shell = Shell(module)
        hidden = {node.name for node in verdicts.hidden}
        self._whole = None if wrapper else Whole(parts, hidden, shell.fixed, options)
        self._run_whole: Callable[[dict[str, Any]], dict[str, Any]] | None = self._whole
        if self._whole and not hidden.isdisjoint(shell.boundary):
            self._run_whole = ug.eager(self._whole)  # an outer capture would miss those values
        self._layers = pieces.Layers(module, parts)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._shell.call(self._run, args, kwargs)

    def _run(self, values: dict[str, Any]) -> dict[str, Any]:
        self._layers.follow()
        if self._run_whole and not self._trains(values):
            return self._run_whole(values)
        # Gradients cannot pass through a break, so each piece is graphed by itself.
        pieces.run(self._stages, values)
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> Partitioned:
        """The pieces refer to the original's layers, so the copy is partitioned anew."""
        twin = memo[id(self)] = Partitioned(copy.deepcopy(self.module, memo), *self._settings)
        for name in vars(torch.nn.Module()):  # its mode and hooks
            vars(twin)[name] = copy.deepcopy(vars(self)[name], memo)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Likewise. Graphs are not saved, and the loaded module gets memory of its own."""
        split_ops, can_capture, wrapper, options = self._settings
        portable = {**options, "pool": None}
        portable["backend"] = getattr(options.get("backend"), "name", options.get("backend"))
        names = [each.name() for given in split_ops for each in overloads_of(given)]
        names = [name if "." in name else f"{name}.default" for name in names]
        state = {name: vars(self)[name] for name in vars(torch.nn.Module())}
        return Partitioned, (self.module, names, can_capture, wrapper, portable), state

    def stats(self) -> ug.Stats:
        """Summed over all that it has graphed."""
        functions = [*([self._whole.graphed] if self._whole else []), *self._wrapped]
        each = [vars(ug.Graphed.stats(f)) for f in functions if isinstance(f, ug.Graphed)]
        totals: dict[str, Any] = {
            name: sum(stats[name] for stats in each)
            for name in ug.Stats.__annotations__
            if name not in (*_TABLES, "parts")
        }
        for name in _TABLES:
            totals[name] = dict(sum((Counter(stats[name]) for stats in each), Counter[str]()))
        parts = {path: part for stats in each for path, part in stats["parts"].items()}
        return ug.Stats(**totals, parts=parts)

    def _trains(self, values: dict[str, Any]) -> bool:
        if not (self.splits and torch.is_grad_enabled()):
            return False
        tensors = (*values.values(), *self.module.parameters())
        return any(getattr(each, "requires_grad", False) for each in tensors)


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
    return Partitioned(module, names, can_capture, wrapper, options)


def compile_backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`torch.compile(backend="unigraph", options=...)`, whose options are `partition`'s."""
    if mode not in (None, "default", "reduce-overhead"):
        raise ValueError(
            f"The unigraph backend generates no kernels, so it has no mode {mode!r}. Leave it out, "
            "or write ug.graphed(torch.compile(model, mode='max-autotune-no-cudagraphs'))."
        )
    module = partition(gm, **(options or {}))
    _compiled[next(_numbers)] = module
    return module.forward


def compiled_modules() -> list[Partitioned]:
    """What the `torch.compile` backend has made and Dynamo still holds, the oldest first."""
    return list(_compiled.values())
