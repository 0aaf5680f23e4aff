"""Keeps eager's formula for the operators that take another one under a dispatch mode.

PyTorch's C++ asks `isTensorSubclassLike`, which is true of every tensor while a mode is active,
and then avoids host reads and in-place writes. Where that changes the bits, an override here
restores them. Most of eager's formulas read the device, so they run between two segments of the
graph. tests/sweep.py finds the operators that need a row.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from unigraph_torch import overrides, private
from unigraph_torch.dispatch import below_innermost_mode, own_modes, skip_modes
from unigraph_torch.operators import map_tensors, tensors_in
from unigraph_torch.watcher import Watcher

aten = torch.ops.aten
Tensor = torch.Tensor
Condition = Callable[..., bool]
"""Given an operator's arguments, tells whether its formula differs under a mode."""

_MEAN = 1  # as a loss's `reduction`
_lock = threading.Lock()


@functools.cache
def install() -> object:
    """Register the overrides, once. The cache keeps their library alive."""
    with _lock:  # a cache lets several threads make its first call
        return _library()


@functools.cache
def _library() -> object:
    return overrides.register(_OVERRIDES, _FILTERS)


# Running one operator eagerly


def _watcher_of(*values: Any) -> Watcher | None:
    """Return the innermost watcher, if it watches the device that these tensors are on."""
    watcher = next(reversed(own_modes()), None)
    if isinstance(watcher, Watcher) and any(map(watcher.is_on_device, tensors_in(values))):
        return watcher
    return None


def _unwatched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with private.without_modes():
        return function(*args, **kwargs)


def _eagerly(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function that needs no gradients, with no mode active, and again in each replay."""
    watcher = _watcher_of(args, kwargs)
    if watcher and (host := watcher.observer.host):
        with below_innermost_mode():
            step = partial(_in_grad_mode, torch.is_grad_enabled(), function)
            return host.read(name, step, args, kwargs)
    return _unwatched(function, *args, **kwargs)


def _in_grad_mode(is_enabled: bool, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Some formulas depend on this mode too, and a replay does not restore it for a host step."""
    with torch.set_grad_enabled(is_enabled):
        return _unwatched(function, *args, **kwargs)


def _refuse_to_differentiate(operator: Any, args: Any) -> None:
    if watcher := _watcher_of(args):
        watcher.observer.refuse(
            f"gradients pass through a formula of {operator.name()} that has to run eagerly",
            "Move that operator out of the function, or write it with others",
        )


def _is_differentiated(*args: Any, **kwargs: Any) -> bool:
    tensors = tensors_in((args, kwargs))
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _is_by_hand() -> bool:
    """Return whether the call is part of a capture by hand, which can run nothing eagerly."""
    watcher = next(reversed(own_modes()))
    if not isinstance(watcher, Watcher):
        return True
    return watcher.observer.capturing and not watcher.observer.host


# Composite operators


def _composite(
    differs: Condition, operator: Any, proceed: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Run the whole operator eagerly, if it `differs`."""
    if _is_by_hand() or not differs(*args, **kwargs):
        return proceed(*args, **kwargs)
    if _is_differentiated(*args, **kwargs):
        _refuse_to_differentiate(operator, args)
        return _unwatched(operator, *args, **kwargs)
    return _eagerly(operator.name(), operator, *args, **kwargs)


def _matmul(operator: Any, proceed: Any, left: Tensor, right: Tensor, **kwargs: Any) -> Any:
    """Broadcast a batch of one, as eager does unless it needs gradients. A mode would fold it."""
    if left.ndim == right.ndim == 3:
        if left.shape[0] == 1 != right.shape[0] and not left.requires_grad:
            left = left.expand(right.shape[0], -1, -1)
        elif right.shape[0] == 1 != left.shape[0] and not right.requires_grad:
            right = right.expand(left.shape[0], -1, -1)
    return proceed(left, right, **kwargs)


def _linear(operator: Any, proceed: Any, features: Tensor, *parameters: Any) -> Any:
    """Keep the product's dtype. Eager adds the bias in place, so a wider one does not promote."""
    result = proceed(features, *parameters)
    return result if result.dtype == features.dtype else result.to(features.dtype)


def _cross_entropy(
    operator: Any,
    proceed: Any,
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Any:
    """Divide a smoothed, weighted mean as eager does: by a sum that skips the ignored targets.

    Under a mode they are zeros in that sum, which changes its order.
    """
    is_mean = reduction == _MEAN and 0 < smoothing <= 1 and not target.is_floating_point()
    if weight is None or not is_mean or _is_by_hand():
        return proceed(scores, target, weight, reduction, ignored, smoothing)
    axis = min(scores.ndim - 1, 1)
    logs = scores.log_softmax(axis, scores.dtype)
    sharp = aten.nll_loss_nd(logs, target, weight, reduction, ignored)
    weighted = logs * weight.view([-1 if at == axis else 1 for at in range(logs.ndim)])
    is_ignored = target == ignored
    smooth = weighted.sum(axis).neg().masked_fill_(is_ignored, 0.0).sum()
    total = _eagerly(operator.name(), _total_weight, weight.detach(), target, is_ignored)
    return sharp * (1 - smoothing) + smooth / total * (smoothing / logs.shape[axis])


def _total_weight(weight: Tensor, target: Tensor, is_ignored: Tensor) -> Tensor:
    return weight.gather(0, target.masked_select(~is_ignored)).sum()


# Backward formulas, which are no operators: hooks on the autograd node replace their results


def _backward(differs: Condition, operator: Any, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run the operator as usual, and have its backward run eagerly, if that `differs`."""
    result = proceed(*args, **kwargs)
    if node := tensors_in(result)[0].grad_fn:
        hooks = _EagerBackward(operator, differs, map_tensors(_detached, args), kwargs)
        node.register_prehook(hooks.before)
        node.register_hook(hooks.after)
    return result


def _detached(tensor: Tensor) -> Any:
    return _unwatched(tensor.detach)


class _EagerBackward:
    """The hooks of one node. Outside a watched call they do nothing."""

    def __init__(self, operator: Any, differs: Condition, args: Any, kwargs: Any) -> None:
        self._operator, self._differs, self._args, self._kwargs = operator, differs, args, kwargs
        self._finish: Callable[[Any, Any], Any] | None = None

    def before(self, _: object) -> None:
        self._finish, args = None, self._args
        if not (args and own_modes()) or _is_by_hand() or not self._differs(*args):
            return
        if _watcher_of(args) and not torch.is_grad_enabled():
            self._finish = self._recompute
        else:  # the gradients need a history of their own, or are the host's
            _refuse_to_differentiate(self._operator, args)
            skip_modes(True)  # if the node raises, autograd undoes this
            self._finish = lambda *_: skip_modes(False)

    def after(self, found: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> Any:
        finish, self._finish = self._finish, None
        replaced = finish(found, given) if finish else None
        if not private.backward_keeps_graph():
            self._args = ()  # as the node drops what it has saved
        return replaced

    def _recompute(self, found: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> Any:
        wanted = [each is not None for each in found]
        if not any(wanted):
            return None
        gradients = partial(_gradients, partial(self._operator, **self._kwargs), wanted)
        name = f"the backward of {self._operator.name()}"
        results = iter(_eagerly(name, gradients, list(given), *self._args))
        return tuple(next(results) if each else None for each in wanted)


def _gradients(
    forward: Callable[..., Any], wanted: list[bool], given: list[Tensor | None], *args: Any
) -> tuple[Tensor, ...]:
    """Run an operator and its backward. `wanted` picks among its floating-point arguments."""
    args = map_tensors(Tensor.detach, args)
    inputs = (each for each in tensors_in(args) if each.is_floating_point() or each.is_complex())
    leaves = [each.requires_grad_() for each, is_so in zip(inputs, wanted, strict=True) if is_so]
    with torch.enable_grad(), torch.autocast(leaves[0].device.type, enabled=False):
        outputs = [each for each in tensors_in(forward(*args)) if each.requires_grad]
    pairs = [(y, seed) for y, seed in zip(outputs, given, strict=True) if seed is not None]
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad([y for y, _ in pairs], leaves, [seed for _, seed in pairs])


def _masked_fill(operator: Any, proceed: Any, tensor: Tensor, mask: Tensor, value: Tensor) -> Any:
    """Only the value's gradient differs. In place, the node may lie hidden behind a view's."""
    if not _is_differentiated(value):
        return proceed(tensor, mask, value)
    if operator is aten.masked_fill_.Tensor:
        return tensor.copy_(tensor.masked_fill(mask, value))
    return _backward(_always, operator, proceed, tensor, mask, value)


# When each formula differs


def _always(*_: Any, **__: Any) -> bool:
    return True


def _are_batches(left: Tensor, right: Tensor) -> bool:
    return left.ndim == right.ndim == 3


def _has_other_bias(features: Tensor, _: Tensor, bias: Tensor | None = None) -> bool:
    return bias is not None and bias.dtype != features.dtype


def _needs_no_vectors(*args: Any, **kwargs: Any) -> bool:
    """Eager computes eigenvalues and singular values alone, unless a backward needs the vectors."""
    return not _is_differentiated(*args, **kwargs) and private.dual_level() < 0


def _is_under_autocast(matrix: Tensor, *_: Any, **__: Any) -> bool:
    """A mode turns autocast off for the products inside such an operator."""
    return torch.is_autocast_enabled(matrix.device.type)


def _is_on_host(tensor: Tensor, *_: Any) -> bool:
    return tensor.is_cpu


def _is_complex(matrix: Tensor, *_: Any) -> bool:
    """Only eager checks that a loss does not depend on the phase of complex vectors."""
    return matrix.is_complex()


def _is_differentiated_again(*_: Any) -> bool:
    return torch.is_grad_enabled()


_COMPOSITES: dict[Any, Condition] = {
    aten.cumprod_backward.default: _always,
    aten.linalg_eigvals.default: _needs_no_vectors,
    aten.linalg_eigvalsh.default: _needs_no_vectors,
    aten.linalg_svdvals.default: _needs_no_vectors,
    aten.linalg_pinv.atol_rtol_tensor: _is_under_autocast,
}
_BACKWARDS: dict[Any, Condition] = {
    aten.prod.default: _always,
    aten.prod.dim_int: _always,
    aten.ormqr.default: _always,
    aten.linalg_householder_product.default: _always,
    aten.linalg_eig.default: _always,
    private.EIGH: _is_complex,
    private.SVD: _is_complex,
    private.DET: _is_differentiated_again,
    **dict.fromkeys((aten.max.default, aten.min.default), _is_on_host),
    **dict.fromkeys((aten.median.default, aten.nanmedian.default), _is_on_host),
}
_OVERRIDES: dict[Any, overrides.Override] = {
    **{operator: partial(_composite, differs) for operator, differs in _COMPOSITES.items()},
    **{operator: partial(_backward, differs) for operator, differs in _BACKWARDS.items()},
    **dict.fromkeys((aten.matmul.default, aten.matmul.out), _matmul),
    **dict.fromkeys((aten.masked_fill.Tensor, aten.masked_fill_.Tensor), _masked_fill),
    aten.linear.default: _linear,
    aten.cross_entropy_loss.default: _cross_entropy,
}
# Models call these hundreds of times, and hardly any call needs its override.
_FILTERS: dict[Any, Condition] = {
    aten.matmul.default: _are_batches,
    aten.matmul.out: _are_batches,
    aten.linear.default: _has_other_bias,
}
