"""Gives the caller the whole gradient of an *inner* result: one that others are computed from.

Take `h, score = fast(x)`, where `score = head(h)`. One replayed node does the whole backward, so
autograd would know only those shares of h's gradient that come from the caller's own code. Hence:

- `score` passes through a *gate*, a node that computes nothing and has an edge to `h`. So does a
  share of a second derivative that enters the tape between the two.
- If a gate has *reached* `h`, the caller's hooks on `h` are put off, and the tape calls them when
  it gets there. That backward runs eagerly. So it does if `h.grad_fn` has hooks, which go to the
  node that made `h` in the tape.
- If `h` retains its gradient, the tape returns that too.
- `autograd.grad(score, h)` keeps the tensor that arrives at `h`, and tells no node that it has. So
  in such a backward the gate sends a placeholder, and what arrives is filled in afterwards. If no
  leaf is wanted, the replayed node never runs, and the tape runs only as far as `h`.

The tape runs once in every case, and adds the shares in eager's order.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial, partialmethod
from graphlib import TopologicalSorter
from typing import Any, NamedTuple, TypeVar

import torch
from torch.utils.hooks import RemovableHandle

from unigraph.errors import UnsupportedError
from unigraph_torch import private
from unigraph_torch.handover import Start
from unigraph_torch.history import add_hook

Tensor = torch.Tensor
Gradients = Sequence[Tensor | None]
Hook = Callable[[Any], Any]
T = TypeVar("T")


class Wanted(NamedTuple):
    """What one run of a tape has to do. Results are given by their positions."""

    leaves: bool = True
    results: Sequence[int] = ()
    """Their gradients are returned, after any of the leaves'."""
    skipped: Collection[int] = ()
    """The leaves that need no gradient, though `leaves` is true."""
    joined: Collection[int] = ()
    """The leaves whose shares are added up, and not returned apart."""
    hooks: Sequence[tuple[int, Callable[[Tensor], Any]]] = ()
    """Results' positions, each with what hooks the tape's own result and returns the handle."""
    starts: Sequence[Start] = ()


Run = Callable[[Any, Gradients, Wanted], Gradients]
"""Runs the tape of a replayed node, from its results' gradients."""


class _Placeholder(NamedTuple):
    """Makes negative zeros, which change no bit of the gradient that they are added to."""

    shape: Sequence[int]
    strides: Sequence[int] | None  # a sum may take them, so they count unless they are the usual
    options: dict[str, Any]

    @classmethod
    def of(cls, result: Tensor) -> _Placeholder:
        is_usual = result.is_contiguous() or not all(result.stride())
        options = {"dtype": result.dtype, "device": result.device}
        return cls(result.shape, None if is_usual else result.stride(), options)

    def make(self, batched: Tensor | None) -> Tensor:
        """Make a placeholder gradient, batched like `batched` if that is given."""
        if batched is not None:
            strides = self.strides or torch.empty(self.shape, device="meta").stride()
            return batched.new_empty_strided(self.shape, strides, **self.options).zero_().neg_()
        if self.strides is None:
            return torch.zeros((), **self.options).neg_().expand(self.shape).detach()
        return torch.empty_strided(self.shape, self.strides, **self.options).zero_().neg_()


class Levels:
    """Which results are computed from which. Each level uses only results of lower ones."""

    def __init__(self, outputs: Sequence[Tensor] = ()) -> None:
        self.places = {(y.grad_fn, y.output_nr): at for at, y in enumerate(outputs)}
        self.sources = [_nearest(y.grad_fn, self.places) for y in outputs]
        self.nodes = [y.grad_fn for y in outputs]
        self.inner = frozenset(at for each in self.sources for at in each)
        self.placeholders = {at: _Placeholder.of(outputs[at]) for at in self.inner}
        levels: dict[int, int] = {}
        for at in TopologicalSorter(dict(enumerate(self.sources))).static_order():
            levels[at] = 1 + max(map(levels.__getitem__, self.sources[at]), default=-1)
        members: list[list[int]] = [[] for _ in range(1 + max(levels.values(), default=0))]
        for at, level in levels.items():
            members[level].append(at)
        self.members = [
            (each, sorted({e for at in each for e in self.sources[at]})) for each in members
        ]
        """The results of each level, and the sources of any of them."""


def _nearest(start: Any, places: Mapping[Any, int]) -> list[int]:
    """Return the results that a node's history reaches without passing through another."""
    found, seen, waiting = set(), {None}, [start]
    while waiting:
        for edge in waiting.pop().next_functions:
            if edge in places:
                found.add(places[edge])
            elif edge[0] not in seen:
                seen.add(edge[0])
                waiting.append(edge[0])
    return sorted(found)


class _Inner(NamedTuple):
    """An inner result of one replay. Its node holds this, so the references are weak."""

    tensor: weakref.ref[Tensor]
    node: weakref.ref[Any]
    hooks: Mapping[int, Hook]


class _Progress:
    """How far one backward has come among the results of one replay."""

    def __init__(self) -> None:
        self.reached: set[int] = set()
        self.placeholders: dict[int, Tensor] = {}
        self.arrived: dict[int, Tensor | None] = {}
        """What the caller's own code has sent to each result, plus any placeholder."""
        self.retained: dict[int, Tensor | None] = {}
        """The reached results that retain their gradients, each with its `.grad` from before."""
        self.batched: Tensor | None = None
        self.wants_leaves: bool | None = None
        self.is_finished = False

    def finish(self) -> None:
        """Let go of the gradients, whose histories could hold this in a cycle."""
        self.placeholders, self.arrived, self.retained = {}, {}, {}
        self.batched, self.is_finished = None, True

    def seed(self, at: int, otherwise: Tensor | None) -> Tensor | None:
        arrived = self.arrived.get(at, otherwise)
        if arrived is None or at not in self.placeholders:
            return arrived
        if arrived is self.placeholders[at]:
            return None
        return arrived.clone() if torch.is_grad_enabled() else arrived  # a history may save it


class Gates:
    """The gates of one replay."""

    def __init__(self, levels: Levels, node: Any, run: Run) -> None:
        self._levels, self._node, self._run = levels, weakref.ref(node), run
        self._inner: dict[int, _Inner] = {}
        self._gates: list[tuple[list[int], weakref.ref[Any]]] = []
        self._backwards: dict[int, _Progress] = {}
        self._node_hooks: dict[tuple[int, str], OrderedDict[int, Any]] = {}  # by result and method
        self._unplaced: list[tuple[list[int], RemovableHandle]] = []

    def attach(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the replayed node's outputs, each with a history that leads to its sources."""
        results, levels = list(outputs), self._levels
        for members, sources in levels.members[1:]:
            own = [results[at] for at in members]
            edges = *own, *map(results.__getitem__, sources)
            gated = private.apply(_Gate, (self, members, sources, own), *edges)
            self._gates.append((members, weakref.ref(gated[0].grad_fn)))
            for at, each in zip(members, gated, strict=True):
                results[at] = each
        for at in levels.inner:
            hooks: OrderedDict[int, Hook] = OrderedDict()
            private.intercept_hooks(results[at], partial(self._arrive, at), hooks)
            self._inner[at] = _Inner(
                weakref.ref(results[at]), weakref.ref(results[at].grad_fn), hooks
            )
        return results

    def gated(self) -> Iterator[tuple[int, Tensor]]:
        """Yield the position of each result whose gate is left, and a tensor with its history."""
        for members, reference in self._gates:
            if gate := reference():
                with suppress(RuntimeError):  # a backward has freed it
                    yield from zip(members, gate.saved_tensors, strict=True)

    def entry(self, node: Any, anchor: Tensor, results: Sequence[Tensor]) -> Tensor:
        """Return `anchor` behind a gate, for a gradient that is handed to a node of the tape."""
        if not (sources := _nearest(node, self._levels.places)):
            return anchor
        edges = map(results.__getitem__, sources)
        gated: Tensor = private.apply(_Entry, (self, sources), anchor, *edges)
        return gated

    def add_node_hook(self, node: Any, method: str, hook: Callable[..., Any]) -> Any:
        """Register a hook on a result's node. The tape calls it, if that is an inner result."""
        if not (inner := [at for at, each in self._inner.items() if each.node() is node]):
            return add_hook(node, method, hook)
        members = next(each for each, _ in self._levels.members if inner[0] in each)
        if len({self._levels.nodes[at] for at in members}) > 1:  # nothing tells which is meant
            self._unplaced.append((inner, add_hook(node, method, hook)))
            return self._unplaced[-1][1]
        hooks = self._node_hooks.setdefault((inner[0], method), OrderedDict())
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle

    def _hooks_for_nodes(self, reached: set[int]) -> list[tuple[int, Callable[[Tensor], Any]]]:
        for inner, handle in self._unplaced:
            if handle.id in (handle.hooks_dict_ref() or ()) and not reached.isdisjoint(inner):
                raise UnsupportedError(
                    "Several results of a graphed function share a grad_fn that has a hook, and "
                    "other results are computed from them. Use the tensor's own register_hook."
                )
        return [
            (at, partial(_hook_node, method, hook))
            for (at, method), hooks in self._node_hooks.items()
            for hook in hooks.values()
        ]

    def _progress(self) -> _Progress:
        if (number := private.backward_number()) not in self._backwards:
            self._backwards[number] = _Progress()
        return self._backwards[number]

    def pass_through(
        self, members: list[int], sources: list[int], gradients: Gradients
    ) -> Gradients:
        """Do a gate's backward. Return what it sends to its sources."""
        progress, levels = self._progress(), self._levels
        if progress.is_finished:  # `backward(inputs=...)` also executes the nodes of its inputs
            return [None] * len(sources)
        for at, gradient in zip(members, gradients, strict=True):
            progress.arrived.setdefault(at, gradient)
            if gradient is not None or at in progress.reached:
                progress.reached.update(levels.sources[at])
            if gradient is not None and private.is_batched(gradient):
                progress.batched = gradient
        return self._send(progress, sources)

    def pass_by(self, at: int) -> None:
        """Note that a result's gradient has been handed to the tape, and will not meet its gate."""
        self._progress().reached.update(self._levels.sources[at])

    def enter(self, sources: list[int]) -> Gradients:
        """Do the backward of an `entry`. Return what it sends to its sources."""
        if (progress := self._progress()).is_finished:
            return [None] * len(sources)
        progress.reached.update(sources)
        return self._send(progress, sources)

    def _send(self, progress: _Progress, sources: list[int]) -> Gradients:
        """Return a placeholder for each reached source whose gradient autograd may keep."""
        sent: list[Tensor | None] = [None] * len(sources)
        if not private.backward_is_selective():
            progress.wants_leaves = True
        else:
            for slot, at in enumerate(sources):
                is_due = at in progress.reached and at not in progress.placeholders
                if is_due and private.will_run(self._inner[at].node()):
                    placeholder = self._levels.placeholders[at].make(progress.batched)
                    sent[slot] = progress.placeholders[at] = placeholder
        return sent

    def _arrive(self, at: int, gradient: Tensor | None) -> Tensor | None:
        """Stand in for the caller's hooks on an inner result, as autograd gets to that."""
        progress, inner = self._progress(), self._inner[at]
        if at not in progress.reached:
            gradient = gradient if gradient is None else _call_hooks(inner.hooks, gradient)
        elif (y := inner.tensor()) is not None and y.retains_grad and y.grad_fn is inner.node():
            progress.retained[at] = y.grad
        progress.arrived[at] = gradient
        if self._is_last(progress):
            for other in [e for e in progress.retained if self._inner[e].node() is inner.node()]:
                del progress.retained[other]  # autograd has yet to store what is filled in
            try:
                if progress.placeholders:
                    self._run_tape(progress, [None] * len(self._levels.sources), leaves=False)
            finally:
                progress.finish()
        return gradient

    def _is_last(self, progress: _Progress) -> bool:
        """Return whether autograd wants no further inner result, and none of the leaves."""
        if progress.wants_leaves is None:
            node: Any = self._node()
            progress.wants_leaves = any(private.will_run(each) for each, _ in node.next_functions)
        nodes = (each.node() for at, each in self._inner.items() if at not in progress.arrived)
        return not (progress.wants_leaves or any(map(private.will_run, nodes)))

    def backward(self, gradients: Gradients) -> Gradients | None:
        """Do the replayed node's backward. Return None if no leaf is wanted."""
        progress = self._backwards.pop(private.backward_number(), None) or _Progress()
        return None if progress.is_finished else self._run_tape(progress, gradients, leaves=True)

    def _run_tape(self, progress: _Progress, gradients: Gradients, leaves: bool) -> Gradients:
        """Run the tape, hand out the inner results' gradients, and return the leaves'."""
        seeds = tuple([progress.seed(at, each) for at, each in enumerate(gradients)])
        asked = sorted({*progress.placeholders, *progress.retained})
        hooked = {at: self._inner[at].hooks for at in progress.reached if self._inner[at].hooks}
        after_hooks: dict[int, Tensor] = {}  # `retain_grad` sees these, and `autograd.grad` not
        hooks = [(at, _for_tape(each, after_hooks, at)) for at, each in hooked.items()]
        hooks += self._hooks_for_nodes(progress.reached)
        found = self._run(self._node(), seeds, Wanted(leaves, asked, hooks=hooks))
        count = len(found) - len(asked)
        for at, total in zip(asked, found[count:], strict=True):
            if total is not None and at in progress.placeholders:
                _fill(progress.arrived[at], total.to_dense())
            result = self._inner[at].tensor()
            if total is not None and at in progress.retained and result is not None:
                before = progress.retained[at]
                total = after_hooks[at].detach() if at in after_hooks else total
                result.grad = _copy_of(total) if before is None else before + total
        return found[:count]


def with_node_hooks(function: T) -> T:
    """Have the nodes of a Function leave their hooks to their `gates`, if they have any."""
    for method in ("register_prehook", "register_hook"):
        setattr(private.node_class(function), method, partialmethod(_add_node_hook, method))
    return function


def _add_node_hook(node: Any, method: str, hook: Callable[..., Any]) -> Any:
    return (node.gates.add_node_hook if node.gates else add_hook)(node, method, hook)


def _hook_node(method: str, hook: Callable[..., Any], result: Tensor) -> Any:
    return getattr(result.grad_fn, method)(hook)


@with_node_hooks
class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[Gates, list[int], list[int], list[Tensor]], *_: Tensor
    ) -> Any:
        ctx.gates, ctx.members, ctx.sources, own = call
        ctx.set_materialize_grads(False)
        results = [each.detach() for each in own]
        ctx.save_for_backward(*results)  # only their histories, under the hooks of `attach`
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        return None, *gradients, *ctx.gates.pass_through(ctx.members, ctx.sources, gradients)


class _Entry(torch.autograd.Function):
    """A gate for a gradient that a second derivative hands to a node inside the tape."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Gates, list[int]], anchor: Tensor, *_: Tensor) -> Tensor:
        ctx.gates, ctx.sources = call
        return anchor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, *gradients, *ctx.gates.enter(ctx.sources)


def _for_tape(
    hooks: Mapping[int, Hook], results: dict[int, Tensor], at: int
) -> Callable[[Tensor], Any]:
    """Return what gives the tape's result one hook that calls these.

    That stores any gradient that they put in place of its own, since the tape's backward is not the
    one that the caller ran.
    """
    if any(map(private.is_multi_grad_hook, hooks.values())):  # which counts calls by backward
        raise UnsupportedError(
            "A result of a graphed function has a multi-grad hook, and other results are computed "
            "from it. Use register_hook, or end the graphed function at that tensor."
        )

    def hook(gradient: Tensor) -> Any:
        result = _call_hooks(hooks, gradient)
        if result is not gradient:
            results[at] = result
        return result

    return partial(Tensor.register_hook, hook=hook)


def _call_hooks(hooks: Mapping[int, Hook], gradient: Any) -> Any:
    for hook in list(hooks.values()):
        replacement = hook(gradient)
        gradient = gradient if replacement is None else replacement
    return gradient


def _fill(arrived: Any, total: Tensor) -> None:
    """Give a tensor that autograd holds the values, the layout and any history of another."""
    if private.is_batched(arrived):
        arrived.copy_(total)
    elif total.requires_grad:
        arrived.data = torch.empty_like(total)
        arrived.copy_(total)
    else:
        arrived.data = total


def _copy_of(gradient: Tensor) -> Tensor:
    """Return a copy like the one that `retain_grad` stores."""
    if gradient.is_sparse:
        return gradient.clone()
    return gradient.clone(memory_format=torch.contiguous_format)
