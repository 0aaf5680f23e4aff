"""Replayed forward passes in PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from unigraph.backend import Link
from unigraph.errors import UnsupportedError
from unigraph_torch import private
from unigraph_torch.history import leaf_at, meeting, nodes_behind, with_history
from unigraph_torch.inner import Gates, Gradients, Levels, Wanted
from unigraph_torch.seeds import for_backward
from unigraph_torch.shares import Uses, out_of_turn

Tensor = torch.Tensor
aten = torch.ops.aten

_DIFFERENTIATED = "it is itself differentiated (create_graph=True)"
_LEAVES = Wanted()
_HOOKED = "a result has a hook, and another is computed from it"


class TorchAutograd:
    def tape(self) -> Tape:
        return Tape()

    def kind(self, array: Tensor) -> Hashable:
        is_view = private.is_view(array)
        # Autocast casts a leaf that is no view once in a block, and any other tensor at each use.
        return "computed" if self.has_history(array) else "view" if is_view else "leaf"

    def leaf(self, array: Tensor, like: Tensor) -> Tensor:
        leaf: Tensor = aten.alias(array.data) if self.kind(like) == "view" else array.data
        if isinstance(array, torch.nn.Parameter):
            leaf = torch.nn.Parameter.__new__(type(array), leaf)
        vars(leaf).update(vars(array))
        return leaf.requires_grad_()

    def with_history(self, leaf: Tensor) -> Any:
        return with_history(leaf)

    def retains_gradient(self, array: Tensor) -> bool:
        return array.retains_grad

    def retain_gradient(self, array: Tensor) -> None:
        array.retain_grad()

    def detached(self, array: Tensor) -> Tensor:
        return array.detach()

    def family(self, array: Any) -> int:
        return private.family_of(array) if isinstance(array, Tensor) else 0

    def has_history(self, array: Any) -> bool:
        try:
            return isinstance(array, Tensor) and array.requires_grad and array.grad_fn is not None
        except RuntimeError:  # a view that was made and then written without gradients
            return False

    def history(self, array: Tensor) -> Iterable[Hashable]:
        return map(private.node_number, nodes_behind([array]))

    def obstacle(self) -> str | None:
        if private.saved_tensor_hooks() is None:
            return None
        return "it is called under checkpointing, or other hooks on saved tensors"


def is_tape_hook(pack: object) -> bool:
    return isinstance(getattr(pack, "__self__", None), _Saved)


class _Part(NamedTuple):
    """Outputs whose histories meet. Each part is freed by its own backward, as in eager."""

    tape: Tape
    outputs: list[int]
    leaves: list[int]


class Tape:
    def __init__(self, outputs: Sequence[Tensor] = (), leaves: Sequence[Tensor] = ()) -> None:
        self._outputs, self._leaves = outputs, leaves
        self._saved = _Saved()
        self._uses = Uses({})
        self._parts: list[_Part] = []
        self._out_of_turn: list[tuple[int, int]] = []
        self._levels = Levels()
        self._reread: list[int] = []  # the outputs that the backward reads

    def recording(self) -> AbstractContextManager[object]:
        # Hooks also turn off the check of versions, which would compare with the capture's.
        return torch.autograd.graph.saved_tensors_hooks(self._saved.pack, for_backward)

    def close(self, outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[int]:
        numbers, used = {id(leaf): number for number, leaf in enumerate(leaves)}, []
        for node in nodes_behind(outputs):
            if node.name() == "CheckpointFunctionBackward":
                raise UnsupportedError("it uses reentrant checkpointing")
            if node.name() == "CompiledFunctionBackward" and private.donates_buffers():
                raise UnsupportedError(
                    "its compiled backward overwrites saved tensors "
                    "(torch._functorch.config.donated_buffer is on)"
                )
            if (leaf := leaf_at(node)) is not None:
                if id(leaf) not in numbers:
                    raise UnsupportedError(
                        "it needs the gradient of a tensor that is not an argument, an attribute "
                        "or an item, as a scripted module's are not"
                    )
                used.append(numbers[id(leaf)])
        used.sort()
        self._outputs, self._leaves = list(outputs), [leaves[number] for number in used]
        if any(output.retains_grad for output in outputs):
            raise UnsupportedError("it calls retain_grad() on a result")
        self._uses = Uses.of(nodes_behind(outputs), self._leaves)
        places = {id(leaf): at for at, leaf in enumerate(self._leaves)}
        # Autograd runs later nodes first, so the parts are attached as they were computed.
        order = [private.node_number(y.grad_fn) if y.grad_fn else 0 for y in outputs]
        groups = sorted(meeting(outputs), key=lambda group: max(order[at] for at in group))
        self._parts = [self._part(group, places) for group in groups]
        self._out_of_turn = out_of_turn([(each.tape._uses, each.leaves) for each in self._parts])
        return used

    def _part(self, group: list[int], places: dict[int, int]) -> _Part:
        outputs = [self._outputs[at] for at in group]
        nodes = list(nodes_behind(outputs))
        leaves = sorted(places[id(leaf)] for leaf in map(leaf_at, nodes) if leaf is not None)
        tape = Tape(outputs, [self._leaves[at] for at in leaves])
        tape._saved, tape._uses = self._saved, self._uses.within(nodes, leaves)
        tape._levels = Levels(outputs)
        tape._reread = [at for at, y in enumerate(outputs) if self.saves(y) and all(y.stride())]
        return _Part(tape, group, leaves)

    def saves(self, array: Any) -> bool:
        return isinstance(array, Tensor) and _address(array) in self._saved.addresses

    def differentiate(self, gradients: Gradients, *options: Any) -> tuple[Any, ...]:
        """Run the backward. Any options are `Wanted.leaves`, and a flag for each output."""
        leaves, *flags = options or (True,)
        results = [at for at, is_wanted in enumerate(flags) if is_wanted]
        return self._differentiate(gradients, Wanted(leaves, results))

    def _differentiate(
        self, gradients: Gradients, wanted: Wanted, create_graph: bool = False
    ) -> tuple[Any, ...]:
        pairs = zip(self._outputs, gradients, strict=True)
        given = [(output, gradient) for output, gradient in pairs if gradient is not None]
        inputs = [
            *(self._leaves if wanted.leaves else ()),
            *map(self._outputs.__getitem__, wanted.results),
        ]
        if not given:
            return (None,) * len(inputs)
        outputs, seeds = zip(*given, strict=True)
        with ExitStack() as hooks:
            shares = hooks.enter_context(self._uses.diverted()) if wanted.leaves else {}
            for at, hook in wanted.hooks:
                hooks.enter_context(self._outputs[at].register_hook(hook))
            sums = torch.autograd.grad(
                outputs, inputs, seeds, True, create_graph, allow_unused=True
            )
        return tuple(
            tuple(map(self._lasting, shares[at])) if at in shares else self._lasting(each)
            for at, each in enumerate(sums)
        )

    def run(self, gradients: Gradients, wanted: Wanted, link: Link) -> Gradients:
        """Return a gradient for each edge of a replayed node, if wanted, and each wanted result."""
        if torch.is_grad_enabled():
            return self._with_history(gradients, wanted, link)
        if wanted.hooks:
            with link.eagerly(_HOOKED):
                found: Sequence[Any] = self._differentiate(gradients, wanted)
        elif wanted.results:
            flags = map(set(wanted.results).__contains__, range(len(gradients)))
            found = link.backward(gradients, wanted.leaves, *flags)
        else:
            found = link.backward(gradients)
        return self._spread(found, wanted)

    def _spread(self, found: Sequence[Any], wanted: Wanted) -> list[Tensor | None]:
        count = len(self._leaves)
        return [*self._uses.spread(found[:count]), *found[count:]] if wanted.leaves else list(found)

    def _lasting(self, gradient: Any) -> Any:
        """A backward may hand on a saved tensor, which the next replay would overwrite."""
        return gradient.clone() if self.saves(gradient) else gradient

    def attach(self, outputs: Sequence[Tensor], link: Link) -> Sequence[Tensor]:
        self._saved.replays += 1
        if len(self._parts) == 1:
            return self._parts[0].tape._attach(outputs, link)
        attached = list(outputs)
        edges = [part.tape._edges([link.inputs[at] for at in part.leaves]) for part in self._parts]
        with torch.enable_grad():
            for number, at in self._out_of_turn:
                edges[number][at] = torch.ops.aten.alias(edges[number][at])
        for part, ends in zip(self._parts, edges, strict=True):
            inputs = [link.inputs[at] for at in part.leaves]
            others = set(map(id, link.inputs)).difference(map(id, inputs))
            saved = [each for each in link.saved if id(each) not in others]
            backward = partial(_backward_of_part, part, len(outputs), link.backward)
            own = Link(inputs, saved, backward, link.eagerly, list(link.lease))
            given = [outputs[at] for at in part.outputs]
            for at, output in zip(part.outputs, part.tape._attach(given, own, ends), strict=True):
                attached[at] = output
        return attached

    def _edges(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the input that each edge of a replayed node leads to."""
        return [*inputs, *map(inputs.__getitem__, self._uses.further)]

    def _attach(
        self, outputs: Sequence[Tensor], link: Link, edges: Sequence[Tensor] = ()
    ) -> Sequence[Tensor]:
        with torch.enable_grad():
            edges = edges or self._edges(link.inputs)
            attached = private.apply(_Replayed, (self, link, outputs), *edges)
            if self._levels.inner:
                node = attached[0].grad_fn
                node.gates = Gates(self._levels, node, _run)
                attached = node.gates.attach(attached)
        return tuple(attached)

    def _with_history(self, gradients: Gradients, wanted: Wanted, link: Link) -> Gradients:
        """For a double backward: the gradients are the outputs of a further tape."""
        tracked = [each for each in gradients if each is not None and each.requires_grad]
        seeds = {id(each): each.detach().requires_grad_() for each in tracked}
        with link.eagerly(_DIFFERENTIATED):
            given = [seeds.get(id(each), each) for each in gradients]
            found = self._spread(self._differentiate(given, wanted, create_graph=True), wanted)
        places = [at for at, each in enumerate(found) if each is not None and each.requires_grad]
        outputs: list[Any] = [found[at] for at in places]
        further = Tape(outputs, [*self._leaves, *seeds.values()])
        further._saved = self._saved
        inputs = [*link.inputs, *{id(each): each for each in tracked}.values()]
        backward = partial(_eager_backward, further, link)
        next_link = link._replace(inputs=inputs, backward=backward, lease=list(link.lease))
        attached = further._attach(outputs, next_link) if outputs else ()
        results = list(found)
        for at, each in zip(places, attached, strict=True):
            results[at] = each
        return results


class _Saved:
    """Apart from the tape, which the graph that holds the hook would keep in a cycle."""

    def __init__(self) -> None:
        self.addresses: set[int] = set()
        self.is_empty = True
        self.replays = 0

    def pack(self, tensor: Tensor) -> Tensor:
        self.addresses.add(_address(tensor))
        self.addresses.discard(0)
        self.is_empty = False
        return tensor.detach()


def _address(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a sparse or batched one has no storage
        return 0


def _backward_of_part(
    part: _Part, count: int, backward: Any, gradients: Gradients, *options: bool
) -> Any:
    """Run one part's backward as a backward of the whole tape, which has `count` outputs."""
    given = dict(zip(part.outputs, gradients, strict=True))
    leaves, *flags = options or (True,)
    wanted = dict(zip(part.outputs, flags, strict=False))
    more = (leaves, *(wanted.get(at, False) for at in range(count))) if options else ()
    found = backward(tuple(map(given.get, range(count))), *more)
    own = part.tape._uses.own_shares([found[at] for at in part.leaves]) if leaves else []
    return [*own, *found[len(found) - sum(flags) :]]


def _eager_backward(tape: Tape, link: Link, gradients: tuple[Any, ...]) -> Sequence[Any]:
    with link.eagerly(_DIFFERENTIATED):
        return tape.differentiate(gradients)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Tape, Link, Sequence[Tensor]], *_: Tensor) -> Any:
        ctx.tape, ctx.link, outputs = call
        ctx.gates, ctx.is_spent, ctx.replay = None, False, ctx.tape._saved.replays
        ctx.set_materialize_grads(False)
        ctx.reread = [(at, outputs[at], private.version_of(outputs[at])) for at in ctx.tape._reread]
        ctx.save_for_backward(*ctx.link.saved)
        return tuple([output.detach() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        found: Gradients | None = ()
        try:
            found = ctx.gates.backward(gradients) if ctx.gates else _run(ctx, gradients, _LEAVES)
            return (None,) * len(ctx.needs_input_grad) if found is None else (None, *found)
        finally:
            if ctx.link and found is not None and not private.backward_keeps_graph():
                _release(ctx)


def _release(node: Any) -> None:
    """Let the next replay overwrite the tape, as a backward ends that keeps no graph.

    Eager allows another backward if nothing was saved. So does the node, until that replay.
    """
    node.link.lease.clear()
    node.is_spent = True
    if node.tape._saved.is_empty:
        node.link = node.link._replace(inputs=())
    else:
        node.tape = node.link = node.reread = None


def _run(node: Any, gradients: Gradients, wanted: Wanted) -> Gradients:
    """Run the tape of a replayed node, if it still holds that call's values."""
    tape: Tape = node.tape
    if node.is_spent and (
        not tape or tape._saved.replays != node.replay or torch.is_grad_enabled()
    ):
        raise RuntimeError(
            "Trying to backward through the graph a second time. Pass retain_graph=True to "
            "the first backward."
        )
    if node.link.saved:
        node.saved_tensors  # noqa: B018 (it raises if one of them has been written since)
    for at, output, version in node.reread:  # eager would see a write through `.data`
        if private.version_of(output) == version:
            tape._outputs[at].data.copy_(output)
    return tape.run(gradients, wanted, node.link)
