"""Replayed forward passes in PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from unigraph.backend import Link
from unigraph.errors import UnsupportedError
from unigraph_torch import private

Tensor = torch.Tensor


class TorchAutograd:
    def tape(self) -> Tape:
        return Tape()

    def leaf(self, array: Tensor) -> Tensor:
        leaf = array.data
        if isinstance(array, torch.nn.Parameter):
            leaf = torch.nn.Parameter.__new__(type(array), leaf)
        vars(leaf).update(vars(array))
        return leaf.requires_grad_()

    def detached(self, array: Tensor) -> Tensor:
        return array.detach()

    def has_history(self, array: Any) -> bool:
        return isinstance(array, Tensor) and array.requires_grad and array.grad_fn is not None

    def history(self, array: Tensor) -> Iterable[Hashable]:
        return map(private.node_number, _nodes_behind([array]))

    def obstacle(self) -> str | None:
        if private.saved_tensor_hooks() is None:
            return None
        return "it is called under checkpointing, or other hooks on saved tensors"


def _nodes_behind(tensors: Sequence[Tensor]) -> Iterator[Any]:
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            waiting += (earlier for earlier, _ in node.next_functions)


def is_tape_hook(pack: object) -> bool:
    return isinstance(getattr(pack, "__self__", None), _Saved)


class Tape:
    def __init__(self, outputs: Sequence[Tensor] = (), leaves: Sequence[Tensor] = ()) -> None:
        self._outputs, self._leaves = outputs, leaves
        self._saved = _Saved()

    def recording(self) -> AbstractContextManager[object]:
        # Hooks also turn off the check of versions, which would compare with the capture's.
        return torch.autograd.graph.saved_tensors_hooks(self._saved.pack, _unpack)

    def close(self, outputs: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[int]:
        numbers, used = {id(leaf): number for number, leaf in enumerate(leaves)}, []
        for node in _nodes_behind(outputs):
            if node.name() == "CheckpointFunctionBackward":
                raise UnsupportedError("it uses reentrant checkpointing")
            if node.name() == "CompiledFunctionBackward" and private.donates_buffers():
                raise UnsupportedError(
                    "its compiled backward overwrites saved tensors "
                    "(torch._functorch.config.donated_buffer is on)"
                )
            if node.name() == "torch::autograd::AccumulateGrad":
                if id(node.variable) not in numbers:
                    raise UnsupportedError(
                        "it needs the gradient of a tensor that is not an argument, an attribute "
                        "or an item, as a scripted module's are not"
                    )
                used.append(numbers[id(node.variable)])
        used.sort()
        self._outputs, self._leaves = list(outputs), [leaves[number] for number in used]
        return used

    def saves(self, array: Any) -> bool:
        return isinstance(array, Tensor) and _address(array) in self._saved.addresses

    def differentiate(
        self, gradients: Sequence[Tensor | None], create_graph: bool = False
    ) -> tuple[Tensor | None, ...]:
        pairs = zip(self._outputs, gradients, strict=True)
        given = [(output, gradient) for output, gradient in pairs if gradient is not None]
        if not given:
            return (None,) * len(self._leaves)
        outputs, seeds = zip(*given, strict=True)
        found: Any = torch.autograd.grad(
            outputs, self._leaves, seeds, True, create_graph, allow_unused=True
        )
        # A backward may hand on a saved tensor, which the next replay would overwrite.
        return tuple(each.clone() if self.saves(each) else each for each in found)

    def attach(self, outputs: Sequence[Tensor], link: Link) -> Sequence[Tensor]:
        with torch.enable_grad():
            return _Replayed.apply((self, link, outputs), *link.inputs)  # type: ignore[no-untyped-call,no-any-return]

    def differentiate_with_history(
        self, gradients: Sequence[Tensor | None], link: Link
    ) -> list[Tensor | None]:
        """For a double backward: the gradients are the outputs of a further tape."""
        tracked = [each for each in gradients if each is not None and each.requires_grad]
        seeds = {id(each): each.detach().requires_grad_() for each in tracked}
        with link.eagerly():
            found = self.differentiate([seeds.get(id(g), g) for g in gradients], create_graph=True)
        places = [at for at, each in enumerate(found) if each is not None and each.requires_grad]
        outputs: list[Any] = [found[at] for at in places]
        further = Tape(outputs, [*self._leaves, *seeds.values()])
        further._saved = self._saved
        inputs = [*link.inputs, *{id(each): each for each in tracked}.values()]
        backward = partial(_eager_backward, further, link)
        next_link = link._replace(inputs=inputs, backward=backward, lease=list(link.lease))
        attached = further.attach(outputs, next_link)
        results = list(found)
        for at, each in zip(places, attached, strict=True):
            results[at] = each
        return results


class _Saved:
    """Apart from the tape, which the graph that holds the hook would keep in a cycle."""

    def __init__(self) -> None:
        self.addresses: set[int] = set()

    def pack(self, tensor: Tensor) -> Tensor:
        self.addresses.add(_address(tensor))
        self.addresses.discard(0)
        return tensor.detach()


def _unpack(tensor: Tensor) -> Tensor:
    return tensor


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def _eager_backward(tape: Tape, link: Link, gradients: tuple[Any, ...]) -> Sequence[Any]:
    with link.eagerly():
        return tape.differentiate(gradients)


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Tape, Link, Sequence[Tensor]], *_: Tensor) -> Any:
        ctx.tape, ctx.link, outputs = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*ctx.link.saved)
        return tuple([output.detach() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        tape, link = ctx.tape, ctx.link
        if link is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to "
                "the first backward."
            )
        ctx.saved_tensors  # noqa: B018 (it raises if one of them has been written since)
        try:
            if torch.is_grad_enabled():
                return None, *tape.differentiate_with_history(gradients, link)
            return None, *link.backward(gradients)
        finally:
            if not private.backward_keeps_graph():
                link.lease.clear()
                ctx.tape = ctx.link = None
