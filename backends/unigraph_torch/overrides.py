"""Shows unigraph a few operators before autograd or a composite kernel has seen them.

A dispatch mode meets an operator only below autograd, after C++ has chosen its formula. The
dispatcher's PythonTLSSnapshot layer lies above both, and is active only under a dispatch mode or
for a tensor subclass. A kernel that is registered there, with `torch.library`, costs eager code
nothing. It hands every call that unigraph is not watching to the kernel that was there before.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from unigraph_torch import private
from unigraph_torch.dispatch import is_autocast_pending, own_modes
from unigraph_torch.operators import tensors_in

Override = Callable[..., Any]
"""Takes the operator, a function that runs it in the usual way, and then its arguments."""

_LAYER = "PythonTLSSnapshot"
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def register(
    overrides: Mapping[Any, Override], filters: Mapping[Any, Callable[..., bool]]
) -> torch.library.Library:
    """Register the overrides, which last as long as the library that is returned.

    An operator's filter, if it has one, picks the calls that may need it, by their arguments.
    """
    library = torch.library.Library("aten", "IMPL")
    private.skip_frames(_kernel.__code__)
    for operator, override in overrides.items():
        usual = torch.library.get_kernel(operator, _LAYER)
        kernel = partial(_kernel, operator, override, filters.get(operator), usual)
        library.impl(operator, kernel, _LAYER, with_keyset=True)
    return library


def _kernel(
    operator: Any,
    override: Override,
    picks: Callable[..., bool] | None,
    usual: Any,
    keys: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if picks and not picks(*args):
        return usual.call_boxed(keys, *args, **kwargs)
    proceed = partial(usual.call_boxed, keys)
    # Autocast calls the operator again with its casts, and that is the call to override.
    if own_modes() and not is_autocast_pending(keys) and _are_plain(args, kwargs):
        return override(operator, proceed, *args, **kwargs)
    return proceed(*args, **kwargs)


def _are_plain(args: Any, kwargs: Any) -> bool:
    """Return whether PyTorch would take these for ordinary tensors, if no mode were active."""
    with private.without_modes():
        return not private.are_transforms_active() and all(
            (type(each) in _PLAIN or not private.dispatches_in_python(each))
            and each.layout is torch.strided
            and not (each.is_meta or each.is_nested)
            for each in tensors_in((args, kwargs))
        )
