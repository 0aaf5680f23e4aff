"""The gradients and hooks of tensors that a captured call is given."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from unigraph.backend import Cell
from unigraph_torch import footprint, private
from unigraph_torch.history import add_hook

Tensor = torch.Tensor


def keeps_gradient(tensor: Tensor) -> bool:
    """Reading the `.grad` of any other gives a warning."""
    return not tensor.requires_grad or tensor.is_leaf or tensor.retains_grad


def has_gradient(tensor: Tensor) -> bool:
    return keeps_gradient(tensor) and tensor.grad is not None


def gradient_cells(tensor: Tensor) -> list[Cell]:
    get, put = partial(getattr, tensor, "grad"), partial(setattr, tensor, "grad")
    if not keeps_gradient(tensor):
        return [Cell(".retains_grad", partial(getattr, tensor, "retains_grad"), kind="backward")]
    if not tensor.requires_grad and tensor.grad is None:  # once it is given one, that is carried
        untouched = partial(footprint.of_missing_gradient, tensor)
        return [Cell(".grad", get, put, "backward", footprint=untouched)]
    hooks = (_hook_cell(tensor, name) for name in private.HOOK_ATTRIBUTES)
    return [Cell(".grad", get, put, "gradient"), *hooks]


def _hook_cell(tensor: Tensor, name: str) -> Cell:
    get, memory = partial(getattr, tensor, name), partial(footprint.of_hooks, tensor, name)
    return Cell("'s hooks", get, partial(setattr, tensor, name), "backward", footprint=memory)


def has_hooks(tensor: Tensor) -> bool:
    return any(getattr(tensor, name) for name in private.HOOK_ATTRIBUTES)


@contextmanager
def watch_backward(tensors: Sequence[Tensor]) -> Iterator[list[Any]]:
    passed: list[Any] = []
    with ExitStack() as stack:
        for tensor in tensors:
            node = tensor.grad_fn
            register: Any = (
                partial(add_hook, node, "register_prehook") if node else tensor.register_hook
            )
            stack.enter_context(register(lambda _: passed.append(True)))
        yield passed


def exchanged(pairs: Sequence[tuple[Tensor, Tensor]]) -> AbstractContextManager[object] | None:
    """Each tensor keeps its Python identity, and autograd sees its stand-in.

    That fails while C++ has a weak reference to either, as autocast's cache and a profiler do.
    """
    if private.is_profiling():
        return None
    torch.clear_autocast_cache()
    with ExitStack() as undo:
        for real, stand_in in pairs:
            try:
                undo.enter_context(_exchanged(real, stand_in))
            except RuntimeError:
                return None
        undo.callback(torch.clear_autocast_cache)
        return undo.pop_all()


@contextmanager
def _exchanged(real: Tensor, stand_in: Tensor) -> Iterator[None]:
    # Hooks are kept with the Python object too, so new ones would join the real tensor's.
    hooks = {name: getattr(real, name) for name in private.HOOK_ATTRIBUTES}
    private.swap_insides(real, stand_in)
    for name in filter(lambda name: hooks[name] is not None, hooks):
        setattr(real, name, None)
    try:
        yield
    finally:
        added = {name: getattr(real, name) for name in hooks}
        private.swap_insides(real, stand_in)
        for name, own in hooks.items():
            if own is not added[name]:
                setattr(real, name, own)
            if added[name] is not None:
                setattr(stand_in, name, added[name])
