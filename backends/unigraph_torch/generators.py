"""The random generators, besides the default one, that the capture in progress advances."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from unigraph.errors import UnsupportedError
from unigraph_torch import private

USUAL_ROOM = 8
"""How many generators a graph of PyTorch 2.16 has room for, unless it asks for more."""
_REGISTERS_AT_FIRST_USE = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 14)


class _Expected(NamedTuple):
    generators: Sequence[torch.Generator]
    room: int


_expected: ContextVar[_Expected] = ContextVar("generators", default=_Expected((), USUAL_ROOM))  # noqa: B039


@contextmanager
def with_generators(
    generators: Sequence[torch.Generator], room: int = USUAL_ROOM
) -> Iterator[None]:
    """Let the block's captures draw from these, and where PyTorch allows it from `room` others."""
    previous = _expected.get()
    _expected.set(_Expected(generators, room))
    try:
        yield
    finally:
        _expected.set(previous)


def new_graph(kind: Any, may_draw: bool) -> Any:
    """Make a graph of that class, ready for the expected generators if it may draw at all."""
    generators, room = _expected.get() if may_draw else ((), 0)
    if _limits_generators(kind):
        # The default generator and the spare one take a place each.
        return kind(keep_graph=True, num_rng_states=may_draw * (max(room, len(generators)) + 2))
    graph = kind(keep_graph=True)
    for generator in () if _REGISTERS_AT_FIRST_USE else generators:
        graph.register_generator_state(generator)
    return graph


@functools.cache
def _limits_generators(kind: type) -> bool:
    return "num_rng_states" in inspect.signature(kind.__new__).parameters


@functools.cache
def spare_generator(device: int) -> torch.Generator:
    """Ask before the first capture, in which none can be made."""
    return torch.Generator(torch.device("cuda", device))


@contextmanager
def without_draws(device: int) -> Iterator[None]:
    """Makes a draw fail that no operator declares, as an extension's. Each round would repeat it.

    The generators get the state of a spare one. Older releases refuse to draw from that, since the
    capture has not registered it. Newer ones allow it, and the state's offset then tells.
    """
    spare = spare_generator(device)
    expected = (each for each in _expected.get().generators if each.device.type == "cuda")
    generators = [torch.cuda.default_generators[device], *expected]
    usual = [each.graphsafe_get_state() for each in generators]
    for generator in generators:
        generator.graphsafe_set_state(spare)
    try:
        yield
    finally:
        for generator, state in zip(generators, usual, strict=True):
            generator.graphsafe_set_state(state)
    if _REGISTERS_AT_FIRST_USE and _offset_in_capture(spare):
        raise UnsupportedError(
            "a kernel draws random numbers inside a body, and each round would repeat them. "
            "Draw them for all rounds before it, and index them there."
        )


def _offset_in_capture(generator: torch.Generator) -> int:
    """How far this capture has advanced the generator. `get_offset` refuses to say."""
    with private.without_modes():
        _seed, offset = generator.get_state().view(torch.int64).tolist()
    return int(offset)


def is_registered(generator: torch.Generator) -> bool:
    """An operator is given another Python object than the caller's."""
    known = map(private.impl_address, _expected.get().generators)
    return private.impl_address(generator) in known
