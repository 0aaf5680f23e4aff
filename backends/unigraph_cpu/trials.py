"""Runs an operator once during a capture, to learn the shapes of its results.

A trial has no effects. It writes only to copies, and never touches the pool, where another
thread's replay may be at work.
"""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch

from unigraph_torch.dispatch import is_custom
from unigraph_torch.operators import is_collective, map_tensors, tensors_in, written_by
from unigraph_torch.private import alias_of

Tensor = torch.Tensor
Trial = tuple[Any, dict[int, tuple[Tensor, Tensor]]]
"""The result; and by each stand-in's id, that stand-in and its original."""


def try_out(func: Any, args: Any, kwargs: Any, in_pool: Container[int]) -> Trial:
    """Run the operator on stand-ins. `in_pool` has the addresses of storages with no values yet."""
    by_shape = partial(_run, func, args, kwargs, partial(torch.empty_like, device="meta"))
    if is_collective(func):  # the other ranks would take a trial for the real thing
        return by_shape()
    # Only PyTorch's own schemas are trusted to declare their writes.
    writes = tensors_in((args, kwargs)) if is_custom(func) else written_by(func, args, kwargs)
    written = set(map(id, writes))

    def stand_in(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() in in_pool:  # zeros are valid as indices
            zeros = torch.zeros(storage.nbytes(), dtype=torch.uint8, device="cpu")
            return alias_of(tensor, zeros.untyped_storage())
        return tensor.clone() if id(tensor) in written else tensor

    try:
        return _run(func, args, kwargs, stand_in)
    except (RuntimeError, IndexError) as error:
        # If shapes alone pass, the made-up values were to blame.
        try:
            return by_shape()
        except Exception:
            raise error from None


def outline_of(result: Any) -> object:
    """What a capture takes from a trial, and a replay has to confirm: all but tensors' values."""
    if isinstance(result, list | tuple):
        return list(map(outline_of, result))
    if isinstance(result, Tensor):
        return tuple(result.shape)
    return repr(result) if isinstance(result, int | float | complex | str) else None


def with_stand_ins(stand_in: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> Any:
    """Replace each tensor. One that is given twice stays one, since attention goes by that."""
    distinct = {id(each): each for each in tensors_in((args, kwargs))}
    others = {key: stand_in(each) for key, each in distinct.items()}
    return map_tensors(lambda each: others[id(each)], (args, kwargs))


def _run(func: Any, args: Any, kwargs: Any, stand_in: Callable[[Tensor], Tensor]) -> Trial:
    # Putting a state back also undoes other threads' draws, so it is done only where needed.
    generators = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Generator)]
    if torch.Tag.nondeterministic_seeded in func.tags or is_custom(func):
        generators.append(torch.default_generator)
    states = [(each, each.get_state()) for each in generators]
    given = tensors_in((args, kwargs))
    args, kwargs = with_stand_ins(stand_in, args, kwargs)
    pairs = zip(tensors_in((args, kwargs)), given, strict=True)
    originals = {id(other): (other, tensor) for other, tensor in pairs}
    try:
        return func(*args, **kwargs), originals
    finally:
        for generator, state in states:
            generator.set_state(state)
