"""What `graphed` asks of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from unigraph_torch import casts, private
from unigraph_torch.history import add_hook, nodes_behind, with_history
from unigraph_torch.saved import Saved, note_borrowed
from unigraph_torch.tape import Tape

Tensor = torch.Tensor
aten = torch.ops.aten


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
            is_tracked = issubclass(type(array), Tensor) and array.requires_grad
            return is_tracked and array.grad_fn is not None
        except RuntimeError:  # a view that was made and then written without gradients
            return False

    def history(self, array: Tensor) -> Iterable[Hashable]:
        return map(private.node_number, nodes_behind([array]))

    def before_backward(self, array: Tensor, callback: Callable[[], None]) -> None:
        add_hook(array.grad_fn, "register_prehook", lambda _: callback())

    def note_borrowed(self, array: Any) -> None:
        if isinstance(array, Tensor):
            note_borrowed(array)

    def obstacle(self) -> str | None:
        if private.saved_tensor_hooks() is None:
            return None
        return "it is called under checkpointing, or other hooks on saved tensors"


def is_tape_hook(pack: object) -> bool:
    return isinstance(getattr(pack, "__self__", None), Saved)


def note_casts(device_type: str) -> None:
    """Tell the tape that is being recorded, if any, which of its casts are in autocast's cache."""
    hooks = private.saved_tensor_hooks()
    if hooks and is_tape_hook(hooks[0]) and casts.in_block():
        saved: Saved = hooks[0].__self__
        found = casts.cached(saved.stand_ins, device_type)
        saved.casts = {cast.grad_fn: cast.dtype for _, cast in found}
