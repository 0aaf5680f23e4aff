"""The host memory that holds a tensor's address, layout, flags and hooks.

Asking PyTorch for these costs a model tens of microseconds at each call, and comparing this memory
with a copy costs a tenth of that. How its C++ objects are laid out is private, so that is found by
experiment and then tested. If either fails there is no footprint, and PyTorch is asked.
"""

from __future__ import annotations

import ctypes
import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from unigraph.backend import Extent
from unigraph_torch import private

_WORD = 8
_MOST_WORDS = 32
_OFFSET = 777
_INLINE_AXES = 5  # more are kept in another allocation
_CHANGES: tuple[Callable[[torch.Tensor], object], ...] = (
    lambda x: x.transpose_(0, 4),
    lambda x: x.unsqueeze_(0),
    lambda x: x.resize_(2, 2, 2, 2, 1),
    lambda x: x.as_strided_(x.shape, (16, 8, 4, 2, 0)),
    lambda x: x.as_strided_(x.shape, x.stride(), 1),
    lambda x: x.untyped_storage().resize_(4096),
    lambda x: x.set_(x.untyped_storage().clone(), _OFFSET, x.shape, x.stride()),
    lambda x: setattr(x, "data", x.view(torch.int32)),
    lambda x: x.requires_grad_(),
    lambda x: x.mul_(torch.ones((), device="cpu", requires_grad=True)),
    lambda x: private.swap_insides(x, x.clone()),
)


class _Offsets(NamedTuple):
    impl: int  # in the Python object
    fields: Extent  # in the TensorImpl, from its storage to its dtype
    data: int  # in the StorageImpl
    autograd: tuple[int, int]  # in the AutogradMeta: grad_fn, and requires_grad
    keys: int  # in the TensorImpl; among them are lazy negation and conjugation
    hooks: dict[str, int]  # in the Python object

    @property
    def meta(self) -> int:
        """In the TensorImpl: the pointer to an AutogradMeta, which most tensors lack."""
        return self.fields.start + _WORD


def footprint_of(tensor: torch.Tensor) -> list[Extent]:
    """Each range is reached through a pointer in an earlier one."""
    offsets = _offsets_in(tensor)
    if not offsets or private.is_view(tensor) or tensor.ndim > _INLINE_AXES:
        return []
    return _footprint(tensor, offsets)


def of_missing_gradient(tensor: torch.Tensor) -> list[Extent]:
    if not (offsets := _offsets_without_meta(tensor)):
        return []
    pointer = id(tensor) + offsets.impl
    return [_type_word(tensor), _word(pointer), _word(_read(pointer) + offsets.meta)]


def of_hooks(tensor: torch.Tensor, name: str) -> list[Extent]:
    offsets = _offsets_in(tensor)
    return [_type_word(tensor), _word(id(tensor) + offsets.hooks[name])] if offsets else []


def flag_offsets(tensor: torch.Tensor) -> tuple[int, ...]:
    offsets = _offsets_without_meta(tensor)
    return (offsets.impl, offsets.meta, offsets.keys) if offsets else ()


def _offsets_in(tensor: torch.Tensor) -> _Offsets | None:
    return _offsets() if type(tensor) in (torch.Tensor, torch.nn.Parameter) else None


def _offsets_without_meta(tensor: torch.Tensor) -> _Offsets | None:
    """Such a tensor neither has a gradient nor needs one."""
    offsets = _offsets_in(tensor)
    return (
        None if not offsets or _read(_read(id(tensor) + offsets.impl) + offsets.meta) else offsets
    )


def _footprint(tensor: torch.Tensor, offsets: _Offsets) -> list[Extent]:
    impl = _read(id(tensor) + offsets.impl)
    start, stop = (impl + each for each in offsets.fields)
    storage, autograd = _read(start), _read(start + _WORD)
    words = [impl + offsets.keys, storage + offsets.data]
    words += (autograd + each for each in offsets.autograd if autograd)
    pointer = _word(id(tensor) + offsets.impl)
    return [_type_word(tensor), pointer, Extent(start, stop), *map(_word, words)]


def _type_word(tensor: torch.Tensor) -> Extent:
    return _word(id(tensor) + object.__basicsize__ - _WORD)


def _word(address: int) -> Extent:
    return Extent(address, address + _WORD)


def _read(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _find(start: int, is_it: Callable[[int], bool]) -> int:
    """The offset of the first word that passes, given its address."""
    for offset in range(_WORD, _MOST_WORDS * _WORD, _WORD):
        if is_it(start + offset):
            return offset
    raise LookupError


@functools.cache
def _offsets() -> _Offsets | None:
    try:
        with torch.inference_mode(False), torch.enable_grad(), private.without_modes():
            offsets = _measure()
            changes = ((each, has_meta) for each in _CHANGES for has_meta in (False, True))
            return offsets if all(_shows(offsets, *each) for each in changes) else None
    except (LookupError, RuntimeError):
        return None


def _sample(has_meta: bool = False) -> torch.Tensor:
    storage = torch.zeros(2048, dtype=torch.float32, device="cpu").untyped_storage()
    tensor = torch.empty(0, dtype=torch.float32, device="cpu")
    tensor.set_(storage, _OFFSET, (2,) * _INLINE_AXES, (16, 8, 4, 2, 1))
    return tensor.requires_grad_().requires_grad_(False) if has_meta else tensor


def _measure() -> _Offsets:
    def holding(start: int, value: int) -> int:
        return _find(start, lambda address: _read(address) == value)

    bare, x = _sample(), _sample(has_meta=True)
    impl, storage = private.impl_address(x), private.impl_address(x.untyped_storage())
    first = holding(impl, storage)
    last = holding(impl, _OFFSET) + 2 * _WORD  # then come the count, and the dtype
    autograd = _read(impl + first + _WORD)
    if not autograd or _read(private.impl_address(bare) + first + _WORD):
        raise LookupError

    def follows_flag(address: int) -> bool:
        before, _ = _read(address), x.requires_grad_()
        after, _ = _read(address), x.requires_grad_(False)
        return before != after

    flag = _find(autograd, follows_flag)
    unset = [each for each in range(autograd, autograd + flag, _WORD) if not _read(each)]
    x.mul_(torch.ones((), device="cpu", requires_grad=True))
    grad_fn = _find(autograd, lambda address: address in unset and bool(_read(address)))
    negated = private.negated(bare)
    for name in private.HOOK_ATTRIBUTES:
        setattr(bare.requires_grad_(), name, OrderedDict())
    return _Offsets(
        holding(id(x), impl),
        Extent(first, last + _WORD),
        holding(storage, x.untyped_storage().data_ptr()),
        (grad_fn, flag),
        holding(private.impl_address(negated), private.dispatch_keys(negated)),
        {name: holding(id(bare), id(getattr(bare, name))) for name in private.HOOK_ATTRIBUTES},
    )


def _shows(offsets: _Offsets, change: Callable[[Any], object], has_meta: bool) -> bool:
    tensor = _sample(has_meta)
    ranges = _footprint(tensor, offsets)
    before = [(start, ctypes.string_at(start, stop - start)) for start, stop in ranges]
    change(tensor)
    return any(ctypes.string_at(start, len(old)) != old for start, old in before)
