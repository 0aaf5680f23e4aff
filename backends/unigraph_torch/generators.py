"""The random generators, besides the default one, that the capture in progress advances."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from unigraph_torch import private

registered_generators: ContextVar[Sequence[torch.Generator]] = ContextVar("generators", default=())


@contextmanager
def with_generators(generators: Sequence[torch.Generator]) -> Iterator[None]:
    previous = registered_generators.get()
    registered_generators.set(generators)
    try:
        yield
    finally:
        registered_generators.set(previous)


def is_registered(generator: torch.Generator) -> bool:
    """An operator is given another Python object than the caller's."""
    known = map(private.impl_address, registered_generators.get())
    return private.impl_address(generator) in known
