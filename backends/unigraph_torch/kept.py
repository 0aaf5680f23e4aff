"""Moves the tensors that an eager function has kept out of a graph's memory.

An eager function is lent aliases, each with a storage of its own over the pool's memory. If it
keeps one, or a view of one, the call is finished eagerly with new tensors. Whatever lies on a lent
storage is then pointed at the new tensor's memory, so it sees later writes, as in eager, and no
later replay.
"""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from unigraph_torch import private

Tensor = torch.Tensor
Mover = Callable[[Mapping[int, Tensor]], None]

_GENERATIONS = 3  # the garbage collector's, of which the youngest is the quickest to search


def mover(lent: Sequence[Tensor], is_thorough: bool) -> Mover | None:
    """Return what moves all the tensors on these ones' storages, if all can be found and moved."""
    with private.without_modes():
        found, spans = _sharing(lent), {private.storage_id(each): _span(each) for each in lent}
        if not _are_all(found, lent) or _is_held_by_cpp(found):
            return None
        if is_thorough and not _are_in_python_objects(found, lent):
            return None
        if not all(_is_plain_view(each, spans[private.storage_id(each)]) for each in found):
            return None
    return partial(_move, list(lent), found)


def _move(lent: list[Tensor], found: list[Tensor], successors: Mapping[int, Tensor]) -> None:
    with private.without_modes():
        pairs = {private.storage_id(each): (each, successors[id(each)]) for each in lent}
        twins = [_twin(each, *pairs[private.storage_id(each)]) for each in found]
        for tensor, twin in zip(found, twins, strict=True):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = twin


def _sharing(lent: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors that lie on the storages of these, as far as Python knows them."""
    storages, found = set(map(private.storage_id, lent)), {id(each): each for each in lent}
    for generation in range(_GENERATIONS):
        if _are_all(list(found.values()), lent):
            break
        tensors = [e for e in gc.get_objects(generation) if issubclass(type(e), Tensor)]
        for each in tensors:
            if private.storage_id(each) in storages:
                found |= {id(e): e for e in (each, private.base_of(each)) if e is not None}
    return list(found.values())


def _are_all(found: list[Tensor], lent: Sequence[Tensor]) -> bool:
    return len(found) >= sum(map(private.tensors_on_storage, lent))


def _is_held_by_cpp(found: list[Tensor]) -> bool:
    """Return whether C++ holds one, other than as a view's base. DLPack keeps the old address."""
    views = Counter(id(private.base_of(each)) for each in found)
    alone = private.holder_count_getter(torch.empty(0, device="cpu"))()
    return any(private.holder_count_getter(each)() > alone + views[id(each)] for each in found)


def _are_in_python_objects(found: list[Tensor], lent: Sequence[Tensor]) -> bool:
    """Return whether an ordinary object holds each. A NumPy array keeps the old address."""
    explained = {*map(id, lent), *(id(private.base_of(each)) for each in found)}
    others = tuple([each for each in found if id(each) not in explained])
    for holder in gc.get_referrers(*others) if others else ():
        if holder is not found and holder is not others and _is_ordinary(holder):
            explained.update(map(id, gc.get_referents(holder)))
    return explained.issuperset(map(id, found))


def _is_ordinary(holder: object) -> bool:
    kind = type(holder)
    is_standard = kind.__module__ in ("builtins", "collections")
    return is_standard or bool(kind.__dictoffset__) or hasattr(kind, "__slots__")


def _span(tensor: Tensor) -> range:
    """Return the bytes of its storage that a tensor reaches."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start, size = int(tensor.storage_offset()), tensor.element_size()
    return range(start * size, (start + (last + 1 if tensor.numel() else 0)) * size)


def _is_plain_view(tensor: Tensor, argument: range) -> bool:
    """Return whether a tensor lies within an argument, the only part that has a successor."""
    own = _span(tensor)
    is_within = not own or (argument.start <= own.start and own.stop <= argument.stop)
    return is_within and not (tensor.is_conj() or tensor.is_neg())


def _twin(tensor: Tensor, old: Tensor, new: Tensor) -> Tensor:
    """Return the view that is to `new` what `tensor` is to `old`. Both are aligned alike."""
    offset = (_span(tensor).start - _span(old).start + _span(new).start) // tensor.element_size()
    with torch.inference_mode(tensor.is_inference()):
        whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(new.untyped_storage())
        return whole.as_strided(tensor.shape, tensor.stride(), max(offset, 0))
